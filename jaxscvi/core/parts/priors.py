"""Priors on `z`. scANVI's is in `label_prior`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import flax.linen as nn
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from jaxscvi.compiler.hashed_noise import fan_in_uniform
from jaxscvi.core.cells import Cells
from jaxscvi.support.messages import those_named_by

# The means of a mixture learn this many times faster, to keep up with the encoder.
_MEAN_SPEED = 5.0


@runtime_checkable
class Prior(Protocol):
    """What the model asks of a prior. It sees the cells, so it can depend on a label or a donor."""

    def distribution(self, cells: Cells) -> dist.Distribution:
        """`p(z)`, with event shape (n_latent,), as NumPyro needs it."""

    def kl(
        self, key: Array, q: dist.Distribution, z: Array, cells: Cells, train: bool
    ) -> tuple[Array, Array | float]:
        """`KL(q || p)` or a bound on it, given a draw `z`; and any loss on labels: (cells,)."""

    def log_prob(self, key: Array, z: Array, cells: Cells) -> Array:
        """`log p(z)`, or the logarithm of an unbiased estimate of `p(z)`: shape (cells,)."""

    def sample(self, key: Array, n_cells: int, cells: Cells) -> Array:
        """Draw `z`, of shape (cells, n_latent)."""


@runtime_checkable
class HierarchicalPrior(Protocol):
    """A prior with latents above `z`. For NumPyro, it calls `sample` on each of them."""

    def sample_parents(self, sample: Callable[..., Array], cells: Cells) -> dist.Distribution:
        """Draw them from their priors, and return `p(z)` given them."""

    def infer_parents(self, sample: Callable[..., Array], z: Array, cells: Cells) -> None:
        """Draw them from their posteriors."""


@dataclass(frozen=True)
class DistributionPrior:
    """The `Prior` of a Flax module that returns a distribution, and may ask for the `cells`."""

    module: nn.Module
    n_latent: int

    def distribution(self, cells: Cells) -> dist.Distribution:
        prior = self.module(**those_named_by(self.module, cells=cells))
        if prior.event_shape != (self.n_latent,) or len(prior.batch_shape) > 1:
            raise ValueError(
                f"The prior needs event shape ({self.n_latent},), as .to_event(1) gives, and at "
                f"most a row per cell. It has {prior.event_shape} and {prior.batch_shape}."
            )
        return prior

    def kl(
        self, key: Array, q: dist.Distribution, z: Array, cells: Cells, train: bool
    ) -> tuple[Array, float]:
        return kl_divergence(q, self.distribution(cells), z), 0.0

    def log_prob(self, key: Array, z: Array, cells: Cells) -> Array:
        return self.distribution(cells).log_prob(z)

    def sample(self, key: Array, n_cells: int, cells: Cells) -> Array:
        return self.distribution(cells).expand((n_cells,)).sample(key)


class StandardNormal(nn.Module):
    """The paper's prior on `z`: a distribution with event shape (n_latent,)."""

    n_latent: int

    def __call__(self) -> dist.Distribution:
        return dist.Normal(jnp.zeros(self.n_latent), 1.0).to_event(1)


class NormalMixture(nn.Module):
    """A learned mixture of normals of variance 1, which all batches share.

    Cell types can then lie apart at little cost in KL, where one normal would press them together.
    With learned variances, a normal that two rare types share would shrink until they merged.
    """

    n_latent: int
    n_components: int

    @nn.compact
    def __call__(self) -> dist.Distribution:
        shape, zeros = (self.n_components, self.n_latent), nn.initializers.zeros
        spread = fan_in_uniform(0.5 * self.n_components**0.5 / _MEAN_SPEED)
        means = _MEAN_SPEED * self.param("means", spread, shape)
        shares = dist.Categorical(logits=self.param("logits", zeros, shape[:1], jnp.float32))
        components = dist.Normal(means, 1.0, validate_args=False).to_event(1)
        return dist.MixtureSameFamily(shares, components, validate_args=False)


def kl_divergence(q: dist.Distribution, p: dist.Distribution, draw: Array) -> Array:
    """`KL(q || p)` in closed form, or else its estimate from one `draw` of `q`."""
    if type(q) is type(p) is dist.LogNormal:
        return dist.kl_divergence(q.base_dist, p.base_dist)
    try:
        return dist.kl_divergence(q, p)
    except NotImplementedError:
        return q.log_prob(draw) - p.log_prob(draw)
