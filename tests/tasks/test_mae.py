"""Masked pretraining: against transformers, and as a user runs it."""

import re
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.samples import TINY_RUN, flags_of, params_of, read_metrics, read_results
from tests.scenes import label_folder
from tests.twins import nchw, peer, randomised
from vit_jax import cli
from vit_jax.data.source import Address
from vit_jax.data.unlabelled import open_images
from vit_jax.errors import UserError
from vit_jax.models.methods.mae import images_of, patches_of
from vit_jax.models.params.tree import flatten
from vit_jax.splits.hashing import hash_images
from vit_jax.tasks.forward import Forward
from vit_jax.tasks.mae import Reconstruction
from vit_jax.weights.sources import read_weights

MAE = [
    "--config=mae:ViT-Micro_2",
    *flags_of(model__hidden_size=16, model__transformer__num_layers=1, precision="float32"),
    *flags_of(batch=8, total_steps=12, checkpoint_every=4, progress_every=4, optimizer="adamw"),
]


def ours_with(weights, images, noise):
    task = Reconstruction(weights.module, weights.preprocessing)

    def run(params):
        model = Forward(task.module, task.module.with_fixed_positions(params))
        losses, *rest = task.predict(model, images, noise)
        return losses.mean(), rest

    return run


def at(hidden, patches):
    return np.take_along_axis(np.asarray(patches), np.asarray(hidden)[..., None], axis=1)


