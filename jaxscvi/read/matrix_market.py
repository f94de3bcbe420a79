"""A Matrix Market file, with a list of its cells and a list of its genes beside it.

One rule serves Cell Ranger, STARsolo, kallisto|bustools, alevin-fry, Parse and R: the lists are the
text files that are as long as the matrix's sides.
"""

import csv
import gzip
import logging
import re
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import io, sparse

from jaxscvi.messages import some
from jaxscvi.read import delimited
from jaxscvi.read.limits import check_size
from jaxscvi.read.names import are_row_numbers, kind_of, where_genes_are

logger = logging.getLogger("jaxscvi")
_MATRIX = re.compile(r".*\.mtx(\.gz)?", re.IGNORECASE)
_LIST = re.compile(
    r".*\.(tsv|csv|txt|tab|rownames|colnames|mtx_rows|mtx_cols)(\.gz)?", re.IGNORECASE
)
# What a list's file name may say of it, from the most telling word down.
_ROLES = {
    "barcode": "cells",
    "feature": "genes",
    "gene": "genes",
    "row": "rows",
    "col": "columns",
    "cell": "cells",
    "obs": "cells",
    "var": "genes",
    "meta": "cells",
}
_HEADER = re.compile(
    r"|x|X|V\d|0|index|value|(row|col)\.?names.*|bc_wells"
    r"|(?i:(gene|feature|barcode|cell|ensembl)?s?[-_. ]?(id|name|short_name|symbol|barcode)?s?)"
)


class _List(NamedTuple):
    path: Path
    role: str | None
    table: pd.DataFrame


def is_matrix(path: Path) -> bool:
    """Whether `path` is named as a Matrix Market file."""
    return bool(_MATRIX.fullmatch(path.name))


def read(path: Path, genes_in: str | None) -> AnnData:
    """Cells by genes, from a matrix or its folder. `genes_in` is "rows", "columns" or None."""
    matrix = _the_matrix(path)
    open_matrix = gzip.open if matrix.suffix.lower() == ".gz" else open
    with open_matrix(matrix, "rb") as file:
        *shape, n_entries = io.mminfo(BytesIO(file.read(2**16)))[:3]
    check_size(matrix, max(shape), min(shape), n_entries)
    lists = [_read_list(*found) for found in _lists_beside(matrix)]
    cells, genes, genes_in = _sides(matrix, shape, lists, genes_in)
    with open_matrix(matrix, "rb") as file:
        counts = io.mmread(file)
    counts = sparse.csr_matrix(counts.T if genes_in == "rows" else counts)
    obs = cells.table.iloc[:, 1:].set_axis(cells.table.iloc[:, 0].to_numpy())
    adata = AnnData(counts, delimited.typed(obs), _var(genes, lists))
    return _with_splicing_summed(matrix, adata)


def _the_matrix(path: Path) -> Path:
    if not path.is_dir():
        return path
    found = sorted(filter(is_matrix, [*path.iterdir(), *path.glob("alevin/*")]))
    found = [one for one in found if one.with_suffix("") not in found]  # A copy left by gunzip -k.
    if len(found) != 1:
        problem = f"several matrices, {some(p.name for p in found)}" if found else "no .mtx file"
        raise ValueError(
            f"{path} holds {problem}. Give one sample's .mtx file, its folder (such as "
            "outs/filtered_feature_bc_matrix), or its .h5 file."
        )
    return found[0]


def _lists_beside(matrix: Path) -> list[tuple[Path, str | None]]:
    """The text files of this matrix, with their roles, the most telling first.

    Among several samples' files, a list belongs to the matrices whose names are most like its own.
    """
    beside = {path: _words(path) for path in sorted(matrix.parent.iterdir()) if path.is_file()}
    matrices = {path: set(words) for path, words in beside.items() if is_matrix(path)}
    in_any = set.union(*matrices.values())
    ranked = []
    for path, words in beside.items():
        # A word that names another sample, and not this one, rules a file out.
        if _LIST.fullmatch(path.name) and not (set(words) & in_any - matrices[matrix]):
            # In cells_x_genes.barcodes.txt, the last word that has a role is the one that counts.
            roles = [
                rank for word in words for rank, role in enumerate(_ROLES) if word.startswith(role)
            ]
            rank = roles[-1] if roles else len(_ROLES)
            ranked.append((-len(set(words) & matrices[matrix]), rank, len(path.name), path))
    if sum(rank < len(_ROLES) for _, rank, _, _ in ranked) >= 2:  # Then leave other files unread.
        ranked = [entry for entry in ranked if entry[1] < len(_ROLES)]
    return [(path, [*_ROLES.values(), None][rank]) for _, rank, _, path in sorted(ranked)]


def _words(path: Path) -> list[str]:
    words = re.findall(r"[a-z0-9]+", path.name.lower())
    return [word for word in words if word not in ("gz", "mtx", "tsv", "csv", "txt", "tab")]


