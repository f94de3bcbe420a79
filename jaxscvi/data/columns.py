"""Reading and checking columns of `obs`."""

from typing import Any

import numpy as np
import pandas as pd

from jaxscvi.support.messages import not_found, slot


def label_of(value: Any) -> str:
    """The text by which a label is matched, so that 1, 1.0 and "1" are one label."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)


def labels_of(values: Any) -> list[str]:
    """One label or several, as a list of their texts."""
    return list(map(label_of, values if pd.api.types.is_list_like(values) else [values]))


def storable(name: Any) -> str:
    """`name` as that of a column in a file. HDF5 would take a slash for a folder."""
    return str(name).replace("/", "_")


def column(obs: pd.DataFrame, key: str) -> pd.Series:
    """The one column of `obs` named `key`."""
    if pd.api.types.is_list_like(key):
        raise ValueError(
            f"Expected the name of one column of adata.obs, not a {type(key).__name__}. To use "
            "several together, join them into a new column."
        )
    if key not in obs.columns:
        raise ValueError(not_found(f"column of {slot('obs')}", key, obs.columns))
    if isinstance(obs[key], pd.DataFrame):
        raise ValueError(f"Several columns are named {key!r}. Rename or drop all but one.")
    return obs[key]


def read_labels(obs: pd.DataFrame, key: str, allow_missing: bool = False) -> pd.Categorical:
    """A column as text labels. The categories are those in use, sorted; a blank is missing."""
    codes, values = pd.factorize(column(obs, key))
    names = [label_of(value) for value in values]
    used = pd.Index(sorted({name for name in names if name.strip()}), dtype=object)
    codes = np.append(used.get_indexer(names), -1)[codes]
    if not allow_missing:
        refuse_cells(obs, key, codes < 0, "missing")
    return pd.Categorical.from_codes(codes, used)


def read_numbers(
    obs: pd.DataFrame, key: str, table: str = "obs", may_lack: bool = False
) -> np.ndarray:
    """A column as finite float64 numbers, of shape (cells,); with NaN too if it `may_lack` any."""
    missing = column(obs, key).isna().to_numpy()
    refuse_cells(obs, key, missing & (not may_lack), "missing", table)
    numbers = pd.to_numeric(obs[key].astype(object), errors="coerce").to_numpy(np.float64)
    refuse_cells(obs, key, np.isnan(numbers) & ~missing, "not a number", table)
    refuse_cells(obs, key, np.isinf(numbers), "infinite", table)
    return numbers


def refuse_cells(
    obs: pd.DataFrame, key: str, bad: np.ndarray, fault: str, table: str = "obs"
) -> None:
    """Raise `ValueError` if the mask `bad` marks any cell."""
    if bad.any():
        raise ValueError(
            f"{slot(table, key)} is {fault} in {bad.sum():,} cell(s), the first being "
            f"{obs.index[bad.argmax()]!r}. Correct those values or drop those cells."
        )
