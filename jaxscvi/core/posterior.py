"""What a trained model says about cells. Every function is pure, with `vae` static under `jit`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from jaxscvi.core.cells import Cells
from jaxscvi.core.vae import VAE, Decoded, Posterior, Variables


def encode(vae: VAE, variables: Variables, cells: Cells) -> Posterior:
    """The posterior of `z`, of shape (cells, n_latent), and of `log l`, of shape (cells,)."""
    return vae.apply(variables, cells, method="encode")


def decode(vae: VAE, variables: Variables, z: Array, cells: Cells | None = None) -> Decoded:
    """The likelihood's parameters, of shape (cells, genes), at `z` of shape (cells, n_latent).

    `cells` gives the batch and covariates, if the model has any; its counts are not used.
    """
    return vae.apply(variables, z, cells or Cells(), method="decode")


def distribution_of_counts(
    vae: VAE, variables: Variables, z: Array, library: Array, cells: Cells
) -> dist.Distribution:
    """`p(x | z, l)`, with batch shape (cells, genes), where `l` is of the measured genes."""
    decoded = decode(vae, variables, z, cells)
    return vae.count_distribution(decoded, vae.whole_library(library, decoded.rho, cells))


def label_probabilities(vae: VAE, variables: Variables, cells: Cells) -> Array:
    """`q(y | z)` of scANVI at the posterior mean, of shape (cells, labels)."""
    return jnp.exp(vae.apply(variables, encode(vae, variables, cells).z_loc, method="classify"))


def sample_posterior(
    vae: VAE, variables: Variables, key: Array, cells: Cells
) -> tuple[Array, Array]:
    """One draw of `z`, of shape (cells, n_latent), and of the library, of shape (cells,)."""
    return encode(vae, variables, cells).sample(key)


def elbo(vae: VAE, variables: Variables, key: Array, cells: Cells, n_samples: int = 1) -> Array:
    """Each cell's evidence lower bound, averaged over `n_samples` draws: shape (cells,)."""
    keys = jax.random.split(key, n_samples)
    return jax.lax.map(lambda key: vae.apply(variables, key, cells).elbo, keys).mean(axis=0)


def marginal_log_likelihood(
    vae: VAE, variables: Variables, key: Array, cells: Cells, n_samples: int
) -> Array:
    """Each cell's `log p(x)`, by importance sampling from the posterior: shape (cells,)."""
    posterior = encode(vae, variables, cells)

    def log_weight(key: Array) -> Array:
        z, library = posterior.sample(key)
        counts = distribution_of_counts(vae, variables, z, library, cells)
        weight = vae.score_counts(counts, cells).sum(axis=1)
        weight += vae.apply(variables, jax.random.fold_in(key, 1), z, method="log_prior")
        weight -= posterior.z.log_prob(z)
        if vae.config.library == "latent":
            prior = vae.apply(variables, cells, method="library_prior")
            weight += prior.log_prob(library) - posterior.library.log_prob(library)
        return weight

    weights = jax.lax.map(log_weight, jax.random.split(key, n_samples))
    return jax.nn.logsumexp(weights, axis=0) - jnp.log(n_samples)


def likelihood_parameters(vae: VAE, variables: Variables, cells: Cells) -> dict[str, Array]:
    """`mean`, `dispersions` and `dropout` at the posterior's centre, each (cells, genes)."""
    posterior = encode(vae, variables, cells)
    rho, theta, gate_logits = decode(vae, variables, posterior.z_loc, cells)
    library = vae.whole_library(jnp.exp(posterior.library_loc), rho, cells)
    arrays = jnp.broadcast_arrays(library[:, None] * rho, theta, jax.nn.sigmoid(gate_logits))
    return dict(zip(("mean", "dispersions", "dropout"), arrays, strict=True))


def zero_probabilities(vae: VAE, variables: Variables, cells: Cells) -> dict[str, Array]:
    """The chance of a zero from the `gate`, from `sampling`, and in `total`: (cells, genes)."""
    mu, theta, gate = likelihood_parameters(vae, variables, cells).values()
    sampling = jnp.exp(jnp.where(jnp.isinf(theta), -mu, -theta * jnp.log1p(mu / theta)))
    return {"gate": gate, "sampling": sampling, "total": gate + (1 - gate) * sampling}


