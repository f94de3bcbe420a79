"""The arrays that describe a set of cells."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.sparse import issparse

from jaxscvi.core.sparse import dense, is_concrete, with_row_per_cell


class Cells(NamedTuple):
    """A minibatch or a whole data set, as a pytree of NumPy or JAX arrays.

    Attributes
    ----------
    counts
        Shape (cells, genes): dense, SciPy sparse, or JAX's BCOO or BCSR. May be None where only
        the covariates matter, as in `decode`.
    batch
        Integer codes of the experimental batch, shape (cells,). May be None with one batch.
    categorical
        Integer codes, shape (cells, covariates).
    continuous
        Standardised numbers, shape (cells, covariates).
    size_factor
        Positive numbers on any scale, shape (cells,).
    label
        For training scANVI, or for a dispersion by label: integer codes, with -1 for no label,
        shape (cells,).
    measured
        A mask of shape (cells, genes). Where it is False, the count is unknown and is ignored.
    extra
        A dict of any further arrays with a row per cell, for parts of your own.
    posterior
        A `Posterior` that was stored, as in minified data. Outputs use it in place of the encoder.

    Examples
    --------
    >>> minibatch = cells.take(np.arange(64))
    >>> minibatch.counts.shape, minibatch.batch.shape
    ((64, 30), (64,))
    """

    counts: Any = None
    batch: Any = None
    categorical: Any = None
    continuous: Any = None
    size_factor: Any = None
    label: Any = None
    measured: Any = None
    extra: Any = None
    posterior: Any = None

    @property
    def n_cells(self) -> int:
        """The number of rows. Raise `ValueError` if the arrays differ in it."""
        arrays = [self.counts, *jax.tree.leaves(self._replace(counts=None))]
        if len(lengths := {x.shape[0] for x in arrays if x is not None}) > 1:
            raise ValueError(f"Cells need one row per cell, but their arrays have {lengths}.")
        return next(iter(lengths), 0)

    def take(self, rows: Any) -> "Cells":
        """The cells at `rows`: positions, a mask or a slice."""
        if np.ndim(rows) and (n_cells := self.n_cells) and is_concrete(rows) and rows.dtype != bool:
            require_rows("rows", rows, -n_cells, n_cells)
        if issparse(self.counts) and not isinstance(rows, jax.core.Tracer):
            others = jax.tree.map(lambda values: values[rows], self._replace(counts=None))
            return others._replace(counts=self.counts.tocsr()[rows])
        counts = with_row_per_cell(self.counts)
        cells = self._replace(counts=dense(counts) if hasattr(counts, "nse") else counts)
        return jax.tree.map(lambda values: values[rows], cells)


def _children(cells: Cells) -> tuple[list[tuple[Any, Any]], None]:
    """To `jit`, `vmap` and `device_put`, sparse counts too are arrays with a row per cell."""
    fields = cells._replace(counts=with_row_per_cell(cells.counts))._asdict()
    return [(jax.tree_util.GetAttrKey(name), value) for name, value in fields.items()], None


jax.tree_util.register_pytree_with_keys(Cells, _children, lambda _, fields: Cells(*fields))
jax.export.register_namedtuple_serialization(Cells, serialized_name="jaxscvi.Cells")


def require_rows(name: str, rows: Any, least: int, n_cells: int) -> None:
    """Raise `IndexError` for a row out of range, where JAX would take the nearest one."""
    rows = np.asarray(rows)
    if len(outside := rows[(rows < least) | (rows >= n_cells)]):
        raise IndexError(f"{name} holds row {outside[0]}, but the cells are 0 to {n_cells - 1}.")


def only_measured(cells: Cells, values: Any) -> Any:
    """`values`, of shape (cells, genes), with zeros for the genes that were not measured."""
    return values if cells.measured is None else jnp.where(cells.measured, values, 0)


def measured_counts(cells: Cells) -> Array:
    """The counts as dense floats, with zeros for the genes that were not measured."""
    return jnp.asarray(only_measured(cells, dense(cells.counts)), float)
