"""What a trained model says about cells. Every function is pure, with `vae` static under `jit`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from jaxscvi.core.cells import Cells
from jaxscvi.core.parts.libraries import LIBRARIES
from jaxscvi.core.parts.modality import Distributions
from jaxscvi.core.parts.rna import Decoded
from jaxscvi.core.posterior import Posterior
from jaxscvi.core.vae import NO_CELLS, VAE, Variables

EVERY_GENE = slice(None)


def encode(vae: VAE, variables: Variables, cells: Cells) -> Posterior:
    """The posterior of `z`, of shape (cells, n_latent), and of `log l`, of shape (cells,).

    Examples
    --------
    >>> core.encode(vae, variables, cells).z_loc.shape
    (200, 10)
    """
    return vae.apply(variables, cells, method="encode")


def decode(vae: VAE, variables: Variables, z: Array, cells: Cells | None = None) -> Decoded:
    """The likelihood's parameters, of shape (cells, genes), at `z` of shape (cells, n_latent).

    `cells` gives the batch and covariates, if the model has any; its counts are not used.

    Examples
    --------
    >>> rho = core.decode(vae, variables, np.zeros((200, 10)), cells).rho
    >>> np.allclose(rho.sum(axis=1), 1)
    True
    """
    return vae.apply(variables, z, cells or NO_CELLS, method="decode")


def fitted_distributions(vae: VAE, variables: Variables, cells: Cells) -> Distributions:
    """The distribution of each assay at the posterior's centre. That of the counts is "x"."""
    model = vae.model_at(variables)
    q, context = model.encode(cells), model.context(cells, cells.n_cells, False)
    centre = {name: own.mean for name, own, _ in model.latents(q, q.z_loc, cells, context)}
    centre |= {"z": q.z_loc, "library": jnp.exp(q.library_loc)}
    return {part.assay: part.distribution(centre, cells, context) for part in model.modalities}


def sample_posterior(
    vae: VAE, variables: Variables, key: Array, cells: Cells
) -> tuple[Array, Array]:
    """One draw of `z`, of shape (cells, n_latent), and of the library, of shape (cells,)."""
    return encode(vae, variables, cells).sample(key)


def posterior_draws(
    vae: VAE, variables: Variables, key: Array, cells: Cells, n_samples: int, n_candidates: int = 0
) -> tuple[Array, Array]:
    """Draws of `z`, of shape (cells, n_samples, n_latent), and of `l`, of shape (cells, n_samples).

    With `n_candidates`, they are resampled from that many of the encoder's by their importance
    weights, which brings them nearer to the true posterior.
    """
    posterior, (key, choice_key) = encode(vae, variables, cells), jax.random.split(key)
    keys = jax.random.split(key, n_candidates or n_samples)
    z, library = jax.vmap(posterior.sample, out_axes=1)(keys)
    if not n_candidates:
        return z, library
    weights = _log_weights(vae, variables, keys, posterior, cells)
    chosen = jax.random.categorical(choice_key, weights.T, shape=(n_samples, len(z))).T
    rows = jnp.arange(len(z))[:, None]
    return z[rows, chosen], library[rows, chosen]


