"""Extending a trained reference by the batches of a query."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxscvi import core
from jaxscvi.core.statistics import add_by_code, library_statistics
from jaxscvi.data.columns import read_labels
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.files import Files, Source
from jaxscvi.data.joining import with_numbered_batches_apart
from jaxscvi.data.labels import given_labels
from jaxscvi.data.schema import QUERY_KEY, REFERENCE, Schema
from jaxscvi.evaluate.evaluator import Evaluator
from jaxscvi.query import departure
from jaxscvi.query.namesakes import likeliest_batches
from jaxscvi.saving.saved_model import Contents
from jaxscvi.support.messages import logger, some


def mark(reference: Schema, query: Source) -> None:
    """Make `query`, or each of its files, a batch, if there is no column of batches to go by."""
    if reference.fields.batch_key in (None, QUERY_KEY) and QUERY_KEY not in query.obs:
        n_before, origin = len(reference.batches), _origin(query)
        name = "query" if n_before == 1 else f"query{n_before}"
        query.obs[QUERY_KEY] = origin if len(origin.categories) > 1 else name


def _origin(query: Source) -> pd.Categorical:
    return query.origin if isinstance(query, Files) else pd.Categorical(["query"] * len(query))


def encode_query(
    reference: Contents, query: Source, origin: pd.Categorical | None = None, all_new: bool = False
) -> tuple[Schema, Dataset]:
    """The reference's schema with what the query adds, and the query in its batches.

    `origin` names each cell's input, by default its file: a batch's name may mean something else
    in each. `all_new` takes every batch as new, without a look at its counts.
    """
    origin = _origin(query) if origin is None else origin
    schema = _with_new_levels(reference.schema, query, origin)
    data = schema.encode(query, shared=True, may_lack=True)
    data.require_counts("Mapping a query")
    if not data.totals.any():
        raise ValueError("The query has no counts in the reference's genes.")
    batch, schema = _settle_known_names(reference, schema, data, query.obs, origin, all_new)
    schema = _with_missing_genes(schema, data, batch, len(reference.schema.batches))
    return schema, schema.in_batches(data, batch)


def extend(reference: Contents, schema: Schema, data: Dataset, **options: Any) -> Contents:
    """The reference, with fresh weights for the levels that `encode_query` added.

    It is frozen and sees no labels, unless the `options` of `Config` say otherwise.
    """
    defaults: dict[str, Any] = {"unfrozen": (), "uses_query_labels": False}
    config = replace(reference.vae.config, **defaults | options)
    earlier = (*config.earlier_levels, config.levels)
    vae = reference.vae.clone(config=replace(config, **schema.sizes, earlier_levels=earlier))
    statistics = _statistics(reference, schema, data)
    key = np.zeros(2, np.uint32)  # Any will do, as a query's weights start at zero.
    variables = core.extend_variables(vae, key, reference.variables or {}, statistics)
    schema = replace(schema, used_untrained=False)
    return reference._replace(schema=schema, vae=vae, variables=variables, history=[], split=None)


def trainable_rows(config: core.Config, data: Dataset) -> np.ndarray:
    """All the rows; or, on a frozen reference, those in a batch or category that a query added."""
    if not config.reference_is_frozen:
        return np.arange(len(data))
    return query_rows(config, data)


def query_rows(config: core.Config, data: Dataset) -> np.ndarray:
    """The rows in a batch or category that the last query added."""
    cells, known = data.covariates, config.earlier_levels[-1]
    codes = np.column_stack([cells.batch, *([cells.categorical] if config.n_categories else [])])
    return np.flatnonzero((codes >= known).any(axis=1))


def _with_new_levels(reference: Schema, query: Source, origin: pd.Categorical) -> Schema:
    fields, levels = reference.fields, dict(reference.levels)
    if fields.batch_key is None:
        fields, levels[QUERY_KEY] = replace(fields, batch_key=QUERY_KEY), [REFERENCE]
    batch_key = str(fields.batch_key)
    known = {**levels, batch_key: [*levels[batch_key], *reference.namesakes.values()]}
    labels, namesakes = with_numbered_batches_apart(query.obs, batch_key, origin, known[batch_key])
    if namesakes:
        query.obs[batch_key] = labels
    for key in (batch_key, *fields.categorical_covariate_keys):
        if key != QUERY_KEY or key in query.obs:
            names = read_labels(query.obs, key, allow_missing=key == QUERY_KEY).categories
            levels[key] = [*levels[key], *names.difference([*known[key], *levels[key]])]
    if reference.labels and fields.labels_key in query.obs:
        lacking = given_labels(query.obs, fields).categories.difference(reference.labels)
        if len(lacking):
            message = "The reference lacks the query's label(s) %s, so it cannot predict them."
            logger.warning(message, some(lacking))
    namesakes = reference.namesakes | namesakes
    proteins = reference.proteins and reference.proteins.learn(query, fields)
    return replace(reference, fields=fields, levels=levels, namesakes=namesakes, proteins=proteins)


def _settle_known_names(
    reference: Contents,
    schema: Schema,
    data: Dataset,
    obs: pd.DataFrame,
    origin: pd.Categorical,
    all_new: bool,
) -> tuple[np.ndarray, Schema]:
    """Each cell's batch, and `schema` with new ones for those that only share a known name."""
    config, key = reference.vae.config, str(schema.fields.batch_key)
    batch = data.covariates.batch.copy()
    rows = np.flatnonzero(batch < config.n_batches)
    if not len(rows):
        return batch, schema
    labels = read_labels(obs, key, True) if key in obs else pd.Categorical([None]).repeat(len(data))
    groups, pairs = pd.factorize(pd.MultiIndex.from_arrays([origin[rows], labels.codes[rows]]))
    inputs = [source for source, _ in pairs]
    names = [labels.categories[code] if code >= 0 else "" for _, code in pairs]
    new = np.arange(len(pairs))
    if not all_new:
        known = data
        if config.n_categories:  # The reference has no weights for a new category.
            categorical = np.minimum(data.covariates.categorical, np.array(config.n_categories) - 1)
            known = replace(data, covariates=data.covariates._replace(categorical=categorical))
        evaluator = Evaluator(reference.vae, reference.variables or {}, known, rows)
        batch = likeliest_batches(evaluator, schema, obs)
        evaluator = evaluator._replace(data=schema.in_batches(known, batch))
        called = [name or source for name, source in zip(names, inputs, strict=True)]
        new = departure.new_groups(evaluator, groups, called, schema)

    batches, namesakes = list(schema.batches), dict(schema.namesakes)
    for group in np.sort(new):
        suffix = inputs[group] if len(origin.categories) > 1 else "query"
        name = f"{names[group]}-{suffix}" if names[group] else inputs[group]
        while name in batches:
            name += "-query"
        batch[rows[groups == group]] = len(batches)
        batches.append(name)
        if names[group]:
            namesakes[name] = names[group]
        if names[group] and not all_new:
            message = "By its counts, the batch %r is not the model's own. It is mapped as %r."
            logger.warning(message, names[group], name)
    return batch, replace(schema, levels=schema.levels | {key: batches}, namesakes=namesakes)


