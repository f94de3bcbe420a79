"""The distributions of a count, `p(x | z, l, s)`. A new one is a row of `LIKELIHOODS`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpyro.distributions as dist
from jax import Array

from jaxscvi.distributions import ZINB, NegativeBinomial


class Likelihood(NamedTuple):
    """A function ``(mu, theta, gate_logits) -> Distribution``, and which of those are learned."""

    distribution: Callable[[Array, Array, Array], dist.Distribution]
    has_dispersion: bool = False
    has_gate: bool = False


# Validation is off, so that fractional counts are scored too.
LIKELIHOODS = {
    "zinb": Likelihood(partial(ZINB, validate_args=False), has_dispersion=True, has_gate=True),
    "nb": Likelihood(
        lambda mu, theta, _: NegativeBinomial(mu, theta, validate_args=False), has_dispersion=True
    ),
    "poisson": Likelihood(lambda mu, *_: dist.Poisson(mu, validate_args=False)),
    "normal": Likelihood(
        lambda mu, theta, _: dist.Normal(mu, theta, validate_args=False), has_dispersion=True
    ),
}
