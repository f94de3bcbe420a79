"""Time whole runs from process start, in turns with another release of jaxscvi or with Harmony.

    python benchmarks/cold.py pbmc.h5ad --batch-key batch --release .venv-0.2.1 --harmony

The tasks are
  fit         train on nine cells in ten and embed all; the ELBO is that of the tenth
  predictive  one epoch, then five posterior predictive samples
  command     jaxscvi fit
"""

import argparse
import sys
from pathlib import Path

import harness
import pandas as pd

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("file", type=Path)
parser.add_argument("--batch-key")
parser.add_argument("--task", choices=("fit", "predictive", "command"), default="fit")
parser.add_argument("--release", type=Path, help="an environment with another jaxscvi")
parser.add_argument("--harmony", nargs="*", help="with these PCA solvers (both); needs harmonypy")
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()

ours = {"library": "jaxscvi", "task": args.task, "file": args.file, "batch_key": args.batch_key}
ours |= {"python": sys.executable, "train": {}}
jobs = {"jaxscvi": ours}
if args.release:
    jobs[args.release.name] = ours | {"python": args.release / "bin" / "python"}
if args.harmony is not None:
    for solver in args.harmony or ("arpack", "covariance_eigh"):
        jobs[f"Harmony, {solver}"] = ours | {"task": "harmony", "solver": solver}

runs = pd.DataFrame(
    {"name": name, "seed": seed} | harness.run_worker(args, job | {"seed": seed})
    for seed in range(args.rounds)
    for name, job in jobs.items()
)
runs["times_ours"] = runs.seconds / runs.groupby("seed").seconds.transform("first")
table = runs.groupby("name", sort=False).median(numeric_only=True).drop(columns="seed")
print(f"{harness.hardware()}; medians of {args.rounds} rounds")
print(table.round(2).to_string(na_rep=""))
