"""Scores of an embedding, for cells with the columns "batch" and "cell_type"."""

import anndata
import numpy as np
import pandas as pd
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import NearestNeighbors


def scib(obs: pd.DataFrame, z: np.ndarray, unintegrated: np.ndarray) -> dict[str, float]:
    """The unscaled aggregates of scib-metrics, on exact neighbours."""
    from scib_metrics.benchmark import Benchmarker
    from scib_metrics.nearest_neighbors import NeighborsResults

    def exact(points: np.ndarray, k: int) -> NeighborsResults:
        distances, indices = NearestNeighbors(n_neighbors=k).fit(points).kneighbors(points)
        return NeighborsResults(indices=indices, distances=distances)

    cells = anndata.AnnData(z, obs.copy(), obsm={"z": z, "before": unintegrated})
    options = {"pre_integrated_embedding_obsm_key": "before", "progress_bar": False}
    scorer = Benchmarker(cells, "batch", "cell_type", ["z"], **options)
    scorer.prepare(neighbor_computer=exact)
    scorer.benchmark()
    results = scorer.get_results(min_max_scale=False).loc["z"]
    return {name: float(results[name]) for name in ("Bio conservation", "Batch correction")}


def _vote(z: np.ndarray, types: np.ndarray, points: np.ndarray | None = None) -> np.ndarray:
    """The commonest type among the 15 cells of `z` nearest to each point, or else to each cell."""
    near = NearestNeighbors(n_neighbors=15).fit(z).kneighbors(points)[1]
    return np.array([np.bincount(row).argmax() for row in types[near]])


def recall(obs: pd.DataFrame, z: np.ndarray) -> float:
    """The mean recall of types by a vote of neighbours."""
    types = pd.factorize(obs.cell_type)[0]
    return balanced_accuracy_score(types, _vote(z, types))


def recalls(obs: pd.DataFrame, z: np.ndarray) -> dict[str, float]:
    """`recall`, and the same with neighbours from other batches only."""
    types, batches = pd.factorize(obs.cell_type)[0], pd.factorize(obs.batch)[0]
    from_others = np.empty_like(types)
    for batch in np.unique(batches):
        own = batches == batch
        from_others[own] = _vote(z[~own], types[~own], z[own])
    is_shared = pd.Series(batches).groupby(types).transform("nunique").to_numpy() > 1
    return {
        "Recall": recall(obs, z),
        "Transfer": balanced_accuracy_score(types[is_shared], from_others[is_shared]),
    }
