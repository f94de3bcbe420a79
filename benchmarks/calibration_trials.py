"""The scenarios of calibration.py: real and simulated cells, with changes that we plant."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import anndata
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit

import jaxscvi
from jaxscvi.de.abundance import states_of

Rng = np.random.Generator
RETRAINED = "trained on them"  # Such a scenario gets a model of its own, after the planting.


class Trial(NamedTuple):
    """`cells.obs` has "first", which is missing outside the groups; "donor"; and maybe "age"."""

    cells: anndata.AnnData
    changed: pd.Series  # For each gene, or each level of `state_key`.
    replicates: str = "cells"  # Or "donors", or "pairs".
    state_key: str | None = None


def planted(
    cells: anndata.AnnData,
    first: np.ndarray,
    second: np.ndarray,
    rng: Rng,
    fold: float = 2,
    depth: float = 1,
    age: np.ndarray | None = None,
    shares: tuple[float, float] = (0.05, 0.05),
) -> Trial:
    """Thin some `shares` of the genes in each group. A further fifth follow any `age`."""
    trial = cells[np.concatenate([first, second])].copy()
    trial.obs["first"] = in_first = np.arange(trial.n_obs) < len(first)
    lowered = rng.choice(3, trial.n_vars, p=[1 - sum(shares), *shares])
    keep = np.where(lowered == np.where(in_first, 1, 2)[:, None], 1 / fold, 1)
    keep[in_first] *= depth
    if age is not None:
        trial.obs["age"] = age
        keep *= expit(np.outer(age, rng.choice([0, 1, -1], trial.n_vars, p=[0.8, 0.1, 0.1]))) ** 0.7
    trial.X = sparse.csr_matrix(rng.binomial(trial.X.toarray().astype(int), keep))
    return Trial(trial, pd.Series((lowered > 0) & (fold > 1), trial.var_names))


def _donor_ranks(cells: anndata.AnnData, rng: Rng) -> np.ndarray:
    donor = pd.factorize(cells.obs.donor)[0]
    return rng.permutation(donor.max() + 1)[donor]


def between_cells(
    cells: anndata.AnnData,
    rng: Rng,
    sizes: tuple,
    imbalance: float = 1,
    aged: bool = False,
    **how: Any,
) -> Trial:
    ranks, chosen, free = _donor_ranks(cells, rng), [], np.ones(cells.n_obs)
    for size, power in zip(sizes, (1, -1), strict=True):
        odds = free * np.where(ranks % 2, imbalance**power, 1)
        chosen.append(rng.choice(cells.n_obs, size, replace=False, p=odds / odds.sum()))
        free[chosen[-1]] = 0
    age = rng.normal(np.repeat([0.5, -0.5], sizes)) if aged else None
    return planted(cells, *chosen, rng, age=age, **how)


def between_donors(
    cells: anndata.AnnData, rng: Rng, n: int, aged: bool = False, **how: Any
) -> Trial:
    ranks = _donor_ranks(cells, rng)
    groups = [np.flatnonzero(ranks // n == side) for side in (0, 1)]
    ages = rng.normal(np.repeat([0.5, -0.5], n))
    age = ages[ranks[np.concatenate(groups)]] if aged else None
    return planted(cells, *groups, rng, age=age, **how)._replace(replicates="donors")


def _paired_sides(cells: anndata.AnnData, rng: Rng, n: int) -> list[np.ndarray]:
    """Each donor's cells in halves; or its two conditions, swapped in every other donor."""
    ranks, side = _donor_ranks(cells, rng), rng.random(cells.n_obs) < 0.5
    if "condition" in cells.obs:
        side = (cells.obs.condition == cells.obs.condition.iloc[0]).to_numpy() ^ (ranks % 2 == 0)
    return [np.flatnonzero((ranks < n) & (side == which)) for which in (True, False)]


def within_donors(cells: anndata.AnnData, rng: Rng, n: int, **how: Any) -> Trial:
    return planted(cells, *_paired_sides(cells, rng, n), rng, **how)._replace(replicates="pairs")


def between_types(cells: anndata.AnnData, rng: Rng, types: tuple, sizes: tuple) -> Trial:
    """Two real types at one depth, with half of the genes shuffled between them to be unchanged."""
    trial, depth = cells.copy(), cells.X.sum(axis=1).A1
    rows = [
        rng.choice(
            np.flatnonzero((cells.obs.cell_type == name) & (depth > np.median(depth) / 2)), n, False
        )
        for name, n in zip(types, sizes, strict=True)
    ]
    both, counts = np.concatenate(rows), cells.X.toarray().astype(int)
    counts[both] = rng.binomial(counts[both], (depth[both].min() / depth[both])[:, None])
    shuffled = rng.random(cells.n_vars) < 0.5
    counts[np.ix_(both, shuffled)] = counts[np.ix_(rng.permutation(both), shuffled)]
    trial.X, trial.obs["first"] = sparse.csr_matrix(counts), None
    trial.obs.iloc[both, trial.obs.columns.get_loc("first")] = np.repeat([True, False], sizes)
    return Trial(trial, pd.Series(~shuffled, cells.var_names))


