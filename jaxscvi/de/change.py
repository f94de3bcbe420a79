"""`mode="change"`: from a study to the posterior of each gene's fold change."""

from collections.abc import Callable
from functools import cached_property

import jax
import numpy as np
from scipy import sparse
from scipy.special import expit

from jaxscvi import core
from jaxscvi.de import cells, centring, design, glm, prediction, samples, sums
from jaxscvi.de.covariates import overlap_weights
from jaxscvi.de.design import Pseudobulks, Untestable
from jaxscvi.de.groups import Comparison
from jaxscvi.de.study import Columns, Study, Test
from jaxscvi.de.sums import Sums
from jaxscvi.support.messages import logger

# Under this share of the weight is left, balancing has found next to no cells to compare.
_LEAST_OVERLAP = 0.02
Compare = Callable[[np.ndarray, np.ndarray], tuple[core.Evidence, str]]


class ChangeTest:
    """Call it with each comparison of the `study`. They share one pass over the cells."""

    def __init__(self, study: Study) -> None:
        self.study, self.evaluator, self.test = study, study.evaluator, study.test
        if self.evaluator.vae.config.gene_likelihood == "normal":
            raise ValueError('mode="change" tests counts. For this model, pass mode="vanilla".')
        if self.test.sample_key is not None:
            study.data.require_counts("sample_key")
        self.has_size_factors = study.data.covariates.size_factor is not None
        self.depth = self._depth(self.evaluator.rows)
        self.w = sums.cell_weights(self.depth)
        self.pseudobulks, self.of_cell = study.cells.distinct()

    def _depth(self, rows: np.ndarray) -> np.ndarray:
        totals = self.study.data.shared_totals[rows].astype(float)
        if not self.has_size_factors:
            return totals
        size_factors = self.study.data.covariates.size_factor[rows]
        return size_factors * (totals.sum() / size_factors.sum(dtype=float))

    def __call__(self, comparison: Comparison) -> Columns:
        """The columns of a comparison, with NaN for a gene that it cannot test."""
        found, tested, caveat = self._evidence(comparison)
        columns = fold_change_columns(found, self.test, self._predicted(comparison))
        return {name: np.where(tested, x, np.nan) for name, x in columns.items()} | {
            "caveat": caveat
        }

    def _summed(
        self, chosen: np.ndarray | slice, w: np.ndarray, batches: tuple[int, ...] | None = None
    ) -> tuple[Pseudobulks, Sums]:
        """The pseudobulks of the `chosen` cells, whose weights are `w`."""
        data, evaluator = self.study.data, self.evaluator.on(self.evaluator.rows[chosen])
        blocks = sums.counted(data, evaluator.rows)
        if batches or data.is_minified:
            blocks = sums.decoded(evaluator.under(batches))
        present, codes = np.unique(self.of_cell[chosen], return_inverse=True)
        found = sums.sum_pseudobulks(blocks, data.counts.shape[1], codes, self.depth[chosen], w)
        return self.pseudobulks.take(present), found

    @cached_property
    def _of_all(self) -> tuple[Pseudobulks, Sums]:
        """With `Test.batches`, each comes twice: the second side's copy has a negative group."""
        if self.test.batches is None:
            return self._summed(np.s_[:], self.w)
        (own, first), (_, second) = (self._summed(np.s_[:], self.w, x) for x in self.test.batches)
        twice = Pseudobulks(*np.tile(own, 2))._replace(group=np.append(own.group, ~own.group))
        return twice, Sums(*map(np.vstack, zip(first, second, strict=True)))

    def _balanced(self, comparison: Comparison) -> tuple[Pseudobulks, Sums]:
        """Those of a comparison, weighted so that its sides match in the continuous covariates."""
        study = self.study
        shared = design.require_shared_batch(comparison, self.pseudobulks, study.batch_names)
        first, second = study.cells.sides(comparison)
        chosen = np.flatnonzero((first | second) & np.isin(study.cells.batch, shared))
        numbers = np.column_stack(list(study.covariates.numbers.values()))[chosen]
        is_first, batch, w = first[chosen], study.cells.batch[chosen], self.w[chosen]
        balance = overlap_weights(is_first, numbers, batch, w)
        if w @ balance < _LEAST_OVERLAP * (w @ overlap_weights(is_first, numbers[:, :0], batch, w)):
            advice = design.advice_on_covariates(list(study.covariates.numbers))
            raise Untestable(
                f"The groups of {comparison} do not overlap in their covariates. {advice}"
            )
        return self._summed(chosen, w * balance)

    @cached_property
    def _covariate_sums(self) -> sparse.csr_array:
        study = self.study
        return samples.covariate_sums(study.covariates, study.cells.sample, self.of_cell, self.w)

    def _evidence(self, comparison: Comparison) -> tuple[core.Evidence, np.ndarray, str]:
        """Each gene's evidence, the mask of the genes that have any, and a caveat."""
        study, by_sample = self.study, self.test.sample_key is not None
        design.require_cells(comparison, self.pseudobulks)
        if not by_sample:
            _report_unused_cells(comparison, study)
        is_balanced = study.covariates.numbers and not by_sample
        pseudobulks, totals = self._balanced(comparison) if is_balanced else self._of_all
        if self.test.batches:
            comparison = comparison._replace(groups2=[~code for code in comparison.groups2])

        def compare(chosen: np.ndarray, genes: np.ndarray) -> tuple[core.Evidence, str]:
            part = totals if chosen.all() and genes.all() else totals.take(chosen).on_genes(genes)
            own = (comparison, pseudobulks.take(chosen), part)
            if by_sample:
                covariates = self._covariate_sums[np.flatnonzero(chosen)]
                replicates = samples.replicates(*own, covariates, study.covariates.keys)
                found, log_depth_ratio = glm.compare(replicates, rescale=not self.has_size_factors)
            else:
                found, log_depth_ratio = cells.compare(*own, study.batch_names)
            if self.has_size_factors:
                return found, ""
            return centring.centred(found, None if self.test.batches else log_depth_ratio)

        return _by_panel(compare, comparison, pseudobulks, study.data.panels.measured)

    @cached_property
    def _embedded(self) -> tuple[np.ndarray, prediction.Background]:
        """The embedding of the study's cells, and the background."""
        data, rows = self.study.data, self.evaluator.rows
        others = np.random.default_rng(0).permutation(np.flatnonzero(data.shared_totals > 0))
        others = others[: prediction.MOST_CELLS]
        others = np.sort(others[data.facts.n_detected[others].cumsum() <= prediction.MOST_ENTRIES])
        both = np.union1d(rows, others)
        z, group = self.evaluator.on(both).collect(core.encode).z_loc, np.full(len(data), -1)
        group[rows], depth = self.study.cells.group, self._depth(others)
        scaling = sums.cell_weights(depth) / depth
        shares = sparse.diags_array(scaling.astype(np.float32)) @ data.counts[others]
        # With the panel as a batch, a gene that was not measured has no slope.
        batch = (
            data.covariates.batch[others] * len(data.panels.measured) + data.panels.codes[others]
        )
        sample = (z[both.searchsorted(others)], batch, group[others], shares, scaling.mean())
        return z[both.searchsorted(rows)], prediction.Background(*sample)

    def _predicted(self, comparison: Comparison) -> np.ndarray | None:
        """None where samples are the replicates, as their own differences lie along `z` too."""
        if self.test.sample_key is not None or self.test.batches or self.study.data.is_minified:
            return None
        z, background = self._embedded
        own = [z[side] for side in self.study.cells.sides(comparison)]
        return prediction.predicted(background, comparison.sides(background.group), own)


