"""The command's arguments and help."""

import argparse
from pathlib import Path
from typing import Any

from jaxscvi import __version__

_CODES = "Exit codes: 0 done, 1 the run failed, 2 bad arguments or input, 130 interrupted."
_EXAMPLES = {
    "fit": [
        "filtered_feature_bc_matrix.h5 -o results",
        "control/ treated/ --proteins --doublets -o results",
        "atlas.h5ad --layer counts --batch-key donor --labels-key cell_type -o reference",
        "GSE100866.csv.gz --obs cells.csv --groupby cell_type -o results",
    ],
    "embed": ["results/model new_sample.h5 -o embedded"],
    "de": ["results/model results/result.h5ad --groupby leiden --group1 0 --group2 3 -o de"],
    "annotate": ["reference/model new_sample.h5 -o labelled"],
    "demo": ["-o results"],
    "bench": ["--n-genes 2000 20000 --batch-sizes 1024 4096 -o figures.json"],
}


def parser() -> argparse.ArgumentParser:
    """The parser of all the commands."""
    top = argparse.ArgumentParser(
        prog="jaxscvi",
        description="scVI in JAX: from a file of counts to results and a report.",
        epilog=f"Example: jaxscvi fit {_EXAMPLES['fit'][0]}\n{_CODES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> Any:
        examples = "".join(f"  jaxscvi {name} {example}\n" for example in _EXAMPLES[name])
        made = commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose[0].upper()}{purpose[1:]}.",
            epilog=f"examples:\n{examples}\n{_CODES}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name not in ("fit", "demo", "bench"):
            made.add_argument("model", type=Path, help="a model saved by jaxscvi or scvi-tools")
            as_query = "the cells are new batches, whatever their names and counts"
            made.add_argument("--as-query", action="store_true", help=as_query)
        if name not in ("demo", "bench"):
            _add_inputs(made)
        made.add_argument("--debug", action="store_true", help="show the traceback of an error")
        return made.add_argument

    add = command("fit", "train a model; write the embedding, clusters, markers and a report")
    add("--groupby", metavar="K", help="the column to find markers for (default: the clusters)")
    add("--labels-key", metavar="K", help="learn this column's labels too, for jaxscvi annotate")
    add("--unlabeled", metavar="V", default="Unknown", help="its value for no label (Unknown)")
    add("--proteins", action="store_true", help="model the antibodies too, with totalVI")
    add("--doublets", action="store_true", help="mark doublets, with SOLO")
    add("--lane-key", metavar="K", help="the lanes for --doublets (the inputs, or the batches)")
    add("--n-genes", metavar="N", type=_positive, help="variable genes (2000, if over 4000)")
    add("--preset", choices=("integration", "paper"), help="paper is the paper's model")
    add("--n-latent", metavar="N", type=_positive, help="the embedding's size (20)")
    add("--n-epochs", metavar="N", type=_positive, help="by default from the size of the data")
    add("--max-epochs", metavar="N", type=_positive, help="fewer run if more would overfit")
    add("--seed", metavar="N", type=int, default=0, help="fixes every random choice (0)")
    command("embed", "embed cells with a saved model, adapting it to any new batches")
    add = command("de", "test genes between groups of cells with a saved model")
    add("--groupby", metavar="K", required=True, help="the column of the groups")
    add("--group1", metavar="G", nargs="+", help="the groups to test (default: each in turn)")
    add("--group2", metavar="G", nargs="+", help="what to compare them with (default: the rest)")
    add("--sample-key", metavar="K", help="the column of donors, which are then the replicates")
    add("--within", metavar="K", help="the column of cell types, to compare within each")
    add("--covariate-keys", metavar="K", nargs="*", help="columns to allow for (the model's)")
    add("--no-batch-correction", action="store_true", help="count batch effects as differences")
    command("annotate", "label cells with a saved SCANVI model")
    add = command("demo", "fit 700 real blood cells, with no download")
    add("-o", "--output", type=Path, help="a new or empty folder (default: jaxscvi-demo)")
    add = command("bench", "measure this device's speed on simulated cells, and check its results")
    sizes = {"metavar": "N", "type": _positive, "nargs": "+"}
    add("--n-genes", **sizes, default=[2000, 10_000], help="to measure (2000 10000)")
    add("--batch-sizes", **sizes, help="minibatches (128 256, or on an accelerator 256 1024 4096)")
    add("--seconds", metavar="S", type=float, default=2, help="for each measurement (2)")
    add("-o", "--output", metavar="FILE", type=Path, help="JSON (default: jaxscvi-bench.json)")
    add("--overwrite", action="store_true", help="replace FILE")
    return top


def _add_inputs(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    formats = "h5ad, Zarr, 10x .h5, a .mtx file or its folder, or a table; several become batches"
    add("inputs", metavar="INPUT", type=Path, nargs="+", help=formats)
    add("-o", "--output", metavar="DIR", type=Path, required=True, help="the folder of the results")
    add("--overwrite", action="store_true", help="replace earlier results in DIR")
    add("--batch-key", metavar="K", help="the column of the batches")
    add("--layer", metavar="L", help="the layer with the counts (default: X)")
    add("--obs", metavar="TABLE", type=Path, help="cell metadata, joined by barcode")
    add("--genes-in", choices=["rows", "columns"], help="of a table or .mtx (default: by names)")
    add("--genome", metavar="NAME", help="of a 10x file that holds several")
    add("--no-check-counts", action="store_true", help="accept values that look normalised")
    add("--keep-droplets", action="store_true", help="take every barcode as a cell")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)