def count_moments(vae: VAE, variables: Variables, cells: Cells) -> tuple[Array, Array]:
    """`E[x]` and `E[x (x - 1)]` at the posterior's centre, each of shape (cells, genes)."""
    mu, theta, gate = likelihood_parameters(vae, variables, cells).values()
    return (1 - gate) * mu, (1 - gate) * mu**2 * (1 + 1 / theta)


def rho_under_batches(
    vae: VAE, variables: Variables, z: Array, cells: Cells, batches: Any, weights: Any
) -> Array:
    """`rho` at `z`, averaged over the codes `batches` with `weights`: shape (cells, genes)."""

    def add(total: Array, batch_and_weight: tuple[Array, Array]) -> tuple[Array, None]:
        batch, weight = batch_and_weight
        rho = decode(vae, variables, z, cells._replace(batch=jnp.full(len(z), batch))).rho
        return total + weight * rho, None

    return jax.lax.scan(add, jnp.zeros((len(z), vae.config.n_genes)), (batches, weights))[0]


def expression(
    vae: VAE,
    variables: Variables,
    key: Array,
    cells: Cells,
    n_samples: int | None = None,
    return_mean: bool = True,
    times_library: bool = False,
    batches: tuple[int, ...] | None = None,
) -> Array:
    """Normalised expression `rho`, or the imputed mean `l * rho`.

    Parameters
    ----------
    n_samples
        The number of posterior draws. None decodes the posterior's centre, and ignores `key`.
    return_mean
        Whether to average the draws.
    times_library
        Whether to multiply by the library.
    batches
        Batch codes to decode under and average over, in place of each cell's own.

    Returns
    -------
    Shape (cells, genes), or (cells, n_samples, genes) for draws that are not averaged.
    """
    posterior = encode(vae, variables, cells)

    def at(z: Array, library: Array) -> Array:
        if batches is None:
            rho = decode(vae, variables, z, cells).rho
        else:
            weights = jnp.full(len(batches), 1 / len(batches))
            rho = rho_under_batches(vae, variables, z, cells, jnp.array(batches), weights)
        return rho * vae.whole_library(library, rho, cells)[:, None] if times_library else rho

    if n_samples is None:
        return at(posterior.z_loc, jnp.exp(posterior.library_loc))
    keys = jax.random.split(key, n_samples)
    if not return_mean:
        return jax.lax.map(lambda key: at(*posterior.sample(key)), keys).swapaxes(0, 1)
    zeros = jnp.zeros(cells.counts.shape)
    return (
        jax.lax.scan(lambda total, key: (total + at(*posterior.sample(key)), None), zeros, keys)[0]
        / n_samples
    )


def posterior_predictive(
    vae: VAE, variables: Variables, key: Array, cells: Cells, n_samples: int = 1
) -> Array:
    """Counts drawn afresh for each cell, of shape (cells, genes, n_samples)."""
    posterior = encode(vae, variables, cells)

    def draw(key: Array) -> Array:
        latent_key, count_key = jax.random.split(key)
        z, library = posterior.sample(latent_key)
        return distribution_of_counts(vae, variables, z, library, cells).sample(count_key)

    return jnp.moveaxis(jax.lax.map(draw, jax.random.split(key, n_samples)), 0, -1)


def prior_predictive(
    vae: VAE, variables: Variables, key: Array, cells: Cells
) -> tuple[Array, Array]:
    """New cells from the prior, under the covariates of `cells`, whose counts are not used.

    Returns
    -------
    Counts of shape (cells, genes), and `z` of shape (cells, n_latent).
    """
    z_key, library_key, count_key = jax.random.split(key, 3)
    n_cells = len(jax.tree.leaves(cells)[0])
    z = vae.apply(variables, z_key, n_cells, method="sample_prior")
    if vae.config.library_from_counts:
        library = (
            vae.apply(variables, cells, method="library_prior")
            .expand((n_cells,))
            .sample(library_key)
        )
    else:
        library = vae.apply(variables, cells, method="depth")
    return distribution_of_counts(vae, variables, z, library, cells).sample(count_key), z
