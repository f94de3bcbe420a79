"""The scVI model as one Flax module, and its evidence lower bound."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from jaxscvi.compiler.hashed_noise import dropout
from jaxscvi.compiler.logarithms import log1p
from jaxscvi.core.cells import Cells, covariate_matrix, only_measured
from jaxscvi.core.config import Config
from jaxscvi.core.labels import LabelPrior
from jaxscvi.core.networks import Decoder, Encoder, ScviToolsEncoder, StandardNormal
from jaxscvi.core.offsets import GeneOffsets
from jaxscvi.core.query import QueryWeights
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
    """The parts of the ELBO, each of shape (cells,), and the posterior and `z` behind them.

    `classification` is no part of it: it is what scANVI adds to the loss for labelled cells.
    """

    reconstruction: Array
    kl_z: Array
    kl_library: Array
    posterior: Posterior
    z: Array
    classification: Array | float = 0.0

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
        default_encoder = ScviToolsEncoder if config.scvi_tools_encoder else Encoder
        self.encoder_net = self.encoder or default_encoder(config, name="encoder")
        self.decoder_net = self.decoder or Decoder(config, name="decoder")
        if config.n_labels:
            self.prior_net: Any = LabelPrior(config, name="labels")
        else:
            self.prior_net = self.prior or StandardNormal(config.n_latent, name="prior")
        self.queries = [
            QueryWeights(config, i, name=f"query_{i}") for i in range(len(config.earlier_levels))
        ]
        self.rho_offsets, self.gate_offsets, self.log_theta = (
            GeneOffsets(config) for _ in range(3)
        )

    @nn.nowrap
    def trainable(self, params: dict[str, Any]) -> dict[str, Any]:
        """The part of `params` that training may change: all, or the last query's weights."""
        name = f"query_{len(self.config.earlier_levels) - 1}"
        return {name: params[name]} if self.config.earlier_levels else params

    def __call__(self, key: Array, cells: Cells, train: bool = False) -> ElboTerms:
        """The ELBO's terms, from one reparameterised sample."""
        train = train and not self.queries  # A reference keeps its batch statistics too.
        posterior = self.encode(cells, train)
        z, library = posterior.sample(key)
        # Dividing the library, and not rho, by the total saves two passes in the gradient.
        decoded, total = self._decode_unscaled(z, cells, train)
        library = self.whole_library(library, decoded.rho / total[:, None], cells)
        by_gene = self.score_counts(self.count_distribution(decoded, library / total), cells)
        # A sum over genes, as a product: XLA would repeat a plain sum inside the mean over cells.
        reconstruction = jnp.matmul(by_gene, jnp.ones(self.config.n_genes), precision="highest")

        if self.config.n_labels:
            bound, classification = self.prior_net.bound(
                jax.random.fold_in(key, 1), z, cells.label, train
            )
            kl_z = -posterior.z.entropy() - bound
        else:
            kl_z, classification = _kl(posterior.z, self.z_prior(), z), 0.0
        kl_library = jnp.zeros_like(kl_z)
        if self.config.library == "latent":
            kl_library = dist.kl_divergence(
                posterior.library.base_dist, self.library_prior(cells).base_dist
            )
        return ElboTerms(reconstruction, kl_z, kl_library, posterior, z, classification)

    def encode(self, cells: Cells, train: bool = False) -> Posterior:
        """The posterior of `z` and of the library."""
        config, depth = self.config, self.depth(cells)
        covariates = self._covariates(cells, len(cells.counts))
        features = self._features(cells, depth)
        if train and config.input_dropout_rate:
            features = dropout(self.make_rng("dropout"), features, config.input_dropout_rate)
        covariates *= self._statistic("covariate_gains")
        mean, log_variance = self.encoder_net(features, covariates, train)
        if mean.shape != (len(features), config.n_latent + 1):
            raise ValueError(f"The encoder must give n_latent + 1 columns, not shape {mean.shape}.")

        library_loc, library_scale = jnp.log(depth), jnp.zeros_like(depth)
        if config.library == "latent" and config.scvi_tools_encoder:
            library_loc, library_scale = mean[:, -1], jnp.exp(log_variance[:, -1] / 2)
        elif config.library == "latent":
            # The total count all but fixes the library, so the encoder only corrects it.
            library_loc += 0.1 * mean[:, -1]
            library_scale = jnp.sqrt(1 / depth + 1e-3) * jnp.exp(0.1 * log_variance[:, -1])
        return Posterior(
            mean[:, :-1], jnp.exp(log_variance[:, :-1] / 2), library_loc, library_scale
        )

    def decode(self, z: Array, cells: Cells, train: bool = False) -> Decoded:
        """The likelihood's parameters at `z`, under the covariates of `cells`."""
        decoded, total = self._decode_unscaled(z, cells, train)
        return decoded._replace(rho=decoded.rho / total[:, None])

    def _decode_unscaled(self, z: Array, cells: Cells, train: bool) -> tuple[Decoded, Array]:
        """As `decode`, but with `rho` yet to be divided by the second result, of shape (cells,)."""
        config = self.config
        covariates, gains = self._covariates(cells, len(z)), self._statistic("covariate_gains")

        def with_queries(values: Array, name: str) -> Array:
            return sum((query.effect(name, cells, len(z)) for query in self.queries), values)

        logits, gate_logits = self.decoder_net(z, covariates * gains, train)
        logits += self.rho_offsets(covariates, gains, self._statistic("log_shares"))
        logits = self._keeping_unmeasured(logits, with_queries(logits, "rho"), cells)
        if config.library_from_counts:
            rho = jnp.exp(logits - _row_maxima(logits))
            total = rho.sum(axis=1)
        else:
            rho, total = jnp.exp(logits), jnp.ones(len(z))
        if config.gene_likelihood == "zinb":
            gate_logits += self.gate_offsets(covariates, gains, INITIAL_GATE_LOGIT)
            gate_logits = with_queries(gate_logits, "gate")
        else:
            gate_logits = jnp.array(-jnp.inf)
        if config.gene_likelihood == "poisson":
            return Decoded(rho, jnp.array(jnp.inf), gate_logits), total
        if config.dispersion == "gene":
            log_theta = self.log_theta(jnp.ones((1, 1)), gains, INITIAL_LOG_THETA)
        else:
            batches = covariates[:, : config.reference_levels[0]]
            log_theta = with_queries(self.log_theta(batches, gains, INITIAL_LOG_THETA), "theta")
        return Decoded(rho, jnp.exp(log_theta), gate_logits), total

    @nn.nowrap
    def count_distribution(self, decoded: Decoded, library: Array) -> dist.Distribution:
        """`p(x | z, l)`, with batch shape (cells, genes). It scores fractional counts too."""
        # For a cell far from any seen in training, rho can underflow where there is a count.
        mu = library[:, None] * decoded.rho + 1e-20
        if self.likelihood is not None:
            return self.likelihood(mu, decoded.theta, decoded.gate_logits)
        match self.config.gene_likelihood:
            case "zinb":
                return ZINB(mu, decoded.theta, decoded.gate_logits, validate_args=False)
            case "nb":
                return NegativeBinomial(mu, decoded.theta, validate_args=False)
        return dist.Poisson(mu, validate_args=False)

    @nn.nowrap
    def score_counts(self, distribution: dist.Distribution, cells: Cells) -> Array:
        """The log-probability of each measured count, and 0 for the rest: shape (cells, genes)."""
        counts = only_measured(cells, cells.counts).astype(jnp.zeros(()).dtype)
        return only_measured(cells, distribution.log_prob(counts))

    @nn.nowrap
    def whole_library(self, library: Array, rho: Array, cells: Cells) -> Array:
        """The library of all the genes, from that of the measured ones: shape (cells,)."""
        if cells.measured is None or not self.config.library_from_counts:
            return library
        return library / jnp.maximum(only_measured(cells, rho).sum(axis=1), 1e-6)

    def z_prior(self) -> dist.Distribution:
        """`p(z)`, with event shape (n_latent,)."""
        return self.prior_net()

    def log_prior(self, key: Array, z: Array) -> Array:
        """`log p(z)`, of shape (cells,). For scANVI, the logarithm of an unbiased estimate."""
        if self.config.n_labels:
            return self.prior_net.log_prob(key, z)
        return self.z_prior().log_prob(z)

    def sample_prior(self, key: Array, n_cells: int) -> Array:
        """Draw `z`, of shape (cells, n_latent)."""
        if self.config.n_labels:
            return self.prior_net.sample(key, n_cells)
        return self.z_prior().sample(key, (n_cells,))

    def classify(self, z: Array) -> Array:
        """`log q(y | z)` of scANVI, of shape (cells, labels)."""
        return self.prior_net.classify(z)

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
            return jnp.maximum(only_measured(cells, cells.counts).astype(float).sum(axis=1), 1)
        if self.config.library == "size_factor":
            return jnp.maximum(cells.size_factor * self._statistic("depth_unit"), 1)
        return jnp.full(len(jax.tree.leaves(cells)[0]), self._statistic("depth_unit"))

    def _features(self, cells: Cells, depth: Array) -> Array:
        if self.config.scvi_tools_encoder:
            features = cells.counts.astype(depth.dtype)
            features = jnp.log1p(features) if self.config.log_variational else features
        else:
            if cells.measured is not None and self.config.library_from_counts:
                shares = jax.nn.softmax(self._statistic("log_shares")).mean(axis=0)
                depth /= jnp.maximum(1 - jnp.where(cells.measured, 0, shares).sum(axis=1), 0.05)
            features = log1p(cells.counts * (self._statistic("typical_depth") / depth)[:, None])
            features -= self._statistic("feature_mean")
            features *= self._statistic("feature_scale")
            if cells.measured is not None:
                # The encoder takes an unmeasured gene as it took one that training dropped.
                features /= 1 - jnp.mean(~cells.measured, axis=1, keepdims=True)
        features = only_measured(cells, features)
        for query in self.queries:
            features = query.adapt(features, cells)
        return features

    def _keeping_unmeasured(self, logits: Array, adapted: Array, cells: Cells) -> Array:
        """The `adapted` logits, where genes that a query lacks keep the share of the reference's.

        No count ties them to the other genes, so those would otherwise drift away as they train.
        """
        if not self.has_variable("statistics", "measured_by_batch"):
            return adapted
        measured = self._statistic("measured_by_batch")[cells.batch] > 0
        before, after = (jax.nn.logsumexp(x, 1, where=measured) for x in (logits, adapted))
        return jnp.where(measured, adapted, logits + (after - before)[:, None])

    def _covariates(self, cells: Cells, n_cells: int) -> Array:
        covariates = covariate_matrix(self.config, cells, n_cells)
        for query in self.queries:
            borrowed = query.borrowed_levels(cells, n_cells)
            covariates = covariates.at[:, : borrowed.shape[1]].add(borrowed)
        return covariates

    def _statistic(self, name: str) -> Array:
        return jnp.asarray(self.get_variable("statistics", name))


def _row_maxima(values: Array, n_folds: int = 8) -> Array:
    """Shape (rows, 1), with no gradient. Folding the columns first shrinks XLA's slow reduction."""
    values, width = jax.lax.stop_gradient(values), -(-values.shape[1] // n_folds)
    # The last folds overlap where the columns do not divide evenly, which a maximum allows.
    starts = {min(k * width, values.shape[1] - width) for k in range(n_folds)}
    folded = functools.reduce(jnp.maximum, (values[:, k : k + width] for k in sorted(starts)))
    return folded.max(axis=1, keepdims=True)


def _kl(posterior: dist.Distribution, prior: dist.Distribution, z: Array) -> Array:
    try:
        return dist.kl_divergence(posterior, prior)
    except NotImplementedError:  # A prior with no closed form gets a one-sample estimate.
        return posterior.log_prob(z) - prior.log_prob(z)
