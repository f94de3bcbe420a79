"""Plots. Each draws on `ax`, or on a new figure, and returns its axes."""

from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.lines import Line2D

from jaxscvi.data.columns import column, label_of
from jaxscvi.support.messages import not_found, require_choice

_PLAIN: dict[str, Any] = {"parse_math": False}  # A name with dollar signs is not a formula.
_MOST_IN_LEGEND = 30


def training(model: Any, ax: Axes | None = None) -> Axes:
    """The negative ELBO of the training cells, and of any held-out ones, by epoch."""
    history = model.history
    if not history:
        raise ValueError("The model has no history of training.")
    ax = _axes(ax, "Epoch", "Negative ELBO per cell")
    for name, label in (("elbo_train", "training cells"), ("elbo_validation", "held-out cells")):
        if name in history:
            ax.plot(history[name].index + 1, history[name], ".-", markersize=3, label=label)
    ax.locator_params("x", integer=True)
    ax.legend(frameon=False)
    return ax


def embedding(adata: AnnData, color: str, basis: str | None = None, ax: Axes | None = None) -> Axes:
    """The cells in two dimensions.

    Parameters
    ----------
    color
        A column of ``adata.obs``, such as the batch or a label; or "depth", for the total of `X`.
    basis
        A key of ``adata.obsm``. By default "X_umap", or else the first two columns of "X_scVI".
    """
    basis = basis or ("X_umap" if "X_umap" in adata.obsm else "X_scVI")
    require_choice("key of adata.obsm", basis, adata.obsm)
    if is_total := color == "depth" and color not in adata.obs:
        values = pd.Series(np.ravel(adata.X.sum(axis=1)), dtype=float)
    else:
        values = column(adata.obs, color)
    name = basis.removeprefix("X_").replace("umap", "UMAP")
    ax = _axes(ax, f"{name} 1", f"{name} 2")
    order = np.random.default_rng(0).permutation(adata.n_obs)  # No group hides another.
    (x, y), values = np.asarray(adata.obsm[basis])[order, :2].T, values.iloc[order]
    style = {"s": np.clip(12_000 / adata.n_obs, 0.5, 20), "linewidths": 0, "rasterized": True}
    if pd.api.types.is_numeric_dtype(values) and values.nunique() > 12:
        norm = LogNorm(clip=True) if is_total else None
        shades = values.clip(lower=1) if norm else values
        ax.figure.colorbar(ax.scatter(x, y, c=shades, norm=norm, **style), ax=ax)
    else:
        labels = pd.Categorical(values).remove_unused_categories()
        colours = _palette(len(labels.categories))
        ax.scatter(x, y, c=colours[labels.codes], **style)
        if len(labels.categories) <= _MOST_IN_LEGEND:
            _legend(ax, list(map(label_of, labels.categories)), colours)
    ax.set(xticks=[], yticks=[])
    ax.set_title(color, **_PLAIN)
    return ax


def volcano(
    table: pd.DataFrame, group: Any = None, n_labels: int = 5, ax: Axes | None = None
) -> Axes:
    """Evidence against fold change, for one comparison.

    Parameters
    ----------
    table
        From `differential_expression` with ``mode="change"``.
    group
        The `group1` to show, if the table has several.
    n_labels
        How many of the called genes with the largest change to list, on each side.
    """
    if "lfc_mean" not in table:
        raise ValueError('A volcano plot needs fold changes: use mode="change".')
    groups = list(table.group1.unique())
    if (len(groups) > 1) if group is None else (label_of(group) not in groups):
        raise ValueError(not_found("group", group, groups))
    rows = table if group is None else table[table.group1 == label_of(group)]
    called = rows.filter(like="is_de_fdr").iloc[:, 0].to_numpy()
    evidence = -np.log10(rows.proba_not_de.clip(lower=1e-12))
    ax = _axes(ax, "log2 fold change", "-log10 P(no change), up to 12")
    for chosen, colour, label in ((~called, "0.7", "not called"), (called, "C3", "called")):
        ax.scatter(rows.lfc_mean[chosen], evidence[chosen], 6, colour, linewidths=0, label=label)
    # The strongest genes share the ceiling, so their names are listed rather than placed.
    changes = rows.lfc_mean[called]
    lists = {"left": -changes[changes < 0], "right": changes[changes > 0]}
    for (side, sizes), x in zip(lists.items(), (0.02, 0.98), strict=True):
        names = "\n".join(sizes.nlargest(n_labels).index)
        ax.text(x, 0.02, names, ha=side, va="bottom", size=7, transform=ax.transAxes, **_PLAIN)
    reach = 1.4 * max(rows.lfc_mean.abs().max(), 0.5)
    ax.set(xlim=(-reach, reach), ylim=(-0.3, 1.2 * max(evidence.max(), 2)))
    ax.set_title(rows.comparison.iloc[0], **_PLAIN)
    ax.legend(frameon=False, loc="upper center", ncols=2, fontsize=8, markerscale=2)
    return ax


