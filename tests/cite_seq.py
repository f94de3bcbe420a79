"""Simulated CITE-seq. It imports no jaxscvi, so that scvi-tools can be run on it too."""

import anndata
import mudata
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
    rna = anndata.AnnData(adata.X, adata.obs.copy(), adata.var[[]])
    return mudata.MuData({"rna": rna, "prot": anndata.AnnData(adata.obsm["protein"].copy())})
