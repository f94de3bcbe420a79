"""Where the model of proteins starts: a first split of each into background and foreground."""

from typing import Any

import numpy as np

from jaxscvi.core.parts.protein import LEAST_LIFT

_MOST_CELLS = 20_000
_FEATURE_WEIGHT = 2  # A protein says more of a cell than a gene does.
# These three are natural logarithms.
_LEAST_GAP = 1.5  # Between the two clusters.
_HIGHEST_BACKGROUND = 1.5  # Above the typical protein's. One that lies higher is on every cell.
_LARGEST_BATCH_EFFECT = 1.0  # On one protein. A batch that departs further has other types of cell.


def protein_statistics(counts: np.ndarray, batch: np.ndarray, members: Any) -> dict[str, Any]:
    """From `counts` with NaN if unmeasured, and the sparse `members` of each covariate's column."""
    measured, step = ~np.isnan(counts), 1 + len(counts) // _MOST_CELLS
    level_shares = members @ measured / np.maximum(measured.sum(axis=0), 1)
    logs, batch = np.ma.masked_invalid(np.log1p(counts[::step])), batch[::step]
    effects = _batch_effects(logs, batch, level_shares)
    logs = logs - effects[batch]

    def mean_where(chosen: Any) -> Any:
        return np.ma.masked_where(~chosen.filled(False), logs).mean(axis=0)

    cut = logs.mean(axis=0)
    for _ in range(10):  # k-means, with two clusters that lie well apart.
        low = mean_where(logs <= cut)
        low = np.minimum(low, np.ma.median(low) + _HIGHEST_BACKGROUND)
        high = np.maximum(mean_where(logs > cut).filled(0), low + _LEAST_GAP)
        cut = (low + high) / 2
    background, n_high = np.maximum(np.expm1(low), 0.01), (logs > cut).sum(axis=0)
    is_seen = (counts > 0).any(axis=0)  # The encoder learns no weights for any other.
    found = {
        "feature_mean": logs.mean(axis=0),
        "feature_scale": _FEATURE_WEIGHT * is_seen / (logs.std(axis=0) + 0.1),
        "log_background": np.log(background),
        "log_lift": np.log(np.maximum(np.expm1(high) / background - LEAST_LIFT, 1)),
        "logits": np.log((n_high + 1) / (logs.count(axis=0) - n_high + 1)),
        "batch_effects": effects,
        "level_shares": level_shares,
    }
    return {name: np.ma.filled(values, 0).astype(np.float32) for name, values in found.items()}


def _batch_effects(logs: Any, batch: np.ndarray, level_shares: np.ndarray) -> np.ndarray:
    """How far each protein's low counts lie above those of the average batch."""
    lows: Any = np.ma.masked_all(level_shares.shape)
    for code in np.unique(batch):
        own = np.ma.sort(logs[batch == code], axis=0)
        lows[code] = own[own.count(axis=0) // 5, np.arange(own.shape[1])]
    effects = lows - np.ma.average(lows, axis=0, weights=level_shares + 1e-9)
    typical = np.ma.median(effects, axis=1, keepdims=True)
    own = np.clip(effects - typical, -_LARGEST_BATCH_EFFECT, _LARGEST_BATCH_EFFECT)
    return np.ma.filled(typical + own, 0)
