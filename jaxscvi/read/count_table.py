"""A delimited table of counts, with the genes in its rows or in its columns."""

import logging
import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from jaxscvi.messages import some
from jaxscvi.read import delimited
from jaxscvi.read.limits import check_size

logger = logging.getLogger("jaxscvi")
_CELL = re.compile(r"[ACGT]{10,}|(?i:^cell[-_. ]?\d)")
_GENE = re.compile(
    r"^ENS[A-Z]*G\d{6}|^gene[-_. ]?\d"
    r"|(^|_)(RP[LS]\d+[AL]?|MT-[A-Z]+\d?|SLC\d+A\d+|Z(NF|FP)\d+|S100A\d+|ACTB|GAPDH|B2M|MALAT1)$",
    re.IGNORECASE,
)


def read(path: Path, genes_in: str | None) -> AnnData:
    """Cells by genes. `genes_in` is "rows" or "columns", or None to tell from the names."""
    header, rows = delimited.read(path, lambda fields: all(map(_is_number, fields[1:])))
    columns, names, indices, values, n_entries = (
        [name.strip() for name in header[1:]],
        [],
        [],
        [],
        0,
    )
    for line, fields in rows:
        try:
            numbers = np.array(fields[1:], np.float64)
        except ValueError:
            column = next(i for i, field in enumerate(fields[1:]) if not _is_number(field))
            raise ValueError(
                f"Line {line} of {path} holds {fields[1 + column]!r} under {columns[column]!r}, "
                "which is not a number. A table needs one column of names, and then only counts."
            ) from None
        names.append(fields[0].strip())
        indices.append(np.flatnonzero(numbers).astype(np.int32))
        values.append(numbers[indices[-1]])
        n_entries += len(values[-1])
        if len(names) % 1000 == 1:
            check_size(
                path, max(len(names), len(columns)), min(len(names), len(columns)), n_entries
            )
    for place, found in (("first column", names), ("header", columns)):
        if all(map(_is_number, found)) and len(set(found)) < 0.9 * len(found):
            raise ValueError(f"The {place} of {path} holds counts. It must name cells or genes.")

    data, starts = np.concatenate(values), np.cumsum([0, *map(len, values)])
    if np.array_equal(data.astype(np.float32), data):
        data = data.astype(np.float32)
    counts = sparse.csr_matrix((data, np.concatenate(indices), starts), (len(names), len(columns)))
    if (genes_in or _where_genes_are(path, names, columns)) == "rows":
        counts, names, columns = counts.T.tocsr(), columns, names
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*names are not unique")  # They are made so later.
        return AnnData(counts, pd.DataFrame(index=names), pd.DataFrame(index=columns))


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _where_genes_are(path: Path, rows: list[str], columns: list[str]) -> str:
    votes = set()
    for names, here, there in ((rows, "rows", "columns"), (columns, "columns", "rows")):
        sample = names[:: max(1, len(names) // 50_000)]
        if sum(bool(_CELL.search(name)) for name in sample) > len(sample) / 2:
            votes.add(there)
        elif sum(bool(_GENE.search(name)) for name in sample) >= 3:
            votes.add(here)
    if len(votes) != 1:
        raise ValueError(
            f"It is not clear which way the genes run in {path}: its rows are named like "
            f"{some(rows[:3])}, and its columns like {some(columns[:3])}. Pass --genes-in rows or "
            "--genes-in columns."
        )
    logger.info("The genes of %s are in its %s, to judge by the names.", path, *votes)
    return votes.pop()
