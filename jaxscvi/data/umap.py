"""The layout of UMAP (McInnes et al. 2018), with every cell taking each step at once.

The libraries' own take twenty times as long: umap-learn to compile, and igraph to run.
"""

import numpy as np
from scipy import sparse

# Two cells at a squared distance s are neighbours with chance 1 / (1 + A * s**B): min_dist=0.3.
_A, _B = 0.992, 1.112
_STEPS, _PUSHES = 1500, 3
_LONGEST_MOVE = 4


def laid_out(graph: sparse.csr_array, start: np.ndarray, seed: int) -> np.ndarray:
    """Move points from `start`, of shape (cells, 2), until they show a symmetric `graph`.

    In a step, one neighbour pulls each cell, and a few random cells push it.
    """
    rng, degrees = np.random.default_rng(seed), np.diff(graph.indptr)
    points = (start @ [1, 1j]).astype(np.complex64)  # Complex, so that a point is one number.
    for rate in np.linspace(1, 0, _STEPS, endpoint=False, dtype=np.float32):
        chosen = graph.indptr[:-1] + (rng.random(len(points)) * degrees).astype(int)
        gaps = points[graph.indices[chosen]] - points
        squares = np.abs(gaps) ** 2
        points += rate * gaps * (2 * _A * _B * squares ** (_B - 1) / (1 + _A * squares**_B))

        gaps = points - points[rng.integers(len(points), size=(_PUSHES, len(points)))]
        lengths = np.abs(gaps) + 1e-3
        force = 2 * _B / (lengths * (1 + _A * lengths ** (2 * _B)))
        points += rate * (gaps * (np.minimum(force, _LONGEST_MOVE) / lengths)).sum(axis=0)
    return np.column_stack([points.real, points.imag])
