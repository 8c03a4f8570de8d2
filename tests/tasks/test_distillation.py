"""Distillation: its losses against torch, and its runs."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.samples import (
    COLOURS,
    TINY_RUN,
    colour_folders,
    flags_of,
    model_of,
    params_of,
    random_images,
    read_results,
    tiny_resnet,
    tiny_vit,
)
from tests.twins import peer
from vit_jax.config.preprocessing import GOOGLE_VIT
from vit_jax.config.settings import AugmentSettings, DistillationSettings
from vit_jax.data.augment import batch_augment
from vit_jax.data.augment.on_device import normalise
from vit_jax.export import export
from vit_jax.models.params.tree import flatten
from vit_jax.tasks.distillation import Distillation, distillation_losses, targets_from_teacher
from vit_jax.tasks.forward import Forward

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("targets", ["soft", "hard"])
def test_the_losses_and_gradients_are_torchs(targets):
    torch, rng = peer("torch"), np.random.default_rng(0)
    functional, how = torch.nn.functional, DistillationSettings(targets, 3.0, 0.3)
    student, teacher = rng.normal(0, 3, (2, 4, 5)).astype("f"), rng.normal(0, 3, (4, 5)).astype("f")
    labelled = np.array([1, 1, 0, 0.25], "f")  # The last is mixed with an unlabelled image.
    labels = np.eye(5, dtype="f")[:4] * labelled[:, None]

    def ours(student):
        return sum(
            distillation_losses(*student, labels, targets_from_teacher(teacher, how), how).values()
        ).mean()

    def taught(z, t=torch.tensor(teacher)):  # noqa: B008
        if targets == "hard":
            return functional.cross_entropy(z, t.argmax(1), reduction="none")
        pair = (z / 3).log_softmax(1), (t / 3).softmax(1)
        return 9 * functional.kl_div(*pair, reduction="none").sum(1)

    with torch.enable_grad():
        z, share = torch.tensor(student, requires_grad=True), torch.tensor(labelled)
        own = functional.cross_entropy(z[0], torch.arange(4), reduction="none")
        expected = (0.7 * (share * own + (1 - share) * taught(z[0])) + 0.3 * taught(z[1])).mean()
        expected.backward()
    loss, gradient = jax.jit(jax.value_and_grad(ours))(student)
    np.testing.assert_allclose(loss, expected.item(), 1e-5)
    np.testing.assert_allclose(gradient, z.grad, 0, 1e-6)


def test_each_of_deits_tokens_has_its_own_logits():
    model, images = (
        model_of(tiny_vit(num_layers=1, distillation_token=True)),
        random_images(2, 16, 16),
    )
    params = model.variables["params"]
    run = jax.jit(lambda x: Forward(model.module, x)(images, method="token_logits"))
    np.testing.assert_allclose(run(params).mean(0), model(images), atol=1e-5)
    head = params["head"] | {"kernel": params["head"]["kernel"].at[16:].set(0)}
    first, second = run(params | {"head": head})
    np.testing.assert_allclose(first, run(params)[0], atol=1e-6)
    np.testing.assert_allclose(second, [head["bias"]] * 2, atol=1e-6)


def test_the_teacher_sees_the_mixed_view_in_its_own_terms():
    student = model_of(tiny_vit(num_layers=1, image_size=8), GOOGLE_VIT)
    teacher = model_of(tiny_resnet(image_size=16))  # Training would change what it gives.
    aug, rng = AugmentSettings(mixup=8.0), np.random.default_rng(0)
    batch = {"image": rng.integers(256, size=(2, 1, 1, 3), dtype="u1") + np.zeros((8, 8, 3), "u1")}
    batch |= {"label": np.array([-1, -1]), "mask": np.ones(2, bool)}
    batch |= batch_augment.draw(aug, 2, (8, 8), rng)
    task = Distillation(
        *(student.module, student.preprocessing, range(3)),
        aug=aug,
        teacher=teacher.module,
        teacher_preprocessing=teacher.preprocessing,
        view=student.preprocessing,
        order=(2, 0, 1),
        how=DistillationSettings(),
    )
    params = student.to_weights().params | {"@teacher": teacher.to_weights().params}
    found = jax.jit(lambda x: task.losses(x, batch, jax.random.key(0)).total)(params)

    colours, share = batch["image"][:, :1, :1].astype("f"), batch["blend"][0]
    mixed = (1 - share) * colours + share * colours[::-1]
    ours, theirs = (
        jax.nn.log_softmax(x(normalise(mixed + np.zeros((*pp.size, 3), "f"), pp)))
        for x, pp in ((student, student.preprocessing), (teacher, teacher.preprocessing))
    )
    theirs = theirs[:, [2, 0, 1]]
    np.testing.assert_allclose(found, (np.exp(theirs) * (theirs - ours)).sum(1), atol=1e-4)


def saved(path, model, **changes):
    weights = dataclasses.replace(model.to_weights(), **changes)
    vit_jax.Model(weights).export(path, "npz", overwrite=True)
    return path


@pytest.fixture
def extra(tmp_path):
    """A flat folder, of other images than `colours`'."""
    for path in [*colour_folders(tmp_path / "extra", 16, seed=2).glob("*/*")]:
        path.rename(tmp_path / f"extra/{path.parent.name}{path.name}")
    return tmp_path / "extra"


