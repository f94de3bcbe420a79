"""How the pseudobulks of one comparison are weighed when samples are the replicates."""

from typing import NamedTuple

import numpy as np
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
    basis: np.ndarray


def _linked_batches(n_cells: np.ndarray) -> np.ndarray:
    """From cells by (sample, batch), label the sets of batches that samples tie together."""
    links = n_cells.T @ (n_cells / n_cells.sum(axis=1, keepdims=True))
    if_well_mixed = np.outer(n_cells.sum(axis=0), n_cells.sum(axis=0)) / n_cells.sum()
    return connected_components(links >= np.minimum(_LEAST_LINK, if_well_mixed / 4))[1]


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

    n_cells = np.zeros((len(sample), batch.max() + 1))
    n_cells[row, batch] = sums.n[:, 0]
    block_of_batch = _linked_batches(n_cells)
    block = block_of_batch[n_cells.argmax(axis=1)]
    kept = block_of_batch[batch] == block[row]
    # Where no batch holds two samples, batch effects are part of the spread between samples.
    if np.unique(keys[1:], axis=1).shape[1] == len(block_of_batch):
        block = np.zeros_like(block)
    sums = _without_batch_effects(sums.take(kept), row[kept], batch[kept])
    return sums.sum_by(row[kept], len(sample)), side == 0, sample, block


def by_sample(
    comparison: Comparison, pseudobulks: Pseudobulks, sums: Sums
) -> tuple[Side, Side, Replicates]:
    """Weigh samples by the least-squares contrast of the groups, given batches and pairing."""
    rows, is_first, sample, block = _rows(comparison, pseudobulks, sums)
    first, second = rows.take(is_first), rows.take(~is_first)
    samples = sample[is_first], sample[~is_first]
    n_pairs, fewest = len(np.intersect1d(*samples)), min(map(len, samples))
    nuisance = [block[:, None] == np.unique(block)]
    if n_pairs >= max(2, fewest / 2):
        nuisance.append(sample[:, None] == np.unique(sample))

    pooled = rows.wy.sum(axis=0) / rows.w.sum()
    typical = np.median(pooled[pooled > 0])
    noise = (rows.ww_per_depth / typical + rows.ww) / rows.w**2
    weights = 1 / (noise + _TYPICAL_SAMPLE_SPREAD)

    left, singular, _ = np.linalg.svd(np.sqrt(weights) * np.hstack(nuisance), full_matrices=False)
    basis, group = left[:, singular > 1e-8 * singular[0]], np.sqrt(weights) * is_first[:, None]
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
    replicates = Replicates(weights, np.hstack([basis, apart / length]))
    return Side(first, contrast[is_first]), Side(second, -contrast[~is_first]), replicates
