"""The paper's Bayes factor for "this gene is higher in group A than in group B"."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxscvi.compiler.cpu_forms import exact_product, log
from jaxscvi.compiler.programs import Program
from jaxscvi.core.cells import Cells
from jaxscvi.core.outputs import decode, rho_under_batches
from jaxscvi.core.posterior import Posterior
from jaxscvi.core.vae import VAE, Variables

_CHUNK_ENTRIES = 2**20
_MOST_BATCHES = 64


class BayesFactors(NamedTuple):
    """Per gene: `P(rho_A > rho_B)`, its log-odds, and each group's mean `rho`."""

    probability: Array
    log_odds: Array
    mean_a: Array
    mean_b: Array


@partial(Program, static=("vae", "n_pairs", "batch_correction", "batches", "centre"))
def bayes_factors(
    vae: VAE,
    variables: Variables,
    key: Array,
    a: tuple[Posterior, Cells],
    b: tuple[Posterior, Cells],
    n_pairs: int = 5000,
    batch_correction: bool = True,
    batches: tuple[tuple[int, ...], tuple[int, ...]] | None = None,
    log_variance: Any = 0.0,
    centre: bool = False,
) -> BayesFactors:
    """Estimate Bayes factors by Monte Carlo, over pairs of one random cell from each group.

    Parameters
    ----------
    a, b
        Each group's posterior, from `encode`, and its cells, whose counts are not used.
    n_pairs
        The number of pairs. They are vmapped in chunks, so memory does not grow with it.
    batch_correction
        Whether to average `rho` over all batches, at their frequencies in the training data,
        rather than decode each cell under its own.
    batches
        For each group, the codes of the batches to average over evenly, in place of all.
    log_variance
        How unsure the decoder is of each gene's log ratio between the groups: shape (genes,).
    centre
        Whether to compare each gene with the typical gene, as shares alone can mislead.

    Returns
    -------
    Arrays of shape (genes,).

    Examples
    --------
    >>> groups = cells.take(np.arange(100)), cells.take(np.arange(100, 200))
    >>> a, b = ((core.encode(vae, variables, group), group) for group in groups)
    >>> core.bayes_factors(vae, variables, key, a, b, n_pairs=1000).log_odds.shape
    (30,)
    """
    shares = variables["statistics"]["batch_shares"]
    codes = jnp.arange(len(shares))
    if len(shares) > _MOST_BATCHES:  # Evenly spaced quantiles stand in for all the batches.
        quantiles = (jnp.arange(_MOST_BATCHES) + 0.5) / _MOST_BATCHES
        codes = jnp.searchsorted(jnp.cumsum(shares), quantiles)
        shares = jnp.full(_MOST_BATCHES, 1 / _MOST_BATCHES)
    under_a = under_b = (codes, shares)
    if batches is not None:
        under_a, under_b = ((jnp.array(c), jnp.full(len(c), 1 / len(c))) for c in batches)

    def draw(key: Array, posterior: Posterior, cells: Cells, under: tuple[Array, Array]) -> Array:
        cell_key, z_key = jax.random.split(key)
        row = jax.random.randint(cell_key, (1,), 0, len(posterior.z_loc))
        by_cell = (posterior, cells._replace(counts=None))
        posterior, cell = jax.tree.map(lambda x: jnp.asarray(x)[row], by_cell)
        z, _ = posterior.sample(z_key)
        if batch_correction:
            return rho_under_batches(vae, variables, z, cell, *under)[0]
        return decode(vae, variables, z, cell).rho[0]

    def pair(number: Array) -> tuple[Array, Array]:
        key_a, key_b = jax.random.split(jax.random.fold_in(key, number))
        return draw(key_a, *a, under_a), draw(key_b, *b, under_b)

    def add_chunk(carried: tuple[Array, Array], numbers: Array) -> tuple[tuple[Array, Array], None]:
        (total, shift), (rho_a, rho_b) = carried, jax.vmap(pair)(numbers)
        log_ratio = log((rho_a + 1e-30) / (rho_b + 1e-30))
        if centre:  # The first chunk is enough to place the typical gene.
            weights = jnp.broadcast_to(1 / (log_variance + 0.01), total.shape[1:])
            first = partial(_weighted_median, log_ratio.mean(axis=0), weights)
            shift = jax.lax.cond(numbers[0] == 0, first, lambda: shift)
        wins = (1 + jax.lax.erf((log_ratio - shift) * jax.lax.rsqrt(2 * log_variance + 1e-20))) / 2
        sums = [
            exact_product((numbers < n_pairs).astype(wins.dtype), x) for x in (wins, rho_a, rho_b)
        ]
        return (total + jnp.stack(sums), shift), None

    n_chunks = -(-n_pairs // max(1, _CHUNK_ENTRIES // vae.config.n_genes))
    numbers = jnp.arange(n_chunks * -(-n_pairs // n_chunks)).reshape(n_chunks, -1)
    start = (jnp.zeros((3, vae.config.n_genes)), jnp.zeros(()))
    ((wins, sum_a, sum_b), _), _ = jax.lax.scan(add_chunk, start, numbers)
    # Half a win for each side keeps the log-odds finite.
    wins, losses = wins + 0.5, n_pairs - wins + 0.5
    means = (sum_a / n_pairs, sum_b / n_pairs)
    return BayesFactors(wins / (wins + losses), jnp.log(wins / losses), *means)


def _weighted_median(values: Array, weights: Array) -> Array:
    order = values.argsort()
    return values[order[jnp.searchsorted(weights[order].cumsum(), weights.sum() / 2)]]
