"""The table of a differential-expression call, in either mode."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxscvi.core.statistics import indicator
from jaxscvi.de.change import ChangeTest
from jaxscvi.de.design import Untestable
from jaxscvi.de.groups import Comparison
from jaxscvi.de.study import Columns, Study, Test
from jaxscvi.de.vanilla import VanillaTest
from jaxscvi.support.messages import logger, some


def table(
    study: Study, genes: pd.Index, wanted: np.ndarray, raw: Study | None = None
) -> pd.DataFrame:
    """A row per comparison and `wanted` position among the `genes` of the study's data.

    If those data are not the counts themselves, `raw` has the counts, for the columns of raw means.
    """
    test, raw_columns = study.test, _raw_columns(raw or study)
    tester: Any = (ChangeTest if test.mode == "change" else VanillaTest)(study)

    def compare(comparison: Comparison) -> Columns:
        if test.mode == "change":
            columns = tester(comparison)
        else:
            columns = tester(comparison, raw_columns(comparison))
        if (untested := np.isnan(columns["bayes_factor"][wanted])).any():
            message = (
                "In %s, %d feature(s) are not tested, as too few of the cells measured them: %s."
            )
            logger.warning(message, comparison, untested.sum(), some(genes[wanted][untested]))
        return columns

    frames = []
    for comparison, columns in each_testable(study.comparisons, compare):
        columns |= raw_columns(comparison) if test.all_stats else {}
        columns = {name: x[wanted] if np.ndim(x) else x for name, x in columns.items()}
        frames.append(frame(comparison, columns, genes[wanted], test, comparison.name2 == "Rest"))
    return pd.concat(frames)


def by_comparison(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Join tables of the same comparisons, and keep the rows of each comparison together."""
    joined = pd.concat(tables)
    keys = [key for key in ("comparison", "within") if key in joined]
    return joined.iloc[np.argsort(joined.groupby(keys, sort=False).ngroup().array, kind="stable")]


def each_testable(
    comparisons: list[Comparison], compare: Callable[[Comparison], Columns]
) -> list[tuple[Comparison, Columns]]:
    """Each comparison's columns. One that cannot be made has NaN, unless none can be."""
    results: list[Any] = []
    for comparison in comparisons:
        try:
            results.append(compare(comparison))
        except Untestable as error:
            results.append(error)
    if not (made := [columns for columns in results if isinstance(columns, dict)]):
        raise results[0]
    blank = dict.fromkeys(made[0], np.nan)
    results = [
        x if isinstance(x, dict) else blank | {"caveat": f"Not tested. {x}"} for x in results
    ]
    for comparison, columns in zip(comparisons, results, strict=True):
        if columns["caveat"]:
            logger.warning("%s: %s", comparison, columns["caveat"])
    return list(zip(comparisons, results, strict=True))


def frame(
    comparison: Comparison, columns: Columns, names: pd.Index, test: Test, markers_first: bool
) -> pd.DataFrame:
    """The rows of a comparison with their calls, the strongest evidence first."""
    rows = pd.DataFrame(columns, index=names)
    caveat = rows.pop("caveat").to_numpy()
    if test.mode == "change":
        rows = rows.iloc[np.lexsort((-rows.lfc_mean.abs(), -rows.bayes_factor))].copy()
        is_de = rows[f"is_de_fdr_{test.fdr_target}"] = calls(
            rows.proba_not_de.to_numpy(), test.fdr_target
        )
        rows = rows.iloc[
            np.argsort(~(markers_first & is_de & (rows.lfc_mean > 0).to_numpy()), kind="stable")
        ]
    else:
        rows = rows.iloc[np.lexsort((rows.scale2 / rows.scale1, -rows.bayes_factor))]
    rows = rows.assign(comparison=str(comparison), group1=comparison.name1, group2=comparison.name2)
    within = {} if comparison.within is None else {"within": comparison.within}
    return rows.assign(**within, caveat=caveat)


def expected_fdr(proba_not_de: np.ndarray) -> np.ndarray:
    """The false discovery rate of each prefix of genes, sorted from the likeliest change down."""
    return np.cumsum(proba_not_de, dtype=float) / np.arange(1, len(proba_not_de) + 1)


def calls(proba_not_de: np.ndarray, fdr_target: float) -> np.ndarray:
    """The longest prefix within the target, less the genes that are likelier unchanged than not."""
    return (expected_fdr(proba_not_de) <= fdr_target) & (proba_not_de < 0.5)


def _raw_columns(study: Study) -> Callable[[Comparison], Columns]:
    """Means over the cells that measured each gene. Minified data have none."""
    data, rows, cells = study.data, study.evaluator.rows, study.cells
    if data.is_minified:
        return lambda _: {}
    (group, panel), pseudobulk = np.unique([cells.group, cells.panel], axis=1, return_inverse=True)
    pseudobulk, measured = pseudobulk.ravel(), data.panels.measured[panel]
    names = ("raw_mean", "non_zeros_proportion", "raw_normalized_mean")
    sums = {name: np.zeros(measured.shape) for name in names}
    for place, counts in data.blocks(rows, "Raw means"):
        members = indicator(pseudobulk[place], len(group))
        sums["raw_mean"] += members @ counts
        sums["non_zeros_proportion"] += members @ counts.sign()
        per_10k = 1e4 / data.shared_totals[rows[place]]
        sums["raw_normalized_mean"] += indicator(pseudobulk[place], len(group), per_10k) @ counts
    sums = {name: by_pseudobulk * measured for name, by_pseudobulk in sums.items()}
    sizes = np.bincount(pseudobulk)[:, None] * measured

    def columns(comparison: Comparison) -> Columns:
        sides = [(s, np.where(s @ sizes, s @ sizes, np.nan)) for s in comparison.sides(group)]
        return {
            f"{name}{number}": side @ by_pseudobulk / n_cells
            for name, by_pseudobulk in sums.items()
            for number, (side, n_cells) in enumerate(sides, start=1)
        }

    return columns
