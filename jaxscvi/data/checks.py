"""What data must have as a whole for a model to use them, once their values are known good."""

import numpy as np
import pandas as pd

from jaxscvi.data import padding
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.features import is_gene
from jaxscvi.data.files import Source
from jaxscvi.data.panels import Panels
from jaxscvi.support.messages import logger, slot, some

_LEAST_EMPTY_BATCH = 10


def panels_in(adata: Source, model_genes: pd.Index) -> Panels:
    """Which of its genes each cell of `adata` measured, be it joined from files or padded."""
    recorded = Panels.recorded_in(adata.obs, adata.var)
    padded = padding.panels_of(adata.obs, adata.var_names, model_genes)
    return recorded if padded.measured.all() else recorded & padded


def genes_to_model(adata: Source) -> np.ndarray:
    """The mask of what a new model can use: the genes that every cell measured."""
    genes, shared = is_gene(adata.var), panels_in(adata, adata.var_names).shared
    for left_out, reason in ((~genes, "are not genes"), (genes & ~shared, "some inputs lack")):
        if left_out.any():
            message = "The model leaves out %d feature(s) that %s: %s."
            logger.warning(message, left_out.sum(), reason, some(adata.var_names[left_out]))
    return genes & shared


def require_most_genes(panels: Panels, genes: pd.Index, present: pd.Index) -> None:
    """Raise `ValueError` if any panel lacks over half of the model's `genes`."""
    absent = genes[~panels.measured[panels.measured.sum(axis=1).argmin()]]
    if len(absent) > len(genes) / 2:
        raise ValueError(
            f"An input lacks {len(absent):,} of the model's {len(genes):,} genes, such as "
            f"{some(absent)}, and it needs at least half. The genes given are named like "
            f"{some(present[:3])}. Are one symbols and the other Ensembl ids?"
        )


def require_counts(data: Dataset, obs: pd.DataFrame, batch_names: list[str]) -> None:
    """Some cells may be empty, but not a whole batch, nor cells that once had counts."""
    empty, batch = data.totals == 0, data.covariates.batch
    for key in obs.columns[obs.columns.astype(str).str.endswith("observed_lib_size")]:
        if (gone := empty & (pd.to_numeric(obs[key], errors="coerce") > 0).to_numpy()).any():
            raise ValueError(
                f"The counts of {gone.sum():,} cell(s) are gone, though {slot('obs', key)} shows "
                "that they had some. Minified data work only on their own, as an AnnData with its "
                "uns, and with the model that made them. Otherwise get the file with the counts."
            )
    sizes = np.bincount(batch)
    blank = (sizes >= _LEAST_EMPTY_BATCH) & (np.bincount(batch, empty) == sizes)
    if blank.any() or (empty.all() and len(data) >= _LEAST_EMPTY_BATCH):
        names = some(batch_names[code] for code in np.flatnonzero(blank))
        whose = "the data have" if empty.all() else f"the batch(es) {names} have"
        raise ValueError(
            f"In the model's genes, {whose} no counts at all. If the counts were removed, as in "
            "minified data, pass those cells on their own, or get the file with counts. If they "
            "are in a layer, pass that; and if these are no cells, drop them."
        )
