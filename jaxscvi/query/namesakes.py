"""Choosing a cell's batch where its label could mean several of the model's."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from jaxscvi import core
from jaxscvi.data.panels import Panels
from jaxscvi.data.schema import Schema
from jaxscvi.evaluate.evaluator import Evaluator
from jaxscvi.query.departure import LEAST_CELLS, WORTH_ADAPTING, WORTH_REFUSING, departures
from jaxscvi.support.messages import slot, some

_SWITCH = 10.0  # The nats of evidence that it takes to change batch from one row to the next.
_SHUFFLED = 0.2  # The nats a cell by which a random order must explain the rows better.


def likeliest_batches(
    evaluator: Evaluator, schema: Schema, obs: pd.DataFrame, earlier: np.ndarray | None = None
) -> np.ndarray:
    """Each cell's batch, of shape (cells,). Where its label could mean several, the counts choose.

    The evaluator's data come from `Schema.encode`, and its rows are the cells to decide. An
    `earlier` decision for the same cells stands while their labels allow it.
    """
    batch, (labels, candidates) = evaluator.data.covariates.batch.copy(), schema.candidates(obs)
    for label, codes in enumerate(candidates):
        codes = [code for code in codes if code < evaluator.vae.config.n_batches]
        if len(codes) < 2:
            continue
        rows = evaluator.rows[labels[evaluator.rows] == label]
        if earlier is not None and np.isin(earlier[rows], codes).all():
            batch[rows] = earlier[rows]
        elif len(rows):
            evaluator.data.require_counts("Choosing between batches of one name")
            batch[rows] = _choose(evaluator.on(rows), schema, np.array(codes))
    return batch


def _choose(evaluator: Evaluator, schema: Schema, codes: np.ndarray) -> np.ndarray:
    """All the rows in one batch, but for stretches that fit another, as in joined data."""
    scores = _scores(evaluator, codes, schema.measured_by(codes).min(axis=0))
    path = _best_path(scores)
    n_switches = np.count_nonzero(np.diff(path))
    in_stretches = scores[np.arange(len(path)), path].sum() - _SWITCH * n_switches
    sizes = np.bincount(scores.argmax(axis=1), minlength=len(codes)) + 1
    one_by_one = scores + np.log(sizes / sizes.sum())
    shuffled = logsumexp(one_by_one, axis=1).sum() > in_stretches + _SHUFFLED * len(path)
    chosen = codes[one_by_one.argmax(axis=1) if shuffled else path]

    sizes = pd.Series(chosen).value_counts()
    main, parts = sizes.index[0], sizes.index[1:][sizes.iloc[1:] >= LEAST_CELLS]
    if len(parts):  # To fit a batch better than the main one is not yet to fit it.
        batch, in_part = evaluator.data.covariates.batch.copy(), np.isin(chosen, parts)
        batch[evaluator.rows] = chosen
        data = schema.in_batches(evaluator.data, batch)
        of_parts = evaluator._replace(data=data, rows=evaluator.rows[in_part])
        found = departures(of_parts, chosen[in_part], by_shares_first=True)
        limit = WORTH_ADAPTING if shuffled else WORTH_REFUSING
        parts = parts.difference(found.index[found > limit])
    if shuffled and len(parts):
        raise ValueError(
            f"These cells are a mixture of the batches "
            f"{some(schema.batches[code] for code in (main, *parts))}, in no order, and their "
            f"counts cannot place each one surely. Put those names in "
            f"{slot('obs', schema.fields.batch_key)}, or pass each batch's cells on their own."
        )
    return np.where(np.isin(chosen, parts), chosen, main)


def _scores(evaluator: Evaluator, codes: np.ndarray, genes: np.ndarray) -> np.ndarray:
    """The ELBO of each cell in each batch, on the mask `genes`: shape (cells, batches)."""
    data, scores = evaluator.data, []
    panels = data.panels & Panels(np.zeros(len(data), int), genes[None])
    for code in codes:
        covariates = data.covariates._replace(batch=np.full(len(data), code, np.int32))
        as_batch = evaluator._replace(data=replace(data, covariates=covariates, panels=panels))
        scores.append(as_batch.collect(core.elbo, np.zeros(2, np.uint32)))
    return np.stack(scores, axis=1, dtype=float)


def _best_path(scores: np.ndarray) -> np.ndarray:
    """Viterbi's path, which lets a cell borrow evidence from the rows around it."""
    behind = np.empty_like(scores)  # How far the best path to each batch is behind the best of all.
    before = np.zeros(scores.shape[1])
    for i, score in enumerate(scores):
        total = np.maximum(before, -_SWITCH) + score
        before = behind[i] = total - total.max()
    path = behind.argmax(axis=1)
    for i in range(len(path) - 2, -1, -1):
        if behind[i, path[i + 1]] >= -_SWITCH:
            path[i] = path[i + 1]
    return path