def fold_change_columns(
    evidence: core.Evidence, test: Test, predicted: np.ndarray | None = None
) -> Columns:
    """The posterior of each fold change, under the names of the table."""
    offset = test.pseudocounts
    padded = evidence._replace(mean_a=evidence.mean_a + offset, mean_b=evidence.mean_b + offset)
    predicted = np.zeros_like(padded.mean_a) if predicted is None else predicted
    padded, predicted = jax.tree.map(np.float32, (padded, predicted))
    changes = core.fold_changes(padded, float(test.delta), test.test_mode == "two", predicted)
    columns = {name: np.asarray(values, float) for name, values in changes._asdict().items()}
    log_odds = columns.pop("log_odds")
    return {
        "proba_de": expit(log_odds),
        "proba_not_de": expit(-log_odds),
        "bayes_factor": log_odds,
        "scale1": evidence.mean_a,
        "scale2": evidence.mean_b,
        **{name: values for name, values in columns.items() if name.startswith("lfc")},
    }


def _by_panel(
    compare: Compare, comparison: Comparison, pseudobulks: Pseudobulks, panels: np.ndarray
) -> tuple[core.Evidence, np.ndarray, str]:
    """`compare` each gene on the pseudobulks that measured it."""
    in_use = np.unique(pseudobulks.panel[np.logical_or(*pseudobulks.sides(comparison))])
    measured = panels[in_use]
    if measured.all():
        evidence, caveat = compare(np.ones(len(pseudobulks.group), bool), measured[0])
        return evidence, measured[0], caveat

    # An untested gene has the evidence of one that neither group shows, so it informs no prior.
    found = np.outer(core.Evidence.of_unseen(), np.ones(measured.shape[1]))
    tested, caveat = np.zeros(measured.shape[1], bool), ""
    patterns, pattern_of_gene = np.unique(measured, axis=1, return_inverse=True)
    for i, has_them in enumerate(patterns.T):
        # All the genes of these pseudobulks take part, as centring and the spread borrow from them.
        genes, own = measured[has_them].all(axis=0), pattern_of_gene.ravel() == i
        try:
            part, its_caveat = compare(np.isin(pseudobulks.panel, in_use[has_them]), genes)
        except Untestable:
            if has_them.all():
                raise
            continue
        found[:, own], tested[own], caveat = (
            np.array(part)[:, own[genes]],
            True,
            caveat or its_caveat,
        )
    return core.Evidence(*found), tested, caveat


def _report_unused_cells(comparison: Comparison, study: Study) -> None:
    batches = [study.cells.batch[side] for side in study.cells.sides(comparison)]
    for name, own, other in zip(comparison[:2], batches, batches[::-1], strict=True):
        if name != "Rest" and 0 < (n_used := np.isin(own, other).sum()) < len(own) / 2:
            message = "In %s, only %d of the %d cells of %s are in shared batches and are used."
            logger.warning(message, comparison, n_used, len(own), name)
