"""The scVI model as one Flax module, and its evidence lower bound."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from jaxscvi.core.cells import Cells, covariate_matrix
from jaxscvi.core.config import Config
from jaxscvi.core.networks import Decoder, Encoder, GeneOffsets, StandardNormal
from jaxscvi.core.noise import dropout
from jaxscvi.distributions import ZINB, NegativeBinomial

Variables = dict[str, Any]

# Training starts from mild overdispersion and an almost closed gate.
INITIAL_LOG_THETA = 1.5
INITIAL_GATE_LOGIT = -5.0


class Posterior(NamedTuple):
    """`q(z | x)`, of shape (cells, n_latent), and `q(log l | x)`, of shape (cells,): both normal.

    `library_scale` is zero unless the library is latent.
    """

    z_loc: Array
    z_scale: Array
    library_loc: Array
    library_scale: Array

    @property
    def z(self) -> dist.Distribution:
        """`q(z | x)` as a distribution."""
        return dist.Normal(self.z_loc, self.z_scale, validate_args=False).to_event(1)

    @property
    def library(self) -> dist.Distribution:
        """`q(l | x)` as a distribution."""
        return dist.LogNormal(self.library_loc, self.library_scale, validate_args=False)

    def sample(self, key: Array) -> tuple[Array, Array]:
        """One reparameterised draw of `z` and of `l`."""
        noise = jax.random.normal(key, (len(self.z_loc), self.z_loc.shape[1] + 1), self.z_loc.dtype)
        return self.z_loc + self.z_scale * noise[:, 1:], jnp.exp(
            self.library_loc + self.library_scale * noise[:, 0]
        )


class Decoded(NamedTuple):
    """`rho`, of shape (cells, genes), and an inverse dispersion and gate that broadcast to it."""

    rho: Array
    theta: Array
    gate_logits: Array


class ElboTerms(NamedTuple):
    """The parts of the ELBO, each of shape (cells,), and the posterior and `z` behind them."""

    reconstruction: Array
    kl_z: Array
    kl_library: Array
    posterior: Posterior
    z: Array

    @property
    def elbo(self) -> Array:
        """The evidence lower bound of each cell."""
        return self.reconstruction - self.kl_z - self.kl_library


class VAE(nn.Module):
    """scVI. It holds no arrays: those are the `variables` that `init` makes.

    Parameters
    ----------
    config
        Sizes and options.
    encoder, decoder, prior
        Flax modules to use in place of `Encoder`, `Decoder` and `StandardNormal`.
    likelihood
        A function ``(mu, theta, gate_logits) -> Distribution`` over (cells, genes), to use in
        place of `config.gene_likelihood`.
    """

    config: Config
    encoder: nn.Module | None = None
    decoder: nn.Module | None = None
    prior: nn.Module | None = None
    likelihood: Callable[[Array, Array, Array], dist.Distribution] | None = None

    if TYPE_CHECKING:
        apply: ClassVar[Callable[..., Any]]  # Flax's own annotation is a union of every use.

    def setup(self) -> None:
        """Make the parts that were not given."""
        config = self.config
        self.encoder_net = self.encoder or Encoder(config, name="encoder")
        self.decoder_net = self.decoder or Decoder(config, name="decoder")
        self.prior_net = self.prior or StandardNormal(config.n_latent, name="prior")
        self.rho_offsets, self.gate_offsets, self.log_theta = (
            GeneOffsets(config) for _ in range(3)
        )

    def __call__(self, key: Array, cells: Cells, train: bool = False) -> ElboTerms:
        """The ELBO's terms, from one reparameterised sample."""
        posterior = self.encode(cells, train)
        z, library = posterior.sample(key)
        counts = self.count_distribution(self.decode(z, cells, train), library)
        by_gene = counts.log_prob(cells.counts.astype(z.dtype))
        # A sum over genes, as a product: XLA would repeat a plain sum inside the mean over cells.
        reconstruction = jnp.matmul(by_gene, jnp.ones(self.config.n_genes), precision="highest")

        prior = self.z_prior()
        try:
            kl_z = dist.kl_divergence(posterior.z, prior)
        except NotImplementedError:  # A prior with no closed form gets a one-sample estimate.
            kl_z = posterior.z.log_prob(z) - prior.log_prob(z)
        kl_library = jnp.zeros_like(kl_z)
        if self.config.library == "latent":
            kl_library = dist.kl_divergence(
                posterior.library.base_dist, self.library_prior(cells).base_dist
            )
        return ElboTerms(reconstruction, kl_z, kl_library, posterior, z)

    def encode(self, cells: Cells, train: bool = False) -> Posterior:
        """The posterior of `z` and of the library."""
        config, depth = self.config, self.depth(cells)
        covariates = covariate_matrix(config, cells, len(cells.counts))
        features = jnp.log(1 + cells.counts * (self._statistic("typical_depth") / depth)[:, None])
        features = (features - self._statistic("feature_mean")) * self._statistic("feature_scale")
        if train and config.input_dropout_rate:
            features = dropout(self.make_rng("dropout"), features, config.input_dropout_rate)
        covariates *= self._statistic("covariate_gains")
        mean, log_variance = self.encoder_net(features, covariates, train)
        if mean.shape != (len(features), config.n_latent + 1):
            raise ValueError(f"The encoder must give n_latent + 1 columns, not shape {mean.shape}.")

        library_loc, library_scale = jnp.log(depth), jnp.zeros_like(depth)
        if config.library == "latent":
            # The total count all but fixes the library, so the encoder only corrects it.
            library_loc += 0.1 * mean[:, -1]
            library_scale = jnp.sqrt(1 / depth + 1e-3) * jnp.exp(0.1 * log_variance[:, -1])
        return Posterior(
            mean[:, :-1], jnp.exp(log_variance[:, :-1] / 2), library_loc, library_scale
        )

    def decode(self, z: Array, cells: Cells, train: bool = False) -> Decoded:
        """The likelihood's parameters at `z`, under the covariates of `cells`."""
        config = self.config
        covariates = covariate_matrix(config, cells, len(z))
        gains = self._statistic("covariate_gains")
        logits, gate_logits = self.decoder_net(z, covariates * gains, train)
        logits += self.rho_offsets(covariates, gains, self._statistic("log_shares"))
        rho = jax.nn.softmax(logits) if config.library_from_counts else jnp.exp(logits)
        if config.gene_likelihood == "zinb":
            gate_logits += self.gate_offsets(covariates, gains, INITIAL_GATE_LOGIT)
        else:
            gate_logits = jnp.array(-jnp.inf)
        if config.gene_likelihood == "poisson":
            return Decoded(rho, jnp.array(jnp.inf), gate_logits)
        batches = (
            covariates[:, : config.n_batches]
            if config.dispersion == "gene-batch"
            else jnp.ones((1, 1))
        )
        return Decoded(rho, jnp.exp(self.log_theta(batches, gains, INITIAL_LOG_THETA)), gate_logits)

    @nn.nowrap
    def count_distribution(self, decoded: Decoded, library: Array) -> dist.Distribution:
        """`p(x | z, l)`, with batch shape (cells, genes). It scores fractional counts too."""
        mu = library[:, None] * decoded.rho
        if self.likelihood is not None:
            return self.likelihood(mu, decoded.theta, decoded.gate_logits)
        match self.config.gene_likelihood:
            case "zinb":
                return ZINB(mu, decoded.theta, decoded.gate_logits, validate_args=False)
            case "nb":
                return NegativeBinomial(mu, decoded.theta, validate_args=False)
        return dist.Poisson(mu, validate_args=False)

    def z_prior(self) -> dist.Distribution:
        """`p(z)`, with event shape (n_latent,)."""
        return self.prior_net()

    def library_prior(self, cells: Cells) -> dist.LogNormal:
        """`p(l | batch)`, from the log total counts of each cell's batch."""
        batch = 0 if cells.batch is None else cells.batch
        mean, variance = (
            self._statistic("library_mean")[batch],
            self._statistic("library_variance")[batch],
        )
        return dist.LogNormal(mean, jnp.sqrt(variance), validate_args=False)

    def depth(self, cells: Cells) -> Array:
        """What is known of each cell's library before encoding, in counts: shape (cells,)."""
        if self.config.library_from_counts:
            return jnp.maximum(cells.counts.astype(float).sum(axis=1), 1)
        if self.config.library == "size_factor":
            return jnp.maximum(cells.size_factor * self._statistic("depth_unit"), 1)
        return jnp.full(len(jax.tree.leaves(cells)[0]), self._statistic("depth_unit"))

    def _statistic(self, name: str) -> Array:
        return jnp.asarray(self.get_variable("statistics", name))
