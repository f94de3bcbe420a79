"""`jaxscvi embed`, `de` and `annotate`: applying a saved model."""

import argparse
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata.utils import make_index_unique

from jaxscvi.cli import antibodies, folder, steps
from jaxscvi.cli.read.inputs import Inputs, kind_of
from jaxscvi.data.columns import column, read_labels
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.features import is_gene
from jaxscvi.data.on_disk import layers_of
from jaxscvi.data.schema import QUERY_KEY, Schema
from jaxscvi.evaluate.novelty import UNLIKE
from jaxscvi.model import BY_KIND
from jaxscvi.query import mapping
from jaxscvi.saving import saved_model
from jaxscvi.support.messages import logger


class _Applied(NamedTuple):
    """The inputs, the rows of their cells, and the model on those."""

    inputs: Inputs
    rows: np.ndarray
    model: Any


def embed(arguments: argparse.Namespace) -> None:
    """Write the inputs with their embedding."""
    with folder.claim(arguments, [folder.RESULT]) as results:
        _write_embedding(_apply(arguments, results), arguments, results)
    logger.info("Wrote %s.", arguments.output / folder.RESULT)


def de(arguments: argparse.Namespace) -> None:
    """Write a table of differential expression."""
    with folder.claim(arguments, [folder.DE]) as results:
        names = ("groupby", "group1", "group2", "sample_key", "within", "covariate_keys")
        asked = {name: vars(arguments)[name] for name in names}
        asked["batch_correction"] = not arguments.no_batch_correction
        table = _apply(arguments, results).model.differential_expression(**asked)
        steps.write_table(table, results.path / folder.DE, "gene")
    logger.info("Wrote %s.", arguments.output / folder.DE)


def annotate(arguments: argparse.Namespace) -> None:
    """Write the inputs with their embedding, labels and novelty."""
    arguments.as_query = True
    with folder.claim(arguments, [folder.RESULT, "labels.csv"]) as results:
        inputs, rows, model = applied = _apply(arguments, results)
        probabilities, novelty = model.predict(soft=True), model.get_novelty().to_numpy()
        labels = pd.DataFrame({"predicted": pd.Categorical(model.predict())}, probabilities.index)
        labels["probability"], labels["novelty"] = probabilities.max(axis=1), novelty
        labels["unlike_reference"] = novelty > UNLIKE
        whole = labels.reindex(inputs.adata.obs_names)
        whole["unlike_reference"] = whole.unlike_reference.ne(False)  # A droplet is unlike it too.
        for name, values in whole.items():
            steps.add_column(inputs.adata.obs, str(name), values.array)
        _write_embedding(applied, arguments, results)
        steps.write_table(labels, results.path / "labels.csv", "cell")
    message = "%d of %d cells are unlike the reference. Wrote result.h5ad and labels.csv in %s."
    logger.info(message, labels.unlike_reference.sum(), len(rows), arguments.output)


def _write_embedding(
    applied: _Applied, arguments: argparse.Namespace, results: folder.Results
) -> None:
    z = applied.model.get_latent_representation()
    path = results.path / folder.RESULT
    steps.write_result(
        applied.inputs,
        applied.rows,
        arguments,
        path,
        X_scVI=z,
        **steps.protein_results(applied.model),
    )


def _apply(arguments: argparse.Namespace, results: folder.Results) -> _Applied:
    """Put the model on the inputs. It is adapted first, if their batches are new."""
    reference = saved_model.load(arguments.model, {})
    schema, kind = reference.schema, BY_KIND[reference.kind]
    if arguments.command == "annotate" and not schema.labels:
        raise ValueError(f"{arguments.model} knows no labels. Make one with fit --labels-key.")

    layer, first = arguments.layer, arguments.inputs[0]
    if layer is None and kind_of(first) == "anndata" and schema.fields.layer in layers_of(first):
        layer = schema.fields.layer
    schema.fields = replace(schema.fields, layer=layer, check_counts=not arguments.no_check_counts)
    batch_key = arguments.batch_key or schema.fields.batch_key
    inputs, rows = steps.read_inputs(arguments, layer, batch_key)

    if schema.proteins:
        inputs.for_model_obsm = antibodies.find(inputs, rows, schema.proteins)
    names = _gene_names(inputs.adata.var, schema.genes)
    wanted = names.isin(schema.genes)
    if arguments.command == "de":
        wanted |= is_gene(inputs.adata.var)
    # The first few come along, so that if none match, the error can show how they are named.
    cells = inputs.for_model(np.flatnonzero(wanted | (np.arange(len(names)) < 3)), rows, names)
    key, origin = schema.fields.batch_key or QUERY_KEY, inputs.origin[rows]
    if arguments.batch_key is not None:
        cells.obs[key] = read_labels(cells.obs, arguments.batch_key)
    elif key not in cells.obs and key != QUERY_KEY:
        cells.obs[key] = origin
    with_query, data = mapping.encode_query(reference, cells, origin, all_new=arguments.as_query)
    for asked in filter(None, map(vars(arguments).get, ("groupby", "sample_key", "within"))):
        # As the user wrote it, even if it is the column of batches and those got new names.
        cells.obs[asked] = column(inputs.adata.obs, asked).array[rows]
    _record_batches(inputs, rows, with_query, data)

    if with_query.sizes == schema.sizes:
        return _Applied(inputs, rows, kind.from_contents(reference, cells, data))
    results.reserve(folder.MODEL)
    extended = mapping.extend(reference, with_query, data)
    new = mapping.trainable_rows(extended.vae.config, data)
    logger.info("Adapting the model to the %d cells of new batches.", len(new))
    model = kind.from_contents(extended, cells, data)
    steps.train(model)
    steps.write_model(model, results.path / folder.MODEL)
    return _Applied(inputs, rows, model)


def _gene_names(var: pd.DataFrame, wanted: list[str]) -> pd.Index:
    """The genes' names; or a column of `var`, such as Ensembl ids, if the model uses that."""
    if var.index.isin(wanted).sum() < len(wanted) / 2:
        for name, values in var.items():
            if values.astype(str).isin(wanted).sum() >= len(wanted) / 2:
                logger.info("Matching the model's genes by the column %r.", name)
                return make_index_unique(pd.Index(values.astype(str).to_numpy()))
    return var.index


def _record_batches(inputs: Inputs, rows: np.ndarray, schema: Schema, data: Dataset) -> None:
    """Put the batch that each cell was taken as into the result, if it does not say so already."""
    obs, key = inputs.adata.obs, str(schema.fields.batch_key)
    if key == QUERY_KEY and len(schema.batches) == 1:
        return
    batches = pd.Categorical.from_codes(data.covariates.batch, schema.batches)
    if key not in obs or not np.array_equal(read_labels(obs, key, True)[rows], batches):
        batches = batches.remove_unused_categories()
        steps.add_column(obs, key, steps.in_all_rows(batches, rows, len(obs)))
