"""The negative binomial, with and without zero inflation."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import promote_shapes, validate_sample

from jaxscvi.compiler.hashed_noise import uniform
from jaxscvi.distributions import log_pmf
from jaxscvi.distributions.sampling import GATE_STREAM, gamma_poisson


def _floats(*values: ArrayLike) -> list[Array]:
    dtype = jnp.promote_types(jnp.result_type(*values, float), jnp.float32)
    return [jnp.asarray(value, dtype) for value in values]


class NegativeBinomial(Distribution):
    """The negative binomial, by its mean and inverse dispersion.

    Parameters
    ----------
    mu
        The mean. Its shape broadcasts with that of `theta`.
    theta
        The inverse dispersion: the variance is ``mu + mu**2 / theta``.
    validate_args
        As in NumPyro. Pass False to score fractional counts.

    Examples
    --------
    >>> from jaxscvi.distributions import NegativeBinomial
    >>> print(NegativeBinomial(mu=4.0, theta=2.0).variance)
    12.0
    """

    arg_constraints = {"mu": constraints.nonnegative, "theta": constraints.positive}
    support = constraints.nonnegative_integer

    def __init__(
        self, mu: ArrayLike, theta: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        self.mu, self.theta = promote_shapes(*_floats(mu, theta))
        shape = jnp.broadcast_shapes(self.mu.shape, self.theta.shape)
        super().__init__(batch_shape=shape, validate_args=validate_args)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        """The log-probability of each count, in the broadcast shape."""
        return log_pmf.negative_binomial(*_floats(value, self.mu, self.theta))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw counts of shape ``sample_shape + batch_shape``."""
        return gamma_poisson(key, self.mu, self.theta, self.shape(sample_shape))

    @property
    def mean(self) -> Array:
        """`mu`, in the batch shape."""
        return jnp.broadcast_to(self.mu, self.batch_shape)

    @property
    def variance(self) -> Array:
        """``mu + mu**2 / theta``, in the batch shape."""
        return self.mean * (1 + self.mu / self.theta)


class ZINB(Distribution):
    """A negative binomial whose draws a gate may force to zero.

    Parameters
    ----------
    mu
        The mean of the negative binomial, before the gate. The three shapes broadcast.
    theta
        The inverse dispersion of the negative binomial.
    gate_logits
        The log-odds of a forced zero.
    validate_args
        As in NumPyro. Pass False to score fractional counts.

    Examples
    --------
    Half of these counts are forced to zero, and a ninth of the rest are zero by sampling:

    >>> import jax.numpy as jnp
    >>> from jaxscvi.distributions import ZINB
    >>> counts = ZINB(mu=4.0, theta=2.0, gate_logits=0.0)
    >>> print(f"{jnp.exp(counts.log_prob(0)):.3f}")
    0.556
    """

    arg_constraints = {
        "mu": constraints.nonnegative,
        "theta": constraints.positive,
        "gate_logits": constraints.real,
    }
    support = constraints.nonnegative_integer

    def __init__(
        self,
        mu: ArrayLike,
        theta: ArrayLike,
        gate_logits: ArrayLike,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.mu, self.theta, self.gate_logits = promote_shapes(*_floats(mu, theta, gate_logits))
        shape = jnp.broadcast_shapes(self.mu.shape, self.theta.shape, self.gate_logits.shape)
        super().__init__(batch_shape=shape, validate_args=validate_args)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        """The log-probability of each count, in the broadcast shape."""
        return log_pmf.negative_binomial(*_floats(value, self.mu, self.theta, self.gate_logits))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw counts of shape ``sample_shape + batch_shape``."""
        is_forced = uniform(key, shape := self.shape(sample_shape), GATE_STREAM) < self.gate
        return jnp.where(is_forced, 0, gamma_poisson(key, self.mu, self.theta, shape))

    @property
    def gate(self) -> Array:
        """The probability of a forced zero, in the batch shape."""
        return jnp.broadcast_to(jax.nn.sigmoid(self.gate_logits), self.batch_shape)

    @property
    def base_dist(self) -> NegativeBinomial:
        """The counts before the gate, named as in NumPyro's zero-inflated distributions."""
        return NegativeBinomial(self.mu, self.theta, validate_args=False)

    @property
    def mean(self) -> Array:
        """``(1 - gate) * mu``, in the batch shape."""
        return jnp.broadcast_to(jax.nn.sigmoid(-self.gate_logits) * self.mu, self.batch_shape)

    @property
    def variance(self) -> Array:
        """The variance, gate included, in the batch shape."""
        return self.mean * (1 + self.mu * (self.gate + 1 / self.theta))
