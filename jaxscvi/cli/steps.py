"""What the commands share: reading their inputs, training, and writing into their folder."""

import argparse
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jaxscvi.data.stored import is_zarr
from jaxscvi.messages import some
from jaxscvi.read import cell_table, inputs
from jaxscvi.report.page import versions

logger = logging.getLogger("jaxscvi")


def check_folder(arguments: argparse.Namespace, names: Sequence[str]) -> None:
    """Raise, before any work, unless these files may be written in the output folder."""
    folder, given = (
        arguments.output,
        [*arguments.inputs, arguments.obs, vars(arguments).get("model")],
    )
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"-o needs a folder, and {folder} is a file.")
    for name in names:
        target = (folder / name).resolve()
        for path in (path.resolve() for path in given if path is not None):
            in_store = is_zarr(path) and target.is_relative_to(path)
            if path.is_relative_to(target) or in_store:
                raise ValueError(
                    f"Writing {folder / name} would alter the input {path}. Change -o."
                )
    if (taken := [name for name in names if (folder / name).exists()]) and not arguments.overwrite:
        raise FileExistsError(
            f"{folder} already holds {some(taken)}. Change -o, or add --overwrite."
        )


def read_inputs(arguments: argparse.Namespace, layer: str | None) -> inputs.Inputs:
    """The inputs, with the columns of --obs."""
    found = inputs.read(
        arguments.inputs, layer, arguments.genes_in, arguments.genome, not arguments.no_check_counts
    )
    if arguments.obs is not None:
        cell_table.join(arguments.obs, found.adata.obs)
    how = "Streaming" if found.matrices else "Read"
    logger.info("%s %s cells by %s genes.", how, *(f"{n:,}" for n in found.adata.shape))
    return found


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


def write_result(found: inputs.Inputs, arguments: argparse.Namespace, **embeddings: Any) -> None:
    """Write result.h5ad, with `embeddings` in `obsm` and what reproduces the run in `uns`."""
    for name, values in embeddings.items():
        add_column(found.adata.obsm, name, values)
    found.adata.uns["jaxscvi"] = json.dumps(vars(arguments) | versions(), default=str)
    found.write(arguments.output / "result.h5ad")


def train(model: Any, **options: Any) -> None:
    """Train, and let Ctrl-C stop the whole command: half a fit must not pass for a result."""
    model.train(**options)
    if model.was_interrupted:
        raise KeyboardInterrupt


def write_table(table: pd.DataFrame, path: Path, index_label: str) -> None:
    """Write a CSV file in which a spreadsheet takes no name for a formula."""
    table = table.rename_axis(index_label).reset_index()
    for name in table.columns:
        if not pd.api.types.is_numeric_dtype(table[name]):
            table[name] = table[name].astype(str).str.replace(r"^(\s*[=+\-@])", r"'\1", regex=True)
    table.to_csv(path, index=False, float_format="%.6g")