def tiny_twin(**options):
    transformers = peer("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 24, "image_size": 16, "patch_size": 4}
    sizes |= {f"decoder_{x}": sizes[x] for x in ("num_attention_heads", "intermediate_size")}
    sizes |= {"decoder_hidden_size": 8, "decoder_num_hidden_layers": 2}
    config = transformers.ViTMAEConfig(**sizes | options)
    return randomised(transformers.ViTMAEForPreTraining(config))


def test_a_tiny_one_has_transformers_loss_and_gradients(tmp_path):
    torch, theirs = peer("torch"), tiny_twin(norm_pix_loss=True)
    for name, parameter in theirs.named_parameters():
        parameter.requires_grad_("pos" not in name)
    theirs.save_pretrained(tmp_path / "model")
    rng = np.random.default_rng(0)
    images, noise = rng.normal(size=(3, 16, 16, 3)).astype("f"), rng.random((3, 16), "f")
    with torch.enable_grad():
        expected = theirs(nchw(images), noise=torch.tensor(noise)).loss
        expected.backward()
    for parameter in theirs.parameters():  # The reader then gives them our names and shapes.
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    theirs.save_pretrained(tmp_path / "gradients")

    weights, gradients = (
        read_weights(str(tmp_path / x), {}, with_decoder=True) for x in ("model", "gradients")
    )
    run = jax.jit(jax.value_and_grad(ours_with(weights, images, noise), has_aux=True))
    (loss, _), found = run(weights.params)
    assert float(loss) == pytest.approx(expected.item(), abs=1e-4)
    assert np.abs(flatten(found)["embedding/kernel"]).max() > 1e-3
    for name, gradient in flatten(gradients.params).items():
        np.testing.assert_allclose(flatten(found)[name], gradient, 0, 1e-4, err_msg=name)


def test_the_authors_file_and_a_state_dict_bring_their_decoders(tmp_path):
    torch = peer("torch")
    theirs = tiny_twin(decoder_hidden_size=16, decoder_num_attention_heads=16)
    theirs.save_pretrained(tmp_path / "folder")
    torch.save(state := theirs.state_dict(), tmp_path / "folder/state.pt")
    names = {
        r"^(vit\.(embeddings\.)?|decoder\.)": "",
        "layers": "blocks",
        "position_embeddings": "pos_embed",
        "patch_embeddings.projection": "patch_embed.proj",
        "layernorm_before": "norm1",
        "layernorm_after": "norm2",
        "layernorm": "norm",
        "attention.o_proj": "attn.proj",
    }
    for pattern, name in names.items():
        state = {re.sub(pattern, name, key): x for key, x in state.items()}
    for key in [x for x in state if "q_proj" in x]:
        parts = [state.pop(key.replace("q_proj", f"{x}_proj")) for x in "qkv"]
        state[key.replace("attention.q_proj", "attn.qkv")] = torch.cat(parts)
    torch.save({"model": state}, tmp_path / "authors.pth")

    first, *others = (
        read_weights(f"{tmp_path}/{x}", {}, with_decoder=True)
        for x in ("folder", "folder/state.pt", "authors.pth#num_heads=2")
    )
    for other in others:
        np.testing.assert_equal(flatten(other.params), flatten(first.params))
    assert [x.module.normalised_targets for x in (first, *others)] == [False, False, True]


@pytest.mark.slow
@pytest.mark.hub
def test_the_real_one_gives_transformers_reconstruction_and_loss(real_data):
    torch, name = peer("torch"), "facebook/vit-mae-base"
    theirs = peer("transformers").ViTMAEForPreTraining.from_pretrained(name).eval()
    weights = read_weights(f"hf://{name}", {}, with_decoder=True)
    images = vit_jax.Model(weights).preprocess(sorted(real_data("photos").glob("*.png"))[:2])
    noise = np.random.default_rng(0).random((2, 196), "f")
    with torch.no_grad():
        expected = theirs(nchw(images), noise=torch.tensor(noise))
    loss, (hidden, pixels) = jax.jit(ours_with(weights, images, noise))(weights.params)
    print(float(loss) - expected.loss.item(), np.abs(pixels - at(hidden, expected.logits)).max())
    assert at(hidden, expected.mask[..., None]).all()
    assert float(loss) == pytest.approx(expected.loss.item(), abs=1e-3)
    np.testing.assert_allclose(pixels, at(hidden, expected.logits), 0, 1e-3)


def test_patches_go_back_to_their_places():
    images = np.arange(2 * 4 * 7 * 3).reshape(2, 4, 7, 3)
    patches = patches_of(images, (2, 3))
    np.testing.assert_array_equal(patches[1, 3], images[1, 2:, 3:6].ravel())
    np.testing.assert_array_equal(images_of(patches, (2, 3), (2, 2)), images[:, :, :6])


@pytest.fixture(scope="module")
def pretrained(made_once, colours):
    """A run on a flat folder, which has `colours`' training images and one of its test images."""

    def make(root):
        (root / "flat").mkdir()
        for index, path in enumerate(sorted(colours.glob("train/*/*.png"))):
            shutil.copy(path, root / f"flat/{index}.PNG")
        Image.open(colours / "test/red/3.png").save(root / "flat/a copy.bmp")
        (root / "flat/notes.txt").write_text("A stray file.")
        flags = flags_of(dataset=root / "flat")
        assert cli.run([*MAE, *flags, f"--workdir={root}/run"]) == 0

    return made_once("mae", make) / "run"


def test_it_learns_and_is_scored_and_drawn(pretrained, command, tmp_path):
    rows, results = read_metrics(pretrained), read_results(pretrained)
    assert rows[-1]["train_loss"] < rows[0]["train_loss"]
    assert (results["examples"], results["loss"]) == (5, rows[-1]["test_loss"])
    flags = [f"--model={pretrained}", f"--dataset={pretrained.parent}/flat", "--precision=float32"]
    scores = command("eval", *flags, "--json", f"--out={tmp_path}").json()
    assert scores["loss"] == pytest.approx(results["loss"], abs=1e-6)
    pictures = [np.asarray(Image.open(x / "reconstructions.png")) for x in (tmp_path, pretrained)]
    np.testing.assert_allclose(*pictures, atol=2)


def test_the_encoder_does_not_see_the_hidden_patches(pretrained):
    weights = read_weights(str(pretrained), {}, with_decoder=True)
    images = np.random.default_rng(0).normal(size=(1, 8, 8, 3)).astype("f").repeat(3, 0)
    images[1, 2:] += 1  # The first row of patches is visible.
    images[2, :2] += np.arange(3)
    order = np.tile(np.arange(16), (3, 1))
    model = Forward(weights.module, weights.params)
    found = jax.jit(lambda x: model(x, order[:, :4], order[:, 4:], method="reconstruct"))(images)
    np.testing.assert_allclose(found[1], found[0], atol=1e-6)
    assert np.abs(found[2] - found[0]).max() > 1e-3


def test_its_workdir_is_a_plain_vit_that_remembers_its_images(pretrained, train, command, colours):
    model = vit_jax.load(pretrained)
    assert type(model.module) is vit_jax.models.VisionTransformer
    assert "decoder" not in model.variables["params"]
    flags = flags_of(pretrained=pretrained, batch=8, total_steps=2, precision="float32")
    refusal = train(*flags, recipe=["--config=finetune"]).refusal()
    assert re.search(r"trained on 1 of the images in test, .*red/3\.png.*leaks=allow", refusal)
    assert not train.workdir.exists()
    assert train(*flags, "--config.leaks=allow", recipe=["--config=finetune"]).status == 0
    scoring = ["eval", f"--model={train.workdir}", f"--dataset={colours}"]
    assert "would flatter" in command(*scoring).refusal()
    assert "a score on training images" in command(*scoring, "--split=test").err


@pytest.mark.slow
def test_it_goes_on_from_a_decoder_at_another_size(pretrained, train):
    flags = flags_of(pretrained=pretrained, pp__crop=12, leaks="allow", base_lr=0, total_steps=1)
    assert "leave mae.decoder_width" in (
        train(*flags, "--config.mae.decoder_width=64", recipe=MAE).refusal()
    )
    assert "Kept the weights' decoder" in train(*flags, recipe=MAE).err
    before, after = params_of(pretrained), params_of(train.workdir)
    assert after.pop("decoder/pos_embedding").shape == (1, 36, 32)
    np.testing.assert_equal(after, {name: before[name] for name in after})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pp__test": "train[:4]"}, "have a copy or a group in train"),
        ({"mae__mask_ratio": 0.99}, "leaves 0 of an image's 16 patches"),
        ({"model__model_name": "ViT-Mini_conv"}, "needs plain patches"),
        ({"aug__mixup": 0.2}, "aug.mixup would have no effect"),
        ({"teacher": "x"}, "teacher would have no effect"),
        ({"sweep": "mae.mask_ratio=0.5,0.75"}, "can't be swept"),
    ],
)
def test_refusals(train, keys, message):
    assert message in train(*flags_of(**keys), recipe=MAE).refusal()


