"""Getting shuffled minibatches to the devices, a scan of many steps at a time."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

import jax
import jax.numpy as jnp
import numpy as np

from jaxscvi import core
from jaxscvi.data.dataset import Dataset
from jaxscvi.support import device
from jaxscvi.train.placement import Placement

# Counts in one scan. It bounds the memory of a streamed chunk, and how long Ctrl-C has to wait.
_SCAN_ENTRIES = 2**25
# Non-zero counts in the buffer that shuffles a file, and the blocks that it is read in.
_BUFFER_ENTRIES = 12_000_000
_BUFFER_BLOCKS = 256
_LEAST_BLOCK = 16
# A minibatch from disk joins this many shards, each with blocks of its own. A process reads only
# its shards, and 1, 2, 4 or 8 processes see the very same minibatches.
_SHARDS = 8

Scan = tuple[core.Cells, jax.Array | None]


class Feed:
    """Cuts each epoch into scans of one shape, so that one compiled program runs them all.

    An epoch sees every cell once, and a few twice to fill its last minibatch.
    """

    def __init__(
        self, data: Dataset, rows: np.ndarray, batch_size: int, placement: Placement
    ) -> None:
        self.data, self.rows, self.placement = data, rows, placement
        n_genes, n_entries = data.counts.shape[1], data.facts.n_detected[rows].sum(dtype=np.int64)
        self.n_buffers = math.ceil(n_entries / _BUFFER_ENTRIES) if data.on_disk else 1
        n_steps = math.ceil(len(rows) / batch_size / self.n_buffers)
        self.scans_per_buffer = math.ceil(n_steps / max(1, _SCAN_ENTRIES // (batch_size * n_genes)))
        self.scan_shape = (math.ceil(n_steps / self.scans_per_buffer), batch_size)
        self.scans_per_epoch = self.n_buffers * self.scans_per_buffer
        self.steps_per_epoch = self.scans_per_epoch * self.scan_shape[0]
        self.dense_bytes = len(rows) * data.dense_bytes

    def scans(self, n_epochs: int, rng: np.random.Generator, skip: int = 0) -> Iterator[Scan]:
        """Yield each scan after the first `skip`.

        It is all the cells and their order, of shape (steps, minibatch); or, where they do not fit
        on the device, cells of shape (steps, minibatch, ...) and None.
        """
        if self.data.on_disk:
            buffers = chain.from_iterable(self.buffers(rng) for _ in range(n_epochs))
            skipped_buffers, skip = divmod(skip, self.scans_per_buffer)
            yield from self._from_disk(islice(buffers, skipped_buffers, None), skip)
            return
        shape = (self.scans_per_epoch, *self.scan_shape)
        own = self.placement.own_share(self.scan_shape[1])
        epochs = (np.resize(rng.permutation(len(self.rows)), shape) for _ in range(n_epochs))
        everything = self._send_all() if self.dense_bytes <= device.dense_budget() else None
        for order in islice(chain.from_iterable(epochs), skip, None):
            if everything is None:
                cells = self.data.dense(self.rows[order[:, own]], compact=True)
                yield self.placement.split(cells), None
            else:
                yield everything, self.placement.split(order[:, own].astype(np.int32))

    def buffers(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """An epoch of this process's rows, a buffer at a time: shape (scans, steps, columns).

        Each shard of a buffer takes one block from every stretch of the file. So a file sorted by
        study and type gives every buffer nearly the make-up of the whole.
        """
        n_steps, batch_size = self.scan_shape
        n_shards = math.lcm(math.gcd(batch_size, _SHARDS), self.placement.n_processes)
        n_pools = self.n_buffers * n_shards
        pool_size = len(self.rows) // n_pools
        n_stretches = max(1, min(_BUFFER_BLOCKS // n_shards, pool_size // _LEAST_BLOCK))
        # Dealing out each stretch's remainder in turn keeps the pools within one cell in size.
        pools: list[list[np.ndarray]] = [[] for _ in range(n_pools)]
        dealt = 0
        for stretch in np.array_split(self.rows, n_stretches):
            sizes = np.bincount((dealt + np.arange(len(stretch))) % n_pools)
            dealt += len(stretch)
            order = rng.permutation(len(sizes))
            for pool, block in zip(order, np.split(stretch, sizes[order].cumsum()), strict=False):
                pools[pool].append(block)
        shape = (self.scans_per_buffer, n_steps, batch_size // n_shards)
        for start in range(0, n_pools, n_shards):
            shards = [
                np.resize(rng.permutation(np.concatenate(pool or [self.rows])), shape)
                for pool in pools[start : start + n_shards]
            ]
            yield np.concatenate(shards[self.placement.own_share(n_shards)], axis=-1)

    def _from_disk(self, buffers: Iterator[np.ndarray], skip: int) -> Iterator[Scan]:
        def read_next() -> tuple | None:
            if (scans := next(buffers, None)) is None:
                return None
            rows = np.unique(scans)
            return scans, rows, self.data.counts[rows]

        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(read_next)
            while (buffer := coming.result()) is not None:
                coming = reader.submit(read_next)
                scans, rows, counts = buffer
                for scan in scans[skip:]:
                    cells = self.data.dense(scan, counts[rows.searchsorted(scan.ravel())], True)
                    yield self.placement.split(cells), None
                skip = 0

    def _send_all(self) -> core.Cells:
        """In pieces, as an accelerator may hold more than the host's budget."""
        pieces = [
            self.placement.replicate(self.data.dense(rows, compact=True))
            for rows in np.array_split(self.rows, -(-self.dense_bytes // device.CPU_DENSE_BUDGET))
        ]
        return jax.tree.map(lambda *x: jnp.concatenate(x), *pieces) if pieces[1:] else pieces[0]
