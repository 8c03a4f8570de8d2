"""Distillation: a student learns from a teacher's outputs, on images with and without labels.

Soft targets are Hinton et al.'s (arXiv 1503.02531), on the same view for both models (Beyer et al.,
arXiv 2106.05237). Hard ones, and the token that takes the teacher's side, are DeiT's.
"""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from vit_jax.config.class_lists import class_names
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import DistillationSettings, ImageSettings, Settings
from vit_jax.data.augment import batch_augment, on_device
from vit_jax.data.source import Address, Split, problem_of
from vit_jax.data.unlabelled import NO_LABEL, open_images, without_labels
from vit_jax.devices import hosts
from vit_jax.errors import UserError, abridged
from vit_jax.model import in_precision
from vit_jax.models.head import require_logits
from vit_jax.models.params.tree import Params
from vit_jax.splits.unlabelled import usable_unlabelled
from vit_jax.tasks.base import Context
from vit_jax.tasks.classification.features import loader_for
from vit_jax.tasks.classification.single_label import SingleLabel
from vit_jax.tasks.classification.task import Classify
from vit_jax.tasks.forward import Forward
from vit_jax.tasks.job import Arrays, Job, Losses
from vit_jax.tasks.start import Data, ReadWeights, address_of, choose_splits
from vit_jax.tasks.stored_outputs import WithOutputs, outputs_of
from vit_jax.tasks.teacher_labels import LabelledByTeacher
from vit_jax.weights import zero_shot
from vit_jax.weights.labels import match_classes
from vit_jax.weights.sources import read_weights
from vit_jax.weights.weights import Weights, digest_of

_LOG = logging.getLogger(__name__)

Rows = Float[Array, "batch classes"]

_TEACHER = "@teacher"  # Its branch among the job's constants. No layer can have that name.


def targets_from_teacher(logits: Rows, how: DistillationSettings) -> Rows:
    """Converts a teacher's logits to the soft or hard targets of its student."""
    if how.targets == "hard":
        return jax.nn.one_hot(logits.argmax(-1), logits.shape[-1])
    return jax.nn.softmax(logits / how.temperature)