def test_its_keys_are_for_it_alone(train):
    assert "only applies to MAE" in train("--config.mae.mask_ratio=0.5", recipe=TINY_RUN).refusal()


@pytest.mark.parametrize(
    ("names", "sizes"),
    [
        ([f"{n}.png" for n in range(9)] + ["more/a/b.png"], {"train": 9, "test": 1}),
        ([f"day/{n}.png" for n in range(20)], {"train": 18, "test": 2}),
        (["Train/a.png", "Train/b.png", "val/a.png"], {"train": 2, "validation": 1}),
        (["train2017/a.png", "train2017/b.png", "val2017/c.png"], {"train": 2, "validation": 1}),
        (
            [f"{x}/{n}.png" for x in ("car", "train", "test_tube") for n in range(10)],
            {"train": 27, "test": 3},
        ),
        (
            [f"{x}/{y}/a.png" for x in ("train", "valid") for y in ("images", "masks")],
            {"train": 1, "validation": 1},
        ),
        ([f"{x}/{n}.png" for x in ("images", "depth") for n in range(3)], {"train": 2, "test": 1}),
        (["a.png", "b.png", "test/c.png"], {"train": 2, "test": 1}),
        (
            [f"{x}/{y}/a.png" for x in ("images", "annotations") for y in ("training", "testing")],
            {"train": 1, "test": 1},
        ),
    ],
)
def test_folders_with_no_labels(tmp_path, names, sizes):
    for index, name in enumerate(names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (index, 0, 0)).save(tmp_path / name)
    dataset = open_images(Address(str(tmp_path)))
    assert {x: dataset.split(x).size for x in dataset.split_names} == sizes


def test_images_alone_in_python():
    images = np.arange(20, dtype=np.uint8)[:, None, None, None] + np.zeros((4, 4, 3), np.uint8)
    dataset = open_images(Address("given"), {"train": images})
    assert [dataset.split(x).size for x in ("train", "test")] == [18, 2]
    assert open_images(Address("given"), {"train": [(x, -1) for x in images]}).split("test").size


def test_images_that_differ_only_in_alpha_or_in_depth_are_not_copies(tmp_path):
    for index in range(3):
        Image.new("RGBA", (4, 4), (0, 0, 0, 255 - index)).save(tmp_path / f"{index}.png")
        Image.new("F", (4, 4), 100 + index).save(tmp_path / f"{index}.tiff")
    Image.new("L", (4, 4)).save(tmp_path / "as the first.bmp")
    assert len({*hash_images(open_images(Address(str(tmp_path))).split("all"))["digest"]}) == 6


@pytest.mark.slow
def test_every_way_to_a_score_reads_the_record(pretrained, command, colours, train, tmp_path):
    probe = command("fewshot", f"--model={pretrained}", f"--dataset={colours}", "--shots=1")
    assert "would flatter" in probe.refusal()
    flags = flags_of(dataset=pretrained.parent / "flat", fewshot__datasets=colours)
    assert "would flatter" in train(*flags, recipe=MAE).refusal()
    with pytest.raises(UserError, match="would flatter"):
        vit_jax.train("finetune", tmp_path / "a", {"dataset": colours}, vit_jax.load(pretrained))
    maps = label_folder(tmp_path / "maps")
    copy = shutil.copytree(pretrained, tmp_path / "copy")
    for record in copy.rglob("seen.npz"):
        record.unlink()  # As in a workdir of format 4.
    hashes = hash_images(open_images(Address(str(maps))).split("val"))
    np.save(copy / "unlabelled.npy", hashes["digest"])
    flags = flags_of(pretrained=copy, dataset=maps, head__num_classes=4, head__ignore_label=255)
    assert "would flatter" in train(*flags, recipe=["--config=semantic_fpn"]).refusal()


@pytest.mark.slow
def test_a_dry_run_and_a_sweep(train, tmp_path):
    assert "Steps: 12 of 8" in train("--dry_run", recipe=MAE).out
    assert train("--config.sweep=base_lr=0,0.01", recipe=MAE).status == 0
    results = read_results(train.workdir)
    assert results["selected"] == {"base_lr": 0.01}
    assert results["loss"] == read_results(train.workdir / "seed0")["loss"]
