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
    counts = study.data.covariates.extra[PROTEIN]
    patterns, codes = np.unique(~np.isnan(counts), axis=0, return_inverse=True)
    panels = Panels(codes.ravel(), patterns)
    cells = study.data.covariates._replace(size_factor=np.ones(len(counts)))

    def study_of(values: np.ndarray) -> Study:
        data = _Unscaled.of(csr_array(np.nan_to_num(values)), cells, study.data.names, panels)
        by_panel = study.cells._replace(panel=panels.codes[rows])
        return study._replace(data=data, cells=by_panel, test=replace(test, pseudocounts=0))

    values = counts.copy()
    if not with_background:
        share, background = evaluator.collect(_foreground_shares)
        level = background.mean(axis=0) if prior_count is None else prior_count
        values[rows] = share * counts[rows] + (1 - share) * level
    found = tables.table(
        study_of(values), names + "_protein", np.arange(len(names)), study_of(counts)
    )
    return found.drop(columns=found.filter(like="raw_normalized").columns)


def _foreground_shares(vae: core.VAE, variables: core.Variables, cells: core.Cells) -> Any:
    """The chance that each count is foreground, and the background's mean: (cells, proteins)."""
    mixture = core.fitted_distributions(vae, variables, cells)[PROTEIN]
    scores = mixture.component_log_probs(cells.extra[PROTEIN])
    return jax.nn.softmax(scores)[..., 1], mixture.component_distributions[0].mean
