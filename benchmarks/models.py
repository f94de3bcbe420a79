"""totalVI, SOLO and LinearSCVI beside scvi-tools': cold times, and what each is for.

    python benchmarks/models.py DATA [--cases ...]

DATA is the folder of docs/benchmarks.md. Both libraries run on their defaults, in turns.
"""

from pathlib import Path

import anndata
import harness
import numpy as np
import pandas as pd
from scipy import sparse


def with_hidden_proteins(path: Path) -> anndata.AnnData:
    """Every third cell becomes a batch whose proteins were not measured."""
    adata = anndata.read_h5ad(path)[:8000].copy()
    adata.obs["source"] = adata.obs.get("batch", "measured")
    is_hidden = np.arange(adata.n_obs) % 3 == 2
    adata.obs["batch"] = np.where(is_hidden, "hidden", adata.obs.source)
    adata.obsm["truth"] = np.asarray(adata.obsm["protein"])
    adata.obsm["protein"] = adata.obsm["truth"] * ~is_hidden[:, None]
    return adata


def with_added_doublets(path: Path) -> anndata.AnnData:
    """8,000 droplets of one lane, of which 8% are the sums of two cells that are not among them."""
    adata = anndata.read_h5ad(path)
    counts = adata.X[np.random.default_rng(0).permutation(adata.n_obs)[:8640]]
    counts = sparse.vstack([counts[:640] + counts[640:1280], counts[1280:]], format="csr")
    obs = pd.DataFrame({"doublet": np.repeat(["doublet", "singlet"], [640, 7360]), "batch": "0"})
    return anndata.AnnData(counts, obs.rename(index=str), adata.var[[]])


def sampled(path: Path) -> anndata.AnnData:
    adata = anndata.read_h5ad(path)
    return adata[np.sort(np.random.default_rng(0).permutation(adata.n_obs)[:8000])].copy()


CASES = {
    "totalvi:cbmc": with_hidden_proteins,
    "totalvi:cite_bmmc": with_hidden_proteins,
    "solo:kang_donors": with_added_doublets,
    "solo:doublets_lines": anndata.read_h5ad,
    "linear:pbmc": sampled,
}

parser = harness.parser(__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
args = parser.parse_args()

print(harness.hardware())
for case in args.cases:
    task, name = case.split(":")
    file = harness.write(CASES[case](args.data / f"{name}.h5ad"), args.out / f"{task}-{name}.h5ad")
    job = {"task": task, "file": file, "seed": 0}
    libraries = ["jaxscvi"] if args.no_peer else ["jaxscvi", "scvi"]
    table = pd.DataFrame(
        [harness.run_worker(args, job | {"library": x}) for x in libraries], libraries
    )
    del table["environment"]
    table.insert(1, "times_ours", table.seconds / table.seconds.jaxscvi)
    print(f"\n{case}\n{table.round(3).to_string()}", flush=True)
