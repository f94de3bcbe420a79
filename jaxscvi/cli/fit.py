"""`jaxscvi fit` and `jaxscvi demo`."""

import argparse
import itertools
import logging
import time
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from jaxscvi import analysis, datasets
from jaxscvi.cli import steps
from jaxscvi.cli.arguments import parser
from jaxscvi.data.columns import column, read_labels
from jaxscvi.data.fields import Fields
from jaxscvi.data.labels import learn_labels
from jaxscvi.messages import require_whole, some
from jaxscvi.model import SCANVI, SCVI
from jaxscvi.read.inputs import Inputs
from jaxscvi.report import page

logger = logging.getLogger("jaxscvi")
RESULTS = ("result.h5ad", "markers.csv", "report.html")
_MOST_GENES, _VARIABLE_GENES, _MOST_HELD_OUT = 4000, 2000, 5000


def fit(arguments: argparse.Namespace) -> None:
    """From files of counts to a model, results and a report."""
    steps.check_folder(arguments, ["model", *RESULTS])
    _run(steps.read_inputs(arguments, arguments.layer), arguments)


def demo(arguments: argparse.Namespace) -> None:
    """`fit` on the built-in cells."""
    names = itertools.chain(["jaxscvi-demo"], (f"jaxscvi-demo-{i}" for i in itertools.count(2)))
    folder = arguments.output or next(Path(name) for name in names if not Path(name).exists())
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty. Choose another folder with -o.")
    adata = datasets.pbmc()
    logger.info("Fitting %d blood cells by %d genes (Zheng et al. 2017).", *adata.shape)
    settings = parser().parse_args(["fit", "built-in", f"--output={folder}", "--groupby=cell_type"])
    settings.command_line = arguments.command_line
    origin = pd.Categorical(["built-in"] * adata.n_obs)
    markers = _run(Inputs(adata, adata.var_names, origin, None), settings)
    print("Top genes of each cell type:")
    for cell_type, genes in page.top_markers(markers, 5).items():
        print(f"  {cell_type:30}{' '.join(genes)}")


def _run(inputs: Inputs, arguments: argparse.Namespace) -> pd.DataFrame:
    start, folder, obs = time.perf_counter(), arguments.output, inputs.adata.obs
    require_whole("--seed", arguments.seed, 0)
    batch_key = _batch_key(inputs, arguments.batch_key)
    if arguments.groupby not in (None, "leiden"):
        column(obs, arguments.groupby)
    if arguments.labels_key is not None:
        learn_labels(
            obs, Fields(labels_key=arguments.labels_key, unlabeled_category=arguments.unlabeled)
        )
    folder.mkdir(parents=True, exist_ok=True)

    genes = _genes(inputs, batch_key, arguments.n_genes, arguments.seed)
    model = _trained(inputs, genes, batch_key, arguments)
    model.save(folder / "model", overwrite=True)
    for name in RESULTS:  # Earlier results must not outlive their model.
        (folder / name).unlink(missing_ok=True)
    try:
        markers = _write_results(inputs, model, arguments)
    except Exception as error:
        error.add_note(f"The trained model is safe in {folder / 'model'}.")
        raise
    seconds = time.perf_counter() - start
    logger.info("Done in %.0f s. %s holds model/, %s.", seconds, folder, ", ".join(RESULTS))
    return markers


def _batch_key(inputs: Inputs, asked: str | None) -> str | None:
    obs = inputs.adata.obs
    if len(inputs.origin.categories) > 1:
        name = "input" if "batch" in obs or asked not in (None, "batch") else "batch"
        steps.add_column(obs, name, inputs.origin)
        if asked is None:
            logger.info("Each input is a batch, in the column %r.", name)
        asked = asked or name
    if asked is not None:
        read_labels(obs, asked)
    return asked


