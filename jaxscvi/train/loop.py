"""The loop of a training run: scans, epochs, early stopping and the progress bar."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.flatten_util import ravel_pytree
from tqdm.auto import tqdm

from jaxscvi import core
from jaxscvi.compiler.programs import tuned
from jaxscvi.core import recipe
from jaxscvi.core.parts.label_prior import CLASSIFICATION_WEIGHT, label_weights
from jaxscvi.core.statistics import summarise_blocks
from jaxscvi.data.dataset import Dataset
from jaxscvi.evaluate.evaluator import Evaluator
from jaxscvi.support import processes
from jaxscvi.support.messages import logger, some
from jaxscvi.train import history
from jaxscvi.train.checkpoint import Checkpoints, Progress, fingerprint
from jaxscvi.train.feed import Feed
from jaxscvi.train.placement import Placement
from jaxscvi.train.plan import Plan
from jaxscvi.train.split import Split

# The variables to keep, and a row of history for each epoch of this run.
SoFar = tuple[core.Variables, list[history.Record]]


def run(
    vae: core.VAE,
    variables: core.Variables | None,
    data: Dataset,
    split: Split,
    plan: Plan,
    seed: int,
    epochs_done: int,
) -> Iterator[SoFar]:
    """Train from `variables`, or afresh if they are None, and yield after every scan.

    Whatever ends the run, the caller holds the last good variables.
    """
    placement = Placement(plan.devices)
    feed = Feed(data, split.train, plan.minibatch(len(split.train), placement), placement)
    n_epochs = plan.epochs(vae.config, feed, fresh=variables is None)
    rng = np.random.default_rng([seed, epochs_done])
    *keys, validation_key = rng.integers(2**32, size=(3, 2), dtype=np.uint32)
    progress = Progress(_start(vae, variables, feed, plan, n_epochs, keys))

    checkpoints = None
    if plan.folder or placement.n_processes > 1:
        identity = _identity(progress.state, variables, feed, split, plan, n_epochs)
        if plan.folder:
            checkpoints = Checkpoints(plan.folder, variables, identity, plan.checkpoint_seconds)
            progress = checkpoints.resume(progress)
        if placement.n_processes > 1:
            multihost_utils.assert_equal(
                np.frombuffer(fingerprint(identity, progress.scans_done).encode(), np.uint8),
                "Every process needs the same data, model, arguments and checkpoint_dir.",
            )

    def so_far() -> SoFar:
        kept = progress.best or progress.state.variables
        return placement.bring_back(kept), list(progress.records)

    def last_epoch() -> int:
        return min(n_epochs, _stalled_at(progress, plan) + plan.annealing_epochs)

    def end_epoch() -> None:
        current, epoch = placement.bring_back(progress.state.variables), len(progress.records) + 1
        record = history.of_training(progress.metrics)
        if epoch % (plan.check_val_every_n_epoch or 1) == 0 or epoch == last_epoch():
            if len(split.validation):
                held_out = Evaluator(vae, current, data, split.validation)
                record |= history.of_validation(held_out, split.train, validation_key)
            if lacking := [metric for metric in plan.watched if metric not in record]:
                raise ValueError(
                    f"This run has no {some(lacking)} to watch, only {some(record, 16)}."
                )
        progress.records, progress.metrics = [*progress.records, record], []
        if plan.stopping and plan.stopping.best_epoch(progress.records) == epoch - 1:
            progress.best = current
        if epoch == _stalled_at(progress, plan) < last_epoch():  # Anneal the best epoch.
            _adjust(progress, n_steps=last_epoch() * feed.steps_per_epoch)
            progress.state = progress.state.replace(variables=progress.best)
        plateaus = [*plan.tuning.plateau.runs_out(progress.records)] if plan.tuning.plateau else []
        if epoch in plateaus:
            _adjust(progress, peak_rate=plan.tuning.rate_after(len(plateaus)))

    if progress.scans_done:
        yield so_far()
    leads = placement.n_processes == 1 or jax.process_index() == 0
    scans = _finite_scans(progress, feed.scans(n_epochs, rng, progress.scans_done), placement)
    with tqdm(
        initial=progress.scans_done * feed.scan_shape[0],
        total=n_epochs * feed.steps_per_epoch,
        desc="Training",
        unit="step",
        disable=not (plan.enable_progress_bar and leads),
    ) as bar:
        while len(progress.records) < last_epoch():
            progress.state, info = next(scans)
            progress.scans_done += 1
            progress.metrics.append(np.mean(info, axis=1, dtype=float).tolist())
            status = f"epoch {len(progress.records) + 1}/{n_epochs}, loss {-info.elbo.mean():.1f}"
            bar.set_postfix_str(status, refresh=False)
            bar.update(len(info.loss))
            if len(progress.metrics) == feed.scans_per_epoch:
                end_epoch()
            yield so_far()
            if checkpoints is not None and leads:
                checkpoints.keep(progress, last=len(progress.records) == last_epoch())
    if plan.stopping and len(progress.records) < n_epochs:
        best = plan.stopping.best_epoch(progress.records) or 0
        logger.info("Stopped early; keeping epoch %d.", best + 1)


def _start(
    vae: core.VAE, variables: Any, feed: Feed, plan: Plan, n_epochs: int, keys: list[Any]
) -> core.TrainState:
    init_key, run_key = keys
    n_steps, fresh = n_epochs * feed.steps_per_epoch, variables is None
    warmup = plan.kl_warmup_steps(feed.steps_per_epoch, fresh * recipe.KL_WARMUP_SHARE * n_steps)
    if variables is None:
        variables = core.init_variables(vae, init_key, _statistics(vae.config, feed))
    variables, largest_norm = _weighing_labels(variables, feed, plan), plan.tuning.gradient_clip_val
    optimizer = plan.optimizer or recipe.adjustable_optimizer(vae.config.n_genes, largest_norm)
    state = core.init(vae, run_key, variables, optimizer, warmup, plan.penalties, plan.objective)
    if plan.optimizer is not None:
        return state
    sizes = (n_steps, len(feed.rows), vae.config.n_genes, fresh)
    by_recipe = recipe.with_settings(state.optimizer_state, *sizes)
    return state.replace(
        optimizer_state=recipe.adjusted(by_recipe, **plan.tuning.optimizer_settings)
    )


def _weighing_labels(variables: core.Variables, feed: Feed, plan: Plan) -> core.Variables:
    """`variables`, with each label's weight in the loss set for this run's cells."""
    statistics, label = variables["statistics"], feed.data.covariates.label
    if "labels" not in statistics or label is None:
        return variables
    labels, balance = statistics["labels"], 1 if plan.tuning.n_samples_per_label else 0.5
    weights = label_weights(label[feed.rows], len(labels["weights"]), balance)
    weights *= plan.tuning.classification_ratio / CLASSIFICATION_WEIGHT
    return variables | {"statistics": statistics | {"labels": labels | {"weights": weights}}}


def _statistics(config: core.Config, feed: Feed) -> dict[str, Any]:
    data, rows = feed.data, feed.rows
    own = feed.placement.own_share(len(rows))
    blocks = (
        (slice(own.start + place.start, own.start + place.stop), counts)
        for place, counts in data.blocks(rows[own], "Summarising")
    )
    add_up = processes.add_up if feed.placement.n_processes > 1 else np.asarray
    return summarise_blocks(config, data.covariates.take(rows), data.totals[rows], blocks, add_up)


def _identity(
    state: core.TrainState, start: Any, feed: Feed, split: Split, plan: Plan, n_epochs: int
) -> dict[str, str]:
    """What must be the same for two runs to be one."""
    shown_otherwise = {"optimizer", "penalties", "objective", "split"}
    harmless = {"devices", "enable_progress_bar", "checkpoint_dir", "checkpoint_seconds"}
    numbers = [item for item in vars(plan).items() if item[0] not in shown_otherwise | harmless]
    settings = f"{numbers} for {n_epochs} epochs"
    program, is_usual = "", plan.objective is core.negative_elbo and not plan.penalties
    if plan.optimizer or not is_usual or state.vae != core.VAE(state.vae.config):
        # The user's own parts are code, so only the program of a step shows what they do.
        blank = np.zeros((2, state.vae.config.n_genes), np.float32)
        cells = feed.data.covariates.take(feed.rows[:2])._replace(counts=blank)
        program = core.train_step.lower(state, cells).as_text()
    return {
        "data": fingerprint(feed.data.facts.checksum, feed.data.covariates),
        "model": fingerprint(state.vae.config, start),
        "seed": fingerprint(state.key),
        "settings": fingerprint(settings, split, feed.scan_shape, state.optimizer_state, program),
    }


def _stalled_at(progress: Progress, plan: Plan) -> Any:
    """The epochs that had run when early stopping lost patience, or infinity."""
    return next(plan.stopping.runs_out(progress.records), math.inf) if plan.stopping else math.inf


def _adjust(progress: Progress, **settings: float) -> None:
    optimizer_state = recipe.adjusted(progress.state.optimizer_state, **settings)
    progress.state = progress.state.replace(optimizer_state=optimizer_state)


def _finite_scans(
    progress: Progress, scans: Iterator[core.Cells], placement: Placement
) -> Iterator[tuple[core.TrainState, Any]]:
    """Run each scan from `progress.state`, and yield the state and metrics if they are finite.

    A state's `optimizer_state` lasts only until the next scan, which updates it in place.
    """
    options = {"out_shardings": placement.whole, "donate_argnames": "optimizer_state"}
    run_scan = tuned(_checked_scan, placement.platform, **options)
    scan = next(scans, None)
    state: Any = None
    while scan is not None:
        if state is not progress.state:  # At the start, and when the run goes back to anneal.
            state = placement.replicate(progress.state)
        first_step = int(state.step)
        # Only the optimiser's state is donated, as the variables must outlive a failed scan.
        donated, state = state.optimizer_state, state.replace(optimizer_state=None)
        state, info, finite = run_scan(state, donated, scan)
        scan = next(scans, None)  # The device is still training while the host prepares this.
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


def _checked_scan(state: core.TrainState, optimizer_state: Any, cells: core.Cells) -> Any:
    state = state.replace(optimizer_state=optimizer_state)
    state, info = jax.lax.scan(core.train_step, state, cells)
    return state, info, jax.numpy.isfinite(ravel_pytree(state.variables)[0]).all()
