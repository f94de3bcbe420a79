"""Simulated CITE-seq. It imports no jaxscvi, so that scvi-tools can be run on it too."""

from unittest import SkipTest

import anndata
import numpy as np
import pandas as pd


def tiny():
    """The cells of the saved totalVI models. Batch "c" lacks two proteins."""
    rng = np.random.default_rng(0)
    kind, batch = rng.integers(3, size=60), np.resize(["a", "b", "c"], 60)
    obs = pd.DataFrame({"batch": batch, "site": rng.choice(["north", "south"], 60)})
    obs = obs.assign(age=rng.normal(3, 1, 60)).rename(index="cell{}".format)
    genes = rng.poisson(rng.lognormal(0.5, 1, (3, 12))[kind]).astype(np.float32)
    adata = anndata.AnnData(genes, obs, pd.DataFrame(index=[f"gene{i}" for i in range(12)]))
    proteins = 1 + rng.poisson(rng.lognormal(2, 1, (3, 5))[kind]).astype(np.float32)
    proteins[batch == "c", :2] = 0
    adata.obsm["protein"] = pd.DataFrame(proteins, obs.index, [f"CD{i}" for i in range(5)])
    return adata


def as_mudata(adata):
    try:
        import mudata
    except TypeError as error:
        raise SkipTest("mudata 0.4.1 cannot be imported beside anndata 0.14.") from error
    rna = anndata.AnnData(adata.X, adata.obs.copy(), adata.var[[]])
    return mudata.MuData({"rna": rna, "prot": anndata.AnnData(adata.obsm["protein"].copy())})


def planted(n_cells=600, n_genes=100):
    """Each of three types has two of eight proteins, at 20 times their background.

    All cells lack "CD6", and "CD7" has no count at all. The truth is in `obsm["has"]`.
    """
    rng = np.random.default_rng(0)
    kind, names = rng.integers(3, size=n_cells), [f"CD{i}" for i in range(8)]
    genes = rng.poisson(rng.lognormal(0.5, 1, n_genes) * rng.lognormal(0, 0.6, (3, n_genes))[kind])
    obs = pd.DataFrame({"kind": kind.astype(str), "batch": np.resize(["a", "b", "c"], n_cells)})
    adata = anndata.AnnData(genes.astype(np.float32), obs.rename(index="cell{}".format))
    has = np.arange(8) // 2 == kind[:, None]
    mean = np.array([5, 10, 20, 5, 10, 20, 10, 0]) * np.where(has, 20, 1)
    counts = rng.poisson(rng.gamma(20, mean / 20) * rng.lognormal(0, 0.2, (n_cells, 1)))
    for key, values in {"protein": counts, "has": has, "mean": mean}.items():
        adata.obsm[key] = pd.DataFrame(values, adata.obs_names, names)
    return adata
