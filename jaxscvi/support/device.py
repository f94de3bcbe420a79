"""What differs between devices: memory budgets and compiler options. The programs are the same."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import psutil

CPU_DENSE_BUDGET = 512 * 2**20

_CPU_OPTIONS = {
    # That library is quick at matrix products, but slow at the step's reductions.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_prefer_vector_width": 512,
    "xla_backend_optimization_level": 1,  # Higher levels compile for longer, to no gain.
}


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


@functools.cache
def tuned(
    function: Callable[..., Any], platform: str, outputs: Any = None, donated: str | None = None
) -> Callable[..., Any]:
    """`function`, jitted with the options that suit `platform`, and a sharding of `outputs`.

    The argument named `donated` gives its memory to the results.
    """
    options = _CPU_OPTIONS if platform == "cpu" else None
    try:
        jax.jit(lambda: 0, compiler_options=options)()
    except jax.errors.JaxRuntimeError:  # XLA renames its options from time to time.
        options = None
    return jax.jit(
        function, out_shardings=outputs, donate_argnames=donated, compiler_options=options
    )
