"""Terms of the training loss: the objective, and penalties to add to it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxscvi.core.cells import Cells
from jaxscvi.core.config import Config
from jaxscvi.core.variational_model import ElboTerms

Penalty = Callable[..., Array]
"""A term of the loss, ``(params, terms, cells) -> nats per cell``, as a scalar or shape (cells,).

It also gets those of `key`, `step`, `kl_weight` and `model` that it has a further parameter for,
if that has no default.
"""


def mean_of(term: Penalty, params: Any, terms: ElboTerms, cells: Cells, **offered: Any) -> Array:
    """A `term` of the loss as a scalar. It is given those of `offered` that it asks for."""
    signature = inspect.signature(term)
    given = signature.bind_partial(params, terms, cells).arguments
    lacking = [p.name for p in signature.parameters.values() if p.default is p.empty]
    asked = {name: offered[name] for name in lacking if name in offered and name not in given}
    if jnp.shape(loss := term(params, terms, cells, **asked)) not in ((), (1,), terms.kl_z.shape):
        raise ValueError(f"A loss is a scalar or has a value per cell, not shape {loss.shape}.")
    return jnp.mean(loss)


def negative_elbo(params: Any, terms: ElboTerms, cells: Cells, kl_weight: Array) -> Array:
    """The default objective, of shape (cells,). `kl_weight` rises to 1 during the warm-up."""
    return kl_weight * terms.kl_z + terms.kl_library - terms.reconstruction


@dataclass(frozen=True)
class WeightedElbo:
    """`negative_elbo`, with a KL weight that rises from `first` to `last` during the warm-up."""

    first: float
    last: float

    def __call__(self, params: Any, terms: ElboTerms, cells: Cells, kl_weight: Array) -> Array:
        weight = self.first + (self.last - self.first) * kl_weight
        return negative_elbo(params, terms, cells, weight)


@dataclass(frozen=True)
class Contrast:
    """InfoNCE (van den Oord et al. 2018), mainly among cells of the same batch and categories.

    A cell's mean must pick out the cell's own draw of `z` from those of the others, by their
    angles. A batch effect is no help in that, so it leaves the embedding, yet no cell is drawn
    towards another batch: the idea of CONCORD. Each dimension helps, so stays in use.

    Parameters
    ----------
    weight
        What a nat of this loss is worth in nats of the ELBO.
    temperature
        It divides the cosines. A lower one spreads near neighbours further apart.
    evenness
        The weight of the variance of log lengths. Without it, common types would crowd around the
        origin, where a small step is a wide angle.
    outsiders
        How much the other batches' cells count as rivals, against those of a cell's own. With
        none, a batch that lacks a type would spread into that type's place.
    noise
        How far the draws lie from their means, against the posterior's own. At 1 the contrast
        would narrow the posterior, at a cost in the ELBO.
    """

    weight: float
    temperature: float = 0.4
    evenness: float = 2.0
    outsiders: float = 0.2
    noise: float = 0.5

    def __call__(self, params: Any, terms: ElboTerms, cells: Cells) -> Array:
        means = terms.posterior.z_loc
        draws = means + self.noise * (terms.z - means)
        scores = (means / _lengths(means)) @ (draws / _lengths(draws)).T / self.temperature
        given = [codes for codes in (cells.batch, cells.categorical) if codes is not None]
        levels = jnp.column_stack([jnp.zeros(len(scores), int), *given])
        is_mate = (levels == levels[:, None]).all(axis=-1)
        rivalry = jnp.where(is_mate, 1, self.outsiders * is_mate.mean(axis=1, keepdims=True))
        info_nce = jax.nn.logsumexp(scores, axis=1, b=rivalry) - jnp.diag(scores)
        log_length = jnp.log(_lengths(means)[:, 0])
        return self.weight * (info_nce + self.evenness * (log_length - log_length.mean()) ** 2)


def _lengths(z: Array) -> Array:
    """Shape (cells, 1). The small term keeps gradients bounded near the origin."""
    return jnp.sqrt((z**2).sum(axis=1, keepdims=True) + 0.01)


def penalties_of(config: Config) -> tuple[Penalty, ...]:
    """Those that `config` asks for. A query gets none if it must fit its reference's space."""
    shapes_space = not config.earlier_levels or "all" in config.unfrozen
    return (Contrast(config.contrast_weight),) if config.contrast_weight and shapes_space else ()


@dataclass(frozen=True)
class MMD:
    """The paper's penalty on the maximum mean discrepancy between batches' distributions of `z`.

    It is `weight` times the mean squared discrepancy between a cell's batch and all batches
    pooled, under a Gaussian kernel. The estimate is unbiased, so it averages zero when batches mix.

    Parameters
    ----------
    weight
        In nats per cell.
    bandwidth
        The kernel's width, in units of the prior's standard deviation.
    """

    weight: float = 100.0
    bandwidth: float = 2.0

    def __call__(self, params: Any, terms: ElboTerms, cells: Cells) -> Array:
        if cells.batch is None:
            raise ValueError("The MMD penalty compares batches, but Cells.batch is None.")
        z = terms.z / self.bandwidth
        squares = (z**2).sum(axis=1) / 2
        kernel = jnp.exp(z @ z.T - squares - squares[:, None])
        others = ~jnp.eye(len(z), dtype=bool)
        mates = others & (cells.batch == cells.batch[:, None])
        to_mates = (kernel * mates).sum(axis=1) / jnp.maximum(mates.sum(axis=1), 1)
        to_all = (kernel * others).sum(axis=1) / max(len(z) - 1, 1)
        return self.weight * jnp.where(mates.any(axis=1), to_mates - to_all, 0).mean()
