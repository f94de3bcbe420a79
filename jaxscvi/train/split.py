"""Which cells a run trains on, watches, and sets aside."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxscvi.data.dataset import Dataset
from jaxscvi.data.select import cell_positions
from jaxscvi.support.messages import logger
from jaxscvi.train.plan import Plan

_NO_ROWS = np.zeros(0, int)
_HELD_OUT = 0.05  # The share of cells to watch, where a run needs some and names no share.


class Split(NamedTuple):
    """The sorted rows of each part. Nothing in a run looks at the `test` cells."""

    train: np.ndarray
    validation: np.ndarray = _NO_ROWS
    test: np.ndarray = _NO_ROWS

    def roles(self, n_cells: int) -> np.ndarray:
        """The number of each cell's part, or -1 if it is in none: shape (cells,)."""
        roles = np.full(n_cells, -1, np.int8)
        for role, rows in enumerate(self):
            roles[rows] = role
        return roles


def split(data: Dataset, rows: np.ndarray, plan: Plan, seed: int) -> Split:
    """Divide those of `rows` that have counts. A seed always holds out the same cells."""
    if n_empty := np.count_nonzero(data.totals[rows] == 0):
        logger.warning("%d cell(s) have no counts and are left out of training.", n_empty)
    rows = rows[data.totals[rows] > 0]
    if plan.split is None:
        parts = _by_share(rows, plan, seed)
    else:
        if plan.train_size or plan.validation_size:
            logger.warning("The split is given cell by cell, so its sizes are not used.")
        parts = Split(*(np.intersect1d(part, rows) for part in _as_given(plan.split, data)))
    if len(parts.train) < 2:
        raise ValueError(
            f"Training needs at least 2 cells with counts, and has {len(parts.train)}."
        )
    if plan.needs_validation and not len(parts.validation):
        raise ValueError(
            "early_stopping and reduce_lr_on_plateau watch held-out cells, and this run has "
            'none. Give a train_size under 1, or watch "elbo_train".'
        )
    return parts


def _by_share(rows: np.ndarray, plan: Plan, seed: int) -> Split:
    watched = plan.validation_size
    usual = _HELD_OUT if plan.needs_validation or plan.check_val_every_n_epoch else 0
    share = plan.train_size or 1 - (usual if watched is None else watched)
    n_held = 0 if share == 1 else max(1, round((1 - share) * len(rows)))
    n_watched = n_held
    if watched is not None and not math.isclose(share + watched, 1):
        n_watched = min(n_held, math.ceil(round(watched * len(rows), 6)))
    # In order, the held-out cells are the last ones.
    order = np.random.default_rng(seed).permutation(rows)
    order = order if plan.shuffle_set_split else np.roll(rows, n_held)
    validation, test, train = map(np.sort, np.split(order, [n_watched, n_held]))
    return Split(train, validation, test)


def _as_given(parts: Sequence[Any], data: Dataset) -> list[np.ndarray]:
    if not isinstance(parts, list | tuple) or not 1 <= len(parts) <= 3:
        raise ValueError("split is a list: the cells to train on, to validate on, and to test on.")
    rows = [_NO_ROWS if x is None else cell_positions(x, data.names, "split") for x in parts]
    if n_shared := np.count_nonzero(np.bincount(np.concatenate(rows)) > 1):
        raise ValueError(f"The parts of split overlap: {n_shared:,} cell(s) come more than once.")
    return rows
