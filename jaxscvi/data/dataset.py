"""Encoded cells on the host, made dense a few rows at a time."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike
from scipy.sparse import csr_array

from jaxscvi.core import Cells


@dataclass(frozen=True, eq=False)
class Dataset:
    """Sparse counts of shape (cells, genes), with each cell's covariates and name."""

    counts: csr_array
    covariates: Cells
    names: pd.Index

    def __len__(self) -> int:
        return self.counts.shape[0]

    @cached_property
    def totals(self) -> np.ndarray:
        """Each cell's total count, of shape (cells,)."""
        return self.counts.sum(axis=1)

    @cached_property
    def compact_dtype(self) -> np.dtype:
        """The smallest type that holds every count exactly."""
        values = self.counts.data
        fits = values.max(initial=0) < 2**16 and np.array_equal(values, np.rint(values))
        return np.dtype(np.uint16 if fits else np.float32)

    def take(self, rows: np.ndarray, dtype: DTypeLike = np.float32) -> Cells:
        """The cells at `rows`, with dense counts."""
        counts = self.counts[rows].astype(dtype, copy=False).toarray()
        return self.covariates.take(rows)._replace(counts=counts)
