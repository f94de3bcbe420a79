"""What the model takes from its training data before the first step."""

import numpy as np
from scipy import sparse

from jaxscvi.core.cells import Cells, check_shapes
from jaxscvi.core.config import Config

# Keeps the library's prior proper when every cell of a batch has the same total.
_LEAST_LIBRARY_VARIANCE = 0.01
# Added to each gene's spread, so that standardising does not blow up the rarest genes.
_SPREAD_OFFSET = 0.1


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
    The arrays that `init` stores in ``variables["statistics"]``.
    """
    check_shapes(config, cells, cells.counts.shape[0])
    counts = sparse.csr_array(
        cells.counts if sparse.issparse(cells.counts) else np.asarray(cells.counts)
    )
    totals = counts.sum(axis=1, dtype=np.float64)
    batch = np.zeros(len(totals), int) if cells.batch is None else np.asarray(cells.batch)
    if not np.isfinite(totals).all() or counts.data.min(initial=0) < 0 or not totals.any():
        raise ValueError("Cells.counts must be finite, not negative, and not all zero.")
    if batch.min() < 0 or batch.max() >= config.n_batches:
        raise ValueError(
            f"Cells.batch must hold codes from 0 to n_batches - 1 = {config.n_batches - 1}."
        )
    kept = np.flatnonzero(totals > 0)
    members = sparse.csr_array(
        (np.ones(len(kept), np.float32), (batch[kept], kept)), (config.n_batches, len(totals))
    )
    sizes = members.sum(axis=1)

    log_totals = np.log(np.maximum(totals, 1))
    mean = np.where(sizes > 0, members @ log_totals / np.maximum(sizes, 1), log_totals[kept].mean())
    variance = members @ (log_totals - mean[batch]) ** 2 / np.maximum(sizes, 1)
    variance = np.where(sizes > 1, variance, log_totals[kept].var())

    depth = totals if config.library_from_counts else np.ones(len(totals))
    if config.library == "size_factor":
        depth = np.asarray(cells.size_factor, np.float64)
    depth_unit = totals[kept].sum() / depth[kept].sum()
    depth = np.maximum(depth * depth_unit, 1)
    typical_depth = np.median(depth[kept])

    # A pseudo-count per gene, spread as in all cells, pulls a small batch towards the others.
    by_batch = (members @ counts).toarray()
    overall = (by_batch.sum(0) + 1) / (by_batch.sum() + config.n_genes)
    shares = (by_batch + config.n_genes * overall) / ((members @ depth)[:, None] + config.n_genes)

    scaling = np.repeat((typical_depth / depth).astype(np.float32), np.diff(counts.indptr))
    features = np.log1p(counts.data * scaling)
    first, second = (
        np.bincount(counts.indices, f, config.n_genes) / len(kept) for f in (features, features**2)
    )
    statistics = {
        "batch_shares": sizes / sizes.sum(),
        "library_mean": mean,
        "library_variance": np.maximum(variance, _LEAST_LIBRARY_VARIANCE),
        "depth_unit": depth_unit,
        "typical_depth": typical_depth,
        "log_shares": np.log(shares),
        "feature_mean": first,
        "feature_scale": 1 / (np.sqrt(np.maximum(second - first**2, 0)) + _SPREAD_OFFSET),
    }
    return {name: np.asarray(value, np.float32) for name, value in statistics.items()}
