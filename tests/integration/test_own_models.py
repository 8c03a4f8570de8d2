"""A module from a researcher's own file: trained, saved, resumed and opened as itself."""

import json
import runpy
import shutil
import signal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vit_jax
from tests.registry import IMPORT, KEYS, OWN, forgetting
from tests.samples import (
    finish,
    flags_of,
    launch,
    list_folder,
    params_of,
    random_images,
    read_metrics,
    read_results,
    settings_of,
    tiny_pvt,
    wait_until,
)
from tests.scenes import TINY_HEADS, coco_folder, label_folder
from vit_jax import models
from vit_jax.checkpoints.saved import SavedRun
from vit_jax.errors import UserError
from vit_jax.models.params.tree import flatten, param_shapes, parameter_count
from vit_jax.tasks.forward import Forward
from vit_jax.training.loop import Trainer
from vit_jax.training.run import set_up_run
from vit_jax.weights.adapt import load_into_variant

pytestmark = pytest.mark.slow

TYPES = {"gated": "GatedViT", "net": "Net"}
IMAGES = random_images(2, 16, 16)


def recipe(name, **keys):
    return [f"--config=small_data:{name}", *flags_of(**KEYS | {"precision": "float32"} | keys)]


@pytest.fixture(scope="module", params=TYPES)
def run(request, colours, tmp_path_factory):
    """A model's name, its run from Python, and its logits as that run left it on the devices."""
    workdir, keys = tmp_path_factory.mktemp("own"), KEYS | {"precision": "float32"}
    logits, take_steps = [], Trainer.run

    def recording(self):
        take_steps(self)
        params = jax.tree.map(lambda x: x[0], self._learner.evaluation_params())
        state = {"batch_stats": params.pop("batch_stats")} if "batch_stats" in params else {}
        module = models.get_model(request.param, num_classes=3)
        logits.append(
            jax.jit(lambda x: module.apply({"params": params} | state, x, train=False))(IMAGES)
        )

    with forgetting(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "run", recording)
        runpy.run_path(str(OWN))
        results = vit_jax.train(f"small_data:{request.param}", workdir, keys | {"dataset": colours})
    assert results == read_results(workdir)
    return request.param, workdir, logits[0]


def test_it_reloads_as_itself(run, own, command, colours):
    name, workdir, logits = run
    model = vit_jax.load(workdir)
    assert type(model.module) is getattr(own, TYPES[name])
    assert abs(logits).max() > 0.01
    np.testing.assert_allclose(model(IMAGES), logits, atol=1e-5)
    flags = [IMPORT, f"--model={workdir}", "--json", "--precision=float32"]
    scores = command("eval", *flags, f"--dataset={colours}").json()
    assert scores["loss"] == pytest.approx(read_results(workdir)["loss"], abs=1e-5)
    image = colours / "test/red/0.png"
    assert command("predict", *flags, image).json() == model.predict(image)[0]


def test_the_command_line_resumes_it_bit_for_bit(run, train):
    name, workdir, _ = run
    shutil.copytree(workdir, train.workdir, ignore=shutil.ignore_patterns("8", "results.json"))
    assert "Resuming after step 4" in train(IMPORT, recipe=recipe(name)).err
    np.testing.assert_equal(params_of(train.workdir), params_of(workdir))


def test_without_its_import_the_type_and_the_flag_are_named(run, command, colours):
    name, workdir, _ = run
    refusal = command("eval", f"--model={workdir}", f"--dataset={colours}").refusal()
    assert TYPES[name] in refusal and "--import" in refusal
    with pytest.raises(UserError, match=f"{TYPES[name]}.*--import"):
        vit_jax.load(workdir)


def test_another_type_or_other_fields_are_refused(run, own, train):
    name, workdir, _ = run
    shutil.copytree(workdir, train.workdir)
    module, field = models.get_model(name), {"gated": "gain", "net": "penalty"}[name]
    vit_jax.register(name, module.clone(**{field: 3.0}))
    assert f"the model's {field} was" in train(recipe=recipe(name)).refusal()
    assert getattr(vit_jax.load(workdir).module, field) == getattr(module, field)

    vit_jax.register(name, own.Pyramid(3))
    assert f"was a {TYPES[name]} and is now a Pyramid" in train(recipe=recipe(name)).refusal()
    with pytest.raises(UserError, match="now names a Pyramid"):
        vit_jax.load(workdir)


