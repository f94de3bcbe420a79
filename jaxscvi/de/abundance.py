"""Which states of cells grow or shrink between groups of samples."""

import numpy as np
import pandas as pd

from jaxscvi.core.statistics import indicator
from jaxscvi.de import centring, glm, samples, sums, tables
from jaxscvi.de.change import fold_change_columns
from jaxscvi.de.groups import Comparison
from jaxscvi.de.study import Columns, Study

_LEAST_STATES_TO_CENTRE = 5
_CELLS_PER_STATE_AND_SAMPLE, _MOST_STATES = 20, 100


def states_of(z: np.ndarray, n_samples: int, seed: int) -> pd.Categorical:
    """Small clusters of the embedding, as many as a typical sample can fill."""
    from sklearn.cluster import MiniBatchKMeans  # It takes a second to import.

    n_states = np.clip(len(z) // (n_samples * _CELLS_PER_STATE_AND_SAMPLE), 2, _MOST_STATES)
    codes = MiniBatchKMeans(n_states, n_init=3, random_state=seed % 2**32).fit_predict(z)
    return pd.Categorical.from_codes(codes, list(map(str, range(n_states))))


def table(study: Study, states: pd.Categorical) -> pd.DataFrame:
    """A row per state and comparison. It is the test of genes, with each cell as one count."""
    pseudobulks, of_cell = study.cells.distinct()
    one_hot, ones = indicator(states.codes, len(states.categories)).T.tocsr(), np.ones(len(states))
    blocks = [(np.s_[:], one_hot, one_hot)]
    totals = sums.sum_pseudobulks(blocks, one_hot.shape[1], of_cell, ones, ones)
    covariates = samples.covariate_sums(study.covariates, study.cells.sample, of_cell, ones)

    def compare(comparison: Comparison) -> Columns:
        rows = samples.replicates(
            comparison, pseudobulks, totals, covariates, study.covariates.keys
        )
        found, _ = centring.centred(glm.compare(rows, False)[0], None, _LEAST_STATES_TO_CENTRE)
        columns = fold_change_columns(found, study.test)
        for number, side in ((1, rows.is_first), (2, ~rows.is_first)):
            columns[f"scale{number}"] = rows.sums.mean[side].mean(axis=0)
        return columns | {"caveat": ""}

    frames = [
        tables.frame(comparison, columns, states.categories, study.test, markers_first=False)
        for comparison, columns in tables.each_testable(study.comparisons, compare)
    ]
    names = {"proba_de": "proba_da", "proba_not_de": "proba_not_da"}
    names |= {"scale1": "proportion1", "scale2": "proportion2"}
    names[f"is_de_fdr_{study.test.fdr_target}"] = f"is_da_fdr_{study.test.fdr_target}"
    return pd.concat(frames).rename(columns=names)
