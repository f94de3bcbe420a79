"""`jaxscvi embed`, `de` and `annotate`: applying a saved model."""

import argparse
import logging
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata.utils import make_index_unique

from jaxscvi import saved
from jaxscvi.cli import steps
from jaxscvi.core.novelty import UNLIKE
from jaxscvi.data.columns import column, read_labels
from jaxscvi.data.schema import QUERY_KEY, REFERENCE
from jaxscvi.data.stored import layers_of
from jaxscvi.messages import some
from jaxscvi.model import SCANVI, SCVI
from jaxscvi.read.inputs import Inputs, kind_of

logger = logging.getLogger("jaxscvi")


def embed(arguments: argparse.Namespace) -> None:
    """Write the inputs with their embedding."""
    inputs, model = _prepare(arguments, ["result.h5ad"])
    steps.write_result(inputs, arguments, X_scVI=model.get_latent_representation())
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
    steps.write_result(inputs, arguments, X_scVI=model.get_latent_representation())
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
    is_new = _mark_batches(inputs, schema.fields.batch_key, schema.batches, arguments)
    for key in filter(None, map(vars(arguments).get, ("groupby", "sample_key"))):
        column(inputs.adata.obs, key)

    genes = inputs.shared_genes, _gene_names(inputs, schema.genes)
    if is_new.any():
        steps.check_folder(arguments, ["model"])
        logger.info("Adapting the model to the %d cells of new batches.", is_new.sum())
        query = inputs.for_model(*genes, None if is_new.all() else np.flatnonzero(is_new))
        model = kind.load_query_data(query, kind.from_contents(contents, None))
        steps.train(model)
        model.save(arguments.output / "model", overwrite=True)
        if is_new.all():
            return inputs, model
        contents = saved.load(arguments.output / "model", {})
    model = kind.from_contents(contents, inputs.for_model(*genes))
    arguments.output.mkdir(parents=True, exist_ok=True)
    return inputs, model


def _gene_names(inputs: Inputs, wanted: list[str]) -> pd.Index:
    """The genes' names; or a column of `var`, such as Ensembl ids, if the model uses that."""
    var = inputs.adata.var.loc[inputs.shared_genes]
    if var.index.isin(wanted).sum() < len(wanted) / 2:
        for name, values in var.items():
            if values.astype(str).isin(wanted).sum() >= len(wanted) / 2:
                logger.info("Matching the model's genes by the column %r.", name)
                return make_index_unique(pd.Index(values.astype(str).to_numpy()))
    return var.index


def _mark_batches(
    inputs: Inputs, key: str | None, known: list[str], arguments: argparse.Namespace
) -> np.ndarray:
    """Fill the model's batch column, and return a mask of the cells whose batch is new."""
    obs = inputs.adata.obs
    if key is None:
        if not (arguments.as_query or arguments.batch_key or len(arguments.inputs) > 1):
            return np.zeros(len(obs), bool)
        key, known = QUERY_KEY, [REFERENCE]
    given = arguments.batch_key or key
    batches = read_labels(obs, given) if arguments.batch_key or key in obs else inputs.origin
    clashing = batches.categories.intersection(known)
    if len(clashing) and arguments.as_query:
        while batches.categories.isin(known).any():
            batches = batches.rename_categories(lambda name: f"{name}-query")
    elif len(clashing):
        message = (
            "The model has the batch(es) %s already. If these are other cells, add --as-query."
        )
        logger.warning(message, some(clashing))
    if key not in obs or not np.array_equal(read_labels(obs, key, True), batches):
        steps.add_column(obs, key, batches)
    return ~batches.isin(known)
