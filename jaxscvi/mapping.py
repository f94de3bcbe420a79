"""Extending a trained reference by the batches of a query."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd

from jaxscvi import core
from jaxscvi.core.statistics import library_statistics
from jaxscvi.data.columns import read_labels
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.fields import as_list
from jaxscvi.data.files import Files, Source
from jaxscvi.data.labels import given_labels
from jaxscvi.data.schema import QUERY_KEY, REFERENCE, Schema, digest
from jaxscvi.messages import some

logger = logging.getLogger("jaxscvi")


def extend_schema(reference: Schema, query: Source) -> Schema:
    """Add the query's batches and categories, and note the genes that it lacks."""
    absent = _absent_genes(pd.Index(reference.genes), query)
    fields, levels = reference.fields, dict(reference.levels)
    if fields.batch_key is None:
        fields, levels[QUERY_KEY] = replace(fields, batch_key=QUERY_KEY), [REFERENCE]
    if fields.batch_key == QUERY_KEY and QUERY_KEY not in query.obs:
        n_before = len(levels[QUERY_KEY])
        query.obs[QUERY_KEY] = "query" if n_before == 1 else f"query{n_before}"

    batch_key = str(fields.batch_key)
    batches = read_labels(query.obs, batch_key).categories
    if len(clashing := batches.intersection(levels[batch_key])):
        raise ValueError(
            f"The query's adata.obs[{batch_key!r}] holds {some(clashing)}, which the reference has "
            "too. If these are new batches, rename them. If they are the reference's own, leave "
            "them out: the reference handles them as it is."
        )
    for key in (*as_list(fields.batch_key), *fields.categorical_covariate_keys):
        new = read_labels(query.obs, key).categories.difference(levels[key])
        levels[key] = [*levels[key], *new]

    if reference.labels and fields.labels_key in query.obs:
        lacking = given_labels(query.obs, fields).categories.difference(reference.labels)
        if len(lacking):
            message = "The reference lacks the query's label(s) %s, so it cannot predict them."
            logger.warning(message, some(lacking))
    padded = reference.padded_genes | {batch: absent for batch in batches if absent}
    return replace(reference, fields=fields, levels=levels, padded_genes=padded)


def remember(schema: Schema, query: Dataset) -> None:
    """Let `schema` know a query of one batch again if it comes without its mark."""
    codes = np.unique(query.covariates.batch)
    if schema.fields.batch_key == QUERY_KEY and len(codes) == 1:
        hashes = [digest(query.names), digest(query.facts.checksum)]
        schema.marked_queries = schema.marked_queries | {schema.batches[codes[0]]: hashes}


def _absent_genes(genes: pd.Index, query: Source) -> list[str]:
    each = [p.columns.index for p in query.parts] if isinstance(query, Files) else [query.var_names]
    absent = genes[~np.all([genes.isin(present) for present in each], axis=0)]
    lack = f"The query lacks {len(absent):,} of the reference's {len(genes):,} genes"
    if len(absent) > len(genes) / 2:
        raise ValueError(
            f"{lack}, such as {some(absent)}, which is too many to pad with zeros. Its own are "
            f"named like {some(each[0][:3])}. Are one symbols and the other Ensembl ids?"
        )
    if len(absent):
        logger.warning("%s, which count as zeros: %s.", lack, some(absent))
    return list(absent)


def extend_vae(reference: core.VAE, schema: Schema) -> core.VAE:
    """The reference, frozen, with weights for the levels that `schema` adds."""
    config = reference.config
    earlier = (*config.earlier_levels, config.levels)
    return reference.clone(config=replace(config, **schema.sizes, earlier_levels=earlier))


def extend_variables(vae: core.VAE, reference: core.Variables, query: Dataset) -> core.Variables:
    """The reference's variables, the query's fresh weights, and its batches' library priors."""
    if not query.totals.any():
        raise ValueError("The query has no counts in the reference's genes.")
    own = library_statistics(query.covariates.batch, vae.config.n_batches, query.totals)
    statistics = {}
    for name, values in own.items():
        old = reference["statistics"][name]
        statistics[name] = np.concatenate([old, values[len(old) :]], dtype=np.float32)
    # The reference's size is not known, so the query weighs as much as all that came before.
    statistics["batch_shares"] /= statistics["batch_shares"].sum()
    return core.extend_variables(vae, np.zeros(2, np.uint32), reference, statistics)
