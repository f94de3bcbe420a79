"""Time every public call on a file of counts and on a tenth of its cells, and list the worst first.

    python benchmarks/calls.py pbmc.h5ad

The file needs the columns "batch" and "cell_type". A call's first time includes compiling. Growth
is the ratio of its times on the two sizes: 10 if it follows the cells, and 1 if it ignores them.
Programs are those that it compiled for another number of cells.
"""

import argparse
import contextlib
import io
import itertools
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import harness
import jax
import numpy as np
import pandas as pd

from jaxscvi import SCANVI, SCVI, cli, metrics

QUIET, TEN_CELLS = {"enable_progress_bar": False}, np.arange(10)
GETTERS = (
    "get_latent_representation", "get_latent_library_size", "get_normalized_expression",
    "get_imputed_means", "get_likelihood_parameters", "get_zero_probabilities", "get_gene_checks",
    "get_novelty", "get_total_counts", "get_cells", "get_elbo", "posterior_predictive_sample",
)  # fmt: skip


def calls(adata: anndata.AnnData, trained: SCVI, labeller: SCANVI, folder: Path) -> dict[str, Any]:
    model = SCVI.from_contents(trained.contents, adata)
    z, obs, gene = model.get_latent_representation(), adata.obs, adata.var_names[0]
    obs["sample"] = (np.arange(adata.n_obs) % (adata.n_obs // 50)).astype(str)
    obs["side"] = np.random.default_rng(0).choice(["a", "b"], adata.n_obs)
    query = adata.copy()
    query.obs["batch"] = "new"
    proteins = adata.X[:, np.argsort(np.ravel(adata.X.sum(axis=0)))[-20:]].toarray()
    file, saved = harness.write(adata, folder / "cells.h5ad"), folder / "model"
    labeller.save(saved)
    outputs = (folder / f"out{i}" for i in itertools.count())

    def command(*words: Any) -> Callable[[], None]:
        return lambda: cli.main([*map(str, words), "-o", str(next(outputs))])

    de, embed = model.differential_expression, trained.get_latent_representation
    sides = {"groupby": "side", "group1": "a"}
    few = {"indices": TEN_CELLS, "gene_list": gene, "n_samples": 1000}
    shares = partial(model.get_normalized_expression, return_mean=False)
    return {name: getattr(model, name) for name in GETTERS} | {
        "SCVI": partial(SCVI, adata, batch_key="batch"),
        "train": lambda: SCVI(adata, batch_key="batch").train(**QUIET),
        "from_scvi_model": partial(SCANVI.from_scvi_model, model, "Unknown", "cell_type"),
        "load_query_data, train": lambda: SCVI.load_query_data(query, trained).train(**QUIET),
        "predict": partial(labeller.predict, adata),
        "save": lambda: model.save(next(outputs)),
        "load": partial(SCANVI.load, saved, adata),
        "report": lambda: model.report(next(outputs), "cell_type"),
        "write_normalized_expression": lambda: model.write_normalized_expression(
            next(outputs).with_suffix(".h5ad")
        ),
        "get_marginal_ll, 20 draws": partial(model.get_marginal_ll, n_mc_samples=20),
        "prior_predictive_sample": partial(model.prior_predictive_sample, adata.n_obs),
        "10 cells: embedding, given adata": partial(embed, adata, TEN_CELLS),
        "10 cells: get_marginal_ll": partial(model.get_marginal_ll, indices=TEN_CELLS),
        "10 cells: 1,000 counts of a gene": partial(model.posterior_predictive_sample, **few),
        "10 cells: 1,000 shares of a gene": partial(shares, **few),
        "DE of all types": partial(de, groupby="cell_type"),
        "DE, vanilla": partial(de, **sides, mode="vanilla"),
        "DE, paired samples of 50 cells": partial(de, **sides, sample_key="sample"),
        "metrics.corrupt": partial(metrics.corrupt, adata),
        "metrics.silhouette": partial(metrics.silhouette, z, obs.cell_type),
        "metrics.clustering_scores": partial(metrics.clustering_scores, z, obs.cell_type),
        "metrics.batch_mixing_entropy": partial(metrics.batch_mixing_entropy, z, obs.batch),
        "metrics.protein_enrichment": partial(metrics.protein_enrichment, z, proteins),
        "jaxscvi fit": command("fit", file, "--batch-key", "batch"),
        "jaxscvi embed": command("embed", saved, file),
        "jaxscvi annotate": command("annotate", saved, file),
        "jaxscvi de": command("de", saved, file, "--groupby", "cell_type"),
    }  # fmt: skip


def resampled(adata: anndata.AnnData, n_cells: int) -> anndata.AnnData:
    rows = np.resize(np.random.default_rng(0).permutation(adata.n_obs), n_cells)
    return anndata.AnnData(adata.X[rows], adata.obs.iloc[rows].reset_index(drop=True), adata.var)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--cells", type=int, help="of the larger size, by resampling")
    parser.add_argument("--only", nargs="+", default=[""], help="words in the names of calls")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append(event.endswith("backend_compile_duration"))
    )

    def measure(call: Callable[[], Any]) -> tuple[float, int]:
        start, before = time.perf_counter(), sum(compiled)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            call()
        return time.perf_counter() - start, sum(compiled) - before

    adata = anndata.read_h5ad(args.file)
    trained = SCVI(adata, batch_key="batch")
    trained.train(**QUIET)
    labeller = SCANVI.from_scvi_model(trained, "Unknown", "cell_type")
    labeller.train(1, **QUIET)
    n_cells, rows = args.cells or adata.n_obs, {}
    with tempfile.TemporaryDirectory() as folder:
        small, large = (
            calls(resampled(adata, n), trained, labeller, Path(folder, str(n)))
            for n in (n_cells // 10, n_cells)
        )
        for name in small:
            if any(word in name for word in args.only):
                (first, _), (again, _), (longer, n_programs) = map(
                    measure, (small[name], small[name], large[name])
                )
                rows[name] = (first, again, longer, longer / again, n_programs)
    sizes = (f"{n:,} cells" for n in (n_cells // 10, n_cells))
    table = pd.DataFrame.from_dict(rows, "index", columns=["First", *sizes, "Growth", "Programs"])
    print(table.sort_values(table.columns[2], ascending=False).round(2).to_string())


if __name__ == "__main__":
    main()
