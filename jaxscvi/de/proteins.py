"""Testing proteins. The model takes their background out, and the genes' test does the rest."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from jaxscvi import core
from jaxscvi.core.parts.protein import PROTEIN
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.panels import Panels
from jaxscvi.de import tables
from jaxscvi.de.study import Study
from jaxscvi.support.messages import require_between


class _Unscaled(Dataset):
    """A few bright proteins make up a cell's total, so that is no measure of its depth."""

    @property
    def shared_totals(self) -> np.ndarray:  # type: ignore[override]
        return np.ones(len(self))


def table(
    study: Study, names: pd.Index, with_background: bool, prior_count: float | None
) -> pd.DataFrame:
    """A row per comparison and protein, from the cells that measured it."""
    evaluator, test, rows = study.evaluator, study.test, study.evaluator.rows
    if test.mode != "change" or test.batches:
        raise ValueError('Proteins need mode="change" and no batchid. Or pass use_field=["rna"].')
    require_between("protein_prior_count", prior_count or 0, 0, np.inf, "[)")
    values = study.data.covariates.extra[PROTEIN].copy()
    if not with_background:
        values[rows], background = evaluator.collect(_foreground_counts)
        prior_count = background.mean(axis=0) if prior_count is None else prior_count
    values += 0 if prior_count is None else prior_count
    patterns, codes = np.unique(~np.isnan(values), axis=0, return_inverse=True)
    panels, cells = Panels(codes.ravel(), patterns), study.data.covariates
    cells = cells._replace(size_factor=np.ones(len(values)))
    data = _Unscaled.of(csr_array(np.nan_to_num(values)), cells, study.data.names, panels)
    by_panel = study.cells._replace(panel=panels.codes[rows])
    study = study._replace(data=data, cells=by_panel, test=replace(test, pseudocounts=0))
    found = tables.table(study, names + "_protein", np.arange(len(names)))
    return found.drop(columns=found.filter(like="raw_normalized").columns)


def _foreground_counts(vae: core.VAE, variables: core.Variables, cells: core.Cells) -> Any:
    """Each count times its chance of being foreground, and the background: (cells, proteins)."""
    counts, mixture = (
        cells.extra[PROTEIN],
        core.fitted_distributions(vae, variables, cells)[PROTEIN],
    )
    share = jax.nn.softmax(mixture.component_log_probs(counts))[..., 1]
    return share * counts, mixture.component_distributions[0].mean
