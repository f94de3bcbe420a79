"""Cell Ranger's HDF5 files."""

from pathlib import Path

import h5py
from anndata import AnnData

from jaxscvi.cli.read.limits import check_size
from jaxscvi.data.features import assay_of
from jaxscvi.support.messages import not_found, some


def read_hdf5(path: Path, genome: str | None) -> AnnData:
    """A file of version 2 or 3."""
    import scanpy  # It takes seconds to import.

    with h5py.File(path) as file:
        groups = [name for name in file if f"{name}/barcodes" in file]
        if not groups:
            raise ValueError(f"{path} is not a 10x matrix. If it is an AnnData, name it .h5ad.")
        group = "matrix" if "matrix" in groups else _genome(path, groups, genome)
        n_genes, n_cells = map(int, file[group]["shape"][:2])
        n_cells = max(n_cells, len(file[group]["barcodes"]))
        check_size(path, n_cells, n_genes, len(file[group]["data"]))
    read = getattr(scanpy, "io", scanpy).read_10x_h5  # It moved there in scanpy 1.13.
    adata = read(path, genome=None if group == "matrix" else group, gex_only=False)
    is_rna = assay_of(adata.var).isna()
    if "genome" in adata.var and genome != "all" and is_rna.any():
        chosen = _genome(path, list(adata.var.genome[is_rna].unique()), genome, " or --genome all")
        adata = adata[:, ((adata.var.genome == chosen) | ~is_rna).to_numpy()].copy()
    return adata


def _genome(path: Path, genomes: list[str], wanted: str | None, or_else: str = "") -> str:
    if wanted is None and len(genomes) > 1:
        raise ValueError(
            f"{path} holds the genomes {some(genomes)}. Pick one with --genome NAME{or_else}."
        )
    if wanted is not None and wanted not in genomes:
        raise ValueError(f"In {path}: {not_found('genome', wanted, genomes)}")
    return wanted or genomes[0]
