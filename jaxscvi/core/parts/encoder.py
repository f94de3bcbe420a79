"""From what the modalities show of a cell to its posterior."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxscvi.compiler.hashed_noise import fan_in_uniform
from jaxscvi.core.cells import Cells
from jaxscvi.core.config import Config
from jaxscvi.core.parts.context import Context
from jaxscvi.core.parts.libraries import Library
from jaxscvi.core.parts.networks import LEAST_VARIANCE, HiddenLayers, Network
from jaxscvi.core.posterior import Posterior

# The log-variance that each `var_activation` makes of a network's output.
_LOG_VARIANCES: dict[str, Callable[[Array], Array]] = {
    "exp": jnp.asarray,
    "softplus": lambda out: jnp.log(nn.softplus(jnp.maximum(out, -30))),
}


@dataclass(frozen=True)
class Inference:
    """`q(z, l | x, s)`: a `network` gives the numbers, and a `family` says what they mean."""

    network: nn.Module
    library: Library
    family: Callable[..., Posterior]
    n_latent: int

    def __call__(self, features: Array, cells: Cells, context: Context) -> Posterior:
        covariates = context.network_covariates
        mean, log_variance, *more = self.network(features, covariates, context.train)
        if mean.shape != (features.shape[0], self.n_latent + 1):
            raise ValueError(f"The encoder must give n_latent + 1 columns, not shape {mean.shape}.")
        depth = self.library.depth(cells, context.statistics)
        library = self.library.posterior(mean[:, -1], log_variance[:, -1], depth)
        q = self.family(mean[:, :-1], jnp.exp(log_variance[:, :-1] / 2), *library, *more)
        if q.z.event_shape != (self.n_latent,):
            raise ValueError(
                f"The posterior's z needs event shape ({self.n_latent},): use to_event."
            )
        return q


class Encoder(nn.Module):
    """From standardised log counts (cells, genes) to two arrays of shape (cells, n_latent + 1).

    They are the posterior's mean and log-variance. The last column of each corrects the library.
    """

    config: Config

    @nn.compact
    def __call__(self, features: Array, covariates: Array, train: bool) -> tuple[Array, Array]:
        config = self.config
        seen = covariates if config.encode_covariates else None
        h = HiddenLayers(config, "encoder", name="hidden")(features, seen, train)
        out = nn.Dense(2 * (config.n_latent + 1), kernel_init=fan_in_uniform(0.3), name="head")(h)
        mean, log_variance = jnp.split(out, 2, axis=-1)
        # A posterior that starts narrow lets the decoder find a use for z at once.
        return mean, _LOG_VARIANCES[config.var_activation](log_variance - 2)


class ScviToolsEncoder(nn.Module):
    """`Encoder` as scvi-tools has it. Its last column is the library's posterior itself."""

    config: Config

    @nn.compact
    def __call__(self, features: Array, covariates: Array, train: bool) -> tuple[Array, Array]:
        config = self.config
        seen = covariates if config.encode_covariates else None
        z = Network(config, "encoder", 2 * config.n_latent, name="z")(features, seen, train)
        library = jnp.zeros((z.shape[0], 2))
        if config.library == "latent":
            network = Network(replace(config, n_layers=1), "encoder", 2, name="library")
            library = network(features, seen, train)
        halves = zip(jnp.split(z, 2, axis=1), jnp.split(library, 2, axis=1), strict=True)
        mean, log_variance = map(jnp.hstack, halves)
        log_variance = _LOG_VARIANCES[config.var_activation](log_variance)
        return mean, jnp.logaddexp(log_variance, jnp.log(LEAST_VARIANCE))