def abundance(
    cells: anndata.AnnData, rng: Rng, n: int, key: str, fold: float = 4, paired: bool = False
) -> Trial:
    """Drop cells of a fifth of the states, in one group or the other."""
    ranks, names = _donor_ranks(cells, rng), cells.obs[key].cat.categories
    groups = [np.flatnonzero(ranks // n == side) for side in (0, 1)]
    groups = _paired_sides(cells, rng, n) if paired else groups
    lowered = rng.permutation(len(names))[: round(len(names) / 5) * (fold > 1)]
    codes = cells.obs[key].cat.codes.to_numpy()
    kept = [
        rows[~np.isin(codes[rows], lowered[side::2]) | (rng.random(len(rows)) < 1 / fold)]
        for side, rows in enumerate(groups)
    ]
    trial = cells[np.concatenate(kept)].copy()
    trial.obs["first"] = np.arange(trial.n_obs) < len(kept[0])
    changed = pd.Series(np.isin(range(len(names)), lowered), names)
    return Trial(trial, changed, "pairs" if paired else "donors", key)


Scenarios = dict[str, Callable[[anndata.AnnData, Rng], Trial]]
OF_ONE_TYPE: Scenarios = {
    "3 v 2000 cells, no change": partial(between_cells, sizes=(3, 2000), fold=1),
    "8 v 2000 cells, 8-fold": partial(between_cells, sizes=(8, 2000), fold=8),
    "20 v 20 cells, 4-fold": partial(between_cells, sizes=(20, 20), fold=4),
    "20 v 2000 cells, 4-fold": partial(between_cells, sizes=(20, 2000), fold=4),
    "20 v 2000 cells, no change": partial(between_cells, sizes=(20, 2000), fold=1),
    "200 v 200 cells": partial(between_cells, sizes=(200, 200)),
    "2000 v 2000 cells, 1.4-fold": partial(between_cells, sizes=(2000, 2000), fold=1.4),
    "a fifth the depth in one group": partial(between_cells, sizes=(1000, 1000), depth=0.2),
    "batches 9:1 v 1:9": partial(between_cells, sizes=(1000, 1000), imbalance=9),
    "cells that differ in age": partial(between_cells, sizes=(1000, 1000), aged=True),
    f"4-fold, {RETRAINED}": partial(between_cells, sizes=(300, 300), fold=4),
    f"70% of genes fall, {RETRAINED}": partial(between_cells, sizes=(300, 300), shares=(0.7, 0)),
    "2 v 2 donors, 4-fold": partial(between_donors, n=2, fold=4),
    "3 v 3 donors, 4-fold": partial(between_donors, n=3, fold=4),
    "4 v 4 donors": partial(between_donors, n=4),
    "4 v 4 donors, no change": partial(between_donors, n=4, fold=1),
    "4 v 4 donors of other ages, 4-fold": partial(between_donors, n=4, fold=4, aged=True),
    "4 donors, paired": partial(within_donors, n=4),
}


def fitted(cells: anndata.AnnData) -> jaxscvi.SCVI:
    model = jaxscvi.SCVI(cells, batch_key="donor")
    model.train(enable_progress_bar=False)
    return model


def sources(folder: Path) -> Iterator[tuple[str, jaxscvi.SCVI, anndata.AnnData, Scenarios]]:
    """A name, a model that is trained before any planting, some of its cells, and scenarios."""

    def read(name: str) -> tuple[jaxscvi.SCVI, anndata.AnnData, anndata.AnnData]:
        if name == "simulated":
            cells = jaxscvi.datasets.simulate(5000, 500, n_types=1, n_batches=8)
            cells.obs["donor"] = cells.obs.batch
        else:
            cells = anndata.read_h5ad(folder / f"{name}.h5ad")
        model = fitted(cells)
        z, n_donors = model.get_latent_representation(), cells.obs.donor.nunique()
        cells.obs["state"] = states_of(z, n_donors, seed=0)
        return model, cells, cells[cells.obs.cell_type == cells.obs.cell_type.mode()[0]].copy()

    model, cells, commonest = read("kang_donors")
    yield "kang_donors", model, commonest, OF_ONE_TYPE
    yield (
        "kang_donors",
        model,
        cells[::3].copy(),
        {
            "15 B v 500 T cells": partial(
                between_types, types=("B cells", "CD4 T cells"), sizes=(15, 500)
            ),
            "100 CD8 v 100 CD4 cells": partial(
                between_types, types=("CD8 T cells", "CD4 T cells"), sizes=(100, 100)
            ),
        },
    )
    yield (
        "kang_donors",
        model,
        cells,
        {
            "abundance of types, 4 v 4": partial(abundance, n=4, key="cell_type"),
            "abundance of states, 4 v 4": partial(abundance, n=4, key="state"),
            "abundance of states, no change": partial(abundance, n=4, key="state", fold=1),
        },
    )
    model, _, commonest = read("simulated")
    yield "simulated", model, commonest, OF_ONE_TYPE
    model, cells, commonest = read("autism_pfc")
    yield (
        "autism_pfc",
        model,
        commonest,
        {
            "3 v 3 donors, 4-fold": partial(between_donors, n=3, fold=4),
            "6 v 6 donors": partial(between_donors, n=6),
            "11 v 11 donors": partial(between_donors, n=11),
            "11 v 11 donors, no change": partial(between_donors, n=11, fold=1),
            "11 v 11 donors of other ages": partial(between_donors, n=11, aged=True),
        },
    )
    yield (
        "autism_pfc",
        model,
        cells,
        {
            "abundance of states, 11 v 11": partial(abundance, n=11, key="state"),
            "abundance of states, no change": partial(abundance, n=11, key="state", fold=1),
        },
    )
    model, cells, commonest = read("kang_paired")
    yield (
        "kang_paired",
        model,
        commonest,
        {
            "4 donors, paired, 4-fold": partial(within_donors, n=4, fold=4),
            "8 donors, paired": partial(within_donors, n=8),
            "8 donors, paired, no change": partial(within_donors, n=8, fold=1),
        },
    )
    yield (
        "kang_paired",
        model,
        cells,
        {
            "abundance of types, paired": partial(
                abundance, n=8, key="cell_type", fold=2, paired=True
            ),
        },
    )
