"""Time jaxscvi and scvi-tools on one h5ad file of raw counts, in one sitting.

Writes NAME.json and NAME.png. Each figure comes from a fresh process. The parts are
  default  each library's defaults, from process start to embedding
  outputs  the first call of each output
  warm     jaxscvi's default again, with a warm compile cache
  curve    held-out ELBO against time, with shorter schedules for both
  step     one training step of 128 cells, beside the floor
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import anndata
import harness
import matplotlib.pyplot as plt
import numpy as np
from scipy import sparse

PARTS = ("default", "outputs", "warm", "curve", "step")
PEER_SCHEDULES = {
    "early stopping": {"early_stopping": True, "train_size": 0.9},
    "early stopping, minibatch 1024": {
        "early_stopping": True,
        "train_size": 0.9,
        "batch_size": 1024,
    },
}


def arguments() -> argparse.Namespace:
    parser = harness.parser(__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--batch-key")
    parser.add_argument("--label-key", help="cell types, for neighbour scores and DE")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--repeats",
        type=int,
        default=3,
        help="of the step and of jaxscvi's default; the median counts",
    )
    parser.add_argument("--cells", type=int, help="keep this many cells, at random")
    parser.add_argument("--genes", type=int, help="keep this many genes, at random")
    parser.add_argument("--depth", type=float, help="keep this share of the counts")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--name", help="of the output files (default: the input's)")
    return parser.parse_args()


def prepare(args: argparse.Namespace, path: Path) -> tuple[int, int]:
    adata, rng = anndata.read_h5ad(args.file), np.random.default_rng(0)
    rows, columns = (
        np.sort(rng.permutation(n)[:kept])
        for n, kept in zip(adata.shape, (args.cells, args.genes), strict=True)
    )
    adata = adata[rows, columns].copy()
    adata.X = sparse.csr_matrix(adata.X, dtype=np.float32)
    if args.depth:
        adata.X.data[:] = rng.binomial(adata.X.data.astype(int), args.depth)
        adata.X.eliminate_zeros()
    adata = adata[adata.X.getnnz(axis=1) > 0].copy()
    harness.write(adata, path)
    return adata.shape


def measure(args: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    results: dict[str, Any] = {
        "file": args.file.name,
        "shape": prepare(args, scratch / "cells.h5ad"),
    }
    results["hardware"] = harness.hardware()
    libraries = ["jaxscvi"] if args.no_peer else ["jaxscvi", "scvi"]

    def run(library: str, task: str = "fit", cached: bool = False, **train: Any) -> dict:
        print(f"{library} {task} {train or ''}", file=sys.stderr)
        job = {
            "library": library,
            "task": task,
            "file": str(scratch / "cells.h5ad"),
            "train": train,
        }
        job |= {
            "batch_key": args.batch_key,
            "label_key": args.label_key,
            "seed": args.seed,
        }
        cache = {
            "JAX_ENABLE_COMPILATION_CACHE": str(cached),
            "JAX_COMPILATION_CACHE_DIR": str(scratch / "cache"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        return harness.run_worker(args, job, cache)

    def median_run() -> dict:
        runs = sorted((run("jaxscvi") for _ in range(args.repeats)), key=lambda r: r["seconds"])
        return runs[len(runs) // 2] | {"all_seconds": [r["seconds"] for r in runs]}

    if "warm" in args.parts:
        run("jaxscvi", cached=True)
        results["warm"] = run("jaxscvi", cached=True)
    if "outputs" in args.parts:
        results["outputs"] = {library: run(library, "first_calls") for library in libraries}
    if "step" in args.parts:
        # The libraries take turns, so that a slow spell of the machine hits both.
        rounds = [
            {library: run(library, "step") for library in libraries} for _ in range(args.repeats)
        ]
        results["step"] = {
            library: sorted((r[library] for r in rounds), key=lambda r: r["step_ms"])[
                len(rounds) // 2
            ]
            for library in libraries
        }
        results["step_rounds_ms"] = [{name: r[name]["step_ms"] for name in r} for r in rounds]
    if {"default", "curve"} & set(args.parts):
        results["default"] = {"jaxscvi": median_run()}
        if not args.no_peer:
            results["default"]["scvi"] = run("scvi")
    if "curve" in args.parts:
        epochs = results["default"]["jaxscvi"]["epochs"]
        results["shorter"] = [run("jaxscvi", max_epochs=max(1, epochs // k)) for k in (8, 3)]
        if not args.no_peer:
            results["peer_schedules"] = {
                name: run("scvi", **train) for name, train in PEER_SCHEDULES.items()
            }
    return results


def ratios(results: dict[str, Any]) -> dict[str, float]:
    """scvi-tools' cost over ours."""
    found = {}
    for part in ("default", "outputs", "step"):
        ours, peer = (results.get(part, {}).get(library, {}) for library in ("jaxscvi", "scvi"))
        found |= {
            k: round(peer[k] / ours[k], 1)
            for k in ours
            if k in peer and k.endswith(("seconds", "_ms", "_mib"))
        }
    return found