def _with_missing_genes(schema: Schema, data: Dataset, batch: np.ndarray, n_known: int) -> Schema:
    """`schema`, with the genes that no cell of each of the query's batches measured."""
    genes, panels = pd.Index(schema.genes), data.panels
    if panels.measured.all():
        return schema
    message = "The query lacks %d of the reference's %d genes, which count as not measured: %s."
    logger.warning(message, (~panels.shared).sum(), len(genes), some(genes[~panels.shared]))
    unmeasured, optional = dict(schema.unmeasured_genes), dict(schema.optional_genes)
    for code in np.unique(batch):
        absent = genes[~panels.measured[np.unique(panels.codes[batch == code])].any(axis=0)]
        if len(absent):
            (unmeasured if code >= n_known else optional)[schema.batches[code]] = list(absent)
    return replace(schema, unmeasured_genes=unmeasured, optional_genes=optional)


def _statistics(reference: Contents, schema: Schema, query: Dataset) -> dict[str, np.ndarray]:
    """The reference's statistics of each batch, followed by those of the query's new ones."""
    config, variables = reference.vae.config, reference.variables or {}
    batch, n_known, n_batches = query.covariates.batch, config.n_batches, len(schema.batches)
    statistics = {
        name: np.concatenate([variables["statistics"][name], values[n_known:]], dtype=np.float32)
        for name, values in library_statistics(batch, n_batches, query.totals).items()
    }
    # The reference's size is not known, so the query weighs as much as all that came before.
    statistics["batch_shares"] /= statistics["batch_shares"].sum()

    sums, rows = np.ones((n_batches, config.n_genes)), np.flatnonzero(batch >= n_known)
    for place, counts in query.blocks(rows) if len(rows) else ():
        add_by_code(sums, batch[rows[place]], counts)
    log_shares = np.log(sums / sums.sum(axis=1, keepdims=True), dtype=np.float32)
    log_shares[:n_known] = departure.known_log_shares(config, variables)
    statistics["query_log_shares"] = log_shares[config.reference_levels[0] :]

    measured = schema.measured_by(range(n_batches))
    measured[np.isin(schema.batches, schema.padded_batches)] = True
    return statistics | ({} if measured.all() else {"measured_by_batch": measured.astype("f4")})
