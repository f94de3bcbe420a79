"""The arrays that describe a set of cells."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxscvi.core.config import Config


class Cells(NamedTuple):
    """A minibatch or a whole data set, as a pytree of NumPy or JAX arrays.

    Attributes
    ----------
    counts
        Shape (cells, genes). May be None where only the covariates matter, as in `decode`.
    batch
        Integer codes of the experimental batch, shape (cells,). May be None with one batch.
    categorical
        Integer codes, shape (cells, covariates).
    continuous
        Standardised numbers, shape (cells, covariates).
    size_factor
        Positive numbers on any scale, shape (cells,).
    """

    counts: Any = None
    batch: Any = None
    categorical: Any = None
    continuous: Any = None
    size_factor: Any = None

    def take(self, rows: Any) -> "Cells":
        """The cells at `rows`: positions, a mask or a slice."""
        return jax.tree.map(lambda values: values[rows], self)


def check_shapes(config: Config, cells: Cells, n_cells: int) -> None:
    """Raise `ValueError` if a field that `config` needs is missing, or has a wrong shape."""
    fields = {
        "counts": (False, (n_cells, config.n_genes)),
        "batch": (config.n_batches > 1, (n_cells,)),
        "categorical": (bool(config.n_categories), (n_cells, len(config.n_categories))),
        "continuous": (config.n_continuous > 0, (n_cells, config.n_continuous)),
        "size_factor": (config.library == "size_factor", (n_cells,)),
    }
    for name, (needed, shape) in fields.items():
        found = getattr(getattr(cells, name), "shape", None)
        if found != shape and (needed or found is not None):
            raise ValueError(f"This Config needs Cells.{name} of shape {shape}, not {found}.")


def covariate_matrix(config: Config, cells: Cells, n_cells: int) -> Array:
    """One-hot batches and categories, then continuous covariates: shape (cells, n_covariates)."""
    check_shapes(config, cells, n_cells)
    columns = [
        _one_hot(jnp.zeros(n_cells, int) if cells.batch is None else cells.batch, config.n_batches)
    ]
    columns += [_one_hot(cells.categorical[:, i], n) for i, n in enumerate(config.n_categories)]
    if config.n_continuous:
        columns.append(cells.continuous)
    return jnp.concatenate(columns, axis=1)


def _one_hot(codes: Array, n_levels: int) -> Array:
    # Compiled code cannot raise, so a code out of range gives NaN rather than a plausible number.
    known = (codes >= 0) & (codes < n_levels)
    return jnp.where(known[:, None], jax.nn.one_hot(codes, n_levels), jnp.nan)
