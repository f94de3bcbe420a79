"""The report as one HTML file, with its pictures inside it."""

import base64
import io
from collections.abc import Callable
from dataclasses import asdict, replace
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.figure import Figure

from jaxscvi import pl
from jaxscvi.core import recipe
from jaxscvi.data import analysis, droplets
from jaxscvi.data.columns import column
from jaxscvi.data.labels import given_labels
from jaxscvi.report import findings, proteins
from jaxscvi.report.findings import Finding
from jaxscvi.support.versions import versions

_MOST_CELLS = 10_000
_BADGES = {True: ("ok", "Fine"), False: ("bad", "Check"), None: ("none", "Not checked")}
# Even a name that slipped past the escaping could then neither run nor fetch anything.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Run(NamedTuple):
    """What the command has at hand. `n_droplets` were left out, or None if none were looked for.

    `is_clustered` says that the groups are clusters of the embedding, and so cannot test it.
    `doublets` marks the cells that are called as such, if they were looked for.
    """

    umap: np.ndarray
    markers: pd.DataFrame
    settings: dict[str, Any]
    n_droplets: int | None
    is_clustered: bool
    doublets: np.ndarray | None = None


def write(
    model: Any,
    path: Path,
    label_key: str | None = None,
    batch_key: str | None = None,
    run: Run | None = None,
) -> list[Finding]:
    """Check `model` on a sample of its cells."""
    totals, fields = model.get_total_counts(), model.schema.fields
    rows = np.flatnonzero(totals > 0)
    rows = rows[analysis.sample_of(len(rows), _MOST_CELLS)]
    batch_key, label_key = batch_key or fields.batch_key, label_key or fields.labels_key
    keys = [key for key in (batch_key, label_key) if key is not None]
    colours: dict[Any, pd.Series]
    colours = {key: column(model.adata.obs, key).iloc[rows].astype("category") for key in keys}

    try:
        z, variance = model.get_latent_representation(indices=rows, return_dist=True)
    except NotImplementedError:  # NumPyro knows none for a flow, say.
        z, variance = model.get_latent_representation(indices=rows), None
    checks = model.get_gene_checks(indices=rows)
    bad, few = findings.badly_fitted(checks, len(rows)), rows[analysis.sample_of(len(rows), 1000)]
    config, batches = model.vae.config, colours.get(batch_key)
    types_key = fields.labels_key if run and run.is_clustered else label_key
    types = None
    if types_key not in (None, batch_key):
        labels = given_labels(model.adata.obs, replace(fields, labels_key=types_key))
        types = pd.Series(labels[rows])
    density = 1 - checks.observed_zeros.mean()
    useful_epochs = recipe.useful_epochs(len(totals), density, config.n_genes)
    found = [
        *_droplets(model, totals, None if run is None else run.n_droplets),
        findings.convergence(model.history, len(totals)),
        findings.overfitting(model.history, np.inf if config.earlier_levels else useful_epochs),
        findings.mixing(z, batches),
        *findings.own_types(z, batches, types),
        findings.dimensions(z, variance),
        findings.depth(model.vae, model.variables, model.get_cells(indices=few)),
        findings.genes(bad, len(checks)),
    ]
    points = analysis.layout(z, np.ones(len(z), bool), 0)[0] if run is None else run.umap[rows]
    cells = AnnData(totals[rows, None], obsm={"X_umap": points})  # Its one column is the depth.
    by_depth = _plot("Cells by depth.", pl.embedding, cells, "depth")
    if run and run.doublets is not None:
        found.append(findings.doublets(run.doublets, model.adata.obs[label_key]))
        colours["doublet call"] = pd.Series(np.where(run.doublets[rows], "doublet", "singlet"))
    for key, values in colours.items():
        cells.obs[key] = values.array
    embeddings = [*(_plot(f"Cells by {k}.", pl.embedding, cells, k) for k in colours), by_depth]

    by_protein = []
    if model.schema.proteins:
        finding, shown = proteins.check(model, rows)
        found.append(finding)
        cells.obs, caption = shown, "The logarithm of {}'s denoised count.".format
        by_protein = [
            _section("Proteins", *(_plot(caption(k), pl.embedding, cells, k) for k in shown))
        ]

    recorded = ({} if run is None else run.settings) | {"seed": model.seed}
    recorded |= asdict(fields) | asdict(config) | versions()
    sample = f" The checks use {len(rows):,} of the cells." if len(rows) < len(totals) else ""
    body = [
        f"<h1>{type(model).__name__} report</h1>",
        f"<p>{len(totals):,} cells, {config.n_genes:,} genes in the model, "
        f"{config.n_batches:,} batch(es).{sample}</p>",
        _section("Findings", *map(_finding, found), kind="findings"),
        _section("Embedding", *embeddings),
        *by_protein,
        *([] if run is None or run.markers.empty else _markers(run.markers)),
        _section("Fit", *_fit_plots(model, checks, rows)),
        *([_section("Genes that fit worst", _table(bad.head(15)), kind="")] if len(bad) else []),
        _section("Settings and versions", _definitions(recorded), kind=""),
    ]
    style = (files("jaxscvi.report") / "style.css").read_text()
    path.write_text(
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<title>jaxscvi report</title><link rel="icon" href="data:,"><style>{style}</style></head>'
        f"<body><main>{''.join(body)}</main></body></html>",
        encoding="utf-8",
    )
    return found


