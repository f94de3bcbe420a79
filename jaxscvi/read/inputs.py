"""The inputs of a command as one set of cells, in memory or left on disk."""

import logging
import warnings
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from jaxscvi import export, progress
from jaxscvi.data import stored
from jaxscvi.data.counts import pick_columns, read_counts
from jaxscvi.data.files import Files, Source, short_names
from jaxscvi.messages import some
from jaxscvi.read import count_table, tenx

logger = logging.getLogger("jaxscvi")
# h5ad files and Zarr stores with more stored counts than this, about 1 GiB, are streamed.
STREAMED_ENTRIES = 2**27
_TABLES = (".csv", ".tsv", ".txt", ".tab")


@dataclass
class Inputs:
    """Every cell and gene of the inputs.

    Attributes
    ----------
    adata
        With the counts in `X`, or with no `X` if they stay in `matrices`.
    shared_genes
        Those that every input has. The others are zero where they are missing.
    origin
        The name of each cell's input.
    layer
        Where in the inputs the counts are.
    """

    adata: AnnData
    shared_genes: pd.Index
    origin: pd.Categorical
    layer: str | None
    matrices: Sequence[tuple[stored.StoredMatrix, pd.Index]] = ()

    def for_model(self, genes: pd.Index, names: pd.Index | None = None, rows: Any = None) -> Source:
        """Some of the `shared_genes`, under these `names`, in the cells at `rows` or in all."""
        names = genes if names is None else names
        obs = self.adata.obs if rows is None else self.adata.obs.iloc[rows].copy()
        if not self.matrices:
            counts = self.adata.X[:, self.adata.var_names.get_indexer(genes)]
            counts = counts if rows is None else counts[rows]
            layers = {} if self.layer is None else {self.layer: counts}
            source: Any = AnnData(counts, var=pd.DataFrame(index=names), layers=layers)
        else:
            source = Files([matrix.path for matrix, _ in self.matrices], rows)
            source.parts = [
                part._replace(columns=pd.Series(own.get_indexer(genes), names))
                for part, (_, own) in zip(source.parts, self.matrices, strict=True)
            ]
            source.row_names = obs.index
        source.obs = obs
        return source

    def blocks(self, rows: np.ndarray, task: str) -> Iterator[sparse.csr_array]:
        """The counts of the sorted `rows`, as they are stored, on all the genes."""
        if not self.matrices:
            yield sparse.csr_array(self.adata.X[rows])
            return
        dtype = np.result_type(*(matrix.dtype for matrix, _ in self.matrices))
        with progress.over_cells(task, len(rows)) as bar:
            for matrix, genes in self.matrices:
                columns = genes.get_indexer(self.adata.var_names)
                for counts in matrix.spans(rows[(rows >= 0) & (rows < matrix.shape[0])], dtype):
                    yield pick_columns(counts, columns)
                    bar.update(counts.shape[0])
                rows = rows - matrix.shape[0]

    def write(self, path: Path) -> None:
        """Write `adata` with its counts."""
        rows = np.arange(self.adata.n_obs)
        export.write(path, self.adata, self.blocks(rows, "Writing") if self.matrices else ())


def read(
    paths: Sequence[Path],
    layer: str | None = None,
    genes_in: str | None = None,
    genome: str | None = None,
    check_counts: bool = True,
) -> Inputs:
    """Read any mix of the known formats. Names that repeat are made unique."""
    names, kinds = short_names(paths), [kind_of(path) for path in paths]
    for flag, value, kind, what in (
        ("--layer", layer, "anndata", "an h5ad file or a Zarr store"),
        ("--genes-in", genes_in, "table", "a table"),
        ("--genome", genome, "hdf5", "a 10x .h5 file"),
    ):
        if value is not None and kind not in kinds:
            raise ValueError(f"{flag} is for {what}, and no input is one.")
    matrices = [
        stored.StoredMatrix(path, layer)
        for path, kind in zip(paths, kinds, strict=True)
        if kind == "anndata"
    ]
    streamed = len(matrices) == len(paths) and sum(m.n_stored for m in matrices) > STREAMED_ENTRIES
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*names are not unique")
        if streamed:
            each = [AnnData(None, *stored.read_annotations(path)) for path in paths]
        else:
            each = [_read_one(path, layer, genes_in, genome, check_counts) for path in paths]
        for path, one in zip(paths, each, strict=True):
            _make_unique(one, path)
    shared = _shared_genes(paths, each)
    return Inputs(
        each[0] if len(each) == 1 else _joined(each, names),
        shared,
        pd.Categorical(names).repeat([one.n_obs for one in each]),
        layer,
        [(m, one.var_names) for m, one in zip(matrices, each, strict=True)] if streamed else (),
    )


