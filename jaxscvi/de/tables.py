"""The table of a differential-expression call, in either mode."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy.special import expit

from jaxscvi import core
from jaxscvi.core.statistics import indicator
from jaxscvi.data.columns import read_labels
from jaxscvi.data.schema import Schema
from jaxscvi.de import design, evidence
from jaxscvi.de.design import Pseudobulks
from jaxscvi.de.groups import Comparison, Grouping
from jaxscvi.de.samples import by_sample
from jaxscvi.de.sums import Sums, sum_pseudobulks
from jaxscvi.evaluate import populations
from jaxscvi.evaluate.evaluator import Evaluator
from jaxscvi.support.messages import logger, require_between, require_choice, require_whole, some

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
    key: Any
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
        require_between("pseudocounts", self.pseudocounts, 0, 1, "[)")
        require_choice("test_mode", self.test_mode, ("two", "three"))
        if self.batches and (self.sample_key is not None or not self.batch_correction):
            raise ValueError("batchid1 and batchid2 go with batch_correction and no sample_key.")


class _Study(NamedTuple):
    """What all the comparisons of a call share. `cells` has a row for each of the evaluator's."""

    evaluator: Evaluator
    cells: Pseudobulks
    comparisons: list[Comparison]
    test: Test
    batch_names: list[str]


def table(
    evaluator: Evaluator, schema: Schema, obs: pd.DataFrame, grouping: Grouping, test: Test
) -> pd.DataFrame:
    """A row per gene and comparison."""
    groups, comparisons = grouping
    rows = np.flatnonzero(groups >= 0)
    evaluator, samples = evaluator.on(rows), np.zeros_like(rows)
    if test.mode == "change" and evaluator.vae.config.gene_likelihood == "normal":
        raise ValueError('mode="change" tests counts. For this model, pass mode="vanilla".')
    if test.sample_key is not None:
        evaluator.data.require_counts("sample_key")
        samples = read_labels(obs.iloc[rows], test.sample_key).codes
    batches, batch_names = _strata(evaluator, schema, test)
    cells = Pseudobulks(groups[rows], batches, samples, evaluator.data.panels.codes[rows])
    study = _Study(evaluator, cells, comparisons, test, batch_names)
    results, frames = (_change if test.mode == "change" else _vanilla)(study), []
    for comparison, columns, raw in zip(comparisons, results, _raw_columns(study), strict=True):
        frame = pd.DataFrame(columns | (raw if test.all_stats else {}), index=schema.genes)
        if (untested := frame.bayes_factor.isna()).any():
            message = "In %s, %d gene(s) are not tested, as too few of the cells measured them: %s."
            logger.warning(message, comparison, untested.sum(), some(frame.index[untested]))
        if test.mode == "change":
            frame = frame.iloc[np.lexsort((-np.abs(frame.lfc_mean), frame.proba_not_de))].copy()
            is_de = calls(frame.proba_not_de.to_numpy(), test.fdr_target)
            frame[f"is_de_fdr_{test.fdr_target}"] = is_de
        else:
            is_seen = not raw or raw["raw_mean1"] + raw["raw_mean2"] > 0
            limit = np.where(is_seen, np.inf, np.full(len(frame), _UNSEEN_GENE_LIMIT))
            frame["bayes_factor"] = frame.bayes_factor.clip(-limit, limit)
            frame.insert(0, "proba_m1", expit(frame.bayes_factor))
            frame.insert(1, "proba_m2", expit(-frame.bayes_factor))
            frame = frame.sort_values("bayes_factor", ascending=False, kind="stable")
        group1, group2 = comparison.name1, comparison.name2
        frames.append(frame.assign(comparison=str(comparison), group1=group1, group2=group2))
    return pd.concat(frames)


def _strata(evaluator: Evaluator, schema: Schema, test: Test) -> tuple[np.ndarray, list[str]]:
    """The code of the batch that each cell is compared within, and the names of those batches.

    Where cells are the replicates, categorical covariates divide the batches further.
    """
    covariates = evaluator.covariates
    if test.batches or not test.batch_correction:
        return np.zeros_like(covariates.batch), ["all"]
    if covariates.categorical is None or test.mode == "vanilla" or test.sample_key is not None:
        return covariates.batch, schema.batches
    columns = np.column_stack([covariates.batch, covariates.categorical])
    distinct, codes = np.unique(columns, axis=0, return_inverse=True)
    levels = [schema.batches, *schema.categories]
    names = [[labels[code] for labels, code in zip(levels, row, strict=True)] for row in distinct]
    return codes.ravel(), ["/".join(name[schema.fields.batch_key is None :]) for name in names]


