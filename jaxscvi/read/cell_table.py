"""A table of cell metadata, joined by barcode."""

import logging
import re
from pathlib import Path

import pandas as pd

from jaxscvi.messages import some
from jaxscvi.read import delimited

logger = logging.getLogger("jaxscvi")
_MISSING = ("", "NA", "N/A", "#N/A", "NaN", "nan")


def join(path: Path, obs: pd.DataFrame) -> None:
    """Add the table's columns to `obs`. Its barcodes may be in any column."""
    cells = set(obs.index)
    forms = set(map(_form, obs.index[:: 1 + len(obs) // 1000]))
    header, rows = delimited.read(path, lambda row: not forms.isdisjoint(map(_form, row)))
    names = pd.Index([name.strip() for name in header])
    if not cells.isdisjoint(names):
        raise ValueError(f"The --obs table {path} needs a header, and then a row for each cell.")
    if len(repeated := names[names.duplicated() & (names != "")]):
        raise ValueError(f"The --obs table {path} has several columns named {some(repeated)}.")
    table = pd.DataFrame([[field.strip() for field in row] for _, row in rows], dtype=object)

    matches = [obs.index.isin(table[i]).sum() for i in table]
    key = matches.index(max(matches))
    if max(matches) < len(obs) / 2:
        raise ValueError(
            f"The barcodes in --obs {path} match only {max(matches):,} of the {len(obs):,} cells. "
            f"The table has {some(table[key][:3])}, and the cells are named like "
            f"{some(obs.index[:3])}. Make the table's barcodes match those."
        )
    table = table.drop_duplicates().set_index(key)
    table = table[table.index.isin(obs.index)]
    if len(repeated := table.index[table.index.duplicated()]):
        raise ValueError(f"The --obs table {path} has differing rows for {some(repeated)}.")
    if max(matches) < len(obs):
        message = "%d cell(s) are not in %s. They are kept, with missing values."
        logger.warning(message, len(obs) - max(matches), path)

    for i, values in table.items():
        name = names[i].replace("/", "_")  # HDF5 takes a slash for a folder.
        if name in obs:
            logger.warning("The column %r of %s replaces that of the input.", name, path)
        if name:
            obs[name] = _typed(values.mask(values.isin(_MISSING))).reindex(obs.index)


def _form(name: str) -> str:
    """What the names of cells have in common, whether or not the data hold that very cell."""
    return re.sub(r"\d+", "0", re.sub(r"[ACGT]{8,}", "N", name.strip()))


def _typed(values: pd.Series) -> pd.Series:
    """Numbers, unless that would change a name, as from "007" or from "1.1" and "1.10"."""
    numbers = pd.to_numeric(values, errors="coerce")
    alike = numbers.count() == values.count() and numbers.nunique() == values.nunique()
    padded = values.dropna().astype(str).str.match(r"0\d").any()
    return numbers if alike and not padded else values.astype("category")
