"""Training a model, and what a run leaves behind."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, NoReturn

import jax
import numpy as np
import optax
import pandas as pd

from jaxscvi import core
from jaxscvi.core.recipe import is_long_run
from jaxscvi.evaluate.evaluator import Evaluator
from jaxscvi.model.arguments import checking_arguments, passing_on_to
from jaxscvi.model.state import Stage, State
from jaxscvi.query import mapping
from jaxscvi.support import device
from jaxscvi.support.messages import logger, some, those_named_by
from jaxscvi.train import loop
from jaxscvi.train import split as splits
from jaxscvi.train.history import Record
from jaxscvi.train.plan import Plan
from jaxscvi.train.tuning import Tuning

Callback = Callable[[Any, int, Record], Any]


class History(dict[str, pd.DataFrame]):
    """A one-column DataFrame for each metric."""

    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(
            f"The history has no {name!r}, only {some(self, 16) or 'nothing'}. The figures of "
            "held-out cells and of labels need train_size or check_val_every_n_epoch."
        )


@checking_arguments
class Training(State):
    """`train`, and its record."""

    @passing_on_to(Tuning)
    def train(
        self,
        max_epochs: int | None = None,
        *,
        n_epochs: int | None = None,
        batch_size: int | None = None,
        train_size: float | None = None,
        validation_size: float | None = None,
        shuffle_set_split: bool = True,
        split: Sequence[Any] | None = None,
        check_val_every_n_epoch: int | None = None,
        early_stopping: bool = False,
        early_stopping_patience: int = 12,
        early_stopping_monitor: str = "elbo_validation",
        early_stopping_mode: str = "min",
        early_stopping_min_delta: float = 0.0,
        early_stopping_warmup_epochs: int = 0,
        optimizer: optax.GradientTransformation | None = None,
        n_epochs_kl_warmup: float | None = None,
        n_steps_kl_warmup: int | None = None,
        penalties: Sequence[core.Penalty] = (),
        objective: core.Penalty = core.negative_elbo,
        callbacks: Sequence[Callback] | None = None,
        enable_progress_bar: bool = True,
        accelerator: str | None = "auto",
        devices: Any = None,
        checkpoint_dir: str | PathLike[str] | None = None,
        checkpoint_seconds: float = 60,
        **tuning: Any,
    ) -> None:
        """Fit the model, or go on from where it is. Ctrl-C stops it and keeps the model so far.

        Parameters
        ----------
        max_epochs
            The most epochs to run. The run is shorter if more would overfit, unless you bring
            your own `optimizer`. A warm-up that you ask for adds to its length.
        n_epochs, batch_size
            The exact epochs, and the minibatch. By default they follow from the size of the data.
        train_size, validation_size
            The shares of cells to train on, and to give "elbo_validation". Each is by default all
            that the other leaves; any cells left over are for testing. With neither, all cells
            train, or 95% if the run stops early or is given `check_val_every_n_epoch`.
        shuffle_set_split
            False takes those parts in the order of the cells, and not at random.
        split
            In place of shares, a list of the cells to train on, to validate on and to test on.
        check_val_every_n_epoch
            How often to score the validation cells. The last epoch always does.
        early_stopping, early_stopping_patience
            Stop after that many checks without a better validation loss. The best epoch then
            anneals for a few more, unless you bring your own `optimizer`.
        early_stopping_monitor, early_stopping_mode
            Another metric of the `history` to watch, and whether its best is its "min" or "max".
        early_stopping_min_delta, early_stopping_warmup_epochs
            The gain that counts as better, and the epochs to run before watching.
        optimizer
            Any optax optimiser, in place of `jaxscvi.core.default_optimizer`.
        n_epochs_kl_warmup, n_steps_kl_warmup
            How long the KL weight takes to reach 1. By default 2% of a first run, and none later.
        penalties, objective
            Extra terms in the loss, such as ``[jaxscvi.core.MMD()]``; and its main term.
        callbacks
            Functions ``f(model, epoch, metrics)`` to call after each epoch, with its row of the
            `history` as a dict. One that raises `StopIteration` ends the run.
        enable_progress_bar
            Whether to show progress.
        accelerator
            "cpu", "gpu" or "tpu". By default that of the model's `device`.
        devices
            Those to share each minibatch between: "all", how many, a list of their numbers or of
            JAX devices, or a mesh. By default one.
        checkpoint_dir, checkpoint_seconds
            Keep a checkpoint in this folder, that often. The same call resumes from it.
        **tuning
            Changes to the recipe, such as `lr`. See `Tuning`.
        """
        devices = device.chosen(accelerator or "auto", devices)
        plan = Plan(**those_named_by(Plan, **locals() | {"tuning": Tuning(**tuning)}))
        callbacks, config = _checked(callbacks or ()), self.vae.config
        if (
            of_labels := {"classification_ratio", "n_samples_per_label"} & {*tuning}
        ) and not config.n_labels:
            raise TypeError(f"{some(of_labels)} is for SCANVI, which learns labels.")
        data, before = self._training_data(), self.contents
        if not len(rows := mapping.trainable_rows(config, data)):
            if config.query_adds_levels:
                raise ValueError("Only the model's query trains, and these data hold none of it.")
            logger.warning("The reference has all of the query's batches, so nothing is trained.")
            return
        parts = splits.split(data, rows, plan, self.seed)
        if plan.folder and self._interrupted and self._interrupted[0] == plan.folder:
            before = self._interrupted[1]
        self._interrupted, roles = (plan.folder, before), parts.roles(len(data))
        run = loop.run(
            self.vae, before.variables, data, parts, plan, self.seed, len(before.history)
        )
        try:
            with jax.set_mesh(None):  # `devices` says where to train, whatever mesh is in use.
                for variables, history in run:
                    n_seen, self._split = len(self._history), roles
                    self._keep(variables, before.history + history)
                    if not self._called_back(callbacks, n_seen):
                        break
        except KeyboardInterrupt:
            kept = "The model so far is kept" if self.is_trained else "The model is still untrained"
            logger.warning(f"Training was interrupted after {len(self._history)} epoch(s). {kept}.")
            return
        self._interrupted = None
        if not config.earlier_levels:
            self._record_fit(Evaluator(self.vae, self.variables, data, rows))

    def _keep(self, variables: core.Variables, history: list[Record]) -> None:
        self._variables, self._history = variables, history
        self._require_data().batches_checked = True
        if not self.vae.config.reference_is_frozen:
            self._forget_earlier_weights()
            self.schema.long_trained &= not self.vae.config.earlier_levels
        if history or self._stage is Stage.NEW:
            self._stage = Stage.TRAINED

    def _called_back(self, callbacks: Sequence[Callback], n_seen: int) -> bool:
        """Show the callbacks the epochs after the first `n_seen`. Return whether to go on."""
        try:
            for epoch in range(n_seen, len(self._history)):
                for callback in callbacks:
                    callback(self, epoch, dict(self._history[epoch]))
        except StopIteration:
            return False
        return True

    def _record_fit(self, reference: Evaluator) -> None:
        """Note what later cells are judged against, once a reference has trained."""
        if is_long_run(len(self._history), len(reference.rows), self.vae.config.n_genes):
            self.schema = replace(self.schema, long_trained=True)

    @property
    def history(self) -> dict[str, pd.DataFrame]:
        """A one-column DataFrame for each metric, with a row for each epoch that measured it.

        As in scvi-tools they are losses: "elbo_train" and "elbo_validation" are negative ELBOs.
        """
        table = pd.DataFrame(self._history).rename_axis("epoch")
        return History({name: table[[name]].dropna() for name in table.columns})

    history_ = history

    def _indices(self, part: str) -> np.ndarray | None:
        role = splits.Split._fields.index(part)
        return None if self._split is None else np.flatnonzero(self._split == role)

    @property
    def train_indices(self) -> np.ndarray | None:
        """The positions of the cells that the last run trained on, or None if there was none."""
        return self._indices("train")

    @property
    def validation_indices(self) -> np.ndarray | None:
        """Those of the cells that gave its "elbo_validation"."""
        return self._indices("validation")

    @property
    def test_indices(self) -> np.ndarray | None:
        """Those of the cells that it set aside."""
        return self._indices("test")

    train_indices_, validation_indices_ = train_indices, validation_indices
    test_indices_ = test_indices


def _checked(callbacks: Any) -> Sequence[Callback]:
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TypeError(
            "callbacks is a list of functions f(model, epoch, metrics). In place of Lightning's, "
            f"write one of those, or pass early_stopping or checkpoint_dir: {callbacks!r}."
        )
    return callbacks
