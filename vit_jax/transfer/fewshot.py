"""Scores frozen features from a few labelled images, by the ViT paper's ridge probe and by k-NN."""

import dataclasses
import logging
import statistics
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from vit_jax.config import lists
from vit_jax.config.settings import ImageSettings, Settings
from vit_jax.data import damage
from vit_jax.data.pipeline.batch import LEFT_OUT
from vit_jax.data.source import Split, problem_of
from vit_jax.errors import UserError
from vit_jax.io.storage import as_path
from vit_jax.ops.ridge import ridge
from vit_jax.splits import older_runs
from vit_jax.splits.owner import SplitOwner
from vit_jax.splits.scoring import Scored, check_unseen
from vit_jax.tasks import start
from vit_jax.tasks.classification.features import Extractor, Features
from vit_jax.training.run import MakeProbe
from vit_jax.weights.seen import SeenImages
from vit_jax.weights.weights import Params, Weights

_LOG = logging.getLogger(__name__)

_CONSTANT = 100.0  # A feature so large that the penalty hardly touches its weight, the bias.
_CROP_FRACTION = 224 / 256
_VOTE_TEMPERATURE = 0.07


def ridge_scores(
    support: Float[np.ndarray, "points width"],
    labels: Int[np.ndarray, " points"],
    queries: Float[np.ndarray, "queries width"],
    num_classes: int,
    l2: float,
) -> Float[np.ndarray, "queries classes"]:
    """Fits W to minimise |XW - Y|^2 + l2 |W|^2 on the support, and returns the queries' scores.

    The features are standardised by the support's mean and deviation.
    """
    mean, std = support.mean(axis=0, dtype=np.float64), support.std(axis=0, dtype=np.float64)

    def prepared(features: np.ndarray) -> np.ndarray:
        return np.c_[(features - mean) / (std + 1e-5), np.full(len(features), _CONSTANT)]

    return prepared(queries) @ ridge(prepared(support), labels, num_classes, l2)


def nearest_classes(
    support: Float[np.ndarray, "points width"],
    labels: Int[np.ndarray, " points"],
    queries: Float[np.ndarray, "queries width"],
    neighbours: int,
) -> Int[np.ndarray, " queries"]:
    """Returns the class that each query's nearest points vote for, as in DINO (arXiv 2104.14294).

    Nearness is the cosine, and a vote weighs exp(cosine / 0.07).
    """
    from sklearn.neighbors import KNeighborsClassifier  # Importing it takes a noticeable time.

    classifier = KNeighborsClassifier(
        min(neighbours, len(support)),
        weights=lambda distances: np.exp(-distances / _VOTE_TEMPERATURE),
        metric="cosine",
    )
    with warnings.catch_warnings():  # With one shot, there are as many classes as points.
        warnings.filterwarnings("ignore", "The number of unique classes")
        return np.asarray(classifier.fit(support, labels).predict(queries))


def extractor_for(weights: Weights, settings: Settings) -> Extractor:
    """Returns an extractor that squashes images to 8/7 of the model's size and takes the centre."""
    crop = dataclasses.replace(weights.preprocessing, squash=True, crop_fraction=_CROP_FRACTION)
    return Extractor(weights.module, crop, settings)


