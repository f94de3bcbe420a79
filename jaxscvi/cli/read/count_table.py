"""A delimited table of counts, with the genes in its rows or in its columns."""

from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from jaxscvi.cli.read import delimited, margins
from jaxscvi.cli.read.fields import Fields, is_number
from jaxscvi.cli.read.names import NAMES_CELLS, NAMES_GENES, are_row_numbers, where_genes_are
from jaxscvi.support.messages import logger, some


def read(path: Path, genes_in: str | None) -> AnnData:
    """Cells by genes, with the table's annotations in `obs` and `var`.

    `genes_in` is "rows" or "columns", or None to tell from the names.
    """
    fields = Fields(path)
    text_rows, text_columns = fields.mostly_words()
    names_column, unused = _names_column(fields, ~text_rows, text_columns)
    everything = np.arange(len(text_rows))
    rows, columns = pd.Index(fields.text(everything, [names_column])[:, 0]), fields.header
    text_columns[unused] = True
    _check_names(path, "first column", rows[~text_rows])
    _check_names(path, "header", columns[~text_columns])

    genes_in = genes_in or where_genes_are(path, rows[~text_rows], columns[~text_columns])
    row_kind, column_kind = ("genes", "cells") if genes_in == "rows" else ("cells", "genes")
    other_rows = margins.annotations(rows, text_rows, row_kind, fields.numbers[:, ~text_columns])
    by_column = fields.numbers[~other_rows].T.tocsr()
    other_columns = margins.annotations(columns, text_columns, column_kind, by_column)
    counts = fields.counts(~other_rows, ~other_columns)

    row_numbers, column_numbers = np.flatnonzero(~other_rows), np.flatnonzero(~other_columns)
    noted_rows = np.flatnonzero(other_rows)
    noted_columns = np.setdiff1d(np.flatnonzero(other_columns), unused)
    if noted := [*rows[noted_rows], *columns[noted_columns]]:
        logger.warning("Not counts, and kept as annotations: %s of %s.", some(noted, 12), path)
    blocks = ((row_numbers, noted_columns), (noted_rows, column_numbers))
    about = [pd.DataFrame(fields.text(i, j), rows[i], columns[j]) for i, j in blocks]
    about[1] = about[1].T
    if genes_in == "rows":
        counts, about = counts.T.tocsr(), about[::-1]
    return AnnData(counts, *map(delimited.typed, about))


def _names_column(
    fields: Fields, count_rows: np.ndarray, text_columns: np.ndarray
) -> tuple[int, list[int]]:
    """The column that names the rows; and that one with any column of row numbers.

    It is the first, unless that fails to tell the rows apart or only numbers them, and another can.
    """
    rows = np.flatnonzero(count_rows)

    def tells_apart(column: int) -> bool:
        return len(set(fields.text(rows, [column])[:, 0])) > 0.9 * len(rows)

    header = enumerate(fields.header[:3])
    ids = [i for i, name in header if NAMES_CELLS.fullmatch(name) or NAMES_GENES.fullmatch(name)]
    able = [int(i) for i in (*np.flatnonzero(text_columns), *ids) if i and tells_apart(i)]
    other = next((i for i in able if "" not in fields.text(rows, [i])), None)
    if other is None:
        return 0, [0]
    first = list(fields.text(rows, [0])[:, 0])
    # R keeps the old numbers of rows that were sorted or filtered, under a blank header.
    if all(map(str.isdecimal, first)) and (are_row_numbers(first) or not fields.header[0]):
        return other, [0, other]
    names_come_last = all(map(is_number, first)) and other > len(text_columns) / 2
    return (other, [other]) if names_come_last or not tells_apart(0) else (0, [0])


def _check_names(path: Path, place: str, names: pd.Index) -> None:
    if not len(names):
        raise ValueError(f"{path} holds no counts, only text.")
    if all(map(is_number, names)) and names.nunique() < 0.9 * len(names):
        raise ValueError(f"The {place} of {path} holds counts. It must name cells or genes.")
    if n_blank := np.count_nonzero(names == ""):
        raise ValueError(f"The {place} of {path} lacks {n_blank} of its names.")
