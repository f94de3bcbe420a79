"""The lists of cells and of genes that lie beside a Matrix Market file."""

import csv
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from jaxscvi.cli.read import delimited
from jaxscvi.cli.read.names import are_row_numbers, kind_of

MATRIX = re.compile(r"[^.].*\.mtx(\.txt)?(\.gz)?", re.IGNORECASE)
_LIST = re.compile(r"(?i)[^.].*\.(tsv|csv|txt|tab|rownames|colnames|mtx_rows|mtx_cols)(\.gz)?")
# What a word in a list's file name says of it, from the most telling word down.
_ROLES = {
    "barcode": "cells",
    "feature": "genes",
    "gene": "genes",
    "row": "rows",
    "col(umn)?": "columns",
    "cell|obs": "cells",
    "var": "genes",
    "meta(data)?": "cells",
}
_HEADER = re.compile(
    r"x|X|V\d|index|value|(row|col)\.?names|bc_wells"
    r"|(?i:(gene|feature|barcode|cell|ensembl)?s?[-_. ]?(id|name|short_name|symbol|barcode)?s?)"
)
_MOST_TITLE_ROWS = 10


class NameList(NamedTuple):
    """A file, what its name says that it lists, and its fields, with the names in the first column.

    The columns are numbered if it has no header. Its `closeness` to the matrix is 0, unless it is
    named as Cell Ranger and kb name their lists; then it grows with the words that both begin with.
    """

    path: Path
    role: str | None
    table: pd.DataFrame
    closeness: int

    @property
    def names(self) -> list[str]:
        """The first column."""
        return self.table.iloc[:, 0].to_list()

    @property
    def kind(self) -> str | None:
        """Either "cells" or "genes", by the file's name or else by its contents; or None."""
        return self.role if self.role in ("cells", "genes") else kind_of(self.names)


def beside(matrix: Path) -> list[NameList]:
    """The lists that may belong to `matrix`, the likeliest first."""
    files = {path: _words(path) for path in sorted(matrix.parent.iterdir()) if path.is_file()}
    own, matrices = set(_words(matrix)), [path for path in files if MATRIX.fullmatch(path.name)]
    of_others = {word for path in matrices for word in files[path]} - own
    ranked = []
    for path, words in files.items():
        if _LIST.fullmatch(path.name) and path not in matrices and of_others.isdisjoint(words):
            # In cells_x_genes.barcodes.txt, the last word that has a role is the one that counts.
            ranks = [rank for rank in map(_rank, words) if rank < len(_ROLES)]
            rank, extra = (ranks or [len(_ROLES)])[-1], [word for word in words if word not in own]
            is_standard = rank < 3 and len(extra) <= 1 and ".csv" not in path.name.lower()
            alike = [a == b for a, b in zip(words, files[matrix], strict=False)]
            closeness = is_standard * (1 + [*alike, False].index(False))
            ranked.append((-closeness, rank, len(extra), path))
    # With the standard lists at hand, a large table beside them is left unread.
    has_standard = sum(entry[0] < 0 for entry in ranked) > 1
    lists = []
    for distance, rank, _, path in sorted(ranked):
        if role := [*_ROLES.values(), None][rank]:
            lists += [NameList(path, role, table, -distance) for table in _tables(path)]
        elif not has_standard:
            with suppress(ValueError):  # Any text file may lie there.
                lists += [NameList(path, role, table, 0) for table in _tables(path)]
    return lists


def _words(path: Path) -> list[str]:
    words = re.findall(r"[a-z]+|\d+", path.name.lower())
    return [word for word in words if word not in ("gz", "mtx", "tsv", "csv", "txt", "tab")]


def _rank(word: str) -> int:
    found = (bool(re.fullmatch(f"({role})(name|id|list)?s?", word)) for role in _ROLES)
    return [*found, True].index(True)


def _tables(path: Path) -> list[pd.DataFrame]:
    """The list; and, if its first row may be an unusual header, the list under that."""
    with delimited.opened(path) as file:
        lines = [line for line in file if line.strip("\r\n\t,; ")]
        # A list may have one column, in which csv.Sniffer would take any space for a separator.
        last = [re.sub('"[^"]*"', '""', line) for line in lines[len(lines) // 2 :][-20:]]
        marks = [mark for mark in ("\t", ",", ";", '" ', ' "') if all(mark in one for one in last)]
        if last and all(re.match(r"\d+ \S", one) for one in last):  # R's rows, with no quotes.
            marks.append(" ")
        rows = list(csv.reader(lines, delimiter=(marks or "\t")[0].strip('"')))
    width = max(map(len, rows[len(rows) // 2 :][-20:]), default=1)
    start = _first_name_row(rows, width)
    is_word = [not re.search(r"\d|[ACGT]{8}|^[A-Z]", row[0]) for row in rows[:100]]
    may_be_header = not start and is_word[:1] == [True] and sum(is_word) == 1
    return [_table(rows, width, first) for first in ([0, 1] if may_be_header else [start])]


def _table(rows: list[list[str]], width: int, start: int) -> pd.DataFrame:
    """The rows from `start` on, as text, without row numbers and empty columns."""
    table = pd.DataFrame([row[:width] for row in rows[start:]], columns=range(width), dtype=object)
    table = table.fillna("").map(str.strip)
    if start:  # R's header is one field short.
        table.columns = pd.Index([*[""] * width, *map(str.strip, rows[start - 1][:width])][-width:])
    if width > 1:
        useful = (table != "").any().to_numpy(copy=True)
        useful[0] &= not are_row_numbers(table.iloc[:, 0].to_list())
        table = table.loc[:, useful] if useful.any() else table
    if not start:
        return table.set_axis(range(table.shape[1]), axis=1)
    distinct = [i for i in range(table.shape[1]) if table.iloc[:, i].is_unique]
    top = table.iloc[:9].apply(pd.to_numeric, errors="coerce")
    not_numbers = [i for i in distinct if top.iloc[:, i].isna().any()]
    named = [i for i in distinct if table.columns[i] and _HEADER.fullmatch(table.columns[i])]
    names = min([*not_numbers, *named] or distinct or [0])
    return table.iloc[:, [names, *(i for i in range(table.shape[1]) if i != names)]]


def _first_name_row(rows: list[list[str]], width: int) -> int:
    """The number of rows that titles and a header take up."""
    if len(rows) < 2:
        return 0
    # A cell may be labelled X or "name", so a header must also differ from the rows under it.
    later = {field.strip() for row in rows[_MOST_TITLE_ROWS:][:1000] or rows[-1:] for field in row}
    for i, row in enumerate(rows[: min(_MOST_TITLE_ROWS, len(rows) - 1)]):
        words = {field.strip() for field in row} - later - {""}
        if len(row) >= width - 1 and any(map(_HEADER.fullmatch, words)):
            return i + 1
    # Or it is short, as R's; or has a blank corner, or heads a lone column with 0, as pandas does.
    first = rows[0]
    return int(len(first) < width or not first[0] or (first == ["0"] and rows[1] != ["1"]))
