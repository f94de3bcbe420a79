"""A delimited table of counts, with the genes in its rows or in its columns."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from jaxscvi.messages import some
from jaxscvi.read import delimited
from jaxscvi.read.limits import check_size

logger = logging.getLogger("jaxscvi")
_TOTAL = re.compile(r"(grand )?(total|sum)s?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_CELL = re.compile(r"[ACGT]{10,}|(?i:^cell[-_. ]?\d)")
_GENE = re.compile(
    r"^ENS[A-Z]*G\d{6}|^gene[-_. ]?\d"
    r"|(^|_)(RP[LS]\d+[AL]?|MT-[A-Z]+\d?|SLC\d+A\d+|Z(NF|FP)\d+|S100A\d+|ACTB|GAPDH|B2M|MALAT1)$",
    re.IGNORECASE,
)


def read(path: Path, genes_in: str | None) -> AnnData:
    """Cells by genes. `genes_in` is "rows" or "columns", or None to tell from the names."""
    header, rows = delimited.read(path, lambda fields: all(map(_is_number, fields[1:])))
    columns = [name.strip() for name in header[1:]]
    names, counts = _names_and_counts(path, columns, _refusing_thousands(path, rows))
    kept = []
    for place, found in (("first column", names), ("header", columns)):
        if all(map(_is_number, found)) and len(set(found)) < 0.9 * len(found):
            raise ValueError(f"The {place} of {path} holds counts. It must name cells or genes.")
        if "" in found:
            raise ValueError(f"The {place} of {path} lacks {found.count('')} of its names.")
        kept.append([not _TOTAL.fullmatch(name) for name in found])
        odd = [name for name in found if not (_CELL.search(name) or _TOTAL.fullmatch(name))]
        if 0 < len(odd) <= min(5, len(found) / 10):
            raise ValueError(
                f"The {place} of {path} names cells, but for {some(odd)}. If those are annotations "
                "and not cells, delete them."
            )
        if not all(kept[-1]):
            logger.warning("Leaving out the totals that the %s of %s names.", place, path)

    adata = AnnData(counts, pd.DataFrame(index=names), pd.DataFrame(index=columns))
    adata = adata[np.array(kept[0]), np.array(kept[1])].copy()
    if (genes_in or _where_genes_are(path, names, columns)) == "rows":
        adata = AnnData(adata.X.T.tocsr(), adata.var, adata.obs)
    return adata


def _names_and_counts(
    path: Path, columns: list[str], rows: Iterator[delimited.Row]
) -> tuple[list[str], sparse.csr_matrix]:
    names, indices, values, n_entries = [], [], [], 0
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
            shorter, longer = sorted((len(names), len(columns)))
            check_size(path, longer, shorter, n_entries)
    data, starts = np.concatenate(values), np.cumsum([0, *map(len, values)])
    if np.array_equal(data.astype(np.float32), data, equal_nan=True):
        data = data.astype(np.float32)
    shape = (len(names), len(columns))
    return names, sparse.csr_matrix((data, np.concatenate(indices), starts), shape)


def _refusing_thousands(path: Path, rows: Iterator[delimited.Row]) -> Iterator[delimited.Row]:
    """Pass the rows on. If every point in them could mark thousands, as in 1.400, raise."""
    doubt = None
    for line, fields in rows:
        yield line, fields
        dotted = [f.strip() for f in fields[1:] if "." in f] if "." in "".join(fields[1:]) else []
        if not all(map(_THOUSANDS.fullmatch, dotted)):
            yield from rows
            return
        doubt = doubt or (dotted and f"Line {line} of {path} holds {dotted[0]!r}")
    if doubt:
        raise ValueError(
            f"{doubt}, where the point may mark thousands. Save the table without such marks."
        )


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
