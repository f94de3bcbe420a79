"""What the commands share: reading their inputs, training, and writing their files."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxscvi.cli.read import cell_table, inputs
from jaxscvi.data import droplets
from jaxscvi.data.columns import read_labels, storable
from jaxscvi.data.features import is_gene
from jaxscvi.saving import saved_model
from jaxscvi.support.messages import logger
from jaxscvi.support.versions import versions

DROPLET_KEY = "empty_droplet"


def read_inputs(
    arguments: argparse.Namespace, layer: str | None, batch_key: str | None
) -> tuple[inputs.Inputs, np.ndarray]:
    """The inputs, with the columns of --obs; and the rows that are cells, not empty droplets."""
    check_counts = not arguments.no_check_counts
    found = inputs.read(arguments.inputs, layer, arguments.genes_in, arguments.genome, check_counts)
    obs, how = found.adata.obs, "Streaming" if found.matrices else "Read"
    logger.info("%s %s barcodes by %s genes.", how, *(f"{n:,}" for n in found.adata.shape))
    empty = np.zeros(len(obs), bool) if arguments.keep_droplets else _droplets(found, batch_key)
    if empty.any():
        logger.warning(
            f"The counts are unfiltered: {(~empty).sum():,} barcodes are cells, and "
            f"{empty.sum():,} are empty droplets, which are left out. --keep-droplets keeps them."
        )
        if not np.array_equal(obs.get(DROPLET_KEY), empty):
            add_column(obs, DROPLET_KEY, empty)
    if arguments.obs is not None:
        for name, values in cell_table.read(arguments.obs, obs.index, ~empty).items():
            add_column(obs, str(name), values)
    return found, np.flatnonzero(~empty)


def _droplets(found: inputs.Inputs, batch_key: str | None) -> np.ndarray:
    """Each input, and each batch within it, has a soup and a depth of its own."""
    obs, genes = found.adata.obs, np.flatnonzero(is_gene(found.adata.var))
    samples = pd.DataFrame({"input": found.origin.codes, "batch": 0})
    if batch_key is not None and batch_key in obs:
        samples["batch"] = read_labels(obs, batch_key, allow_missing=True).codes
        # Where only the cells have a batch, it would part them from their droplets.
        samples.loc[samples.groupby("input").batch.transform("min") < 0, "batch"] = 0
    called = read_labels(obs, DROPLET_KEY, allow_missing=True) if DROPLET_KEY in obs else None

    def read(rows: np.ndarray) -> sparse.csr_array:
        return sparse.vstack(list(found.blocks(rows, "Finding cells")), "csr")[:, genes]

    weights = np.bincount(genes, minlength=found.adata.n_vars).astype(np.float32)
    blocks = found.blocks(np.arange(len(obs)), "Finding cells")
    totals = np.concatenate([counts @ weights for counts in blocks], dtype=float)
    empty = np.zeros(len(obs), bool)
    for rows in samples.groupby(["input", "batch"]).indices.values():
        if called is not None and called[rows].isin(["True", "False"]).all():  # As in a result.
            empty[rows] = called[rows] == "True"
        elif np.isfinite(totals[rows]).all():  # The model refuses other values, with their place.
            empty[rows] = droplets.find(rows, totals, read)
    return empty


def add_column(table: Any, name: str, values: Any) -> str:
    """Add a result to `obs`, `var` or `obsm`. Return the name under which the input's is kept."""
    kept = name
    if name in table:
        kept = f"{name}_input"
        while kept in table:
            kept += "_"
        logger.info("The input's %r is kept as %r.", name, kept)
        table[kept] = table[name]
    table[name] = values
    return kept


def in_all_rows(values: Any, rows: np.ndarray, n_rows: int) -> Any:
    """The `values` of the cells at `rows`, with missing ones for the droplets between them."""
    if len(rows) == n_rows:
        return values
    if isinstance(values, pd.DataFrame):
        return values.set_axis(rows).reindex(range(n_rows))
    places = np.full(n_rows, -1)
    places[rows] = np.arange(len(rows))
    return pd.api.extensions.take(values, places, allow_fill=True)


def write_result(
    found: inputs.Inputs,
    rows: np.ndarray,
    arguments: argparse.Namespace,
    path: Path,
    **embeddings: Any,
) -> None:
    """Write the inputs, with `embeddings` of `rows` in `obsm` and the run's settings in `uns`."""
    for name, values in embeddings.items():
        values = in_all_rows(values, rows, found.adata.n_obs)
        if isinstance(values, pd.DataFrame):
            values = values.set_axis(found.adata.obs_names)
        add_column(found.adata.obsm, name, values)
    found.adata.uns["jaxscvi"] = json.dumps(vars(arguments) | versions(), default=str)
    found.write(path)


def protein_results(model: Any) -> dict[str, pd.DataFrame]:
    """What a model with proteins adds to the result's `obsm`."""
    if not model.schema.proteins:
        return {}
    denoised = model.get_normalized_expression(gene_list=model.schema.genes[:1])[1]
    chance = model.get_protein_foreground_probability()
    found = {"protein_denoised": denoised, "protein_foreground_probability": chance}
    return {key: x.rename(columns=storable) for key, x in found.items()}


def train(model: Any, **options: Any) -> None:
    """Train, and let Ctrl-C stop the whole command: half a fit must not pass for a result."""
    model.train(**options)
    if model.was_interrupted:
        raise KeyboardInterrupt


def write_model(model: Any, path: Path) -> None:
    """Save `model` as a command's result, which a later run may replace."""
    saved_model.save(path, model.contents, overwrite=False, by_command=True)


def write_table(table: pd.DataFrame, path: Path, index_label: str) -> None:
    """Write a CSV file in which a spreadsheet takes no name for a formula."""
    table = table.rename_axis(index_label).reset_index()
    for name in table.columns:
        if not pd.api.types.is_numeric_dtype(table[name]):
            table[name] = table[name].astype(str).str.replace(r"^(\s*[=+\-@])", r"'\1", regex=True)
    table.to_csv(path, index=False, float_format="%.6g")
