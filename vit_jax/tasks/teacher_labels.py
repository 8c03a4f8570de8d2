"""Lets a student train with no labels at all (`distillation.classes`): its teacher gives them."""

from typing import Any

from vit_jax.config.settings import Settings
from vit_jax.data.source import Split
from vit_jax.data.unlabelled import relabelled
from vit_jax.tasks.stored_outputs import outputs_of
from vit_jax.weights.weights import Weights


class LabelledByTeacher:
    """A data set of any `images`, in which each has the class that a teacher finds likeliest."""

    ordered = True
    problem = "single_label"

    def __init__(self, images: Any, teacher: Weights, settings: Settings) -> None:
        self._images, self._teacher, self._settings = images, teacher, settings
        self.classes = teacher.labels or ()
        self.layout = "images that the teacher labels"
        self.holds_out = getattr(images, "holds_out", False)
        self.split_names = getattr(images, "split_names", ())

    def split(self, spec: str) -> Split:
        """Returns a split, for which it runs the teacher unless the outputs are cached."""
        images = self._images.split(spec)
        outputs = outputs_of(self._teacher, images, self._settings, is_dry=False)()
        return relabelled(images, outputs.argmax(axis=1).tolist().__getitem__)

    def evaluation_split(self) -> str:
        """Returns the name of the split that is meant for evaluation."""
        return str(self._images.evaluation_split())
