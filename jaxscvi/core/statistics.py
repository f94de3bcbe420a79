"""What the model takes from its training data before the first step."""

import numpy as np
from scipy import sparse

from jaxscvi.core.cells import Cells, check_shapes
from jaxscvi.core.config import Config

# Keeps the library's prior proper when every cell of a batch has the same total.
_LEAST_LIBRARY_VARIANCE = 0.01
# Added to each gene's spread, so that standardising does not blow up the rarest genes.
_SPREAD_OFFSET = 0.1
# With fewer cells than about this, a batch's own weights can mostly fit noise.
_SMALL_BATCH = 100


def indicator(
    codes: np.ndarray, n_codes: int, weights: np.ndarray | float = 1.0
) -> sparse.csr_array:
    """The matrix of shape (n_codes, cells) that sums weighted cells by their code."""
    values = np.broadcast_to(weights, len(codes))
    return sparse.csr_array((values, (codes, np.arange(len(codes)))), shape=(n_codes, len(codes)))


def summarise(config: Config, cells: Cells) -> dict[str, np.ndarray]:
    """Compute the library's prior, the encoder's input scaling and the decoder's starting point.

    This runs on the host, not under `jit`. Cells with no counts are ignored.

    Parameters
    ----------
    config
        The model's configuration.
    cells
        The training cells. `counts`, of shape (cells, genes), may be dense or SciPy sparse.

    Returns
    -------
    The arrays that `init_variables` stores in ``variables["statistics"]``.
    """
    counts, codes = _checked(config, cells)
    totals = counts.sum(axis=1, dtype=np.float64)
    kept = totals > 0
    members = [
        indicator(column, n_codes, kept.astype(np.float32))
        for column, n_codes in zip(codes, (config.n_batches, *config.n_categories), strict=True)
    ]
    in_batch, sizes = members[0], members[0].sum(axis=1)

    log_totals = np.log(np.where(kept, totals, 1))
    mean = np.where(
        sizes > 0, in_batch @ log_totals / np.maximum(sizes, 1), log_totals[kept].mean()
    )
    variance = in_batch @ (log_totals - mean[codes[0]]) ** 2 / np.maximum(sizes, 1)
    variance = np.where(sizes > 1, variance, log_totals[kept].var())

    depth = totals if config.library_from_counts else np.ones(len(totals))
    if config.library == "size_factor":
        depth = np.asarray(cells.size_factor, np.float64)
    depth_unit = totals[kept].sum() / depth[kept].sum()
    depth = np.maximum(depth * depth_unit, 1)
    typical_depth = np.median(depth[kept])

    scaling = np.repeat((typical_depth / depth).astype(np.float32), np.diff(counts.indptr))
    features = sparse.csr_array(
        (np.log1p(counts.data * scaling), counts.indices, counts.indptr), counts.shape
    )
    feature_mean = features.sum(axis=0) / kept.sum()
    feature_variance = np.maximum(features.power(2).sum(axis=0) / kept.sum() - feature_mean**2, 0)
    trust, gains = _trust_and_gains(
        sparse.vstack(members, format="csr"), features, feature_mean, feature_variance
    )

    # A pseudo-count per gene, spread as in all cells, keeps every share positive.
    by_batch, weight = (in_batch @ counts).toarray(), trust[: config.n_batches, None]
    overall = (by_batch.sum(0) + 1) / (by_batch.sum() + config.n_genes)
    shares = (by_batch + config.n_genes * overall) / ((in_batch @ depth)[:, None] + config.n_genes)

    statistics = {
        "batch_shares": sizes / sizes.sum(),
        "library_mean": mean,
        "library_variance": np.maximum(variance, _LEAST_LIBRARY_VARIANCE),
        "depth_unit": depth_unit,
        "typical_depth": typical_depth,
        "feature_mean": feature_mean,
        "feature_scale": 1 / (np.sqrt(feature_variance) + _SPREAD_OFFSET),
        "log_shares": np.log(weight * shares + (1 - weight) * overall),
        "covariate_gains": np.concatenate([gains, np.ones(config.n_continuous)]),
    }
    return {name: np.asarray(value, np.float32) for name, value in statistics.items()}


def _checked(config: Config, cells: Cells) -> tuple[sparse.csr_array, list[np.ndarray]]:
    """The counts, and the codes of the batch and of each categorical covariate."""
    n_cells = cells.counts.shape[0]
    check_shapes(config, cells, n_cells)
    counts = sparse.csr_array(
        cells.counts if sparse.issparse(cells.counts) else np.asarray(cells.counts)
    )
    if not np.isfinite(counts.data).all() or (counts.data < 0).any() or not counts.data.any():
        raise ValueError("Cells.counts must be finite, not negative, and not all zero.")
    codes = [np.zeros(n_cells, int) if cells.batch is None else np.asarray(cells.batch)]
    codes += list(np.asarray(cells.categorical).T) if config.n_categories else []
    for column, n_codes in zip(codes, (config.n_batches, *config.n_categories), strict=True):
        if column.min() < 0 or column.max() >= n_codes:
            raise ValueError(
                f"The Config has {n_codes} batches or levels, but the codes in Cells run from "
                f"{column.min()} to {column.max()}."
            )
    return counts, codes


def _trust_and_gains(
    members: sparse.csr_array, features: sparse.csr_array, mean: np.ndarray, variance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How far to believe each batch's or category's mean, and how fast to learn more: 0 to 1.

    A large one is believed. A small one is, as far as it departs from the mean of all cells by
    more than chance would give (the factor of James and Stein), and it learns slowly either way.
    """
    sizes = members.sum(axis=1, dtype=np.float64)
    departure = (members @ features).toarray() / np.maximum(sizes, 1)[:, None] - mean
    over_chance = sizes * (departure**2).sum(axis=1) / (variance.sum() + 1e-12)
    large = sizes**2 / (sizes**2 + _SMALL_BATCH**2)
    trust = np.maximum(large, (1 - 1 / np.maximum(over_chance, 1)) ** 2)
    return trust, trust * large
