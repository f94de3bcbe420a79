"""Achieved against nominal false discovery rate, and power, on changes that we plant.

Each scenario takes one cell type, splits it into two groups, and thins a tenth of the genes in one
group or the other. The real counts are the commonest type of an h5ad file with a column of
donors. Writes calibration.csv and calibration.png.
"""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from pydeseq2.dds import DeseqDataSet
from pydeseq2.ds import DeseqStats
from scipy import sparse, stats

import jaxscvi
from jaxscvi.de.tables import expected_fdr

NOMINAL = (0.01, 0.05, 0.1, 0.2)
METHODS = ("jaxscvi", "Wilcoxon", "PyDESeq2")


class Scenario(NamedTuple):
    """Two groups of cells drawn across all donors or, if `donors` is set, that many donors each."""

    sizes: tuple[int, int] = (200, 200)
    fold: float = 2
    depth: float = 1
    imbalance: float = 1
    donors: int = 0
    paired: bool = False


SCENARIOS = {
    "20 v 20 cells, 4-fold": Scenario((20, 20), fold=4),
    "20 v 2000 cells, 4-fold": Scenario((20, 2000), fold=4),
    "200 v 200 cells": Scenario(),
    "2000 v 2000 cells": Scenario((2000, 2000)),
    "2000 v 2000, 1.4-fold": Scenario((2000, 2000), fold=1.4),
    "200 v 200, no change": Scenario(fold=1),
    "20 v 2000, no change": Scenario((20, 2000), fold=1),
    "1000 v 1000, a fifth the depth in one": Scenario((1000, 1000), depth=0.2),
    "1000 v 1000, batches 9:1 v 1:9": Scenario((1000, 1000), imbalance=9),
    "2 v 2 donors, 4-fold": Scenario(fold=4, donors=2),
    "3 v 3 donors, 4-fold": Scenario(fold=4, donors=3),
    "4 v 4 donors": Scenario(donors=4),
    "4 v 4 donors, no change": Scenario(fold=1, donors=4),
    "4 donors, paired": Scenario(donors=4, paired=True),
}


