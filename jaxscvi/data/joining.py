"""The one rule by which several inputs become one data set, in memory or on disk."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata.utils import make_index_unique

from jaxscvi.data.columns import read_labels
from jaxscvi.data.panels import Panels
from jaxscvi.support.messages import logger, some

_EXTENSION = re.compile(r"\.(h5ad|zarr|h5|hdf5|mtx|csv|tsv|txt|tab)(\.gz)?$", re.IGNORECASE)


class Joined(NamedTuple):
    """All the cells and genes of the inputs, with a record of the genes that each measured."""

    obs: pd.DataFrame
    var: pd.DataFrame
    origin: pd.Categorical  # The name of each cell's input.
    columns: list[np.ndarray]  # For each input, where it has each gene of `var`, or -1.


def join(paths: Sequence[Path], tables: Sequence[tuple[pd.DataFrame, pd.DataFrame]]) -> Joined:
    """Join the `obs` and `var` of each path. Genes are matched by name."""
    names, (each_obs, each_var) = short_names(paths), zip(*tables, strict=True)
    origin = pd.Categorical(names).repeat(list(map(len, each_obs)))
    if len(paths) == 1:
        return Joined(each_obs[0], each_var[0], origin, [np.arange(len(each_var[0]))])

    obs = pd.concat(each_obs)
    if obs.index.has_duplicates:
        logger.info("Cell names repeat between the inputs, so each gets its input's as a suffix.")
        obs.index = (obs.index + "-" + np.asarray(origin, object)).rename(None)
    var, columns = _all_genes(paths, each_var)

    codes, masks = [], []
    panel_names: list[str] = []
    for name, table, own in zip(names, tables, columns, strict=True):
        panels = Panels.recorded_in(*table).on_genes(own)
        codes.append(panels.codes.astype(np.int32) + len(panel_names))
        masks.append(panels.measured)
        panel_names += [f"{name}-{i}" if i else name for i in range(len(panels.measured))]
    Panels(np.concatenate(codes), np.vstack(masks)).record_in(obs, var, panel_names)
    return Joined(obs, var, origin, columns)


def _all_genes(
    paths: Sequence[Path], tables: Sequence[pd.DataFrame]
) -> tuple[pd.DataFrame, list[np.ndarray]]:
    first = tables[0]
    if all(table.index.equals(first.index) for table in tables):
        return first.copy(), [np.arange(len(first))] * len(tables)
    each = [make_index_unique(table.index) for table in tables]
    shared = each[0]
    for i, (path, genes) in enumerate(zip(paths, each, strict=True)):
        shared = shared[shared.isin(genes)]
        if len(shared) < min(map(len, each[: i + 1])) / 4:
            raise ValueError(
                f"{path} shares only {len(shared):,} genes with the inputs before it. Its genes "
                f"are named like {some(genes[:3])}, and those of {paths[0]} like "
                f"{some(each[0][:3])}. Are one symbols and the other Ensembl ids?"
            )
    var = pd.concat(table.set_axis(genes) for table, genes in zip(tables, each, strict=True))
    var = var[~var.index.duplicated()].rename_axis(None)
    return var, [genes.get_indexer(var.index) for genes in each]


def with_numbered_batches_apart(
    obs: pd.DataFrame, key: str | None, origin: pd.Categorical, known: Sequence[str] = ()
) -> tuple[Any, dict[str, str]]:
    """Batch labels in which a number that several inputs use gets each input's name as a suffix.

    Every study has a batch 0 or 1, so those numbers are no identity, as a donor's name is. Numbers
    that are `known` to a model stay, as its counts decide about those. The results are the labels,
    or None if they need no change; and for each new label, its number.
    """
    if key is None or key not in obs or "batch" not in str(key).lower():
        return None, {}
    labels = read_labels(obs, key, allow_missing=True)
    cells = pd.DataFrame({"label": labels, "input": origin})
    pairs = cells.dropna().drop_duplicates().astype(str)
    is_number = pairs.label.str.fullmatch(r"\d{1,3}") & ~pairs.label.isin(known)
    shared = pairs[is_number & pairs.label.duplicated(keep=False)]
    if shared.empty:
        return None, {}
    message = "Several inputs have a %r called %s. Each is taken as a batch of its own."
    logger.warning(message, key, some(shared.label.unique()))
    suffixed = cells.label.astype(str) + "-" + cells.input.astype(str)
    renamed = suffixed.where(cells.label.isin(shared.label), cells.label.astype(object))
    namesakes = dict(zip(shared.label + "-" + shared.input, shared.label, strict=True))
    return pd.Categorical(renamed), namesakes


def short_names(paths: Sequence[Path]) -> list[str]:
    """Distinct names for the files: without extensions, and with their folders only if needed."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError(f"A file is given twice among {some(paths)}.")
    stems = [_EXTENSION.sub("", path.name or path.resolve().name) for path in paths]
    if len(set(stems)) == len(paths):
        return stems
    parts = [path.absolute().parts for path in paths]
    shared = set.intersection(*map(set, parts))
    names = ["/".join(part for part in own if part not in shared) for own in parts]
    return names if len(set(filter(None, names))) == len(paths) else list(map(str, paths))
