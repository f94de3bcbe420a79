"""The pseudobulks of a study, and which of them can be compared."""

from typing import NamedTuple

import numpy as np

from jaxscvi.de.groups import Comparison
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

    def take(self, chosen: np.ndarray) -> "Pseudobulks":
        """The `chosen` ones."""
        return Pseudobulks(*(codes[chosen] for codes in self))

    def distinct(self) -> tuple["Pseudobulks", np.ndarray]:
        """For a row per cell: the pseudobulks that they form, and the number of each cell's."""
        codes, of_cell = np.unique(np.stack(self), axis=1, return_inverse=True)
        return Pseudobulks(*codes), of_cell.ravel()


class Untestable(ValueError):
    """The groups cannot be compared, whatever their counts."""


def require_cells(comparison: Comparison, pseudobulks: Pseudobulks) -> None:
    """Raise `Untestable` if a side is empty, as one may be within a cell type."""
    for name, side in zip(comparison[:2], pseudobulks.sides(comparison), strict=True):
        if not side.any():
            raise Untestable(f"In {comparison}, {name} has no cells.")


def require_shared_batch(
    comparison: Comparison, pseudobulks: Pseudobulks, batch_names: list[str]
) -> np.ndarray:
    """The codes of the batches that hold cells of both sides."""
    require_cells(comparison, pseudobulks)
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


def advice_on_covariates(keys: list[str]) -> str:
    """What to do about covariates that leave nothing to test."""
    argument = spelled("covariate_keys", "--covariate-keys")
    return f"It allows for {some(keys)}; name fewer or none in {argument} to go without."
