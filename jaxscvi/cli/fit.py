"""`jaxscvi fit` and `jaxscvi demo`."""

import argparse
import contextlib
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from jaxscvi import datasets
from jaxscvi.cli import antibodies, folder, steps
from jaxscvi.cli.arguments import parser
from jaxscvi.cli.read.inputs import Inputs
from jaxscvi.data import analysis
from jaxscvi.data.checks import genes_to_model
from jaxscvi.data.columns import column, read_labels
from jaxscvi.data.features import is_gene
from jaxscvi.data.fields import Fields
from jaxscvi.data.files import Source
from jaxscvi.data.joining import with_numbered_batches_apart
from jaxscvi.data.labels import learn_labels
from jaxscvi.de.design import Untestable
from jaxscvi.external.solo import LEAST_CELLS, SOLO
from jaxscvi.model import SCANVI, SCVI, TOTALVI
from jaxscvi.model.base import BaseModel
from jaxscvi.report import page
from jaxscvi.support import drafts
from jaxscvi.support.messages import logger, require_whole

_NAMES = (folder.MODEL, folder.RESULT, "markers.csv", folder.REPORT)
_MOST_GENES, _VARIABLE_GENES, _MOST_HELD_OUT = 4000, 2000, 5000


def fit(arguments: argparse.Namespace) -> None:
    """From files of counts to a model, results and a report."""
    with folder.claim(arguments, _NAMES) as results:
        inputs, rows = steps.read_inputs(arguments, arguments.layer, arguments.batch_key)
        _run(inputs, rows, arguments, results.path)


def demo(arguments: argparse.Namespace) -> None:
    """`fit` on the built-in cells."""
    output = arguments.output or drafts.unused("jaxscvi-demo")
    if any(output.glob("[!.]*")):
        raise FileExistsError(f"{output} is not empty. Choose another folder with -o.")
    adata = datasets.pbmc()
    logger.info("Fitting %d blood cells by %d genes (Zheng et al. 2017).", *adata.shape)
    settings = parser().parse_args(["fit", "built-in", f"--output={output}", "--groupby=cell_type"])
    settings.command_line = arguments.command_line
    inputs = Inputs(adata, pd.Categorical(["built-in"] * adata.n_obs), None)
    with folder.claim(settings, _NAMES) as results:
        markers = _run(inputs, np.arange(adata.n_obs), settings, results.path)
    print("Top genes of each cell type:")
    for cell_type, genes in page.top_markers(markers, 5).items():
        print(f"  {cell_type:30}{' '.join(genes)}")


def _run(
    inputs: Inputs, rows: np.ndarray, arguments: argparse.Namespace, draft: Path
) -> pd.DataFrame:
    """Fit the cells at `rows`, write every result into `draft`, and return the markers."""
    start = time.perf_counter()
    require_whole("--seed", arguments.seed, 0)
    batch_key = _batch_key(inputs, arguments.batch_key)
    obs = inputs.adata.obs.iloc[rows]
    if batch_key is not None:
        read_labels(obs, batch_key)
    if arguments.groupby not in (None, "leiden"):
        column(obs, arguments.groupby)
    if arguments.labels_key is not None:
        fields = Fields(labels_key=arguments.labels_key, unlabeled_category=arguments.unlabeled)
        learn_labels(obs, fields)
    _check_doublet_options(obs, arguments)
    if arguments.proteins:
        if arguments.labels_key is not None:
            raise ValueError("--labels-key trains a model of RNA alone, so takes no --proteins.")
        inputs.for_model_obsm = antibodies.find(inputs, rows)
        if not inputs.for_model_obsm:
            raise ValueError("--proteins found no Antibody Capture, and no obsm['protein'].")

    genes = _genes(inputs, rows, batch_key, arguments.n_genes, arguments.seed)
    protein_key = next(iter(inputs.for_model_obsm), None)
    model = _trained(inputs.for_model(genes, rows), batch_key, protein_key, arguments)
    try:
        steps.write_model(model, draft / folder.MODEL)
        doublets = None
        if arguments.doublets:
            doublets = _doublets(inputs, rows, model, arguments.lane_key)
        markers = _write_results(inputs, rows, model, arguments, draft, doublets)
    except Exception as error:
        error.add_note(f"{arguments.output} is as it was.")
        _rescue(model, error)
        raise
    seconds = time.perf_counter() - start
    logger.info("Done in %.0f s. %s holds %s.", seconds, arguments.output, ", ".join(_NAMES))
    return markers


