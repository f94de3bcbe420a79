"""The usual steps around a fit: variable genes, UMAP and clusters.

Neighbours come from scikit-learn, as scanpy's compile for a minute.
"""

import random

import igraph
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

from jaxscvi.data.umap import laid_out
from jaxscvi.support.messages import those_named_by

# Past this many cells, a sample is laid out and clustered, and the rest follow their neighbours.
MOST_CELLS = 50_000
_NEIGHBOURS = 15
# Gene selection fits a curve per batch, so the small batches, and those past this many, are pooled.
_MOST_BATCHES = 30
_LEAST_BATCH = 100


def sample_of(n_cells: int, most: int, seed: int = 0) -> np.ndarray:
    """The sorted positions of at most `most` random cells."""
    return np.sort(np.random.default_rng(seed).choice(n_cells, min(n_cells, most), replace=False))


def smoothed(values: np.ndarray, z: np.ndarray) -> np.ndarray:
    """The mean of `values` (cells,) over each cell's nearest cells in `z`, or a tenth of a few."""
    chosen = sample_of(len(z), MOST_CELLS)
    search = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, 1 + len(z) // 10), n_jobs=-1)
    return values[chosen][search.fit(z[chosen]).kneighbors(z, return_distance=False)].mean(axis=1)


def variable_genes(adata: AnnData, batches: pd.Series | None, n_genes: int) -> pd.Index:
    """The most variable genes of the counts in ``adata.X``, within batches, as in Seurat v3."""
    import scanpy  # It takes seconds to import, and small inputs do not need it.

    seen = np.ravel((adata.X > 0).sum(axis=0))
    kept = seen >= (3 if (seen >= 3).sum() >= n_genes else 1)
    if kept.sum() <= n_genes:
        return adata.var_names[kept]
    cells = AnnData(adata.X[:, kept], var=pd.DataFrame(index=adata.var_names[kept]))
    codes = np.zeros(adata.n_obs, int) if batches is None else pd.factorize(batches)[0] + 1
    sizes = np.bincount(codes)
    largest = np.argsort(-sizes, kind="stable")[:_MOST_BATCHES]
    pooled = ~np.isin(codes, largest[sizes[largest] >= _LEAST_BATCH])
    pool = -1 if pooled.sum() >= _LEAST_BATCH else largest[0]
    cells.obs["batch"] = pd.Categorical(np.where(pooled, pool, codes))
    select = scanpy.pp.highly_variable_genes
    # scanpy 1.13 renamed the argument.
    by_batch = those_named_by(select, batch="obs.batch") or {"batch_key": "batch"}
    try:
        select(cells, flavor="seurat_v3", n_top_genes=n_genes, check_values=False, **by_batch)
    except ValueError:  # Its curve is singular where a third of the genes share one tiny mean.
        scanpy.pp.normalize_total(cells)
        scanpy.pp.log1p(cells)
        select(cells, flavor="seurat", n_top_genes=n_genes, **by_batch)
    return cells.var_names[cells.var.highly_variable]


def layout(z: np.ndarray, usable: np.ndarray, seed: int) -> tuple[np.ndarray, pd.Categorical]:
    """A UMAP of shape (cells, 2), and Leiden clusters numbered from the largest down.

    Cells that are not `usable` do not shape either, and are in the cluster "no counts".
    """
    chosen = np.flatnonzero(usable)[sample_of(usable.sum(), MOST_CELLS, seed)]
    k = min(_NEIGHBOURS, len(chosen)) - 1
    search = NearestNeighbors(n_neighbors=k, n_jobs=-1).fit(z[chosen])
    links = search.kneighbors_graph()
    graph = igraph.Graph(len(chosen), np.transpose(links.nonzero()).tolist()).simplify()

    # From a random start, UMAP can tear one population in two.
    padded = np.pad(z[chosen], ((0, 0), (0, 1)))
    start = PCA(2, random_state=seed).fit_transform(padded)
    start *= 10 / max(np.abs(start).max(), 1e-9)
    igraph.set_random_number_generator(random.Random(seed))
    try:
        found = graph.community_leiden("modularity", n_iterations=2)
    finally:
        igraph.set_random_number_generator(random)

    umap, codes = np.zeros((len(z), 2), np.float32), np.full(len(z), len(found))
    umap[chosen] = laid_out(sparse.csr_array(links + links.T), start, seed)
    rank_by_size = np.argsort(np.argsort(-np.array(found.sizes()), kind="stable"))
    codes[chosen] = rank_by_size[found.membership]
    rest = np.setdiff1d(np.arange(len(z)), chosen)
    if len(rest):
        nearest = search.kneighbors(z[rest], min(3, k), return_distance=False)
        # The median of three stays inside a population, where a mean could fall between two.
        umap[rest] = np.median(umap[chosen][nearest], axis=1)
        codes[rest] = np.where(usable[rest], codes[chosen][nearest[:, 0]], len(found))
    names = [*map(str, range(len(found))), "no counts"]
    return umap, pd.Categorical.from_codes(codes, names).remove_unused_categories()