def mean_proportions(vae: VAE, variables: Variables, cells: Cells, n_draws: int) -> Array:
    """The posterior mean of the softmax of `z`, of shape (cells, n_latent).

    All cells share the same draws, so that like cells get like means.
    """
    q = encode(vae, variables, cells)
    noise = jax.random.normal(jax.random.key(0), (-(-n_draws // 2), vae.config.n_latent))
    noise = jnp.vstack([noise, -noise])
    by_cell = (q.z_loc, jnp.sqrt(q.z.variance))
    return jax.lax.map(lambda z: jax.nn.softmax(z[0] + z[1] * noise).mean(axis=0), by_cell)


def reconstruction(vae: VAE, variables: Variables, key: Array, cells: Cells) -> Array:
    """Each cell's `log p(x | z, l)` at one draw from its posterior: shape (cells,)."""
    return vae.apply(variables, key, cells).reconstruction


def elbo(vae: VAE, variables: Variables, key: Array, cells: Cells, n_samples: int = 1) -> Array:
    """Each cell's evidence lower bound, averaged over `n_samples` draws: shape (cells,).

    Examples
    --------
    >>> jax.jit(core.elbo, static_argnums=0)(vae, variables, key, cells).shape
    (200,)
    """
    keys = jax.random.split(key, n_samples)
    return jax.lax.map(lambda key: vae.apply(variables, key, cells).elbo, keys).mean(axis=0)


def marginal_log_likelihood(
    vae: VAE, variables: Variables, key: Array, cells: Cells, n_samples: int
) -> Array:
    """Each cell's `log p(x)`, by importance sampling from the posterior: shape (cells,)."""
    keys, posterior = jax.random.split(key, n_samples), encode(vae, variables, cells)
    weights = _log_weights(vae, variables, keys, posterior, cells)
    return jax.nn.logsumexp(weights, axis=0) - jnp.log(n_samples)


def _log_weights(vae: VAE, variables: Variables, keys: Array, q: Posterior, cells: Cells) -> Array:
    """The importance weight of the draw that each key gives: shape (keys, cells)."""
    return jax.lax.map(lambda key: vae.model_at(variables).log_weight(key, q, cells), keys)


def likelihood_parameters(vae: VAE, variables: Variables, cells: Cells) -> dict[str, Array]:
    """`mean`, `dispersions` and `dropout` at the posterior's centre, each (cells, genes)."""
    posterior = encode(vae, variables, cells)
    decoded = decode(vae, variables, posterior.z_loc, cells)
    library = jnp.exp(posterior.library_loc)
    library = LIBRARIES[vae.config.library].of_all_genes(library, decoded.rho, cells)
    gate, _ = _gate_and_rest(vae.count_distribution(decoded, library))
    arrays = jnp.broadcast_arrays(library[:, None] * decoded.rho, decoded.theta, gate)
    return dict(zip(("mean", "dispersions", "dropout"), arrays, strict=True))


def sampled_parameters(
    vae: VAE,
    variables: Variables,
    key: Array,
    cells: Cells,
    n_samples: int,
    return_mean: bool = False,
    genes: Any = EVERY_GENE,
) -> dict[str, Array]:
    """`likelihood_parameters` at posterior draws: (cells, n_samples, genes), or their mean."""
    posterior = encode(vae, variables, cells)

    def at(key: Array) -> dict[str, Array]:
        drawn = cells._replace(posterior=Posterior.at(*posterior.sample(key)))
        return jax.tree.map(lambda x: x[:, genes], likelihood_parameters(vae, variables, drawn))

    draws = jax.lax.map(at, jax.random.split(key, n_samples))
    return {name: x.mean(axis=0) if return_mean else x.swapaxes(0, 1) for name, x in draws.items()}


def zero_probabilities(vae: VAE, variables: Variables, cells: Cells) -> dict[str, Array]:
    """The chance of a zero from the `gate`, from `sampling`, and in `total`: (cells, genes)."""
    counts = fitted_distributions(vae, variables, cells)["x"]
    gate, rest = _gate_and_rest(counts)
    if rest.support is not None and not rest.support.is_discrete:
        raise ValueError(f"{type(rest).__name__} is continuous, so a zero has no probability.")
    sampling = jnp.exp(rest.log_prob(jnp.zeros(counts.batch_shape)))
    return {"gate": gate, "sampling": sampling, "total": gate + (1 - gate) * sampling}


def _gate_and_rest(counts: dist.Distribution) -> tuple[Array, dist.Distribution]:
    """The chance of a forced zero, and the distribution of the counts that are not forced."""
    if hasattr(counts, "gate") and hasattr(counts, "base_dist"):
        return jnp.broadcast_to(counts.gate, counts.batch_shape), counts.base_dist
    return jnp.zeros(counts.batch_shape), counts


def count_moments(vae: VAE, variables: Variables, cells: Cells) -> tuple[Array, Array]:
    """`E[x]` and `E[x (x - 1)]` at the posterior's centre, each of shape (cells, genes)."""
    counts = fitted_distributions(vae, variables, cells)["x"]
    try:
        return counts.mean, counts.mean**2 + (counts.variance - counts.mean)
    except NotImplementedError:
        raise ValueError(f"This needs the mean and variance of {type(counts).__name__}.") from None


def rho_under_batches(
    vae: VAE, variables: Variables, z: Array, cells: Cells, batches: Any, weights: Any
) -> Array:
    """`rho` at `z`, averaged over the codes `batches` with `weights`: shape (cells, genes)."""

    def add(total: Array, batch_and_weight: tuple[Array, Array]) -> tuple[Array, None]:
        batch, weight = batch_and_weight
        rho = decode(vae, variables, z, cells._replace(batch=jnp.full(z.shape[0], batch))).rho
        return total + weight * rho, None

    return jax.lax.scan(add, jnp.zeros((z.shape[0], vae.config.n_genes)), (batches, weights))[0]


def expression(
    vae: VAE,
    variables: Variables,
    key: Array,
    cells: Cells,
    n_samples: int | None = None,
    return_mean: bool = True,
    times_library: bool = False,
    batches: tuple[int, ...] | None = None,
    genes: Any = EVERY_GENE,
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
    genes
        The positions of the genes to return. By default all.

    Returns
    -------
    Shape (cells, genes), or (cells, n_samples, genes) for draws that are not averaged.

    Examples
    --------
    The imputed means, as if every cell were in batch 0:

    >>> core.expression(vae, variables, key, cells, times_library=True, batches=(0,)).shape
    (200, 30)
    """
    posterior = encode(vae, variables, cells)

    def at(z: Array, library: Array) -> Array:
        if batches is None:
            rho = decode(vae, variables, z, cells).rho
        else:
            weights = jnp.full(len(batches), 1 / len(batches))
            rho = rho_under_batches(vae, variables, z, cells, jnp.array(batches), weights)
        library = LIBRARIES[vae.config.library].of_all_genes(library, rho, cells)
        return (rho * library[:, None] if times_library else rho)[:, genes]

    if n_samples is None:
        return at(posterior.z_loc, jnp.exp(posterior.library_loc))
    keys = jax.random.split(key, n_samples)
    if not return_mean:
        return jax.lax.map(lambda key: at(*posterior.sample(key)), keys).swapaxes(0, 1)

    def add(total: Array, key: Array) -> tuple[Array, None]:
        return total + at(*posterior.sample(key)), None

    return jax.lax.scan(add, jnp.zeros(cells.counts.shape)[:, genes], keys)[0] / n_samples


def posterior_predictive(
    vae: VAE,
    variables: Variables,
    key: Array,
    cells: Cells,
    n_samples: int = 1,
    genes: Any = EVERY_GENE,
    assay: str = "x",
) -> Array:
    """Counts of the `genes`, drawn afresh for each cell: shape (cells, genes, n_samples).

    They may be columns of another `assay`. One key gives every assay the same draws of `z`.
    """
    posterior = encode(vae, variables, cells)

    def draw(key: Array) -> Array:
        (latent_key, count_key), model = jax.random.split(key), vae.model_at(variables)
        context = model.context(cells, cells.n_cells, False)
        draws, _ = model.draw(latent_key, posterior, cells, context)
        part = next(part for part in model.modalities if part.assay == assay)
        return part.distribution(draws, cells, context).sample(count_key)[:, genes]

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
    draws = {"z": vae.apply(variables, z_key, cells.n_cells, cells, method="sample_prior")}
    if vae.config.library_from_counts:
        prior = vae.apply(variables, cells, method="library_prior")
        draws["library"] = prior.expand((cells.n_cells,)).sample(library_key)
    model = vae.model_at(variables)
    counts = model.modalities[0].distribution(
        draws, cells, model.context(cells, cells.n_cells, False)
    )
    return counts.sample(count_key), draws["z"]