def _rescue(model: BaseModel, error: Exception) -> None:
    """Keep a model whose results failed, outside the folder, which holds only whole runs."""
    with contextlib.suppress(OSError):
        path = Path(tempfile.gettempdir()) / f"jaxscvi-model-{uuid.uuid4().hex[:8]}"
        model.save(path)
        error.add_note(f"The trained model is safe in {path}.")


def _batch_key(inputs: Inputs, asked: str | None) -> str | None:
    obs = inputs.adata.obs
    labels, namesakes = with_numbered_batches_apart(obs, asked, inputs.origin)
    if namesakes:
        steps.add_column(obs, str(asked), labels)
    if len(inputs.origin.categories) > 1:
        name = "input" if "batch" in obs or asked not in (None, "batch") else "batch"
        kept = steps.add_column(obs, name, inputs.origin)
        if asked is None:
            logger.info("Each input is a batch, in the column %r.", name)
        return kept if asked == name else asked or name
    return asked


def _check_doublet_options(obs: pd.DataFrame, arguments: argparse.Namespace) -> None:
    if arguments.lane_key is not None:
        if not arguments.doublets:
            raise ValueError("--lane-key goes with --doublets.")
        read_labels(obs, arguments.lane_key)
    if arguments.doublets and len(obs) < LEAST_CELLS:
        raise ValueError(
            f"--doublets needs at least {LEAST_CELLS} cells, and there are {len(obs)}."
        )


def _doublets(
    inputs: Inputs, rows: np.ndarray, model: BaseModel, lane_key: str | None
) -> np.ndarray:
    """Mark them in the inputs' `obs`, and return the mask of the cells that are called."""
    logger.info("Looking for doublets.")
    if lane_key is None and len(inputs.origin.categories) > 1:
        model.adata.obs[lane_key := "input of this run"] = inputs.origin[rows]
    solo, obs = SOLO.from_scvi_model(model, lane_key=lane_key), inputs.adata.obs
    solo.train()
    chance, calls = solo.predict()["doublet"].to_numpy(), pd.Categorical(solo.predict(soft=False))
    steps.add_column(obs, "doublet_probability", steps.in_all_rows(chance, rows, len(obs)))
    steps.add_column(obs, "doublet", steps.in_all_rows(calls, rows, len(obs)))
    return calls == "doublet"


def _genes(
    inputs: Inputs, rows: np.ndarray, batch_key: str | None, n_genes: int | None, seed: int
) -> np.ndarray:
    """The positions of the genes to train on."""
    adata = inputs.adata
    genes = np.flatnonzero(genes_to_model(adata))
    if len(genes) > (n_genes or _MOST_GENES):
        if inputs.matrices:
            rows = rows[analysis.sample_of(len(rows), analysis.MOST_CELLS, seed)]
        counts = sparse.vstack(list(inputs.blocks(rows, "Choosing genes")), format="csr")
        counts = sparse.csr_matrix(counts[:, genes], dtype=np.float32)
        counts.data[~np.isfinite(counts.data)] = 0  # The model will refuse them, with their place.
        batches = None if batch_key is None else adata.obs[batch_key].iloc[rows]
        sample = AnnData(counts, var=pd.DataFrame(index=adata.var_names[genes]))
        variable = analysis.variable_genes(sample, batches, n_genes or _VARIABLE_GENES)
        genes = adata.var_names.get_indexer(variable)
        logger.info("Training on %s highly variable genes.", f"{len(genes):,}")
    steps.add_column(adata.var, "highly_variable", np.isin(np.arange(adata.n_vars), genes))
    return genes


