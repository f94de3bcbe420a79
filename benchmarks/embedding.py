"""Score the embeddings of jaxscvi, scvi-tools and Harmony with scib-metrics, and draw their UMAPs.

Each FILE has raw counts, and the columns "batch" and "cell_type". Embeddings and scores are kept
under --out, so a run that was stopped goes on where it was. Empty that folder to start afresh.
"""

import json
import warnings
from pathlib import Path

import anndata
import harmonypy
import harness
import numpy as np
import pandas as pd
import scanpy as sc
from embedding_scores import recalls, scib
from matplotlib.figure import Figure

from jaxscvi.data.analysis import layout, sample_of

MODELS = {
    "jaxscvi": {"library": "jaxscvi"},
    "jaxscvi, paper preset": {"library": "jaxscvi", "options": {"preset": "paper"}},
    "scvi-tools": {"library": "scvi"},
}
WITH_SCANVI = ["jaxscvi", "scvi-tools"]
LABELLED_SHARE = 0.2  # scANVI gets these cells' labels, so no method is scored on them.
UNLABELLED = ["unknown", "unlabelled", "Mis"]
LEAST_CELLS_OF_A_TYPE = 8

parser = harness.parser(__doc__)
parser.add_argument("files", nargs="+", type=Path)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--scored-cells", type=int, default=3000, help="all cells train")
args = parser.parse_args()


def components(adata: anndata.AnnData, n: int, scale: bool) -> np.ndarray:
    logged = anndata.AnnData(adata.X.astype(np.float32))
    sc.pp.normalize_total(logged)
    sc.pp.log1p(logged)
    return sc.pp.pca(sc.pp.scale(logged.X, max_value=10) if scale else logged.X, n)


def path_of(file: Path, method: str) -> Path:
    return folder / f"{file.stem} {method}.npy"


def embed(method: str, file: Path, adata: anndata.AnnData) -> None:
    kept = path_of(file, method)
    if method == "Harmony":
        z = components(adata, 30, scale=True)
        found = harmonypy.run_harmony(z, adata.obs, "batch", verbose=False, random_state=args.seed)
        np.save(kept, found.Z_corr)
    else:
        job = {"task": "embed", "file": file, "to": kept, "batch_key": "batch", "seed": args.seed}
        if method in WITH_SCANVI:
            job |= {"label_key": "cell_type", "given": path_of(file, "given labels")}
            job |= {"scanvi_to": path_of(file, f"{method} scANVI")}
        harness.run_worker(args, job | MODELS[method])


def draw(row: list, z: np.ndarray, obs: pd.DataFrame, title: str) -> None:
    points = layout(z, np.ones(len(z), bool), 0)[0]
    order = np.random.default_rng(0).permutation(len(z))  # No batch lies on top of the others.
    for ax, key, palette in zip(row, ("cell_type", "batch"), ("tab20", "tab20b"), strict=True):
        codes = pd.factorize(obs[key], sort=True)[0][order]
        ax.scatter(*points[order].T, c=codes, cmap=palette, s=1.5, linewidths=0)
        ax.set_title(f"{title}\nby {key.replace('_', ' ')}", fontsize=7)
        ax.set_axis_off()


warnings.simplefilter("ignore")
methods = [name for name in (*MODELS, "Harmony") if not (args.no_peer and name == "scvi-tools")]
folder, rows = args.out / f"embedding-{args.seed}", []
folder.mkdir(parents=True, exist_ok=True)
figure = Figure((3.2 * len(methods), 1.9 * len(args.files)), layout="constrained")
axes = figure.subplots(len(args.files), 2 * len(methods), squeeze=False)
for file, of_file in zip(args.files, axes, strict=True):
    adata = anndata.read_h5ad(file)
    types = adata.obs.cell_type.astype(str)
    is_common = types.map(types.value_counts()) >= LEAST_CELLS_OF_A_TYPE
    is_labelled = (is_common & ~types.isin(UNLABELLED)).to_numpy()
    is_given = is_labelled & (np.random.default_rng(0).random(adata.n_obs) < LABELLED_SHARE)
    np.save(path_of(file, "given labels"), is_given)
    scored = np.flatnonzero(is_labelled & ~is_given)
    scored = scored[sample_of(len(scored), args.scored_cells)]
    obs, before = adata.obs.iloc[scored].astype(str), components(adata[scored], 50, scale=False)
    for method, pair in zip(methods, of_file.reshape(-1, 2), strict=True):
        names = [method, f"{method} scANVI"] if method in WITH_SCANVI else [method]
        if not path_of(file, names[-1]).exists():
            embed(method, file, adata)
        for name in names:
            z = np.load(path_of(file, name))[scored].astype(np.float32)
            if not (found := path_of(file, name).with_suffix(".json")).exists():
                found.write_text(json.dumps(scib(obs, z, before) | recalls(obs, z)))
            rows.append({"File": file.stem, "Method": name, **json.loads(found.read_text())})
            if name == method:
                draw(pair, z, obs, f"{file.stem}: {method.removeprefix('jaxscvi, ')}")

table = pd.DataFrame(rows).set_index(["File", "Method"])
table.insert(0, "Total", 0.6 * table["Bio conservation"] + 0.4 * table["Batch correction"])
table.to_csv(folder / "scores.csv")
figure.savefig(folder / "umaps.png", dpi=110)
print(table.round(3).to_string(), "\n\nMeans")
print(table.groupby("Method", sort=False).mean().round(3).to_string())
