"""Getting shuffled minibatches to the device, a leg of many steps at a time."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxscvi import core, device
from jaxscvi.data.dataset import Dataset

# Counts in one leg. It bounds the memory of a streamed chunk, and how long Ctrl-C has to wait.
_LEG_ENTRIES = 2**26


class Feed:
    """Cuts each epoch into legs of one shape, so that one compiled program runs them all.

    An epoch sees every cell once, and a few twice to fill its last minibatch.
    """

    def __init__(self, data: Dataset, rows: np.ndarray, batch_size: int) -> None:
        self.data, self.rows = data, rows
        n_genes, n_steps = data.counts.shape[1], math.ceil(len(rows) / batch_size)
        self.legs_per_epoch = math.ceil(n_steps / max(1, _LEG_ENTRIES // (batch_size * n_genes)))
        self.leg_shape = (math.ceil(n_steps / self.legs_per_epoch), batch_size)
        self.steps_per_epoch = self.legs_per_epoch * self.leg_shape[0]
        self.dense_bytes = len(rows) * n_genes * data.compact_dtype.itemsize

    def legs(
        self, n_epochs: int, rng: np.random.Generator
    ) -> Iterator[tuple[core.Cells, np.ndarray]]:
        """Yield the arguments of `train_epoch`: cells on the device, and their order."""
        everything = self._send_all() if self.dense_bytes <= device.dense_budget() else None
        for _ in range(n_epochs):
            shuffled = rng.permutation(len(self.rows)).astype(np.int32)
            for order in np.resize(shuffled, (self.legs_per_epoch, *self.leg_shape)):
                if everything is not None:
                    yield everything, order
                else:
                    yield (
                        self._send(self.rows[order.ravel()]),
                        np.arange(order.size, dtype=np.int32).reshape(order.shape),
                    )

    def _send(self, rows: np.ndarray) -> core.Cells:
        return jax.device_put(self.data.take(rows, self.data.compact_dtype))

    def _send_all(self) -> core.Cells:
        """In pieces, as an accelerator may hold more than the host's budget."""
        n_pieces = math.ceil(self.dense_bytes / device.CPU_DENSE_BUDGET)
        pieces = [self._send(rows) for rows in np.array_split(self.rows, n_pieces)]
        return (
            pieces[0] if len(pieces) == 1 else jax.tree.map(lambda *x: jnp.concatenate(x), *pieces)
        )
