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
    mixed = [
        name
        for name, values in table.items()
        if values.dtype == object or values.dtype.kind in "mM"
    ]
    return table.assign(**{name: read_labels(table, name, allow_missing=True) for name in mixed})


def write(path: Path, annotations: anndata.AnnData, blocks: Iterable[Any]) -> None:
    """Write `annotations`, with an `X` made of any `blocks` of rows, all dense or all sparse."""
    with anndata.settings.override(allow_write_nullable_strings=True):
        (_write_zarr if path.suffix.lower() == ".zarr" else _write_h5ad)(path, annotations, blocks)


def _write_zarr(path: Path, annotations: anndata.AnnData, blocks: Iterable[Any]) -> None:
    annotations.write_zarr(path)
    root = zarr.open_group(path, mode="r+", use_consolidated=False)
    _write_matrix(root, annotations.shape, blocks)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")  # anndata relies on it.
        zarr.consolidate_metadata(str(path))


def _write_h5ad(path: Path, annotations: anndata.AnnData, blocks: Iterable[Any]) -> None:
    annotations.strings_to_categoricals()
    with _DeferredErrors(path, "w+") as file:
        try:
            with h5py.File(file, "w") as root:
                anndata.io.write_elem(root, "/", annotations)
                for name in ("X", "raw"):
                    if getattr(annotations, name) is None:
                        root.pop(name, None)
                _write_matrix(root, annotations.shape, file.while_sound(blocks))
        finally:
            if file.error is not None:
                raise file.error


class _DeferredErrors(io.FileIO):
    """A file that keeps a failed write from HDF5, which would crash the process on closing it."""

    error: OSError | None = None

    def write(self, content: Any) -> int:
        left = whole = memoryview(content).cast("B")
        try:
            while left and self.error is None:
                left = left[super().write(left) :]
        except OSError as error:
            self.error = error
        return len(whole)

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
