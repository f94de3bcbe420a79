"""The table of a differential-expression call, in either mode."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy.special import expit

from jaxscvi import core, device
from jaxscvi.chunks import Job
from jaxscvi.core.statistics import indicator
from jaxscvi.data.schema import Schema
from jaxscvi.de import design, evidence
from jaxscvi.de.groups import Comparison
from jaxscvi.de.samples import by_sample
from jaxscvi.de.sums import sum_units
from jaxscvi.messages import require_between, require_choice, require_whole

logger = logging.getLogger("jaxscvi")
Columns = dict[str, np.ndarray]
# For a gene that neither group shows, the paper's Bayes factor is the decoder's guess alone. It is
# held well under 3, the mark of strong evidence.
_UNSEEN_GENE_LIMIT = 1.0


@dataclass
class Test:
    """The options of `SCVI.differential_expression`."""

    mode: str
    delta: float
    fdr_target: float
    batch_correction: bool
    sample_key: str | None
    n_pairs: int

    def __post_init__(self) -> None:
        require_choice("mode", self.mode, ("change", "vanilla"))
        require_between("delta", self.delta, 0, 5, "[]")
        require_between("fdr_target", self.fdr_target, 0, 1)
        require_choice("batch_correction", self.batch_correction, (True, False))
        require_whole("n_samples_overall", self.n_pairs)
        if self.mode == "vanilla" and self.sample_key is not None:
            raise ValueError(
                'The paper\'s test has no notion of a sample: use sample_key with mode="change".'
            )


def table(
    job: Job,
    schema: Schema,
    groups: np.ndarray,
    samples: np.ndarray,
    comparisons: list[Comparison],
    test: Test,
    key: Any,
) -> pd.DataFrame:
    """A row per gene and comparison. `groups` and `samples` hold a code for each row of `job`."""
    batches, batch_names = _strata(job, schema, test)
    cells = design.Units(groups, batches, samples)
    if test.mode == "change":
        results = _change(job, cells, comparisons, test, batch_names)
    else:
        results = _vanilla(job, cells, comparisons, test, batch_names, key)
    frames = []
    for comparison, columns, raw in zip(
        comparisons, results, _raw_columns(job, groups, comparisons), strict=True
    ):
        frame = pd.DataFrame(columns | raw, index=schema.genes)
        if test.mode == "change":
            frame = frame.iloc[np.lexsort((-np.abs(frame.lfc_mean), frame.proba_not_de))]
            frame = frame.assign(
                **{
                    f"is_de_fdr_{test.fdr_target}": calls(
                        frame.proba_not_de.to_numpy(), test.fdr_target
                    )
                }
            )
        else:
            limit = np.where(frame.raw_mean1 + frame.raw_mean2 > 0, np.inf, _UNSEEN_GENE_LIMIT)
            frame["bayes_factor"] = frame.bayes_factor.clip(-limit, limit)
            frame.insert(0, "proba_m1", expit(frame.bayes_factor))
            frame.insert(1, "proba_m2", expit(-frame.bayes_factor))
            frame = frame.sort_values("bayes_factor", ascending=False, kind="stable")
        frames.append(
            frame.assign(
                comparison=str(comparison), group1=comparison.name1, group2=comparison.name2
            )
        )
    return pd.concat(frames)


def _strata(job: Job, schema: Schema, test: Test) -> tuple[np.ndarray, list[str]]:
    """The code of the batch that each cell is compared within, and the names of those batches.

    Where cells are the replicates, categorical covariates divide the batches further.
    """
    covariates = job.data.covariates.take(job.rows)
    if not test.batch_correction:
        return np.zeros_like(covariates.batch), ["all"]
    if covariates.categorical is None or test.mode == "vanilla" or test.sample_key is not None:
        return covariates.batch, schema.batches
    columns = np.column_stack([covariates.batch, covariates.categorical])
    distinct, codes = np.unique(columns, axis=0, return_inverse=True)
    levels = [
        schema.batches,
        *map(schema.levels.__getitem__, schema.fields.categorical_covariate_keys),
    ]
    names = [[labels[code] for labels, code in zip(levels, row, strict=True)] for row in distinct]
    return codes.ravel(), ["/".join(name[schema.fields.batch_key is None :]) for name in names]


def expected_fdr(proba_not_de: np.ndarray) -> np.ndarray:
    """The false discovery rate of each prefix of genes, sorted from the likeliest change down."""
    return np.cumsum(proba_not_de, dtype=float) / np.arange(1, len(proba_not_de) + 1)


def calls(proba_not_de: np.ndarray, fdr_target: float) -> np.ndarray:
    """The longest prefix within the target, less the genes that are likelier unchanged than not."""
    return (expected_fdr(proba_not_de) <= fdr_target) & (proba_not_de < 0.5)


def _change(
    job: Job, cells: design.Units, comparisons: list[Comparison], test: Test, batch_names: list[str]
) -> Iterator[Columns]:
    distinct, unit_of_cell = np.unique(np.stack(cells), axis=1, return_inverse=True)
    fold_changes = device.tuned(core.fold_changes, device.current().platform)
    units, sums = design.Units(*distinct), sum_units(job, unit_of_cell.ravel())
    for comparison in comparisons:
        if test.sample_key is None:
            sides = design.by_batch(comparison, units, sums, batch_names)
            _report_unused_cells(comparison, cells.group, sides)
            found = evidence.from_cells(*sides)
        else:
            found = evidence.from_samples(*by_sample(comparison, units, sums))
        if job.vae.config.library != "size_factor":
            found = evidence.centred(found)
        changes = fold_changes(jax.tree.map(np.float32, found), float(test.delta))
        columns = {name: np.asarray(values, float) for name, values in changes._asdict().items()}
        proba_de, proba_not_de = columns.pop("proba_de"), columns.pop("proba_not_de")
        # Of two probabilities that sum to 1, the smaller has the more digits.
        proba_de = np.where(proba_not_de < 0.5, 1 - proba_not_de, proba_de)
        yield {
            "proba_de": proba_de,
            "proba_not_de": proba_not_de,
            "bayes_factor": np.log((proba_de + 1e-12) / (proba_not_de + 1e-12)),
            "scale1": found.mean_a,
            "scale2": found.mean_b,
            **columns,
        }


def _report_unused_cells(
    comparison: Comparison, groups: np.ndarray, sides: tuple[design.Side, ...]
) -> None:
    for name, members, side in zip(comparison[:2], comparison.sides(groups), sides, strict=True):
        if name != "Rest" and side.sums.n.sum() < members.sum() / 2:
            message = "In %s, only %d of the %d cells of %s are in shared batches and are used."
            logger.warning(message, comparison, side.sums.n.sum(), members.sum(), name)


def _vanilla(
    job: Job,
    cells: design.Units,
    comparisons: list[Comparison],
    test: Test,
    batch_names: list[str],
    key: Any,
) -> Iterator[Columns]:
    for comparison in comparisons:
        design.require_shared_batch(comparison, cells, batch_names)
    encoded = (job.collect(core.encode), job.data.covariates.take(job.rows))
    rng = np.random.default_rng(key)
    for comparison in comparisons:
        # A pool of fixed size, with the cells evenly repeated, gives all comparisons one program.
        pools = [
            np.resize(rng.permutation(np.flatnonzero(side)), test.n_pairs)
            for side in comparison.sides(cells.group)
        ]
        a, b = (jax.tree.map(lambda x, rows=rows: x[rows], encoded) for rows in pools)
        found = core.bayes_factors(
            job.vae, job.variables, key, a, b, test.n_pairs, test.batch_correction
        )
        _, log_odds, mean_a, mean_b = np.asarray(found, float)
        yield {
            "bayes_factor": log_odds,
            "scale1": mean_a,
            "scale2": mean_b,
        }


def _raw_columns(job: Job, groups: np.ndarray, comparisons: list[Comparison]) -> Iterator[Columns]:
    codes = np.arange(groups.max() + 1)
    names = ("raw_mean", "non_zeros_proportion", "raw_normalized_mean")
    sums = {name: np.zeros((len(codes), job.vae.config.n_genes)) for name in names}
    for place, counts in job.data.blocks(job.rows, "Raw means"):
        members = indicator(groups[place], len(codes))
        sums["raw_mean"] += members @ counts
        sums["non_zeros_proportion"] += members @ counts.sign()
        per_10k = 1e4 / job.data.totals[job.rows[place]]
        sums["raw_normalized_mean"] += indicator(groups[place], len(codes), per_10k) @ counts
    sizes = np.bincount(groups)
    for comparison in comparisons:
        yield {
            f"{name}{number}": side @ by_group / (side @ sizes)
            for name, by_group in sums.items()
            for number, side in enumerate(comparison.sides(codes), start=1)
        }
