"""Writing an AnnData whose matrix is never whole in memory."""

import io
import itertools
import shutil
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
import zarr
from scipy import sparse

from jaxscvi.data.columns import read_labels

_LARGEST_STRUCTURE = 2**24  # Bytes. A longer write of HDF5's is of plain values.


def check_target(path: Path, n_bytes: int) -> None:
    """Raise, before any work is done, unless an AnnData of `n_bytes` can be written at `path`."""
    if path.suffix.lower() not in (".h5ad", ".zarr"):
        raise ValueError(f"{path.name} must end in .h5ad or .zarr.")
    if n_bytes > (free := shutil.disk_usage(path.parent).free):
        raise OSError(
            f"{path.name} needs {n_bytes / 2**30:,.1f} GiB, and its disk has {free / 2**30:,.1f} "
            "GiB free. Choose another disk, or fewer cells or genes."
        )


def writable(table: pd.DataFrame) -> pd.DataFrame:
    """`table`, with text categories for dates and for columns of mixed types."""
    mixed = [name for name, kind in table.dtypes.items() if kind == "O" or kind.kind in "mM"]
    return table.assign(**{name: read_labels(table, name, allow_missing=True) for name in mixed})


def write(path: Path, annotations: anndata.AnnData, blocks: Iterable[Any]) -> None:
    """Write `annotations`, with an `X` made of any `blocks` of rows, all dense or all sparse."""
    with anndata.settings.override(allow_write_nullable_strings=True):
        (_write_zarr if path.suffix.lower() == ".zarr" else _write_h5ad)(path, annotations, blocks)


def write_whole(path: Path, adata: anndata.AnnData, **compression: Any) -> None:
    """Write `adata` as an h5ad file, and leave it as it is."""
    slots = ("X", "uns", "obsm", "varm", "obsp", "varp", "raw")
    layers = {name: adata.layers[name] for name in filter(None, adata.layers)}
    tables = {"obs": _typed(adata.obs), "var": _typed(adata.var), "layers": layers}
    stored = anndata.AnnData(**{name: getattr(adata, name) for name in slots}, **tables)
    with anndata.settings.override(allow_write_nullable_strings=True):
        _write_h5ad(path, stored, (), **compression)


def _typed(table: pd.DataFrame) -> pd.DataFrame:
    """`writable`, but a column of objects that are all of one type keeps its values."""
    typed = writable(table)
    for name, column in table.loc[:, table.dtypes == "O"].items():
        if pd.api.types.infer_dtype(column, skipna=False) == "string":
            typed[name] = column
        elif (converted := column.convert_dtypes()).dtype.kind != "O":
            typed[name] = converted
    return typed


def _write_zarr(path: Path, annotations: anndata.AnnData, blocks: Iterable[Any]) -> None:
    with warnings.catch_warnings():
        # The layout is anndata's choice, so its notes on coming changes are not for our users.
        warnings.filterwarnings("ignore", "Consolidated metadata|Writing zarr v2|zarr v3 autoshard")
        annotations.write_zarr(path)
        root = zarr.open_group(path, mode="r+", use_consolidated=False)
        _write_matrix(root, annotations.shape, blocks)
        zarr.consolidate_metadata(str(path))


def _write_h5ad(
    path: Path, annotations: anndata.AnnData, blocks: Iterable[Any], **compression: Any
) -> None:
    annotations.strings_to_categoricals()
    with _DeferredErrors(path) as file:
        try:
            with h5py.File(file, "w") as root:
                anndata.io.write_elem(root, "/", annotations, dataset_kwargs=compression)
                for name in ("X", "raw"):
                    if getattr(annotations, name) is None:
                        root.pop(name, None)
                _write_matrix(root, annotations.shape, file.while_sound(blocks))
        finally:
            if file.error is not None:
                raise file.error


class _DeferredErrors(io.FileIO):
    """A file that hides a failed write from HDF5, which would crash the process on closing it.

    From then on, writes are kept in memory, as HDF5 reads its own structures back.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self.error: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def write(self, content: Any) -> int:
        left = whole = memoryview(content).cast("B")
        try:
            while left and self.error is None:
                left = left[super().write(left) :]
        except OSError as error:
            self.error = error
        if left:
            self._unwritten.append((self.tell(), bytes(left[:_LARGEST_STRUCTURE])))
            self.seek(len(left), io.SEEK_CUR)
        return len(whole)

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self.tell()
        n_read = super().readinto(view) or 0
        view[n_read:] = bytes(len(view) - n_read)
        for place, content in self._unwritten:
            low, high = max(place, start), min(place + len(content), start + len(view))
            if low < high:
                view[low - start : high - start] = content[low - place : high - place]
        self.seek(start + len(view))
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return 0

    def while_sound(self, blocks: Iterable[Any]) -> Iterator[Any]:
        """`blocks`, up to the first failed write."""
        return itertools.takewhile(lambda _: self.error is None, blocks)


def _write_matrix(root: Any, shape: tuple[int, int], blocks: Iterable[Any]) -> None:
    done, matrix = 0, None
    for block in blocks:
        if sparse.issparse(block) and matrix is None:
            options = {"indptr_dtype": np.int64}
            anndata.io.write_elem(root, "X", sparse.csr_matrix(block), dataset_kwargs=options)
            matrix = anndata.io.sparse_dataset(root["X"])
        elif sparse.issparse(block):
            matrix.append(sparse.csr_matrix(block))  # type: ignore[union-attr]
        else:
            if matrix is None:
                create = root.create_array if isinstance(root, zarr.Group) else root.create_dataset
                matrix = create("X", shape=shape, dtype=block.dtype, chunks=block.shape)
                matrix.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
            matrix[done : done + len(block)] = block
        done += block.shape[0]
