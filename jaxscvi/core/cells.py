"""The arrays that describe a set of cells."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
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
    label
        For training scANVI: integer codes, with -1 for no label, shape (cells,).
    measured
        A mask of shape (cells, genes). Where it is False, the count is unknown and is ignored.
    """

    counts: Any = None
    batch: Any = None
    categorical: Any = None
    continuous: Any = None
    size_factor: Any = None
    label: Any = None
    measured: Any = None

    def take(self, rows: Any) -> "Cells":
        """The cells at `rows`: positions, a mask or a slice."""
        return jax.tree.map(lambda values: values[rows], self)


def only_measured(cells: Cells, values: Any) -> Any:
    """`values`, of shape (cells, genes), with zeros for the genes that were not measured."""
    return values if cells.measured is None else jnp.where(cells.measured, values, 0)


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
    batch = np.zeros(n_cells, np.int32) if cells.batch is None else cells.batch
    return [batch, *(cells.categorical[:, i] for i in range(len(config.n_categories)))]


def covariate_matrix(config: Config, cells: Cells, n_cells: int) -> Array:
    """One-hot batches and categories, then continuous covariates: shape (cells, n_covariates).

    A level that came with a query has no column.
    """
    check_shapes(config, cells, n_cells)
    # Compiled code cannot raise, so a code out of range gives NaN rather than a plausible number.
    columns = [
        jnp.where(((codes >= 0) & (codes < n))[:, None], jax.nn.one_hot(codes, width), jnp.nan)
        for codes, n, width in zip(
            level_codes(config, cells, n_cells), config.levels, config.reference_levels, strict=True
        )
    ]
    if config.n_continuous:
        columns.append(cells.continuous)
    return jnp.concatenate(columns, axis=1)
