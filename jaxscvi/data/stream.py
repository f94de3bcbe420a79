"""The counts of `Files` as one matrix, checked once and then read as they are needed."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse

from jaxscvi.data.counts import CellFacts, check_values, checksum, pick_columns, where_counts_are
from jaxscvi.data.files import Files
from jaxscvi.data.on_disk import StoredMatrix, first_cells
from jaxscvi.support import processes, progress

# Counts with no more non-zeros than this, which take 256 MiB, are simply kept in memory.
IN_MEMORY_ENTRIES = 2**25


class StreamedCounts:
    """A matrix of shape (cells, genes) on disk. ``counts[rows]`` reads those rows.

    `columns` has the position of each wanted gene in ``files.var``, or -1. If `shared`, every
    process of `jax.distributed` makes this call, and checks only its share of the cells.
    """

    def __init__(
        self, files: Files, layer: str | None, check_counts: bool, columns: np.ndarray, shared: bool
    ) -> None:
        same_cells = files.obs.index.equals(files.row_names)
        if not (same_cells and files.var.index.equals(files.var_names)):
            raise ValueError(
                "The rows of Files.obs or Files.var changed, so they no longer match the counts. "
                "Add columns with join, and pick with cells= and genes=."
            )
        self._matrices, self._columns, self._positions = [], [], files.positions
        for part in files.parts:
            matrix = StoredMatrix(part.path, layer, check_counts)
            stored = matrix.columns_of(part.genes)
            if matrix.shape[0] != part.n_cells or stored is None:
                raise _changed(matrix)
            self._matrices.append(matrix)
            self._columns.append(np.append(stored, -1)[part.on_genes(columns).columns])
        self._starts = np.cumsum([0, *(part.n_cells for part in files.parts)])
        self.shape = (files.n_obs, len(columns))
        self.facts = self._check(files, layer, check_counts, shared)

    def _check(
        self, files: Files, layer: str | None, check_counts: bool, shared: bool
    ) -> CellFacts:
        positions, cells, back = np.unique(self._positions, return_index=True, return_inverse=True)
        share = processes.own_share(len(positions)) if shared else slice(0, len(positions))
        like = CellFacts.of(sparse.csr_array((1, 1), dtype=np.float32))
        facts = CellFacts(*(np.zeros(len(positions), fact.dtype) for fact in like))
        with progress.over_cells("Checking", share.stop - share.start) as bar:
            for i, place, counts in self._spans(positions, share):
                part, matrix = files.parts[i], self._matrices[i]
                rows = pd.Series(positions[place] - self._starts[i], files.obs_names[cells[place]])
                advice = partial(lambda path: where_counts_are(first_cells(path), layer), part.path)
                check_values(counts, str(matrix), rows, matrix.var.index, advice, check_counts)
                found = CellFacts.of(pick_columns(counts, self._columns[i]))
                for whole, values in zip(facts, found, strict=True):
                    whole[place] = values
                bar.update(counts.shape[0])
        return CellFacts(*((processes.add_up(f) if shared else f)[back] for f in facts))

    def _spans(
        self, positions: np.ndarray, share: slice
    ) -> Iterator[tuple[int, slice, sparse.csr_array]]:
        """A file's number, a slice of the sorted `positions`, and all the genes of those cells."""
        bounds = np.searchsorted(positions, self._starts).clip(share.start, share.stop)
        for i, matrix in enumerate(self._matrices):
            done = bounds[i]
            for counts in matrix.spans(positions[bounds[i] : bounds[i + 1]] - self._starts[i]):
                yield i, slice(done, done := done + counts.shape[0]), counts

    def __getitem__(self, rows: np.ndarray) -> sparse.csr_array:
        wanted = self._positions[rows]
        positions, first, back = np.unique(wanted, return_index=True, return_inverse=True)
        expected, blocks = self.facts.checksum[rows[first]], []
        for i, place, counts in self._spans(positions, slice(0, len(positions))):
            blocks.append(pick_columns(counts, self._columns[i]))
            if not np.array_equal(checksum(blocks[-1]), expected[place]):
                raise _changed(self._matrices[i])
        counts = sparse.vstack(blocks, format="csr")
        return counts if np.array_equal(back, np.arange(len(rows))) else counts[back]

    def or_in_memory(self) -> "StreamedCounts | sparse.csr_array":
        """The whole matrix if it is small, and otherwise this one."""
        small = self.facts.n_detected.sum(dtype=np.int64) <= IN_MEMORY_ENTRIES
        return self[np.arange(self.shape[0])] if small else self


def _changed(matrix: StoredMatrix) -> OSError:
    return OSError(
        f"{matrix} changed after it was opened. The model keeps what it had learned. Put the "
        "original file back, or save the model and load it with the new file."
    )
