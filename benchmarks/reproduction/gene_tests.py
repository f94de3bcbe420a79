"""The other methods, each by its own library and on its defaults."""

import anndata
import numpy as np
import pandas as pd
import scanpy as sc
from scipy import stats
from sklearn.decomposition import PCA, FactorAnalysis

N_DIMENSIONS = 10


def _logged(adata: anndata.AnnData) -> tuple[np.ndarray, np.ndarray]:
    """Log counts at the median depth, and the factors that brought each cell there."""
    counts = adata.X.toarray()
    totals = np.maximum(counts.sum(axis=1, keepdims=True), 1)
    return np.log1p(counts * (np.median(totals) / totals)), np.median(totals) / totals


def _reducer(method: str) -> PCA | FactorAnalysis:
    return (FactorAnalysis if method == "FA" else PCA)(N_DIMENSIONS, random_state=0)


def embed(method: str, adata: anndata.AnnData) -> dict:
    values = _logged(adata)[0]
    if method == "ComBat":
        values = sc.pp.combat(anndata.AnnData(values, adata.obs[["batch"]]), inplace=False)
    z = _reducer(method).fit_transform(values)
    if method == "Harmony":
        import harmonypy

        corrected = np.asarray(harmonypy.run_harmony(z, adata.obs, "batch", verbose=False).Z_corr)
        z = corrected if corrected.shape == z.shape else corrected.T
    return {"z": z}


def impute(method: str, adata: anndata.AnnData) -> dict:
    values, factors = _logged(adata)
    if method == "MAGIC":
        import magic

        seen, smooth = values.any(axis=0), np.zeros_like(values)
        smooth[:, seen] = magic.MAGIC(random_state=0, verbose=0).fit_transform(values[:, seen])
    else:
        reducer = _reducer(method)
        smooth = reducer.fit_transform(values) @ reducer.components_ + reducer.mean_
    entries = adata.uns["entries"]
    return {"imputed": (np.expm1(smooth).clip(0) / factors)[entries["rows"], entries["columns"]]}


def rank_genes(method: str, adata: anndata.AnnData) -> dict:
    """For each contrast, scores of shape (subsamples, genes): larger for stronger evidence."""
    counts, test = adata.X.toarray(), {"Wilcoxon": _wilcoxon, "PyDESeq2": _deseq2}[method]
    return {
        name: np.array([np.nan_to_num(test(counts[a], counts[b])) for a, b in masks])
        for name, masks in adata.uns["groups"].items()
    }


def _wilcoxon(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    shares = (counts / counts.sum(axis=1, keepdims=True) for counts in (a, b))
    return -np.log(stats.mannwhitneyu(*shares).pvalue + 1e-300)


def _deseq2(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Each group's cells are summed into five pseudo-replicates."""
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    pools = [counts[i::5].sum(axis=0) for counts in (a, b) for i in range(5)]
    table = pd.DataFrame(np.array(pools, int)).rename(index=str, columns=str)
    design = pd.DataFrame({"group": np.repeat(["a", "b"], 5)}, table.index)
    data = DeseqDataSet(counts=table, metadata=design, design="~group", quiet=True, n_cpus=1)
    data.deseq2()
    result = DeseqStats(data, contrast=["group", "a", "b"], quiet=True, n_cpus=1)
    result.run_wald_test()
    return result.statistics.abs().to_numpy()
