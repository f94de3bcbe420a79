"""Which batch cells belong to, judged by their counts. A name proves nothing: many are called "0".

docs/annotation.md gives the method, and how its limits were set.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp, softmax

from jaxscvi import core
from jaxscvi.chunks import Job
from jaxscvi.core.cells import only_measured
from jaxscvi.core.statistics import indicator
from jaxscvi.data.panels import Panels
from jaxscvi.data.schema import Schema
from jaxscvi.messages import some

# Departures, in natural-log fold change of the typical gene. Adapting to a batch that was known
# costs little, while a false refusal stops a program, so that needs stronger evidence.
WORTH_ADAPTING, WORTH_REFUSING = 0.03, 0.1
_CELLS_PER_GROUP, _LEAST_CELLS_PER_GROUP, _CELLS_IN_ALL = 256, 32, 20_000
_MOST_GENES, _LEAST_GENES, _LEAST_COUNTS = 200, 20, 5
_SWITCH = 10.0  # The nats of evidence that it takes to change batch from one row to the next.

Chunk = tuple[slice, tuple[np.ndarray, np.ndarray, np.ndarray]]


def strangers(job: Job, groups: np.ndarray, limit: float, schema: Schema) -> np.ndarray:
    """The groups whose counts are not like those of the batch that they are encoded in.

    Parameters
    ----------
    job, groups
        The cells, and a code for each.
    limit
        `WORTH_ADAPTING` or `WORTH_REFUSING`.
    """
    limit *= 1 if schema.long_trained else 3
    if not len(groups):
        return groups
    cells = pd.DataFrame({"row": job.rows, "group": groups})[job.data.totals[job.rows] > 0]
    size = _CELLS_IN_ALL // max(cells.group.nunique(), 1)
    size = int(np.clip(size, _LEAST_CELLS_PER_GROUP, _CELLS_PER_GROUP))
    cells = cells.sample(frac=1, random_state=0).groupby("group").head(size).sort_values("row")
    if limit > WORTH_ADAPTING and len(cells):
        # A whole batch matches its stored gene shares, which needs no network, trained or not.
        job = job._replace(rows=cells.row.to_numpy())
        cells = cells[cells.group.isin(_departing(job, cells.group, _by_shares(job), 0))]
    if not len(cells):
        return groups[:0]
    job = job._replace(rows=cells.row.to_numpy())
    return _departing(job, cells.group, job.chunks(_checking_batches), limit)


def require_named_batches(job: Job, schema: Schema) -> None:
    """Raise `ValueError` if any batch of `job` is plainly not the model's batch of that name."""
    batch = job.data.covariates.batch[job.rows]
    # Without a batch's gene shares, which scvi-tools does not save, the model may be what is off.
    known = np.ptp(known_log_shares(job.vae.config, job.variables), axis=1)[batch] > 0
    found = strangers(job._replace(rows=job.rows[known]), batch[known], WORTH_REFUSING, schema)
    if len(found):
        names = some(schema.batches[code] for code in found)
        like = "those it was trained on" if schema.fields.batch_key is None else f"batch {names}"
        raise ValueError(
            f"The model would take these cells as more of {like}, but their counts show another "
            "batch, whose effect would pass for biology. To map them onto the model, use "
            "load_query_data(adata, model), then train()."
        )


def known_log_shares(config: core.Config, variables: core.Variables) -> np.ndarray:
    """Each batch's gene shares, as logarithms, or zeros if not known: shape (batches, genes)."""
    statistics = variables["statistics"]
    of_queries = np.zeros((config.n_batches - config.reference_levels[0], config.n_genes))
    return np.vstack([statistics["log_shares"], statistics.get("query_log_shares", of_queries)])


def _checking_batches(vae: core.VAE, variables: core.Variables, cells: core.Cells) -> Any:
    expected = only_measured(cells, core.count_moments(vae, variables, cells)[0])
    return only_measured(cells, cells.counts), expected, core.encode(vae, variables, cells).z_loc


def _by_shares(job: Job) -> Iterator[Chunk]:
    """As `_checking_batches`, but expecting of each cell the average shares of its batch."""
    shares = softmax(known_log_shares(job.vae.config, job.variables), axis=1)
    for start in range(0, len(job.rows), _CELLS_PER_GROUP):
        place = slice(start, start + _CELLS_PER_GROUP)
        cells = job.data.dense(job.rows[place])
        measured = True if cells.measured is None else cells.measured
        counts = cells.counts * measured
        expected = shares[cells.batch] * measured
        expected *= counts.sum(axis=1, keepdims=True) / expected.sum(axis=1, keepdims=True)
        yield place, (counts, expected, np.zeros((len(counts), 1)))


