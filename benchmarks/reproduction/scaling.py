"""The paper's Figure 1b: each method's time against the cells, until it runs out."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import anndata
import harness
import pandas as pd
import psutil
from atlases import atlas

from reproduction import rivals
from reproduction.fits import MODELS, Fits

SIZES, N_GENES = (1_000, 4_000, 16_000, 64_000, 256_000, 1_000_000), 720
METHODS = ("jaxscvi", "scvi-tools", "PCA", "FA", "Harmony", "MNN", "DCA", "SIMLR", "MAGIC")
MOST_BYTES = 16 * 2**30


def times(fits: Fits) -> pd.DataFrame:
    """A row per method and size. Its `outcome` is "done", "out of time" or "out of memory"."""
    return pd.DataFrame(row for method in fits.chosen(*METHODS) for row in _of(fits, method))


def _of(fits: Fits, method: str) -> Iterator[dict]:
    for n_cells in SIZES:
        name = f"{n_cells} cells in {fits.args.seconds} s"
        found = fits.kept(method, name, partial(_measure, fits, method, n_cells))
        yield {"method": method, "cells": n_cells} | {k: x.item() for k, x in found.items()}
        if found["outcome"] != "done":
            return


def _measure(fits: Fits, method: str, n_cells: int) -> dict:
    file = atlas(fits.args.data / "pbmc.h5ad", fits.args.out, n_cells, N_GENES)["file"].resolve()
    with tempfile.TemporaryDirectory() as folder:
        if method in MODELS:
            job = {"task": "embed", "file": file, "to": "z.npy", "batch_key": "batch", "seed": 0}
            command = harness.worker_command(fits.args, job | MODELS[method])
        else:
            source = rivals.write_input(anndata.read_h5ad(file), Path(folder, "cells.npz"))
            command = rivals.command(method, fits.environments, source)
        return _watch(command, Path(folder), fits.args.seconds)


def _watch(command: list, folder: Path, most_seconds: float) -> dict:
    """Run `command` in `folder`, and end it and its children at either limit."""
    log, start, peak, outcome = folder / "log.txt", time.perf_counter(), 0, "done"
    with log.open("w") as file:
        process = psutil.Popen(command, cwd=folder, stdout=file, stderr=subprocess.STDOUT)
    while process.poll() is None and outcome == "done":
        time.sleep(0.1)
        family = [process, *process.children(recursive=True)]
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, *(member.memory_info().rss for member in family))
        if peak > MOST_BYTES:
            outcome = "out of memory"
        elif time.perf_counter() - start > most_seconds:
            outcome = "out of time"
    seconds = time.perf_counter() - start
    if outcome != "done":
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
    elif process.returncode:
        if "MemoryError" not in log.read_text():
            sys.exit(log.read_text())
        outcome = "out of memory"
    return {"seconds": seconds, "peak_mib": peak / 2**20, "outcome": outcome}
