"""The design of a comparison when samples are the replicates: their batches, pairs, covariates."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from jaxscvi.core.statistics import indicator
from jaxscvi.de import design, regression
from jaxscvi.de.covariates import Covariates
from jaxscvi.de.design import Pseudobulks, Untestable
from jaxscvi.de.groups import Comparison
from jaxscvi.de.sums import Sums
from jaxscvi.support.messages import spelled

# Two batches are linked when the samples that span them are worth about this many cells.
_LEAST_LINK = 5
MOST_TERMS = 200


class Replicates(NamedTuple):
    """A row for each sample on each side, with the terms that explain their differences."""

    sums: Sums
    is_first: np.ndarray
    factor: np.ndarray  # Each level has an intercept: the sample if they are paired, or the batch.
    columns: np.ndarray  # The further terms, with the side last.

    @property
    def freedom(self) -> int:
        """The rows that are left to show the spread."""
        return len(self.factor) - (self.factor.max() + 1) - self.columns.shape[1]


def covariate_sums(
    covariates: Covariates, sample: np.ndarray, pseudobulk: np.ndarray, w: np.ndarray
) -> sparse.csr_array:
    """Each pseudobulk's weighted sum of each number and one-hot level. The rest are by cell.

    A category whose levels each lie in one sample is part of the spread between samples.
    """
    columns = [sparse.csr_array((len(w), 0))]
    columns += [sparse.csr_array(numbers[:, None]) for numbers in covariates.numbers.values()]
    for labels in covariates.labels.values():
        if np.unique([labels.codes, sample], axis=1).shape[1] > len(labels.categories):
            columns.append(indicator(labels.codes, len(labels.categories)).T)
    return indicator(pseudobulk, pseudobulk.max() + 1, w) @ sparse.hstack(columns, format="csr")


def _linked_batches(n_cells: sparse.csr_array) -> np.ndarray:
    """From cells by (sample, batch), label the sets of batches that samples tie together."""
    links = (n_cells.T @ sparse.diags_array(1 / n_cells.sum(axis=1)) @ n_cells).tocoo()
    sizes = n_cells.sum(axis=0)
    if_well_mixed = sizes[links.row] * sizes[links.col] / sizes.sum()
    links.data *= links.data >= np.minimum(_LEAST_LINK, if_well_mixed / 4)
    return connected_components(links > 0)[1]


def _without_batch_effects(sums: Sums, row: np.ndarray, batch: np.ndarray) -> Sums:
    """Divide out the factor of each gene and batch, fitted within the rows that span batches."""
    in_row, in_batch = indicator(row, row.max() + 1), indicator(batch, batch.max() + 1)
    one_count, factors = sums.ww_per_depth.sum() / sums.w.sum(), np.ones_like(sums.wy)
    for _ in range(30 if len(row) > row.max() + 1 else 0):
        expected = sums.w * (in_row @ sums.wy / (in_row @ (sums.w * factors)))[row]
        factors = ((in_batch @ sums.wy + one_count) / (in_batch @ expected + one_count))[batch]
    return sums._replace(wy=sums.wy / factors, wwy=sums.wwy / factors, wwyy=sums.wwyy / factors**2)


def _rows(
    comparison: Comparison, pseudobulks: Pseudobulks, sums: Sums, covariates: sparse.csr_array
) -> tuple[Sums, np.ndarray, np.ndarray, np.ndarray, sparse.csr_array]:
    """A row per side and sample: its sums, whether it is on side 1, sample, block and covariates.

    A block is a set of linked batches. Rows can be compared within one, and not between two.
    """
    first, second = pseudobulks.sides(comparison)
    chosen = first | second
    codes = np.stack([second, pseudobulks.sample, pseudobulks.batch])
    keys, merged = np.unique(codes[:, chosen], axis=1, return_inverse=True)
    sums = sums.take(chosen).sum_by(merged.ravel(), keys.shape[1])
    (side, sample), row = np.unique(keys[:2], axis=1, return_inverse=True)
    row, batch = row.ravel(), np.unique(keys[2], return_inverse=True)[1]

    n_cells = sparse.csr_array((sums.n[:, 0], (row, batch)))
    block_of_batch = _linked_batches(n_cells)
    block = block_of_batch[n_cells.argmax(axis=1)]
    kept = block_of_batch[batch] == block[row]
    # Where no batch holds two samples, batch effects are part of the spread between samples.
    if np.unique(keys[1:], axis=1).shape[1] == len(block_of_batch):
        block = np.zeros_like(block)
    sums = _without_batch_effects(sums.take(kept), row[kept], batch[kept])
    rows = sums.sum_by(row[kept], len(sample))
    members = indicator(row[merged.ravel()], len(sample), kept[merged.ravel()] / 1)
    means = sparse.diags_array(1 / rows.w[:, 0]) @ members @ covariates[np.flatnonzero(chosen)]
    return rows, side == 0, sample, block, means


def replicates(
    comparison: Comparison,
    pseudobulks: Pseudobulks,
    sums: Sums,
    covariates: sparse.csr_array,
    covariate_keys: list[str],
) -> Replicates:
    """The design of a comparison, given each pseudobulk's `covariate_sums`."""
    design.require_cells(comparison, pseudobulks)
    rows, is_first, sample, block, means = _rows(comparison, pseudobulks, sums, covariates)
    samples = sample[is_first], sample[~is_first]
    n_pairs, fewest = len(np.intersect1d(*samples)), min(map(len, samples))
    is_paired = n_pairs >= max(2, fewest / 2)
    factor = np.unique(sample if is_paired else block, return_inverse=True)[1]
    blocks = np.equal.outer(block, np.unique(block) if is_paired else []).astype(float)

    def terms(others: np.ndarray) -> np.ndarray | None:
        """With the side as the last; or None if the `others` leave nothing of it."""
        basis = regression.independent_columns(others, factor)
        side = regression.within(is_first[:, None].astype(float), factor)
        is_apart = np.linalg.norm(side - basis @ (basis.T @ side)) > 1e-5
        return np.column_stack([basis, is_first]) if is_apart else None

    without_covariates, columns = terms(blocks), terms(np.hstack([blocks, means.toarray()]))
    if fewest >= 2 and without_covariates is None:
        raise design.confounded(comparison, "share no batch in which their samples can be compared")
    if fewest < 2 or Replicates(rows, is_first, factor, without_covariates).freedom < 1:  # type: ignore[arg-type]
        raise Untestable(
            f"Too few samples for {comparison}: the groups have {len(samples[0])} and "
            f"{len(samples[1])}. Each needs at least 2, and one must be left over once batches and "
            f"pairs are allowed for. Without {spelled('sample_key', '--sample-key')}, cells are "
            "the replicates, and the result holds for these samples only."
        )
    advice = design.advice_on_covariates(covariate_keys)
    if columns is None or (found := Replicates(rows, is_first, factor, columns)).freedom < 1:
        raise Untestable(
            f"The samples of {comparison} cannot tell it from the covariates. {advice}"
        )
    if columns.shape[1] > MOST_TERMS:
        raise Untestable(f"{comparison} needs over {MOST_TERMS} terms besides its pairs. {advice}")
    return found
