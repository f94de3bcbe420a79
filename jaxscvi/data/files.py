"""Cells that stay on disk: their annotations, and which of them are in use."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from jaxscvi.data.joining import join, short_names
from jaxscvi.data.on_disk import read_annotations, read_genes
from jaxscvi.data.select import cell_positions, gene_positions
from jaxscvi.support.messages import some

Paths = str | PathLike[str] | Sequence[str | PathLike[str]]


class Part(NamedTuple):
    """A file. `columns` has the place of each gene in use among its `genes`, or -1."""

    path: Path
    n_cells: int
    genes: pd.Index
    columns: np.ndarray

    def on_genes(self, chosen: np.ndarray) -> "Part":
        """The same file with the `chosen` of its genes in use, where -1 is one that it lacks."""
        return self._replace(columns=np.append(self.columns, -1)[chosen])


class Files:
    """h5ad files or Zarr stores, as one data set whose counts stay on disk.

    A model takes it wherever it takes an AnnData, and makes one itself from a path. Make your own
    to add columns to `obs` first.

    Parameters
    ----------
    paths
        One path or several. ``obs["file"]`` names each cell's file, unless the files have such
        a column. If cell names repeat between the files, each gets its file's name as a suffix.
    cells
        Those to use: positions, names or a mask over all the files' cells. By default all.
    genes
        The names of those to use, which every file must have. By default all that any file has,
        and a gene that a file lacks then counts as not measured in its cells.

    Attributes
    ----------
    obs, var, uns
        As in an AnnData. Changing them does not change the files. Their rows must stay.

    Examples
    --------
    >>> import anndata, jaxscvi
    >>> with anndata.settings.override(allow_write_nullable_strings=True):
    ...     jaxscvi.datasets.simulate().write_h5ad("study.h5ad")
    >>> files = jaxscvi.Files("study.h5ad")
    >>> files.obs["lane"] = files.obs.batch
    >>> jaxscvi.SCVI(files, batch_key="lane").schema.batches
    ['batch0', 'batch1']
    """

    def __init__(self, paths: Paths, cells: Any = None, genes: Sequence[str] | None = None) -> None:
        listed = [paths] if isinstance(paths, str | PathLike) else list(paths)
        if not listed:
            raise ValueError("The list of files is empty.")
        files = [Path(path).expanduser().absolute() for path in listed]
        tables, parts = [], []
        for path, name in zip(files, short_names(files), strict=True):
            obs, var = read_annotations(path)
            try:
                chosen = gene_positions(genes, var.index)
            except ValueError as error:
                raise ValueError(f"In {path}: {error}") from error
            if "file" not in obs:
                obs["file"] = pd.Categorical([name]).repeat(len(obs))
            tables.append((obs, var.iloc[chosen]))
            parts.append(Part(path, len(obs), var.index, chosen))
        obs, var, _, columns = join(files, tables)
        parts = [part.on_genes(own) for part, own in zip(parts, columns, strict=True)]
        positions = cell_positions(cells, obs.index, "cells")
        self._set(parts, positions, obs if cells is None else obs.iloc[positions].copy(), var)

    def _set(
        self, parts: list[Part], positions: np.ndarray, obs: pd.DataFrame, var: pd.DataFrame
    ) -> None:
        self.parts, self.positions, self.obs, self.var = parts, positions, obs, var
        self.row_names, self.var_names = obs.index, var.index
        self.uns: dict[str, Any] = {}

    @classmethod
    def of_parts(
        cls, parts: list[Part], positions: np.ndarray, obs: pd.DataFrame, var: pd.DataFrame
    ) -> Self:
        """The cells at `positions` among those of all the `parts`, with these annotations."""
        files = cls.__new__(cls)
        files._set(parts, positions, obs, var)
        return files

    @classmethod
    def behind(cls, adata: AnnData) -> Self:
        """The file of a backed AnnData or of its view, with the names that it has in memory."""
        whole = adata._adata_ref if adata.is_view else adata
        rows, columns = np.arange(whole.n_obs), np.arange(whole.n_vars)
        if adata.is_view:
            rows, columns = np.ravel(rows[adata._oidx]), np.ravel(columns[adata._vidx])
        path = Path(adata.filename).absolute()
        part = Part(path, whole.n_obs, read_genes(path).index, columns)
        return cls.of_parts([part], rows, adata.obs, adata.var)

    @property
    def obs_names(self) -> pd.Index:
        """The cells' names."""
        return self.obs.index

    @property
    def origin(self) -> pd.Categorical:
        """The name of each cell's file."""
        names = pd.Categorical(short_names([part.path for part in self.parts]))
        return names.repeat([part.n_cells for part in self.parts])[self.positions]

    @property
    def n_obs(self) -> int:
        """The number of cells."""
        return len(self.obs)

    def __repr__(self) -> str:
        return f"Files({some(part.path.name for part in self.parts)}: {self.n_obs:,} cells)"


Source: TypeAlias = AnnData | Files
Data: TypeAlias = Source | Paths


def as_source(data: Any) -> Source:
    """An AnnData or `Files` as it is, and paths as `Files`."""
    if isinstance(data, AnnData | Files):
        return data
    listed = data if isinstance(data, list | tuple) else [data]
    if all(isinstance(path, str | PathLike) for path in listed):
        return Files(data)
    raise TypeError(
        f"Expected an AnnData, or paths of h5ad files or Zarr stores, not {type(data).__name__}. "
        "Wrap a matrix of cells by genes in anndata.AnnData."
    )


def paths_of(source: Source | None) -> set[Path]:
    """The files that `source` reads from."""
    if isinstance(source, Files):
        return {part.path.resolve() for part in source.parts}
    return {Path(source.filename).resolve()} if source is not None and source.isbacked else set()
