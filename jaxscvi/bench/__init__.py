"""How fast a device trains and uses the default model, on simulated cells. See `jaxscvi bench`."""

from collections.abc import Sequence
from typing import Any

import jax
import pandas as pd

from jaxscvi.bench import checks, rates
from jaxscvi.support import device
from jaxscvi.support.messages import logger, require_between, require_whole
from jaxscvi.support.versions import versions

__all__ = ["run", "summary"]
_MOST_GENES, _LARGEST_MINIBATCH = 100_000, 2**16


def run(
    n_genes: Sequence[int] = (2000, 10_000),
    batch_sizes: Sequence[int] | None = None,
    seconds: float = 2.0,
) -> dict[str, Any]:
    """Measure the device that JAX computes on. Use `jax.default_device` to choose another.

    Parameters
    ----------
    n_genes, batch_sizes
        The sizes to measure. Minibatches are by default 128 and 256, or on an accelerator 256,
        1,024 and 4,096.
    seconds
        How long to repeat each measurement for.

    Returns
    -------
    Plain values, fit for JSON: the "device", "versions", its "matrix_gflops" by type, a list of
    "rates", and the "checks" against the CPU in 64 bits. "ok" says whether all of those hold.
    """
    if batch_sizes is None:
        batch_sizes = (128, 256) if device.current().platform == "cpu" else (256, 1024, 4096)
    _require_sizes("n_genes", n_genes, 50, _MOST_GENES)
    _require_sizes("batch_sizes", batch_sizes, 2, _LARGEST_MINIBATCH)
    require_between("seconds", seconds, 0, 3600, "[]")
    if "cpu" not in (jax.config.values["jax_platforms"] or "cpu"):
        raise ValueError("The checks need the CPU too. Add cpu to JAX_PLATFORMS, as in cuda,cpu.")

    found: list[dict[str, Any]] = []
    for size in sorted(n_genes):  # A peak of memory cannot be reset, so the sizes must rise.
        logger.info("Measuring %s genes.", f"{size:,}")
        found += rates.of_model(int(size), sorted(map(int, batch_sizes)), seconds)
    matrix_gflops = rates.of_matrices(seconds)
    for rate in found:
        rate["share_of_matrix_rate"] = rate["gflops"] / max(matrix_gflops.values())
    logger.info("Checking the results against the CPU's.")
    checked = checks.against_cpu(int(min(n_genes)))
    return {
        "device": device.description(),
        "versions": versions(),
        "matrix_gflops": matrix_gflops,
        "rates": found,
        "checks": checked,
        "ok": all(check["ok"] for check in checked),
    }


def _require_sizes(name: str, sizes: Sequence[int], least: int, most: int) -> None:
    if not (pd.api.types.is_list_like(sizes) and len(sizes)):
        raise ValueError(f"{name} must be a list of sizes, such as [1000], not {sizes!r}.")
    for size in sizes:
        require_whole(name, size, least)
        require_between(name, size, least, most, "[]")


def summary(results: dict[str, Any]) -> str:
    """The `results` of `run`, as text."""
    columns = {
        "task": ("Task", "{}"),
        "n_genes": ("Genes", "{:,}"),
        "batch_size": ("Minibatch", "{:,.0f}"),
        "cells_per_second": ("Cells/s", "{:,.0f}"),
        "compile_seconds": ("Compiling", "{:.1f} s"),
        "peak_mib": ("Peak", "{:,.0f} MiB"),
        "share_of_matrix_rate": ("Of matrix rate", "{:.0%}"),
    }
    found = pd.DataFrame(results["rates"])
    found.loc[found.task == "Feeding", ["compile_seconds", "share_of_matrix_rate"]] = None
    table = pd.DataFrame(
        {
            title: found[key].map(form.format, na_action="ignore")
            for key, (title, form) in columns.items()
        }
    )
    speeds = (f"{rate:,.0f} GFLOP/s in {kind}" for kind, rate in results["matrix_gflops"].items())
    lines = [
        f"Device: {results['device']}",
        ", ".join(f"{name} {number}" for name, number in results["versions"].items()),
        f"Matrix products: {', '.join(speeds)}\n",
        table.to_string(index=False, na_rep=""),
        "\nAgainst the CPU in 64 bits:",
    ]
    for check in results["checks"]:
        verdict = "within" if check["ok"] else "FAILED, as it is NOT within"
        lines.append(f"  {check['name']}: {check['error']:.1e}, {verdict} {check['limit']}")
    return "\n".join(lines)