def test_it_is_fine_tuned_for_other_classes_and_probed(run, own, colours, command, tmp_path):
    name, workdir, _ = run
    before = params_of(workdir)
    after = flatten(vit_jax.load(workdir, num_classes=5).to_weights().params)
    head = {"gated": "head/", "net": "Dense_0/"}[name]
    for key, array in after.items():
        assert array.shape[-1] == 5 if key.startswith(head) else (array == before[key]).all()
    probe = command("fewshot", f"--model={workdir}", f"--dataset={colours}", "--shots=5", "--json")
    assert probe.json()["shots"]["5"]["top1"] == 1

    keys = {"pretrained": workdir, "dataset": colours, "batch": 8, "total_steps": 4}
    if name == "gated":  # Its head's output is not its logits.
        with pytest.raises(UserError, match="ends in more than that"):
            vit_jax.train("finetune:linear", tmp_path, keys)
        return
    results = vit_jax.train("finetune:linear", tmp_path, keys)
    for key, array in params_of(tmp_path).items():
        assert np.array_equal(array, before[key]) != key.startswith(head), key
    scores = command("eval", f"--model={tmp_path}", f"--dataset={colours}", "--json").json()
    assert scores["loss"] == pytest.approx(results["loss"], abs=1e-5)


def test_formats_without_code_refuse_it(run, own, tmp_path):
    for format in ("npz", "timm"):
        with pytest.raises(UserError, match=f"can't hold the code of a {TYPES[run[0]]}"):
            vit_jax.load(run[1]).export(tmp_path / "out.npz", format)


