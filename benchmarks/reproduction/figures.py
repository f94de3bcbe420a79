"""The figures of the reproduction."""

import math
from collections import defaultdict
from functools import partial
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, StrMethodFormatter
from scipy.cluster import hierarchy

from jaxscvi import pl
from jaxscvi.data import analysis
from reproduction import experiments
from reproduction.fits import Fits
from reproduction.scaling import N_GENES

_OURS, _DPI, _MOST_COLUMNS = "crimson", 100, 4
# The figure of each measure, by its first word. The other measures are of the embedding.
_FIGURE_OF = {"Imputation": "counts", "Held-out": "counts", "AUROC": "genes"}


def scores(table: pd.DataFrame, folder: Path) -> None:
    """A panel for each measure, with the best method at its top."""
    by_figure = defaultdict(list)
    for measure, values in experiments.best_first(table):
        by_figure[_FIGURE_OF.get(measure.split()[0], "embedding")].append((measure, values))
    for name, panels in by_figure.items():
        n_rows, n_columns = math.ceil(len(panels) / _MOST_COLUMNS), min(len(panels), _MOST_COLUMNS)
        figure = Figure((11, 2.3 * n_rows), layout="constrained")
        for place, (measure, values) in enumerate(panels, start=1):
            ax = figure.add_subplot(n_rows, n_columns, place)
            colours = np.where(values.index.str.startswith("jaxscvi"), _OURS, "0.3")
            ax.scatter(values, values.index, 30, colours, zorder=2)
            ax.set_title(measure.replace(", ", "\n", 1), fontsize=10)
            ax.set_ylim(len(values) - 0.5, -0.5)
            ax.locator_params("x", nbins=2, steps=[1, 2, 4, 5, 10])
            ax.margins(x=0.12)
            ax.tick_params(labelsize=9)
            ax.grid(axis="y", color="0.9")
            ax.spines[["top", "right"]].set_visible(False)
        figure.savefig(folder / f"scores-{name}.png", dpi=_DPI)


def scaling(times: pd.DataFrame, folder: Path) -> None:
    """A cross marks the size at which a method was stopped."""
    figure = Figure((8, 4.6), layout="constrained")
    ax = figure.add_subplot(xscale="log", yscale="log")
    palette = iter(f"C{i}" for i in (0, 1, 2, 4, 5, 6, 7, 8, 9))
    for method, rows in times.groupby("method", sort=False):
        colour, width = (_OURS, 3) if method == "jaxscvi" else (next(palette), 1.3)
        done, last = rows[rows.outcome == "done"], rows.iloc[-1]
        label = method if last.outcome == "done" else f"{method}: {last.outcome}"
        ax.plot(done.cells, done.seconds, "o-", color=colour, lw=width, ms=4, label=label)
        if last.outcome != "done":
            ax.plot(rows.cells[-2:], rows.seconds[-2:], ":x", color=colour, markevery=[-1], ms=8)
    ax.set(xlabel=f"Cells, with {N_GENES} genes each", ylabel="Seconds from process start")
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    ax.yaxis.set_minor_formatter("")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    ax.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(folder / "scaling.png", dpi=_DPI)


def _umap(z: np.ndarray) -> dict:
    return {"umap": analysis.layout(z, np.ones(len(z), bool), 0)[0]}


def embeddings(fits: Fits) -> None:
    panels = {"cortex": "cell_type", "hemato": "cell_type", "noise": "depth"}
    methods = fits.chosen("jaxscvi", "scvi-tools", "PCA", "DCA", "SIMLR")
    figure = Figure((2.1 * len(methods) + 1.5, 6.6), layout="constrained")
    rows = figure.subplots(len(panels), len(methods))
    for row, (case, colour) in zip(rows, panels.items(), strict=True):
        adata = fits.case(case)
        for ax, method in zip(row, methods, strict=True):
            umap = fits.kept(method, f"{case} umap", partial(_umap, fits.of(method, case)["z"]))
            cells = anndata.AnnData(adata.X, adata.obs, obsm={"X_umap": umap["umap"]})
            pl.embedding(cells, colour, ax=ax)
            ax.set(title=f"{case}, {method}", xlabel="", ylabel="")
            if ax is not row[-1]:
                (ax.get_legend() or ax.collections[0].colorbar).remove()
        if bar := row[-1].collections[0].colorbar:
            bar.set_label("Total count")
    figure.savefig(fits.folder / "embeddings.png", dpi=_DPI)


def checks(fits: Fits) -> None:
    figure = Figure((9, 6), layout="constrained")
    (tree, imputed), (library, zeros) = figure.subplots(2, 2)
    centres, linkage = experiments.cortex_tree(fits, "jaxscvi")
    names = list(centres.index)
    hierarchy.dendrogram(linkage, labels=names, orientation="right", ax=tree, leaf_font_size=9)
    tree.set(title="cortex: the hierarchy of types", xlabel="Distance between centres")

    truth = fits.case("cortex-uniform").uns["entries"]["counts"]
    imputed.loglog(truth, fits.of("jaxscvi", "cortex-uniform")["imputed"], ".", ms=1, alpha=0.1)
    imputed.axline((1, 1), (10, 10), color="0.3", linewidth=0.8)
    imputed.set(title="cortex: hidden counts", xlabel="True count", ylabel="Imputed mean")

    result, totals = fits.of("jaxscvi", "pbmc"), experiments.depths(fits, "pbmc")
    library.loglog(totals, result["library"], ".", ms=1)
    library.set(title="pbmc: the latent library", xlabel="Total count", ylabel="Library")
    for cause in ("sampling", "gate"):
        zeros.semilogx(totals, result[cause], ".", ms=1, label=cause)
    zeros.set(title="pbmc: zeros by cause", xlabel="Total count", ylabel="Share of a cell's genes")
    zeros.legend(markerscale=8)
    figure.savefig(fits.folder / "checks.png", dpi=_DPI)
