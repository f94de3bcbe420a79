"""Log-probabilities of counts, with their gradients in closed form.

These run once per cell and gene on every training step, so they are written for speed: the value
and the gradients share their logarithms. Stirling's series stands in for `lgamma` and `digamma`.
It is several times cheaper, and it lets the large terms of the three `lgamma`s cancel on paper
instead of in floating point.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# B(2k) / 2k for the Bernoulli numbers B(2), B(4), ...
_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760)


def log1p(u: Array) -> Array:
    """`log(1 + u)` for `u >= 0`; in float32, at half the cost of `jnp.log1p`."""
    if u.dtype != jnp.float32:
        return jnp.log1p(u)
    small = jnp.minimum(u, 0.1)
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small / 5))))
    return jnp.where(u < 0.05, series, jnp.log(1 + u))


def _stirling_tails(inverse: Array, n_terms: int) -> tuple[Array, Array]:
    """What the series adds to `lgamma(1 / inverse)`, and takes from `digamma(1 / inverse)`."""
    of_lgamma = of_digamma = jnp.zeros((), inverse.dtype)
    for k in reversed(range(n_terms)):
        of_lgamma = of_lgamma * inverse**2 + _SERIES[k] / (2 * k + 1)
        of_digamma = of_digamma * inverse**2 + _SERIES[k]
    return of_lgamma * inverse, (of_digamma * inverse + 0.5) * inverse


def _inverses(values: list[Array], scale: Array) -> list[Array]:
    """`1 / value` for each, from one division: XLA writes every shared quotient out to memory.

    `scale` brings the values near 1, so that their product does not overflow.
    """
    scaled = [value * scale for value in values]
    joint = scale / math.prod(scaled)
    return [joint * math.prod(scaled[:k] + scaled[k + 1 :]) for k in range(len(values))]


def _value_and_gradients(
    x: Array, mu: Array, theta: Array, gate_logits: Array | None = None
) -> tuple[Array, list[Array]]:
    # The series is accurate only above a few units, so a recurrence shifts its arguments there.
    shift, n_terms = (10, 6) if x.dtype == jnp.float64 else (2, 3)
    a, b, c = x + theta + shift, theta + shift, x + 1 + shift
    c_root = jax.lax.rsqrt(c)
    inverses = _inverses([x + theta + k for k in range(shift + 1)], 1 / b)
    lgamma_a, digamma_a = _stirling_tails(inverses[shift], n_terms)
    lgamma_b, digamma_b = _stirling_tails(1 / b, n_terms)
    lgamma_c, _ = _stirling_tails(c_root**2, n_terms)
    log_a_over_b = log1p(x * (1 / b))
    digamma_difference = log_a_over_b + digamma_b - digamma_a
    recurrence = c_root
    for k, inverse in enumerate(inverses[:shift]):
        recurrence *= (theta + k) * inverse * (x + 1 + k) * c_root**2
        digamma_difference += x * inverse * (1 / (theta + k))

    # log NB(x) = log_p0 + log_odds + log(recurrence)
    log_growth = log1p(mu * (1 / theta))
    log_p0 = -theta * log_growth
    log_odds = (
        (b - 0.5) * log_a_over_b
        + x * jnp.log(a * c_root**2 * (mu / (mu + theta)))
        + (lgamma_a - lgamma_b - lgamma_c)
        + (shift + 1 - math.log(2 * math.pi) / 2)
    )

    if gate_logits is None:
        sampled, by_gate = jnp.ones((), x.dtype), []
        value = log_p0 + jnp.where(x > 0, log_odds + jnp.log(recurrence), 0)
    else:
        # The chance that the gate let the count through: before seeing it, and after.
        passed = jax.nn.sigmoid(-gate_logits)
        sampled = jnp.where(x > 0, 1, jax.nn.sigmoid(log_p0 - gate_logits))
        by_gate = [passed - sampled]
        # softplus(t) = max(t, 0) - log(max(sigmoid(t), sigmoid(-t))), so one logarithm serves all.
        odds = jnp.where(x > 0, recurrence, 1 / jnp.maximum(sampled, 1 - sampled))
        value = (
            jnp.where(x > 0, log_p0 + log_odds, jnp.maximum(gate_logits, log_p0))
            - jnp.maximum(gate_logits, 0)
            + jnp.log(odds * jnp.maximum(passed, 1 - passed))
        )

    excess = (x - sampled * mu) / (mu + theta)
    by_mu = (x / jnp.where(x > 0, mu, 1) - sampled) * theta / (mu + theta)
    by_theta = digamma_difference - sampled * log_growth - excess
    return value, [by_mu, by_theta, *by_gate]


@jax.custom_jvp
def negative_binomial(x: Array, mu: Array, theta: Array, gate_logits: Array | None = None) -> Array:
    """Log-probability of `x`, zero-inflated if `gate_logits` is given. No gradient in `x`."""
    return _value_and_gradients(x, mu, theta, gate_logits)[0]


@negative_binomial.defjvp
def _negative_binomial_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    value, gradients = _value_and_gradients(*primals)
    return value, sum(g * t for g, t in zip(gradients, tangents[1:], strict=False))
