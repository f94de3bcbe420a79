"""What a trained totalVI says about the proteins of cells, whether or not they were measured."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxscvi.core.cells import Cells
from jaxscvi.core.vae import VAE, Variables


def protein_expression(
    vae: VAE,
    variables: Variables,
    key: Array,
    cells: Cells,
    n_samples: int | None = None,
    return_mean: bool = True,
    sample_protein_mixing: bool = False,
    scale_protein: bool = False,
    include_protein_background: bool = False,
    include_protein_efficiency: bool = False,
) -> dict[str, Array]:
    """The "denoised" counts, the "foreground_probability" and the mean of the "background".

    The options are those of `TOTALVI.get_normalized_expression`. Each result has shape
    (cells, proteins), or (cells, proteins, n_samples) for draws that are not averaged.
    """
    model = vae.model_at(variables)
    q, context = model.encode(cells), model.context(cells, cells.n_cells, False)

    def at(key: Array) -> dict[str, Array]:
        z, protein = q.sample(key)[0] if n_samples else q.z_loc, vae.bind(variables).protein
        (loc, scale), (lift, logits) = (
            protein.latent_given(z, context),
            protein.foreground(z, context),
        )
        background = protein.background(loc + scale**2 / 2, z, context)
        background *= protein.efficiency(context) if include_protein_efficiency else 1
        share = chance = jax.nn.sigmoid(logits)
        if sample_protein_mixing:
            share = jax.random.bernoulli(jax.random.fold_in(key, 1), chance) * 1.0
        denoised = background * (share * lift + include_protein_background * (1 - share))
        denoised /= denoised.sum(axis=1, keepdims=True) + 1e-12 if scale_protein else 1
        return {"denoised": denoised, "foreground_probability": chance, "background": background}

    draws = jax.lax.map(at, jax.random.split(key, n_samples or 1))
    return {name: x.mean(0) if return_mean else jnp.moveaxis(x, 0, -1) for name, x in draws.items()}
