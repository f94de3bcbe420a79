"""The device in use, and how much of its memory and of the host's an array may take."""

import math
from typing import Any

import jax
import psutil

CPU_DENSE_BUDGET = 512 * 2**20


def current() -> Any:
    """The device that JAX computes on, `jax.default_device` included."""
    return next(iter(jax.device_put(0.0).devices()))


def dense_budget() -> int:
    """The bytes that dense counts may take: 512 MiB, or a quarter of an accelerator's memory."""
    statistics = current().memory_stats() or {}
    return statistics.get("bytes_limit", 4 * CPU_DENSE_BUDGET) // 4


def require_memory(shape: tuple[int, ...], bytes_per_value: int, advice: str) -> None:
    """Raise `MemoryError` before an array is made that the host cannot hold."""
    needed, free = math.prod(shape) * bytes_per_value, psutil.virtual_memory().available
    if needed > 0.8 * free:
        raise MemoryError(
            f"A result of shape {shape} needs {needed / 2**30:,.1f} GiB, and "
            f"{free / 2**30:,.1f} GiB of memory are free. {advice}"
        )
