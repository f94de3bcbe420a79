"""One rival method in a fresh process, by its own library and on its defaults.

    python rival_worker.py METHOD INPUT.npz OUTPUT.npz

`rivals.py` starts it, in that method's environment. SIMLR's has Python 2, so this file keeps to
what both versions understand. A method gives an embedding "z" or denoised "means".
"""

import sys

import numpy as np
from scipy import sparse

N_DIMENSIONS = 10


def depth_factors(counts):
    """What brings each cell to the median depth: shape (cells, 1)."""
    totals = np.maximum(np.asarray(counts.sum(axis=1)), 1)
    return np.median(totals) / totals


def logged(counts):
    values = counts.toarray()
    values *= depth_factors(counts)
    return np.log1p(values, out=values)


def as_counts(logs, counts):
    return np.expm1(logs).clip(0) / depth_factors(counts)


def components(values):
    from sklearn.decomposition import PCA

    return PCA(N_DIMENSIONS, random_state=0).fit_transform(values)


def linear(kind, counts, case):
    from sklearn import decomposition

    reducer = getattr(decomposition, kind)(N_DIMENSIONS, random_state=0)
    z = reducer.fit_transform(logged(counts))
    if "rows" not in case:
        return {"z": z}
    return {"means": as_counts(z.dot(reducer.components_) + reducer.mean_, counts)}


def pca(counts, case):
    return linear("PCA", counts, case)


def fa(counts, case):
    return linear("FactorAnalysis", counts, case)


def combat(counts, case):
    import scanpy

    cells = scanpy.AnnData(logged(counts), {"batch": case["batch"].astype(str)})
    return {"z": components(scanpy.pp.combat(cells, inplace=False))}


def harmony(counts, case):
    import harmonypy
    import pandas as pd

    batches = pd.DataFrame({"batch": case["batch"].astype(str)})
    found = harmonypy.run_harmony(components(logged(counts)), batches, "batch", verbose=False)
    return {"z": found.Z_corr}


def mnn(counts, case):
    import mnnpy

    values, batch = logged(counts), case["batch"]
    parts = [values[batch == code] for code in np.unique(batch)]
    corrected = mnnpy.mnn_correct(*parts, var_index=range(values.shape[1]))[0]
    values[np.argsort(batch, kind="stable")] = corrected
    return {"z": components(values)}


def magic(counts, case):
    from magic import MAGIC

    return {"means": as_counts(MAGIC(random_state=0).fit_transform(logged(counts)), counts)}


def dca(counts, case):
    from anndata import AnnData
    from dca import api

    cells, mode = AnnData(counts.toarray()), "denoise" if "rows" in case else "latent"
    api.dca(cells, mode)
    return {"means": cells.X} if mode == "denoise" else {"z": cells.obsm["X_dca"]}


def simlr(counts, case):
    """Its form for large data. Like the paper, we tell it the number of cell types."""
    import SIMLR

    np.random.seed(0)
    values = counts.log1p() / np.log(10)
    values = SIMLR.helper.fast_pca(values, 500) if values.shape[1] > 500 else values.toarray()
    return {"z": SIMLR.SIMLR_LARGE(case["n_types"]).fit(values)[1]}


if __name__ == "__main__":
    name, source, target = sys.argv[1:]
    case = dict(np.load(source))
    counts = sparse.csr_matrix((case["data"], case["indices"], case["indptr"]), case["shape"])
    seen = counts.getnnz(axis=0) > 0  # DCA and MAGIC take no gene that is zero everywhere.
    methods = (pca, fa, combat, harmony, mnn, magic, dca, simlr)
    found = {method.__name__: method for method in methods}[name.lower()](counts[:, seen], case)
    means = found.pop("means", None)
    if "rows" in case:
        rows, columns = case["rows"], case["columns"]
        found["imputed"] = seen[columns] * means[rows, seen.cumsum()[columns] - 1]
    np.savez(target, **found)
