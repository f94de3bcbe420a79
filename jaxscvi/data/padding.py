"""Giving a query the genes of its reference, with zeros that are known not to be measurements.

Each cell's padding is recorded in `obs`, which outlives `anndata.concat` where `var` does not. The
record is a checksum of the genes' names, and then a bit for each gene.
"""

import base64
import zlib
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from jaxscvi.data.columns import read_labels
from jaxscvi.data.counts import pick_columns
from jaxscvi.data.panels import Panels
from jaxscvi.support.messages import logger, slot

_KEY = "jaxscvi_padded"


def padded(adata: AnnData, genes: pd.Index, columns: np.ndarray) -> AnnData:
    """A copy of `adata` with these `genes`, from these `columns`. For -1 it gets zeros."""
    earlier = panels_of(adata.obs, adata.var_names, genes).on_genes(columns)
    if (columns >= 0).all():
        result = adata[:, columns].copy()
    else:
        var = adata.var.reset_index(drop=True)
        flags = var.select_dtypes(bool).reindex(columns, fill_value=False)
        var = var.reindex(columns).assign(**{str(name): x.to_numpy() for name, x in flags.items()})
        layers = {name: _pad(adata.layers[name], columns) for name in filter(None, adata.layers)}
        kept = {name: getattr(adata, name) for name in ("obs", "uns", "obsm", "obsp", "raw")}
        result = AnnData(_pad(adata.X, columns), var=var.set_axis(genes), layers=layers, **kept)
        result = result.copy()
    if _KEY in result.obs or not earlier.measured.all():
        records = [f"{_checksum(genes)}:{_encoded(mask)}" for mask in earlier.measured]
        result.obs[_KEY] = pd.Categorical(records)[earlier.codes]
    return result


def panels_of(obs: pd.DataFrame, var_names: pd.Index, reference_genes: pd.Index) -> Panels:
    """Which of `var_names` each cell measured. The genes may have changed since it was padded."""
    if _KEY not in obs:
        return Panels.complete(len(obs), len(var_names))
    records, known = read_labels(obs, _KEY, allow_missing=True), (var_names, reference_genes)
    by_checksum = {_checksum(genes): genes for genes in known}
    measured = np.ones((len(records.categories) + 1, len(var_names)), bool)
    for mask, record in zip(measured[1:], records.categories, strict=True):
        checksum, _, bits = record.partition(":")
        if (genes := by_checksum.get(checksum)) is None:
            logger.warning(f"{slot('obs', _KEY)} is for other genes, so padding counts as zeros.")
            continue
        is_own = np.unpackbits(np.frombuffer(base64.b64decode(bits), np.uint8), count=len(genes))
        mask[:] = ~var_names.isin(genes[is_own == 0])
    in_use, codes = np.unique(records.codes.astype(int) + 1, return_inverse=True)
    return Panels(codes, measured[in_use])


def _pad(matrix: Any, columns: np.ndarray) -> Any:
    if sparse.issparse(matrix):
        return type(matrix)(pick_columns(sparse.csr_array(matrix), columns))
    return None if matrix is None else np.where(columns >= 0, matrix[:, columns], 0)


def _checksum(genes: pd.Index) -> str:
    return f"{zlib.crc32(' '.join(genes).encode()):08x}"


def _encoded(mask: np.ndarray) -> str:
    return base64.b64encode(np.packbits(mask).tobytes()).decode()
