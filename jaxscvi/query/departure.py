"""How far cells' counts depart from what the model knows of the batch that they are put in.

A name proves nothing: many batches are called "0". docs/annotation.md gives the method.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from jaxscvi import core
from jaxscvi.core.cells import only_measured
from jaxscvi.core.statistics import add_by_code
from jaxscvi.data.schema import Schema
from jaxscvi.evaluate.evaluator import Evaluator
from jaxscvi.support.messages import some

# Departures, in natural-log fold change of the typical gene. Adapting to a batch that was known
# costs little, while a false refusal stops a program, so that needs stronger evidence.
WORTH_ADAPTING, WORTH_REFUSING = 0.03, 0.1
LEAST_CELLS = 20  # Fewer cells that depart may be outliers, and not another batch.
_CELLS_PER_GROUP, _LEAST_CELLS_PER_GROUP, _CELLS_IN_ALL = 256, 32, 20_000
_STRETCH, _MOST_STRETCHES = 200, 8
_MOST_GENES, _LEAST_GENES, _LEAST_COUNTS = 200, 20, 5
_ROOM_FOR_ONE_TYPE = 3  # Cells of one type share the model's errors, so may depart this much more.

Chunk = tuple[slice, tuple[np.ndarray, np.ndarray, np.ndarray]]


def limit_for(limit: float, long_trained: bool) -> float:
    """`limit`, or more for a model that may not fit even its own cells."""
    return limit if long_trained else 3 * limit


def new_groups(
    evaluator: Evaluator, groups: np.ndarray, names: list[str], schema: Schema
) -> np.ndarray:
    """The `groups`, one code for each row, that are not the batch that their `names` suggest.

    Raise `ValueError` for one that is that batch in part.
    """
    whole = departures(evaluator, groups, by_shares_first=not schema.long_trained)
    is_new = whole > limit_for(WORTH_ADAPTING, schema.long_trained)
    for group, found in _by_stretch(evaluator, groups).items():
        has_own_cells = not is_new.get(group, False) or (found == 0).mean() >= 0.25
        if has_own_cells and found.max() > limit_for(WORTH_REFUSING, schema.long_trained):
            raise ValueError(
                f"By their counts, some of the cells of {names[group]!r} are the model's own "
                "batch, and some are another. Give the new cells a batch name of their own, or "
                "put them in a file of their own."
            )
    return whole.index[is_new].to_numpy()


def require_named_batches(evaluator: Evaluator, schema: Schema) -> None:
    """Raise `ValueError` if cells are plainly not from the model's batch that they name."""
    batch = evaluator.covariates.batch
    # Without a batch's gene shares, which scvi-tools does not save, the model may be what is off.
    known = np.ptp(known_log_shares(evaluator.vae.config, evaluator.variables), axis=1)[batch] > 0
    if (config := evaluator.vae.config).earlier_levels and not config.reference_is_frozen:
        known &= (
            batch >= config.earlier_levels[-1][0]
        )  # So it may if it has since left them behind.
    evaluator, batch = evaluator.on(evaluator.rows[known]), batch[known]
    found = departures(evaluator, batch, by_shares_first=True).to_dict()
    # A query may have trained only briefly, however long its reference did.
    n_sure = evaluator.vae.config.reference_levels[0] * schema.long_trained
    sure = batch < n_sure
    for code, of_stretches in _by_stretch(evaluator.on(evaluator.rows[sure]), batch[sure]).items():
        found[code] = max(found.get(code, 0), of_stretches.max())
    if codes := [c for c in found if found[c] > limit_for(WORTH_REFUSING, c < n_sure)]:
        names = some(schema.batches[code] for code in codes)
        like = "those it was trained on" if schema.fields.batch_key is None else f"batch {names}"
        raise ValueError(
            f"The model would take these cells as more of {like}, but their counts show another "
            "batch, whose effect would pass for biology. To map them onto the model, use "
            "load_query_data(adata, model), then train()."
        )


