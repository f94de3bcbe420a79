"""`VAE`: the Flax module that picks the parts of a `Model` for a `Config`."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from jaxscvi.core.cells import Cells
from jaxscvi.core.config import UNFROZEN_PATHS, Config
from jaxscvi.core.parts import rna
from jaxscvi.core.parts import scvi_tools_totalvi as totalvi
from jaxscvi.core.parts.context import BatchEmbedding, Covariates
from jaxscvi.core.parts.decoder import Decoder, GeneOffsets, LinearDecoder
from jaxscvi.core.parts.dispersions import DISPERSIONS
from jaxscvi.core.parts.encoder import Encoder, Inference, ScviToolsEncoder
from jaxscvi.core.parts.label_prior import LabelPrior
from jaxscvi.core.parts.libraries import LIBRARIES, SCVI_TOOLS_LIBRARIES, Library, library_prior
from jaxscvi.core.parts.likelihoods import LIKELIHOODS
from jaxscvi.core.parts.modality import Modality, assays_of
from jaxscvi.core.parts.priors import DistributionPrior, NormalMixture, Prior, StandardNormal
from jaxscvi.core.parts.protein import PROTEIN, Protein
from jaxscvi.core.parts.query import Queries, QueryWeights
from jaxscvi.core.parts.rna import RNA, Decoded
from jaxscvi.core.posterior import Posterior
from jaxscvi.core.variational_model import ElboTerms, Model
from jaxscvi.support.messages import those_named_by

Variables = dict[str, Any]
PARTS = ("encoder", "decoder", "prior", "likelihood", "posterior", "modalities")
NO_CELLS = Cells()


class VAE(nn.Module):
    """scVI. It holds no arrays: those are the `variables` that `init_variables` makes.

    Parameters
    ----------
    config
        Sizes and options.
    encoder, decoder, prior
        Flax modules to use in place of `Encoder`, `Decoder` and the prior of `config`.
    likelihood
        A function ``(mu, theta, gate_logits) -> Distribution`` over (cells, genes), to use in
        place of `config.gene_likelihood`.
    posterior
        A subclass of `Posterior`, or a Flax module that makes one from the same four arrays.
    modalities
        A `Modality` for each assay besides RNA.

    Examples
    --------
    Calling it gives the terms of each cell's ELBO:

    >>> terms = vae.apply(variables, key, cells)
    >>> terms.reconstruction.shape, terms.kl_z.shape
    ((200,), (200,))
    """

    config: Config
    encoder: nn.Module | None = None
    decoder: nn.Module | None = None
    prior: nn.Module | None = None
    likelihood: Callable[[Array, Array, Array], dist.Distribution] | None = None
    posterior: Callable[..., Posterior] | None = None
    modalities: Sequence[Modality] = ()

    if TYPE_CHECKING:
        apply: ClassVar[Callable[..., Any]]  # Flax's own annotation is a union of every use.

    def __init_subclass__(cls, **options: Any) -> None:
        if ignored := {"encode", "decode", "z_prior", "library_prior", "depth"} & {*vars(cls)}:
            raise TypeError(f"Training does not call {ignored}. Give VAE a part of your own.")
        super().__init_subclass__(**options)

    def __post_init__(self) -> None:
        if isinstance(self.prior, dist.Distribution):
            raise TypeError("prior must be a Flax module that returns the distribution.")
        assays = [
            "x",
            "z",
            "library",
            *[PROTEIN][: self.config.n_proteins],
            *assays_of(self.modalities),
        ]
        self.modalities = tuple(self.modalities)  # `jit` needs to hash it.
        if len(set(assays)) < len(assays):
            raise ValueError(f"Each assay needs its own name, and none of {assays[:3]}.")
        if sum(map(bool, (self.prior, self.config.n_components, self.config.n_labels))) > 1:
            raise ValueError("prior, n_components and n_labels each give z a prior: choose one.")
        super().__post_init__()

    def setup(self) -> None:
        """Assemble the `model`. Each part's name is where its weights lie in saved models."""
        config, library = self.config, LIBRARIES[self.config.library]
        encoder, scaling = Encoder, rna.standardised_logs
        if config.scvi_tools_encoder:
            encoder = ScviToolsEncoder  # type: ignore[assignment]
            scaling = partial(rna.unscaled, jnp.log1p)
            library = SCVI_TOOLS_LIBRARIES[config.library]
        if not config.log_variational:
            scaling = partial(rna.unscaled, jnp.asarray)
        decoder, protein = LinearDecoder if config.linear_decoder else Decoder, Protein
        if config.totalvi_version:
            scaling = partial(totalvi.gene_features, config)
            decoder, protein = totalvi.ScviToolsGeneDecoder, totalvi.ScviToolsProtein
        network = self.encoder or encoder(config, name="encoder")
        inference = Inference(network, library, self.posterior or Posterior, config.n_latent)

        self.statistics = jax.tree.map(jnp.asarray, self.variables["statistics"])
        embed: Callable[[Array], Array] = jnp.asarray
        if config.batch_embedding_dim:
            embed = BatchEmbedding(self.statistics["batch_patterns"], name="batch_embedding")
        covariates = Covariates(config, self.statistics, embed)
        numbers = range(len(config.earlier_levels))
        queries = [QueryWeights(config, i, name=f"query_{i}") for i in numbers]
        context = Queries(covariates, queries) if queries else covariates

        self.rna = self._rna(scaling, library, self.decoder or decoder(config, name="decoder"))
        nn.share_scope(self, self.rna)
        self.protein: Any = protein(PROTEIN, config) if config.n_proteins else None
        modalities = [part for part in (self.rna, self.protein, *self.modalities) if part]
        self.model = Model(context, inference, self._prior(), modalities)

    @nn.nowrap
    def _prior(self) -> Prior:
        config = self.config
        prior: nn.Module
        if config.n_labels:
            return LabelPrior(config, name="labels")
        if config.n_components:
            prior = NormalMixture(config.n_latent, config.n_components, name="prior")
        else:
            prior = self.prior or StandardNormal(config.n_latent, name="prior")
        if isinstance(prior, Prior):
            return prior
        if config.earlier_levels and those_named_by(prior, cells=None):
            raise ValueError("A prior that depends on the cells has no weights for a query's.")
        return DistributionPrior(prior, config.n_latent)

    @nn.nowrap
    def _rna(self, scaling: Callable[..., Array], library: Library, decoder: nn.Module) -> RNA:
        config, likelihood = self.config, LIKELIHOODS[self.config.gene_likelihood]
        gate = partial(rna.gate, GeneOffsets(config, name="gate_offsets"))
        theta = DISPERSIONS[config.dispersion](config, name="log_theta")
        return RNA(
            "x",
            scaling,
            config.input_dropout_rate,
            library,
            rna.LATENT_SPACES[config.latent_distribution],
            decoder,
            GeneOffsets(config, name="rho_offsets"),
            gate if likelihood.has_gate else lambda *_: jnp.array(-jnp.inf),
            theta if likelihood.has_dispersion else lambda _: jnp.array(jnp.inf),
            self.count_distribution,
        )

    @nn.nowrap
    def model_at(self, variables: Variables) -> Model:
        """The `Model` with these variables, to evaluate its parts."""
        return self.bind(variables).model

    @nn.nowrap
    def trainable(self, params: dict[str, Any]) -> dict[str, Any]:
        """The part of `params` that trains: all; or the last query's, and any `unfrozen`."""
        config = self.config
        if not config.earlier_levels:
            return params
        unfrozen = [path for part, path in UNFROZEN_PATHS.items() if part in config.unfrozen]
        pattern = "|".join([f"query_{len(config.earlier_levels) - 1}/", *unfrozen])
        weights = flatten_dict(params).items()
        return unflatten_dict({k: x for k, x in weights if re.match(pattern, "/".join(k))})

    @nn.nowrap
    def count_distribution(self, decoded: Decoded, library: Array) -> dist.Distribution:
        """`p(x | z, l)`, with batch shape (cells, genes). It scores fractional counts too."""
        # For a cell far from any seen in training, rho can underflow where there is a count.
        mu = library[:, None] * decoded.rho + 1e-20
        likelihood = self.likelihood or LIKELIHOODS[self.config.gene_likelihood].distribution
        return likelihood(mu, decoded.theta, decoded.gate_logits)

    def __call__(self, key: Array, cells: Cells, train: bool = False) -> ElboTerms:
        """The ELBO's terms, from one reparameterised sample."""
        return self.model.elbo_terms(key, cells, train)

    def encode(self, cells: Cells, train: bool = False) -> Posterior:
        """The posterior of `z` and of the library."""
        return self.model.encode(cells, train)

    def decode(self, z: Array, cells: Cells, train: bool = False) -> Decoded:
        """The likelihood's parameters at `z`, under the covariates of `cells`."""
        decoded, denominator = self.rna.decode(z, self.model.context(cells, z.shape[0], train))
        return decoded._replace(rho=decoded.rho / denominator[:, None])

    def z_prior(self, cells: Cells = NO_CELLS) -> dist.Distribution:
        """`p(z)`, with event shape (n_latent,)."""
        return self.model.prior.distribution(cells)

    def log_prior(self, key: Array, z: Array, cells: Cells = NO_CELLS) -> Array:
        """`log p(z)`, of shape (cells,). For scANVI, the logarithm of an unbiased estimate."""
        return self.model.prior.log_prob(key, z, cells)

    def sample_prior(self, key: Array, n_cells: int, cells: Cells = NO_CELLS) -> Array:
        """Draw `z`, of shape (cells, n_latent)."""
        return self.model.prior.sample(key, n_cells, cells)

    def embed_batch(self, cells: Cells) -> Array:
        """What the hidden layers see of each cell's batch: shape (cells, batch_embedding_dim)."""
        context = self.model.context(cells, cells.n_cells, False)
        return context.embed(context.covariates)[:, : self.config.batch_embedding_dim]

    def classify(self, z: Array) -> Array:
        """`log q(y | z)` of scANVI, of shape (cells, labels)."""
        if not isinstance(self.model.prior, LabelPrior):
            raise ValueError("This model has no labels. Make one with Config(n_labels=...).")
        return self.model.prior.classify(z)

    def library_prior(self, cells: Cells) -> dist.LogNormal:
        """`p(l | batch)`, from the log total counts of each cell's batch."""
        return library_prior(cells, self.statistics)

    def depth(self, cells: Cells) -> Array:
        """What is known of each cell's library before encoding, in counts: shape (cells,)."""
        return self.rna.library.depth(cells, self.statistics)
