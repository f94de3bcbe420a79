"""The measures of Lopez et al. 2018."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike
from scipy import sparse, stats
from scipy.special import expit, logit, ndtr
from sklearn import cluster, metrics, neighbors

from jaxscvi.data.counts import read_counts
from jaxscvi.support.messages import require_between, require_choice


class Entries(NamedTuple):
    """Places in a matrix and their original counts, each of shape (entries,)."""

    rows: np.ndarray
    columns: np.ndarray
    counts: np.ndarray


def corrupt(
    adata: AnnData, method: str = "uniform", rate: float = 0.1, seed: int = 0
) -> tuple[AnnData, Entries]:
    """Hide some of the counts in ``adata.X``.

    Parameters
    ----------
    method, rate
        "uniform" picks a share `rate` of the non-zero entries and zeroes nine in ten of those.
        "binomial" picks that share of all entries and keeps each molecule with probability 0.2.

    Returns
    -------
    New data with the same `obs` and `var`, and the entries that were picked.
    """
    require_choice("method", method, ("uniform", "binomial"))
    require_between("rate", rate, 0, 1, "(]")
    counts, rng = read_counts(adata, None), np.random.default_rng(seed)
    n = counts.nnz if method == "uniform" else adata.n_obs * adata.n_vars
    picked = rng.choice(n, max(1, round(rate * n)), replace=False)
    if method == "uniform":
        rows, columns = (axis[picked] for axis in counts.tocoo().coords)
    else:
        rows, columns = np.divmod(picked, adata.n_vars)
    truth = counts[rows, columns]
    if method == "uniform":
        lost = truth * (rng.random(len(truth)) < 0.9)
    else:
        lost = truth - rng.binomial(np.rint(truth).astype(int), 0.2)
    left = counts - sparse.csr_array((lost, (rows, columns)), counts.shape, dtype=np.float32)
    corrupted = AnnData(sparse.csr_matrix(left), adata.obs.copy(), adata.var.copy())
    return corrupted, Entries(rows, columns, truth)


def imputation_error(imputed: ArrayLike, entries: Entries) -> float:
    """The median absolute error of `imputed`, of shape (cells, genes), at the `entries`."""
    found = np.asarray(imputed)[entries.rows, entries.columns]
    return float(np.median(np.abs(found - entries.counts)))


def silhouette(embedding: ArrayLike, labels: ArrayLike) -> float:
    """The mean silhouette width of `labels` (cells,) in `embedding` (cells, dimensions)."""
    return float(metrics.silhouette_score(embedding, _codes(labels, embedding)))


def clustering_scores(
    embedding: ArrayLike, labels: ArrayLike, n_starts: int = 200, seed: int = 0
) -> dict[str, float]:
    """The "ari" and "nmi" of k-means on `embedding` (cells, dimensions) against `labels` (cells,).

    k is the number of labels, and NMI is over the geometric mean of the two entropies.
    """
    codes = _codes(labels, embedding)
    k_means = cluster.KMeans(codes.max() + 1, n_init=n_starts, random_state=seed)
    found = k_means.fit_predict(embedding)
    nmi = metrics.normalized_mutual_info_score(codes, found, average_method="geometric")
    return {"ari": float(metrics.adjusted_rand_score(codes, found)), "nmi": float(nmi)}


def batch_mixing_entropy(
    embedding: ArrayLike,
    batches: ArrayLike,
    n_neighbours: int = 50,
    n_cells: int | None = 100,
    seed: int = 0,
) -> float:
    """The entropy of `batches` (cells,) among a cell's neighbours, in nats.

    It is the mean over `n_cells` random cells of `embedding` (cells, dimensions); None takes all.
    """
    codes, points = _codes(batches, embedding), np.asarray(embedding)
    chosen = np.random.default_rng(seed).permutation(len(codes))[:n_cells]
    search = neighbors.NearestNeighbors(n_neighbors=n_neighbours + 1).fit(points)
    near = search.kneighbors(points[chosen], return_distance=False)[:, 1:]
    return float(np.mean([stats.entropy(np.bincount(row)) for row in codes[near]]))


def protein_enrichment(embedding: ArrayLike, proteins: ArrayLike, n_neighbours: int = 100) -> float:
    """How many times more than by chance two cells are neighbours by both RNA and protein.

    Parameters
    ----------
    embedding, proteins
        Shapes (cells, dimensions) and (cells, proteins). The protein counts get a centred log.
    """
    logged = np.log1p(np.asarray(proteins, float))
    by_protein = neighbors.kneighbors_graph(logged - logged.mean(axis=1)[:, None], n_neighbours)
    by_rna = neighbors.kneighbors_graph(embedding, n_neighbours)
    n_pairs = len(logged) * (len(logged) - 1)
    return float(by_protein.multiply(by_rna).sum() * n_pairs / (by_protein.sum() * by_rna.sum()))


def de_auroc(scores: ArrayLike, adjusted_p: ArrayLike, alpha: float = 0.05) -> float:
    """How well ``|scores|`` finds the genes with `adjusted_p` under `alpha`. Both are (genes,)."""
    return float(metrics.roc_auc_score(np.asarray(adjusted_p) < alpha, np.abs(scores)))


def idr(first: ArrayLike, second: ArrayLike, n_iterations: int = 200) -> float:
    """The share of genes that two rankings reproduce (Li et al. 2011).

    It fits their copula: a mixture of independent standard normals, and a correlated pair with a
    higher mean. `first` and `second` have shape (genes,), with higher values for stronger genes.
    """
    scores = np.array([first, second], float)
    if not np.isfinite(scores).all():
        raise ValueError("The scores must be finite.")
    quantiles = stats.rankdata(scores, axis=1) / (scores.shape[1] + 1)
    share, mean, spread, correlation = 0.5, 2.0, 1.0, 0.6
    for _ in range(n_iterations):
        grid = np.linspace(min(-5, mean - 5 * spread), max(5, mean + 5 * spread), 2000)
        cdf = share * ndtr((grid - mean) / spread) + (1 - share) * ndtr(grid)
        z = np.interp(quantiles, cdf, grid)
        covariance = spread**2 * np.array([[1, correlation], [correlation, 1]])
        signal = stats.multivariate_normal([mean, mean], covariance).logpdf(z.T)
        weights = expit(logit(share) + signal - stats.norm.logpdf(z).sum(axis=0)) + 1e-12
        share = float(np.clip(weights.mean(), 1e-4, 1 - 1e-4))
        mean = np.average(z.mean(axis=0), weights=weights)
        variance = max(np.average(((z - mean) ** 2).mean(axis=0), weights=weights), 1e-4)
        product = np.average((z - mean).prod(axis=0), weights=weights)
        spread, correlation = np.sqrt(variance), np.clip(product / variance, 0, 0.999)
    return share


def _codes(labels: Any, embedding: Any) -> np.ndarray:
    codes = pd.factorize(pd.Series(labels))[0]
    if len(codes) != len(embedding) or (codes < 0).any():
        raise ValueError(
            f"Each of the {len(embedding):,} cells needs a label, but there are {len(codes):,} "
            f"labels, of which {(codes < 0).sum():,} are missing."
        )
    return codes
