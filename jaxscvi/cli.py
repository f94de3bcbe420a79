"""The `jaxscvi` command."""

import argparse
import itertools
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import anndata
import numpy as np

from jaxscvi import __version__, datasets
from jaxscvi.model import SCVI


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line."""
    parser = argparse.ArgumentParser(prog="jaxscvi", description="scVI in JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo_parser = commands.add_parser("demo", help="fit 700 real blood cells, with no download")
    demo_parser.add_argument(
        "-o", "--output", type=Path, help="a new or empty folder (default: jaxscvi-demo)"
    )
    arguments = parser.parse_args(argv)
    try:
        demo(arguments.output or _unused_folder())
    except OSError as error:
        sys.exit(f"jaxscvi: {error}")


def _unused_folder() -> Path:
    names = itertools.chain(["jaxscvi-demo"], (f"jaxscvi-demo-{i}" for i in itertools.count(2)))
    return next(Path(name) for name in names if not Path(name).exists())


def demo(folder: Path) -> None:
    """Fit the built-in cells, print what was found, and write the results into `folder`."""
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty. Choose another folder with -o.")
    adata = datasets.pbmc()
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Fitting {adata.n_obs} blood cells by {adata.n_vars} genes (Zheng et al. 2017).")

    start = time.perf_counter()
    model = SCVI(adata)
    model.train(train_size=0.9)
    adata.obsm["X_scVI"] = model.get_latent_representation()
    print(f"Time: {time.perf_counter() - start:.1f} s to the embedding, compiling included.")
    elbo = -np.ravel(model.history["elbo_validation"])
    print(f"Fit:  held-out ELBO {elbo[-1]:.1f} per cell, from {elbo[0]:.1f} after one epoch.")

    markers = model.differential_expression(groupby="cell_type")
    print("Top genes of each cell type:")
    for cell_type, genes in markers[markers.lfc_mean > 0].groupby("group1", sort=False):
        print(f"  {cell_type:30}{' '.join(genes.nlargest(5, 'lfc_lower').index)}")

    model.save(folder / "model")
    markers.to_csv(folder / "markers.csv", index_label="gene")
    with anndata.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(folder / "result.h5ad")
    print(f"Outputs are in {folder.resolve()}: result.h5ad, markers.csv and model/.")
