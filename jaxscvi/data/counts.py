"""Reading and checking a count matrix."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from jaxscvi.core.sparse import dense
from jaxscvi.data.normalised import describe_normalisation
from jaxscvi.support.messages import not_found, slot, spelled

BLOCK_ENTRIES = 2**22
SAMPLED_CELLS = 300
_IF_NAN = (
    "If a study did not measure these genes, a zero would be false: give the studies as separate "
    "files, or keep the genes that all have. Otherwise correct the values or drop those cells."
)


class CellFacts(NamedTuple):
    """What one look at the counts leaves of each cell: arrays of shape (cells,)."""

    total: np.ndarray
    n_detected: np.ndarray
    checksum: np.ndarray
    n_wide: np.ndarray  # Values that 16 bits cannot hold.

    @classmethod
    def of(cls, counts: sparse.csr_array) -> "CellFacts":
        """The facts of each row of `counts`."""
        wide = np.flatnonzero((counts.data >= 2**16) | (counts.data != np.rint(counts.data)))
        n_detected, n_wide = np.diff(counts.indptr), np.diff(np.searchsorted(wide, counts.indptr))
        n_detected, n_wide = n_detected.astype(np.int32), n_wide.astype(np.int32)
        return cls(counts.sum(axis=1), n_detected, checksum(counts), n_wide)


def checksum(counts: sparse.csr_array) -> np.ndarray:
    """A number for each row that changes with any of its counts, but for a fluke."""
    return counts @ np.random.default_rng(0).integers(1, 2**20, counts.shape[1]).astype(float)


def read_counts(adata: AnnData, layer: str | None, check_counts: bool = True) -> sparse.csr_array:
    """Copy and check the counts, so that later changes to `adata` cannot reach them."""
    if layer is not None and layer not in adata.layers:
        raise ValueError(not_found("layer", layer, filter(None, adata.layers)))
    matrix = adata.X if layer is None else adata.layers[layer]
    place = slot("X") if layer is None else slot("layers", layer)
    columns = None
    if layer is None and check_counts and counts_are_in_raw(adata):
        columns = columns_by_name(adata.raw.var_names, adata.var_names)
    if columns is not None:
        matrix, place = pick_columns(to_csr(adata.raw.X), columns), slot("raw.X")
    if matrix is None:
        raise ValueError(f"{place} is empty. {where_counts_are(adata, layer)}")
    counts = to_csr(matrix)
    rows = pd.Series(range(adata.n_obs), adata.obs_names)
    advice = partial(where_counts_are, adata, layer)
    check_values(counts, place, rows, adata.var_names, advice, check_counts)
    return counts


def counts_are_in_raw(adata: AnnData, any_source: bool = False) -> bool:
    """Whether `raw.X` holds counts and `X` does not, in data from CELLxGENE, whose rule that is.

    With `any_source` other data will do too, unless a layer could be the counts as well.
    """
    from_cellxgene = "schema_version" in adata.uns
    if adata.raw is None or not (from_cellxgene or any_source):
        return False
    if from_cellxgene:  # Even a normalisation that leaves no other trace leaves fractions.
        has_rival = _starts_with_counts(adata.X, whole=True)
    else:
        has_rival = any(map(_starts_with_counts, [adata.X, *adata.layers.values()]))
    return not has_rival and _starts_with_counts(adata.raw.X)


def _starts_with_counts(matrix: Any, whole: bool = False) -> bool:
    if matrix is None:
        return False
    top = to_csr(matrix[:SAMPLED_CELLS])
    if not (top.nnz and np.isfinite(top.data).all() and top.data.min() > 0):
        return False
    return not ((whole and (top.data % 1).any()) or _describe(top))


def columns_by_name(present: pd.Index, wanted: pd.Index) -> np.ndarray | None:
    """The position of each of `wanted` in `present`, or None unless each has just one."""
    if present.equals(wanted):
        return np.arange(len(wanted))
    return present.get_indexer(wanted) if present.is_unique and wanted.isin(present).all() else None


def check_values(
    counts: sparse.csr_array,
    place: str,
    rows: pd.Series,
    genes: pd.Index,
    advice: Callable[[], str],
    check_counts: bool,
) -> None:
    """Raise `ValueError` unless these are counts. `rows` maps cell names to rows of `place`."""
    faults = {
        "NaN": (np.isnan, _IF_NAN),
        "infinite": (np.isinf, "Drop those cells or genes."),
        "negative": (np.signbit, "These are not counts; they may be scaled."),
    }
    for kind, (find, remedy) in faults.items():
        found = find(counts.data)
        if found.any():
            first = found.argmax()
            row, column = np.searchsorted(counts.indptr, first, "right") - 1, counts.indices[first]
            raise ValueError(
                f"{place} holds {found.sum():,} {kind} value(s), the first in cell "
                f"{rows.index[row]!r} (row {rows.iloc[row]}), gene {genes[column]!r} "
                f"(column {column}). {remedy} {advice()}"
            )
    if check_counts and (kind_of_values := _describe(counts)):
        unchecked = spelled("check_counts=False", "--no-check-counts")
        raise ValueError(
            f"The values in {place} are not counts: they look {kind_of_values}. {advice()} "
            f"If they are counts after all, pass {unchecked}."
        )


def _describe(counts: sparse.csr_array) -> str | None:
    """Judge cells with and without fractions apart, as one study of several may be normalised."""
    fractions = np.flatnonzero(counts.data != np.rint(counts.data))
    has_fractions = np.diff(np.searchsorted(fractions, counts.indptr)) > 0
    for chosen in (has_fractions, ~has_fractions):
        rows = np.flatnonzero(chosen & (np.diff(counts.indptr) > 0))
        sample = counts[rows[:: max(1, len(rows) // SAMPLED_CELLS)]]
        # Studies that were normalised in different ways hide each other, so judge the ends too.
        ends = [sample[:50], sample[-50:]] if sample.shape[0] > 100 else []
        if found := next(filter(None, map(describe_normalisation, [sample, *ends])), None):
            return found
    return None


def to_csr(matrix: Any, copy: bool = True, dtype: Any = np.float32) -> sparse.csr_array:
    """A matrix with sorted indices and no explicit zeros."""
    if hasattr(matrix, "to_memory"):
        matrix = matrix.to_memory()
    if sparse.issparse(matrix):
        counts = sparse.csr_array(matrix.astype(dtype, copy=copy))
    elif hasattr(matrix, "compute"):  # A dask array, whose blocks may be sparse or dense.
        blocks = (matrix.blocks[i].compute() for i in range(matrix.numblocks[0]))
        counts = sparse.vstack([to_csr(block, True, dtype) for block in blocks], format="csr")
    else:
        step = max(1, BLOCK_ENTRIES // matrix.shape[1])
        blocks = (np.asarray(matrix[i : i + step], dtype) for i in range(0, matrix.shape[0], step))
        counts = sparse.vstack([sparse.csr_array(block) for block in blocks], format="csr")
    counts.sum_duplicates()
    counts.eliminate_zeros()
    return counts


def as_table(adata: AnnData, layer: str | None = None) -> pd.DataFrame:
    """A dense copy. From anndata 0.14, `to_df` gives sparse columns, which cannot be written."""
    values = dense(adata.X if layer is None else adata.layers[layer])
    return pd.DataFrame(np.array(values), adata.obs_names, adata.var_names)


def pick_columns(counts: sparse.csr_array, columns: np.ndarray) -> sparse.csr_array:
    """The `columns` of `counts` in that order, with zeros for each -1."""
    if np.array_equal(columns, np.arange(counts.shape[1])):
        return counts
    wider = (counts.shape[0], counts.shape[1] + 1)
    with_zeros = sparse.csr_array((counts.data, counts.indices, counts.indptr), wider)
    return with_zeros[:, columns].sorted_indices()


def where_counts_are(adata: AnnData, layer: str | None) -> str:
    """Point to the other matrices of `adata` whose first cells hold whole, non-negative numbers."""
    others = {
        spelled(f"adata.layers[{k!r}] (pass layer={k!r})", f"layers[{k!r}] (pass --layer {k})"): v
        for k, v in adata.layers.items()
        if k and k != layer
    }
    if layer is not None and adata.X is not None:
        others[spelled("adata.X (pass layer=None)", "X (leave --layer out)")] = adata.X
    if adata.raw is not None:
        advice = spelled("pass adata.raw.to_adata(), with layer=None", "save it as its own file")
        others[f"{slot('raw')} ({advice})"] = adata.raw.X
    for name, matrix in others.items():
        values = to_csr(matrix[:SAMPLED_CELLS]).data
        if len(values) and np.array_equal(np.abs(np.rint(values)), values):
            return f"{name} looks like counts."
    return "scVI needs raw counts, and no other layer or .raw looks like them."
