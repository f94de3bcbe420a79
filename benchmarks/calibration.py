"""Achieved against nominal false discovery rate, and power, on changes that we plant.

FOLDER has kang_donors.h5ad, kang_paired.h5ad and autism_pfc.h5ad. edgeR needs R and its package.
The peers' results are kept under --out, so empty that folder after changing a scenario. Writes
calibration.csv and calibration.png.
"""

import argparse
import logging
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

import calibration_peers as peers
import numpy as np
import pandas as pd
from calibration_trials import RETRAINED, Trial, fitted, sources
from matplotlib.figure import Figure

import jaxscvi
from jaxscvi.de.tables import expected_fdr

NOMINAL = 0.05
PEERS = {"Wilcoxon": peers.wilcoxon, "edgeR": peers.edger, "PyDESeq2": peers.pydeseq2}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--repeats", type=int, default=20)
parser.add_argument("--peer-repeats", type=int, default=4, help="PyDESeq2 is the slow part")
parser.add_argument("--only", default="", help="the scenarios with this in their name")
parser.add_argument("--out", type=Path, default=Path(__file__).parent / "out")
args = parser.parse_args()


def ours(model: jaxscvi.SCVI, trial: Trial) -> np.ndarray:
    """The smallest nominal rate at which each gene or state is called."""
    asked = {"groupby": "first", "group1": True, "group2": False}
    asked["covariate_keys"] = ["age"] if "age" in trial.cells.obs else []
    asked["sample_key"] = None if trial.replicates == "cells" else "donor"
    if trial.state_key is None:
        table = model.differential_expression(trial.cells, **asked)
    else:
        table = model.test_abundance(trial.cells, state_key=trial.state_key, **asked)
    unchanged = table.filter(like="proba_not").iloc[:, 0]
    rates = pd.Series(np.where(unchanged < 0.5, expected_fdr(unchanged.to_numpy()), 1), table.index)
    return rates.reindex(trial.changed.index, fill_value=1).to_numpy()


def of_peers(trial: Trial, seed: list[int]) -> Iterator[tuple[str, np.ndarray]]:
    names = ["edgeR"] if trial.state_key else ["edgeR", "PyDESeq2"]
    for name in ["Wilcoxon"] if trial.replicates == "cells" else names:
        if not (kept := args.out / "calibration" / f"{name} {seed}.npy").exists():
            np.save(kept, PEERS[name](trial))
        yield name, np.load(kept)


def scores(rates: np.ndarray, changed: np.ndarray) -> dict[str, float]:
    """At the nominal rate; and the power at the threshold that would have achieved that rate."""
    called, order = rates <= NOMINAL, np.argsort(rates, kind="stable")
    n_true, n_called = changed[order].cumsum(), np.arange(1, len(order) + 1)
    is_allowed = (n_true >= (1 - NOMINAL) * n_called) & (np.diff(rates[order], append=1) > 0)
    n_changed = changed.sum() or np.nan
    return {
        "fdr": (called & ~changed).sum() / max(called.sum(), 1),
        "power": (called & changed).sum() / n_changed,
        "power_at_equal_fdr": n_true[is_allowed].max(initial=0) / n_changed,
    }


def study() -> Iterator[dict]:
    for source, model, cells, scenarios in sources(args.folder):
        for scenario, make in scenarios.items():
            for repeat in range(args.repeats if args.only in scenario else 0):
                seed = [zlib.crc32(f"{source} {scenario}".encode()), repeat]
                trial = make(cells, np.random.default_rng(seed))
                found = {
                    "jaxscvi": ours(fitted(trial.cells) if RETRAINED in scenario else model, trial)
                }
                found |= dict(of_peers(trial, seed)) if repeat < args.peer_repeats else {}
                kind = (
                    "abundance" if trial.state_key else trial.replicates.replace("pairs", "donors")
                )
                about = {"kind": kind, "scenario": f"{source}: {scenario}", "repeat": repeat}
                for method, rates in found.items():
                    yield about | {"method": method} | scores(rates, trial.changed.to_numpy())


def plot(trials: pd.DataFrame, path: Path) -> None:
    sizes = trials.groupby("kind", sort=False).scenario.nunique()
    figure = Figure((10, 2 + 0.19 * sizes.sum()), layout="constrained")
    axes = figure.subplots(len(sizes), 2, sharey="row", height_ratios=sizes, squeeze=False)
    styles = dict(zip(["jaxscvi", *PEERS], "osD^", strict=True))
    for kind, (fdr, power) in zip(sizes.index, axes, strict=True):
        for i, (method, marker) in enumerate(styles.items()):
            rows = trials[(trials.kind == kind) & (trials.method == method)]
            means = rows.groupby("scenario", sort=False)[["fdr", "power"]].mean()
            style = {"color": f"C{i}", "zorder": 5 - i, "markersize": 4.5, "label": method}
            fdr.plot(np.sqrt(means.fdr), means.index, marker, **style)
            power.plot(means.power, means.index, marker, **style)
        ticks = np.array([0, 0.01, NOMINAL, 0.2, 0.5, 1])
        fdr.set_xticks(np.sqrt(ticks), map("{:g}".format, ticks))
        fdr.axvline(np.sqrt(NOMINAL), color="k", linestyle="--", linewidth=1)
        fdr.set(xlim=(-0.03, 1.03), ylim=(sizes[kind] - 0.4, -0.6))
        fdr.set_title(f"{kind.capitalize()}: achieved FDR at a nominal {NOMINAL}", fontsize=10)
        power.set_title("Power", fontsize=10)
        power.set(xlim=(-0.03, 1.03))
        for ax in (fdr, power):
            ax.grid(axis="y", alpha=0.3)
            ax.tick_params(labelsize=8)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=90)


warnings.simplefilter("ignore")
logging.getLogger("jaxscvi").setLevel(logging.ERROR)
(args.out / "calibration").mkdir(parents=True, exist_ok=True)
trials = pd.DataFrame(study())
trials.round(4).to_csv(args.out / "calibration.csv", index=False)
plot(trials, args.out / "calibration.png")
own = trials[trials.method == "jaxscvi"].groupby("scenario", sort=False)
print(
    own.agg(fdr=("fdr", "mean"), error=("fdr", "sem"), power=("power", "mean")).round(3).to_string()
)
beside_peers = trials[trials.repeat < args.peer_repeats].groupby(["kind", "method"], sort=False)
print(beside_peers[["fdr", "power", "power_at_equal_fdr"]].mean().round(3).to_string())
