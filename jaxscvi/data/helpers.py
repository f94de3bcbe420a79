"""The helpers of `scvi.data` that need no download."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from jaxscvi.data.columns import read_labels
from jaxscvi.data.counts import BLOCK_ENTRIES, as_table, read_counts
from jaxscvi.support.messages import require_between, require_whole


def poisson_gene_selection(
    adata: AnnData,
    layer: str | None = None,
    n_top_genes: int = 4000,
    accelerator: str = "auto",
    device: Any = "auto",
    subset: bool = False,
    inplace: bool = True,
    n_samples: int = 10000,
    batch_key: str | None = None,
    silent: bool = False,
    minibatch_size: int = 5000,
) -> pd.DataFrame | None:
    """Pick the genes with more zeros than Poisson counts have, after Andrews and Hemberg 2019.

    A gene's score is the chance that a cell shows a zero while a Poisson cell does not.

    Parameters
    ----------
    layer, batch_key
        Where the counts are, and a column of batches. Genes are ranked within each batch, and
        those that most batches pick come first.
    n_top_genes
        How many to mark as "highly_variable".
    subset, inplace
        Keep only those genes; and write into ``adata.var``, in place of returning the table.
    accelerator, device, n_samples, silent, minibatch_size
        Accepted as in scvi-tools. They have no use, as the score is worked out and not sampled.

    Returns
    -------
    Unless `adata` is changed, a row per gene.
    """
    require_whole("n_top_genes", n_top_genes)
    counts = read_counts(adata, layer)
    batch = np.zeros(adata.n_obs) if batch_key is None else read_labels(adata.obs, batch_key).codes
    by_batch = [_zeros(counts[batch == code]) for code in np.unique(batch)]
    observed, expected = np.swapaxes(by_batch, 0, 1)
    enrichment = observed * (1 - expected)
    ranks = enrichment.argsort(axis=1, kind="stable").argsort(axis=1)
    n_batches, rank = (ranks >= adata.n_vars - n_top_genes).sum(axis=0), np.median(ranks, axis=0)
    columns = {
        "observed_fraction_zeros": np.median(observed, axis=0),
        "expected_fraction_zeros": np.median(expected, axis=0),
        "prob_zero_enriched_nbatches": n_batches,
        "prob_zero_enrichment": np.median(enrichment, axis=0),
        "prob_zero_enrichment_rank": rank,
        "highly_variable": np.lexsort((-rank, -n_batches)).argsort() < n_top_genes,
    }
    if not (inplace or subset):
        table = pd.DataFrame(columns, adata.var_names)
        return table.drop(columns=[] if batch_key else "prob_zero_enriched_nbatches")
    adata.uns["hvg"], adata.var = {"flavor": "poisson_zeros"}, adata.var.assign(**columns)
    if subset:
        adata._inplace_subset_var(columns["highly_variable"])
    return None


def _zeros(counts: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's share of zeros: as observed, and if every cell had the same profile."""
    n_cells, n_genes = counts.shape
    # Equal totals have equal terms, which spares most of the work.
    totals, n_alike = np.unique(counts.sum(axis=1, dtype=float), return_counts=True)
    sums, of_gene = np.unique(counts.sum(axis=0, dtype=float), return_inverse=True)
    shares = sums / max(totals @ n_alike, 1)
    blocks = np.array_split(shares, 1 + len(shares) * len(totals) // BLOCK_ENTRIES)
    expected = np.concatenate([np.exp(-np.outer(block, totals)) @ n_alike for block in blocks])
    return 1 - np.bincount(counts.indices, minlength=n_genes) / n_cells, expected[of_gene] / n_cells


def organize_cite_seq_10x(adata: AnnData, copy: bool = False) -> AnnData | None:
    """Move a Cell Ranger file's antibodies from `X` into ``obsm["protein_expression"]``."""
    if "feature_types" not in adata.var:
        raise ValueError('adata.var has no "feature_types". Read the file with gex_only=False.')
    adata = adata.copy() if copy else adata
    is_protein = (adata.var["feature_types"] == "Antibody Capture").to_numpy()
    proteins = as_table(adata[:, is_protein])
    adata._inplace_subset_var(~is_protein)
    adata.obsm["protein_expression"] = proteins
    return adata if copy else None


def synthetic_iid(
    batch_size: int = 200,
    n_genes: int = 100,
    n_proteins: int = 100,
    n_regions: int = 100,
    n_batches: int = 2,
    n_labels: int = 3,
    dropout_ratio: float = 0.7,
    sparse_format: str | None = None,
    generate_coordinates: bool = False,
    return_mudata: bool = False,
) -> AnnData:
    """Counts with no structure, for trying out a script. `jaxscvi.settings.seed` fixes them.

    Parameters
    ----------
    batch_size
        The cells in each batch.
    dropout_ratio
        The share of counts that is kept, as in scvi-tools.
    sparse_format
        The name of a class in `scipy.sparse`.

    Returns
    -------
    Counts of shape (cells, n_genes), with "batch" and "labels" in `obs`, and "protein_expression",
    "accessibility" and "coordinates" in `obsm`.
    """
    if return_mudata:
        raise ValueError("Leave return_mudata out, and make a MuData from the result.")
    for name, size in dict(batch_size=batch_size, n_genes=n_genes, n_batches=n_batches).items():
        require_whole(name, size)
    require_between("dropout_ratio", dropout_ratio, 0, 1, "[]")
    rng, n_cells = np.random.default_rng(np.random.randint(2**31)), batch_size * n_batches  # noqa: NPY002

    def counts(width: int, kept: float) -> Any:
        values = rng.negative_binomial(5, 0.3, shape := (n_cells, width)) * (
            rng.random(shape) < kept
        )
        return values if sparse_format is None else getattr(sparse, sparse_format)(values)

    def named(stem: str, numbers: Any) -> np.ndarray:
        return np.char.add(f"{stem}_", np.asarray(numbers, str))

    adata = AnnData(
        counts(n_genes, dropout_ratio), var=pd.DataFrame(index=named("gene", range(n_genes)))
    )
    adata.obs["batch"] = pd.Categorical(named("batch", np.arange(n_cells) // batch_size))
    if n_labels:
        adata.obs["labels"] = pd.Categorical(named("label", rng.integers(n_labels, size=n_cells)))
    if n_proteins:
        adata.obsm["protein_expression"] = counts(n_proteins, 1)
        adata.uns["protein_names"] = named("protein", range(n_proteins))
    if n_regions:
        adata.obsm["accessibility"] = counts(n_regions, dropout_ratio)
    if generate_coordinates:
        adata.obsm["coordinates"] = rng.normal(size=(n_cells, 2))
    return adata
