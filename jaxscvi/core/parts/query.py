"""The weights that a query adds to a frozen reference, after scArches (Lotfollahi et al. 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxscvi.core.cells import Cells
from jaxscvi.core.config import Config
from jaxscvi.core.parts.context import Context, Covariates, level_codes

# How fast each kind of weight learns, as a multiple of the optimiser's rate.
_SPEEDS = {"borrowed": 10.0, "shift": 0.3, "scale": 0.3, "rho": 10.0}
_SPEEDS |= {"background": 10.0, "lift": 10.0}


class QueryWeights(nn.Module):
    """Weights for the batches and categories that query `number` brought.

    Each has a row per new level, picked by a one-hot product. Other cells get exact zeros, and the
    reference's networks keep their shapes, so its cells keep every bit of their results.
    """

    config: Config
    number: int

    @nn.compact
    def __call__(self, name: str, width: int, cells: Cells, n_cells: int) -> Array:
        """Each cell's row of one table: shape (cells, width)."""
        zeros, levels = nn.initializers.zeros, self._new_levels(cells, n_cells)
        # Zeros at the start treat a new batch as the reference's average one.
        table = nn.Dense(width, False, kernel_init=zeros, precision="highest", name=name)
        return _SPEEDS.get(name, 1.0) * table(jnp.concatenate(levels, axis=1))

    def _new_levels(self, cells: Cells, n_cells: int) -> list[Array]:
        history = (*self.config.earlier_levels, self.config.levels)[self.number :]
        codes = level_codes(self.config, cells, n_cells)
        return [
            jax.nn.one_hot(code - before, after - before)
            for code, before, after in zip(codes, history[0], history[1], strict=True)
        ]

    def borrowed_levels(self, cells: Cells, n_cells: int) -> Array:
        """A new level as a learned blend of the reference's: shape (cells, reference levels)."""
        widths = self.config.reference_levels
        logits, blends = self("borrowed", sum(widths), cells, n_cells), []
        for new, width in zip(self._new_levels(cells, n_cells), widths, strict=True):
            blends.append(new.sum(axis=1, keepdims=True) * jax.nn.softmax(logits[:, :width]))
            logits = logits[:, width:]
        return jnp.concatenate(blends, axis=1)

    def adapt(self, name: str, values: Array, cells: Cells, n_cells: int) -> Array:
        """Shift and scale each column of any "features" of the encoder, or add to other values."""
        given, assay = (values.shape[1], cells, n_cells), name.removesuffix("features")
        if assay == name:
            return values + self(name, *given)
        return values * (1 + self(f"{assay}scale", *given)) + self(f"{assay}shift", *given)


@dataclass(frozen=True)
class Queries:
    """Makes the `Context` of a reference, as the weights of its queries rewrite it."""

    reference: Covariates
    weights: Sequence[QueryWeights]

    def __call__(self, cells: Cells, n_cells: int, train: bool) -> Context:
        drops_units = not {"all", "dropout"}.isdisjoint(self.reference.config.unfrozen)
        context = self.reference(cells, n_cells, train and drops_units)
        covariates, statistics = context.covariates, context.statistics
        for query in self.weights:
            borrowed = query.borrowed_levels(cells, n_cells)
            covariates = covariates.at[:, : borrowed.shape[1]].add(borrowed)

        def adapt(name: str, values: Array) -> Array:
            adapted = values
            for query in self.weights:
                adapted = query.adapt(name, adapted, cells, n_cells)
            if name != "rho" or "measured_by_batch" not in statistics:
                return adapted
            # No count ties a gene that the query lacks to the others, so it would drift as they
            # train. It keeps the share that the reference gives it.
            measured = statistics["measured_by_batch"][cells.batch] > 0
            before, after = (jax.nn.logsumexp(x, 1, where=measured) for x in (values, adapted))
            return jnp.where(measured, adapted, values + (after - before)[:, None])

        return context._replace(covariates=covariates, adapt=adapt)
