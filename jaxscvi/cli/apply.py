"""`jaxscvi embed`, `de` and `annotate`: applying a saved model."""

import argparse
import logging
from dataclasses import replace
from typing import Any

import pandas as pd

from jaxscvi import saved
from jaxscvi.cli import steps
from jaxscvi.core.novelty import UNLIKE
from jaxscvi.data.columns import column, read_labels
from jaxscvi.data.schema import QUERY_KEY
from jaxscvi.data.stored import layers_of
from jaxscvi.messages import some
from jaxscvi.model import SCANVI, SCVI
from jaxscvi.read.inputs import Inputs, kind_of

logger = logging.getLogger("jaxscvi")


def embed(arguments: argparse.Namespace) -> None:
    """Write the inputs with their embedding."""
    inputs, model = _prepare(arguments, ["result.h5ad"])
    inputs.adata.obsm["X_scVI"] = model.get_latent_representation()
    inputs.write(arguments.output / "result.h5ad")
    logger.info("Wrote %s.", arguments.output / "result.h5ad")


def de(arguments: argparse.Namespace) -> None:
    """Write a table of differential expression."""
    _, model = _prepare(arguments, ["de.csv"])
    table = model.differential_expression(
        groupby=arguments.groupby,
        group1=arguments.group1,
        group2=arguments.group2,
        sample_key=arguments.sample_key,
        batch_correction=not arguments.no_batch_correction,
    )
    steps.write_table(table, arguments.output / "de.csv", "gene")
    logger.info("Wrote %s.", arguments.output / "de.csv")


def annotate(arguments: argparse.Namespace) -> None:
    """Write the inputs with their embedding, labels and novelty."""
    arguments.as_query = True
    inputs, model = _prepare(arguments, ["result.h5ad", "labels.csv"])
    probabilities, novelty = model.predict(soft=True), model.get_novelty()
    labels = pd.DataFrame(
        {
            "predicted": probabilities.idxmax(axis=1).astype("category"),
            "probability": probabilities.max(axis=1),
            "novelty": novelty.to_numpy(),
            "unlike_reference": novelty.to_numpy() > UNLIKE,
        }
    )
    for name, values in labels.items():
        steps.add_column(inputs.adata.obs, str(name), values.array)
    inputs.adata.obsm["X_scVI"] = model.get_latent_representation()
    inputs.write(arguments.output / "result.h5ad")
    steps.write_table(labels, arguments.output / "labels.csv", "cell")
    message = "%d of %d cells are unlike the reference. Wrote result.h5ad and labels.csv in %s."
    logger.info(message, labels.unlike_reference.sum(), len(labels), arguments.output)


def _prepare(arguments: argparse.Namespace, names: list[str]) -> tuple[Inputs, Any]:
    """The inputs, and the model on them: adapted first, if their batches are new."""
    steps.check_folder(arguments, names)
    contents = saved.load(arguments.model, {})
    schema, kind = contents.schema, SCANVI if contents.schema.labels else SCVI
    if arguments.command == "annotate" and not schema.labels:
        raise ValueError(f"{arguments.model} knows no labels. Make one with fit --labels-key.")

    layer, first = arguments.layer, arguments.inputs[0]
    if layer is None and kind_of(first) == "anndata" and schema.fields.layer in layers_of(first):
        layer = schema.fields.layer
    schema.fields = replace(schema.fields, layer=layer, check_counts=not arguments.no_check_counts)
    inputs = steps.read_inputs(arguments, layer)
    for key in filter(None, map(vars(arguments).get, ("groupby", "sample_key"))):
        column(inputs.adata.obs, key)

    new = _new_batches(inputs, schema.fields.batch_key, schema.batches, arguments)
    source = inputs.for_model(None)
    if not new:
        model = kind.from_contents(contents, source)
        arguments.output.mkdir(parents=True, exist_ok=True)
        return inputs, model
    steps.check_folder(arguments, ["model"])
    logger.info("Adapting the model to the new batch(es) %s.", some(new))
    model = kind.load_query_data(source, kind.from_contents(contents, None))
    steps.train(model)
    model.save(arguments.output / "model", overwrite=True)
    return inputs, model


def _new_batches(
    inputs: Inputs, key: str | None, known: list[str], arguments: argparse.Namespace
) -> list[str]:
    """Those the model lacks. Its batch column is filled from --batch-key, or the inputs' names."""
    obs = inputs.adata.obs
    if key is None:
        if not (arguments.as_query or arguments.batch_key or len(arguments.inputs) > 1):
            return []
        key, known = QUERY_KEY, []
    if arguments.batch_key not in (None, key):
        steps.add_column(obs, key, read_labels(obs, arguments.batch_key))
    elif key not in obs and arguments.batch_key is None:
        obs[key] = inputs.origin
    return [batch for batch in read_labels(obs, key).categories if batch not in known]
