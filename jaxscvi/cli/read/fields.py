"""The fields of a table that is mostly numbers, as a sparse matrix with its text kept aside."""

import re
from collections.abc import Iterable
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxscvi.cli.read import delimited
from jaxscvi.cli.read.limits import check_size

_MOST_ANNOTATIONS = 200  # Rows or columns of text. With more, it is no table of counts.
_EDGE = 20  # This many columns at each side keep their spelling, so that a well 1E3 stays one.
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")


class Fields:
    """Every field under the `header` of the table at `path`. `numbers` has 0 for any text."""

    def __init__(self, path: Path) -> None:
        header, rows = delimited.read(path, lambda fields: any(map(is_number, fields[1:])))
        self.path, self.header = path, pd.Index([name.strip() for name in header])
        width = len(header)
        self._edges = [i for i in range(width) if i < _EDGE or i >= width - _EDGE]
        self._lines: list[int] = []
        self._spelled: list[list[str]] = []
        self._words: list[dict[int, str]] = []  # Of each row, by column: all that is not a number.
        self._text_columns = {0}
        self._dotted: list[str] = []  # Of each row, the most telling inner field with a point.
        indices, values, n_entries, n_words = [], [], 0, 0
        for line, fields in rows:
            self._lines.append(line)
            self._spelled.append([fields[i].strip() for i in self._edges])
            numbers = self._parse(fields)
            self._dotted.append(_most_telling(fields[_EDGE:-_EDGE]))
            indices.append(np.flatnonzero(numbers).astype(np.int32))
            values.append(numbers[indices[-1]])
            n_entries, n_words = n_entries + len(values[-1]), n_words + len(self._words[-1])
            if len(values) % 1000 == 1:
                shorter, longer = sorted((len(values), width))
                check_size(path, longer, shorter, n_entries)
            if n_words > _MOST_ANNOTATIONS * (len(values) + width):
                raise self._not_a_number(len(values) - 1, max(self._words[-1]))
        starts = np.cumsum([0, *map(len, values)])
        entries = (np.concatenate(values), np.concatenate(indices), starts)
        self.numbers = sparse.csr_matrix(entries, (len(values), width))

    def _parse(self, fields: list[str]) -> np.ndarray:
        """The numbers of the next row. Its words are put aside, and count as 0."""
        words: dict[int, str] = {}
        self._words.append(words)

        def put_aside(columns: Iterable[int]) -> None:
            for column in columns:
                if not is_number(fields[column]):
                    words[column], fields[column] = fields[column].strip(), "0"

        put_aside(self._text_columns)
        try:
            numbers = np.array(fields, np.float64)
        except ValueError:
            put_aside(range(len(fields)))
            if len(words) < min(len(fields) / 2, _MOST_ANNOTATIONS):
                self._text_columns.update(words)
            numbers = np.array(fields, np.float64)
        return numbers

    def mostly_words(self) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the rows and of the columns in which most fields are words.

        A blank, NA or 1,400 is no word: it is a count gone wrong, and must not pass for a label.
        """
        places = [
            (row, column)
            for row, words in enumerate(self._words)
            for column, word in words.items()
            if word not in delimited.MISSING and re.search(r"[^\W\d_]", word)
        ]
        rows, columns = np.reshape(places, (-1, 2)).astype(int).T
        n_rows, n_columns = self.numbers.shape
        text_columns = np.bincount(columns, minlength=n_columns) > n_rows / 2
        is_rest = ~text_columns & (np.arange(n_columns) > 0)
        in_rest = np.bincount(rows[is_rest[columns]], minlength=n_rows)
        return in_rest > is_rest.sum() / 2, text_columns

    def text(self, rows: np.ndarray, columns: Any) -> np.ndarray:
        """These fields as text, of shape (rows, columns)."""
        edge = {column: i for i, column in enumerate(self._edges)}
        numbers = self.numbers[rows][:, columns].toarray()
        found = np.empty(numbers.shape, object)
        for i, row in enumerate(rows):
            found[i] = [
                self._spelled[row][edge[column]]
                if column in edge
                else self._words[row].get(column, f"{number:.15g}")
                for column, number in zip(columns, numbers[i], strict=True)
            ]
        return found

    def counts(self, rows: np.ndarray, columns: np.ndarray) -> sparse.csr_matrix:
        """The numbers in these masks. Raise `ValueError` if any field there is not plainly one."""
        for row in np.flatnonzero(rows):
            for column in self._words[row]:
                if columns[column]:
                    raise self._not_a_number(int(row), column)
        counts = self.numbers[rows][:, columns]
        self._refuse_thousands(rows, columns)
        exact = np.array_equal(counts.data.astype(np.float32), counts.data, equal_nan=True)
        return counts.astype(np.float32) if exact else counts

    def _refuse_thousands(self, rows: np.ndarray, columns: np.ndarray) -> None:
        """Raise if every point among the counts could mark thousands, as in 1.400."""
        first = None
        for row in np.flatnonzero(rows):
            at_edges = compress(self._spelled[row], columns[self._edges])
            field = _most_telling([self._dotted[row], *at_edges])
            if field and not _THOUSANDS.fullmatch(field):
                return
            first = first or (field and f"Line {self._lines[row]} of {self.path} holds {field!r}")
        if first:
            raise ValueError(
                f"{first}, where the point may mark thousands. Save the table without such marks."
            )

    def _not_a_number(self, row: int, column: int) -> ValueError:
        return ValueError(
            f"Line {self._lines[row]} of {self.path} holds {self._words[row][column]!r} under "
            f"{self.header[column]!r}, which is not a number, though it stands among the counts."
        )


def _most_telling(fields: list[str]) -> str:
    """A field whose point must be a decimal one; or else any with a point; or else nothing."""
    found = ""
    for field in fields if "." in "".join(fields) else ():
        if "." in field and not _THOUSANDS.fullmatch(found := field.strip()):
            break
    return found


def is_number(text: str) -> bool:
    """Whether Python reads `text` as one."""
    try:
        float(text)
    except ValueError:
        return False
    return True
