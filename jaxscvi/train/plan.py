"""What a run was asked to do, and the defaults for the rest."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import optax

from jaxscvi import core
from jaxscvi.core import recipe
from jaxscvi.data.dataset import Dataset
from jaxscvi.support.messages import logger, require_between, require_whole, spelled
from jaxscvi.train.feed import Feed
from jaxscvi.train.placement import Placement


@dataclass
class Plan:
    """The arguments of `BaseModel.train`. None stands for the default recipe."""

    max_epochs: int | None = None
    n_epochs: int | None = None
    batch_size: int | None = None
    train_size: float | None = None
    early_stopping: bool = False
    early_stopping_patience: int = 12
    optimizer: optax.GradientTransformation | None = None
    n_epochs_kl_warmup: float | None = None
    n_steps_kl_warmup: int | None = None
    penalties: Sequence[core.Penalty] = ()
    objective: core.Penalty = core.negative_elbo
    enable_progress_bar: bool = True
    devices: Any = None
    checkpoint_dir: str | PathLike[str] | None = None
    checkpoint_seconds: float = 60

    def __post_init__(self) -> None:
        lowest = dict(max_epochs=1, n_epochs=1, early_stopping_patience=1)
        lowest |= dict(batch_size=2, n_steps_kl_warmup=0)
        for name, least in lowest.items():
            if getattr(self, name) is not None:
                require_whole(name, getattr(self, name), least)
        if self.max_epochs and self.n_epochs:
            names = spelled("max_epochs or n_epochs", "--max-epochs or --n-epochs")
            raise ValueError(f"Give {names}, not both.")
        if self.n_epochs_kl_warmup is not None:
            require_between("n_epochs_kl_warmup", self.n_epochs_kl_warmup, 0, math.inf, "[)")
            if self.n_steps_kl_warmup is not None:
                raise ValueError("Give n_epochs_kl_warmup or n_steps_kl_warmup, not both.")
        require_between("checkpoint_seconds", self.checkpoint_seconds, 0, math.inf, "[)")
        if self.train_size is not None:
            require_between("train_size", self.train_size, 0, 1, "(]")
        if self.early_stopping and self.train_size == 1:
            raise ValueError("Early stopping watches held-out cells: give a train_size under 1.")
        if self.optimizer is not None and not hasattr(self.optimizer, "update"):
            raise TypeError(
                f"optimizer must be an optax one, such as optax.adam(1e-3), not {self.optimizer!r}."
            )

    @property
    def folder(self) -> Path | None:
        """`checkpoint_dir` as an absolute path."""
        folder = self.checkpoint_dir
        return None if folder is None else Path(folder).expanduser().resolve()

    @property
    def annealing_epochs(self) -> int:
        """Those that follow an early stop. The rate of the user's own optimiser is out of reach."""
        return recipe.ANNEALING_EPOCHS if self.optimizer is None else 0

    def kl_warmup_steps(self, steps_per_epoch: int, default: float) -> int:
        """The warm-up that was asked for, in steps, or else `default`."""
        if self.n_epochs_kl_warmup is not None:
            return round(self.n_epochs_kl_warmup * steps_per_epoch)
        return round(default if self.n_steps_kl_warmup is None else self.n_steps_kl_warmup)

    def minibatch(self, n_cells: int, placement: Placement) -> int:
        """The minibatch that was asked for, or else the default, shared evenly by the devices."""
        n_devices = placement.n_devices
        if self.batch_size is not None and self.batch_size % n_devices:
            raise ValueError(f"batch_size must be a multiple of the {n_devices} devices.")
        size = min(n_cells, self.batch_size or core.default_batch_size(n_cells, placement.platform))
        return math.ceil(size / n_devices) * n_devices

    def epochs(self, config: core.Config, feed: Feed, fresh: bool) -> int:
        """The length of the run. `max_epochs` lengthens it only as far as the recipe gains."""
        if self.n_epochs is not None:
            return self.n_epochs
        if self.max_epochs is None:
            return _recipe_epochs(core.default_epochs, config, feed, fresh)
        n_cells, batch_size = len(feed.rows), feed.scan_shape[1]
        # A larger minibatch takes fewer steps in an epoch, so it has use for more epochs.
        stretch = math.sqrt(max(1, batch_size / core.default_batch_size(n_cells)))
        useful = math.ceil(stretch * _recipe_epochs(recipe.useful_epochs, config, feed, fresh))
        useful += math.ceil(self.kl_warmup_steps(feed.steps_per_epoch, 0) / feed.steps_per_epoch)
        if self.max_epochs <= useful or self.optimizer is not None:
            return self.max_epochs
        forced = spelled("n_epochs", "--n-epochs")
        logger.info("Training for %d epochs; more seldom help. %s forces more.", useful, forced)
        return useful


def _recipe_epochs(
    of_size: Callable[..., int], config: core.Config, feed: Feed, fresh: bool
) -> int:
    if config.earlier_levels:
        n_new = max(config.n_batches - config.earlier_levels[-1][0], 1)
        return recipe.query_epochs(feed.steps_per_epoch, n_new)
    density = feed.data.facts.n_detected[feed.rows].mean() / config.n_genes
    epochs = of_size(len(feed.rows), density, config.n_genes)
    return min(epochs, recipe.MOST_LABEL_EPOCHS) if config.n_labels and not fresh else epochs


def split(data: Dataset, rows: np.ndarray, plan: Plan, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Those of `rows` to train on and to hold out. A seed always holds out the same cells."""
    if n_empty := np.count_nonzero(data.totals[rows] == 0):
        logger.warning("%d cell(s) have no counts and are left out of training.", n_empty)
    rows = rows[data.totals[rows] > 0]
    share = plan.train_size or (0.95 if plan.early_stopping else 1.0)
    n_held = 0 if share == 1 else max(1, round((1 - share) * len(rows)))
    if len(rows) - n_held < 2:
        raise ValueError(
            f"Training needs at least 2 cells with counts, and has {max(len(rows) - n_held, 0)}."
        )
    shuffled = np.random.default_rng(seed).permutation(rows)
    return np.sort(shuffled[n_held:]), np.sort(shuffled[:n_held])
