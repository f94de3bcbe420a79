"""Log-probabilities of counts, with their gradients in closed form.

These run once per cell and gene on every training step, so they are written for speed: the value
and the gradients share their logarithms. Stirling's series stands in for `lgamma` and `digamma`.
It is several times cheaper, and it lets the large terms of the three `lgamma`s cancel on paper
instead of in floating point.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxscvi.compiler.cpu_forms import log, log1p

# B(2k) / 2k for the Bernoulli numbers B(2), B(4), ...
_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760)


def _lgamma_tail(y: Array, n_terms: int) -> Array:
    """What the series adds to `lgamma(1 / y)`."""
    return _even_powers(y, [term / (2 * k + 1) for k, term in enumerate(_SERIES[:n_terms])]) * y


def _digamma_tail(y: Array, n_terms: int) -> Array:
    """What the series takes from `digamma(1 / y)`."""
    return (_even_powers(y, _SERIES[:n_terms]) * y + 0.5) * y


def _even_powers(y: Array, coefficients: Sequence[float]) -> Array | float:
    first, *rest = coefficients
    return first + y**2 * _even_powers(y, rest) if rest else first


def _value_and_gradients(
    x: Array, mu: Array, theta: Array, gate_logits: Array | None = None
) -> tuple[Array, list[Array]]:
    # The series is accurate only above a few units, so a recurrence shifts its arguments there.
    shift, n_terms = (10, 6) if x.dtype == jnp.float64 else (2, 3)
    a, b, c = x + theta + shift, theta + shift, x + 1 + shift
    log_a_over_b = log1p(x * (1 / b))
    # XLA writes a quotient out to memory if the value and a gradient share it. That costs more than
    # dividing twice, so each has its own form of 1 / a, and of the recurrence.
    digamma_difference = log_a_over_b + _digamma_tail(1 / b, n_terms)
    digamma_difference -= _digamma_tail(jax.lax.rsqrt(a) ** 2, n_terms)
    digamma_difference += sum(x * (1 / (theta + k)) / (x + theta + k) for k in range(shift))
    c_root = jax.lax.rsqrt(c)
    recurrence = c_root * math.prod(
        (x + 1 + k) * c_root**2 * (theta + k) / (x + theta + k) for k in range(shift)
    )

    # log NB(x) = log_p0 + log_odds + log(recurrence)
    log_growth = log1p(mu * (1 / theta))
    log_p0 = -theta * log_growth
    tail_a, tail_b, tail_c = (_lgamma_tail(y, n_terms) for y in (1 / a, 1 / b, c_root**2))
    log_odds = (
        (b - 0.5) * log_a_over_b
        + x * log(a * c_root**2 * (mu / (mu + theta)))
        + (tail_a - tail_b - tail_c)
        + (shift + 1 - math.log(2 * math.pi) / 2)
    )

    if gate_logits is None:
        sampled, by_gate = jnp.ones((), x.dtype), []
        value = log_p0 + jnp.where(x > 0, log_odds + log(recurrence), 0)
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
            + log(odds * jnp.maximum(passed, 1 - passed))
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
