"""Cell Ranger's output: HDF5 files and Matrix Market folders."""

import gzip
import logging
import re
from io import BytesIO
from pathlib import Path

import h5py
import pandas as pd
from anndata import AnnData
from scipy import io, sparse

from jaxscvi.messages import not_found, some
from jaxscvi.read.limits import check_size

logger = logging.getLogger("jaxscvi")
MATRIX = re.compile(r"(.*)matrix\.mtx(\.gz)?", re.IGNORECASE)


def read_hdf5(path: Path, genome: str | None) -> AnnData:
    """The gene expression of a version 2 or 3 file."""
    import scanpy  # It takes seconds to import.

    with h5py.File(path) as file:
        groups = [name for name in file if f"{name}/barcodes" in file]
        if not groups:
            raise ValueError(f"{path} is not a 10x matrix. If it is an AnnData, name it .h5ad.")
        group = "matrix" if "matrix" in groups else _genome(path, groups, genome)
        n_genes, n_cells = map(int, file[group]["shape"][:2])
        n_cells = max(n_cells, len(file[group]["barcodes"]))
        check_size(path, n_cells, n_genes, len(file[group]["data"]))
    adata = scanpy.read_10x_h5(path, genome=None if group == "matrix" else group, gex_only=False)
    adata = _gene_expression(path, adata)
    if "genome" in adata.var and genome != "all":
        chosen = _genome(path, list(adata.var.genome.unique()), genome, " or --genome all")
        adata = adata[:, adata.var.genome == chosen].copy()
    return adata


def read_matrix_market(path: Path) -> AnnData:
    """The gene expression of a folder, or of one matrix among several, as GEO gives them."""
    found = [p for p in path.iterdir() if MATRIX.fullmatch(p.name)] if path.is_dir() else [path]
    if len(found) != 1:
        problem = f"several matrices, {some(p.name for p in found)}" if found else "no matrix.mtx"
        raise ValueError(
            f"{path} holds {problem}. Give one sample's matrix.mtx, its folder (such as "
            "outs/filtered_feature_bc_matrix), or its .h5 file."
        )
    (matrix,) = found
    prefix = re.escape(MATRIX.sub(r"\1", matrix.name))
    barcodes, genes = (_names(matrix, prefix, kind) for kind in ("barcodes", "features|genes"))
    open_matrix = gzip.open if matrix.suffix.lower() == ".gz" else open
    with open_matrix(matrix, "rb") as file:
        n_genes, n_cells, n_entries = io.mminfo(BytesIO(file.read(2**16)))[:3]
    check_size(matrix, n_cells, n_genes, n_entries)
    if (n_genes, n_cells) != (len(genes), len(barcodes)):
        raise ValueError(
            f"{matrix} has {n_genes:,} genes by {n_cells:,} cells, but the files beside it name "
            f"{len(genes):,} genes and {len(barcodes):,} barcodes."
        )
    var = genes.iloc[:, :3].rename(columns={0: "gene_ids", 2: "feature_types"})
    var.index = (var.pop(1) if 1 in var else var.gene_ids).to_numpy()
    with open_matrix(matrix, "rb") as file:
        counts = sparse.csr_matrix(io.mmread(file).T)
    return _gene_expression(path, AnnData(counts, pd.DataFrame(index=barcodes[0].to_numpy()), var))


def _names(matrix: Path, prefix: str, kind: str) -> pd.DataFrame:
    pattern = re.compile(rf"{prefix}({kind})\.tsv(\.gz)?", re.IGNORECASE)
    for path in sorted(matrix.parent.iterdir()):
        if pattern.fullmatch(path.name):
            return pd.read_csv(path, sep="\t", header=None, dtype=str, keep_default_na=False)
    raise ValueError(f"There is no {kind.replace('|', '.tsv or ')}.tsv beside {matrix}.")


def _genome(path: Path, genomes: list[str], wanted: str | None, or_else: str = "") -> str:
    if wanted is None and len(genomes) > 1:
        raise ValueError(
            f"{path} holds the genomes {some(genomes)}. Pick one with --genome NAME{or_else}."
        )
    if wanted is not None and wanted not in genomes:
        raise ValueError(f"In {path}: {not_found('genome', wanted, genomes)}")
    return wanted or genomes[0]


def _gene_expression(path: Path, adata: AnnData) -> AnnData:
    if "feature_types" not in adata.var:
        return adata
    kinds = adata.var.feature_types.astype(str)
    is_rna = (kinds.str.strip().str.lower() == "gene expression").to_numpy()
    if not is_rna.any():
        raise ValueError(f"{path} holds no Gene Expression, only {some(kinds.unique())}.")
    if is_rna.all():
        return adata
    message = "%s is multimodal: taking its Gene Expression, and leaving out %d features of %s."
    logger.warning(message, path, (~is_rna).sum(), some(kinds[~is_rna].unique()))
    return adata[:, is_rna].copy()