def departures(evaluator: Evaluator, groups: np.ndarray, by_shares_first: bool) -> pd.Series:
    """The departure of each of the `groups`, one code for each row, from a sample of its cells.

    With `by_shares_first`, a group that matches its batch's stored gene shares gets 0. That needs
    no network, trained or not, but is blind to the smallest batch effects.
    """
    cells = pd.DataFrame({"row": evaluator.rows, "group": groups})[evaluator.totals > 0]
    found = pd.Series(0.0, cells.group.unique())
    cells = cells[cells.groupby("group").row.transform("size") >= LEAST_CELLS]
    size = min(max(_CELLS_IN_ALL // max(len(found), 1), _LEAST_CELLS_PER_GROUP), _CELLS_PER_GROUP)
    cells = cells.sample(frac=1, random_state=0).groupby("group").head(size).sort_values("row")
    if by_shares_first and len(cells):
        evaluator = evaluator.on(cells.row.to_numpy())
        by_shares = _of_groups(evaluator, cells.group, _by_shares(evaluator))
        cells = cells[cells.group.map(by_shares) > 0]
    if len(cells):
        evaluator = evaluator.on(cells.row.to_numpy())
        found.update(_of_groups(evaluator, cells.group, evaluator.chunks(_checking_batches)))
    return found


def _by_stretch(evaluator: Evaluator, groups: np.ndarray) -> dict[int, pd.Series]:
    """The departures of runs of rows in each large group, which show a study joined onto it."""
    members = pd.Series(evaluator.rows).groupby(groups).indices
    most = min(_MOST_STRETCHES, _CELLS_IN_ALL // (_STRETCH * max(len(members), 1)))
    stretches = [
        (int(group), evaluator.rows[places[start : start + _STRETCH]])
        for group, places in members.items()
        if (n := min(most, len(places) // _STRETCH)) > 1
        for start in np.linspace(0, len(places) - _STRETCH, n).astype(int)
    ]
    if not stretches:
        return {}
    owners, rows = zip(*stretches, strict=True)
    numbers = np.arange(len(rows)).repeat(_STRETCH)
    found = departures(evaluator.on(np.concatenate(rows)), numbers, by_shares_first=True)
    return dict(iter(found.groupby(np.array(owners)[found.index])))


def known_log_shares(config: core.Config, variables: core.Variables) -> np.ndarray:
    """Each batch's gene shares, as logarithms, or zeros if not known: shape (batches, genes)."""
    statistics = variables["statistics"]
    of_queries = np.zeros((config.n_batches - config.reference_levels[0], config.n_genes))
    return np.vstack([statistics["log_shares"], statistics.get("query_log_shares", of_queries)])


def _checking_batches(vae: core.VAE, variables: core.Variables, cells: core.Cells) -> Any:
    parameters = core.likelihood_parameters(vae, variables, cells)
    expected = only_measured(cells, (1 - parameters["dropout"]) * parameters["mean"])
    return only_measured(cells, cells.counts), expected, core.encode(vae, variables, cells).z_loc


def _by_shares(evaluator: Evaluator) -> Iterator[Chunk]:
    """As `_checking_batches`, but expecting of each cell the average shares of its batch."""
    shares = softmax(known_log_shares(evaluator.vae.config, evaluator.variables), axis=1)
    for start in range(0, len(evaluator.rows), _CELLS_PER_GROUP):
        place = slice(start, start + _CELLS_PER_GROUP)
        cells = evaluator.data.dense(evaluator.rows[place])
        measured = True if cells.measured is None else cells.measured
        counts = cells.counts * measured
        expected = shares[cells.batch] * measured
        expected *= counts.sum(axis=1, keepdims=True) / expected.sum(axis=1, keepdims=True)
        yield place, (counts, expected, np.zeros((len(counts), 1)))


def _of_groups(evaluator: Evaluator, groups: pd.Series, chunks: Iterable[Chunk]) -> pd.Series:
    codes, names = pd.factorize(groups)
    totals = pd.Series(evaluator.totals)
    weights = 1 / (totals + totals.groupby(codes).transform("median"))  # No deep cell dominates.
    weights = (weights / weights.groupby(codes).transform("mean")).to_numpy()[:, None]
    sums: list[Any] = []
    for place, (counts, expected, z) in chunks:
        w = weights[place]
        terms = (w * counts, w * expected, (w * (counts - expected)) ** 2, z, z**2)
        sums = sums or [np.zeros((len(names), term.shape[1])) for term in terms]
        for total, term in zip(sums, terms, strict=True):
            add_by_code(total, codes[place], term)
    observed, expected, squares, z, z_squared = sums
    # From 0 for cells that spread over the whole latent space, to 1 for cells at one point of it.
    alike = (z**2).sum(axis=1) / (np.bincount(codes) * z_squared.sum(axis=1) + 1e-12)
    found = np.array(list(map(_departure, observed, expected, squares)))
    return pd.Series(found / (1 + _ROOM_FOR_ONE_TYPE * alike), names)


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
    one_error_under_median = 0.5 - 0.5 / np.sqrt(len(genes))
    return float(np.sqrt(max(np.quantile(excess, one_error_under_median), 0)))
