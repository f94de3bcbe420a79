"""What the model takes from its training data before the first step."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from scipy import sparse

from jaxscvi.core.cells import Cells
from jaxscvi.core.config import Config
from jaxscvi.core.parts.context import check_shapes, level_codes
from jaxscvi.core.parts.label_prior import label_statistics
from jaxscvi.core.parts.protein import PROTEIN
from jaxscvi.core.protein_statistics import protein_statistics
from jaxscvi.core.sparse import to_scipy

# Keeps the library's prior proper when every cell of a batch has the same total.
_LEAST_LIBRARY_VARIANCE = 0.01
# Added to each gene's spread, so that standardising does not blow up the rarest genes.
_SPREAD_OFFSET = 0.1
# With fewer cells than about this, a batch's own weights can mostly fit noise.
_SMALL_BATCH = 100
# How many counts of a gene in a batch the patterns common to many batches are worth.
_PATTERN_COUNTS = 50


def indicator(
    codes: np.ndarray, n_codes: int, weights: np.ndarray | float = 1.0
) -> sparse.csr_array:
    """The matrix of shape (n_codes, cells) that sums weighted cells by their code."""
    values = np.broadcast_to(weights, len(codes))
    return sparse.csr_array((values, (codes, np.arange(len(codes)))), shape=(n_codes, len(codes)))


def add_by_code(
    total: np.ndarray, codes: np.ndarray, values: Any, weights: np.ndarray | float = 1.0
) -> None:
    """Add each weighted row of `values` to the row of `total` that its code names."""
    present, local = np.unique(codes, return_inverse=True)
    total[present] += indicator(local, len(present), weights) @ values


def sums_by_label(n_labels: int, label: np.ndarray, counts: sparse.csr_array) -> np.ndarray:
    """The counts of each label's cells, of shape (labels, genes). A label of -1 is none."""
    return (indicator(label + 1, n_labels + 1) @ counts).toarray()[1:]


def summarise(config: Config, cells: Cells) -> dict[str, Any]:
    """Compute the library's prior, the encoder's input scaling and the decoder's starting point.

    This runs on the host, not under `jit`. Cells with no counts are ignored.

    Parameters
    ----------
    config
        The model's configuration.
    cells
        The training cells.

    Returns
    -------
    The arrays that `init_variables` stores in ``variables["statistics"]``.

    Examples
    --------
    >>> core.summarise(vae.config, cells)["log_shares"].shape
    (2, 30)
    """
    check_shapes(config, cells, cells.n_cells)
    counts = to_scipy(cells.counts)
    if not np.isfinite(counts.data).all() or (counts.data < 0).any() or not counts.data.any():
        raise ValueError("Cells.counts must be finite, not negative, and not all zero.")
    if cells.measured is not None and not np.all(cells.measured):
        raise ValueError("A new model needs genes that every cell measured. Leave the others out.")
    totals = counts.sum(axis=1, dtype=np.float64)
    return summarise_blocks(config, cells, totals, [(slice(None), counts)])


