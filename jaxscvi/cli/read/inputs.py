"""The inputs of a command as one set of cells, in memory or left on disk."""

import warnings
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from jaxscvi.cli.read import count_table, matrix_market, tenx
from jaxscvi.data import on_disk, writing
from jaxscvi.data.columns import storable
from jaxscvi.data.counts import as_table, pick_columns, read_counts
from jaxscvi.data.features import ANTIBODIES, assay_of
from jaxscvi.data.files import Files, Part, Source
from jaxscvi.data.joining import join
from jaxscvi.data.panels import record_columns
from jaxscvi.support import progress
from jaxscvi.support.drafts import is_zarr
from jaxscvi.support.messages import logger, some

# h5ad files and Zarr stores with more stored counts than this, about 1 GiB, are streamed.
STREAMED_ENTRIES = 2**27
_TABLES = (".csv", ".tsv", ".txt", ".tab")
_MOST_DENSE_FEATURES = 1000


@dataclass
class Inputs:
    """Every cell and gene of the inputs."""

    adata: AnnData  # With the counts in `X`, or with no `X` if they stay in `matrices`.
    origin: pd.Categorical  # The name of each cell's input.
    layer: str | None  # Where in the inputs the counts are.
    # Each streamed input, and where it has each gene of `adata`, or -1.
    matrices: Sequence[tuple[on_disk.StoredMatrix, np.ndarray]] = ()
    for_model_obsm: dict[str, Any] = field(default_factory=dict)  # With the rows of `for_model`.

    def for_model(
        self, genes: np.ndarray, rows: np.ndarray, names: pd.Index | None = None
    ) -> Source:
        """The cells at `rows` and the genes at `genes`. `names` replace those of all the genes."""
        obs, var = self.adata.obs.iloc[rows].copy(), self.adata.var[record_columns(self.adata.var)]
        var = (var if names is None else var.set_axis(names)).iloc[genes]
        if self.matrices:
            parts = [Part(m.path, m.shape[0], m.var.index, own[genes]) for m, own in self.matrices]
            return Files.of_parts(parts, rows, obs, var)
        counts = self.adata.X[:, genes][rows]
        source = AnnData(counts, var=var, layers={} if self.layer is None else {self.layer: counts})
        source.obs, source.obsm = obs, self.for_model_obsm
        return source

    def blocks(self, rows: np.ndarray, task: str) -> Iterator[sparse.csr_array]:
        """The counts of the sorted `rows`, as they are stored, on all the genes."""
        if not self.matrices:
            whole = len(rows) == self.adata.n_obs
            yield sparse.csr_array(self.adata.X if whole else self.adata.X[rows])
            return
        dtype = np.result_type(*(matrix.dtype for matrix, _ in self.matrices))
        with progress.over_cells(task, len(rows)) as bar:
            for matrix, columns in self.matrices:
                for counts in matrix.spans(rows[(rows >= 0) & (rows < matrix.shape[0])], dtype):
                    yield pick_columns(counts, columns)
                    bar.update(counts.shape[0])
                rows = rows - matrix.shape[0]

    def write(self, path: Path) -> None:
        """Write `adata` with its counts."""
        rows = np.arange(self.adata.n_obs)
        writing.write(path, self.adata, self.blocks(rows, "Writing") if self.matrices else ())


def read(
    paths: Sequence[Path],
    layer: str | None = None,
    genes_in: str | None = None,
    genome: str | None = None,
    check_counts: bool = True,
) -> Inputs:
    """Read any mix of the known formats. Names that repeat are made unique."""
    kinds = [kind_of(path) for path in paths]
    for flag, value, suited, what in (
        ("--layer", layer, {"anndata"}, "an h5ad file or a Zarr store"),
        ("--genes-in", genes_in, {"table", "mtx"}, "a table or a Matrix Market file"),
        ("--genome", genome, {"hdf5"}, "a 10x .h5 file"),
    ):
        if value is not None and suited.isdisjoint(kinds):
            raise ValueError(f"{flag} is for {what}, and no input is one.")
    on_file = [path for path, kind in zip(paths, kinds, strict=True) if kind == "anndata"]
    matrices = {path: on_disk.StoredMatrix(path, layer, check_counts) for path in on_file}
    for matrix in matrices.values():
        if matrix.is_raw:
            logger.info("The counts of %s are in raw.X.", matrix.path)
    n_stored = sum(matrix.n_stored for matrix in matrices.values())
    streamed = len(matrices) == len(paths) and n_stored > STREAMED_ENTRIES
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*names are not unique")
        each = [
            AnnData(None, on_disk.read_annotations(path)[0], matrices[path].var.copy())
            if streamed
            else _read_one(path, matrices.get(path), layer, genes_in, genome, check_counts)
            for path in paths
        ]
        for path, one in zip(paths, each, strict=True):
            _make_unique(one, path)
    obs, var, origin, columns = join(paths, [(one.obs, one.var) for one in each])
    adata = each[0] if len(each) == 1 else _stacked(each, obs, var, columns)
    streams = list(zip(matrices.values(), columns, strict=True)) if streamed else ()
    return Inputs(adata, origin, layer, streams)


