"""The data of each experiment, and each method's results on them, kept on disk."""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any

import anndata
import harness
import numpy as np
from scipy import sparse

from jaxscvi import metrics
from reproduction import rivals

CONTRASTS = {"dc_vs_b": ("DC", "B"), "cd8_vs_cd4": ("CD8 T", "CD4 T")}
N_SUBSAMPLES, SUBSAMPLE_CELLS = 20, 100
# The forms of scVI, as jobs for `worker.py`.
MODELS = {
    "jaxscvi": {"library": "jaxscvi"},
    "Paper's model": {"library": "jaxscvi", "as_published": True},
    "scvi-tools": {"library": "scvi"},
}


class Fits:
    """A case is a file's name, "noise" or "pbmc3k", plus "-uniform" or "-binomial" to corrupt."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.folder = args, args.out / "reproduction"
        self.environments = args.out / "environments"
        self.models = self.chosen(*MODELS)
        self.case = functools.cache(self._case)

    def chosen(self, *methods: str) -> list[str]:
        """Those of `methods` that the command line does not leave out."""
        left_out = [*self.args.without, *(["scvi-tools"] if self.args.no_peer else [])]
        return [method for method in methods if method not in left_out]

    def _case(self, name: str) -> anndata.AnnData:
        base, _, corruption = name.partition("-")
        if corruption:
            adata, entries = metrics.corrupt(self.case(base), corruption)
            adata.uns["entries"] = entries._asdict()
        elif base == "noise":
            rng = np.random.default_rng(0)
            mean = rng.lognormal(1, 1, 200)
            counts = rng.negative_binomial(2, 2 / (2 + mean), (2000, 200))
            counts *= rng.random(counts.shape) > 0.2
            adata = anndata.AnnData(sparse.csr_matrix(counts, dtype=np.float32))
        elif base == "pbmc3k":
            adata = self.case("pbmc")
            adata = adata[adata.obs.batch == "pbmc3k"].copy()
            del adata.obs["batch"]
        else:
            adata = anndata.read_h5ad(self.args.data / f"{base}.h5ad")
        if base == "kang_de":
            adata.uns["groups"] = {name: _subsamples(adata, *p) for name, p in CONTRASTS.items()}
        return adata

    def kept(self, method: str, name: str, compute: Callable[[], dict]) -> dict[str, Any]:
        """The arrays that `compute` gives, from disk if it has run before."""
        path = self.folder / "fits" / method / f"{name}.npz"
        if not path.exists():
            print(method, name, file=sys.stderr, flush=True)
            arrays = compute()
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, **arrays)
        return dict(np.load(path))

    def of(self, method: str, case: str, variant: str = "", **settings: Any) -> dict[str, Any]:
        """A method's outputs on a case. `variant` names the `settings` that are not defaults."""

        def compute() -> dict:
            adata = self.case(case)
            if method not in MODELS:
                return rivals.run(method, self.environments, adata)
            file = harness.write(adata.copy(), self.folder / "cases" / f"{method}-{case}.h5ad")
            job = MODELS[method] | {"task": "outputs", "file": file, "seed": 0}
            job["batch_key"] = "batch" if "batch" in adata.obs else None
            harness.run_worker(self.args, job | settings)
            return dict(np.load(file.with_suffix(".npz")))

        return self.kept(method, f"{case} {variant}".strip(), compute)


def _subsamples(adata: anndata.AnnData, *types: str) -> np.ndarray:
    """Masks of shape (subsamples, 2, cells). A rare type gives four fifths of its cells."""
    rng, masks = np.random.default_rng(0), np.zeros((N_SUBSAMPLES, 2, adata.n_obs), bool)
    for pair in masks:
        for mask, name in zip(pair, types, strict=True):
            cells = np.flatnonzero(adata.obs.cell_type == name)
            mask[rng.permutation(cells)[: min(SUBSAMPLE_CELLS, len(cells) * 4 // 5)]] = True
    return masks
