"""Real and simulated droplets, as the classifier of doublets sees them."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from jaxscvi import core
from jaxscvi.evaluate.evaluator import Evaluator

_N_PATTERNS, _PATTERN_CELLS = 16, 1000
# Real doublets are uneven, and often have fewer counts than two cells. So each cell of a pair keeps
# a share of its counts from this range, where anything over 1 means all of them.
_KEPT = (0.25, 1.4)


class Droplets(NamedTuple):
    """A row for each real droplet, and then for each simulated doublet."""

    features: np.ndarray
    lane: np.ndarray
    is_simulated: np.ndarray


def simulate(cells: Evaluator, lane: np.ndarray, n_doublets: int, key: np.ndarray) -> Droplets:
    """Add up random pairs of `cells` from the same `lane`, which has a code for each."""
    rng, data, sizes = np.random.default_rng(key), cells.data, np.bincount(lane)
    order, starts = np.argsort(lane, kind="stable"), sizes.cumsum() - sizes
    first = np.sort(np.resize(rng.permutation(np.flatnonzero(sizes[lane[order]] > 1)), n_doublets))
    own = lane[order[first]]
    second = starts[own] + (first - starts[own] + rng.integers(1, sizes[own])) % sizes[own]

    patterns = _patterns(cells.on(np.sort(rng.permutation(cells.rows)[:_PATTERN_CELLS])), key)
    features = [_features(counts.rint(), *patterns) for _, counts in data.blocks(cells.rows)]
    for place, counts in data.blocks(cells.rows[order[first]], "Simulating doublets"):
        others = data.counts[cells.rows[order[second[place]]]]
        features.append(_features(_thinned(counts, rng) + _thinned(others, rng), *patterns))
    x = np.vstack(features, dtype=np.float32)
    x = (x - x.mean(axis=0)) / (x.std(axis=0) + 1e-12)
    return Droplets(x, np.append(lane, own), np.arange(len(x)) >= len(lane))


def _thinned(counts: csr_array, rng: np.random.Generator) -> csr_array:
    kept = np.minimum(rng.uniform(*_KEPT, counts.shape[0]), 1).repeat(np.diff(counts.indptr))
    values = rng.binomial(np.rint(counts.data).astype(int), kept).astype(np.float32)
    return csr_array((values, counts.indices, counts.indptr), counts.shape)


def _patterns(cells: Evaluator, key: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The decoder's main patterns, for shares and for their roots: each (genes, patterns).

    They stand in for `z`. The encoder has learned the real doublets as cells of their own kind,
    so it puts them elsewhere than simulated ones.
    """
    commonest = int(np.bincount(cells.covariates.batch).argmax())
    rho = cells.collect(core.expression, key, batches=(commonest,))

    def main_directions(values: np.ndarray) -> np.ndarray:
        values = values - values.mean(axis=0)
        return values.T @ np.linalg.eigh(values @ values.T)[1][:, -_N_PATTERNS:]

    weights = (rho.mean(axis=0) + 1e-6) ** 0.25  # So that rare genes do not take every pattern.
    of_shares = main_directions(np.log(rho + 1e-6) * weights) / weights[:, None]
    return of_shares, main_directions(rho**0.5)


def _features(counts: csr_array, of_shares: np.ndarray, of_roots: np.ndarray) -> np.ndarray:
    totals = np.maximum(counts.sum(axis=1), 1)[:, None]
    sizes = np.log1p(np.column_stack([totals, counts.sign().sum(axis=1)]))
    return np.hstack([sizes, counts @ of_shares / totals, counts.sqrt() @ of_roots / totals**0.5])
