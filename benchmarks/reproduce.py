"""Run the experiments of Lopez et al. 2018, and write one table and its figures.

DATA is a folder with the files that docs/reproduction.md lists. Each fit is kept in the output
folder, so a second run does only what is missing: delete `fits/jaxscvi` after changing the code.
"""

from pathlib import Path

import harness
import pandas as pd
from reproduction import experiments, figures
from reproduction.fits import Fits

parser = harness.parser(__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("--only", nargs="+", choices=experiments.ALL, default=list(experiments.ALL))
args = parser.parse_args()

fits, rows = Fits(args), []
for name in args.only:
    rows += experiments.ALL[name](fits)
scores = pd.DataFrame(rows, columns=["Measure", "method", "value"])
scores.to_csv(fits.folder / "scores.csv", index=False)
(fits.folder / "table.md").write_text(figures.tables(scores))
if set(args.only) == set(experiments.ALL):
    figures.draw(fits)
print(figures.tables(scores), f"\nWrote {fits.folder}")
