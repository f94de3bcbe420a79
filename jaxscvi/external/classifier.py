"""From real and simulated droplets to the odds that each is a doublet."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from optax import sigmoid_binary_cross_entropy as cross_entropy
from scipy.special import expit, logit

from jaxscvi.compiler.hashed_noise import fan_in_uniform
from jaxscvi.compiler.programs import Program
from jaxscvi.external.droplets import Droplets

MINIBATCH, _N_FOLDS, _N_HIDDEN = 256, 4, 32
_BORROWED_CELLS = 500  # What the rate of all the lanes is worth in that of one.


class _Classifier(nn.Module):
    n_lanes: int

    @nn.compact
    def __call__(self, features: Array, lane: Array) -> Array:
        dense = partial(nn.Dense, kernel_init=fan_in_uniform(1))
        by_lane = self.param("by_lane", nn.initializers.zeros, (self.n_lanes, _N_HIDDEN))
        h = nn.relu(dense(_N_HIDDEN)(features) + by_lane[lane])
        return dense(1)(nn.relu(dense(_N_HIDDEN)(h)))[:, 0]


def log_odds(droplets: Droplets, n_steps: int, key: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those of each droplet, and each lane's share of doublets.

    The real droplets hold doublets too. A first classifier finds them, and a second does without.
    """
    (_, lane, is_simulated), rng = droplets, np.random.default_rng(key)
    fold, weights = rng.integers(_N_FOLDS, size=len(lane)), np.ones(len(lane))
    model = _Classifier(int(lane.max()) + 1)
    for _ in range(2):
        weights /= np.bincount(is_simulated, weights)[is_simulated * 1] / len(lane)
        scores, rows = np.empty(len(lane)), rng.integers(len(lane), size=(n_steps, MINIBATCH))
        for held_out in (fold == number for number in range(_N_FOLDS)):
            found = _fitted(model, key, droplets, np.float32(weights * ~held_out), rows)
            scores[held_out] = np.asarray(found)[held_out]
        rates = _rates(scores, droplets)
        weights = np.where(is_simulated, 1, np.maximum(1 - rates[lane] * np.exp(scores), 0))
    odds, is_real = scores + logit(rates)[lane], ~is_simulated
    # An overconfident classifier would expect more doublets than the rates allow.
    while expit(odds[is_real]).mean() > rates[lane[is_real]].mean():
        odds -= 0.05
    return odds, rates


def _rates(scores: np.ndarray, droplets: Droplets) -> np.ndarray:
    """Real droplets that score as high as a share of the simulated are that share of doublets."""
    real, lane = scores[~droplets.is_simulated], droplets.lane[~droplets.is_simulated]

    def by_top(share: float) -> np.ndarray:
        is_high = real > np.quantile(scores[droplets.is_simulated], 1 - share)
        n_high = np.bincount(lane, is_high) + _BORROWED_CELLS * is_high.mean()
        return n_high / (np.bincount(lane) + _BORROWED_CELLS) / share

    # A wide top holds the fainter doublets too; but where cells are all alike, also the large ones.
    return np.clip(np.minimum(by_top(0.6), 2 * by_top(0.2)), 0.001, 0.4)


@partial(Program, static=("model",))
def _fitted(model: _Classifier, key: Array, droplets: Droplets, weights: Array, rows: Array) -> Any:
    """The log-ratio of the simulated density to the real, after a step on each of `rows`."""
    features, lane, is_simulated = droplets
    decay = jnp.maximum(0.3, 600 / jnp.sum(~is_simulated))  # Few real cells would be memorised.
    optimizer = optax.adamw(optax.linear_schedule(0.01, 0, len(rows)), weight_decay=decay)

    def loss(params: Any, rows: Array) -> Array:
        scores: Any = model.apply(params, features[rows], lane[rows])
        return jnp.mean(weights[rows] * cross_entropy(scores, is_simulated[rows]))

    def step(carried: Any, rows: Array) -> Any:
        params, state = carried
        updates, state = optimizer.update(jax.grad(loss)(params, rows), state, params)
        return (optax.apply_updates(params, updates), state), None

    params = model.init(key, features[:1], lane[:1])
    (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), rows)
    return model.apply(params, features, lane)
