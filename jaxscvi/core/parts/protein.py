"""Surface proteins, after totalVI (Gayoso et al. 2021): each count is background or foreground."""

from itertools import accumulate

import flax.linen as nn
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from jaxscvi.compiler.cpu_forms import exact_product
from jaxscvi.compiler.hashed_noise import dropout, uniform
from jaxscvi.core.cells import Cells
from jaxscvi.core.config import Config
from jaxscvi.core.parts.context import Context
from jaxscvi.core.parts.modality import Distributions, Draws, Modality
from jaxscvi.core.parts.networks import HiddenLayers
from jaxscvi.core.parts.rna import LATENT_SPACES
from jaxscvi.core.posterior import Posterior
from jaxscvi.distributions import NegativeBinomial

PROTEIN, BACKGROUND = "protein", "log_background"
LEAST_LIFT = 2.0  # A foreground any nearer to the background would be fitted to its noise.
# The encoder sees this share of the training cells without their proteins. It so learns to impute
# them, and to give cells the same place with and without them.
_HIDDEN_SHARE = 0.5
_SPEED = 3.0  # Proteins span wider ranges than a layer's usual rate would reach.


class Protein(Modality):
    """Counts of shape (cells, proteins). One latent scales all the proteins of a cell."""

    config: Config

    def setup(self) -> None:
        n_proteins, zeros = self.config.n_proteins, nn.initializers.zeros
        self.hidden = HiddenLayers(self.config, "decoder")
        self.head = nn.Dense(3 * n_proteins, kernel_init=zeros)
        self.prior_head = nn.Dense(1, kernel_init=zeros)
        self.posterior_head = nn.Dense(2, kernel_init=zeros)
        self.log_spread = self.param("log_spread", zeros, ())
        self.level, self.log_theta = self.param("levels", zeros, (2, n_proteins))
        self.effects = self.param("effects", zeros, (2, self.config.n_covariates, n_proteins))

    def features(self, cells: Cells, context: Context) -> Array:
        known = context.statistics[PROTEIN]
        scaled = self._logs(cells) - known["feature_mean"] - self._batch_effect(context)
        scaled *= known["feature_scale"]
        features, seen = context.adapt("protein_features", scaled), self.mask(cells, 2)
        if context.train:
            seen &= uniform(self.make_rng("dropout"), (len(seen), 1)) > _HIDDEN_SHARE
            features = dropout(self.make_rng("dropout"), features, self.config.input_dropout_rate)
        return jnp.where(seen, features, 0)

    def priors(self, z: Array, cells: Cells, context: Context) -> Distributions:
        return {BACKGROUND: normal(*self.latent_given(z, context))}

    def posteriors(self, q: Posterior, z: Array, cells: Cells, context: Context) -> Distributions:
        """It sees how far the counts lie above what `z` expects, which suits any panel."""
        (loc, scale), seen = self.latent_given(z, context), self.mask(cells, 2)
        mu, (lift, logits) = self.background(loc, z, context), self.foreground(z, context)
        expected = jnp.log1p(mu) + nn.sigmoid(logits) * jnp.log((1 + mu * lift) / (1 + mu))
        n_seen = seen.sum(axis=1, keepdims=True)
        excess = seen * (self._logs(cells) - expected) / jnp.maximum(n_seen, 1)
        learned = self.posterior_head(jnp.hstack([_SPEED * excess, z / _SPEED])) * (n_seen > 0)
        loc += learned[:, :1] + excess.sum(axis=1, keepdims=True) / 2
        return {BACKGROUND: normal(loc, scale * jnp.exp(learned[:, 1:]) / jnp.sqrt(1 + n_seen / 3))}

    def distribution(self, draws: Draws, cells: Cells, context: Context) -> dist.Distribution:
        mu = self.background(draws[BACKGROUND], draws["z"], context) * self.efficiency(context)
        (lift, logits), theta = self.foreground(draws["z"], context), self.theta()
        shares = dist.Categorical(logits=jnp.stack([0 * logits, logits], -1), validate_args=False)
        parts = [NegativeBinomial(mean, theta, validate_args=False) for mean in (mu, mu * lift)]
        return dist.MixtureGeneral(shares, parts, validate_args=False)

    def latent_given(self, z: Array, context: Context) -> tuple[Array, Array]:
        """The mean and scale of the latent, given `z` alone."""
        # A prior that starts narrow makes `z` explain all that it can, which imputation needs.
        return self.prior_head(z / _SPEED), 0.1 * jnp.exp(self.log_spread)

    def background(self, latent: Array, z: Array, context: Context) -> Array:
        """The mean count of a cell that lacks the protein: shape (cells, proteins)."""
        level = context.statistics[PROTEIN]["log_background"] + _SPEED * self.level
        # Some types bind an antibody unspecifically. Up to the least lift, that is background.
        level += jnp.log(LEAST_LIFT) * jnp.tanh(self._decoded(z, context)[2] / _SPEED)
        return jnp.exp(latent + level + self._batch_effect(context))

    def foreground(self, z: Array, context: Context) -> tuple[Array, Array]:
        """How many times the background a cell that has the protein shows, and the log-odds."""
        start, (log_lift, logits, _) = context.statistics[PROTEIN], self._decoded(z, context)
        log_lift += start["log_lift"] + self._effect("lift", self.effects[1], context)
        return LEAST_LIFT + jnp.exp(log_lift), logits + start["logits"]

    def efficiency(self, context: Context) -> Array:
        """A factor of each batch that denoised values leave out. Only scvi-tools' has one."""
        return jnp.ones(())

    def theta(self) -> Array:
        return jnp.exp(3 + _SPEED * self.log_theta)

    def _decoded(self, z: Array, context: Context) -> list[Array]:
        h = self.hidden(LATENT_SPACES[self.config.latent_distribution](z), None, context.train)
        return jnp.split(self.head(_SPEED * h), 3, axis=1)

    def _logs(self, cells: Cells) -> Array:
        return jnp.log1p(jnp.asarray(self.observed(cells)))

    def _batch_effect(self, context: Context) -> Array:
        start = context.statistics[PROTEIN]["batch_effects"]
        return self._effect("background", start + self.effects[0], context)

    def _effect(self, name: str, table: Array, context: Context) -> Array:
        """That of the covariates. A level that did not measure a protein gets the average one's."""
        ends = list(accumulate(self.config.reference_levels))
        *by_level, by_number = jnp.split(table * context.learning_speeds[:, None], ends)
        shares = jnp.split(context.statistics[PROTEIN]["level_shares"], ends)
        rows = [(x - (s * x).sum(axis=0)) * (s > 0) for x, s in zip(by_level, shares, strict=False)]
        effect = exact_product(context.covariates, jnp.vstack([*rows, by_number]))
        return context.adapt(name, effect)


def normal(loc: Array, scale: Array) -> dist.Distribution:
    """With a row for each cell."""
    return dist.Normal(loc, scale, validate_args=False).to_event(1)
