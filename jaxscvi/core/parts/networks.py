"""The layers that the encoder, the decoder and scANVI's networks are made of."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
from jax import Array

from jaxscvi.compiler.hashed_noise import dropout, fan_in_uniform
from jaxscvi.compiler.products import quick_dot
from jaxscvi.core.config import Config

# Covariate weights learn this many times faster, so that they, and not z, take up batch effects.
COVARIATE_SPEED = 10.0
# What scvi-tools adds to the variance of each posterior.
LEAST_VARIANCE = 1e-4


def wide_layer(config: Config, train: bool) -> Callable[..., nn.Dense]:
    """`nn.Dense`, for a layer that may have a weight for each gene."""
    return partial(nn.Dense, dot_general=quick_dot if train and config.bfloat16_training else None)


class HiddenLayers(nn.Module):
    """Dense, normalisation, ReLU and dropout, `n_layers` times, given the covariates."""

    config: Config
    network: str

    @nn.compact
    def __call__(self, h: Array, covariates: Array | None, train: bool) -> Array:
        config = self.config
        rate = config.dropout_rate if self.network == "encoder" else config.decoder_dropout_rate
        for i in range(config.layers_of(self.network)):
            batch_norm = config.use_batch_norm in (self.network, "both")
            dense = wide_layer(config, train)(
                config.n_hidden, not batch_norm, kernel_init=fan_in_uniform(1), name=f"dense_{i}"
            )
            is_skipped = config.skip_connections and i > 0
            # A skipped layer starts small, so a deep network starts as a shallow one.
            scale = nn.initializers.constant(0.1 if is_skipped else 1)
            skipped, h = h, dense(h)
            if covariates is not None and (i == 0 or config.deeply_inject_covariates):
                shape = (covariates.shape[1], config.n_hidden)
                kernel = self.param(f"covariates_{i}", fan_in_uniform(0.1), shape)
                h += COVARIATE_SPEED * covariates @ kernel
            if batch_norm:
                norm = partial(nn.BatchNorm, momentum=0.9, epsilon=1e-3, scale_init=scale)
                # A query's own statistics would hide from the reference how its cells differ.
                h = norm(not train or bool(config.earlier_levels), name=f"batch_norm_{i}")(h)
            if config.use_layer_norm in (self.network, "both"):
                h = nn.LayerNorm(epsilon=1e-5, scale_init=scale, name=f"layer_norm_{i}")(h)
            h = nn.relu(h)
            if train and rate:
                h = dropout(self.make_rng("dropout"), h, rate)
            if is_skipped:
                h += skipped
        return h


class Network(nn.Module):
    """Hidden layers and a linear head."""

    config: Config
    network: str
    n_outputs: int

    @nn.compact
    def __call__(self, h: Array, covariates: Array | None, train: bool) -> Array:
        h = HiddenLayers(self.config, self.network, name="hidden")(h, covariates, train)
        return nn.Dense(self.n_outputs, kernel_init=fan_in_uniform(0.3), name="head")(h)
