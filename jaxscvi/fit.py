"""A training run: the plan, the loop over epochs, early stopping and the progress bar."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from tqdm.auto import tqdm

from jaxscvi import core, device
from jaxscvi.chunks import Job
from jaxscvi.core import recipe
from jaxscvi.data.dataset import Dataset
from jaxscvi.feed import Feed
from jaxscvi.messages import require_between, require_whole

logger = logging.getLogger("jaxscvi")


@dataclass
class Plan:
    """The arguments of `SCVI.train`. None stands for the default recipe."""

    max_epochs: int | None = None
    batch_size: int | None = None
    train_size: float | None = None
    early_stopping: bool = False
    early_stopping_patience: int = 12
    optimizer: optax.GradientTransformation | None = None
    n_epochs_kl_warmup: float | None = None
    n_steps_kl_warmup: int | None = None
    penalties: Sequence[core.Penalty] = ()
    enable_progress_bar: bool = True

    def __post_init__(self) -> None:
        for name, least in (
            ("max_epochs", 1),
            ("batch_size", 2),
            ("early_stopping_patience", 1),
            ("n_steps_kl_warmup", 0),
        ):
            if getattr(self, name) is not None:
                require_whole(name, getattr(self, name), least)
        if self.n_epochs_kl_warmup is not None:
            require_between("n_epochs_kl_warmup", self.n_epochs_kl_warmup, 0, math.inf, "[)")
            if self.n_steps_kl_warmup is not None:
                raise ValueError("Give n_epochs_kl_warmup or n_steps_kl_warmup, not both.")
        if self.train_size is not None:
            require_between("train_size", self.train_size, 0, 1, "(]")
        if self.early_stopping and self.train_size == 1:
            raise ValueError(
                "Early stopping watches held-out cells, so it needs a train_size under 1."
            )
        if self.optimizer is not None and not hasattr(self.optimizer, "update"):
            raise TypeError(
                f"optimizer must be an optax one, such as optax.adam(1e-3), not {self.optimizer!r}."
            )

    def kl_warmup_steps(self, steps_per_epoch: int, default: float) -> int:
        """The warm-up that was asked for, in steps, or else `default`."""
        if self.n_epochs_kl_warmup is not None:
            return round(self.n_epochs_kl_warmup * steps_per_epoch)
        return round(default if self.n_steps_kl_warmup is None else self.n_steps_kl_warmup)


class Checkpoint(NamedTuple):
    """The variables to keep so far, and a row of history if an epoch has just ended."""

    variables: core.Variables
    record: dict[str, float] | None


def split(data: Dataset, plan: Plan, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on and to hold out. A seed always holds out the same cells."""
    rows = np.flatnonzero(data.totals > 0)
    if len(rows) < len(data):
        logger.warning(
            "%d cell(s) have no counts and are left out of training.", len(data) - len(rows)
        )
    share = plan.train_size or (0.9 if plan.early_stopping else 1.0)
    n_held = 0 if share == 1 else max(1, round((1 - share) * len(rows)))
    if len(rows) - n_held < 2:
        raise ValueError(
            f"Training needs at least 2 cells with counts, and has {max(len(rows) - n_held, 0)}."
        )
    shuffled = np.random.default_rng(seed).permutation(rows)
    return np.sort(shuffled[n_held:]), np.sort(shuffled[:n_held])


