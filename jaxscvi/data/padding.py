"""Giving a query the genes of its reference, with zeros that are known not to be measurements."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from jaxscvi.data.checks import require_most_genes
from jaxscvi.data.counts import pick_columns
from jaxscvi.data.panels import Panels
from jaxscvi.data.select import match_genes

_PADDED_KEY = "jaxscvi_padded"


def padded(adata: AnnData, genes: pd.Index) -> AnnData:
    """A copy of `adata` with these `genes`, in order. Its `var` marks those that it lacked."""
    if not isinstance(adata, AnnData) or adata.isbacked:
        raise TypeError("Only an AnnData in memory is padded. load_query_data needs no padding.")
    columns = match_genes(genes, adata.var_names, optional=list(genes))
    require_most_genes(Panels.complete(*adata.shape).on_genes(columns), genes, adata.var_names)
    if (columns >= 0).all():
        return adata[:, columns].copy()

    def pad(matrix: Any) -> Any:
        if sparse.issparse(matrix):
            return type(matrix)(pick_columns(sparse.csr_array(matrix), columns))
        return None if matrix is None else np.where(columns >= 0, matrix[:, columns], 0)

    var = adata.var.reset_index(drop=True)
    flags = var.select_dtypes(bool).reindex(columns, fill_value=False)
    var = var.reindex(columns).assign(**{str(name): x.to_numpy() for name, x in flags.items()})
    var[_PADDED_KEY] = (columns < 0) | genes.isin(padded_genes(adata.var))
    layers = {name: pad(adata.layers[name]) for name in filter(None, adata.layers)}
    kept = {name: getattr(adata, name) for name in ("obs", "uns", "obsm", "obsp", "raw")}
    return AnnData(pad(adata.X), var=var.set_axis(genes), layers=layers, **kept).copy()


def padded_genes(var: pd.DataFrame) -> pd.Index:
    """The genes that `padded` added."""
    return var.index[var[_PADDED_KEY].isin([True])] if _PADDED_KEY in var else var.index[:0]
