"""The networks of a totalVI that scvi-tools saved. They follow its `Config.totalvi_version`."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxscvi.compiler.cpu_forms import exact_product
from jaxscvi.core.cells import Cells, measured_counts
from jaxscvi.core.config import Config
from jaxscvi.core.parts.context import Context
from jaxscvi.core.parts.decoder import Decoder
from jaxscvi.core.parts.modality import Distributions
from jaxscvi.core.parts.networks import HiddenLayers
from jaxscvi.core.parts.protein import BACKGROUND, Protein, normal
from jaxscvi.core.parts.rna import LATENT_SPACES
from jaxscvi.core.posterior import Posterior


def _encoder_input(config: Config, counts: Array) -> Array:
    if config.totalvi_version >= (1, 3, 1):
        counts /= 1 + counts.mean(axis=1, keepdims=True)
    return jnp.log1p(counts) if config.log_variational else counts


def gene_features(config: Config, cells: Cells, *_: Any) -> Array:
    """What its encoder sees of the RNA."""
    return _encoder_input(config, measured_counts(cells))


class ScviToolsGeneDecoder(Decoder):
    """`rho` and the gate each have hidden layers of their own, and see `z` beside them."""

    def states(self, z: Array, covariates: Array, train: bool) -> tuple[Array, Array]:
        def state(name: str) -> Array:
            h = HiddenLayers(self.config, "decoder", name=name)(z, covariates, train)
            return jnp.hstack([h, z])

        has_gate = self.config.gene_likelihood == "zinb"
        return state("hidden"), state("gate_hidden") if has_gate else z


class _Network(nn.Module):
    config: Config
    n_outputs: int

    @nn.compact
    def __call__(self, z: Array, context: Context) -> Array:
        z, covariates = LATENT_SPACES[self.config.latent_distribution](z), context.covariates
        h = HiddenLayers(self.config, "decoder", name="hidden")(z, covariates, context.train)
        return nn.Dense(self.n_outputs, name="head")(jnp.hstack([h, z, covariates]))


class ScviToolsProtein(Protein):
    """The paper's model, in which each protein of a cell has a latent background of its own."""

    def setup(self) -> None:
        config, n_proteins, zeros = self.config, self.config.n_proteins, nn.initializers.zeros
        self.of_background = _Network(config, 2 * n_proteins)
        self.of_lift, self.of_logits = _Network(config, n_proteins), _Network(config, n_proteins)
        self.log_theta = self.param("log_theta", zeros, (n_proteins,))
        # The prior's mean and log-scale, and the log-efficiency.
        self.by_batch = self.param("by_batch", zeros, (3, config.reference_levels[0], n_proteins))

    def features(self, cells: Cells, context: Context) -> Array:
        features = _encoder_input(self.config, jnp.asarray(self.observed(cells), float))
        return self.mask(cells, 2) * context.adapt("protein_features", features)

    def priors(self, z: Array, cells: Cells, context: Context) -> Distributions:
        """For a protein that was not measured it is the posterior, which then costs no KL."""
        loc, scale = self.latent_given(z, context._replace(train=False))
        loc = jnp.where(seen := self.mask(cells, 2), self._row(0, context), loc)
        return {BACKGROUND: normal(loc, jnp.where(seen, jnp.exp(self._row(1, context)), scale))}

    def posteriors(self, q: Posterior, z: Array, cells: Cells, context: Context) -> Distributions:
        return {BACKGROUND: normal(*self.latent_given(z, context))}

    def latent_given(self, z: Array, context: Context) -> tuple[Array, Array]:
        loc, scale = jnp.split(self.of_background(z, context), 2, axis=1)
        positive: Callable = nn.softplus if self.config.totalvi_version >= (1, 2) else jnp.exp
        return loc, positive(scale) + 1e-8

    def background(self, latent: Array, z: Array, context: Context) -> Array:
        return jnp.exp(context.adapt("background", latent))

    def foreground(self, z: Array, context: Context) -> tuple[Array, Array]:
        excess = nn.relu(self.of_lift(z, context))
        excess *= jnp.exp(context.adapt("lift", 0 * excess))
        return 1 + excess, -self.of_logits(z, context)

    def efficiency(self, context: Context) -> Array:
        return jnp.exp(self._row(2, context))

    def theta(self) -> Array:
        return jnp.exp(self.log_theta)

    def _row(self, table: int, context: Context) -> Array:
        return exact_product(context.covariates[:, : context.n_batches], self.by_batch[table])
