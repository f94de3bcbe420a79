"""The other tests of differential expression. Each scores the genes: higher is stronger."""

import anndata
import edger
import numpy as np
import pandas as pd
from scipy import stats


def wilcoxon(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    shares = (counts / counts.sum(axis=1, keepdims=True) for counts in (a, b))
    return -np.log(stats.mannwhitneyu(*shares).pvalue + 1e-300)


def edger_on_cells(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Each cell is a sample, as in the paper."""
    samples = pd.DataFrame({"group": np.repeat(["a", "b"], [len(a), len(b)])})
    p_values = edger.p_values(pd.DataFrame(np.vstack([a, b])), samples, "~ group", "cells")
    return -np.log(p_values + 1e-300)


def pydeseq2(a: np.ndarray, b: np.ndarray) -> np.ndarray:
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


TESTS = {"Wilcoxon": wilcoxon, "edgeR": edger_on_cells, "PyDESeq2": pydeseq2}


def rank_genes(method: str, adata: anndata.AnnData) -> dict:
    """For each contrast, scores of shape (subsamples, genes)."""
    counts, test = adata.X.toarray(), TESTS[method]
    return {
        name: np.array([np.nan_to_num(test(counts[a], counts[b])) for a, b in masks])
        for name, masks in adata.uns["groups"].items()
    }
