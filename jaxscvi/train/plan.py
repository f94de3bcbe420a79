"""What a run was asked to do, and the defaults for the rest."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import optax

from jaxscvi import core
from jaxscvi.core import recipe
from jaxscvi.core.losses import WeightedElbo
from jaxscvi.support.messages import (
    logger,
    require_between,
    require_choice,
    require_whole,
    spelled,
)
from jaxscvi.train.feed import Feed
from jaxscvi.train.history import METRICS, Patience
from jaxscvi.train.placement import Placement
from jaxscvi.train.tuning import Tuning


@dataclass
class Plan:
    """The arguments of `BaseModel.train`. None stands for the default recipe."""

    max_epochs: int | None = None
    n_epochs: int | None = None
    batch_size: int | None = None
    train_size: float | None = None
    validation_size: float | None = None
    shuffle_set_split: bool = True
    split: Sequence[Any] | None = None
    check_val_every_n_epoch: int | None = None
    early_stopping: bool = False
    early_stopping_patience: int = 12
    early_stopping_monitor: str = "elbo_validation"
    early_stopping_mode: str = "min"
    early_stopping_min_delta: float = 0.0
    early_stopping_warmup_epochs: int = 0
    optimizer: optax.GradientTransformation | None = None
    n_epochs_kl_warmup: float | None = None
    n_steps_kl_warmup: int | None = None
    penalties: Sequence[core.Penalty] = ()
    objective: core.Penalty = core.negative_elbo
    enable_progress_bar: bool = True
    devices: Any = None
    checkpoint_dir: str | PathLike[str] | None = None
    checkpoint_seconds: float = 60
    tuning: Tuning = field(default_factory=Tuning)

    def __post_init__(self) -> None:
        lowest = dict(max_epochs=1, n_epochs=1, early_stopping_patience=1)
        lowest |= dict(check_val_every_n_epoch=1, early_stopping_warmup_epochs=0)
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
        if self.validation_size is not None:
            require_between("validation_size", self.validation_size, 0, 1, "[)")
            if (self.train_size or 0) + self.validation_size > 1 + 1e-9:
                raise ValueError("train_size and validation_size must add up to at most 1.")
        require_choice("early_stopping_monitor", self.early_stopping_monitor, METRICS)
        require_choice("early_stopping_mode", self.early_stopping_mode, ("min", "max"))
        least_gain = self.early_stopping_min_delta
        require_between("early_stopping_min_delta", least_gain, 0, math.inf, "[)")
        self._check_tuning()

    def _check_tuning(self) -> None:
        if self.optimizer is not None and not hasattr(self.optimizer, "update"):
            raise TypeError(
                f"optimizer must be an optax one, such as optax.adam(1e-3), not {self.optimizer!r}."
            )
        if self.optimizer is not None and self.tuning.changes_optimizer:
            raise ValueError(
                "lr, weight_decay, eps, gradient_clip_val and reduce_lr_on_plateau tune the "
                "default optimizer. With your own, build them into it."
            )
        if (kl_weights := (self.tuning.min_kl_weight, self.tuning.max_kl_weight)) != (0, 1):
            if self.objective is not core.negative_elbo:
                raise ValueError("Your own objective takes no min_kl_weight or max_kl_weight.")
            self.objective = WeightedElbo(*kl_weights)

    @property
    def stopping(self) -> Patience | None:
        """What runs out when the run is to stop early."""
        when = (self.early_stopping_patience, self.early_stopping_min_delta)
        start, mode = self.early_stopping_warmup_epochs, self.early_stopping_mode
        return (
            Patience(self.early_stopping_monitor, *when, start, mode)
            if self.early_stopping
            else None
        )

    @property
    def watched(self) -> list[str]:
        """The metrics that steer the run."""
        return [patience.metric for patience in (self.stopping, self.tuning.plateau) if patience]

    @property
    def needs_validation(self) -> bool:
        """Whether any of those is measured only with held-out cells."""
        return any("validation" in metric for metric in self.watched)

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
        n_cells, batch_size = len(feed.rows), feed.scan_shape[1]
        useful = _recipe_epochs(core.default_epochs, config, feed, fresh)
        most = self.max_epochs or max(useful, recipe.get_max_epochs_heuristic(n_cells))
        # A lower rate takes shorter steps, and a larger minibatch fewer, so both need more epochs.
        stretch = math.sqrt(max(1, recipe.PEAK_LEARNING_RATE / max(self.tuning.lr, 1e-9)))
        if self.max_epochs:
            useful = _recipe_epochs(recipe.useful_epochs, config, feed, fresh)
            stretch *= math.sqrt(max(1, batch_size / core.default_batch_size(n_cells)))
        useful = math.ceil(stretch * useful)
        useful += math.ceil(self.kl_warmup_steps(feed.steps_per_epoch, 0) / feed.steps_per_epoch)
        if most <= useful or (self.max_epochs and self.optimizer is not None):
            return most
        if self.max_epochs:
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
    epochs *= recipe.PROTEIN_STRETCH if config.n_proteins else 1
    return min(epochs, recipe.MOST_LABEL_EPOCHS) if config.n_labels and not fresh else epochs