def expected_fdr(proba_not_de: np.ndarray) -> np.ndarray:
    """The false discovery rate of each prefix of genes, sorted from the likeliest change down."""
    return np.cumsum(proba_not_de, dtype=float) / np.arange(1, len(proba_not_de) + 1)


def calls(proba_not_de: np.ndarray, fdr_target: float) -> np.ndarray:
    """The longest prefix within the target, less the genes that are likelier unchanged than not."""
    return (expected_fdr(proba_not_de) <= fdr_target) & (proba_not_de < 0.5)


def _change(study: _Study) -> Iterator[Columns]:
    comparisons, pseudobulks, sums = _pseudobulks(study)
    offset, either_way = study.test.pseudocounts, study.test.test_mode == "two"
    for comparison in comparisons:
        found, tested = _evidence(study, comparison, pseudobulks, sums)
        padded = found._replace(mean_a=found.mean_a + offset, mean_b=found.mean_b + offset)
        changes = core.fold_changes(
            jax.tree.map(np.float32, padded), float(study.test.delta), either_way
        )
        columns = {name: np.asarray(values, float) for name, values in changes._asdict().items()}
        proba_de, proba_not_de = columns.pop("proba_de"), columns.pop("proba_not_de")
        # Of two probabilities that sum to 1, the smaller has the more digits.
        proba_de = np.where(proba_not_de < 0.5, 1 - proba_not_de, proba_de)
        columns = {
            "proba_de": proba_de,
            "proba_not_de": proba_not_de,
            "bayes_factor": np.log((proba_de + 1e-12) / (proba_not_de + 1e-12)),
            "scale1": found.mean_a,
            "scale2": found.mean_b,
            **columns,
        }
        yield {name: np.where(tested, values, np.nan) for name, values in columns.items()}


def _pseudobulks(study: _Study) -> tuple[list[Comparison], Pseudobulks, Sums]:
    """With `Test.batches` each comes once for each side, decoded under that side's batches."""
    evaluator, cells, comparisons, test, _ = study
    distinct, of_cell = np.unique(np.stack(cells), axis=1, return_inverse=True)
    if test.batches is None:
        return comparisons, Pseudobulks(*distinct), sum_pseudobulks(evaluator, of_cell.ravel())
    sides = []
    for batches in test.batches:
        each = (sum_pseudobulks(moved, of_cell.ravel()) for moved in evaluator.under(batches))
        total = reduce(partial(jax.tree.map, np.add), each)
        sides.append(Sums(*(sums / len(batches) for sums in total)))
    # The second copy of each group gets a negative code.
    comparisons = [c._replace(groups2=[~code for code in c.groups2]) for c in comparisons]
    twice = Pseudobulks(*np.tile(distinct, 2))._replace(group=np.append(distinct[0], ~distinct[0]))
    return comparisons, twice, Sums(*map(np.vstack, zip(*sides, strict=True)))


def _evidence(
    study: _Study, comparison: Comparison, pseudobulks: Pseudobulks, sums: Sums
) -> tuple[core.Evidence, np.ndarray]:
    """Each gene's evidence from the cells that measured it, and the mask of genes that have any."""
    evaluator, _, _, test, batch_names = study

    def compare(pseudobulks: Pseudobulks, sums: Sums, report: bool) -> core.Evidence:
        if test.sample_key is None:
            sides = design.by_batch(comparison, pseudobulks, sums, batch_names)
            if report:
                _report_unused_cells(comparison, pseudobulks, sums, sides)
            found = evidence.from_cells(*sides)
        else:
            found = evidence.from_samples(*by_sample(comparison, pseudobulks, sums))
        return found if evaluator.vae.config.library == "size_factor" else evidence.centred(found)

    in_use = np.unique(pseudobulks.panel[np.logical_or(*pseudobulks.sides(comparison))])
    measured = evaluator.data.panels.measured[in_use]
    if measured.all():
        return compare(pseudobulks, sums, report=True), measured[0]

    # An untested gene has the evidence of one that neither group shows, so it informs no prior.
    unseen = core.Evidence(mean_a=0, mean_b=0, noise_a=1, noise_b=1, degrees_of_freedom=1)
    found = np.outer(unseen, np.ones(measured.shape[1]))
    tested = np.zeros(measured.shape[1], bool)
    patterns, pattern_of_gene = np.unique(measured, axis=1, return_inverse=True)
    for i, panels in enumerate(patterns.T):
        chosen = np.isin(pseudobulks.panel, in_use[panels])
        if not all(side.any() for side in comparison.sides(pseudobulks.group[chosen])):
            continue
        # All the genes of these pseudobulks take part, as centring and the spread borrow from them.
        genes, own = measured[panels].all(axis=0), pattern_of_gene.ravel() == i
        some_pseudobulks = Pseudobulks(*(codes[chosen] for codes in pseudobulks))
        try:
            part = compare(some_pseudobulks, sums.take(chosen).on_genes(genes), report=panels.all())
        except design.Untestable:
            if panels.all():
                raise
            continue
        found[:, own], tested[own] = np.array(part)[:, own[genes]], True
    return core.Evidence(*found), tested


