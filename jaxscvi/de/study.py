"""What all the comparisons of one call share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxscvi.data.columns import read_labels
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.schema import Schema
from jaxscvi.de.covariates import Covariates
from jaxscvi.de.design import Pseudobulks
from jaxscvi.de.groups import Comparison, Grouping
from jaxscvi.evaluate.evaluator import Evaluator
from jaxscvi.support.messages import require_between, require_choice, require_whole

Columns = dict[str, Any]


@dataclass
class Test:
    """The options of `SCVI.differential_expression`."""

    mode: str = "change"
    delta: float = 0.25
    fdr_target: float = 0.05
    batch_correction: bool = True
    sample_key: str | None = None
    covariate_keys: Sequence[str] = ()
    n_pairs: int = 5000
    key: Any = None
    n_candidates: int = 0  # For each importance-weighted draw; 0 takes the encoder's draws.
    batches: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # To decode each side under.
    pseudocounts: float = 0.0
    test_mode: str = "three"
    all_stats: bool = True

    def __post_init__(self) -> None:
        require_choice("mode", self.mode, ("change", "vanilla"))
        require_between("delta", self.delta, 0, 5, "[]")
        require_between("fdr_target", self.fdr_target, 0, 1)
        require_choice("batch_correction", self.batch_correction, (True, False))
        require_whole("n_samples_overall", self.n_pairs)
        if self.mode == "vanilla" and self.sample_key is not None:
            raise ValueError('The paper\'s test knows no samples: sample_key needs mode="change".')
        if self.covariate_keys and (self.mode == "vanilla" or self.batches):
            raise ValueError('covariate_keys needs mode="change", and no batchid1 or batchid2.')
        require_between("pseudocounts", self.pseudocounts, 0, 1, "[)")
        require_choice("test_mode", self.test_mode, ("two", "three"))
        if self.batches and (self.sample_key is not None or not self.batch_correction):
            raise ValueError("batchid1 and batchid2 go with batch_correction and no sample_key.")


class Study(NamedTuple):
    """`cells` and `covariates` have a row for each of the evaluator's."""

    evaluator: Evaluator
    data: Dataset  # The evaluator's, or the same cells with more genes.
    cells: Pseudobulks
    covariates: Covariates
    comparisons: list[Comparison]
    test: Test
    batch_names: list[str]


def study_of(
    evaluator: Evaluator,
    data: Dataset,
    schema: Schema,
    obs: pd.DataFrame,
    grouping: Grouping,
    test: Test,
) -> Study:
    """The cells that are in a group, with the batches that they are compared within.

    Where cells are the replicates, categorical covariates divide the batches further.
    """
    groups, comparisons = grouping
    rows = np.flatnonzero(groups >= 0)
    evaluator, obs = evaluator.on(rows), obs.iloc[rows]
    covariates = Covariates.read(obs, test.covariate_keys, schema.fields)
    batch, names = evaluator.covariates.batch, schema.batches
    if test.batches or not test.batch_correction:
        batch, names = np.zeros_like(batch), ["all"]
    samples = np.zeros_like(rows)
    if test.sample_key is not None:
        samples = read_labels(obs, test.sample_key).codes
    elif labels := list(covariates.labels.values()):
        distinct, batch = np.unique(
            [batch, *(x.codes for x in labels)], axis=1, return_inverse=True
        )
        levels = [names, *(x.categories for x in labels)]
        parts = [
            [level[code] for level, code in zip(levels, row, strict=True)] for row in distinct.T
        ]
        names = ["/".join(part[len(names) == 1 :]) for part in parts]
    cells = Pseudobulks(groups[rows], batch.ravel(), samples, data.panels.codes[rows])
    return Study(evaluator, data, cells, covariates, comparisons, test, names)
