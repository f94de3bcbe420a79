"""Reading scANVI's labels."""

import numpy as np
import pandas as pd

from jaxscvi.data.columns import read_labels
from jaxscvi.data.fields import Fields
from jaxscvi.support.messages import logger, slot, some, spelled

MAX_LABELS = 1000


def given_labels(obs: pd.DataFrame, fields: Fields) -> pd.Categorical:
    """Each cell's label, which is missing for the unlabelled category too."""
    if fields.labels_key is None:
        raise ValueError("scANVI needs labels_key: the column of adata.obs with the cell types.")
    labels, unlabelled = read_labels(obs, fields.labels_key, True), fields.unlabeled_category
    return labels.set_categories([name for name in labels.categories if name != unlabelled])


def learn_labels(obs: pd.DataFrame, fields: Fields) -> list[str]:
    """The cell types that a new model will tell apart."""
    labels, place = given_labels(obs, fields), slot("obs", fields.labels_key)
    names, unlabelled = list(labels.categories), fields.unlabeled_category
    if alike := [name for name in names if name.strip().lower() == unlabelled.lower()]:
        raise ValueError(
            f"{place} holds {some(alike)}, but {spelled('unlabeled_category', '--unlabeled')} is "
            f"{unlabelled!r}. Spell them the same, or it would be learned as a cell type."
        )
    if len(names) < 2:
        found = f"only one label, {some(names)}" if names else "no labelled cell"
        raise ValueError(f"{place} has {found}. scANVI needs at least two labels to tell apart.")
    if len(names) > MAX_LABELS:
        raise ValueError(f"{place} has {len(names):,} labels; the most is {MAX_LABELS:,}.")
    if n_missing := read_labels(obs, str(fields.labels_key), True).isna().sum():
        logger.warning("%s is missing in %d cell(s), which count as unlabelled.", place, n_missing)
    return names


def label_codes(obs: pd.DataFrame, fields: Fields, names: list[str]) -> np.ndarray:
    """Each cell's position in `names`, or -1 if it has no label: shape (cells,)."""
    labels = given_labels(obs, fields)
    if len(unknown := labels.categories.difference(names)):
        raise ValueError(
            f"adata.obs[{fields.labels_key!r}] holds {some(unknown)}, which the model lacks. Set "
            f"those cells to {fields.unlabeled_category!r}, or make a new SCANVI with them."
        )
    return labels.set_categories(names).codes.astype(np.int32)