def kind_of(path: Path) -> str:
    """The format: "anndata", "hdf5", "mtx" or "table"."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".h5ad", ".zarr") or is_zarr(path):
        kind = "anndata"
    elif path.is_dir() or matrix_market.is_matrix(path):
        return "mtx"
    elif suffix in _TABLES:
        return "table"
    elif suffix in (".h5", ".hdf5"):
        kind = "hdf5"
    else:
        raise ValueError(
            f"{path} is of no known format. Give .h5ad, .zarr, a 10x .h5, a .mtx file or its "
            f"folder, or a table ending in {', '.join(_TABLES)}."
        )
    if path.suffix.lower() == ".gz":
        raise ValueError(f"{path} must be unpacked first, with gunzip.")
    return kind


def _read_one(
    path: Path,
    matrix: on_disk.StoredMatrix | None,
    layer: str | None,
    genes_in: str | None,
    genome: str | None,
    check_counts: bool,
) -> AnnData:
    kind, layer = kind_of(path), None if matrix is None else layer
    try:
        if matrix is not None:
            adata = on_disk.read_whole(path)
            adata = _from_raw(adata, matrix.var) if matrix.is_raw else adata
        elif kind == "table":
            adata = count_table.read(path, genes_in)
        elif kind == "hdf5":
            adata = _gene_expression(path, tenx.read_hdf5(path, genome))
        else:
            adata = _gene_expression(path, matrix_market.read(path, genes_in))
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


def _from_raw(adata: AnnData, raw_var: pd.DataFrame) -> AnnData:
    """`adata` with the counts of its `raw` as `X`, and with all the genes of those."""
    if raw_var.index.equals(adata.var_names):
        adata.X, adata.raw = adata.raw.X, None
    else:
        more = adata.var[adata.var.columns.difference(raw_var.columns)]
        var = writing.writable(raw_var.join(more[~more.index.duplicated()]))
        adata = AnnData(adata.raw.X, adata.obs, var, adata.uns, obsm=adata.obsm, obsp=adata.obsp)
    adata.uns.pop("log1p", None)  # scanpy's note that X is logged.
    return adata


def _gene_expression(path: Path, adata: AnnData) -> AnnData:
    """The genes of a multimodal matrix, with each other assay in `obsm`."""
    assays = assay_of(adata.var)
    if assays.isna().all():
        return adata
    if assays.notna().all():
        raise ValueError(f"{path} holds no Gene Expression, only {some(assays.unique())}.")
    genes = adata[:, assays.isna().to_numpy()].copy()
    for assay in assays.dropna().unique():
        other = adata[:, (assays == assay).to_numpy()].copy()
        other.var_names_make_unique()
        names = other.var_names.map(storable)
        if other.n_vars <= _MOST_DENSE_FEATURES and other.n_obs * other.n_vars <= STREAMED_ENTRIES:
            genes.obsm[assay] = as_table(other).set_axis(names, axis=1)
        else:
            genes.obsm[assay], genes.uns[assay] = other.X, names.to_numpy(object)
        message = "%s is multimodal: its %d features of %r go into obsm, apart from the genes."
        message += " fit --proteins models them too." * (assay.lower() in ANTIBODIES)
        logger.warning(message, path, other.n_vars, assay)
    return genes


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


def _stacked(
    each: list[AnnData], obs: pd.DataFrame, var: pd.DataFrame, columns: list[np.ndarray]
) -> AnnData:
    joined = AnnData(None, writing.writable(obs), writing.writable(var))
    for key in dict.fromkeys(key for one in each for key in one.obsm):
        tables = [one.obsm.get(key, pd.DataFrame(index=one.obs_names)) for one in each]
        if all(isinstance(table, pd.DataFrame) for table in tables):  # Such as antibodies.
            joined.obsm[key] = writing.writable(pd.concat(tables).set_axis(obs.index))
    if extras := {key for one in each for key in (*one.layers, *one.obsm) if key} - {*joined.obsm}:
        logger.warning("Joining the inputs leaves out their matrices %s.", some(sorted(extras)))
    if each[0].X is not None:
        blocks = list(map(pick_columns, (sparse.csr_array(one.X) for one in each), columns))
        joined.X = sparse.csr_matrix(sparse.vstack(blocks, format="csr"))
    return joined
