"""The header and the rows of a delimited text file. Python's `csv` finds the separator."""

import csv
import gzip
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO

import pandas as pd

from jaxscvi.data.columns import storable

_SAMPLED_LINES = 60
_SEPARATORS = "\t;,| "  # In a tie the first wins, so that a decimal comma is not one.
_QUOTED = re.compile('"[^"]*"|\'')
MISSING = ("", "NA", "N/A", "#N/A", "NaN", "nan")
# Python reads these as numbers, but no program writes a number so: 007, +1, 1_2, the well 1E3, and
# an id too long for a float.
_NAME_LIKE_A_NUMBER = re.compile(r"0\d.*|\+.*|.*_.*|\d+[Ee]\d+|\d{16,}|(?i:infinity)")
_DECIMAL_COMMA = re.compile(r"^\s*(-?\d+),(\d+([Ee][-+]\d+)?)\s*$")
Row = tuple[int, list[str]]


def read(path: Path, is_data: Callable[[list[str]], bool]) -> tuple[list[str], Iterator[Row]]:
    """The header, and each later row with its line number, all of one width.

    Empty rows, and titles or comments above the header, are skipped. The header of R's
    `write.table`, which is one field short, gets an empty first field.
    """
    rows = _rows(path)
    top = list(islice(rows, _SAMPLED_LINES))
    widths = [_width(fields) for _, fields in top]
    if len(top) < 2:
        raise ValueError(f"{path} needs a header and at least one row.")
    width = max(widths[len(top) // 2 :])

    has_data = any(map(is_data, (fields for _, fields in top[len(top) // 2 :])))

    def is_header(i: int) -> bool:
        fields = top[i][1]
        if sum(bool(field.strip()) for field in fields) >= width and not fields[0].startswith("#"):
            return True
        wide_enough = widths[i] >= (width if fields[0].startswith("#") else width - 1)
        return wide_enough and (is_data(top[i + 1][1]) or not has_data)

    start = next(filter(is_header, range(len(top) - 1)), None)
    if start is None:
        raise ValueError(
            f"{path} has no header as wide as its rows, which have {width} fields, with the data "
            "right below it."
        )
    header = top[start][1][: widths[start]]
    if len(header) < width:
        if len(top[start][1]) >= len(top[start + 1][1]):
            raise ValueError(
                f"The last column of {path} has no name. Name or delete it; or, if the header "
                "lacks its first field instead, move the header one column to the right."
            )
        header = ["", *header]
    return header, _of_width(path, len(header), chain(top[start + 1 :], rows))


def typed(table: pd.DataFrame) -> pd.DataFrame:
    """A table of text with columns of numbers or of categories, under names that h5ad can hold."""
    columns = {}
    for i, (name, values) in enumerate(table.items()):
        name = storable(name) or f"column_{i}"
        columns[f"{name}_{i}" if name in columns else name] = _typed(values).array
    return pd.DataFrame(columns, table.index.astype(str).rename(None))


def _typed(values: pd.Series) -> pd.Series:
    """Numbers, unless that would change a name, as from "1E3" or from "1.1" and "1.10"."""
    values = values.mask(values.isin(MISSING))
    numbers, distinct = pd.to_numeric(values, errors="coerce"), values.dropna().unique()
    if numbers.count() < values.count() or any(map(_NAME_LIKE_A_NUMBER.fullmatch, distinct)):
        return values.astype("category")
    # Subclusters 1.9 and 1.10 differ in their decimals, which measurements that end in 0 do not.
    decimals = {text.partition(".")[2] for text in distinct if re.fullmatch(r"-?\d+\.\d+", text)}
    numbered = len(set(map(len, decimals))) > 1 and any(d[1:].endswith("0") for d in decimals)
    return values.astype("category") if numbered or numbers.nunique() < len(distinct) else numbers


@contextmanager
def opened(path: Path) -> Iterator[IO[str]]:
    """The text of a file, gzipped or not. A fault in reading it is raised with its name."""
    open_text = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_text(path, "rt", encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except csv.Error as error:
        raise ValueError(
            f"{path} cannot be read as a table ({error}). Its rows need the same number of fields, "
            "separated by commas, tabs or semicolons."
        ) from error


def _rows(path: Path) -> Iterator[Row]:
    with opened(path) as file:
        top = list(islice(file, _SAMPLED_LINES))
        # What is quoted, and rows with no content, would only mislead it.
        filled = [_QUOTED.sub("x", line.strip("\r\n")) for line in top if re.search(r"\w", line)]
        sample = "\n".join(filled[max(len(filled) // 2, len(filled) - 10) :])
        sniffer = csv.Sniffer()
        sniffer.preferred = list(_SEPARATORS)
        separator = sniffer.sniff(sample, _SEPARATORS).delimiter
        reader = csv.reader(chain(top, file), delimiter=separator, skipinitialspace=True)
        for fields in reader:
            if separator == ";" and "," in "".join(fields):  # As where the decimal mark is a comma.
                fields = [_DECIMAL_COMMA.sub(r"\1.\2", field) for field in fields]
            if any(map(str.strip, fields)):
                yield reader.line_num, fields


def _width(fields: list[str]) -> int:
    return next(i for i in range(len(fields), 0, -1) if fields[i - 1].strip())


def _of_width(path: Path, width: int, rows: Iterator[Row]) -> Iterator[Row]:
    for line, fields in rows:
        if len(fields) < width or _width(fields) > width:
            raise ValueError(
                f"Line {line} of {path} has {_width(fields)} field(s), and the table has {width}."
            )
        yield line, fields[:width]
