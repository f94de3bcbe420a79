"""Terms of the training loss: the objective, and penalties to add to it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxscvi.core.cells import Cells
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
