"""Encoded cells on the host or on disk, made dense a few rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from jaxscvi.core import Cells, Posterior
from jaxscvi.data.counts import BLOCK_ENTRIES, CellFacts
from jaxscvi.data.panels import Panels
from jaxscvi.data.stream import StreamedCounts
from jaxscvi.support import progress


@dataclass(frozen=True, eq=False)
class Dataset:
    """Sparse counts of shape (cells, genes), with each cell's covariates and name."""

    counts: csr_array | StreamedCounts
    covariates: Cells
    names: pd.Index
    facts: CellFacts
    panels: Panels
    # A mask of the cells whose unmeasured genes the networks take as zeros, as in format 2.
    padded: np.ndarray | None = None
    # If these are only some of the user's cells, where they lie among all.
    picked: np.ndarray | None = None

    @classmethod
    def of(
        cls, counts: csr_array | StreamedCounts, covariates: Cells, names: pd.Index, panels: Panels
    ) -> Self:
        """These cells, with facts that are worked out once and serve every `replace` of them."""
        facts = counts.facts if isinstance(counts, StreamedCounts) else CellFacts.of(counts)
        return cls(counts, covariates, names, facts, panels)

    def __len__(self) -> int:
        return self.counts.shape[0]

    @property
    def on_disk(self) -> bool:
        """Whether the counts are streamed."""
        return isinstance(self.counts, StreamedCounts)

    @property
    def is_minified(self) -> bool:
        """Whether a stored posterior stands in for the counts, which are then all zeros."""
        return self.covariates.posterior is not None

    def require_counts(self, purpose: str) -> None:
        """Raise `ValueError` if the data are minified."""
        if self.is_minified:
            raise ValueError(
                f"{purpose} needs counts, and minified data have none. Pass data with counts."
            )

    def minified(self, rows: np.ndarray, posterior: Posterior) -> "Dataset":
        """The cells at `rows`, which may repeat, with this `posterior` in place of their counts."""
        counts = csr_array((len(rows), self.counts.shape[1]), dtype=np.float32)
        facts = CellFacts.of(counts)._replace(total=self.totals[rows])
        covariates = self.covariates.take(rows)._replace(posterior=posterior)
        panels = self.panels._replace(codes=self.panels.codes[rows])
        padded = None if self.padded is None else self.padded[rows]
        names, picked = self.names[rows], self.positions(rows)
        return Dataset(counts, covariates, names, facts, panels, padded, picked)

    @property
    def totals(self) -> np.ndarray:
        """Each cell's total count, of shape (cells,)."""
        return self.facts.total

    @cached_property
    def shared_totals(self) -> np.ndarray:
        """Each cell's total in the genes that all the cells measured, of shape (cells,)."""
        if self.panels.measured.all() or self.is_minified:
            return self.totals
        shared, everyone = self.panels.shared.astype(float), np.arange(len(self))
        return np.concatenate([counts @ shared for _, counts in self.blocks(everyone)])

    @cached_property
    def compact_dtype(self) -> np.dtype:
        """The smallest type that holds every count exactly."""
        return np.dtype(np.float32 if self.facts.n_wide.any() else np.uint16)

    def positions(self, rows: np.ndarray) -> np.ndarray:
        """Where the cells at `rows` lie in the user's data."""
        return rows if self.picked is None else self.picked[rows]

    def blocks(
        self, rows: np.ndarray, task: str | None = None
    ) -> Iterator[tuple[slice, csr_array]]:
        """Slices of `rows` with their counts, of bounded size. A `task` gets a progress bar."""
        filled = np.cumsum(self.facts.n_detected[rows] + 1, dtype=np.int64) // BLOCK_ENTRIES
        bounds = pairwise([0, *np.flatnonzero(np.diff(filled)) + 1, len(rows)])
        blocks = ((slice(start, stop), self.counts[rows[start:stop]]) for start, stop in bounds)
        return blocks if task is None else progress.shown(task, len(rows), blocks)

    def dense(self, rows: np.ndarray, counts: csr_array | None = None) -> Cells:
        """The cells at `rows`. Give their `counts` if they are already read."""
        counts = self.counts[rows] if counts is None else counts
        return self.without_counts(rows)._replace(counts=counts.toarray())

    def without_counts(self, rows: np.ndarray) -> Cells:
        """All else that the model takes of the cells at `rows`, of any shape."""
        cells = self.covariates.take(rows)
        if self.panels.measured.all():
            return cells
        measured = self.panels.measured[self.panels.codes[rows]]
        if self.padded is not None:
            measured[self.padded[rows]] = True
        return cells._replace(measured=measured)
