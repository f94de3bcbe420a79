"""A Matrix Market file, with a list of its cells and a list of its genes beside it.

One rule serves Cell Ranger, STARsolo, kallisto|bustools, alevin-fry, Parse and R: the lists are the
text files that are as long as the matrix's sides.
"""

import gzip
import re
from io import BytesIO
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import io, sparse

from jaxscvi.cli.read import delimited, name_lists
from jaxscvi.cli.read.limits import check_size
from jaxscvi.cli.read.name_lists import NameList
from jaxscvi.cli.read.names import where_genes_are
from jaxscvi.support.messages import logger, some

_SYMBOLS = r"(?i)((external_)?gene|feature|hgnc|mgi)?[-_. ]?(short_)?(name|symbol)s?"


def is_matrix(path: Path) -> bool:
    """Whether `path` is named as a Matrix Market file."""
    return bool(name_lists.MATRIX.fullmatch(path.name))


def read(path: Path, genes_in: str | None) -> AnnData:
    """Cells by genes, from a matrix or its folder. `genes_in` is "rows", "columns" or None."""
    matrix = _the_matrix(path)
    open_matrix = gzip.open if matrix.suffix.lower() == ".gz" else open
    with open_matrix(matrix, "rb") as file:
        *shape, n_entries = io.mminfo(BytesIO(file.read(2**16)))[:3]
    check_size(matrix, max(shape), min(shape), n_entries)
    lists = name_lists.beside(matrix)
    cells, genes, genes_in = _sides(matrix, shape, lists, genes_in)
    with open_matrix(matrix, "rb") as file:
        counts = io.mmread(file, spmatrix=False)
    counts = sparse.csr_matrix(counts.T if genes_in == "rows" else counts)
    obs = cells.table.iloc[:, 1:].set_axis(cells.names)
    adata = AnnData(counts, delimited.typed(obs), _var(genes, lists))
    return _with_splicing_summed(matrix, adata)


def _the_matrix(path: Path) -> Path:
    if not path.is_dir():
        return path
    found = sorted(filter(is_matrix, [*path.iterdir(), *path.glob("alevin/*")]))
    found = [one for one in found if one.with_suffix("") not in found]  # A copy left by gunzip -k.
    if len(main := [one for one in found if "matrix.mtx" in one.name.lower()]) == 1:
        found = main  # STARsolo writes further matrices beside it.
    if len(found) != 1:
        problem = f"several matrices, {some(p.name for p in found)}" if found else "no .mtx file"
        raise ValueError(
            f"{path} holds {problem}. Give one sample's .mtx file, its folder (such as "
            "outs/filtered_feature_bc_matrix), or its .h5 file."
        )
    return found[0]


def _sides(
    matrix: Path, shape: list[int], lists: list[NameList], genes_in: str | None
) -> tuple[NameList, NameList, str]:
    """The list of the cells, that of the genes, and where the genes are."""
    pairs = [
        (rows, columns)
        for rows, columns in permutations(lists, 2)
        if [len(rows.table), len(columns.table)] == shape
        and rows.role != "columns"
        and columns.role != "rows"
        and (rows.kind is None or rows.kind != columns.kind)
    ]
    if not pairs:
        lengths = ", ".join(f"{found.path.name} has {len(found.table):,}" for found in lists[:6])
        raise ValueError(
            f"{matrix} has {shape[0]:,} rows and {shape[1]:,} columns, and needs a list of names "
            f"for each beside it, such as genes.tsv and barcodes.tsv. {lengths or 'There is none'}."
        )
    rows, columns = pairs[0]
    for chosen in (rows, columns):
        _require_one_order(matrix, chosen, lists)
    by_kind = None
    if rows.kind or columns.kind:
        by_kind = "rows" if rows.kind == "genes" or columns.kind == "cells" else "columns"
    if any(pair[0] is columns and pair[1] is rows for pair in pairs):
        genes_in = genes_in or _usual_side(matrix)
        if genes_in is None or by_kind is None:
            raise ValueError(
                f"{matrix} is square, so it is not clear which way the genes run. Name its lists "
                "genes.tsv and barcodes.tsv, and pass --genes-in rows or --genes-in columns."
            )
        rows, columns = (rows, columns) if by_kind == genes_in else (columns, rows)
    elif by_kind is not None:  # The lengths leave no doubt, and the flag may be for another input.
        genes_in = by_kind
    genes_in = genes_in or where_genes_are(matrix, rows.names, columns.names)
    return (columns, rows, genes_in) if genes_in == "rows" else (rows, columns, genes_in)


def _require_one_order(matrix: Path, chosen: NameList, lists: list[NameList]) -> None:
    """A table of metadata may have the same names in another order, which is not the matrix's."""
    for other in lists:
        is_rival = other.closeness >= chosen.closeness and len(other.table) == len(chosen.table)
        if is_rival and other.names != chosen.names and set(other.names) == set(chosen.names):
            raise ValueError(
                f"{chosen.path.name} and {other.path.name} have the same names in different "
                f"orders, so it is not clear which goes with {matrix}. Move the other one away."
            )


def _usual_side(matrix: Path) -> str | None:
    """Where the tool that gives a matrix this name puts the genes: kb, or Cell Ranger."""
    if "cells_x_genes" in matrix.name:
        return "columns"
    return "rows" if re.search(r"(?<!count_)matrix\.mtx", matrix.name.lower()) else None


def _var(genes: NameList, lists: list[NameList]) -> pd.DataFrame:
    """The genes under their symbols, if the lists give any beside their ids."""
    table = genes.table
    if table.columns.dtype.kind == "i":  # No header: Cell Ranger's columns.
        header = ["gene_ids", "symbol", "feature_types"]
        if table.shape[1] == 2 and table[1].nunique() <= len(table) / 2:
            header.remove("symbol")
        table = table.iloc[:, :3].set_axis(header[: table.shape[1]], axis=1)
    for other in lists:  # kb has the symbols in a file of their own.
        has_symbols = other.role == "genes" and other is not genes and "name" in other.path.name
        if has_symbols and table.shape[1] == 1 and other.table.shape == table.shape:
            table = table.assign(symbol=other.names)
    is_symbol = table.columns.str.fullmatch(_SYMBOLS) & (table.nunique() > len(table) / 2)
    chosen = int(np.argmax(is_symbol))
    names = table.iloc[:, chosen].mask(table.iloc[:, chosen] == "", table.iloc[:, 0])
    rest = table.iloc[:, np.arange(table.shape[1]) != chosen]
    return delimited.typed(rest.set_axis(names.to_numpy()))


def _with_splicing_summed(matrix: Path, adata: AnnData) -> AnnData:
    """alevin-fry can list each gene three times: spliced, then with -U, then with -A."""
    names, n = adata.var_names, adata.n_vars // 3
    if not (n and names[n:].equals((names[:n] + "-U").append(names[:n] + "-A"))):
        return adata
    logger.info("Adding up the spliced, unspliced and ambiguous counts of %s.", matrix)
    counts = adata.X[:, :n] + adata.X[:, n : 2 * n] + adata.X[:, 2 * n :]
    return AnnData(counts, adata.obs, adata.var.iloc[:n])
