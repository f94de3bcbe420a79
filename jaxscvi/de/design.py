"""How pseudobulks are weighed when cells are the replicates: by shared batch."""

from typing import NamedTuple

import numpy as np

from jaxscvi.de.groups import Comparison
from jaxscvi.de.sums import Sums
from jaxscvi.support.messages import some, spelled


class Pseudobulks(NamedTuple):
    """The codes that all the cells of a pseudobulk share, each of shape (pseudobulks,)."""

    group: np.ndarray
    batch: np.ndarray
    sample: np.ndarray
    panel: np.ndarray

    def sides(self, comparison: Comparison) -> tuple[np.ndarray, np.ndarray]:
        """Masks of those on each side."""
        return comparison.sides(self.group)


class Untestable(ValueError):
    """The groups cannot be compared, whatever their counts."""


class Side(NamedTuple):
    """One group's pseudobulks, and their shares in its mean: a column that sums to 1."""

    sums: Sums
    shares: np.ndarray


def require_shared_batch(
    comparison: Comparison, pseudobulks: Pseudobulks, batch_names: list[str]
) -> np.ndarray:
    """The codes of the batches that hold cells of both sides."""
    first, second = (np.unique(pseudobulks.batch[side]) for side in pseudobulks.sides(comparison))
    shared = np.intersect1d(first, second)
    if not len(shared):
        places = [some(batch_names[code] for code in codes) for codes in (first, second)]
        reason = f"share no batch (the first is in {places[0]}, the second in {places[1]})"
        raise confounded(comparison, reason)
    return shared


def confounded(comparison: Comparison, reason: str) -> Untestable:
    """The error for groups that cannot be compared within a batch."""
    by_sample = spelled("pass sample_key", "use jaxscvi de --sample-key")
    as_they_are = spelled("batch_correction=False", "--no-batch-correction")
    return Untestable(
        f"The groups of {comparison} {reason}, so their difference cannot be told from the batch "
        f"effect. If each batch is one donor or sample, {by_sample} with that column. If the batch "
        f"is the very condition you are testing, pass {as_they_are}, which counts batch effects as "
        "differences."
    )


def by_batch(
    comparison: Comparison, pseudobulks: Pseudobulks, sums: Sums, batch_names: list[str]
) -> tuple[Side, Side]:
    """Give each shared batch one weight on both sides, as Mantel and Haenszel do."""
    shared = require_shared_batch(comparison, pseudobulks, batch_names)
    first, second = (
        sums.merge(s, pseudobulks.batch, shared) for s in pseudobulks.sides(comparison)
    )
    weights = first.w * second.w / (first.w + second.w)
    return Side(first, weights / weights.sum()), Side(second, weights / weights.sum())
