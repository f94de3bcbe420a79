"""Making a model's arrays, and checking those made elsewhere."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax import Array

from jaxscvi.compiler.programs import Program
from jaxscvi.core.cells import Cells
from jaxscvi.core.vae import VAE, Variables


@partial(Program, static=("vae",), runs_once=True)
def init_variables(vae: VAE, key: Array, statistics: dict[str, Any]) -> Variables:
    """Draw fresh weights.

    Parameters
    ----------
    vae, key
        The model and a random key.
    statistics
        From `summarise`.

    Returns
    -------
    Flax collections: "params", "statistics" and, with batch norm, "batch_stats".

    Examples
    --------
    >>> sorted(core.init_variables(vae, key, core.summarise(vae.config, cells)))
    ['batch_stats', 'params', 'statistics']
    """
    config, extra_means = vae.config, statistics.get("extra_means", {})
    cell = Cells(
        counts=jnp.ones((1, config.n_genes)),
        batch=jnp.zeros(1, int),
        categorical=jnp.zeros((1, len(config.n_categories)), int),
        continuous=jnp.zeros((1, config.n_continuous)),
        size_factor=jnp.ones(1),
        # Only shapes matter here, and integers serve both as codes and as numbers.
        extra={name: jnp.zeros((1, *x.shape), int) for name, x in extra_means.items()},
    )
    try:
        made = vae.apply({"statistics": statistics}, key, cell, rngs={"params": key}, mutable=True)
    except KeyError as error:
        error.add_note("If a part reads that from Cells.extra, put it there, or in extra_*_keys.")
        raise
    return made[1]


def extend_variables(
    vae: VAE, key: Any, variables: Variables, statistics: dict[str, Any]
) -> Variables:
    """The `variables` of a smaller model, plus fresh ones for the labels or query of `vae`.

    `statistics` add to those of `variables`, or replace them. A part that `vae` lacks is dropped.
    """
    statistics = {**variables["statistics"], **statistics}
    fresh = init_variables(vae, key, statistics)
    merged = {
        collection: {part: variables.get(collection, {}).get(part, x) for part, x in parts.items()}
        for collection, parts in fresh.items()
    }
    return merged | {"statistics": statistics}


def check_variables(vae: VAE, variables: Variables) -> None:
    """Raise `ValueError` unless `variables` are finite, with the names and shapes `vae` needs."""
    if "statistics" not in variables or "params" not in variables:
        raise ValueError('Give {**variables, "params": params}, not the parameters alone.')
    needed = (vae.config.reference_levels[0], vae.config.n_genes)
    if (shape := variables["statistics"]["log_shares"].shape) != needed:
        raise ValueError(f"The variables are for (batches, genes) = {shape}, not {needed}.")
    fresh = init_variables.eval_shape(vae, np.zeros(2, np.uint32), variables["statistics"])
    expected, found = (flatten_dict(tree, sep="/") for tree in (fresh, variables))
    for name in sorted({*expected, *found}):
        shapes = [getattr(arrays.get(name), "shape", None) for arrays in (expected, found)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"The model needs {name} of shape {shapes[0]}, not {shapes[1]}.")
        if not np.isfinite(found[name]).all():
            raise ValueError(f"The variables hold NaN or infinite values in {name}.")