def plot(results: dict[str, Any], path: Path) -> None:
    panels = [part for part in ("default", "step") if part in results]
    figure, axes = plt.subplot_mosaic(
        [panels], figsize=(5.5 * len(panels), 4.4), layout="constrained"
    )
    if "default" in results:
        ax, default = axes["default"], results["default"]
        ours = [
            (run["seconds"], run["elbo"])
            for run in [*results.get("shorter", []), default["jaxscvi"]]
        ]
        ax.plot(*zip(*ours, strict=True), "o-", label="jaxscvi (last point: default)")
        peers = {"default": default["scvi"]} if "scvi" in default else {}
        for name, run in (peers | results.get("peer_schedules", {})).items():
            ax.plot(
                *zip(*run["curve"], (run["seconds"], run["elbo"]), strict=True),
                ".-",
                label=f"scvi-tools, {name}",
            )
        ax.set(xscale="log", xlabel="Seconds from process start", ylabel="Held-out ELBO per cell")
        best = max(elbo for _, elbo in ours)
        ax.set_ylim(best * 1.1, best * 0.99)
        figure.legend(loc="outside lower left", ncols=2, fontsize=8)
    if "step" in results:
        ours, peer = results["step"]["jaxscvi"], results["step"].get("scvi", {})
        bars = {
            "floor": ours["floor_ms"],
            "jaxscvi": ours["step_ms"],
            "jaxscvi,\nown loop": ours["own_loop_ms"],
            "scvi-tools,\nmodule alone": peer.get("without_lightning_ms"),
            "scvi-tools": peer.get("step_ms"),
        }
        bars = {name: value for name, value in bars.items() if value}
        axes["step"].bar_label(axes["step"].bar(list(bars), list(bars.values())), fmt="%.1f")
        axes["step"].set(ylabel="Milliseconds a step of 128 cells")
        axes["step"].margins(y=0.1)
    n_cells, n_genes = results["shape"]
    figure.suptitle(
        f"{results['file']}, {n_cells:,} cells by {n_genes:,} genes\n{results['hardware']}",
        fontsize=10,
    )
    figure.savefig(path, dpi=100)


def main() -> None:
    args = arguments()
    with tempfile.TemporaryDirectory() as scratch:
        results = measure(args, Path(scratch))
    results["ratios"] = ratios(results)
    args.out.mkdir(parents=True, exist_ok=True)
    name = args.name or args.file.stem
    (args.out / f"{name}.json").write_text(json.dumps(results, indent=1))
    if results.keys() & {"default", "step"}:
        plot(results, args.out / f"{name}.png")
    print(f"scvi-tools over jaxscvi: {results['ratios']}\nWrote {args.out / name}.json")


if __name__ == "__main__":
    main()
