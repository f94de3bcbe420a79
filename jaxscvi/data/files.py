"""Cells that stay on disk: their annotations, and which of them are in use."""

import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from jaxscvi.data.select import cell_positions, gene_positions
from jaxscvi.data.stored import read_annotations
from jaxscvi.messages import some

_EXTENSION = re.compile(r"\.(h5ad|zarr|h5|hdf5|mtx|csv|tsv|txt|tab)(\.gz)?$", re.IGNORECASE)
Paths = str | PathLike[str] | Sequence[str | PathLike[str]]


class Part(NamedTuple):
    """A file, its shape, and the column of each gene that is in use, by name."""

    path: Path
    shape: tuple[int, int]
    columns: pd.Series


class Files:
    """h5ad files or Zarr stores, as one data set whose counts stay on disk.

    A model takes it wherever it takes an AnnData, and makes one itself from a path. Make your own
    to add columns to `obs` first.

    Parameters
    ----------
    paths
        One path or several. ``obs["file"]`` names each cell's file, unless the files have such
        a column.
    cells
        Those to use: positions, names or a mask over all the files' cells. By default all.
    genes
        The names of those to use. By default all, and every file must then have the same ones.

    Attributes
    ----------
    obs, uns
        As in an AnnData. Changing them does not change the files. The rows of `obs` must stay.
    """

    def __init__(self, paths: Paths, cells: Any = None, genes: Sequence[str] | None = None) -> None:
        listed = [paths] if isinstance(paths, str | PathLike) else list(paths)
        if not listed:
            raise ValueError("The list of files is empty.")
        files = [Path(path).expanduser().absolute() for path in listed]
        self.parts, frames = [], []
        for path, name in zip(files, short_names(files), strict=True):
            obs, var = read_annotations(path)
            columns = pd.Series(range(len(var)), var.index)
            if genes is not None:
                try:
                    columns = columns.iloc[gene_positions(genes, var.index)]
                except ValueError as error:
                    raise ValueError(f"In {path}: {error}") from error
            self.parts.append(Part(path, (len(obs), len(var)), columns))
            if "file" not in obs:
                obs["file"] = pd.Categorical([name]).repeat(len(obs))
            frames.append(obs)
        obs = frames[0] if len(frames) == 1 else pd.concat(frames)
        self.positions = cell_positions(cells, obs.index, "cells")
        self.obs = obs if cells is None else obs.iloc[self.positions].copy()
        self.row_names = self.obs.index
        self.uns: dict[str, Any] = {}

    @classmethod
    def behind(cls, adata: AnnData) -> Self:
        """The file of a backed AnnData or of its view, with the names that it has in memory."""
        whole = adata._adata_ref if adata.is_view else adata
        rows, columns = np.arange(whole.n_obs), np.arange(whole.n_vars)
        if adata.is_view:
            rows, columns = np.ravel(rows[adata._oidx]), np.ravel(columns[adata._vidx])
        files = cls.__new__(cls)
        path = Path(adata.filename).absolute()
        files.parts = [Part(path, whole.shape, pd.Series(columns, adata.var_names))]
        files.positions, files.obs, files.uns = rows, adata.obs, adata.uns
        files.row_names = adata.obs.index
        return files

    @property
    def obs_names(self) -> pd.Index:
        """The cells' names."""
        return self.obs.index

    @property
    def n_obs(self) -> int:
        """The number of cells."""
        return len(self.obs)

    @property
    def var_names(self) -> pd.Index:
        """The genes, in the order of the first file."""
        first = self.parts[0]
        for part in self.parts[1:]:
            unshared = first.columns.index.symmetric_difference(part.columns.index)
            if len(unshared):
                raise ValueError(
                    f"The genes of {part.path} do not match those of {first.path}: "
                    f"{len(unshared):,} are in only one, such as {some(unshared)}. Pass genes= "
                    "with the names of those that all the files share."
                )
        return first.columns.index

    def __repr__(self) -> str:
        return f"Files({some(part.path.name for part in self.parts)}: {self.n_obs:,} cells)"


def short_names(paths: Sequence[Path]) -> list[str]:
    """Distinct names for the files: without extensions, and with their folders only if needed."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError(f"A file is given twice among {some(paths)}.")
    stems = [_EXTENSION.sub("", path.name or path.resolve().name) for path in paths]
    if len(set(stems)) == len(paths):
        return stems
    parts = [path.absolute().parts for path in paths]
    shared = set.intersection(*map(set, parts))
    names = ["/".join(part for part in own if part not in shared) for own in parts]
    return names if len(set(filter(None, names))) == len(paths) else list(map(str, paths))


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