def _genes(inputs: Inputs, batch_key: str | None, n_genes: int | None, seed: int) -> pd.Index:
    adata, genes = inputs.adata, inputs.shared_genes
    if len(genes) > (n_genes or _MOST_GENES):
        rows = analysis.sample_of(
            adata.n_obs, analysis.MOST_CELLS if inputs.matrices else adata.n_obs, seed
        )
        counts = sparse.vstack(list(inputs.blocks(rows, "Choosing genes")), format="csr")
        counts = sparse.csr_matrix(counts[:, adata.var_names.get_indexer(genes)], dtype=np.float32)
        counts.data[~np.isfinite(counts.data)] = 0  # The model will refuse them, with their place.
        batches = None if batch_key is None else adata.obs[batch_key].iloc[rows]
        sample = AnnData(counts, var=pd.DataFrame(index=genes))
        genes = analysis.variable_genes(sample, batches, n_genes or _VARIABLE_GENES)
        logger.info("Training on %s highly variable genes.", f"{len(genes):,}")
    steps.add_column(adata.var, "highly_variable", adata.var_names.isin(genes))
    return genes


def _trained(
    inputs: Inputs, genes: pd.Index, batch_key: str | None, arguments: argparse.Namespace
) -> SCVI:
    model = SCVI(
        inputs.for_model(genes),
        layer=inputs.layer,
        batch_key=batch_key,
        check_counts=not arguments.no_check_counts,
        n_latent=arguments.n_latent,
        seed=arguments.seed,
    )
    n_cells = np.count_nonzero(model.get_total_counts())
    if n_cells < 3:
        raise ValueError(f"Only {n_cells} cell(s) have counts, and a fit needs at least 3.")
    held_out = min(0.1, _MOST_HELD_OUT / n_cells)
    logger.info("%.2g%% of the cells are held out of training, to check the fit.", 100 * held_out)
    options = {"max_epochs": arguments.max_epochs, "train_size": 1 - held_out}
    steps.train(model, **options)
    if arguments.labels_key is not None:
        model = SCANVI.from_scvi_model(model, arguments.unlabeled, arguments.labels_key)
        steps.train(model, **options)
    return model


def _write_results(inputs: Inputs, model: SCVI, arguments: argparse.Namespace) -> pd.DataFrame:
    adata, folder = inputs.adata, arguments.output
    z = np.asarray(model.get_latent_representation())
    logger.info("Laying out and clustering the cells.")
    umap, clusters = analysis.layout(z, model.get_total_counts() > 0, arguments.seed)
    kept = steps.add_column(adata.obs, "leiden", clusters)
    adata.uns.pop("leiden_colors", None)
    groupby = kept if arguments.groupby == "leiden" else arguments.groupby or "leiden"
    model.adata.obs[groupby] = adata.obs[groupby].array
    steps.write_result(inputs, arguments, X_scVI=z, X_umap=umap)

    settings = {"command": arguments.command_line, "epochs": len(model.history["elbo_train"])}
    markers = _markers(model, groupby)
    steps.write_table(markers, folder / "markers.csv", "gene")

    path = folder / "report.html"
    for finding in page.write(model, path, groupby, umap=umap, markers=markers, settings=settings):
        if finding.ok is False:
            logger.warning("%s: %s", finding.topic, finding.text)
    return markers


def _markers(model: SCVI, groupby: str) -> pd.DataFrame:
    """Each group against the rest, but for groups that share no batch with another."""
    labels = read_labels(model.adata.obs, groupby, allow_missing=True)
    batch_key = model.schema.fields.batch_key
    batches = 0 if batch_key is None else model.adata.obs[batch_key].array
    cells = pd.DataFrame({"group": labels, "batch": batches})[model.get_total_counts() > 0]
    pairs = cells.dropna().drop_duplicates()
    comparable = set(pairs.group[pairs.batch.duplicated(keep=False)])
    if pairs.group.nunique() < 2:
        logger.warning("There are no markers, as %r has one group only.", groupby)
    elif alone := sorted(set(pairs.group) - comparable):
        logger.warning(
            "There are no markers for %s: no other group of %r is in the same batch. To test "
            "anyway, use jaxscvi de with --sample-key or --no-batch-correction.",
            some(alone),
            groupby,
        )
    groups = sorted(comparable, key=lambda name: (len(name) if name.isdecimal() else 0, name))
    if not groups:
        return pd.DataFrame(columns=["group1", "group2", "lfc_mean", "proba_de"])
    return model.differential_expression(groupby=groupby, group1=groups)