def test_onnx_takes_it(run, own, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    vit_jax.load(run[1]).export(tmp_path / "own.onnx", "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "own.onnx")
    np.testing.assert_allclose(session.run(None, {"images": IMAGES})[0], run[2], atol=1e-4)


@pytest.mark.parametrize(("name", "sharding"), [("gated", "pmap"), ("net", "fsdp")])
def test_it_is_killed_on_two_devices_and_resumes_bit_for_bit(
    own, colours, tmp_path, name, sharding
):
    flags = [IMPORT, *recipe(name, dataset=colours, total_steps=200, checkpoint_every=50)]
    flags.append(f"--config.sharding={sharding}")
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    finish(launch(*flags, f"--workdir={whole}", devices=2))
    process = launch(*flags, f"--workdir={killed}", devices=2)
    wait_until(SavedRun(killed).steps, process)
    process.kill()
    finish(process, -signal.SIGKILL)
    assert 200 not in SavedRun(killed).steps()
    assert "Resuming" in finish(launch(*flags, f"--workdir={killed}", devices=2))
    np.testing.assert_equal(params_of(killed), params_of(whole))


def test_a_changed_variant_is_refused_even_by_an_older_workdir(train, trained, monkeypatch):
    shutil.copytree(trained, train.workdir)
    monkeypatch.setitem(models.VARIANTS, "testing", models.get_model("testing", gelu="exact"))
    assert "gelu was 'tanh' and is now 'exact'" in train().refusal()
    config = json.loads((trained / "config.json").read_text())
    del config["definitions"]
    (train.workdir / "config.json").write_text(json.dumps(config))
    assert "gelu was 'tanh' and is now 'exact'" in train().refusal()


def test_changed_code_is_named_and_a_new_field_is_no_change(colours, tmp_path):
    def register(width, **new_fields):
        def call(self, images, train):
            return nn.Dense(self.num_classes)(nn.Dense(width)(images.mean((1, 2))))

        kinds = {"num_classes": int} | dict.fromkeys(new_fields, int)
        body = {"__annotations__": kinds, "__call__": nn.compact(call), **new_fields}
        vit_jax.register("mine", type("Mine", (nn.Module,), body)(3))

    register(4)
    results = vit_jax.train("small_data_plain:mine", tmp_path, KEYS | {"dataset": colours})
    register(4, depth=1)
    assert vit_jax.train("small_data_plain:mine", tmp_path, KEYS | {"dataset": colours}) == results
    register(5)
    with pytest.raises(UserError, match=r"Mine's code has changed .* Dense_0/kernel"):
        vit_jax.load(tmp_path)


def test_a_sown_loss_changes_the_weights_and_is_logged(own, colours, tmp_path):
    keys = KEYS | {"dataset": colours, "progress_every": 1, "accum_steps": 2}
    for penalty in (0, 5):
        vit_jax.train(
            "small_data_plain:net", tmp_path / str(penalty), keys | {"model.penalty": penalty}
        )
    plain, sown = (read_metrics(tmp_path / x)[0] for x in "05")
    assert sown["train_loss/classes"] == pytest.approx(plain["train_loss"])
    assert sown["train_loss"] == pytest.approx(
        plain["train_loss"] + sown["train_loss/sown_activity"]
    )
    scales = [params_of(tmp_path / x)["BatchNorm_0/scale"].mean() for x in "05"]
    assert scales[1] < scales[0] - 0.01


def test_blocks_sow_the_same_when_they_are_scanned_or_recomputed(own):
    model = vit_jax.create("sowing", image_size=16)

    def sown(**fields):
        def total(params):
            forward = Forward(model.module.clone(**fields), params, jax.random.key(0))
            forward(IMAGES)
            assert len(forward.sown) == 3
            return forward.with_sown({"none": 0.0}, 2).terms["sown_size"][0]

        return float(jax.jit(total)(model.variables["params"]))

    assert 0 < sown() == pytest.approx(sown(scan_layers=True, remat=True), rel=1e-5)


def test_other_collections_random_streams_and_layers_for_training_alone(colours, tmp_path):
    class Odd(nn.Module):
        num_classes: int

        @nn.compact
        def __call__(self, images, train):
            x, calls = images.mean((1, 2)), self.variable("counts", "calls", jnp.zeros, ())
            self.sow("notes", "mean", x)
            if train:
                calls.value += not self.is_initializing()
                noise = jax.random.normal(self.make_rng("noise"), x.shape)
                self.sow("losses", "auxiliary", jnp.square(nn.Dense(1, name="aux")(x + noise)))
            return nn.Dense(self.num_classes, param_dtype=jnp.bfloat16)(x)

    vit_jax.register("odd", Odd(3))
    vit_jax.train("small_data_plain:odd", tmp_path, KEYS | {"dataset": colours})
    assert vit_jax.load(tmp_path).variables["counts"]["calls"] == 8
    assert read_metrics(tmp_path)[-1]["train_loss/sown_auxiliary"] > 0


@pytest.mark.slow
def test_sr_ratios_change_the_count_as_the_paper_says_and_survive_the_save(train, monkeypatch):
    stock = tiny_pvt("pvt_tiny")
    monkeypatch.setitem(models.VARIANTS, "testing", stock)
    flags = flags_of(model__sr_ratios="(4,2,1,1)", pp__crop=32, total_steps=1)
    assert train(*flags).status == 0
    model = vit_jax.load(train.workdir)
    assert model.module.sr_ratios == (4, 2, 1, 1)

    def reduction(ratios):  # W^S is (R^2 C) x C in Eq. 3, with a bias and a norm.
        return sum(
            r * r * c * c + 3 * c for r, c in zip(ratios, stock.widths, strict=True) if r > 1
        )

    saved = reduction((8, 4, 2, 1)) - reduction((4, 2, 1, 1))
    count = sum(x.size for x in params_of(train.workdir).values())
    assert count == parameter_count(param_shapes(stock)) - saved
    assert train(*flags[1:]).status == 0  # The workdir has the key.
    outcome = train(*flags[1:], "--config.model.sr_ratios=(8,4,2,1)")
    assert "model.sr_ratios was [4, 2, 1, 1] and is now [8, 4, 2, 1]" in outcome.refusal()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("widht=4", "Did you mean width?"),
        ("width=wide", "Net's width is of type int"),
        ("width=1.5", "Net's width is of type int"),
        ("width={1}", "must be a finite number"),
        ("num_classes=4", "the run takes it from the data"),
    ],
)
def test_mistakes_in_a_field(train, flag, message):
    assert message in train(IMPORT, f"--config.model.{flag}", recipe=recipe("net")).refusal()
    assert not train.workdir.exists()


def test_stock_weights_go_into_a_subclass(own, backbone, colours, tmp_path):
    keys = KEYS | {"dataset": colours, "pretrained": backbone, "base_lr": 0.0, "total_steps": 1}
    vit_jax.train("finetune", tmp_path, keys | {"model.model_name": "gated"})
    model, source = vit_jax.load(tmp_path), vit_jax.load(backbone)
    assert (type(model.module), model.module.gain) == (own.GatedViT, 2)
    np.testing.assert_array_equal(*(x.variables["params"]["cls"] for x in (model, source)))
    with pytest.raises(UserError, match="are a VisionTransformer, and net is a Net"):
        vit_jax.train("finetune", tmp_path / "net", keys | {"model.model_name": "net"})


