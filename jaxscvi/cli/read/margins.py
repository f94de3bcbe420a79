"""The one rule for a table's annotations: which of its rows or columns are not counts."""

import re
from collections import Counter

import numpy as np
import pandas as pd
from scipy import sparse

from jaxscvi.cli.read.names import form_of, is_known_gene
from jaxscvi.data.features import named_as_no_gene, words

_GENE_FACTS = {
    "avg", "average", "biotype", "chr", "chrom", "chromosome", "description", "end", "ensembl",
    "entrez", "entrezgene", "entrezid", "gc", "geneid", "len", "length", "mean", "median", "name",
    "start", "strand", "sum", "sums", "symbol", "total", "totals", "variance", "width",
}  # fmt: skip
_EDGE = 30  # Annotations that only their values give away are looked for this far from either end.


def annotations(
    names: pd.Index, is_text: np.ndarray, kind: str, values: sparse.csr_matrix
) -> np.ndarray:
    """A mask of the annotations among `names`, which are otherwise of "cells" or of "genes".

    They are those that hold text, those named as annotations are, and those at either end whose
    `values`, a row for each name, are not like counts.
    """
    found = is_text | (named_as_no_gene(names) if kind == "genes" else _named_as_no_cell(names))
    if np.count_nonzero(~found) < 10 or values.shape[1] < 10:
        return found
    rest = values[~found]
    totals = np.nan_to_num(np.ravel(abs(rest).log1p().sum(axis=0)))  # Logs, so that none dominates.
    whole = np.add.reduceat(np.append(rest.data % 1, 0), rest.indptr[:-1]) == 0
    forms = Counter(map(form_of, names))
    for edge in (range(len(names))[:_EDGE], range(len(names))[::-1][:_EDGE]):
        for place, i in enumerate(edge):
            name, row = names[i], np.nan_to_num(values[i].toarray()[0])
            # Fractions prove nothing in a well-known gene, or in one of a series of cells.
            may_be_counts = whole.mean() < 0.8 or is_known_gene(name) or forms[form_of(name)] > 3
            is_no_count = (row < 0) | ((row % 1 != 0) & (not may_be_counts))
            # An animal's id looks like counts, but the text that follows it shows where it stands.
            before_text = _has_no_number(name) and is_text[list(edge[place : place + 5])].any()
            found[i] |= is_no_count.mean() > 0.5 or before_text
            found[i] = found[i] or _is_unlike(name, kind, row, totals)
            if not found[i]:
                break
    return found


def _has_no_number(name: str) -> bool:
    return not re.search(r"\d|[ACGT]{8}", name)


def _is_unlike(name: str, kind: str, row: np.ndarray, totals: np.ndarray) -> bool:
    """Counts rise with the `totals` across them, and a gene's have zeros."""
    if not _has_no_number(name) or is_known_gene(name):
        return False
    if kind == "genes" and re.fullmatch(r"[a-z]+([_. ][a-z]+)+", name):
        return True
    logs = np.log1p(np.abs(row))
    if logs.std() > 1e-9 and totals.std() > 1e-9 and np.corrcoef(logs, totals)[0, 1] > 0.3:
        return False
    # Symbols have capitals, so a name in lower case needs less against it.
    if kind == "cells" or name.islower():
        return bool(np.mean(row != 0) >= 0.5)
    return bool(row.all() and row.std() < 1.5 * row.mean())  # A marker such as INS varies more.


def _named_as_no_cell(names: pd.Index) -> np.ndarray:
    """Those such as Length or hg38_start. Cells called start_1 or 2h_total are one of a series."""
    forms = Counter(map(form_of, names))
    alone = [forms[form_of(name)] == 1 and not re.search(r"\d$|[ACGT]{8}", name) for name in names]
    return np.array(alone) & [not _GENE_FACTS.isdisjoint(words(name)) for name in names]
