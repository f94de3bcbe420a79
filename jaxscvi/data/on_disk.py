"""One AnnData on disk, as an h5ad file or a Zarr store, read in parts."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from operator import attrgetter
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
import zarr
from scipy import sparse

from jaxscvi.data.counts import (
    BLOCK_ENTRIES,
    SAMPLED_CELLS,
    columns_by_name,
    counts_are_in_raw,
    to_csr,
)
from jaxscvi.data.zarr_chunks import require_all_chunks
from jaxscvi.support.messages import not_found

MAX_CELLS, MAX_GENES = 500_000_000, 1_000_000
# Rows of a CSC matrix cannot be read alone, so it is converted in memory, up to this many values.
MAX_CSC_ENTRIES = 2**28
# Reading through a gap of this many rows costs less than a second read.
_GAP = 64


class DamagedFile(OSError, ValueError):
    """A fault of the input, though it shows as a failed read."""


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The root group. No handle outlives a read, so the file is never left locked."""
    import hdf5plugin  # noqa: F401  # It teaches HDF5 zstd, Blosc and LZ4.

    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    try:
        file = nullcontext(zarr.open_group(path, mode="r")) if path.is_dir() else h5py.File(path)
        with file as root:
            yield root
    except BlockingIOError as error:
        raise OSError(f"{path} is open for writing in another program. Close it there.") from error
    except PermissionError:
        raise
    except (OSError, KeyError, IndexError, RuntimeError, ValueError) as error:
        raise DamagedFile(
            f"{path} cannot be read as an h5ad file or a Zarr store: it may be truncated or "
            f"damaged. Copy or write it again. ({error})"
        ) from error


def read_whole(path: Path) -> anndata.AnnData:
    """All of a file, in memory."""
    _check_size(path)
    with opened(path), warnings.catch_warnings():
        warnings.simplefilter("ignore", anndata.OldFormatWarning)
        adata = anndata.read_zarr(path) if path.is_dir() else anndata.read_h5ad(path)
    adata.obs_names, adata.var_names = _as_text(adata.obs).index, _as_text(adata.var).index
    return adata


def _as_text(table: pd.DataFrame) -> pd.DataFrame:
    """`table` with plain names, where they were stored as categories or numbers."""
    return table if table.index.dtype == object else table.set_axis(table.index.astype(str))


def _length(table: Any) -> int:
    names = table[table.attrs["_index"]] if "_index" in table.attrs else table
    if not hasattr(names, "shape"):  # Categories, or text that may be missing.
        names = names["codes" if "codes" in names else "values"]
    return names.shape[0]


def _check_size(path: Path) -> None:
    with opened(path) as root:
        sizes = _length(root["obs"]), _length(root["var"])
    for what, size, limit in zip(("cells", "genes"), sizes, (MAX_CELLS, MAX_GENES), strict=True):
        if size > limit:
            raise ValueError(f"{path} has {size:,} {what}, past the limit of {limit:,}.")


