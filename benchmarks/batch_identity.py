"""How often a model tells its own batches from a stranger's that has the same name.

    python benchmarks/batch_identity.py pbmc.h5ad pancreas_tech.h5ad kang_donors.h5ad:donor

Each model trains on four fifths of the cells of all batches but the last. Three kinds of cells are
then given under each known batch's name: its held-out fifth, each of its cell types, and the batch
that was left out. The rows are sorted by type, so that no stretch of them looks like the whole.
"""

import argparse
import logging
from pathlib import Path

import anndata
import numpy as np
import pandas as pd

from jaxscvi import SCVI

MOST_CELLS, MOST_BATCHES = 5000, 3


def verdicts(reference: SCVI, cells: anndata.AnnData, name: str) -> dict[str, bool]:
    cells = cells.copy()
    cells.obs["batch"] = name
    mapped = SCVI.load_query_data(cells, reference)
    try:
        reference.get_latent_representation(cells)
        refused = False
    except ValueError:
        refused = True
    return {"mapped as new": mapped.schema.batches != reference.schema.batches, "refused": refused}


def trials(path: Path, key: str) -> list[dict]:
    adata = anndata.read_h5ad(path)
    adata = adata[np.random.default_rng(0).permutation(adata.n_obs)[:MOST_CELLS]]
    adata = adata[adata.obs.cell_type.argsort(kind="stable").to_numpy()].copy()
    batch = adata.obs["batch"] = adata.obs[key].astype(str)
    *known, last = sorted(batch.unique())
    held_out = np.arange(adata.n_obs) % 5 == 0
    model = SCVI(adata[(batch != last) & ~held_out].copy(), batch_key="batch")
    model.train(enable_progress_bar=False)
    model.adata = None  # As a saved model, it has no cells to compare with.
    rows = []
    for name in known[:MOST_BATCHES]:
        own = batch == name
        types = [own & (adata.obs.cell_type == kind) for kind in adata.obs.cell_type[own].unique()]
        kinds = [("held out", own & held_out), *(("one type", mask) for mask in types)]
        for kind, mask in [*kinds, ("stranger", batch == last)]:
            rows.append({"data": path.stem, "cells": kind} | verdicts(model, adata[mask], name))
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="h5ad files, each with :KEY if not by batch")
    logging.disable(logging.WARNING)
    files = [(*word.split(":"), "batch")[:2] for word in parser.parse_args().files]
    table = pd.DataFrame([row for path, key in files for row in trials(Path(path), key)])
    for keys in (["cells", "data"], ["cells"]):
        print(table.groupby(keys)[["mapped as new", "refused"]].agg(["sum", "size"]).to_string())
