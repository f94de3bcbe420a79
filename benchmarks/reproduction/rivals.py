"""The methods other than scVI, and the environments that they need.

ZINB-WaVE, ZIFA, MAST and BISCUIT are missing, as PyPI, Debian and conda-forge have none of them.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import anndata
import numpy as np
from scipy import sparse

EMBEDDING = ("PCA", "FA", "DCA", "SIMLR")
BATCH_CORRECTING = ("ComBat", "MNN", "Harmony")
IMPUTING = ("PCA", "FA", "DCA", "MAGIC")
WORKER = Path(__file__).resolve().with_name("rival_worker.py")

# The Python of each method that cannot share ours, and then the arguments of each `pip install`.
ENVIRONMENTS = {
    "DCA": (
        "3.8",
        "dca==0.3.4 tensorflow==2.4.4 keras==2.4.3 scanpy==1.8.2 pyyaml<6 protobuf<3.21",
    ),
    "SIMLR": ("2.7", "SIMLR==0.1.3 scikit-learn==0.20.4 annoy==1.17.3 fbpca==1.0"),
    "MAGIC": ("3.11", "magic-impute==3.0.0 numpy<2"),
    "MNN": (
        "3.8",
        "numpy<1.24 scipy<1.9 cython<3 setuptools<60 anndata<0.8 pandas<1.5 numba scikit-learn",
        "--no-build-isolation mnnpy==0.1.9.5",
    ),
}


def python_for(method: str, environments: Path) -> Path:
    """It makes the method's environment with micromamba, if that is needed and missing."""
    if method not in ENVIRONMENTS:
        return Path(sys.executable)
    folder, (version, *installs) = environments.resolve() / method, ENVIRONMENTS[method]
    python, finished = folder / "bin" / "python", folder / "finished"
    if not finished.exists():
        create = ["micromamba", "create", "-qy", "-c", "conda-forge", "-p", folder]
        subprocess.run([*create, f"python={version}", "pip"], check=True)
        for words in installs:
            install = [python, "-m", "pip", "install", "-q", "--prefer-binary"]
            subprocess.run([*install, *words.split()], check=True)
        finished.touch()
    return python


def write_input(adata: anndata.AnnData, path: Path) -> Path:
    """Plain arrays, since the old environments cannot read today's h5ad."""
    counts, obs = sparse.csr_matrix(adata.X, dtype=np.float32), adata.obs
    arrays = {name: getattr(counts, name) for name in ("data", "indices", "indptr", "shape")}
    arrays["n_types"] = obs.cell_type.nunique() if "cell_type" in obs else 10
    arrays |= {"batch": obs.batch.factorize()[0]} if "batch" in obs else {}
    np.savez(path, **arrays, **adata.uns.get("entries", {}))
    return path


def command(method: str, environments: Path, source: Path) -> list:
    """Run it in a scratch folder: it writes "found.npz" there, and SIMLR leaves files too."""
    return [python_for(method, environments), WORKER, method, source.resolve(), "found.npz"]


def run(method: str, environments: Path, adata: anndata.AnnData) -> dict:
    """The embedding "z"; or, for corrupted data, the "imputed" entries."""
    with tempfile.TemporaryDirectory() as folder:
        source = write_input(adata, Path(folder, "cells.npz"))
        words = command(method, environments, source)
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return dict(np.load(Path(folder, "found.npz")))
