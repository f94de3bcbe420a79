"""Sparse counts in a form that JAX can take a minibatch from."""

from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from scipy import sparse

# Rows are padded to a multiple of this share of the genes, so that few shapes need compiling.
_WIDTH_STEP = 1 / 16


class PaddedRows(struct.PyTreeNode):
    """Each cell's non-zero counts and their genes, padded with zeros: shape (cells, width)."""

    counts: Any
    genes: Any
    n_genes: int = struct.field(pytree_node=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the dense counts."""
        return (*self.counts.shape[:-1], self.n_genes)

    def todense(self) -> jax.Array:
        """The counts, of shape (cells, genes)."""
        zeros = jnp.zeros(self.n_genes, self.counts.dtype)
        return jax.vmap(lambda counts, genes: zeros.at[genes].add(counts))(self.counts, self.genes)


class Nonzeros(struct.PyTreeNode):
    """A minibatch as its non-zero counts with their cells and genes: shape (shards, capacity).

    A shard is one device's cells, which it numbers from 0. Padding names a cell past its last.
    """

    counts: Any
    cells: Any
    genes: Any
    shard_shape: tuple[int, int] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, counts: sparse.csr_array, shard_size: int, capacity: int, dtype: Any) -> "Nonzeros":
        """Each run of `shard_size` cells as a shard of at most `capacity` counts, on the host."""
        bounds, n_genes = counts.indptr[::shard_size], counts.shape[1]
        shape = (len(bounds) - 1, capacity)
        values, genes = np.zeros(shape, dtype), np.zeros(shape, np.min_scalar_type(n_genes))
        for shard, (start, stop) in enumerate(pairwise(bounds)):
            values[shard, : stop - start] = counts.data[start:stop]
            genes[shard, : stop - start] = counts.indices[start:stop]
        lengths = np.diff(counts.indptr).reshape(-1, shard_size)
        lengths = np.column_stack([lengths, capacity - lengths.sum(axis=1)])
        numbers = np.arange(shard_size + 1, dtype=np.min_scalar_type(shard_size))
        cells = np.tile(numbers, len(lengths)).repeat(lengths.ravel()).reshape(shape)
        return cls(values, cells, genes, (shard_size, n_genes))

    def todense(self) -> jax.Array:
        """The counts, of shape (cells, genes)."""

        def expand(counts: jax.Array, cells: jax.Array, genes: jax.Array) -> jax.Array:
            return jnp.zeros(self.shard_shape).at[cells, genes].set(counts, mode="drop")

        shards = jax.vmap(expand)(self.counts.astype(float), self.cells, self.genes)
        return shards.reshape(-1, self.shard_shape[1])


def dense(counts: Any) -> Any:
    """A dense array from any kind of counts."""
    if sparse.issparse(counts):
        return counts.toarray()
    return counts.todense() if hasattr(counts, "todense") else counts


def to_scipy(counts: Any) -> sparse.csr_array:
    """Any kind of counts, on the host."""
    if isinstance(counts, PaddedRows):
        values, genes = np.ravel(counts.counts), np.ravel(counts.genes)
        cells = np.arange(counts.shape[0]).repeat(counts.genes.shape[1])
    elif hasattr(counts, "n_batch"):  # JAX's BCSR or BCOO, whose padding lies out of bounds.
        listed = counts.to_bcoo() if hasattr(counts, "to_bcoo") else counts
        listed = listed.update_layout(n_batch=0, n_dense=0)
        inside = (np.asarray(listed.indices) < counts.shape).all(axis=1)
        values = np.asarray(listed.data)[inside]
        cells, genes = np.asarray(listed.indices)[inside].T
    else:
        matrix = sparse.csr_array(counts if sparse.issparse(counts) else np.asarray(dense(counts)))
        return matrix if matrix.has_canonical_format else matrix.tocoo().tocsr()  # It sums repeats.
    return sparse.csr_array((values, (cells, genes)), counts.shape)


def with_row_per_cell(counts: Any) -> Any:
    """Sparse counts as `PaddedRows`, or dense if that is no larger. Others stay as they are."""
    if not (sparse.issparse(counts) or (hasattr(counts, "nse") and is_concrete(counts.data))):
        return counts
    matrix, n_genes = to_scipy(counts), counts.shape[1]
    lengths, step = np.diff(matrix.indptr), max(1, int(n_genes * _WIDTH_STEP))
    filled = np.arange(-(-lengths.max(initial=1) // step) * step) < lengths[:, None]
    if 2 * filled.shape[1] >= n_genes:
        return matrix.toarray()
    values, genes = np.zeros(filled.shape, matrix.dtype), np.zeros(filled.shape, np.int32)
    values[filled], genes[filled] = matrix.data, matrix.indices
    return PaddedRows(values, genes, n_genes)


def is_concrete(array: Any) -> bool:
    """Whether `array` has values that the host can read, as it has not inside `jit` or `vmap`."""
    return isinstance(array, np.ndarray | jax.Array) and not isinstance(array, jax.core.Tracer)