def run(
    vae: core.VAE,
    variables: core.Variables | None,
    data: Dataset,
    plan: Plan,
    seed: int,
    epochs_done: int,
) -> Iterator[Checkpoint]:
    """Train from `variables`, or afresh if they are None, and yield after every leg.

    Whatever ends the run, the caller holds the last good variables.
    """
    rows, held_out = split(data, plan, seed)
    platform = device.current().platform
    feed = Feed(
        data, rows, min(len(rows), plan.batch_size or core.default_batch_size(len(rows), platform))
    )
    density = np.diff(data.counts.indptr)[rows].mean() / vae.config.n_genes
    n_epochs = plan.max_epochs or core.default_epochs(len(rows), density)
    n_steps = n_epochs * feed.steps_per_epoch
    rng = np.random.default_rng([seed, epochs_done])
    init_key, run_key, validation_key = rng.integers(2**32, size=(3, 2), dtype=np.uint32)

    warmup = plan.kl_warmup_steps(
        feed.steps_per_epoch, recipe.KL_WARMUP_SHARE * n_steps if variables is None else 0
    )
    if variables is None:
        cells = data.covariates.take(rows)._replace(
            counts=data.counts[rows] if len(rows) < len(data) else data.counts
        )
        variables = core.init_variables(vae, init_key, core.summarise(vae.config, cells))
    optimizer = plan.optimizer or recipe.SHARED_OPTIMIZER
    state = core.init(vae, run_key, variables, optimizer, warmup, plan.penalties)
    if plan.optimizer is None:
        settings = recipe.optimizer_settings(n_steps, len(rows), vae.config.n_genes)
        shared: Any = state.optimizer_state
        settings = {
            name: value.astype(shared.hyperparams[name].dtype) for name, value in settings.items()
        }
        state = state.replace(optimizer_state=shared._replace(hyperparams=jax.device_put(settings)))
    legs = _finite_legs(state, feed.legs(n_epochs, rng), platform)

    best, best_loss, best_epoch = None, math.inf, 0
    with tqdm(
        total=n_steps, desc="Training", unit="step", disable=not plan.enable_progress_bar
    ) as bar:
        for epoch in range(n_epochs):
            infos = []
            for _ in range(feed.legs_per_epoch):
                state, info = next(legs)
                infos.append(info)
                bar.update(len(info.loss))
                yield Checkpoint(best or state.variables, None)

            mean: Any = core.StepInfo(*np.mean(infos, axis=(0, 2), dtype=float).tolist())
            record = {
                "elbo_train": -mean.elbo,
                "reconstruction_loss_train": -mean.reconstruction,
                "kl_local_train": mean.kl_z + mean.kl_library,
                "train_loss": mean.loss,
            }
            if len(held_out):
                elbo = Job(vae, state.variables, data, held_out).collect(core.elbo, validation_key)
                record["elbo_validation"] = -float(elbo.mean(dtype=float))
            if plan.early_stopping and record["elbo_validation"] < best_loss:
                best, best_loss, best_epoch = state.variables, record["elbo_validation"], epoch
            bar.set_postfix_str(
                f"epoch {epoch + 1}/{n_epochs}, loss {-mean.elbo:.1f}", refresh=False
            )
            yield Checkpoint(best or state.variables, record)
            if plan.early_stopping and epoch - best_epoch >= plan.early_stopping_patience:
                logger.info(
                    "Stopped early after epoch %d; keeping epoch %d.", epoch + 1, best_epoch + 1
                )
                return


def _finite_legs(
    state: core.TrainState, legs: Iterator[tuple[core.Cells, np.ndarray]], platform: str
) -> Iterator[tuple[core.TrainState, Any]]:
    """Run each leg, and yield its state and figures once they are known to be finite."""
    run_leg = device.tuned(_checked_epoch, platform)
    leg = next(legs, None)
    while leg is not None:
        first_step = int(state.step)
        state, info, finite = run_leg(state, *leg)
        leg = next(
            legs, None
        )  # JAX has not waited, so this is prepared and sent while that trains.
        info = jax.device_get(info)
        bad = ~np.isfinite(info.loss)
        if bad.any() or not finite:
            step = first_step + (bad.argmax() + 1 if bad.any() else len(bad))
            raise FloatingPointError(
                f"The loss or its gradient became non-finite at step {step}. The model keeps the "
                f"parameters it had after {first_step} steps of this run. Try a lower learning "
                "rate, such as optimizer=optax.adam(1e-3), and look for extreme covariates."
            )
        yield state, info


def _checked_epoch(state: core.TrainState, cells: core.Cells, order: jax.Array) -> tuple[Any, ...]:
    state, info = core.train_epoch(state, cells, order)
    return state, info, jax.numpy.isfinite(ravel_pytree(state.variables)[0]).all()
