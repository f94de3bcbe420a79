"""How the units of one comparison are weighed: by shared batch, or by sample."""

from typing import NamedTuple

import numpy as np

from jaxscvi.de.groups import Comparison
from jaxscvi.de.sums import Sums
from jaxscvi.messages import some

# The squared coefficient of variation between samples that their weights assume.
_TYPICAL_SAMPLE_SPREAD = 0.03


class Units(NamedTuple):
    """The group, batch and sample that the cells of each unit share: codes of shape (units,)."""

    group: np.ndarray
    batch: np.ndarray
    sample: np.ndarray


class Side(NamedTuple):
    """One group's merged units, and their shares in its mean: shape (units, 1), summing to 1."""

    sums: Sums
    shares: np.ndarray


class Replicates(NamedTuple):
    """The samples' weights, and an orthonormal basis of the weighted design's columns."""

    weights: np.ndarray
    basis: np.ndarray


def require_shared_batch(
    comparison: Comparison, units: Units, batch_names: list[str]
) -> np.ndarray:
    """The codes of the batches that hold cells of both sides."""
    first, second = (np.unique(units.batch[side]) for side in comparison.sides(units.group))
    shared = np.intersect1d(first, second)
    if not len(shared):
        places = [some(batch_names[code] for code in codes) for codes in (first, second)]
        raise _confounded(
            comparison, f"share no batch (the first is in {places[0]}, the second in {places[1]})"
        )
    return shared


def _confounded(comparison: Comparison, reason: str) -> ValueError:
    return ValueError(
        f"The groups of {comparison} {reason}, so their difference cannot be told from the batch "
        "effect. If each batch is one donor or sample, pass sample_key with that column. If the "
        "batch is the very condition you are testing, pass batch_correction=False, which counts "
        "batch effects as differences."
    )


def by_batch(
    comparison: Comparison, units: Units, sums: Sums, batch_names: list[str]
) -> tuple[Side, Side]:
    """Give each shared batch one weight on both sides, as Mantel and Haenszel do."""
    shared = require_shared_batch(comparison, units, batch_names)
    first, second = (
        sums.merge(side, units.batch, shared) for side in comparison.sides(units.group)
    )
    weights = first.w * second.w / (first.w + second.w)
    return Side(first, weights / weights.sum()), Side(second, weights / weights.sum())


def by_sample(comparison: Comparison, units: Units, sums: Sums) -> tuple[Side, Side, Replicates]:
    """Weigh samples by the least-squares contrast of the groups, given batches and pairing."""
    sides = comparison.sides(units.group)
    samples = [np.unique(units.sample[side]) for side in sides]
    first, second = (
        sums.merge(side, units.sample, ids) for side, ids in zip(sides, samples, strict=True)
    )
    sample, is_first = np.concatenate(samples), np.repeat([1.0, 0.0], [len(ids) for ids in samples])
    n_pairs, fewest = len(np.intersect1d(samples[0], samples[1])), min(map(len, samples))

    nuisance = [np.ones((len(sample), 1))]
    if n_pairs >= max(2, fewest / 2):
        nuisance.append(sample[:, None] == np.unique(sample))
    either = sides[0] | sides[1]
    batches = np.unique(units.batch[either])
    # Where no batch holds two samples, batch effects are part of the spread between samples.
    if np.unique([units.batch[either], units.sample[either]], axis=1).shape[1] > len(batches):
        in_batch = sums.w * (units.batch[:, None] == batches)
        by_side = [
            (side & (units.sample == ids[:, None])) @ in_batch
            for side, ids in zip(sides, samples, strict=True)
        ]
        nuisance.append(np.vstack(by_side) / np.vstack([first.w, second.w]))

    pooled = (first.wy.sum(axis=0) + second.wy.sum(axis=0)) / (first.w.sum() + second.w.sum())
    typical = np.median(pooled[pooled > 0])
    noise = np.vstack([(s.ww_per_depth / typical + s.ww) / s.w**2 for s in (first, second)])
    weights = 1 / (noise + _TYPICAL_SAMPLE_SPREAD)

    left, singular, _ = np.linalg.svd(np.sqrt(weights) * np.hstack(nuisance), full_matrices=False)
    basis, group = left[:, singular > 1e-8 * singular[0]], np.sqrt(weights) * is_first[:, None]
    apart = group - basis @ (basis.T @ group)
    length = np.linalg.norm(apart)
    if fewest >= 2 and length < 1e-6 * np.linalg.norm(group):
        raise _confounded(comparison, "share no batch in which their samples can be compared")
    if fewest < 2 or len(sample) - basis.shape[1] < 2:
        raise ValueError(
            f"Too few samples for {comparison}: the groups have {len(samples[0])} and "
            f"{len(samples[1])}. Each needs at least 2, and one must be left over once batches and "
            "pairs are allowed for. Without sample_key, cells are the replicates, and the result "
            "holds for these samples only."
        )
    contrast = np.sqrt(weights) * apart / length**2
    return (
        Side(first, contrast[is_first == 1]),
        Side(second, -contrast[is_first == 0]),
        Replicates(weights, np.hstack([basis, apart / length])),
    )
