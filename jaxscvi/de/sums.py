"""One pass over the cells, which leaves all that any comparison of their groups needs."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxscvi import core, device
from jaxscvi.chunks import Job
from jaxscvi.core.statistics import indicator


class Sums(NamedTuple):
    """Sums over the cells of each unit, with `y = x / depth` and a weight `w` per cell.

    Each has shape (units, 1) or (units, genes). Units merge by adding.
    """

    n: np.ndarray
    w: np.ndarray
    ww: np.ndarray
    ww_per_depth: np.ndarray
    wy: np.ndarray
    wwy: np.ndarray
    wwyy: np.ndarray
    model_mean: np.ndarray
    model_square: np.ndarray

    def merge(self, chosen: np.ndarray, labels: np.ndarray, wanted: np.ndarray) -> "Sums":
        """For each label in `wanted`, the sum of the `chosen` units that carry it."""
        members = sparse.csr_array(chosen & (labels == wanted[:, None]), dtype=float)
        return Sums(*(members @ sums for sums in self))

    @property
    def mean(self) -> np.ndarray:
        """The weighted mean of `y`."""
        return self.wy / self.w

    @property
    def variance_of_mean(self) -> np.ndarray:
        """From the spread between cells; zero for a single cell."""
        squares = self.wwyy - 2 * self.mean * self.wwy + self.mean**2 * self.ww
        return np.maximum(squares, 0) / self.w**2 * self.n / np.maximum(self.n - 1, 1)


def sum_units(job: Job, units: np.ndarray) -> Sums:
    """Decode each cell of `job` once, and sum its counts and its moments into its unit."""
    n_units, n_genes = units.max() + 1, job.vae.config.n_genes
    device.require_memory((int(n_units), n_genes), 5 * 8 * 2, "Compare fewer groups in one call.")
    depth = job.data.totals[job.rows].astype(float)
    if job.vae.config.library == "size_factor":
        size_factors = job.data.covariates.size_factor[job.rows]
        depth = size_factors * (depth.sum() / size_factors.sum(dtype=float))
    # Between equal weights, which suit abundant genes, and weights by depth, which suit rare ones.
    w = depth / (depth + np.median(depth))

    def total(weights: np.ndarray | float, values: sparse.csr_array | None = None) -> np.ndarray:
        members = indicator(units, n_units, weights)
        return members.sum(axis=1)[:, None] if values is None else (members @ values).toarray()

    model_mean, model_square = np.zeros((2, n_units, n_genes))
    for place, (mean, square) in job.chunks(core.count_moments):
        present, local = np.unique(units[place], return_inverse=True)
        model_mean[present] += indicator(local, len(present), (w / depth)[place]) @ mean
        model_square[present] += indicator(local, len(present), (w / depth**2)[place]) @ square

    x = job.data.counts[job.rows]
    return Sums(
        n=total(1.0),
        w=total(w),
        ww=total(w**2),
        ww_per_depth=total(w**2 / depth),
        wy=total(w / depth, x),
        wwy=total(w**2 / depth, x),
        wwyy=total((w / depth) ** 2, x.power(2)),
        model_mean=model_mean,
        model_square=model_square,
    )