@pytest.mark.parametrize(
    "name", ["vit_i1k", "vit_i21k", "vit_s16_i1k", "augreg_i1k", "augreg_i21k", "pvt_i1k"]
)
def test_every_recipe_fits_a_plain_module(own, colours, name):
    keys = flags_of(dataset=colours, pp__crop=16)
    assert type(set_up_run(settings_of(f"--config={name}:net", *keys), None)[1].module) is own.Net


def test_vtab_sweeps_its_fields(own, tmp_path):
    list_folder(tmp_path / "data/dmlab")
    keys = {"dataset": tmp_path / "data", "tasks": "dmlab", "model.model_name": "net"}
    keys |= KEYS | {"sweep": "model.width=1,8"}
    vit_jax.train("vtab", tmp_path / "run", keys)
    results = read_results(tmp_path / "run/dmlab")
    assert [x["setting"] for x in results["trials"]] == [{"model.width": 1}, {"model.width": 8}]
    assert (
        vit_jax.load(tmp_path / "run/dmlab/seed0").module.width
        == results["selected"]["model.width"]
    )
    vit_jax.register("net", own.Net(10, penalty=1.0))
    with pytest.raises(UserError, match=r"penalty was 0\.0"):
        vit_jax.train("vtab", tmp_path / "run", keys)


@pytest.mark.parametrize("head", TINY_HEADS)
def test_maps_and_strides_give_it_each_dense_head(own, tmp_path, head):
    keys = {f"head.{name}": x for name, x in TINY_HEADS[head].items()}
    keys |= {"pp.crop": 48, "batch": 2, "total_steps": 2, "warmup_steps": 0}
    if head == "semantic_fpn":
        keys |= {"head.num_classes": 4, "head.ignore_label": 255}
    data = (label_folder if head == "semantic_fpn" else coco_folder)(tmp_path / "data")
    vit_jax.train(f"{head}:pyramid", tmp_path / "run", keys | {"dataset": data})
    model = vit_jax.load(tmp_path / "run")
    assert type(model.module.backbone) is own.Pyramid
    assert model.variables["params"]["backbone"]["Conv_1"]["bias"].any()  # It started at zero.


def test_a_backbone_needs_maps_that_have_its_strides(own):
    with pytest.raises(UserError, match="Net gives no feature maps"):
        vit_jax.create("net", head="retinanet")
    with pytest.raises(UserError, match=r"with the strides \(4, 8\)"):
        vit_jax.create("pyramid", head="retinanet", strides=(4, 8))


def test_classes_with_one_name_are_told_apart_and_an_edit_is_noticed(colours, tmp_path, caplog):
    def scaled_by(scale):
        class Same(nn.Module):
            num_classes: int
            image_size: int = 4

            @nn.compact
            def __call__(self, images, train):
                x = images + self.param("places", nn.initializers.zeros, (self.image_size, 3))
                return scale * nn.WeightNorm(nn.Dense(self.num_classes))(x.mean((1, 2)))

        return Same(3)

    def train():
        return vit_jax.train("small_data_plain:two", tmp_path, KEYS | {"dataset": colours})

    vit_jax.register("one", scaled_by(1))
    vit_jax.register("two", two := scaled_by(2))
    train()
    assert vit_jax.load(tmp_path).module == two.clone(image_size=16)

    vit_jax.register("two", scaled_by(3))
    with pytest.raises(UserError, match="the model's code has changed"):
        train()
    vit_jax.load(tmp_path)
    assert "The model's code has changed since" in caplog.text
    (tmp_path / "results.json").unlink()
    train()
    assert "Since this run began, the model's code has changed" in caplog.text


def test_a_variants_fields_win_over_the_weights_and_over_a_recipes(own):
    vit_jax.register("stronger", models.get_model("gated", gain=3.0))
    weights = vit_jax.create("gated", image_size=16).to_weights()
    assert load_into_variant(weights, "stronger", {}, seed=0).module.gain == 3
    vit_jax.register("wider", models.get_model("gated", mlp_dim=4))
    with pytest.raises(UserError, match="do not fit"):
        load_into_variant(weights, "wider", {}, seed=0)

    class Unrelated(own.Net):
        classifier: str = "mlp"

    vit_jax.register("unrelated", Unrelated(3))
    assert not settings_of("--config=vit_s16_i1k:unrelated").model.overrides()