def _trained(
    cells: Source, batch_key: str | None, protein_key: str | None, arguments: argparse.Namespace
) -> BaseModel:
    data = {"layer": arguments.layer, "check_counts": not arguments.no_check_counts}
    chosen = {name: getattr(arguments, name) for name in ("preset", "n_latent", "seed")}
    kind = TOTALVI if protein_key else SCVI
    if protein_key:
        TOTALVI.setup_anndata(cells, protein_key, **data)
    model: Any = kind(cells, batch_key=batch_key, **chosen, **data)
    n_cells = np.count_nonzero(model.get_total_counts())
    if n_cells < 3:
        raise ValueError(f"Only {n_cells} cell(s) have counts, and a fit needs at least 3.")
    held_out = min(0.1, _MOST_HELD_OUT / n_cells)
    logger.info("%.2g%% of the cells are held out of training, to check the fit.", 100 * held_out)
    options = {name: getattr(arguments, name) for name in ("max_epochs", "n_epochs")}
    options["train_size"] = 1 - held_out
    steps.train(model, **options)
    if arguments.labels_key is not None:
        model = SCANVI.from_scvi_model(model, arguments.unlabeled, arguments.labels_key)
        steps.train(model, **options)
    return model


def _write_results(
    inputs: Inputs,
    rows: np.ndarray,
    model: BaseModel,
    arguments: argparse.Namespace,
    draft: Path,
    doublets: np.ndarray | None,
) -> pd.DataFrame:
    adata, z = inputs.adata, np.asarray(model.get_latent_representation())
    logger.info("Laying out and clustering the cells.")
    umap, clusters = analysis.layout(z, model.get_total_counts() > 0, arguments.seed)
    of_all = steps.in_all_rows(clusters, rows, adata.n_obs)
    if len(rows) < adata.n_obs:
        of_all = of_all.add_categories("empty droplet").fillna("empty droplet")
    steps.add_column(adata.obs, "leiden", of_all)
    adata.uns.pop("leiden_colors", None)
    embeddings = {"X_scVI": z, "X_umap": umap} | steps.protein_results(model)
    steps.write_result(inputs, rows, arguments, draft / folder.RESULT, **embeddings)

    groupby = arguments.groupby
    if is_clustered := groupby is None or groupby not in model.adata.obs:
        # The model's batches or labels may be in an earlier column of that name.
        groupby = "leiden" if "leiden" not in model.adata.obs else "leiden of this run"
        model.adata.obs[groupby] = clusters
    every_gene = model.adata
    if len(genes := np.flatnonzero(is_gene(adata.var))) > len(model.schema.genes):
        every_gene = inputs.for_model(genes, rows)
        every_gene.obs = model.adata.obs
    markers = _markers(model, every_gene, groupby)
    steps.write_table(markers, draft / "markers.csv", "gene")

    settings = {"command": arguments.command_line, "epochs": len(model.history["elbo_train"])}
    n_droplets = None if arguments.keep_droplets else adata.n_obs - len(rows)
    run = page.Run(umap, markers, settings, n_droplets, is_clustered, doublets)
    for finding in page.write(model, draft / folder.REPORT, groupby, run=run):
        if finding.ok is False:
            logger.warning("%s: %s", finding.topic, finding.text)
    return markers


def _markers(model: BaseModel, every_gene: Source, groupby: str) -> pd.DataFrame:
    """Each group against the rest, on the genes of `every_gene` if their sums fit in memory."""
    labels = read_labels(model.adata.obs, groupby, allow_missing=True)
    groups = set(labels[model.get_total_counts() > 0].dropna())
    asked: dict[str, Any] = {
        "groupby": groupby,
        "group1": sorted(groups, key=lambda x: (x.isdecimal() * len(x), x)),
    }
    try:
        if len(groups) < 2:
            raise Untestable(f"{groupby!r} has one group only.")
        with contextlib.suppress(MemoryError):
            return model.differential_expression(every_gene, **asked)
        logger.warning("All genes would not fit in memory, so the markers are of the model's.")
        return model.differential_expression(**asked)
    except Untestable as error:
        logger.warning("There are no markers. %s", error)
        return pd.DataFrame(columns=["group1", "group2", "lfc_mean", "proba_de"])
