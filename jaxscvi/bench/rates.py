"""Timing the calls that users make, and the device's own matrix products."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from anndata import AnnData

from jaxscvi import core, datasets
from jaxscvi.model import SCVI
from jaxscvi.support import device
from jaxscvi.train import loop
from jaxscvi.train.feed import Feed
from jaxscvi.train.placement import Placement
from jaxscvi.train.plan import Plan
from jaxscvi.train.split import Split

_DISTINCT_CELLS = 512
_KEPT_COUNTS = 0.02  # It leaves about a tenth of the entries above zero, as droplets do.
_MOST_REPEATS = 10**4  # And so the most epochs that a measurement can take.


def simulated(n_cells: int, n_genes: int) -> AnnData:
    """Sparse counts in two batches. Cells repeat, which is quick to make and no quicker to fit."""
    adata, rng = datasets.simulate(_DISTINCT_CELLS, n_genes), np.random.default_rng(0)
    kept = max(_KEPT_COUNTS, 10 / n_genes)
    adata.X.data[:] = rng.binomial(adata.X.data.astype(int), kept)
    adata.X.eliminate_zeros()
    rows = np.arange(n_cells) % _DISTINCT_CELLS
    return AnnData(adata.X[rows], {"batch": adata.obs.batch.array[rows]})


def timed(call: Callable[[], Any], seconds: float) -> tuple[float, float]:
    """The median seconds of a call after the first, and how much longer the first one took."""
    ends = [time.perf_counter()]
    while len(ends) < 4 or (ends[-1] - ends[1] < seconds and len(ends) < _MOST_REPEATS):
        jax.block_until_ready(call())
        ends.append(time.perf_counter())
    first, *rest = np.diff(ends)
    return float(np.median(rest)), float(max(0, first - np.median(rest)))


def of_matrices(seconds: float) -> dict[str, float]:
    """Billions of operations a second in a large product, for each type of its factors."""
    n = 1024 if device.current().platform == "cpu" else 8192
    product = jax.jit(partial(jnp.matmul, preferred_element_type=jnp.float32))
    values, found = np.random.default_rng(0).random((n, n), np.float32), {}
    for kind in ("float32", "bfloat16"):
        factor = jnp.asarray(values, kind)
        found[kind] = 2e-9 * n**3 / timed(partial(product, factor, factor), seconds)[0]
    return found


def of_model(n_genes: int, batch_sizes: list[int], seconds: float) -> Iterator[dict[str, Any]]:
    """A row for each task. Its "gflops" count only the products with a weight for each gene."""

    def row(task: str, call: Any, n_cells: int, width: int, batch_size: int | None = None) -> dict:
        each, compiling = timed(call, seconds)
        return {
            "task": task,
            "n_genes": n_genes,
            "batch_size": batch_size,
            "cells_per_second": n_cells / each,
            "compile_seconds": compiling,
            "peak_mib": device.peak_bytes() / 2**20,
            "gflops": 2e-9 * n_genes * width * n_cells / each,
        }

    model = SCVI(simulated(max(32, 16 * batch_sizes[-1]), n_genes), batch_key="batch")
    config, data = model.vae.config, model._training_data()
    rows, hidden = np.arange(len(data)), config.n_hidden
    # The first layer has one gradient, and each head has two.
    trained_width = 2 * hidden + 3 * (hidden + min(hidden, config.gate_units or hidden))
    for size in batch_sizes:
        feed = Feed(data, rows, size, Placement())
        n_cells = int(np.prod(feed.scan_shape))
        scans = feed.scans(_MOST_REPEATS, np.random.default_rng(0))
        yield row("Feeding", partial(next, scans), n_cells, 0, size)
        plan = Plan(n_epochs=_MOST_REPEATS, batch_size=size, enable_progress_bar=False)
        training = loop.run(model.vae, None, data, Split(rows), plan, seed=0, epochs_done=0)
        yield row("Training", partial(next, training), n_cells, trained_width, size)
    model.variables = next(training)[0]
    yield row("Embedding", model.get_latent_representation, len(rows), hidden)
    n_pairs = 5000
    call = bayes_factors(model, n_pairs)
    yield row("Bayes factors", call, 2 * n_pairs, config.n_batches * hidden)


def bayes_factors(model: SCVI, n_pairs: int) -> Callable[[], core.BayesFactors]:
    """The call that compares two sets of the model's cells, which are encoded already."""
    evaluator = model._select(None)
    sides = (evaluator.on(rows) for rows in np.arange(_DISTINCT_CELLS // 16).reshape(2, -1))
    a, b = jax.device_put([(side.collect(core.encode), side.covariates) for side in sides])
    return partial(core.bayes_factors, model.vae, model.variables, model._key, a, b, n_pairs)
