"""Reading and checking the count matrix."""

from typing import Any

import numpy as np
from anndata import AnnData
from scipy import sparse

from jaxscvi.data.normalised import describe_normalisation
from jaxscvi.messages import not_found

_BLOCK_ENTRIES = 2**23
_SAMPLED_CELLS = 300


def read_counts(adata: AnnData, layer: str | None, check_counts: bool = True) -> sparse.csr_array:
    """Copy and check the counts, so that later changes to `adata` cannot reach them.

    Returns
    -------
    A float32 matrix of shape (cells, genes), with sorted indices and no explicit zeros.
    """
    if 0 in adata.shape:
        raise ValueError(
            f"The AnnData is empty: it has {adata.n_obs} cells and {adata.n_vars} genes."
        )
    if layer is not None and layer not in adata.layers:
        raise ValueError(not_found("layer", layer, filter(None, adata.layers)))
    matrix = adata.X if layer is None else adata.layers[layer]
    place = "adata.X" if layer is None else f"adata.layers[{layer!r}]"
    if matrix is None:
        raise ValueError(f"adata.X is empty. {_where_counts_are(adata, layer)}")
    counts = _to_csr(matrix)
    if counts.shape != adata.shape:  # anndata misreads some reversed views of a backed file.
        raise ValueError(f"{place} has shape {counts.shape}, not {adata.shape}. Subset in memory.")

    faults = {
        "NaN": (np.isnan, "Replace them with zeros or drop those cells."),
        "infinite": (np.isinf, "Drop those cells or genes."),
        "negative": (np.signbit, "These are not counts; they may be scaled."),
    }
    for kind, (find, advice) in faults.items():
        found = find(counts.data)
        if found.any():
            first = found.argmax()
            row, column = np.searchsorted(counts.indptr, first, "right") - 1, counts.indices[first]
            raise ValueError(
                f"{place} holds {found.sum():,} {kind} value(s), the first in cell "
                f"{adata.obs_names[row]!r} (row {row}), gene {adata.var_names[column]!r} "
                f"(column {column}). {advice} {_where_counts_are(adata, layer)}"
            )

    if check_counts and (kind_of_values := _describe(counts)):
        raise ValueError(
            f"The values in {place} are not counts: they look {kind_of_values}. "
            f"{_where_counts_are(adata, layer)} If they are counts after all, "
            "pass check_counts=False."
        )
    return counts


def _describe(counts: sparse.csr_array) -> str | None:
    """Judge the cells with fractions alone, as one study of several may be normalised."""
    fractions = np.flatnonzero(counts.data != np.rint(counts.data))
    rows = np.flatnonzero(np.diff(np.searchsorted(fractions, counts.indptr)))
    sample = counts[rows[:: max(1, len(rows) // _SAMPLED_CELLS)]]
    # Studies that were normalised in different ways hide each other, so judge the ends alone too.
    ends = [sample[:50], sample[-50:]] if sample.shape[0] > 100 else []
    return next(filter(None, map(describe_normalisation, [sample, *ends])), None)


def _to_csr(matrix: Any) -> sparse.csr_array:
    if hasattr(matrix, "to_memory"):
        matrix = matrix.to_memory()
    if sparse.issparse(matrix):
        counts = sparse.csr_array(matrix.astype(np.float32, copy=True))
    else:
        step = max(1, _BLOCK_ENTRIES // matrix.shape[1])
        blocks = (
            np.asarray(matrix[i : i + step], np.float32) for i in range(0, matrix.shape[0], step)
        )
        counts = sparse.vstack([sparse.csr_array(block) for block in blocks], format="csr")
    counts.sum_duplicates()
    counts.eliminate_zeros()
    return counts


def _where_counts_are(adata: AnnData, layer: str | None) -> str:
    """Point to the other matrices of `adata` whose first cells hold whole, non-negative numbers."""
    others = {
        f"adata.layers[{k!r}] (pass layer={k!r})": v
        for k, v in adata.layers.items()
        if k and k != layer
    }
    if layer is not None and adata.X is not None:
        others["adata.X (pass layer=None)"] = adata.X
    if adata.raw is not None:
        others["adata.raw (pass adata.raw.to_adata(), with layer=None)"] = adata.raw.X
    for name, matrix in others.items():
        values = _to_csr(matrix[:_SAMPLED_CELLS]).data
        if len(values) and np.array_equal(np.abs(np.rint(values)), values):
            return f"{name} looks like counts."
    return "scVI needs raw counts, and no other layer or .raw looks like them."
