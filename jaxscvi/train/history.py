"""The figures of each epoch, and telling when one of them has stopped improving."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxscvi import core
from jaxscvi.evaluate.evaluator import Evaluator

Record = dict[str, float]  # The figures of one epoch, under scvi-tools' names.
_LOSSES = ("elbo_{}", "reconstruction_loss_{}", "kl_local_{}", "{}_loss")
_OF_LABELS = ("{}_classification_loss", "{}_accuracy", "{}_f1_score", "{}_calibration_error")
METRICS = [name.format(part) for name in _LOSSES + _OF_LABELS for part in ("train", "validation")]
_CONFIDENCE_BINS = 15
_SCORED_TRAINING_CELLS = 2000


def of_training(metrics: list[list[float]]) -> Record:
    """From the mean `StepInfo` of each of an epoch's scans."""
    mean: Any = core.StepInfo(*np.mean(metrics, axis=0).tolist())
    return _losses("train", mean.reconstruction, mean.kl_z + mean.kl_library, mean.loss)


def of_validation(held_out: Evaluator, training_rows: np.ndarray, key: np.ndarray) -> Record:
    """The held-out cells' figures; with labels, also the classifier's on some training cells."""
    terms = held_out.collect(_validating, key)
    reconstruction, kl, classification = (float(x.mean(dtype=float)) for x in terms[:3])
    record = _losses("validation", reconstruction, kl, kl - reconstruction + classification)
    if held_out.vae.config.n_labels and (label := held_out.data.covariates.label) is not None:
        rows = training_rows[label[training_rows] >= 0]
        rows = rows[:: max(1, len(rows) // _SCORED_TRAINING_CELLS)]
        record |= _of_labels("validation", terms[3], label[held_out.rows])
        if len(rows):
            log_q = held_out.on(rows).collect(_validating, key)[3]
            record |= _of_labels("train", log_q, label[rows])
    return record


def _validating(vae: core.VAE, variables: core.Variables, key: Any, cells: core.Cells) -> tuple:
    terms = vae.apply(variables, key, cells)
    classification = jnp.broadcast_to(terms.classification, terms.kl_z.shape)
    found = (terms.reconstruction, terms.kl_z + terms.kl_library, classification)
    if not vae.config.n_labels:
        return found
    return *found, vae.apply(variables, terms.posterior.z_loc, method="classify")


def _losses(part: str, reconstruction: float, kl: float, loss: float) -> Record:
    return _named(_LOSSES, part, kl - reconstruction, -reconstruction, kl, loss)


def _of_labels(part: str, log_q: np.ndarray, label: np.ndarray) -> Record:
    log_q, label = log_q[label >= 0], label[label >= 0]
    if not len(label):
        return {}
    is_right, confidence = log_q.argmax(axis=1) == label, np.exp(log_q.max(axis=1))
    bins = np.minimum(confidence * _CONFIDENCE_BINS, _CONFIDENCE_BINS - 1).astype(int)
    calibration_error = np.abs(np.bincount(bins, is_right - confidence)).sum() / len(label)
    cross_entropy, accuracy = -log_q[np.arange(len(label)), label].mean(), is_right.mean()
    # scvi-tools' F1 score is the micro-average, which is the accuracy.
    return _named(_OF_LABELS, part, cross_entropy, accuracy, accuracy, calibration_error)


def _named(names: tuple[str, ...], part: str, *values: Any) -> Record:
    return {name.format(part): float(x) for name, x in zip(names, values, strict=True)}


class Patience(NamedTuple):
    """Watches a `metric`, in the epochs from `start` on that measured it.

    It runs out after `n_checks` in a row that do not better the best by over `least_gain`.
    """

    metric: str
    n_checks: int
    least_gain: float = 0.0
    start: int = 0
    mode: str = "min"

    def best_epoch(self, records: list[Record]) -> int | None:
        """The position of the best record, if any counts yet."""
        losses = self._losses(records)
        return min(losses, key=losses.__getitem__, default=None)

    def runs_out(self, records: list[Record]) -> Iterator[int]:
        """The number of epochs that had run at each time. It starts afresh after each."""
        best, n_failed = np.inf, 0
        for epoch, loss in self._losses(records).items():
            best, n_failed = (loss, 0) if loss < best - self.least_gain else (best, n_failed + 1)
            if n_failed == self.n_checks:
                yield epoch + 1
                n_failed = 0

    def _losses(self, records: list[Record]) -> dict[int, float]:
        sign = 1 if self.mode == "min" else -1
        counted = list(enumerate(records))[self.start :]
        return {i: sign * record[self.metric] for i, record in counted if self.metric in record}
