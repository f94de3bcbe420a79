"""The model, in the terms of Lopez et al. 2018. It tests no option: its parts make the variants."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from jaxscvi.core.cells import Cells
from jaxscvi.core.parts.context import Context
from jaxscvi.core.parts.modality import Draws, Modality
from jaxscvi.core.parts.priors import Prior, kl_divergence
from jaxscvi.core.posterior import Posterior


class ElboTerms(NamedTuple):
    """The parts of the ELBO, each of shape (cells,), and the posterior and `z` behind them.

    `reconstruction` sums over the modalities, and `kl_library` over their own latents, of which
    RNA has the library. `classification` is no part of the ELBO: scANVI adds it to the loss.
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


@dataclass(frozen=True)
class Model:
    """A cell's state `z` has a prior, each modality is drawn given `z`, and an encoder infers it.

    Its parts are bound to their variables. Get one from `VAE.model_at`.
    """

    context: Callable[[Cells, int, bool], Context]
    encoder: Callable[[Array, Cells, Context], Posterior]
    prior: Prior
    modalities: Sequence[Modality]

    def encode(self, cells: Cells, train: bool = False) -> Posterior:
        """`q(z, l | x, s)`, from the features of all the modalities, unless it was stored."""
        if cells.posterior is not None:
            return cells.posterior
        context = self.context(cells, cells.n_cells, train)
        if lacking := [part.assay for part in self.modalities if part.observed(cells) is None]:
            raise ValueError(f"Cells lack {lacking}: 'x' is Cells.counts, and others Cells.extra.")
        features = [modality.features(cells, context) for modality in self.modalities]
        return self.encoder(jnp.concatenate(features, axis=1), cells, context)

    def elbo_terms(self, key: Array, cells: Cells, train: bool = False) -> ElboTerms:
        """The paper's equation 2, from one draw of the posterior `q`.

        ``log p(x | s) >= E log p(x | z, l, s) - KL(q(z | x, s) || p(z)) - KL(q(l | x, s) || p(l))``
        """
        q, context = self.encode(cells, train), self.context(cells, cells.n_cells, train)
        draws, latents = self.draw(key, q, cells, context)
        z, prior_key = draws["z"], jax.random.fold_in(key, 1)

        reconstruction = self.log_likelihood(draws, cells, context)
        kl_z, classification = self.prior.kl(prior_key, q.z, z, cells, context.train)
        kl_library = sum((kl_divergence(*latent) for latent in latents), jnp.zeros_like(kl_z))
        return ElboTerms(reconstruction, kl_z, kl_library, q, z, classification)

    def log_weight(self, key: Array, q: Posterior, cells: Cells, train: bool = False) -> Array:
        """``log p(x, z, l | s) - log q(z, l | x, s)`` at one draw of `q`: shape (cells,)."""
        context = self.context(cells, cells.n_cells, train)
        draws, latents = self.draw(key, q, cells, context)
        z, prior_key = draws["z"], jax.random.fold_in(key, 1)

        weight = self.log_likelihood(draws, cells, context)
        weight += self.prior.log_prob(prior_key, z, cells) - q.z.log_prob(z)
        return weight + sum(prior.log_prob(x) - own.log_prob(x) for own, prior, x in latents)

    def log_likelihood(self, draws: Draws, cells: Cells, context: Context) -> Array:
        """`log p(x | z, l, s)`, over all the modalities: shape (cells,)."""
        first, *rest = (part.log_likelihood(draws, cells, context) for part in self.modalities)
        return sum(rest, first)

    def draw(
        self, key: Array, q: Posterior, cells: Cells, context: Context
    ) -> tuple[Draws, list[tuple[dist.Distribution, dist.Distribution, Array]]]:
        """Every latent by name; and the posterior, prior and draw of the modalities' own."""
        z, library = q.sample(key)
        draws, latents = {"z": z, "library": library}, []
        for name, posterior, prior in self.latents(q, z, cells, context):
            if name not in draws:  # The prior has the first key, and the posterior the second.
                draws[name] = posterior.rsample(jax.random.fold_in(key, len(draws) + 1))
            latents.append((posterior, prior, draws[name]))
        return draws, latents

    def latents(
        self, q: Posterior, z: Array, cells: Cells, context: Context
    ) -> Iterator[tuple[str, dist.Distribution, dist.Distribution]]:
        """The name, posterior and prior of each latent that a modality has of its own."""
        seen = {"z"}
        for modality in self.modalities:
            priors = modality.priors(z, cells, context)
            for name, posterior in modality.posteriors(q, z, cells, context).items():
                if name in seen or posterior.batch_shape != (cells.n_cells,):
                    raise ValueError(f"The latent {name!r} needs its own name and a row per cell.")
                seen.add(name)
                yield name, posterior, priors[name]
