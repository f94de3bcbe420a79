"""Time and memory from 10,000 to 2,000,000 cells, trained from disk.

The atlases are made by resampling and thinning nine tenths of the cells of FILE, sorted by batch
and type. The other tenth scores the fit. They take 6 GiB in the output folder. The parts are
  sizes    each of --sizes, from process start to embedding
  batches  200,000 cells in 2,000 batches
  million  1,000,000 cells by 720 genes: sorted on disk, and shuffled in memory, with three seeds
  peer     the same with scvi-tools, which reads them into memory
"""

import json
from pathlib import Path

import anndata
import h5py
import harness
import numpy as np
from scipy import sparse

PARTS = ("sizes", "batches", "million", "peer")
parser = harness.parser(__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("--batch-key", default="batch")
parser.add_argument("--label-key", default="cell_type")
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument(
    "--sizes", nargs="+", type=int, default=[10**4, 5 * 10**4, 2 * 10**5, 2 * 10**6]
)
args = parser.parse_args()


def atlas(n_cells: int, n_genes: int | None = None) -> dict[str, Path]:
    """Write an atlas, unless it is there, and the real cells that were kept out of it."""
    real, rng = anndata.read_h5ad(args.file), np.random.default_rng(0)
    counts = sparse.csr_matrix(real.X, dtype=np.float32)
    spread = np.ravel(counts.power(2).mean(0)) - np.ravel(counts.mean(0)) ** 2
    genes = np.sort(np.argsort(-spread)[:n_genes])
    obs = real.obs[[args.batch_key, args.label_key]].set_axis(["batch", "label"], axis=1)
    # Lanes split each batch 500 ways, at random: they carry no effect of their own.
    obs["lane"] = obs.batch.cat.codes.astype(int) * 500 + rng.integers(500, size=len(obs))
    real = anndata.AnnData(counts[:, genes], obs, real.var.iloc[genes, :0])
    held = np.arange(real.n_obs) % 10 == 0
    path = args.out / f"{args.file.stem}-{n_cells}x{real.n_vars}.h5ad"
    files = {"file": path, "test": harness.write(real[held].copy(), path.with_suffix(".test.h5ad"))}
    if path.exists():
        return files

    rows = rng.choice(np.flatnonzero(~held), n_cells)
    rows = rows[np.lexsort((obs.label.cat.codes.iloc[rows], obs.batch.cat.codes.iloc[rows]))]
    obs = obs.iloc[rows].reset_index(drop=True).rename(index=str)
    obs["lane"] += rng.integers(500, size=n_cells) - obs.lane % 500
    partial = harness.write(anndata.AnnData(None, obs, real.var), path.with_suffix(".part.h5ad"))
    with h5py.File(partial, "r+") as file:
        for start in range(0, n_cells, 50_000):
            block = real.X[rows[start : start + 50_000]]
            kept = np.repeat(rng.uniform(0.7, 1, block.shape[0]), np.diff(block.indptr))
            block.data[:] = rng.binomial(block.data.astype(int), kept)
            block.eliminate_zeros()
            if start:
                anndata.io.sparse_dataset(file["X"]).append(block)
            else:
                anndata.io.write_elem(file, "X", block, dataset_kwargs={"indptr_dtype": np.int64})
    partial.rename(path)
    return files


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
