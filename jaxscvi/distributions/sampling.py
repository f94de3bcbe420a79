"""Gamma and Poisson draws for whole matrices of counts.

JAX's own samplers loop over each entry, or over all of them until the slowest is done. These take
a few passes, and are an order of magnitude faster.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxscvi.compiler.cpu_forms import log, log1p
from jaxscvi.compiler.hashed_noise import normal_quantile, uniform

# Under this rate the Poisson's probabilities are summed, for as many counts as can then occur.
_SMALL_RATE, _LARGEST_SMALL_COUNT = 16, 44
_NEGLIGIBLE = 1e-8
# The streams of a key's noise. Stream 0 is left out, as under key 0 it starts with its least value.
GATE_STREAM, _POISSON_STREAM, _BOOST_STREAM, _FIRST_ATTEMPT_STREAM = range(1, 5)


def gamma(key: Array, concentration: Array, shape: tuple[int, ...]) -> Array:
    """Draws of `Gamma(concentration, 1)`, by the rejection method of Marsaglia and Tsang (2000)."""
    concentration = jax.lax.stop_gradient(concentration)
    # The method needs a concentration of at least 1. A power of a uniform takes that 1 off again.
    boost = jnp.exp(log(uniform(key, shape, _BOOST_STREAM)) / concentration)
    d = concentration + 2 / 3

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        stream, draws = state
        normal = normal_quantile(uniform(key, shape, stream))
        t = normal * jax.lax.rsqrt(9 * d)
        log_ratio = normal**2 / 2 + d * (3 * (log1p(t) - t) - t**2 * (3 + t))
        is_rejected = (t <= -1) | (log(uniform(key, shape, stream + 1)) > log_ratio)
        proposals = jnp.where(is_rejected, -1, d * (1 + t) ** 3)
        return stream + 2, jnp.where(draws < 0, proposals, draws)

    none_yet = jnp.int32(_FIRST_ATTEMPT_STREAM), 0 * boost - 1
    _, draws = jax.lax.while_loop(lambda state: (state[1] < 0).any(), attempt, none_yet)
    return draws * boost


def poisson_quantile(u: Array, rate: Array) -> Array:
    """The least count at which the distribution function of `Poisson(rate)` reaches `u`.

    For a large rate it is the expansion of Giles (2016), which is within 0.00003 of `u`.
    """
    mass = jnp.exp(-rate)
    left, summed = u - mass, jnp.zeros_like(mass)
    for count in range(1, _LARGEST_SMALL_COUNT + 1):
        mass *= rate * (1 / count)
        # Rounding can leave the sum short of 1, which must not pass for a count far out.
        summed += (left > 0) & (mass > _NEGLIGIBLE)
        left -= mass

    w, root = normal_quantile(u), jnp.sqrt(rate)
    expanded = rate + root * w + (1 / 3 + w**2 / 6) - (w / 36 + w**3 / 72) / root
    expanded += (-8 / 405 + 7 * w**2 / 810 + w**4 / 270) / rate
    counts = jnp.where(rate < _SMALL_RATE, summed, jnp.maximum(expanded, 0))
    return jnp.where(rate >= 0, counts, -1).astype(int)  # Whole numbers have no NaN.


def gamma_poisson(key: Array, mu: Array, theta: Array, shape: tuple[int, ...]) -> Array:
    """Negative binomial counts of mean `mu` and inverse dispersion `theta`."""
    rate = gamma(key, theta, shape) * mu / theta
    return poisson_quantile(uniform(key, shape, _POISSON_STREAM), rate)
