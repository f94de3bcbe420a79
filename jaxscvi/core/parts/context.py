"""What all the parts know of a minibatch besides its counts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxscvi.compiler.hashed_noise import fan_in_uniform
from jaxscvi.core.cells import Cells
from jaxscvi.core.config import Config


class Context(NamedTuple):
    """The covariates `s` of a minibatch, and how the model treats it. A query rewrites this.

    Attributes
    ----------
    covariates
        One-hot batches and categories, then continuous covariates: shape (cells, n_covariates).
    n_batches
        How many of those columns are batches.
    statistics
        What `summarise` took from the training data.
    train
        Whether to drop units out, and to normalise by the minibatch.
    adapt
        ``(name, values) -> values``: a query's correction of "features", "rho", "gate" or "theta".
    embed
        Turns the `covariates` into what the hidden layers see of them.
    label
        `Cells.label`.
    """

    covariates: Array
    n_batches: int
    statistics: dict[str, Any]
    train: bool
    adapt: Callable[[str, Array], Array] = lambda name, values: values
    embed: Callable[[Array], Array] = jnp.asarray
    label: Array | None = None

    @property
    def network_covariates(self) -> Array:
        """What the encoder's and the decoder's hidden layers see: shape (cells, any width)."""
        return self.embed(self.covariates * self.learning_speeds)

    @property
    def learning_speeds(self) -> Array:
        """Up to 1 for each covariate: weights that rest on few cells are made to learn slowly."""
        return self.statistics["covariate_gains"]  # Its name in saved models.


class BatchEmbedding(nn.Module):
    """Replaces the one-hot batches at the start of the covariates by a few learned numbers.

    They start from the batches' gene shares, so that batches which are alike lie close together.
    """

    start: Array  # Shape (batches, batch_embedding_dim).

    @nn.compact
    def __call__(self, covariates: Array) -> Array:
        n_batches = len(self.start)
        learned = self.param("table", fan_in_uniform(0.05 * n_batches**0.5), self.start.shape)
        batches, others = jnp.split(covariates, [n_batches], axis=1)
        return jnp.concatenate([batches @ (self.start + learned), others], axis=1)


@dataclass(frozen=True)
class Covariates:
    """Makes the `Context` of cells. A level that came with a query gets no column."""

    config: Config
    statistics: dict[str, Any]
    embed: Callable[[Array], Array]

    def __call__(self, cells: Cells, n_cells: int, train: bool) -> Context:
        config = self.config
        check_shapes(config, cells, n_cells)
        codes, widths = level_codes(config, cells, n_cells), config.reference_levels
        # Compiled code cannot raise, so a code out of range gives NaN, not a plausible number.
        columns = [
            jnp.where(((code >= 0) & (code < n))[:, None], jax.nn.one_hot(code, width), jnp.nan)
            for code, n, width in zip(codes, config.levels, widths, strict=True)
        ]
        if config.n_continuous:
            columns.append(cells.continuous)
        context = Context(jnp.concatenate(columns, axis=1), widths[0], self.statistics, train)
        return context._replace(embed=self.embed, label=cells.label)


def check_shapes(config: Config, cells: Cells, n_cells: int) -> None:
    """Raise `ValueError` if a field that `config` needs is missing, or has a wrong shape."""
    fields = {
        "counts": (False, (n_cells, config.n_genes)),
        "batch": (config.n_batches > 1, (n_cells,)),
        "categorical": (bool(config.n_categories), (n_cells, len(config.n_categories))),
        "continuous": (config.n_continuous > 0, (n_cells, config.n_continuous)),
        "size_factor": (config.library == "size_factor", (n_cells,)),
        "label": (False, (n_cells,)),
        "measured": (False, (n_cells, config.n_genes)),
    }
    for name, (needed, shape) in fields.items():
        found = getattr(getattr(cells, name), "shape", None)
        if found != shape and (needed or found is not None):
            raise ValueError(f"This Config needs Cells.{name} of shape {shape}, not {found}.")


def level_codes(config: Config, cells: Cells, n_cells: int) -> list[Any]:
    """The codes of the batch, then of each categorical covariate: each of shape (cells,)."""
    batch = jnp.zeros(n_cells, int) if cells.batch is None else cells.batch
    return [batch, *(cells.categorical[:, i] for i in range(len(config.n_categories)))]
