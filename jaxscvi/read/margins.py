"""The one rule for a table's annotations: which of its rows or columns are not counts."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from jaxscvi.data.features import named_as_no_gene, words
from jaxscvi.read.names import form_of

_GENE_FACTS = {
    "avg", "average", "biotype", "chr", "chrom", "chromosome", "description", "end", "ensembl",
    "entrez", "entrezgene", "entrezid", "gc", "geneid", "len", "length", "mean", "median", "start",
    "strand", "sum", "sums", "symbol", "total", "totals", "variance", "width",
}  # fmt: skip
_NEARLY_ALL = 0.8


def annotations(names: pd.Index, is_text: np.ndarray, kind: str) -> np.ndarray:
    """A mask of the annotations among `names`, which are otherwise of "cells" or of "genes".

    They are those that hold text, those named as annotations are, and those at either end that are
    named unlike the rest.
    """
    found = is_text | (named_as_no_gene(names) if kind == "genes" else _named_as_no_cell(names))
    odd = found | _unlike_the_rest(names, kind, ~found)
    found[: np.append(odd, False).argmin()] = True
    found[len(odd) - np.append(odd[::-1], False).argmin() :] = True
    return found


def _named_as_no_cell(names: pd.Index) -> np.ndarray:
    forms = Counter(map(form_of, names))  # Cells called start_1, start_2 and so on are cells.
    found = np.array(
        [forms[form_of(name)] == 1 and not _GENE_FACTS.isdisjoint(words(name)) for name in names]
    )
    has_barcode = np.array([bool(re.search("[ACGT]{8}", name)) for name in names])
    return found & ~has_barcode


def _unlike_the_rest(names: pd.Index, kind: str, others: np.ndarray) -> np.ndarray:
    """A cell's name has a barcode or a number. A gene's has a capital, or is such as let-7."""
    usual = re.compile(r"\d|[ACGT]{8}" if kind == "cells" else r"[A-Z]|^.?$|^gene[-_. ]?\d|-.*\d")
    is_usual = np.array([bool(usual.search(name)) for name in names])
    if kind == "genes" and np.mean([name == name.upper() for name in names]) >= _NEARLY_ALL:
        # Among human symbols or ids, a word such as Stage is no gene; C1orf112 and eGFP are.
        is_usual &= [not re.fullmatch(r"[A-Z][a-z]{3,}([-_. ][A-Za-z]+)*", name) for name in names]
    enough = others.sum() >= 10 and is_usual[others].mean() >= _NEARLY_ALL
    return ~is_usual & enough
