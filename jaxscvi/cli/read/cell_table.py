"""A table of cell metadata, joined by the cells' names."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from jaxscvi.cli.read import delimited
from jaxscvi.cli.read.names import NAMES_CELLS, form_of
from jaxscvi.support.messages import logger, some

# What R, readr and pandas call a column of row numbers, once it has been saved and read again.
_UNNAMED = re.compile(r"|X(\.\d+)?|V1|\.\.\.\d+|Unnamed: [\d.]+|index|level_0|row(\.?names?)?")


def read(path: Path, barcodes: pd.Index, is_cell: np.ndarray) -> pd.DataFrame:
    """The table's columns, in a row for each of `barcodes`. Their names may be in any column.

    Only those that the mask `is_cell` marks are expected in it.
    """
    cells = barcodes[is_cell]
    forms = set(map(form_of, cells[:: 1 + len(cells) // 1000]))
    header, rows = delimited.read(path, lambda row: not forms.isdisjoint(map(form_of, row)))
    names = pd.Index([name.strip() for name in header])
    if names.isin(barcodes).any():
        raise ValueError(f"The --obs table {path} needs a header, and then a row for each cell.")
    if len(repeated := names[names.duplicated() & (names != "")]):
        raise ValueError(f"The --obs table {path} has several columns named {some(repeated)}.")
    table = pd.DataFrame([[field.strip() for field in row] for _, row in rows], dtype=object)

    key = _key(path, table, names, cells)
    table = table.drop_duplicates().set_index(key)
    table = table[table.index.isin(barcodes)]
    if len(repeated := table.index[table.index.duplicated()]):
        raise ValueError(f"The --obs table {path} has differing rows for {some(repeated)}.")
    if n_absent := np.count_nonzero(~cells.isin(table.index)):
        message = "%d cell(s) are not in %s. They are kept, with missing values."
        logger.warning(message, n_absent, path)
    table = table.loc[:, names[table.columns] != ""]
    return delimited.typed(table.set_axis(names[table.columns], axis=1)).reindex(barcodes)


def _key(path: Path, table: pd.DataFrame, names: pd.Index, cells: pd.Index) -> int:
    """The column that names the cells. Where those are numbers, others can match by accident."""
    matches = np.array([cells.isin(table[i]).sum() for i in table])
    if matches.max() < len(cells) / 2:
        raise ValueError(
            f"The barcodes in --obs {path} match only {matches.max():,} of the {len(cells):,} "
            f"cells. The table has {some(table[matches.argmax()][:3])}, and the cells are named "
            f"like {some(cells[:3])}. Make the table's barcodes match those."
        )
    if not cells.str.isdecimal().all():
        return int(matches.argmax())

    rivals = list(np.flatnonzero(matches >= len(cells) / 2))
    named = [i for i in table if names[i] and NAMES_CELLS.fullmatch(names[i])]
    if set(named) & set(rivals):
        rivals = [i for i in rivals if i in named]
    elif _UNNAMED.fullmatch(names[rivals[0]]):
        # The true names may be in another form, such as barcodes, 83.0 or Cell_83.
        numbers = table.apply(lambda values: values.str.extract(r"(\d+)")[0].str.lstrip("0"))
        alike = [i for i in table if i in named or cells.isin(numbers[i]).mean() > 0.9]
        rivals += [i for i in alike if table[i].is_unique]
    key = rivals[0]
    same = [table[i].str.extract(r"^\D*(\d+)(?:\.0)?$")[0].equals(table[key]) for i in table]
    others = [i for i in dict.fromkeys(rivals) if i != key and not same[i]]
    if others:
        labels = [names[i] or f"column {i + 1}" for i in (key, *others)]
        raise ValueError(
            f"The cells are named by numbers, and in --obs {path} any of {some(labels)} could hold "
            "their names. Call the right column cell_id, or delete the others."
        )
    given, own = set(table[key]), set(cells)
    counts_rows = any(given == set(map(str, range(i, i + len(table)))) for i in (0, 1))
    shifted = len(given) == len(own) and given != own
    if counts_rows and (shifted or (given != own and _UNNAMED.fullmatch(names[key]))):
        raise ValueError(
            f"In --obs {path}, {names[key] or 'the first column'} holds the numbers of its rows, "
            f"which are not the names of the cells: those run {some(cells[:3])}, up to "
            f"{cells[-1]!r}. Give the table a column cell_id with those names."
        )
    return int(key)