def distillation_losses(
    for_labels: Rows,
    for_teacher: Rows,
    labels: Rows,
    teacher_targets: Rows,
    how: DistillationSettings,
) -> dict[str, Array]:
    """Returns the two terms of (1 - w) CE(labels) + w D(teacher), from the student's logits.

    D is T^2 KL(teacher || student) at the temperature T, or CE with hard targets. The `labels` of
    an unlabelled image sum to 0, and of a mixture to its labelled share. D stands in for the rest.
    """

    def divergence(logits: Rows) -> Array:
        if how.targets == "hard":
            return optax.softmax_cross_entropy(logits, teacher_targets)
        softened = jax.nn.log_softmax(logits / how.temperature)
        return how.temperature**2 * optax.kl_divergence(softened, teacher_targets)

    unlabelled = (1 - how.weight) * (1 - labels.sum(-1))
    return {
        "labels": (1 - how.weight) * optax.softmax_cross_entropy(for_labels, labels),
        "teacher": how.weight * divergence(for_teacher) + unlabelled * divergence(for_labels),
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Distillation(SingleLabel):
    """A student's bound task. With `distillation.once`, batches bring the teacher's `outputs`.

    Attributes:
      view: the size at which images are cropped and augmented, for both models.
      order: the teacher's output for each of the student's.
    """

    teacher: Any
    teacher_preprocessing: Preprocessing
    view: Preprocessing
    order: tuple[int, ...]
    how: DistillationSettings

    def losses(self, params: Params, batch: Arrays, key: Array) -> Losses:
        """Returns each example's loss on its label and on the teacher's targets."""
        params, order = dict(params), np.array(self.order)
        targets = self._targets(batch, len(order)) * (batch["label"] != NO_LABEL)[:, None]
        if self.how.once:  # They are mixed as labels are.
            targets = jnp.hstack(
                [targets, targets_from_teacher(batch["outputs"][:, order], self.how)]
            )
        views, targets = batch_augment.apply(batch, targets, self.aug, self.view)
        if self.how.once:
            targets, teacher_targets = jnp.hsplit(targets, 2)
        else:
            teacher = Forward(self.teacher, params.pop(_TEACHER))
            logits = teacher(
                on_device.convert_preprocessing(views, self.view, self.teacher_preprocessing)
            )
            teacher_targets = targets_from_teacher(logits.astype(jnp.float32)[:, order], self.how)

        student = Forward(self.module, params, key)
        images = on_device.convert_preprocessing(views, self.view, self.preprocessing)
        has_token = getattr(self.module, "distillation_token", False)
        both = student(images, method="token_logits") if has_token else [student(images)] * 2
        for_labels, for_teacher = (x.astype(jnp.float32) for x in both)
        terms = distillation_losses(for_labels, for_teacher, targets, teacher_targets, self.how)
        return student.with_sown(terms, len(images))


class Distil(Classify):
    """Classification with a `teacher`."""

    config_keys = Classify.config_keys - {
        *("loss", "class_balance", "calibrate", "head_shots", "resolution_schedule")
    } | {"teacher", "distillation.", "unlabelled", "pp.unlabelled"}

    def data(self, settings: Settings, given: Any = None) -> Data:
        """Opens labelled data or, with `distillation.classes`, any images."""
        if not settings.distillation.classes:
            return super().data(settings, given)
        teacher = _teacher(settings, class_names(settings.distillation.classes))
        images = open_images(address_of(settings), given)
        dataset = LabelledByTeacher(images, in_precision(teacher, settings.precision), settings)
        _LOG.info("The teacher labels the images, so every score is the agreement with it.")
        return Data.of(dataset, dataset.classes, *choose_splits(dataset, settings))

    def can_calibrate(self) -> bool:
        """Returns False, since a student's outputs follow its teacher's."""
        return False

    def definitions(self, settings: Settings) -> dict[str, str]:
        """Returns a digest of the teacher, so that a run resumes only with the same one."""
        if not settings.teacher:  # It may be swept.
            return {}
        facts = {"teacher": f"weights {digest_of(_read_teacher(settings))[:16]}"}
        hosts.require_same(facts, "give each the same weights")
        return facts

    def training_data(self, settings: Settings, data: Data) -> Data:
        """Returns the labelled images, followed by the unlabelled ones that may be trained on."""
        if problem_of(data.dataset) != "single_label":
            raise UserError(
                f"Distillation is for one label to an image, and the data is "
                f"{problem_of(data.dataset)}."
            )
        if not settings.unlabelled:
            return data
        splits = data.train, data.validation, data.reported or data.test
        extra, hashes = usable_unlabelled(_unlabelled(settings, data), *splits, settings.leaks)
        _LOG.info("Unlabelled: %d more images, from %s.", extra.size, settings.unlabelled)
        both = Split.joined(data.train.name, [data.train, without_labels(extra)])
        return data.replace(train=both, unlabelled=hashes)

    def first_weights(self, settings: Settings, data: Data, read: ReadWeights) -> Weights:
        """Returns a classifier's starting weights, ignoring a recipe's `head_shots`."""
        return super().first_weights(dataclasses.replace(settings, head_shots=0), data, read)

    def fitted_weights(
        self, settings: Settings, data: Data, weights: Weights, context: Context
    ) -> Weights:
        """Returns the weights unchanged, since the head learns from the teacher."""
        return weights

    def job(self, settings: Settings, data: Data, weights: Weights, context: Context) -> Job:
        """Returns the job. The teacher is among its constants, which no checkpoint holds."""
        teacher = in_precision(_teacher(settings, data.classes), settings.precision)
        how, view = settings.distillation, weights.preprocessing
        if not how.once:
            view = _view(view, teacher.preprocessing, data.train, settings.pp)
        task = Distillation(
            weights.module,
            weights.preprocessing,
            range(len(data.classes)),
            label_smoothing=settings.label_smoothing,
            aug=settings.aug,
            with_logits=bool(settings.metrics),
            teacher=teacher.module,
            teacher_preprocessing=teacher.preprocessing,
            view=view,
            order=_matched(teacher, data),
            how=how,
        )
        train: Any = loader_for(data.train, view, settings, settings.cache_mb)
        if how.once:
            train = WithOutputs(train, outputs_of(teacher, data.train, settings, context.is_dry))
        test, scorer = self.scoring(settings, data, data.test, weights, context)
        job = Job(task, train, test, context.total_steps, scorer=scorer)
        constants = {} if how.once else {_TEACHER: teacher.params}
        marks = {"labels_from_teacher": 1} if how.classes else {}
        return dataclasses.replace(
            job, score_names=task.score_names, constants=constants, extra_results=marks
        )


def _read_teacher(settings: Settings) -> Weights:
    """Returns the teacher as it was saved. One that needs no text is checked at once."""
    if not settings.teacher:
        raise UserError("Distillation needs --config.teacher, which is any source of weights.")
    teacher = read_weights(settings.teacher, {})
    return teacher if teacher.text else _checked(teacher, settings)


def _teacher(settings: Settings, classes: Sequence[str]) -> Weights:
    """Returns the teacher. CLIP or SigLIP gets its head from the names of the classes."""
    teacher = _read_teacher(settings)
    if teacher.text or settings.prompt or settings.distillation.classes:
        teacher = zero_shot.for_data(teacher, classes, "single_label", settings.prompt)
    return _checked(teacher, settings)


def _checked(teacher: Weights, settings: Settings) -> Weights:
    try:
        teacher.require_classifier()
        teacher.require_trained_head()
        require_logits(teacher.module, teacher.preprocessing.size)
        teacher.preprocessing.require_rgb_or_grey()
        if teacher.problem != "single_label":
            raise UserError(f"It is for {teacher.problem}, and not for one label to an image.")
    except UserError as error:
        raise UserError(f"{settings.teacher} can't be a teacher. {error}") from error
    return teacher


def _matched(teacher: Weights, data: Data) -> tuple[int, ...]:
    """Returns the teacher's output index for each of the data's classes."""
    count, ordered = teacher.module.num_classes, getattr(data.dataset, "ordered", False)
    try:
        order = match_classes(data.classes, teacher.labels, count, ordered=ordered)
    except UserError as error:
        raise UserError(f"The teacher's classes are not the data's. {error}") from error
    if sorted(order) != [*range(count)]:
        names = teacher.labels or [*map(str, range(count))]
        extra = [name for index, name in enumerate(names) if index not in order]
        besides = f", with {abridged(extra)} besides" if extra else ""
        raise UserError(
            f"The teacher's classes are not the data's: it has {count} for {len(order)}{besides}; "
            "fine-tune it on the data first."
        )
    return tuple(order)


def _unlabelled(settings: Settings, data: Data) -> Split:
    """Opens the unlabelled split: by default `train`, or all of a data set that has no splits."""
    address = Address(settings.unlabelled or "", settings.tfds_data_dir, settings.tfds_manual_dir)
    is_own = address.path.resolve() == Address(settings.dataset or "").path.resolve()
    dataset = data.dataset if is_own else open_images(address)
    is_whole = getattr(dataset, "holds_out", False) and not is_own
    split: Split = dataset.split(settings.pp.unlabelled or ("all" if is_whole else "train"))
    split.check()
    return split


def _view(
    student: Preprocessing, teacher: Preprocessing, images: Split, pp: ImageSettings
) -> Preprocessing:
    """Returns the preprocessing of the crop that both models see.

    It is the student's, in colour, and enlarged if that shows the teacher more of the images.
    """
    side, scale = max(student.size), max(teacher.size) / max(student.size)
    has_more = scale > 1 and any(min(x[:2]) > side for x in images.sample_shapes())
    if has_more and pp.augmentation != "resize_crop":  # That one's crops are counted in pixels.
        rows, columns = (round(n * scale) for n in student.size)
        student = dataclasses.replace(student, size=(rows, columns))
    return student.with_channels(3)
