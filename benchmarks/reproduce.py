"""Run the experiments of Lopez et al. 2018 beside other methods, and draw the results.

DATA is a folder with the files that docs/benchmarks.md lists. The older methods get environments
of their own, through micromamba, and edgeR needs R; --without leaves out any that you lack.
Each result is kept in the output folder, so a second run does only what is missing. After changing
the code, delete `fits/jaxscvi` and `fits/Paper's model` there.
"""

from pathlib import Path

import harness
import pandas as pd
from reproduction import experiments, figures, gene_tests, rivals, scaling
from reproduction.fits import Fits

PARTS = [*experiments.COMPARISONS, "ablations", "pictures", "scaling"]
OPTIONAL = [*rivals.ENVIRONMENTS, *gene_tests.TESTS]

parser = harness.parser(__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--without", nargs="+", choices=OPTIONAL, default=[])
parser.add_argument("--seconds", type=int, default=120, help="the limit of each run in scaling")
args = parser.parse_args()
fits = Fits(args)


def write(name: str, table: pd.DataFrame, shown: pd.DataFrame) -> None:
    table.to_csv(fits.folder / f"{name}.csv", index=False)
    print(f"\n{shown.round(3).to_string(na_rep='')}")


if chosen := [run for name, run in experiments.COMPARISONS.items() if name in args.only]:
    scores = pd.DataFrame([row for run in chosen for row in run(fits)], columns=experiments.COLUMNS)
    scores = scores.astype({"value": float})
    write("scores", scores, experiments.standings(scores))
    figures.scores(scores, fits.folder)
if "ablations" in args.only:
    variants = pd.DataFrame(experiments.ablations(fits), columns=experiments.COLUMNS)
    variants = variants.astype({"value": float})
    write("ablations", variants, variants.pivot_table("value", "method", "measure", sort=False))
if "pictures" in args.only:
    figures.embeddings(fits)
    figures.checks(fits)
if "scaling" in args.only:
    times = scaling.times(fits)
    write("scaling", times, times.set_index(["method", "cells"]))
    figures.scaling(times, fits.folder)
print(f"\n{harness.hardware()}. Wrote {fits.folder}")