def predictive_check(model: Any, statistic: str = "mean", ax: Axes | None = None) -> Axes:
    """Each gene's "mean", "variance" or share of "zeros": expected against observed.

    `model` is a trained model, or its `get_gene_checks()`.
    """
    require_choice("statistic", statistic, ("mean", "variance", "zeros"))
    checks, words = _checks(model), "share of zeros" if statistic == "zeros" else statistic
    ax = _axes(ax, f"Observed {words}", f"Expected {words}")
    observed, expected = checks[f"observed_{statistic}"], checks[f"expected_{statistic}"]
    _against_diagonal(ax, observed, expected, logarithmic=statistic != "zeros")
    return ax


def zeros(model: Any, ax: Axes | None = None) -> Axes:
    """Each gene's expected zeros, split by cause. `model` is as in `predictive_check`."""
    checks = _checks(model).query("observed_mean > 0")
    ax = _axes(ax, "Mean count of the gene", "Share of cells with a zero")
    causes = {"sampling": checks.expected_zeros - checks.gate_zeros, "gate": checks.gate_zeros}
    for cause, shares in causes.items():
        ax.scatter(checks.observed_mean, shares, 6, linewidths=0, label=f"from {cause}")
    ax.set_xscale("log")
    ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, markerscale=2)
    return ax


def library(model: Any, indices: Any = None, ax: Axes | None = None) -> Axes:
    """The library of the model's cells, or of those at `indices`, against their total counts."""
    ax = _axes(ax, "Total count", "Library")
    libraries = model.get_latent_library_size(indices=indices)[:, 0]
    _against_diagonal(ax, model.get_total_counts(indices=indices), libraries, logarithmic=True)
    return ax


def _axes(ax: Axes | None, x_label: str, y_label: str) -> Axes:
    if ax is None:
        from matplotlib import pyplot  # It picks a screen, which a report has no use for.

        ax = pyplot.subplots(figsize=(5, 4), layout="constrained")[1]
    ax.set(xlabel=x_label, ylabel=y_label)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _checks(model: Any) -> pd.DataFrame:
    return model if isinstance(model, pd.DataFrame) else model.get_gene_checks()


def _against_diagonal(ax: Axes, x: Any, y: Any, logarithmic: bool) -> None:
    if logarithmic:
        x, y = x[x > 0], y[x > 0]
        ax.set(xscale="log", yscale="log")
    ax.scatter(x, y, 6, linewidths=0, alpha=0.6, rasterized=True)
    ax.plot([x.min(), x.max()], [x.min(), x.max()], color="0.3", linewidth=0.8)


def _palette(n: int) -> np.ndarray:
    """`n` colours, and a last one, light grey, for missing values."""
    paired = matplotlib.colormaps["tab20"](np.r_[0:20:2, 1:20:2])
    colours = paired[:n] if n <= 20 else matplotlib.colormaps["turbo"](np.arange(n) * 0.618 % 1)
    return np.vstack([colours, [0.9, 0.9, 0.9, 1]])


def _legend(ax: Axes, names: list[str], colours: np.ndarray) -> None:
    marks = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in colours[:-1]]
    legend = ax.legend(
        marks, ["-"] * len(names), loc="center left", bbox_to_anchor=(1, 0.5), frameon=False,
        fontsize=8, ncols=1 + (len(names) > 18), handletextpad=0, columnspacing=0.5,
    )  # fmt: skip
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name if len(name) <= 24 else f"{name[:23]}…", **_PLAIN)
