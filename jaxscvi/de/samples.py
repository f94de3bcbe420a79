"""How the pseudobulks of one comparison are weighed when samples are the replicates."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from jaxscvi.core.statistics import indicator
from jaxscvi.de.design import Pseudobulks, Side, Untestable, confounded
from jaxscvi.de.groups import Comparison
from jaxscvi.de.sums import Sums
from jaxscvi.support.messages import spelled

# The squared coefficient of variation between samples that their weights assume.
_TYPICAL_SAMPLE_SPREAD = 0.03
# Two batches are linked when the samples that span them are worth about this many cells.
_LEAST_LINK = 5


class Replicates(NamedTuple):
    """The samples' weights, and an orthonormal basis of the weighted design's columns."""

    weights: np.ndarray
    basis: sparse.csr_array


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
    powers = {"wy": 1, "wwy": 1, "wwyy": 2, "model_mean": 1, "model_square": 2}
    return sums._replace(**{name: getattr(sums, name) / factors**n for name, n in powers.items()})


def _rows(
    comparison: Comparison, pseudobulks: Pseudobulks, sums: Sums
) -> tuple[Sums, np.ndarray, np.ndarray, np.ndarray]:
    """A row per side and sample: its sums, whether it is on side 1, its sample, and its block.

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
    return sums.sum_by(row[kept], len(sample)), side == 0, sample, block


def _basis_of(codes: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
    """A weighted column for each level of a factor. They share no row, so are orthogonal."""
    levels, codes = np.unique(codes, return_inverse=True)
    shares = weights[:, 0] / np.bincount(codes, weights[:, 0])[codes]
    return indicator(codes, len(levels), np.sqrt(shares)).T.tocsr()


def _extended(basis: sparse.csr_array, more: sparse.csr_array) -> sparse.csr_array:
    """An orthonormal `basis`, with the directions of `more` that it lacks: as a rule, few."""
    lacking = more - basis @ (basis.T @ more)
    lacking = lacking[:, np.flatnonzero(lacking.power(2).sum(axis=0) > 1e-16)]
    left, singular, _ = np.linalg.svd(lacking.toarray(), full_matrices=False)
    return sparse.hstack([basis, sparse.csr_array(left[:, singular > 1e-8])], format="csr")


def by_sample(
    comparison: Comparison, pseudobulks: Pseudobulks, sums: Sums
) -> tuple[Side, Side, Replicates]:
    """Weigh samples by the least-squares contrast of the groups, given batches and pairing."""
    rows, is_first, sample, block = _rows(comparison, pseudobulks, sums)
    first, second = rows.take(is_first), rows.take(~is_first)
    samples = sample[is_first], sample[~is_first]
    n_pairs, fewest = len(np.intersect1d(*samples)), min(map(len, samples))

    pooled = rows.wy.sum(axis=0) / rows.w.sum()
    typical = np.median(pooled[pooled > 0])
    noise = (rows.ww_per_depth / typical + rows.ww) / rows.w**2
    weights = 1 / (noise + _TYPICAL_SAMPLE_SPREAD)

    basis, group = _basis_of(block, weights), np.sqrt(weights) * is_first[:, None]
    if n_pairs >= max(2, fewest / 2):
        basis = _extended(_basis_of(sample, weights), basis)
    apart = group - basis @ (basis.T @ group)
    length = np.linalg.norm(apart)
    if fewest >= 2 and length < 1e-6 * np.linalg.norm(group):
        raise confounded(comparison, "share no batch in which their samples can be compared")
    if fewest < 2 or len(sample) - basis.shape[1] < 2:
        raise Untestable(
            f"Too few samples for {comparison}: the groups have {len(samples[0])} and "
            f"{len(samples[1])}. Each needs at least 2, and one must be left over once batches and "
            f"pairs are allowed for. Without {spelled('sample_key', '--sample-key')}, cells are "
            "the replicates, and the result holds for these samples only."
        )
    contrast = np.sqrt(weights) * apart / length**2
    replicates = Replicates(weights, sparse.hstack([basis, sparse.csr_array(apart / length)]))
    return Side(first, contrast[is_first]), Side(second, -contrast[~is_first]), replicates
