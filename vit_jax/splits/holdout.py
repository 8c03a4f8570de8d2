"""Choosing the images to hold out of a split, so that no group is divided. A choice is a mask."""

import numpy as np
from jaxtyping import Bool, Int

from vit_jax.ops.image_copies import Copies
from vit_jax.ops.image_hashes import UNREADABLE

Mask = Bool[np.ndarray, " images"]
PerImage = Int[np.ndarray, " images"]


def last_part(size: int, count: int, groups: PerImage | None) -> Mask:
    """Chooses the last `count` images, or the last whole groups that have about as many."""
    if groups is None:
        return np.arange(size) >= size - count
    names, from_end, sizes = np.unique(groups[::-1], return_index=True, return_counts=True)
    names, sizes = names[from_end.argsort()], sizes[from_end.argsort()]
    return np.isin(groups, names[np.cumsum(sizes) - sizes < count][: len(names) - 1])


def random_part(size: int, count: int, groups: PerImage | None) -> Mask:
    """Chooses as `last_part` does, in an order that is random and always the same."""
    order, chosen = np.random.default_rng(0).permutation(size), np.empty(size, bool)
    chosen[order] = last_part(size, count, None if groups is None else groups[order])
    return chosen


def stratified_part(classes: PerImage, count: int) -> Mask:
    """Chooses `count` images at random, with each class's share as near to its size's as can be."""
    order = np.random.default_rng(0).permutation(len(classes))
    order = order[classes[order].argsort(kind="stable")]
    ordered = classes[order]
    # Spread each class's images evenly from 0 to 1, and take the lowest of all.
    places = (np.arange(len(order)) - ordered.searchsorted(ordered) + 0.5) / np.bincount(ordered)[
        ordered
    ]
    return np.isin(np.arange(len(classes)), order[places.argsort(kind="stable")[:count]])


def group_copies(digests: np.ndarray, copies: Copies, groups: PerImage | None) -> PerImage:
    """Numbers the images so that copies, and the members of a given group, share a number."""
    from scipy import sparse  # Importing it takes a noticeable time.

    _, first, distinct = np.unique(digests, return_index=True, return_inverse=True)
    images = np.arange(len(digests))
    links = [
        (images, np.where(digests == UNREADABLE, images, first[distinct])),
        tuple(first[digests[first].searchsorted(side)] for side in copies),
    ]
    if groups is not None:
        _, first, distinct = np.unique(groups, return_index=True, return_inverse=True)
        links.append((images, first[distinct]))
    rows, columns = map(np.concatenate, zip(*links, strict=True))
    graph = sparse.coo_array((np.ones(len(rows)), (rows, columns)), shape=(len(images),) * 2)
    return np.asarray(sparse.csgraph.connected_components(graph, directed=False)[1])


def whole_groups(
    wanted: Mask, priority: PerImage, groups: PerImage, classes: PerImage, barred: Mask
) -> Mask:
    """Chooses whole groups that have about as many images of each class as `wanted` has.

    Groups are tried in the order of their images' `priority`, highest first. One is passed over if
    it has a `barred` image, or if taking it would leave a class with nothing to train on.
    """
    missing = np.bincount(classes, wanted)
    quota, remaining = missing.copy(), np.bincount(classes)
    by_group = np.split(groups.argsort(kind="stable"), np.cumsum(np.bincount(groups))[:-1])
    candidates = np.argsort(-priority, kind="stable")
    candidates = candidates[~np.isin(groups[candidates], groups[barred])]
    chosen = np.zeros(len(groups), bool)
    # The second pass takes a group that is too large, for a class that would otherwise have none.
    for must_fit in (True, False):
        for image in candidates.tolist():
            label, members = classes[image], by_group[groups[image]]
            if chosen[image] or missing[label] <= 0:
                continue
            fits = len(members) <= 2 * missing[label]
            if not (fits if must_fit else missing[label] == quota[label]):
                continue
            labels, counts = np.unique(classes[members], return_counts=True)
            if (counts < remaining[labels]).all():
                chosen[members] = True
                missing[labels] -= counts
                remaining[labels] -= counts
    return chosen