def _droplets(model: Any, totals: np.ndarray, n_left_out: int | None) -> list[Finding]:
    """A finding if the barcodes were unfiltered, whether or not the model was spared them."""
    if n_left_out is not None:
        return [findings.droplets(len(totals), n_left_out, left_out=True)] if n_left_out else []
    data, n_found = model._require_data().original(), 0
    for rows in pd.Series(totals).groupby(data.covariates.batch).indices.values():
        n_found += droplets.find(rows, totals, data.counts.__getitem__).sum()
    return [findings.droplets(len(totals) - n_found, n_found, left_out=False)] if n_found else []


def _fit_plots(model: Any, checks: pd.DataFrame, rows: np.ndarray) -> list[str]:
    curve = "The loss should level off, and that of held-out cells should not rise."
    on_line = "Each point is a gene, and should lie on the line."
    zeros = "Zeros from sampling few molecules, and those that the gate forces."
    library = "Each point is a cell. Its library should follow its total."
    return [
        *([_plot(curve, pl.training, model)] if model.history else []),
        *(_plot(on_line, pl.predictive_check, checks, s) for s in ("mean", "variance", "zeros")),
        _plot(zeros, pl.zeros, checks),
        _plot(library, pl.library, model, rows),
    ]


def _markers(markers: pd.DataFrame) -> list[str]:
    top = top_markers(markers, 8)
    caption = "Genes of {} against the rest.".format
    plots = [_plot(caption(group), pl.volcano, markers, group) for group in list(top)[:3]]
    listed = _definitions({group: ", ".join(genes) or "none" for group, genes in top.items()})
    order = (
        "<p>These raised genes are seen in at least a tenth of the group's cells, and have the "
        "largest sure fold changes. markers.csv lists every gene, in order of evidence.</p>"
    )
    return [_section("Marker genes", order, listed, kind=""), _section("", *plots)]


def top_markers(markers: pd.DataFrame, n: int) -> dict[str, list[str]]:
    """Each group's `n` called genes with the surest rise, of those in a tenth of its cells."""
    raised = markers.filter(like="is_de_fdr").iloc[:, 0] & (markers.lfc_mean > 0)
    raised &= markers.non_zeros_proportion1 >= 0.1
    return {
        str(group): list(markers[raised & (markers.group1 == group)].nlargest(n, "lfc_lower").index)
        for group in markers.group1.unique()
    }


def _section(title: str, *parts: str, kind: str = "plots") -> str:
    heading = f"<h2>{title}</h2>" if title else ""
    return f'{heading}<div class="{kind}">{"".join(parts)}</div>'


def _finding(finding: Finding) -> str:
    kind, word = _BADGES[finding.ok]
    heading = f"<b>{finding.topic}</b> <span>{word}</span>"
    return f'<p class="{kind}">{heading}<br>{escape(finding.text)}</p>'


def _plot(caption: str, draw: Callable[..., Any], *arguments: Any) -> str:
    figure, image = Figure(figsize=(4.6, 3.5), layout="constrained"), io.BytesIO()
    draw(*arguments, ax=figure.add_subplot())
    figure.savefig(image, format="png", dpi=130, metadata={"Software": None})
    source, caption = base64.b64encode(image.getvalue()).decode(), escape(caption)
    return (
        f'<figure><img alt="{caption}" src="data:image/png;base64,{source}">'
        f"<figcaption>{caption}</figcaption></figure>"
    )


def _table(frame: pd.DataFrame) -> str:
    frame = frame.drop(columns="gate_zeros").rename(columns=lambda name: name.replace("_", " "))
    return f'<div class="wide">{frame.to_html(float_format="{:.3g}".format, border=0)}</div>'


def _definitions(values: dict[str, Any]) -> str:
    shown = {name: value for name, value in values.items() if value not in (None, [], ())}
    rows = (f"<dt>{escape(name)}</dt><dd>{escape(str(x))}</dd>" for name, x in shown.items())
    return f"<dl>{''.join(rows)}</dl>"
