"""The weights that a query adds to a frozen reference, after scArches (Lotfollahi et al. 2022)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxscvi.core.cells import Cells, level_codes
from jaxscvi.core.config import Config

# How fast each kind of weight learns, against the optimiser's rate.
GAINS = {"borrowed": 10.0, "shift": 0.3, "scale": 0.3, "rho": 10.0, "gate": 1.0, "theta": 1.0}


class QueryWeights(nn.Module):
    """Weights for the batches and categories that query `number` brought.

    Each has a row per new level, picked by a one-hot product. Other cells get exact zeros, and the
    reference's networks keep their shapes, so its cells keep every bit of their results.
    """

    config: Config
    number: int

    def setup(self) -> None:
        """Start from zeros, which treat a new batch as the reference's average one."""
        widths = {"borrowed": sum(self.config.reference_levels)}
        self.tables = {
            name: nn.Dense(
                widths.get(name, self.config.n_genes),
                use_bias=False,
                kernel_init=nn.initializers.zeros,
                precision="highest",
                name=name,
            )
            for name in GAINS
        }

    def _ranges(self) -> list[tuple[int, int]]:
        history = (*self.config.earlier_levels, self.config.levels)
        return list(zip(history[self.number], history[self.number + 1], strict=True))

    def _new_levels(self, cells: Cells, n_cells: int) -> list[Array]:
        return [
            jax.nn.one_hot(codes - before, after - before)
            for codes, (before, after) in zip(
                level_codes(self.config, cells, n_cells), self._ranges(), strict=True
            )
        ]

    def effect(self, name: str, cells: Cells, n_cells: int) -> Array:
        """Each cell's row of one table: shape (cells, genes) for all but "borrowed"."""
        new = jnp.concatenate(self._new_levels(cells, n_cells), axis=1)
        return GAINS[name] * self.tables[name](new)

    def borrowed_levels(self, cells: Cells, n_cells: int) -> Array:
        """A new level as a learned blend of the reference's: shape (cells, reference levels)."""
        logits, blends = self.effect("borrowed", cells, n_cells), []
        for new, n in zip(
            self._new_levels(cells, n_cells), self.config.reference_levels, strict=True
        ):
            blends.append(new.sum(axis=1, keepdims=True) * jax.nn.softmax(logits[:, :n]))
            logits = logits[:, n:]
        return jnp.concatenate(blends, axis=1)

    def adapt(self, features: Array, cells: Cells) -> Array:
        """Shift and scale each gene of the encoder's input, of shape (cells, genes)."""
        shift, scale = (self.effect(name, cells, len(features)) for name in ("shift", "scale"))
        return features * (1 + scale) + shift
