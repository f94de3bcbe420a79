"""Writing an AnnData whose matrix is never whole in memory."""

import shutil
import tempfile
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
import zarr
from scipy import sparse

from jaxscvi.data.columns import read_labels
from jaxscvi.data.stored import is_zarr


def check_target(path: Path, overwrite: bool, n_bytes: int) -> None:
    """Raise, before any work is done, unless an AnnData of `n_bytes` may be written at `path`."""
    if path.suffix.lower() not in (".h5ad", ".zarr"):
        raise ValueError(f"{path} must end in .h5ad or .zarr.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Pass overwrite=True to replace it.")
    if path.is_dir() and not is_zarr(path):
        raise FileExistsError(f"{path} is a folder and not a Zarr store, so it is not replaced.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if n_bytes > (free := shutil.disk_usage(path.parent).free):
        raise OSError(
            f"{path} needs {n_bytes / 2**30:,.1f} GiB, and its disk has {free / 2**30:,.1f} GiB "
            "free. Choose another disk, or fewer cells or genes."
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
    """Write `annotations`, with an `X` made of any `blocks` of rows, all dense or all sparse.

    The result takes its name only once it is whole.
    """
    as_zarr = path.suffix.lower() == ".zarr"
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as scratch:
        draft = Path(scratch) / path.name
        with anndata.settings.override(allow_write_nullable_strings=True):
            (annotations.write_zarr if as_zarr else annotations.write_h5ad)(draft)
        with (
            nullcontext(zarr.open_group(draft, mode="r+", use_consolidated=False))
            if as_zarr
            else h5py.File(draft, "r+")
        ) as root:
            _write_matrix(root, annotations.shape, blocks)
        if as_zarr:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Consolidated metadata")  # anndata relies on it.
                zarr.consolidate_metadata(str(draft))
        if path.is_dir():
            path.rename(Path(scratch) / "replaced")
        draft.replace(path)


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
