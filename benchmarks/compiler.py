"""What each piece of `jaxscvi/compiler/` gains: a training step without it, over the usual step.

    python benchmarks/compiler.py pbmc.h5ad

The variants take turns in one process, so that a drift in the machine's speed meets them all.
"""

import argparse
import time
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import anndata
import jax
import numpy as np

from jaxscvi import SCVI, core
from jaxscvi.compiler import cpu_forms, hashed_noise, products

STEPS, STEP_CELLS = 8, 128


def plain(*forms: cpu_forms.CpuForm) -> Any:
    def call(form: cpu_forms.CpuForm, *arrays: Any) -> Any:
        return (form.plain if form in forms else form.tuned)(*arrays)

    return patch.object(cpu_forms.CpuForm, "__call__", call)


WITHOUT = {
    "nothing": nullcontext(),
    "logarithms": plain(cpu_forms.log, cpu_forms.log1p),
    "one_hot_product": plain(cpu_forms.one_hot_product),
    "row_sums": plain(cpu_forms.row_sums),
    "hashed_noise": patch.object(hashed_noise, "uniform", jax.random.uniform),
    "bfloat16": patch.object(products, "_LEAST_WEIGHTS", np.inf),
    "compiler options": patch("jaxscvi.compiler.programs.tuned", lambda f, *_, **__: jax.jit(f)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--rounds", type=int, default=100)
    args = parser.parse_args()

    adata, key = anndata.read_h5ad(args.file), jax.random.key(0)
    model = SCVI(adata, batch_key="batch" if "batch" in adata.obs else None)
    cells = model.get_cells()
    variables = core.init_variables(model.vae, key, core.summarise(model.vae.config, cells))
    order = np.random.default_rng(0).integers(adata.n_obs, size=(STEPS, STEP_CELLS))
    cells, order = jax.device_put((cells, order))
    # An optimiser object of its own makes each variant a program of its own.
    optimizers = (core.default_optimizer(STEPS + i, *adata.shape) for i in range(len(WITHOUT)))
    states = [core.init(model.vae, key, variables, optimizer) for optimizer in optimizers]

    seconds = np.zeros((args.rounds + 1, len(WITHOUT)))
    for times in seconds:
        for i, change in enumerate(WITHOUT.values()):
            with change:
                start = time.perf_counter()
                jax.block_until_ready(core.train_epoch(states[i], cells, order))
                times[i] = time.perf_counter() - start
    print(f"A step takes {np.median(seconds[1:, 0]) / STEPS * 1e3:.2f} ms.")
    quartiles = np.percentile(seconds[1:] / seconds[1:, :1], [25, 50, 75], axis=0).T
    for name, (low, ratio, high) in list(zip(WITHOUT, quartiles, strict=True))[1:]:
        print(f"Without {name:18}{ratio:.2f} times as long (quartiles {low:.2f} and {high:.2f})")


if __name__ == "__main__":
    main()
