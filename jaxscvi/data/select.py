"""From the ways users name cells and genes to positions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxscvi.support.messages import not_found, some


def cell_positions(selection: Any, names: pd.Index, argument: str = "indices") -> np.ndarray:
    """Positions in the order asked, from positions, names, a slice, a mask or None (all)."""
    everyone = np.arange(len(names))
    if selection is None or isinstance(selection, slice):
        return everyone[selection or slice(None)]
    if isinstance(selection, pd.Series) and pd.api.types.infer_dtype(selection) == "boolean":
        selection = _aligned_mask(selection, names, argument)
    if isinstance(selection, tuple) and len(selection) == 1:  # What np.where returns.
        selection = selection[0]
    chosen = np.atleast_1d(np.asarray(selection))
    if chosen.dtype == object:
        chosen = np.array(chosen.tolist())
    if chosen.ndim == 2 and 1 in chosen.shape:  # From np.argwhere, or a mask put in a list.
        chosen = chosen.ravel()
    if chosen.size == 0:
        return everyone[:0]
    if chosen.ndim != 1 or chosen.dtype.kind not in "biuU":
        raise ValueError(
            f"{argument} must be a flat list of positions, of cell names, or of one True or False "
            f"per cell, not {chosen.dtype} of shape {chosen.shape}."
        )
    if chosen.dtype.kind == "U":
        return _positions_by_name(chosen.tolist(), names, "cell")
    if chosen.dtype.kind == "b" and len(chosen) != len(names):
        raise ValueError(
            f"{argument} is a mask of {len(chosen):,} values, but there are {len(names):,} cells."
        )
    outside = chosen[(chosen >= len(names)) | (chosen < -len(names))]
    if len(outside) and chosen.dtype.kind != "b":
        raise IndexError(
            f"{argument} holds position {outside[0]}, but there are {len(names):,} cells."
        )
    if chosen.dtype.kind != "b" and len(chosen) == len(names) > 3 and np.isin(chosen, (0, 1)).all():
        raise ValueError(f"{argument} looks like a mask of zeros and ones. Use .astype(bool).")
    return everyone[chosen]


def _aligned_mask(mask: pd.Series, names: pd.Index, argument: str) -> np.ndarray:
    """A mask that names its cells is matched by name, in case its order differs."""
    if mask.isna().any():
        raise ValueError(
            f"{argument} is missing in {mask.isna().sum():,} cell(s). Use .fillna(False)."
        )
    if len(mask) == len(names) and not mask.index.equals(names) and mask.index.isin(names).all():
        mask = mask.iloc[_positions_by_name(list(names), mask.index, "cell")]
    return mask.to_numpy(bool)


def gene_positions(
    gene_list: str | Sequence[str] | None, genes: pd.Index, what: str = "gene"
) -> np.ndarray:
    """Positions of the named genes in the order asked; None stands for all."""
    if gene_list is None:
        return np.arange(len(genes))
    wanted = [gene_list] if isinstance(gene_list, str) else list(gene_list)
    if not all(isinstance(gene, str) for gene in wanted):
        raise ValueError(f"{what}_list must hold names. For a mask, pass adata.var_names[mask].")
    return _positions_by_name(wanted, genes, what)


def match_genes(wanted: pd.Index, present: pd.Index, optional: Sequence[str] = ()) -> np.ndarray:
    """The column of new data that holds each of the model's genes; -1 for an `optional` one."""
    if wanted.equals(present):
        return np.arange(len(wanted))
    found = wanted.isin(present)
    absent = wanted[~found & ~wanted.isin(optional)]
    if len(absent):
        raise ValueError(
            f"The data lack {len(absent):,} of the model's {len(wanted):,} genes: {some(absent)}. "
            f"Their own genes are named like {some(present[:3])}. Pass data with every gene of the "
            "model, named the same way (symbols or Ensembl ids)."
        )
    if wanted.has_duplicates:
        # A model that left some features out still has its genes in the data's order.
        if wanted.equals(present[present.isin(wanted)]):
            return np.flatnonzero(present.isin(wanted))
        raise ValueError(
            f"Genes cannot be matched by name, as the model has duplicate names: "
            f"{some(wanted[wanted.duplicated()].unique())}. Give the genes in the model's order, "
            "or call adata.var_names_make_unique() and train again."
        )
    columns = np.full(len(wanted), -1)
    columns[found] = _positions_by_name(list(wanted[found]), present, "gene")
    return columns


def _positions_by_name(wanted: list[Any], names: pd.Index, what: str) -> np.ndarray:
    repeated = names.duplicated(keep=False)
    ambiguous = names[repeated].intersection(wanted)
    if len(ambiguous):
        remedy = f"Call adata.{'obs' if what == 'cell' else 'var'}_names_make_unique()."
        raise ValueError(f"Duplicate {what} names cannot be matched: {some(ambiguous)}. {remedy}")
    found = names[~repeated].get_indexer(wanted)
    if (found < 0).any():
        raise ValueError(not_found(what, wanted[found.argmin()], names))
    return np.flatnonzero(~repeated)[found]