def kind_of(path: Path) -> str:
    """The format: "anndata", "hdf5", "mtx" or "table"."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".h5ad", ".zarr") or stored.is_zarr(path):
        kind = "anndata"
    elif path.is_dir() or tenx.MATRIX.fullmatch(path.name):
        return "mtx"
    elif suffix in _TABLES:
        return "table"
    elif suffix in (".h5", ".hdf5"):
        kind = "hdf5"
    else:
        raise ValueError(
            f"{path} is of no known format. Give .h5ad, .zarr, a 10x .h5 or matrix folder, or a "
            f"table ending in {', '.join(_TABLES)}."
        )
    if path.suffix.lower() == ".gz":
        raise ValueError(f"{path} must be unpacked first, with gunzip.")
    return kind


def _read_one(
    path: Path, layer: str | None, genes_in: str | None, genome: str | None, check_counts: bool
) -> AnnData:
    kind = kind_of(path)
    try:
        if kind == "anndata":
            adata = stored.read_whole(path)
        elif kind == "table":
            adata, layer = count_table.read(path, genes_in), None
        else:
            adata = (
                tenx.read_hdf5(path, genome) if kind == "hdf5" else tenx.read_matrix_market(path)
            )
            layer = None
        read_counts(adata, layer, check_counts)  # Gene selection would hide the traces of scaling.
    except (OSError, EOFError, KeyError, ValueError, zlib.error) as error:
        if str(path) in str(error) or isinstance(error, PermissionError):
            raise
        damaged = "" if isinstance(error, ValueError) else "It may be truncated or damaged: "
        raise ValueError(f"In {path}: {damaged}{error}") from error
    if layer is not None:
        adata.X = adata.layers[layer]
    if adata.X.dtype == np.float16:  # SciPy's sparse matrices cannot hold it.
        adata.X = adata.X.astype(np.float32)
    return adata


def _make_unique(adata: AnnData, path: Path) -> None:
    for what, names in (("gene", adata.var_names), ("cell", adata.obs_names)):
        if names.has_duplicates:
            message = "%s repeats the %s name(s) %s. The repeats get a suffix, such as -1."
            logger.warning(message, path, what, some(names[names.duplicated()].unique()))
    for table in (adata.obs, adata.var):
        if table.index.has_duplicates:
            table.index.name = None  # A column of that name would no longer equal the index.
    adata.var_names_make_unique()
    adata.obs_names_make_unique()


def _shared_genes(paths: Sequence[Path], each: list[AnnData]) -> pd.Index:
    shared = each[0].var_names
    for i, (path, one) in enumerate(zip(paths, each, strict=True)):
        shared = shared[shared.isin(one.var_names)]
        if len(shared) < min(earlier.n_vars for earlier in each[: i + 1]) / 4:
            raise ValueError(
                f"{path} shares only {len(shared):,} genes with the inputs before it. Its genes "
                f"are named like {some(one.var_names[:3])}, and those of {paths[0]} like "
                f"{some(each[0].var_names[:3])}. Are one symbols and the other Ensembl ids?"
            )
    if len(shared) < max(one.n_vars for one in each):
        logger.warning(
            "The inputs differ in their genes. The model can use the %d in all.", len(shared)
        )
    return shared


def _joined(each: list[AnnData], names: list[str]) -> AnnData:
    var = reduce(lambda a, b: pd.concat([a, b[~b.index.isin(a.index)]]), (one.var for one in each))
    obs = pd.concat([one.obs for one in each])
    if obs.index.has_duplicates:
        logger.info(
            "Barcodes repeat between the inputs, so each gets its input's name as a suffix."
        )
        obs.index = obs.index + "-" + np.repeat(names, [one.n_obs for one in each]).astype(object)
        obs.index.name = None
    if extras := {key for one in each for key in (*one.layers, *one.obsm) if key}:
        logger.warning(
            "Joining the inputs leaves their other matrices out: %s.", some(sorted(extras))
        )
    joined = AnnData(None, export.writable(obs), export.writable(var))
    if each[0].X is not None:
        blocks = [
            pick_columns(sparse.csr_array(one.X), one.var_names.get_indexer(var.index))
            for one in each
        ]
        joined.X = sparse.csr_matrix(sparse.vstack(blocks, format="csr"))
    return joined