def _report_unused_cells(
    comparison: Comparison, pseudobulks: Pseudobulks, sums: Sums, sides: tuple[design.Side, ...]
) -> None:
    for name, own, side in zip(comparison[:2], pseudobulks.sides(comparison), sides, strict=True):
        if name != "Rest" and side.sums.n.sum() < sums.n[own].sum() / 2:
            message = "In %s, only %d of the %d cells of %s are in shared batches and are used."
            logger.warning(message, comparison, side.sums.n.sum(), sums.n[own].sum(), name)


def _vanilla(study: _Study) -> Iterator[Columns]:
    evaluator, cells, comparisons, test, batch_names = study
    for comparison in comparisons:
        design.require_shared_batch(comparison, cells, batch_names)
    encoded = (evaluator.collect(core.encode), evaluator.covariates)
    rng, measured = np.random.default_rng(test.key), evaluator.data.panels.measured
    bayes_factors = partial(core.bayes_factors, evaluator.vae, evaluator.variables, test.key)

    def pool(side: np.ndarray) -> tuple[core.Posterior, core.Cells]:
        """Its fixed size, with the cells evenly repeated, gives all comparisons one program."""
        if test.n_candidates:
            own = evaluator.on(evaluator.rows[side])
            drawn = populations.draws(own, test.n_pairs, test.key, test.n_candidates).covariates
            return drawn.posterior, drawn
        rows = np.resize(rng.permutation(np.flatnonzero(side)), test.n_pairs)
        return jax.tree.map(lambda x: x[rows], encoded)

    for sides in map(cells.sides, comparisons):
        found = bayes_factors(*map(pool, sides), test.n_pairs, test.batch_correction, test.batches)
        first, second = (measured[np.unique(cells.panel[side])].any(axis=0) for side in sides)
        _, log_odds, mean_a, mean_b = np.where(first & second, np.asarray(found, float), np.nan)
        yield {"bayes_factor": log_odds, "scale1": mean_a, "scale2": mean_b}


def _raw_columns(study: _Study) -> Iterator[Columns]:
    """Means over the cells that measured each gene. Minified data have none."""
    evaluator, cells, comparisons, *_ = study
    if evaluator.data.is_minified:
        yield from [{}] * len(comparisons)
        return
    (group, panel), pseudobulk = np.unique([cells.group, cells.panel], axis=1, return_inverse=True)
    pseudobulk, measured = pseudobulk.ravel(), evaluator.data.panels.measured[panel]
    names = ("raw_mean", "non_zeros_proportion", "raw_normalized_mean")
    sums = {name: np.zeros(measured.shape) for name in names}
    for place, counts in evaluator.data.blocks(evaluator.rows, "Raw means"):
        members = indicator(pseudobulk[place], len(group))
        sums["raw_mean"] += members @ counts
        sums["non_zeros_proportion"] += members @ counts.sign()
        per_10k = 1e4 / evaluator.data.shared_totals[evaluator.rows[place]]
        sums["raw_normalized_mean"] += indicator(pseudobulk[place], len(group), per_10k) @ counts
    sizes = np.bincount(pseudobulk)[:, None] * measured
    for comparison in comparisons:
        sides = [(s, np.where(s @ sizes, s @ sizes, np.nan)) for s in comparison.sides(group)]
        yield {
            f"{name}{number}": side @ (by_pseudobulk * measured) / n_cells
            for name, by_pseudobulk in sums.items()
            for number, (side, n_cells) in enumerate(sides, start=1)
        }
