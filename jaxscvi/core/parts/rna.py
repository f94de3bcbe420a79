"""RNA counts: what the encoder sees of them, and their distribution given `z` and the library."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from jaxscvi.compiler.cpu_forms import log1p
from jaxscvi.compiler.hashed_noise import dropout
from jaxscvi.core.cells import Cells, measured_counts, only_measured
from jaxscvi.core.parts.context import Context
from jaxscvi.core.parts.decoder import GeneOffsets
from jaxscvi.core.parts.libraries import Library, library_prior
from jaxscvi.core.parts.modality import Distributions, Draws, Modality
from jaxscvi.core.posterior import Posterior

INITIAL_GATE_LOGIT = -5.0  # Training starts from an almost closed gate.
# What the decoder sees of `z`, for each `latent_distribution`.
LATENT_SPACES: dict[str, Callable[[Array], Array]] = {"normal": jnp.asarray, "ln": nn.softmax}


class Decoded(NamedTuple):
    """`rho`, of shape (cells, genes), and an inverse dispersion and gate that broadcast to it."""

    rho: Array
    theta: Array
    gate_logits: Array


class RNA(Modality):
    """The paper's model of the counts. `VAE` picks each field from the variants below."""

    scaling: Callable[[Cells, Context, Library], Array]
    input_dropout_rate: float
    library: Library
    latent_space: Callable[[Array], Array]
    decoder: Callable[[Array, Array, bool], tuple[Array, ...]]
    rho_offsets: GeneOffsets
    gate: Callable[[Array, Context], Array]
    dispersion: Callable[..., Array]
    likelihood: Callable[[Decoded, Array], dist.Distribution]

    def observed(self, cells: Cells) -> Array | None:
        return None if cells.counts is None else measured_counts(cells)

    def measured(self, cells: Cells) -> Array | bool:
        return True if cells.measured is None else cells.measured

    def features(self, cells: Cells, context: Context) -> Array:
        features = only_measured(cells, self.scaling(cells, context, self.library))
        features = context.adapt("features", features)
        if context.train and self.input_dropout_rate:
            return dropout(self.make_rng("dropout"), features, self.input_dropout_rate)
        return features

    def priors(self, z: Array, cells: Cells, context: Context) -> Distributions:
        is_drawn = self.library.is_drawn(cells)
        return {"library": library_prior(cells, context.statistics)} if is_drawn else {}

    def posteriors(self, q: Posterior, z: Array, cells: Cells, context: Context) -> Distributions:
        return {"library": q.library} if self.library.is_latent else {}

    def distribution(self, draws: Draws, cells: Cells, context: Context) -> dist.Distribution:
        decoded, denominator = self.decode(draws["z"], context)
        library = draws.get("library")
        library = self.library.depth(cells, context.statistics) if library is None else library
        library = self.library.of_all_genes(library, decoded.rho / denominator[:, None], cells)
        return self.likelihood(decoded, library / denominator)

    def decode(self, z: Array, context: Context) -> tuple[Decoded, Array]:
        """The parameters at `z`, with `rho` yet to be divided by the second result, (cells,).

        Dividing the library by it instead spares the gradient two passes over the genes.
        """
        covariates, speeds = context.covariates, context.learning_speeds
        state, seen = self.latent_space(z), context.network_covariates
        logits, gate_logits, *more = self.decoder(state, seen, context.train)
        logits += self.rho_offsets(covariates, speeds, context.statistics["log_shares"])
        rho, denominator = self.library.expression(context.adapt("rho", logits))
        theta = self.dispersion(context, *more)
        return Decoded(rho, theta, self.gate(gate_logits, context)), denominator


def standardised_logs(cells: Cells, context: Context, library: Library) -> Array:
    """The logarithms of the counts at the typical depth, standardised by gene."""
    statistics = context.statistics
    shares = jax.nn.softmax(statistics["log_shares"]).mean(axis=0)
    depth = library.of_all_genes(library.depth(cells, statistics), shares, cells, least=0.05)
    logs = log1p(measured_counts(cells) * (statistics["typical_depth"] / depth)[:, None])
    features = (logs - statistics["feature_mean"]) * statistics["feature_scale"]
    # The encoder takes an unmeasured gene as it took one that dropout removed.
    return features if cells.measured is None else features / cells.measured.mean(1)[:, None]


def unscaled(transform: Callable[[Array], Array], cells: Cells, *_: Any) -> Array:
    """What the encoder of scvi-tools sees: the counts or their logarithms, whatever the depth."""
    return transform(measured_counts(cells))


def gate(offsets: GeneOffsets, logits: Array, context: Context) -> Array:
    """The logits of a forced zero: the decoder's, plus the effects of the covariates."""
    logits += offsets(context.covariates, context.learning_speeds, INITIAL_GATE_LOGIT)
    return context.adapt("gate", logits)