@pytest.mark.parametrize("once", [False, True])
def test_a_student_learns_classes_that_only_the_teacher_shows(train, trained, extra, once):
    """The teacher's classes are in another order and case, and the one label is of one class."""
    model = vit_jax.load(trained)
    params = model.to_weights().params
    params["head"] = {name: x[..., ::-1] for name, x in params["head"].items()}
    labels = tuple(map(str.upper, model.labels[::-1]))
    teacher = saved(extra.parent / "teacher.npz", model, params=params, labels=labels)
    flags = flags_of(teacher=teacher, unlabelled=extra, pp__train="train[:1]", total_steps=24)
    flags += flags_of(distillation__once=once, aug__mixup=0.2, distillation__targets="hard")
    outcome = train(*flags)
    assert "Unlabelled: 48 more images" in outcome.err, outcome.err
    assert read_results(train.workdir)["top1"] == 1
    assert params_of(train.workdir).keys() == flatten(params).keys()

    moved = teacher.rename(teacher.with_name("moved.npz"))
    assert train(*flags, f"--config.teacher={moved}").status == 0
    saved(teacher, model)
    assert "the teacher was weights" in train(*flags).refusal()


def test_evaluation_images_do_not_enter(train, trained, colours, extra):
    Image.open(colours / "test/blue/0.png").save(extra / "other name.tiff")
    shutil.copy(colours / "train/blue/0.png", extra / "labelled.png")
    flags = flags_of(teacher=trained, unlabelled=extra)
    refusal = train(*flags).refusal()
    assert f"other name.tiff is {colours}/test/blue/0.png" in refusal
    whole = flags_of(unlabelled=colours, pp__unlabelled="train+test")
    assert "21 of the unlabelled images" in train(*flags, *whole).refusal()
    assert "teacher have seen them" in train(*flags, "--config.sweep=weight_decay=0,1").refusal()
    assert not (train.workdir / "trials").exists()
    shutil.rmtree(train.workdir, ignore_errors=True)
    dry = train(*flags, "--config.leaks=drop", "--config.distillation.once", "--dry_run")
    assert "Unlabelled: 48 more images" in dry.err
    assert "Steps: 12" in dry.out
    assert "teacher's outputs" not in dry.err


@pytest.mark.parametrize(
    ("classes", "problem", "message"),
    [
        (("blue", "green", "pink"), "single_label", "no class called red"),
        ((*COLOURS, "pink"), "single_label", "with pink besides"),
        (tuple(COLOURS), "multi_label", "can't be a teacher"),
    ],
)
def test_a_teacher_must_have_the_datas_classes(train, tmp_path, classes, problem, message):
    model = model_of(tiny_vit(num_layers=1, num_classes=len(classes)), labels=classes)
    teacher = saved(tmp_path / "teacher.npz", model, problem=problem)
    assert message in train(f"--config.teacher={teacher}").refusal()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"unlabelled": "x"},
            "unlabelled would have no effect, because it only applies to distillation",
        ),
        ({"task": "distil"}, "needs --config.teacher"),
        ({"teacher": "x", "class_balance": "weights"}, "class_balance would have no effect"),
        ({"teacher": "x", "method": "linear", "pp__augment": "none"}, "has a loss of its own"),
        (
            {"teacher": "x", "distillation__targets": "hard", "distillation__temperature": 2},
            "the targets are hard",
        ),
    ],
)
def test_refusals(train, keys, message):
    assert message in train(*flags_of(**keys)).refusal()


def test_a_sweep_keeps_its_validation_images_out_and_computes_outputs_once(
    train, trained, colours, command, tmp_path
):
    sweep = "--config.sweep=weight_decay=0,0.03", f"--config.teacher={trained}"
    assert "the teacher have seen them all" in train(*sweep, recipe=TINY_RUN).refusal()
    weights = dataclasses.replace(vit_jax.load(trained).to_weights(), seen=None)
    export(weights, "npz", teacher := tmp_path / "teacher.npz")  # As if it were published.
    shutil.rmtree(train.workdir, ignore_errors=True)
    flags = flags_of(teacher=teacher, unlabelled=colours, pp__train="train[:20]", batch=8)
    flags += flags_of(pp__crop=16, total_steps=12, distillation__once=True, optimizer="adamw")
    outcome = train(
        *flags, "--config.sweep=base_lr=0,0.03", recipe=["--config=distil:testing,hard"]
    )
    assert outcome.status == 0, outcome.err
    assert outcome.err.count("Unlabelled: 28 more images") == outcome.err.count("Unlabelled")
    assert outcome.err.count("Computing the teacher's outputs") == 2
    assert read_results(train.workdir)["selected"] == {"base_lr": 0.03}
    assert "dist" in params_of(train.workdir / "seed0")
    scores = command("eval", f"--model={train.workdir}/seed0", f"--dataset={colours}", "--json")
    assert scores.json()["top1"] == pytest.approx(read_results(train.workdir)["top1"])
