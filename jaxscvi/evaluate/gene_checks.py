"""Posterior predictive checks of each gene."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxscvi import core
from jaxscvi.core.cells import only_measured
from jaxscvi.evaluate.evaluator import Evaluator


def compare(evaluator: Evaluator) -> dict[str, np.ndarray]:
    """The columns of `SCVI.get_gene_checks`, each (genes,), over the cells that measured it."""
    sums: dict[str, Any] = {}
    for _, chunk in evaluator.chunks(_observed_and_expected):
        for name, values in chunk.items():
            sums[name] = sums.get(name, 0) + values.sum(axis=0, dtype=float)
    n_cells = sums.pop("n_cells")
    means = {name: total / np.where(n_cells, n_cells, np.nan) for name, total in sums.items()}
    for side in ("observed", "expected"):
        means[f"{side}_variance"] = means.pop(f"{side}_square") - means[f"{side}_mean"] ** 2
    return dict(sorted(means.items(), key=lambda item: item[0].split("_")[::-1]))


def _observed_and_expected(
    vae: core.VAE, variables: core.Variables, cells: core.Cells
) -> dict[str, Any]:
    mean, factorial_moment = core.count_moments(vae, variables, cells)
    zeros = core.zero_probabilities(vae, variables, cells)
    columns = {
        "n_cells": jnp.ones_like(mean),
        "observed_mean": cells.counts,
        "observed_square": cells.counts**2,
        "observed_zeros": cells.counts == 0,
        "expected_mean": mean,
        "expected_square": factorial_moment + mean,
        "expected_zeros": zeros["total"],
        "gate_zeros": zeros["gate"],
    }
    return {name: only_measured(cells, values) for name, values in columns.items()}
