"""The table and the figures."""

from functools import partial

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.cluster import hierarchy

from jaxscvi import pl
from jaxscvi.data import analysis
from reproduction import experiments
from reproduction.fits import CONTRASTS, Fits

NAMES = {"scvi": "scvi-tools"}
_LIBRARIES = ["jaxscvi", "scvi"]


def _number(value: float) -> str:
    if np.isnan(value):
        return ""
    return (
        f"{value:.0f}"
        if value >= 10 and value.is_integer()
        else f"{value:.{1 if abs(value) > 99 else 3}f}"
    )


def _markdown(table: pd.DataFrame) -> str:
    rows = [[table.index.name, *table.columns], ["---"] * (table.shape[1] + 1)]
    rows += [[name, *values] for name, values in table.iterrows()]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def tables(scores: pd.DataFrame) -> str:
    """One table of the methods, and one of jaxscvi's variants."""
    scores = scores.assign(value=scores.value.astype(float).map(_number))
    is_variant = scores.Measure.str.startswith("Variant: ")
    rows = {}
    for measure, group in scores[~is_variant].groupby("Measure", sort=False):
        found = dict(zip(group.method, group.value, strict=True))
        own = [found.pop(library, "") for library in _LIBRARIES]
        rows[measure] = [*own, ", ".join(f"{name} {value}" for name, value in found.items())]
    methods = pd.DataFrame.from_dict(rows, "index", columns=["jaxscvi", "scvi-tools", "Others"])
    variants = scores[is_variant].assign(Variant=scores.Measure.str.removeprefix("Variant: "))
    variants = variants.pivot_table("value", "Variant", "method", "first", sort=False)
    return "\n".join(_markdown(t) for t in (methods.rename_axis("Measure"), variants) if len(t))


def draw(fits: Fits) -> None:
    for name, figure in (("embeddings", _embeddings(fits)), ("checks", _checks(fits))):
        figure.savefig(fits.folder / f"{name}.png", dpi=80)


def _umap(z: np.ndarray) -> dict:
    return {"umap": analysis.layout(z, np.ones(len(z), bool), 0)[0]}


def _embeddings(fits: Fits) -> plt.Figure:
    panels = [("cortex", "cell_type"), ("pbmc", "cell_type"), ("pbmc", "batch")]
    panels += [("hemato", "cell_type"), ("noise", "depth")]
    methods = [*fits.libraries, "PCA"]
    figure, axes = plt.subplots(len(panels), len(methods), figsize=(11, 14), layout="constrained")
    for row, (case, colour) in zip(axes, panels, strict=True):
        adata, found = fits.case(case), experiments.embeddings(fits, case)
        for ax, method in zip(row, methods, strict=True):
            umap = fits.kept(method, f"{case} umap", partial(_umap, found[method]))["umap"]
            cells = anndata.AnnData(adata.X, adata.obs, obsm={"X_umap": umap})
            pl.embedding(cells, colour, ax=ax)
            ax.set(title=f"{case}, {NAMES.get(method, method)}", xlabel="", ylabel="")
            if ax is not row[-1] and ax.get_legend():
                ax.get_legend().remove()
    return figure


def _checks(fits: Fits) -> plt.Figure:
    figure, axes = plt.subplots(2, 3, figsize=(13, 7.5), layout="constrained")
    (tree, library, zeros), (*contrasts, imputed) = axes
    labels = fits.case("cortex").obs.cell_type.to_numpy()
    centres = pd.DataFrame(fits.model("jaxscvi", "cortex")["z"]).groupby(labels).mean()
    linked = hierarchy.linkage(centres, "average")
    hierarchy.dendrogram(
        linked, labels=list(centres.index), orientation="right", ax=tree, leaf_font_size=9
    )
    tree.set(title="cortex: types by their mean z", xlabel="Distance")

    result, totals = fits.model("jaxscvi", "pbmc"), np.ravel(fits.case("pbmc").X.sum(axis=1))
    library.loglog(totals, result["library"], ".", markersize=1)
    library.set(title="pbmc: latent library", xlabel="Total count", ylabel="Library")
    for cause in ("sampling", "gate"):
        zeros.semilogx(totals, result[cause], ".", markersize=1, label=cause)
    zeros.set(title="pbmc: zeros by cause", xlabel="Total count", ylabel="Share of a cell's genes")
    zeros.legend(markerscale=8)

    scores = experiments.de_scores(fits).replace(NAMES)
    scores["name"] = scores.method.where(
        ~scores.method.str.contains("scvi"), scores.method + ", " + scores["mode"]
    )
    for ax, (contrast, types) in zip(contrasts, CONTRASTS.items(), strict=True):
        groups = scores[scores.contrast == contrast].groupby("name").AUROC.apply(list)
        ax.boxplot(list(groups), tick_labels=groups.index, orientation="horizontal")
        ax.set(title=f"{' v '.join(types)}, 20 subsamples", xlabel="AUROC against bulk")

    truth = fits.case("cortex-uniform").uns["entries"]["counts"]
    imputed.loglog(
        truth, fits.model("jaxscvi", "cortex-uniform")["imputed"], ".", markersize=1, alpha=0.1
    )
    imputed.axline((1, 1), (10, 10), color="0.3", linewidth=0.8)
    imputed.set(title="cortex: hidden counts", xlabel="True count", ylabel="Imputed mean")
    return figure
