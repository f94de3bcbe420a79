"""One pass over the cells, which leaves all that any comparison of their groups needs."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxscvi import core
from jaxscvi.core.statistics import add_by_code, indicator
from jaxscvi.data.dataset import Dataset
from jaxscvi.evaluate.evaluator import Evaluator
from jaxscvi.support import device

# Slices of the cells, each with their counts and the squares of those: shape (cells, genes).
Blocks = Iterable[tuple[slice, Any, Any]]


class Sums(NamedTuple):
    """Sums over the cells of each pseudobulk, with `y = x / depth` and a weight `w` per cell.

    The last three have shape (pseudobulks, genes), and the others one column. Pseudobulks merge by
    adding.
    """

    n: np.ndarray
    w: np.ndarray
    ww: np.ndarray
    ww_per_depth: np.ndarray
    w_depth: np.ndarray
    wy: np.ndarray
    wwy: np.ndarray
    wwyy: np.ndarray

    def take(self, chosen: np.ndarray) -> "Sums":
        """The `chosen` pseudobulks."""
        return Sums(*(sums[chosen] for sums in self))

    def on_genes(self, genes: Any) -> "Sums":
        """The sums of these `genes`."""
        return Sums(*self[:-3], *(sums[:, genes] for sums in self[-3:]))

    def added_by(self, members: sparse.csr_array) -> "Sums":
        """A sum for each row of `members`, which has a column for each pseudobulk."""
        return Sums(*(members @ sums for sums in self))

    def sum_by(self, codes: np.ndarray, n_codes: int) -> "Sums":
        """The pseudobulks added up by their `codes`."""
        return self.added_by(indicator(codes, n_codes))

    @property
    def mean(self) -> np.ndarray:
        """The weighted mean of `y`."""
        return self.wy / self.w

    @property
    def poisson(self) -> np.ndarray:
        """The variance that counting gives the `mean`, divided by the mean: one count's worth."""
        return self.ww_per_depth / self.w**2

    @property
    def per_cell(self) -> np.ndarray:
        """One over the effective number of cells."""
        return self.ww / self.w**2

    def variance_of_mean(self, otherwise: np.ndarray | None = None) -> np.ndarray:
        """From the spread between cells. A single cell has none, but for that about `otherwise`."""
        centre = self.mean if otherwise is None else np.where(self.n > 1, self.mean, otherwise)
        squares = self.wwyy - 2 * centre * self.wwy + centre**2 * self.ww
        return np.maximum(squares, 0) / self.w**2 * self.n / np.maximum(self.n - 1, 1)


def cell_weights(depth: np.ndarray) -> np.ndarray:
    """Between equal weights, which suit abundant genes, and weights by depth, which suit rare."""
    return depth / (depth + np.median(depth))


def counted(data: Dataset, rows: np.ndarray) -> Iterator[tuple[slice, Any, Any]]:
    """The `Blocks` of the cells at `rows`."""
    return ((place, x, x.power(2)) for place, x in data.blocks(rows, "Summing counts"))


def decoded(evaluators: list[Evaluator]) -> Iterator[tuple[slice, Any, Any]]:
    """The `Blocks` that the model expects of some cells, as a mean over ways to decode them."""
    for evaluator in evaluators:
        for place, (mean, square) in evaluator.chunks(core.count_moments):
            yield place, mean / len(evaluators), (square + mean) / len(evaluators)


def sum_pseudobulks(
    blocks: Blocks, n_genes: int, pseudobulks: np.ndarray, depth: np.ndarray, w: np.ndarray
) -> Sums:
    """Sum each cell into its pseudobulk. The last three arguments have shape (cells,)."""
    shape = (int(pseudobulks.max() + 1), n_genes)
    device.require_memory(shape, 3 * 8 * 2, "Compare fewer groups at once, or pass fewer genes.")
    wy, wwy, wwyy = np.zeros((3, *shape))
    for place, x, x_squared in blocks:
        add_by_code(wy, pseudobulks[place], x, w[place] / depth[place])
        add_by_code(wwy, pseudobulks[place], x, w[place] ** 2 / depth[place])
        add_by_code(wwyy, pseudobulks[place], x_squared, (w[place] / depth[place]) ** 2)
    by_cell = (np.ones_like(w), w, w**2, w**2 / depth, w * depth)
    weights = (np.bincount(pseudobulks, values)[:, None] for values in by_cell)
    return Sums._make([*weights, wy, wwy, wwyy])
