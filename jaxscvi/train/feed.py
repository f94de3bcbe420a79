"""Getting shuffled minibatches to the devices, a scan of many steps at a time."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

import jax
import numpy as np
from scipy.sparse import csr_array

from jaxscvi import core
from jaxscvi.core.sparse import Nonzeros
from jaxscvi.data.dataset import Dataset
from jaxscvi.support import processes
from jaxscvi.train.placement import Placement

# Cells times genes in one scan. It bounds its memory, and how long Ctrl-C has to wait.
_SCAN_ENTRIES = 2**25
# Non-zero counts in the buffer that shuffles a file, and the blocks that it is read in.
_BUFFER_ENTRIES = 12_000_000
_BUFFER_BLOCKS = 256
_LEAST_BLOCK = 16
# A minibatch from disk joins this many shards, each with blocks of its own. A process reads only
# its shards, and 1, 2, 4 or 8 processes see the very same minibatches.
_SHARDS = 8
# A minibatch has room for this many standard deviations over the mean of its non-zero counts.
_SPARE_ROOM = 5


class Feed:
    """Cuts each epoch into scans of one shape, so that one compiled program runs them all.

    An epoch sees every cell once, and a few twice to fill its last minibatch.
    """

    def __init__(
        self, data: Dataset, rows: np.ndarray, batch_size: int, placement: Placement
    ) -> None:
        self.data, self.rows, self.placement = data, rows, placement
        n_genes, n_detected = data.counts.shape[1], data.facts.n_detected[rows]
        n_entries = n_detected.sum(dtype=np.int64)
        self.n_buffers = math.ceil(n_entries / _BUFFER_ENTRIES) if data.on_disk else 1
        n_steps = math.ceil(len(rows) / batch_size / self.n_buffers)
        self.scans_per_buffer = math.ceil(n_steps / max(1, _SCAN_ENTRIES // (batch_size * n_genes)))
        self.scan_shape = (math.ceil(n_steps / self.scans_per_buffer), batch_size)
        self.scans_per_epoch = self.n_buffers * self.scans_per_buffer
        self.steps_per_epoch = self.scans_per_epoch * self.scan_shape[0]
        self.shard_size = size = batch_size // placement.n_devices
        spread = _SPARE_ROOM * math.sqrt(size) * n_detected.std()
        self.capacity = min(_rounded_up(size * n_detected.mean() + spread), size * n_genes)

    def scans(self, n_epochs: int, rng: np.random.Generator, skip: int = 0) -> Iterator[core.Cells]:
        """Yield each scan after the first `skip`, as cells of shape (steps, minibatch, ...).

        Their counts are `Nonzeros`, for the device to make dense a step at a time.
        """
        if self.data.on_disk:
            buffers = chain.from_iterable(self.buffers(rng) for _ in range(n_epochs))
            skipped_buffers, skip = divmod(skip, self.scans_per_buffer)
            yield from self._from_disk(islice(buffers, skipped_buffers, None), skip)
            return
        shape = (self.scans_per_epoch, *self.scan_shape)
        own = self.placement.own_share(self.scan_shape[1])
        epochs = (np.resize(rng.permutation(len(self.rows)), shape) for _ in range(n_epochs))
        for order in islice(chain.from_iterable(epochs), skip, None):
            rows = self.rows[order[:, own]]
            yield self._send(rows, self.data.counts[rows.ravel()])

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

    def _from_disk(self, buffers: Iterator[np.ndarray], skip: int) -> Iterator[core.Cells]:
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
                    yield self._send(scan, counts[rows.searchsorted(scan.ravel())])
                skip = 0

    def _send(self, rows: np.ndarray, counts: csr_array) -> core.Cells:
        needed = np.diff(counts.indptr[:: self.shard_size]).max()
        if self.placement.n_processes > 1:
            needed = processes.largest(needed)
        if needed > self.capacity:  # A new shape compiles again, so leave room to spare.
            self.capacity = _rounded_up(1.25 * needed)
        shards = Nonzeros.of(counts, self.shard_size, self.capacity, self.data.compact_dtype)
        by_step = jax.tree.map(lambda x: x.reshape(len(rows), -1, self.capacity), shards)
        return self.placement.split(self.data.without_counts(rows)._replace(counts=by_step))


def _rounded_up(n: float) -> int:
    """To four binary digits at most, so that like data sets share a compiled program."""
    unit = 2 ** max(12, math.floor(math.log2(n)) - 3)
    return math.ceil(n / unit) * unit
