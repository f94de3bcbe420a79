"""The device in use, and how much of the host's memory an array may take."""

import math
import platform
import sys
from typing import Any

import jax
import psutil

from jaxscvi.support.messages import require_choice


def current() -> Any:
    """The device that JAX computes on, `jax.default_device` included."""
    return next(iter(jax.device_put(0.0).devices()))


def description() -> str:
    """The `current` device, in words."""
    if (found := current()).platform == "cpu":
        return f"the CPU ({platform.machine()}, {psutil.cpu_count()} cores)"
    return f"{found.device_kind} ({found.platform} {found.id})"


def peak_bytes() -> int:
    """The most memory that the `current` device has held. On a CPU, that of the whole process."""
    if statistics := current().memory_stats():
        return statistics["peak_bytes_in_use"]
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


def require_memory(shape: tuple[int, ...], bytes_per_value: int, advice: str) -> None:
    """Raise `MemoryError` before an array is made that the host cannot hold."""
    needed, free = math.prod(shape) * bytes_per_value, psutil.virtual_memory().available
    if needed > 0.8 * free:
        raise MemoryError(
            f"A result of shape {shape} needs {needed / 2**30:,.1f} GiB, and "
            f"{free / 2**30:,.1f} GiB of memory are free. {advice}"
        )


def chosen(accelerator: str, devices: Any) -> Any:
    """Lightning's `accelerator` and `devices` as a list of JAX devices, or None for the `current`.

    JAX's own devices, and a mesh, stand for themselves.
    """
    require_choice("accelerator", accelerator, ("auto", "cpu", "gpu", "cuda", "tpu"))
    devices = (
        int(devices) if isinstance(devices, str) and devices.lstrip("-").isdigit() else devices
    )
    are_numbers = isinstance(devices, list | tuple) and {*map(type, devices)} == {int}
    if not (devices is None or isinstance(devices, str | int) or are_numbers):
        return devices
    try:
        backend = current().platform if accelerator == "auto" else accelerator
        local = jax.local_devices(backend=backend)
    except RuntimeError:
        raise ValueError(
            f"accelerator={accelerator!r}, but JAX finds only {description()}. Install "
            '"jax[cuda13]" or "jax[tpu]" for it, or pass accelerator="auto".'
        ) from None
    if isinstance(devices, str):
        require_choice("devices", devices, ("all", "auto"))
    if devices in ("all", -1):
        return jax.devices(backend)
    if devices in (None, "auto", 1):
        return None if current() in local else local[:1]
    numbers = devices if are_numbers else range(devices)
    if not numbers or not {*numbers} <= {*range(len(local))}:
        raise ValueError(f"devices={devices!r}, but jax.devices() has {len(local)} of that kind.")
    return None if (found := [local[i] for i in numbers]) == [current()] else found
