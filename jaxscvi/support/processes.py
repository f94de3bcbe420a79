"""Sharing a pass over the data between the processes of `jax.distributed`."""

import jax
import numpy as np
from jax.experimental import multihost_utils


def own_share(n: int) -> slice:
    """The part of `n` items that falls to this process."""
    rank, count = jax.process_index(), jax.process_count()
    return slice(n * rank // count, n * (rank + 1) // count)


def largest(number: int) -> int:
    """The largest `number` of any process. They must all call this."""
    return int(multihost_utils.process_allgather(np.int32(number)).max())


def add_up(array: np.ndarray) -> np.ndarray:
    """The sum of `array` over all processes, which must all call this."""
    if jax.process_count() == 1:
        return array
    words = np.ascontiguousarray(array).view(np.uint32)  # JAX would round 64-bit numbers.
    total = np.zeros_like(array)
    for rank in range(jax.process_count()):
        sent = multihost_utils.broadcast_one_to_all(words, rank == jax.process_index())
        total += np.asarray(sent).view(array.dtype)
    return total