def summarise_blocks(
    config: Config,
    cells: Cells,
    totals: np.ndarray,
    blocks: Iterable[tuple[slice, sparse.csr_array]],
    add_up: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> dict[str, Any]:
    """`summarise`, for counts that come in `blocks`: each a slice of the cells, and their counts.

    If this process sees only some of the blocks, `add_up` must sum an array over all processes.
    """
    codes, kept = _codes(config, cells, len(totals)), totals > 0
    depth = totals.astype(float) if config.library_from_counts else np.ones(len(totals))
    if config.library == "size_factor":
        depth = np.asarray(cells.size_factor, np.float64)
    depth_unit = totals[kept].sum(dtype=float) / depth[kept].sum()
    depth = np.maximum(depth * depth_unit, 1)
    typical_depth = np.median(depth[kept])

    def members(place: slice) -> sparse.csr_array:
        weights = kept[place].astype(np.float32)
        each = [indicator(c[place], n, weights) for c, n in zip(codes, config.levels, strict=True)]
        return sparse.vstack(each, format="csr")

    n_batches, n_genes = config.n_batches, config.n_genes
    by_batch, by_level = np.zeros((n_batches, n_genes)), np.zeros((sum(config.levels), n_genes))
    squares, by_label = np.zeros(n_genes), np.zeros((config.n_labels, n_genes))
    if config.n_labels and cells.label is None:
        raise ValueError("This Config has labels, so it needs Cells.label.")
    for place, counts in blocks:
        scaling = (typical_depth / depth[place]).astype(np.float32)
        logged = np.log1p(counts.data * np.repeat(scaling, np.diff(counts.indptr)))
        features = sparse.csr_array((logged, counts.indices, counts.indptr), counts.shape)
        in_level = members(place)
        by_batch += (in_level[:n_batches] @ counts).toarray()
        by_level += (in_level @ features).toarray()
        squares += np.bincount(counts.indices, logged**2, n_genes)
        if config.n_labels:
            by_label += sums_by_label(config.n_labels, np.asarray(cells.label)[place], counts)
    by_batch, by_level, squares = map(add_up, (by_batch, by_level, squares))

    feature_mean = by_level[:n_batches].sum(axis=0) / kept.sum()
    feature_variance = np.maximum(squares / kept.sum() - feature_mean**2, 0)
    sizes = members(slice(None)).sum(axis=1, dtype=np.float64)
    trust, speeds = _trust_and_speeds(sizes, by_level, feature_mean, feature_variance)

    # A pseudo-count per gene, spread as in all cells, keeps every share positive.
    overall = (by_batch.sum(0) + 1) / (by_batch.sum() + n_genes)
    batch_depth = np.bincount(codes[0], depth * kept, n_batches)[:, None]
    shares = (by_batch + n_genes * overall) / (batch_depth + n_genes)
    if config.covariate_rank is not None:
        shares = _towards_patterns(shares, batch_depth, overall, config.covariate_rank)
    weight = trust[:n_batches, None]

    arrays = library_statistics(codes[0], n_batches, totals) | {
        "depth_unit": depth_unit,
        "typical_depth": typical_depth,
        "feature_mean": feature_mean,
        "feature_scale": 1 / (np.sqrt(feature_variance) + _SPREAD_OFFSET),
        "log_shares": np.log(weight * shares + (1 - weight) * overall),
        "covariate_gains": np.concatenate([speeds, np.ones(config.n_continuous)]),
    }
    if config.batch_embedding_dim:
        arrays["batch_patterns"] = _coordinates(arrays["log_shares"], config.batch_embedding_dim)
    statistics: dict[str, Any] = {k: np.asarray(v, np.float32) for k, v in arrays.items()}
    for name, values in (cells.extra or {}).items():
        if "/" in name:  # It divides the paths of a saved model's arrays.
            raise ValueError(f"The name of an extra array cannot hold a slash, as {name!r} does.")
        means = np.ma.masked_invalid(np.asarray(values, float)).mean(axis=0)
        statistics.setdefault("extra_means", {})[name] = np.ma.filled(means, 0).astype(np.float32)
    if config.n_proteins:
        numbers = np.zeros((config.n_continuous, len(totals)))  # They are centred already.
        columns = sparse.vstack([members(slice(None)), numbers])
        proteins = np.asarray(cells.extra[PROTEIN], np.float32)
        statistics[PROTEIN] = protein_statistics(proteins, codes[0], columns)
    if config.n_labels:
        statistics["labels"] = label_statistics(np.asarray(cells.label), add_up(by_label))
    return statistics


def library_statistics(batch: np.ndarray, n_batches: int, totals: np.ndarray) -> dict[str, Any]:
    """Each batch's share of the cells, and the mean and variance of its log totals."""
    batch, log_totals = batch[totals > 0], np.log(totals[totals > 0], dtype=float)
    sizes = np.bincount(batch, minlength=n_batches)
    mean = np.bincount(batch, log_totals, n_batches) / np.maximum(sizes, 1)
    variance = np.bincount(batch, (log_totals - mean[batch]) ** 2, n_batches) / np.maximum(sizes, 1)
    variance = np.where(sizes > 1, variance, log_totals.var())
    return {
        "batch_shares": sizes / sizes.sum(),
        "library_mean": np.where(sizes > 0, mean, log_totals.mean()),
        "library_variance": np.maximum(variance, _LEAST_LIBRARY_VARIANCE),
    }


def least_depth(config: Config, statistics: dict[str, Any]) -> Any:
    """A typical cell's total count in the shallowest batch that the networks learned from."""
    return np.e ** statistics["library_mean"][: config.reference_levels[0]].min()


def _towards_patterns(
    shares: np.ndarray, depth: np.ndarray, overall: np.ndarray, rank: int
) -> np.ndarray:
    """Shrink each batch's shares towards the patterns that many batches have in common.

    With a `covariate_rank`, training cannot take the noise of a batch's own shares out again.
    """
    roots = np.sqrt(shares) - np.sqrt(overall)  # Square roots have equal noise in every gene.
    patterns = _main_patterns(roots * np.sqrt(depth), rank)
    common = np.maximum((np.sqrt(overall) + roots @ patterns @ patterns.T) ** 2, overall / 100)
    return common * (shares * depth + _PATTERN_COUNTS) / (common * depth + _PATTERN_COUNTS)


def _coordinates(log_shares: np.ndarray, rank: int) -> np.ndarray:
    """Each batch along the main axes in which batches differ, at a typical distance of 1."""
    roots = np.exp(log_shares / 2)
    roots -= roots.mean(axis=0)
    found = roots @ _main_patterns(roots, rank)
    found /= np.sqrt((found**2).sum(axis=1).mean()) + 1e-9
    return np.pad(found, ((0, 0), (0, rank - found.shape[1])))  # There may be fewer genes.


def _main_patterns(rows: np.ndarray, rank: int) -> np.ndarray:
    """A basis of the main directions of `rows`, by subspace iteration: shape (genes, rank)."""
    patterns = np.random.default_rng(0).normal(size=(rows.shape[1], rank))
    for _ in range(4):
        patterns = np.linalg.qr(rows.T @ (rows @ patterns))[0]
    return patterns


def _codes(config: Config, cells: Cells, n_cells: int) -> list[np.ndarray]:
    codes = [np.asarray(column) for column in level_codes(config, cells, n_cells)]
    for column, n_codes in zip(codes, config.levels, strict=True):
        if column.min() < 0 or column.max() >= n_codes:
            raise ValueError(
                f"The Config has {n_codes} batches or levels, but the codes in Cells run from "
                f"{column.min()} to {column.max()}."
            )
    return codes


def _trust_and_speeds(
    sizes: np.ndarray, sums: np.ndarray, mean: np.ndarray, variance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How far to believe each batch's or category's mean, and how fast to learn more: 0 to 1.

    A large one is believed. A small one is, as far as it departs from the mean of all cells by
    more than chance would give (the factor of James and Stein), and it learns slowly either way.
    """
    departure = sums / np.maximum(sizes, 1)[:, None] - mean
    over_chance = sizes * (departure**2).sum(axis=1) / (variance.sum() + 1e-12)
    large = sizes**2 / (sizes**2 + _SMALL_BATCH**2)
    trust = np.maximum(large, (1 - 1 / np.maximum(over_chance, 1)) ** 2)
    return trust, trust * large