class Probe:
    """A few-shot probe on the data set that the settings name, with its shots drawn for each seed.

    Given what the model has `seen`, the probe is scored on images that it was not trained on.

    Attributes:
      marks: the entry that marks its scores, if they are on images of the support or of training.
    """

    def __init__(
        self, settings: Settings, *, skip_unreadable: bool, seen: SeenImages | None = None
    ) -> None:
        dataset = start.open_data(settings)
        if problem_of(dataset) != "single_label":
            raise UserError(
                f"The few-shot probe needs one label for each of {settings.dataset}'s images."
            )
        # A split that the user has named is scored whatever the model has seen, and is marked.
        seen, is_named = seen and older_runs.complete_record(seen, dataset), bool(settings.pp.test)
        owner = SplitOwner(dataset, None if is_named else seen)
        train, self.test = owner.separate(*start.choose_splits(dataset, settings))
        flattered = check_unseen(self.test, seen, is_named=True).seen if is_named else 0
        self.marks = Scored(self.test, max(flattered, owner.named_twice)).marks()
        self._shots, seeds = lists.shots_and_seeds(settings.fewshot)
        self._classes, self._l2 = len(dataset.classes), settings.fewshot.l2
        self._neighbours = settings.fewshot.neighbours
        self._skip_unreadable = skip_unreadable

        labels, most = np.array(train.labels()), max(self._shots)
        members = [np.flatnonzero(labels == label) for label in range(self._classes)]
        if few := sum(len(images) < most for images in members):
            _LOG.warning(
                "%d of the classes of %s have under %d images in %s (the least is %d); "
                "they give what they have.",
                *(few, settings.dataset, most, train.name, min(map(len, members))),
            )
        # For each seed and class. Fewer shots take the first of the same images.
        generators = map(np.random.default_rng, seeds)
        self._draws = [[rng.permutation(x)[:most] for x in members] for rng in generators]
        self._used = np.unique(np.concatenate([x for draw in self._draws for x in draw]))
        self._support = train.subset(train.name, self._used.tolist())

    def __call__(self, extract: Extractor, params: Params) -> dict[str, Any]:
        """Returns `examples`, and under `shots` each number's `top1` and `knn_top1`."""
        (support, usable), (test, counted) = (
            self._checked(extract(params, split), split) for split in (self._support, self.test)
        )

        def accuracies(draw: list[np.ndarray], shots: int) -> list[float]:
            rows = np.searchsorted(self._used, np.concatenate([x[:shots] for x in draw]))
            known = support.values[rows[usable[rows]]], support.labels[rows[usable[rows]]]
            by_ridge = ridge_scores(*known, test.values, self._classes, self._l2).argmax(axis=1)
            by_votes = nearest_classes(*known, test.values, self._neighbours)
            return [float(np.mean((x == test.labels)[counted])) for x in (by_ridge, by_votes)]

        def summary(shots: int) -> dict[str, Any]:
            ridge, votes = np.transpose([accuracies(x, shots) for x in self._draws]).tolist()
            return {
                **{"top1": statistics.fmean(ridge), "top1_by_seed": ridge},
                **{"knn_top1": statistics.fmean(votes), "knn_top1_by_seed": votes},
            }

        by_shots = {str(shots): summary(shots) for shots in self._shots}
        return {"examples": int(counted.sum()), **self.marks, "shots": by_shots}

    def _checked(self, features: Features, split: Split) -> tuple[Features, np.ndarray]:
        damaged = [x for x in features.failures if x and not x.startswith(LEFT_OUT)]
        damage.require_few_damaged(damaged, split.size, split.name)
        for message in damaged:
            if not self._skip_unreadable:
                raise UserError(f"{message} Remove it, or pass --skip_unreadable.")
            _LOG.warning("%s It is left out of the few-shot probe.", message)
        if not np.isfinite(features.values).all():
            raise UserError(f"The model's features of {split.name} are not finite.")
        return features, features.failures == ""


def probes_for_training(settings: Settings) -> MakeProbe | None:
    """Opens the data sets in `fewshot.datasets`, each written `DATA[@TRAIN[@TEST]]`."""
    probes: dict[str, Probe] = {}
    for item in lists.items(settings.fewshot.datasets or ""):
        data, *splits = [item] if Path(item).expanduser().exists() else item.split("@", 2)
        path = as_path(data)
        name = path.resolve().name if path.is_dir() else data.partition(":")[0].replace("/", "_")
        if name in probes:
            raise UserError(f"Two sets in fewshot.datasets are called {name}; rename one.")
        pp = ImageSettings(splits[0] if splits else "train", splits[1] if splits[1:] else None)
        keys: dict[str, Any] = dict.fromkeys(("problem", *start.TABLE_KEYS))  # Those are the run's.
        own = dataclasses.replace(settings, dataset=data, pp=pp, **keys)
        probes[name] = Probe(own, skip_unreadable=True)
    return _Probes(probes, settings) if probes else None


@dataclasses.dataclass(frozen=True)
class _Probes:
    by_name: dict[str, Probe]
    reading: Settings

    @property
    def scored(self) -> list[Split]:
        return [probe.test for probe in self.by_name.values()]

    def __call__(self, weights: Weights) -> Callable[[Params], dict[str, float]]:
        extract = extractor_for(weights, self.reading)

        def scalars(params: Params) -> dict[str, float]:
            scores = {
                f"fewshot/{name}_{shots}shot{ending}": score[key]
                for name, probe in self.by_name.items()
                for shots, score in probe(extract, params)["shots"].items()
                for key, ending in (("top1", ""), ("knn_top1", "_knn"))
            }
            _LOG.info("%s", ", ".join(f"{name} {top1:.4f}" for name, top1 in scores.items()))
            return scores

        return scalars
