"""Further columns of `obs` and matrices of `obsm`, for parts of the user's own: `Cells.extra`."""

import numpy as np
import pandas as pd

from jaxscvi.core.sparse import dense
from jaxscvi.data.columns import read_labels, read_numbers
from jaxscvi.data.fields import Fields
from jaxscvi.data.files import Source
from jaxscvi.support.messages import not_found, some


def learn(adata: Source, fields: Fields) -> dict[str, list[str]]:
    """The labels of each categorical key, and the columns of each numeric one."""
    labels = {k: list(read_labels(adata.obs, k).categories) for k in fields.extra_categorical_keys}
    return labels | {key: list(_numbers(adata, key).columns) for key in fields.extra_numeric_keys}


def encode(adata: Source, fields: Fields, learned: dict[str, list[str]]) -> dict[str, np.ndarray]:
    """Codes of shape (cells,); or numbers, with the columns in the order that was `learned`."""
    arrays = {}
    for key, names in learned.items():
        if key in fields.extra_categorical_keys:
            labels = read_labels(adata.obs, key)
            if len(unknown := labels.categories.difference(names)):
                raise ValueError(f"adata.obs[{key!r}] holds {some(unknown)}, new to the model.")
            arrays[key] = labels.set_categories(names).codes.astype(np.int32)
            continue
        table = _numbers(adata, key)
        if set(table.columns) != set(names):
            raise ValueError(f"{key!r} needs the columns {some(names)}, not {some(table.columns)}.")
        place, may_lack = (
            ("obs" if key in adata.obs else f"obsm[{key!r}]"),
            key in fields.assay_keys,
        )
        numbers = np.array([read_numbers(table, name, place, may_lack) for name in names], "f4")
        arrays[key] = numbers[0] if place == "obs" else numbers.T
    return arrays


def _numbers(adata: Source, key: str) -> pd.DataFrame:
    matrices = getattr(adata, "obsm", {})
    if key in adata.obs and key in matrices:
        raise ValueError(f"{key!r} is in both adata.obs and adata.obsm. Rename one of them.")
    if key in adata.obs:
        return adata.obs[[key]]
    if key not in matrices:
        raise ValueError(not_found("key of obs, or of obsm:", key, [*matrices, *adata.obs]))
    table = matrices[key] if hasattr(matrices[key], "columns") else dense(matrices[key])
    return pd.DataFrame(table, adata.obs_names).rename(columns=str)
