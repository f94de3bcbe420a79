"""Whether a device's results are right: the same calls, on the CPU and in 64 bits."""

from typing import Any

import jax
import numpy as np

from jaxscvi.bench import rates
from jaxscvi.model import SCVI

_CELLS, _EPOCHS, _PAIRS = 512, 10, 2000


def against_cpu(n_genes: int) -> list[dict[str, Any]]:
    """For each check, its "name", "error" and "limit", and whether it is "ok"."""
    adata = rates.simulated(_CELLS, n_genes)

    def trained() -> SCVI:
        model = SCVI(adata, batch_key="batch")
        model.train(n_epochs=_EPOCHS, enable_progress_bar=False)
        return model

    model = trained()
    found, weights = _outputs(model), jax.device_get(model.variables)
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64():
        exact = trained()
        best_elbo = exact.get_elbo(n_mc_samples=10)
        exact.variables = jax.tree.map(np.float64, weights)
        expected, elbo = _outputs(exact), exact.get_elbo(n_mc_samples=10)

    z, rho, probability = zip(found, expected, strict=True)
    # The last two rest on random draws, which are not the same in 64 bits.
    errors = {
        "Largest error in the embedding": (np.abs(np.subtract(*z)).max(), 1e-4),
        "Largest relative error in expression": (np.abs(np.divide(*rho) - 1).max(), 1e-4),
        "Mean error in a Bayes factor's probability": (
            np.abs(np.subtract(*probability)).mean(),
            0.03,
        ),
        "Relative difference in the ELBO that training reaches": (abs(elbo / best_elbo - 1), 0.01),
    }
    return [
        {"name": name, "error": float(error), "limit": limit, "ok": bool(error <= limit)}
        for name, (error, limit) in errors.items()
    ]


def _outputs(model: SCVI) -> list[np.ndarray]:
    z, rho = model.get_latent_representation(), model.get_normalized_expression()
    return [np.asarray(x) for x in (z, rho, rates.bayes_factors(model, _PAIRS)().probability)]
