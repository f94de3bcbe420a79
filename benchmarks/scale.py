"""Time and memory from 10,000 to 2,000,000 cells, trained from disk.

FILE has the columns "batch" and "cell_type". The atlases are made from nine tenths of its cells,
and the other tenth scores the fit. They take 6 GiB in the output folder. The parts are
  sizes    each of --sizes, from process start to embedding
  batches  200,000 cells in 2,000 batches
  million  1,000,000 cells by 720 genes: sorted on disk, and shuffled in memory, with three seeds
  peer     the same with scvi-tools, which reads them into memory
"""

import json
from functools import partial
from pathlib import Path

import atlases
import harness

PARTS = ("sizes", "batches", "million", "peer")
parser = harness.parser(__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument(
    "--sizes", nargs="+", type=int, default=[10**4, 5 * 10**4, 2 * 10**5, 2 * 10**6]
)
args = parser.parse_args()
atlas = partial(atlases.atlas, args.file, args.out)


def measure(name: str, files: dict[str, Path], **job: object) -> None:
    defaults = {"library": "jaxscvi", "task": "atlas", "batch_key": "batch", "seed": 0}
    found = harness.run_worker(args, defaults | files | job) | {"hardware": harness.hardware()}
    print(f"{name}: { ({k: round(v, 3) for k, v in found.items() if isinstance(v, float)}) }")
    path = args.out / "scale.json"
    earlier = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(earlier | {name: found}, indent=1))


if "sizes" in args.parts:
    for size in args.sizes:
        measure(f"{size} cells", atlas(size))
if "million" in args.parts:
    for seed in range(3):
        measure(f"a million on disk, seed {seed}", atlas(10**6, 720), seed=seed)
        measure(f"a million in memory, seed {seed}", atlas(10**6, 720), seed=seed, in_memory=True)
if "batches" in args.parts:
    measure("2,000 batches", atlas(200_000), batch_key="lane")
if "peer" in args.parts and not args.no_peer:
    measure("a million, scvi-tools", atlas(10**6, 720), library="scvi", in_memory=True)
