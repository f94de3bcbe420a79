"""One pass over the cells, which leaves all that any comparison of their groups needs."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxscvi import core
from jaxscvi.core.statistics import add_by_code, indicator
from jaxscvi.evaluate.evaluator import Evaluator
from jaxscvi.support import device


class Sums(NamedTuple):
    """Sums over the cells of each pseudobulk, with `y = x / depth` and a weight `w` per cell.

    Each has shape (pseudobulks, 1) or (pseudobulks, genes). Pseudobulks merge by adding.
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
        """For each label in `wanted`, the sum of the `chosen` pseudobulks that carry it."""
        members = sparse.csr_array(chosen & (labels == wanted[:, None]), dtype=float)
        return Sums(*(members @ sums for sums in self))

    def take(self, chosen: np.ndarray) -> "Sums":
        """The `chosen` pseudobulks."""
        return Sums(*(sums[chosen] for sums in self))

    def on_genes(self, genes: np.ndarray) -> "Sums":
        """The sums of the genes in the mask `genes`."""
        return Sums(*(sums[:, genes] if sums.shape[1] == len(genes) else sums for sums in self))

    def sum_by(self, codes: np.ndarray, n_codes: int) -> "Sums":
        """The pseudobulks added up by their `codes`."""
        return Sums(*(indicator(codes, n_codes) @ sums for sums in self))

    @property
    def mean(self) -> np.ndarray:
        """The weighted mean of `y`."""
        return self.wy / self.w

    @property
    def variance_of_mean(self) -> np.ndarray:
        """From the spread between cells; zero for a single cell."""
        squares = self.wwyy - 2 * self.mean * self.wwy + self.mean**2 * self.ww
        return np.maximum(squares, 0) / self.w**2 * self.n / np.maximum(self.n - 1, 1)


def sum_pseudobulks(evaluator: Evaluator, pseudobulks: np.ndarray) -> Sums:
    """Decode each cell once, and sum its counts and its moments into its pseudobulk.

    For minified data, the counts' sums are those that the model expects.
    """
    n_pseudobulks, n_genes = pseudobulks.max() + 1, evaluator.vae.config.n_genes
    device.require_memory((int(n_pseudobulks), n_genes), 5 * 8 * 2, "Compare fewer groups at once.")
    depth = evaluator.data.shared_totals[evaluator.rows].astype(float)
    if evaluator.vae.config.library == "size_factor":
        size_factors = evaluator.covariates.size_factor
        depth = size_factors * (depth.sum() / size_factors.sum(dtype=float))
    # Between equal weights, which suit abundant genes, and weights by depth, which suit rare ones.
    w = depth / (depth + np.median(depth))

    wy, wwy, wwyy, model_mean, model_square = np.zeros((5, n_pseudobulks, n_genes))

    def add_counts(place: slice, x: Any, x_squared: Any) -> None:
        add_by_code(wy, pseudobulks[place], x, w[place] / depth[place])
        add_by_code(wwy, pseudobulks[place], x, w[place] ** 2 / depth[place])
        add_by_code(wwyy, pseudobulks[place], x_squared, (w[place] / depth[place]) ** 2)

    for place, (mean, square) in evaluator.chunks(core.count_moments):
        add_by_code(model_mean, pseudobulks[place], mean, w[place] / depth[place])
        add_by_code(model_square, pseudobulks[place], square, w[place] / depth[place] ** 2)
        if evaluator.data.is_minified:
            add_counts(place, mean, square + mean)
    for place, x in evaluator.data.blocks(evaluator.rows, "Summing counts"):
        add_counts(place, x, x.power(2))
    by_cell = (np.ones_like(w), w, w**2, w**2 / depth)
    weights = (np.bincount(pseudobulks, values)[:, None] for values in by_cell)
    return Sums._make([*weights, wy, wwy, wwyy, model_mean, model_square])
