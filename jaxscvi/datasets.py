"""Data that need no download: a small set of real cells, and simulated ones with a known truth."""

from importlib.resources import files

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse import csr_matrix


def pbmc() -> AnnData:
    """700 blood cells by 765 genes, from Zheng et al. 2017 (10x Genomics' 68k PBMC).

    They are the cells of scanpy's `pbmc68k_reduced`, with the counts restored from its normalised
    values as ``rint(expm1(raw.X) * n_counts / 1e4)``.

    Returns
    -------
    Raw counts, with the study's labels in ``obs["cell_type"]``.
    """
    with (files("jaxscvi") / "pbmc.npz").open("rb") as file:
        arrays = dict(np.load(file))
    obs = pd.DataFrame({"cell_type": pd.Categorical(arrays["cell_type"])}, index=arrays["barcodes"])
    var = pd.DataFrame(index=arrays["genes"])
    return AnnData(csr_matrix(arrays["counts"], dtype=np.float32), obs, var)


def simulate(
    n_cells: int = 600,
    n_genes: int = 100,
    n_types: int = 3,
    n_batches: int = 2,
    seed: int = 0,
    n_proteins: int = 0,
) -> AnnData:
    """Negative binomial counts, with planted cell types, batch effects and library sizes.

    Each type has a tenth of the genes as its markers, raised four-fold.

    Returns
    -------
    Counts of shape (n_cells, n_genes). `obs` has "cell_type", "batch" and the true "library";
    ``var["marker_of"]`` names the type in which a gene is raised, or is "none". Any proteins are
    in ``obsm["protein"]``. Each belongs to one type in turn, at 20 times its background.
    """
    rng = np.random.default_rng(seed)
    cell_type, batch = rng.integers(n_types, size=n_cells), rng.integers(n_batches, size=n_cells)
    marker_of = np.minimum(rng.permutation(n_genes) * max(10, n_types) // n_genes, n_types)
    levels = rng.lognormal(0, 1, n_genes) * rng.lognormal(0, 0.3, (n_batches, n_genes))[batch]
    levels *= np.where(marker_of == cell_type[:, None], 4, 1)
    library = rng.lognormal(np.log(5 * n_genes), 0.4, n_cells)
    means = library[:, None] * levels / levels.sum(axis=1, keepdims=True)
    counts = rng.poisson(rng.gamma(5, means / 5))

    types = np.array([f"type{i}" for i in range(n_types)] + ["none"])
    obs = pd.DataFrame(index=[f"cell{i}" for i in range(n_cells)])
    obs["cell_type"] = pd.Categorical(types[cell_type])
    obs["batch"] = pd.Categorical([f"batch{i}" for i in batch])
    obs["library"] = library
    var = pd.DataFrame(index=[f"gene{i}" for i in range(n_genes)])
    var["marker_of"] = pd.Categorical(types[marker_of])
    adata = AnnData(csr_matrix(counts, dtype=np.float32), obs, var)
    if n_proteins:
        has = np.arange(n_proteins) % n_types == cell_type[:, None]
        means = rng.lognormal(2.3, 0.5, n_proteins) * np.where(has, 20, 1)
        proteins = pd.DataFrame(rng.poisson(rng.gamma(10, means / 10)), obs.index)
        adata.obsm["protein"] = proteins.add_prefix("protein")
    return adata