def _read_list(path: Path, role: str | None) -> _List:
    """Its fields as text, without any row numbers, and under its header if it has one."""
    with delimited.opened(path) as file:
        lines = [line for line in file if line.strip("\r\n\t,; ")]
        last = [re.sub('"[^"]*"', '""', line) for line in lines[1:][-20:] or lines]
        marks = [
            mark for mark in ("\t", ",", ";", '" ', ' "') if all(mark in line for line in last)
        ]
        reader = csv.reader(lines, delimiter=(marks or "\t")[0].strip('"'))
        rows = [[field.strip() for field in row] for row in reader]
    width = max(map(len, rows[-20:]), default=1)
    first = rows[0] if rows else []
    has_header = len(rows) > 1 and bool(
        len(first) < width or (_HEADER.fullmatch(first[0]) and (first[0], rows[1][0]) != ("0", "1"))
    )
    table = pd.DataFrame(
        [row[:width] for row in rows[has_header:]], columns=range(width), dtype=object
    )
    table = table.fillna("")
    if has_header:
        table.columns = pd.Index([*[""] * (width - len(first)), *first][:width])
    if width > 1 and are_row_numbers(table.iloc[:, 0].to_list()):
        table = table.iloc[:, 1:]
        table = table if has_header else table.set_axis(range(width - 1), axis=1)
    return _List(path, role, table)


def _sides(
    matrix: Path, shape: list[int], lists: list[_List], genes_in: str | None
) -> tuple[_List, _List, str]:
    """The list of the cells, that of the genes, and where the genes are."""

    def holds(found: _List) -> str | None:
        if found.role in ("cells", "genes"):
            return found.role
        return kind_of(found.table.iloc[:, 0].to_list())

    pairs = [
        (rows, columns)
        for rows in lists
        for columns in lists
        if [len(rows.table), len(columns.table)] == shape
        and rows is not columns
        and rows.role != "columns"
        and columns.role != "rows"
        and (holds(rows) is None or holds(rows) != holds(columns))
    ]
    if not pairs:
        lengths = ", ".join(f"{found.path.name} has {len(found.table):,}" for found in lists[:6])
        raise ValueError(
            f"{matrix} has {shape[0]:,} rows and {shape[1]:,} columns, and needs a list of names "
            f"for each beside it, such as genes.tsv and barcodes.tsv. {lengths or 'There is none'}."
        )
    rows, columns = pairs[0]
    if any(pair[0] is columns and pair[1] is rows for pair in pairs):
        # The matrix is square. Cell Ranger has the genes in the rows, and kb says it in the name.
        usual = {"matrix.mtx": "rows", "cells_x_genes": "columns"}
        known = [
            side
            for mark, side in usual.items()
            if re.search(rf"(?<!count_){mark}", matrix.name.lower())
        ]
        if not ((genes_in or known) and (holds(rows) or holds(columns))):
            raise ValueError(
                f"{matrix} is square, so it is not clear which way the genes run. Name its lists "
                "genes.tsv and barcodes.tsv, and pass --genes-in rows or --genes-in columns."
            )
        first_is_genes = holds(rows) == "genes" or holds(columns) == "cells"
        cells, genes = (columns, rows) if first_is_genes else (rows, columns)
        return cells, genes, genes_in or known[0]
    if genes_in is None and {holds(rows), holds(columns)} != {None}:
        genes_in = "rows" if holds(rows) == "genes" or holds(columns) == "cells" else "columns"
    names = (found.table.iloc[:, 0].to_list() for found in (rows, columns))
    genes_in = genes_in or where_genes_are(matrix, *names)
    return (columns, rows, genes_in) if genes_in == "rows" else (rows, columns, genes_in)


def _var(genes: _List, lists: list[_List]) -> pd.DataFrame:
    """The genes under their symbols, if the lists give any beside their ids."""
    table = genes.table
    if table.columns.dtype.kind == "i":  # No header: Cell Ranger's columns.
        table = table.iloc[:, :3].rename(columns={0: "gene_ids", 1: "symbol", 2: "feature_types"})
    for other in lists:  # kb has the symbols in a file of their own.
        is_more = other.role == "genes" and other is not genes and "name" in other.path.name.lower()
        if is_more and table.shape[1] == 1 and other.table.shape == table.shape:
            table = table.assign(symbol=other.table.iloc[:, 0])
    symbols = np.flatnonzero(table.columns.str.contains("name|symbol", case=False))
    if table.shape[1] == 1 or not len(symbols):
        return delimited.typed(table.iloc[:, 1:].set_axis(table.iloc[:, 0].to_numpy()))
    names = table.iloc[:, symbols[0]]
    names = names.mask(names == "", table.iloc[:, 0])
    return delimited.typed(table.drop(columns=table.columns[symbols[0]]).set_axis(names.to_numpy()))


def _with_splicing_summed(matrix: Path, adata: AnnData) -> AnnData:
    """alevin-fry can list each gene three times: spliced, then with -U, then with -A."""
    names, n = adata.var_names, adata.n_vars // 3
    if not (n and names[n:].equals((names[:n] + "-U").append(names[:n] + "-A"))):
        return adata
    logger.info("Adding up the spliced, unspliced and ambiguous counts of %s.", matrix)
    counts = adata.X[:, :n] + adata.X[:, n : 2 * n] + adata.X[:, 2 * n :]
    return AnnData(counts, adata.obs, adata.var.iloc[:n])
