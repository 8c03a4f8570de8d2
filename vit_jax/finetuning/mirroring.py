"""Checks whether mirroring an image keeps its label.

It does if each class looks the same in a mirror. So we describe each example and its mirror image,
and take the difference. For cats those differences point every way, since cats face both ways. For
arrows that point left they agree with each other. One class whose differences agree is enough to
turn mirroring off, and so are too few examples to tell, or features that are blind to the classes.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import cv2
import numpy as np

from vit_jax.data.damage import UnreadableImageError
from vit_jax.data.dense.objects import training_objects
from vit_jax.data.dense.source import Scene, Scenes
from vit_jax.data.source import Split
from vit_jax.finetuning.altered_images import altered
from vit_jax.finetuning.choices import Verdict
from vit_jax.tasks.classification.features import Features
from vit_jax.weights.weights import Weights

_FEWEST, _ENOUGH, _MOST = 4, 15, 20  # Examples of each class.
_LEAST_ACCURACY = 0.65  # In telling two classes apart. It is two deviations above guessing on 40.
_MOST_UNCHECKED = 0.05  # The share of the examples that may be in classes with fewer.
_MOST_SCENES = 200
_FAINT = 0.05  # So many scenes would show even uneven lighting, which changes no label.
_THUMBNAIL = (12, 12)
_TRIALS, _LEVEL = 500, 0.02  # Of the test, in which each difference gets a random sign.


def sample_size(classes: int, images: int) -> int:
    """Returns the most mirror images whose features the check of a classifier computes."""
    return min(_MOST * max(classes, 2), images)


def check_classes(
    train: Split, weights: Weights, features_of: Callable[[Split], Features]
) -> Verdict:
    """Checks a classifier's data, by the pixels and by the pretrained model's features."""
    groups = _examples_by_class(train, weights)
    sizes = np.array([len(members) for members in groups.values()])
    if sizes[sizes < _FEWEST].sum() >= _MOST_UNCHECKED * sizes.sum():
        return Verdict(False, "the classes have too few images to check it on")
    chosen = sorted({*itertools.chain(*groups.values())})
    sample = train.subset("the mirror check", chosen)
    readable = sample.with_pixel_options(weights.preprocessing.pixel_options)
    mirrored = altered(sample, weights, "mirror images", lambda pixels, _: pixels[:, ::-1])
    plain, thumbnails = features_of(sample), np.zeros((sample.size, 3 * np.prod(_THUMBNAIL)))
    for index in np.flatnonzero(plain.failures == "").tolist():
        thumbnails[index] = _asymmetry(readable.read(index)[0])
    features = (plain.values - features_of(mirrored).values) * (plain.failures == "")[:, None]
    rows = {name: np.searchsorted(chosen, x) for name, x in groups.items() if len(x)}
    verdict = _verdict([(name, x[rows[name]]) for name in rows for x in (features, thumbnails)])
    if verdict.is_on and not _tells_classes_apart([plain.values[x] for x in rows.values()]):
        return Verdict(False, "the pretrained features confuse classes that a mirror might swap")
    return verdict


def check_scenes(train: Scenes) -> Verdict:
    """Checks dense data, by the look and by the position of one region of each class an image."""
    looks, positions = collections.defaultdict(list), collections.defaultdict(list)
    for index in np.random.default_rng(0).permutation(train.size)[:_MOST_SCENES].tolist():
        with contextlib.suppress(UnreadableImageError):
            pixels, scene = train.read(index)
            for label, (x, y, width, height) in _regions(scene, train.category_ids, index):
                looks[label].append(_asymmetry(pixels[y : y + height, x : x + width]))
                positions[label].append([x + width / 2 - scene.size[1] / 2])
    names = {label: f"the class {train.classes[label]!r}" for label in looks}
    if not looks or min(map(len, looks.values())) < 2 * _FEWEST:
        return Verdict(False, "a class is in too few images to check it on")
    return _verdict(
        [(names[n], np.array(x[n])) for n in sorted(looks) for x in (looks, positions)], _FAINT
    )


def _examples_by_class(train: Split, weights: Weights) -> dict[str, Sequence[int]]:
    """Returns some images of each class, or of each target's high values and low ones."""
    names, order = weights.labels or (), np.random.default_rng(0).permutation(train.size)
    labels, indices = [], []
    for index in order[: 10 * _MOST * len(names)].tolist():
        with contextlib.suppress(UnreadableImageError):
            labels.append(train.label(index))
            indices.append(index)
    found = np.array(labels)
    if weights.problem == "regression":
        ranked = np.array(indices)[found.argsort(axis=0)].T
        count = min(_MOST, len(indices) // 2)
        ends = {"low": ranked[:, :count], "high": ranked[:, ::-1][:, :count]}
        return {f"a {end} {x!r}": ends[end][n] for end in ends for n, x in enumerate(names)}
    has = found > 0.5 if found.ndim > 1 else found[:, None] == np.arange(len(names))
    return {f"the class {x!r}": np.array(indices)[has[:, n]][:_MOST] for n, x in enumerate(names)}  # type: ignore[misc]


def _regions(
    scene: Scene, category_ids: Sequence[int], seed: int
) -> Iterator[tuple[int, Iterable[int]]]:
    """Yields each class in an image, with the box of a random object or of its largest region."""
    if not scene.read_labels:
        objects = training_objects(scene)
        shuffled = (objects[n] for n in np.random.default_rng(seed).permutation(len(objects)))
        for number, (x, y, width, height) in {
            x["category_id"]: x["bbox"] for x in shuffled
        }.items():
            box = (max(int(x), 0), max(int(y), 0), int(width), int(height))
            yield category_ids.index(number), box
        return
    labels = scene.read_labels()
    for label in np.unique(labels[labels >= 0]).tolist():
        regions = cv2.connectedComponentsWithStats((labels == label).astype(np.uint8))[2][1:]
        yield label, regions[regions[:, cv2.CC_STAT_AREA].argmax(), :4].tolist()


def _tells_classes_apart(features: Sequence[np.ndarray]) -> bool:
    """Returns whether each class's features differ from those of the class that is most like it.

    If they don't, the two may be mirror images of each other without the test's noticing. A pair
    with few examples gives too rough an answer by itself, so it counts only towards the median.
    """
    classes = [x.astype(float) for x in features if len(x) >= _FEWEST]
    if len(classes) < 2:
        return False
    means, accuracies, sure = np.array([x.mean(axis=0) for x in classes]), [], []
    for index, own in enumerate(classes):
        distances = np.linalg.norm(means - means[index], axis=1)
        distances[index] = np.inf
        other = classes[distances.argmin()]
        accuracies.append((_nearer_own_mean(own, other) + _nearer_own_mean(other, own)) / 2)
        if min(len(own), len(other)) >= _ENOUGH:
            sure.append(accuracies[-1])
    return min([float(np.median(accuracies)), *sure]) >= _LEAST_ACCURACY


def _nearer_own_mean(own: np.ndarray, other: np.ndarray) -> float:
    """Returns the share of `own` that is nearer to the mean of the rest of it than to `other`'s."""
    rest = (own.sum(axis=0) - own) / (len(own) - 1)
    to_rest, to_other = (np.linalg.norm(own - x, axis=1) for x in (rest, other.mean(axis=0)))
    return float(np.mean(to_rest < to_other))


def _asymmetry(pixels: np.ndarray) -> np.ndarray:
    """Returns a thumbnail less its mirror image."""
    small = cv2.resize(pixels, _THUMBNAIL, interpolation=cv2.INTER_AREA).astype(float)
    return np.ravel(small - small[:, ::-1])


def _verdict(differences: Sequence[tuple[str, np.ndarray]], faint: float = 0.0) -> Verdict:
    """Tests whether any set of differences agrees more than it would with random signs.

    A set whose mean cosine is under `faint` passes, however sure that agreement is.
    """
    rng, found, by_chance = np.random.default_rng(0), [], []
    for _, x in differences:
        directions = x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-6)
        cosines = directions @ directions.T
        np.fill_diagonal(cosines, 0)
        is_faint = cosines.sum() < faint * len(x) * (len(x) - 1)
        cosines /= max(np.sqrt(2 * np.square(cosines).sum()), 1e-6)  # Chance has a deviation of 1.
        signs = rng.choice([-1.0, 1.0], (_TRIALS, len(x)))
        found.append(-np.inf if is_faint else cosines.sum())
        by_chance.append(((signs @ cosines) * signs).sum(axis=1))
    if max(found) > np.quantile(np.max(by_chance, axis=0), 1 - _LEVEL) + 1e-6:
        return Verdict(
            False, f"{differences[found.index(max(found))][0]} looks different in a mirror"
        )
    return Verdict(True, "every class looks the same in a mirror")
