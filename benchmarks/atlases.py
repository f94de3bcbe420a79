"""Large files, made by resampling and thinning nine tenths of the cells of a real one."""

from pathlib import Path

import anndata
import h5py
import harness
import numpy as np
from scipy import sparse


def atlas(file: Path, folder: Path, n_cells: int, n_genes: int | None = None) -> dict[str, Path]:
    """Write an atlas, unless it is there, and the real cells that were kept out of it.

    `file` has the columns "batch" and "cell_type", and the atlas is sorted by them.
    """
    real, rng = anndata.read_h5ad(file), np.random.default_rng(0)
    counts = sparse.csr_matrix(real.X, dtype=np.float32)
    spread = np.ravel(counts.power(2).mean(0)) - np.ravel(counts.mean(0)) ** 2
    genes = np.sort(np.argsort(-spread)[:n_genes])
    obs = real.obs[["batch", "cell_type"]].copy()
    # Lanes split each batch 500 ways, at random: they carry no effect of their own.
    obs["lane"] = obs.batch.cat.codes.astype(int) * 500 + rng.integers(500, size=len(obs))
    real = anndata.AnnData(counts[:, genes], obs, real.var.iloc[genes, :0])
    held = np.arange(real.n_obs) % 10 == 0
    path = folder / f"{file.stem}-{n_cells}x{real.n_vars}.h5ad"
    files = {"file": path, "test": harness.write(real[held].copy(), path.with_suffix(".test.h5ad"))}
    if path.exists():
        return files

    rows = rng.choice(np.flatnonzero(~held), n_cells)
    rows = rows[np.lexsort((obs.cell_type.cat.codes.iloc[rows], obs.batch.cat.codes.iloc[rows]))]
    obs = obs.iloc[rows].reset_index(drop=True).rename(index=str)
    obs["lane"] += rng.integers(500, size=n_cells) - obs.lane % 500
    partial = harness.write(anndata.AnnData(None, obs, real.var), path.with_suffix(".part.h5ad"))
    with h5py.File(partial, "r+") as stored:
        for start in range(0, n_cells, 50_000):
            block = real.X[rows[start : start + 50_000]]
            kept = np.repeat(rng.uniform(0.7, 1, block.shape[0]), np.diff(block.indptr))
            block.data[:] = rng.binomial(block.data.astype(int), kept)
            block.eliminate_zeros()
            if start:
                anndata.io.sparse_dataset(stored["X"]).append(block)
            else:
                anndata.io.write_elem(stored, "X", block, dataset_kwargs={"indptr_dtype": np.int64})
    partial.rename(path)
    return files
