"""The default encoder, decoder and prior. Any Flax module with the same call can stand in."""

from dataclasses import replace

import flax.linen as nn
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from jaxscvi.compiler.hashed_noise import dropout, fan_in_uniform
from jaxscvi.core.config import Config

# Covariate weights learn this many times faster, so that they, and not z, take up batch effects.
COVARIATE_GAIN = 10.0
# The gate learns slowly, so that differences between cells go into rho, where they are reported.
GATE_GAIN = 0.15
# What scvi-tools adds to the variance of each posterior.
LEAST_VARIANCE = 1e-4


class HiddenLayers(nn.Module):
    """Dense, normalisation, ReLU and dropout, `n_layers` times. Each layer sees the covariates."""

    config: Config
    network: str

    @nn.compact
    def __call__(self, h: Array, covariates: Array | None, train: bool) -> Array:
        config = self.config
        for i in range(config.n_layers):
            batch_norm = config.use_batch_norm in (self.network, "both")
            dense = nn.Dense(
                config.n_hidden, not batch_norm, kernel_init=fan_in_uniform(1), name=f"dense_{i}"
            )
            h = dense(h)
            if covariates is not None:
                shape = (covariates.shape[1], config.n_hidden)
                kernel = self.param(f"covariates_{i}", fan_in_uniform(0.1), shape)
                h += COVARIATE_GAIN * covariates @ kernel
            if batch_norm:
                h = nn.BatchNorm(not train, momentum=0.9, epsilon=1e-3, name=f"batch_norm_{i}")(h)
            if config.use_layer_norm in (self.network, "both"):
                h = nn.LayerNorm(epsilon=1e-5, name=f"layer_norm_{i}")(h)
            h = nn.relu(h)
            if train and self.network == "encoder" and config.dropout_rate:
                h = dropout(self.make_rng("dropout"), h, config.dropout_rate)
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
        return mean, log_variance - 2


class ScviToolsEncoder(nn.Module):
    """`Encoder` as scvi-tools has it. Its last column is the library's posterior itself."""

    config: Config

    @nn.compact
    def __call__(self, features: Array, covariates: Array, train: bool) -> tuple[Array, Array]:
        config = self.config
        seen = covariates if config.encode_covariates else None
        z = Network(config, "encoder", 2 * config.n_latent, name="z")(features, seen, train)
        library = jnp.zeros((len(z), 2))
        if config.library == "latent":
            network = Network(replace(config, n_layers=1), "encoder", 2, name="library")
            library = network(features, seen, train)
        mean, log_variance = (
            jnp.concatenate(parts, axis=1)
            for parts in zip(jnp.split(z, 2, axis=1), jnp.split(library, 2, axis=1), strict=True)
        )
        return mean, jnp.logaddexp(log_variance, jnp.log(LEAST_VARIANCE))


class Decoder(nn.Module):
    """From `z` (cells, n_latent) to two arrays of shape (cells, genes).

    They are the logits of `rho` and of the gate, as departures from each batch's baseline.
    """

    config: Config

    @nn.compact
    def __call__(self, z: Array, covariates: Array, train: bool) -> tuple[Array, Array | float]:
        config = self.config
        h = HiddenLayers(config, "decoder", name="hidden")(z, covariates, train)
        logits = nn.Dense(config.n_genes, False, kernel_init=fan_in_uniform(0.1), name="rho")(h)
        if config.gene_likelihood != "zinb":
            return logits, 0.0
        gate = nn.Dense(config.n_genes, False, kernel_init=nn.initializers.zeros, name="gate")
        return logits, gate(GATE_GAIN * h)


class StandardNormal(nn.Module):
    """The paper's prior on `z`: a distribution with event shape (n_latent,)."""

    n_latent: int

    def __call__(self) -> dist.Distribution:
        return dist.Normal(jnp.zeros(self.n_latent), 1.0).to_event(1)
