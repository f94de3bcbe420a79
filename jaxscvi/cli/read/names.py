"""What a list of names shows: whether they are cells, genes, or only the numbers of rows."""

import re
from collections.abc import Sequence
from pathlib import Path

from jaxscvi.support.messages import logger, some

_CELL = re.compile(r"[ACGT]{10,}|(?i:^cell[-_. ]?\d|\.bam$)|(^|[-_.])[A-P](0?[1-9]|1\d|2[0-4])$")
_GENE = re.compile(
    r"^ENS[A-Z]*G\d{6}|^(FBgn|WBGene)\d{7}|^AT[1-5CM]G\d{5}|^gene[-_. ]?\d"
    r"|(^|_)(RP[LS]\d+[AL]?|MT-[A-Z]+\d?|SLC\d+A\d+|Z(NF|FP)\d+|S100A\d+|ACTB|GAPDH|B2M|MALAT1)$",
    re.IGNORECASE,
)
# The header of a column that names cells, and of one that names genes.
NAMES_CELLS = re.compile(
    r"(?i)(cells?|obs|barcodes?)?[-_. ]?(id|index|names?|barcodes?)?(?<!^index)"
)
NAMES_GENES = re.compile(r"(?i)(entrez|gene|feature)[-_. ]?(gene)?[-_. ]?id")


def where_genes_are(path: Path, rows: Sequence[str], columns: Sequence[str]) -> str:
    """Either "rows" or "columns". Raise `ValueError` if the names do not settle it."""
    votes = set()
    for names, here, there in ((rows, "rows", "columns"), (columns, "columns", "rows")):
        if (kind := kind_of(names)) is not None:
            votes.add(here if kind == "genes" else there)
    if len(votes) != 1:
        raise ValueError(
            f"It is not clear which way the genes run in {path}: its rows are named like "
            f"{some(rows[:3])}, and its columns like {some(columns[:3])}. Pass --genes-in rows or "
            "--genes-in columns."
        )
    logger.info("The genes of %s are in its %s, to judge by the names.", path, *votes)
    return votes.pop()


def kind_of(names: Sequence[str]) -> str | None:
    """Either "cells" (barcodes or wells), or "genes" (ids or common symbols), or None."""
    sample = names[:: max(1, len(names) // 50_000)]
    if sum(bool(_CELL.search(name)) for name in sample) > len(sample) / 2:
        return "cells"
    return "genes" if sum(bool(_GENE.search(name)) for name in sample) >= 3 else None


def is_known_gene(name: str) -> bool:
    """Whether `name` is an id or one of the commonest symbols."""
    return bool(_GENE.search(name))


def form_of(name: str) -> str:
    """What the names of cells have in common: the name without its barcode and its numbers."""
    return re.sub(r"\d+", "0", re.sub(r"[ACGT]{8,}", "N", name.strip()))


def are_row_numbers(values: Sequence[str]) -> bool:
    """Whether they count up from 1, as R's do, or from 0, as those of pandas."""
    first = int(list(values[:1]) == ["1"])
    return all(value == str(number) for number, value in enumerate(values, first))