def read_annotations(path: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The `obs` and `var` of a file."""
    _check_size(path)
    return _read_table(path, "obs"), read_genes(path)


def read_genes(path: Path, of_raw: bool = False) -> pd.DataFrame:
    """The `var` of a file, or that of its `raw`."""
    return _read_table(path, "raw/var" if of_raw else "var")


def _read_table(path: Path, key: str) -> pd.DataFrame:
    with opened(path) as root, warnings.catch_warnings():
        warnings.simplefilter("ignore", anndata.OldFormatWarning)
        if "encoding-type" in root.attrs or path.is_dir():
            return _as_text(anndata.io.read_elem(root[key]))
        early = anndata.read_h5ad(path, backed="r")  # Only this reader knows the first formats.
        early.file.close()
        return attrgetter(key.replace("/", "."))(early)


def layers_of(path: Path) -> list[str]:
    """The names of a file's layers."""
    with opened(path) as root:
        return list(root.get("layers", []))


def first_cells(path: Path) -> anndata.AnnData:
    """The top of every matrix of a file, to tell which of them holds counts."""
    with opened(path) as root:

        def top(key: str) -> sparse.csr_array | None:
            return to_csr(_matrix(root[key])[:SAMPLED_CELLS]) if key in root else None

        x, raw = top("X"), top("raw/X")
        shape = (min(_length(root["obs"]), SAMPLED_CELLS), _length(root["var"]))
        cells = anndata.AnnData(x, shape=shape if x is None else None)
        cells.layers.update({name: top(f"layers/{name}") for name in root.get("layers", [])})
        cells.raw = None if raw is None else anndata.AnnData(raw)
        cells.uns = dict.fromkeys(root.get("uns", []))
        return cells


def _counts_key(path: Path, layer: str | None, check_counts: bool) -> str:
    if layer is not None:
        return f"layers/{layer}"
    with opened(path) as root:
        has_raw = "raw/X" in root
    if not (has_raw and check_counts):
        return "X"
    has_genes = columns_by_name(read_genes(path, of_raw=True).index, read_genes(path).index)
    in_raw = has_genes is not None and counts_are_in_raw(first_cells(path), any_source=True)
    return "raw/X" if in_raw else "X"


class StoredMatrix:
    """The counts of a file, whose rows can be read in any order.

    They are in `layer`, or else in `X`. If `check_counts` finds none there, they may be in `raw.X`.
    """

    def __init__(self, path: Path, layer: str | None, check_counts: bool = True) -> None:
        _check_size(path)
        self.path, self.key = path, _counts_key(path, layer, check_counts)
        self.is_raw = self.key == "raw/X"
        self.var = read_genes(path, self.is_raw)
        with opened(path) as root:
            found = self.key in root
            if found:
                matrix = _matrix(root[self.key])
                self.shape, layout = matrix.shape, getattr(matrix, "format", "dense")
                values = matrix if layout == "dense" else root[self.key]["data"]
                self.n_stored, self.dtype = math.prod(values.shape), values.dtype
                self.dtype = np.dtype(np.float32) if self.dtype == np.float16 else self.dtype
                if layout != "dense" and path.is_dir():
                    require_all_chunks(root[self.key])
        if not found:
            layers = layers_of(path)
            problem = not_found("layer", layer, layers) if layer else f"No X. Its layers: {layers}."
            raise ValueError(f"In {path}: {problem}")
        self._layout = layout
        self._kept: Any = None  # Where a CSR matrix's rows start, or a CSC matrix converted.
        if layout == "csc" and self.n_stored > MAX_CSC_ENTRIES:
            raise ValueError(
                f"{self} is stored by gene (CSC), and its {self.n_stored:,} values are more "
                f"than the {MAX_CSC_ENTRIES:,} that are converted in memory. Write it again "
                "by cell, after adata.X = adata.X.tocsr(), on a machine that can hold it."
            )

    def __str__(self) -> str:
        return f"{self.key} of {self.path}"

    def columns_of(self, genes: pd.Index) -> np.ndarray | None:
        """The column of each of `genes`, or None if it lacks any."""
        return columns_by_name(self.var.index, genes)

    def spans(self, rows: np.ndarray, dtype: Any = np.float32) -> Iterator[sparse.csr_array]:
        """The counts of `rows`, which are sorted and distinct, in blocks of bounded size."""
        if not len(rows):
            return
        # A run of neighbours is read whole, so the gaps within it count towards a block's size.
        steps = np.diff(rows, prepend=rows[0] - 1)
        rows_read = np.cumsum(np.where(steps > _GAP, 1, steps))
        most = max(1, BLOCK_ENTRIES * self.shape[0] // max(self.n_stored, 1))
        with opened(self.path) as root:
            for block in np.split(rows, np.flatnonzero(np.diff(rows_read // most)) + 1):
                runs = np.split(block, np.flatnonzero(np.diff(block) > _GAP) + 1)
                slices = [slice(int(run[0]), int(run[-1]) + 1) for run in runs]
                counts = _checked(self._read(root[self.key], slices), dtype)
                read = np.r_[tuple(slices)]
                if counts.shape != (len(read), self.shape[1]):
                    raise ValueError("its shape changed while it was in use")
                yield counts if len(block) == len(read) else counts[read.searchsorted(block)]

    def _read(self, element: Any, slices: list[slice]) -> Any:
        if self._layout == "dense":
            return np.concatenate([element[rows] for rows in slices])
        if self._layout == "csc":
            if self._kept is None:
                self._kept = _checked(_matrix(element).to_memory(), self.dtype)
            return self._kept[np.r_[tuple(slices)]]
        # anndata's own reader spends 3 ms on each slice, which is more than the reading.
        if self._kept is None:
            self._kept = element["indptr"][:].astype(np.int64)
        starts = [self._kept[rows.start : rows.stop + 1] for rows in slices]
        data, indices = (
            np.concatenate([array[int(run[0]) : int(run[-1])] for run in starts])
            for array in (element["data"], element["indices"])
        )
        narrow = indices.astype(np.int32, copy=False)
        indptr = np.concatenate([[0], *map(np.diff, starts)]).cumsum().astype(np.int32)
        return sparse.csr_array((data, narrow, indptr), (len(indptr) - 1, self.shape[1]))


def _matrix(element: Any) -> Any:
    return element if hasattr(element, "dtype") else anndata.io.sparse_dataset(element)


def _checked(matrix: Any, dtype: Any) -> sparse.csr_array:
    if sparse.issparse(matrix):
        matrix.check_format()  # SciPy would read out of bounds on damaged indices.
    return to_csr(matrix, False, dtype)