def _departing(job: Job, groups: pd.Series, chunks: Iterable[Chunk], limit: float) -> np.ndarray:
    codes, names = pd.factorize(groups)
    totals = pd.Series(job.data.totals[job.rows])
    weights = 1 / (totals + totals.groupby(codes).transform("median"))  # No deep cell dominates.
    weights = (weights / weights.groupby(codes).transform("mean")).to_numpy()[:, None]
    sums: list[Any] = []
    for place, (counts, expected, z) in chunks:
        w = weights[place]
        terms = (w * counts, w * expected, (w * (counts - expected)) ** 2, z, z**2)
        sums = sums or [np.zeros((len(names), term.shape[1])) for term in terms]
        present, local = np.unique(codes[place], return_inverse=True)
        for total, term in zip(sums, terms, strict=True):
            total[present] += indicator(local, len(present)) @ term
    observed, expected, squares, z, z_squared = sums
    # Cells of one type share the model's errors for that type, so they get more room.
    alike = (z**2).sum(axis=1) / (np.bincount(codes) * z_squared.sum(axis=1) + 1e-12)
    departures = np.array(list(map(_departure, observed, expected, squares)))
    return np.asarray(names[departures > limit * (1 + 3 * alike)])


def _departure(observed: np.ndarray, expected: np.ndarray, squares: np.ndarray) -> float:
    """The spread of the abundant genes' log fold changes, beyond that of sampling.

    It rests on a median, so that a change in a few genes, such as a treatment's, does not count.
    """
    mean = (observed + expected) / 2
    genes = np.argsort(-mean)[:_MOST_GENES]
    genes = genes[mean[genes] >= _LEAST_COUNTS]
    if len(genes) < _LEAST_GENES:
        return 0.0
    change = np.log((observed[genes] + 1) / (expected[genes] + 1))
    # The model's own expectation was learned from a sample too, which doubles the noise.
    noise = 2 * np.maximum(squares, mean)[genes] / (mean[genes] + 1) ** 2
    excess = (change - np.median(change)) ** 2 / 0.455 - noise  # The median of a chi-square.
    return float(np.sqrt(max(np.quantile(excess, 0.5 - 0.5 / np.sqrt(len(genes))), 0)))


def likeliest_batches(
    job: Job, schema: Schema, obs: pd.DataFrame, earlier: np.ndarray | None = None
) -> np.ndarray:
    """Each cell's batch, of shape (cells,). Where its label could mean several, the counts choose.

    `job.data` comes from `Schema.encode`, and `job.rows` are the cells to decide. An `earlier`
    decision for the same cells stands while their labels allow it.
    """
    batch, (labels, candidates) = job.data.covariates.batch.copy(), schema.candidates(obs)
    for label, codes in enumerate(candidates):
        codes = [code for code in codes if code < job.vae.config.n_batches]
        if len(codes) < 2:
            continue
        rows = job.rows[labels[job.rows] % len(candidates) == label]
        if earlier is not None and np.isin(earlier[rows], codes).all():
            batch[rows] = earlier[rows]
        elif len(rows):
            scores = _scores(job._replace(rows=rows), codes, schema.measured_by(codes))
            batch[rows] = np.array(codes)[_choose(scores)]
    return batch


def _scores(job: Job, codes: list[int], measured: np.ndarray) -> np.ndarray:
    """The ELBO of each cell in each batch, on the genes that all have: shape (cells, batches)."""
    data, scores = job.data, []
    panels = data.panels & Panels(np.zeros(len(data), int), measured.min(axis=0)[None])
    for code, genes in zip(codes, measured, strict=True):
        covariates = data.covariates._replace(batch=np.full(len(data), code, np.int32))
        as_batch = job._replace(data=replace(data, covariates=covariates, panels=panels))
        scores.append(as_batch.collect(core.elbo, np.zeros(2, np.uint32)))
        if not genes.all():  # A count in a gene that the batch lacks speaks against it.
            scores[-1] -= 3 * _SWITCH * (data.totals_in(~genes, job.rows) > 0)
    return np.stack(scores, axis=1, dtype=float)


def _choose(scores: np.ndarray) -> np.ndarray:
    """Each row's column: in stretches, as in joined data, unless they are plainly shuffled."""
    path = _best_path(scores)
    in_stretches = scores[np.arange(len(path)), path].sum() - _SWITCH * np.count_nonzero(
        np.diff(path)
    )
    sizes = np.bincount(scores.argmax(axis=1), minlength=scores.shape[1]) + 1
    shuffled = scores + np.log(sizes / sizes.sum())
    if logsumexp(shuffled, axis=1).sum() > in_stretches + _SWITCH + 0.2 * len(path):
        return shuffled.argmax(axis=1)
    return path


def _best_path(scores: np.ndarray) -> np.ndarray:
    """Viterbi's path, which lets a cell borrow evidence from the rows around it."""
    behind = np.zeros_like(scores)  # How far the best path to each batch is behind the best of all.
    for i, score in enumerate(scores):
        total = np.maximum(behind[i - 1], -_SWITCH) + score
        behind[i] = total - total.max()
    path = behind.argmax(axis=1)
    for i in range(len(path) - 2, -1, -1):
        if behind[i, path[i + 1]] >= -_SWITCH:
            path[i] = path[i + 1]
    return path