def groups(scenario: Scenario, donor: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    ranks, n = rng.permutation(donor.max() + 1)[donor], scenario.donors
    if scenario.paired:
        half = rng.random(len(donor)) < 0.5
        return [np.flatnonzero((ranks < n) & side) for side in (half, ~half)]
    if n:
        return [np.flatnonzero(ranks // n == side) for side in (0, 1)]
    chosen, free = [], np.ones(len(donor))
    for size, power in zip(scenario.sizes, (1, -1), strict=True):
        odds = free * np.where(ranks % 2, scenario.imbalance**power, 1)
        chosen.append(rng.choice(len(donor), size, replace=False, p=odds / odds.sum()))
        free[chosen[-1]] = 0
    return chosen


def plant(cells: anndata.AnnData, scenario: Scenario, rng: np.random.Generator) -> anndata.AnnData:
    first, second = groups(scenario, cells.obs.donor.cat.codes.to_numpy(), rng)
    trial = cells[np.concatenate([first, second])].copy()
    trial.obs["first"] = in_first = np.arange(trial.n_obs) < len(first)
    lowered = rng.choice(3, trial.n_vars, p=[0.9, 0.05, 0.05])
    trial.var["changed"] = (lowered > 0) & (scenario.fold > 1)
    keep = np.where(lowered == np.where(in_first, 1, 2)[:, None], 1 / scenario.fold, 1)
    keep[in_first] *= scenario.depth
    trial.X = sparse.csr_matrix(rng.binomial(trial.X.toarray().astype(int), keep))
    return trial


def pydeseq2(trial: anndata.AnnData, unpaired: bool) -> np.ndarray:
    obs = trial.obs.assign(
        group=np.where(trial.obs["first"], "a", "b"), donor=trial.obs.donor.astype(str)
    )
    sums = (
        pd.DataFrame(trial.X.toarray(), obs.index, trial.var_names)
        .groupby([obs.group, obs.donor])
        .sum()
    )
    samples = sums.index.to_frame(index=False).rename(index=str)
    design = "~ group" if unpaired else "~ donor + group"
    data = DeseqDataSet(
        counts=sums.set_axis(samples.index), metadata=samples, design=design, quiet=True, n_cpus=1
    )
    data.deseq2()
    test = DeseqStats(data, contrast=["group", "a", "b"], quiet=True, n_cpus=1)
    test.summary()
    return test.results_df.padj.fillna(1).to_numpy()


def q_values(
    model: jaxscvi.SCVI, trial: anndata.AnnData, scenario: Scenario, methods: tuple[str, ...]
) -> Iterator[tuple[str, np.ndarray]]:
    """For each method, the smallest nominal FDR at which each gene is called."""
    first = trial.obs["first"].to_numpy()
    table = model.differential_expression(
        trial, idx1=first, sample_key="donor" if scenario.donors else None
    )
    rates = np.where(table.proba_de > 0.5, expected_fdr(table.proba_not_de.to_numpy()), 1)
    yield "jaxscvi", pd.Series(rates, table.index)[trial.var_names].to_numpy()
    counts = trial.X.toarray()
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    p = np.nan_to_num(stats.mannwhitneyu(shares[first], shares[~first]).pvalue, nan=1)
    yield "Wilcoxon", stats.false_discovery_control(p)
    if "PyDESeq2" in methods:
        yield "PyDESeq2", pydeseq2(trial, unpaired=scenario.donors > 0 and not scenario.paired)


def study(cells: anndata.AnnData, args: argparse.Namespace) -> Iterator[dict]:
    untouched = jaxscvi.SCVI(cells, batch_key="donor")
    untouched.train(enable_progress_bar=False)
    for number, (name, scenario) in enumerate(SCENARIOS.items()):
        for repeat in range(args.repeats):
            trial, model = (
                plant(cells, scenario, np.random.default_rng([number, repeat])),
                untouched,
            )
            if args.retrain:
                model = jaxscvi.SCVI(trial, batch_key="donor")
                model.train(enable_progress_bar=False)
            changed = trial.var.changed.to_numpy()
            for method, q in q_values(
                model, trial, scenario, METHODS[: 2 + (repeat < args.deseq_repeats)]
            ):
                for nominal in NOMINAL:
                    called = q <= nominal
                    yield {
                        "scenario": name,
                        "method": method,
                        "nominal": nominal,
                        "fdr": (called & ~changed).sum() / max(called.sum(), 1),
                        "false_calls": (called & ~changed).sum(),
                        "power": called[changed].mean() if changed.any() else np.nan,
                    }


def plot(means: pd.DataFrame, path: Path) -> None:
    sources = list(means.source.unique())
    figure, axes = plt.subplots(
        len(sources), 3, figsize=(13, 4.4 * len(sources)), layout="constrained", squeeze=False
    )
    for source, (curves, fdr, power) in zip(sources, axes, strict=True):
        for i, method in enumerate(METHODS):
            rows = means[(means.source == source) & (means.method == method)].dropna(subset="power")
            for k, (_, scenario) in enumerate(rows.groupby("scenario")):
                curves.plot(
                    scenario.nominal,
                    scenario.fdr,
                    color=f"C{i}",
                    zorder=5 - i,
                    alpha=0.6,
                    label=None if k else method,
                )
            rows = rows[rows.nominal == 0.05]
            for ax, column in ((fdr, "fdr"), (power, "power")):
                ax.plot(
                    rows[column], rows.scenario, "osD"[i], color=f"C{i}", zorder=5 - i, alpha=0.8
                )
        curves.plot(NOMINAL, NOMINAL, "k--")
        curves.set(
            xlabel="Nominal FDR",
            ylabel="Achieved FDR",
            title=f"{source.capitalize()} counts: a line per scenario",
        )
        curves.set_yscale("function", functions=(lambda y: np.sqrt(np.abs(y)), np.square))
        curves.set(ylim=(0, 1), yticks=[0, 0.01, 0.05, 0.1, 0.2, 0.5, 1])
        fdr.axvline(0.05, color="k", linestyle="--")
        fdr.set(xlabel="Achieved FDR at a nominal 0.05")
        power.set(xlabel="Power at a nominal 0.05", xlim=(-0.03, 1.03), yticklabels=[])
        for ax in (fdr, power):
            ax.invert_yaxis()
            ax.grid(axis="y", alpha=0.3)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="8 donors or more, and 4,000 cells of one type")
    parser.add_argument("--donor-key", default="donor")
    parser.add_argument("--label-key", default="cell_type")
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--deseq-repeats", type=int, default=2, help="PyDESeq2 is the slow part")
    parser.add_argument(
        "--retrain", action="store_true", help="train on each planted set, not once before planting"
    )
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "out")
    args = parser.parse_args()
    warnings.simplefilter("ignore")

    real = anndata.read_h5ad(args.file)
    real = real[real.obs[args.label_key] == real.obs[args.label_key].mode()[0]].copy()
    real.obs["donor"] = real.obs[args.donor_key].astype(str).astype("category")
    simulated = jaxscvi.datasets.simulate(5000, 500, n_types=1, n_batches=8)
    simulated.obs["donor"] = simulated.obs.batch
    rows = [
        row | {"source": source}
        for source, cells in (("real", real), ("simulated", simulated))
        for row in study(cells, args)
    ]
    means = (
        pd.DataFrame(rows)
        .groupby(["source", "scenario", "method", "nominal"], sort=False, as_index=False)
        .mean()
    )
    args.out.mkdir(parents=True, exist_ok=True)
    means.round(4).to_csv(args.out / "calibration.csv", index=False)
    plot(means, args.out / "calibration.png")
    summary = means[means.nominal == 0.05].pivot_table(
        ["fdr", "false_calls", "power"], ["source", "scenario"], "method", sort=False
    )
    print(summary.round(2).to_string())


if __name__ == "__main__":
    main()
