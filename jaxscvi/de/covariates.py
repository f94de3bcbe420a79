"""The covariates that a comparison allows for, and weights that balance them between cells."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import expit

from jaxscvi.data.columns import column, read_labels, read_numbers
from jaxscvi.data.fields import Fields, as_list
from jaxscvi.de import regression

_NEWTON_STEPS = 12


class Covariates(NamedTuple):
    """The labels of each categorical covariate, and the standardised numbers of each other."""

    labels: dict[str, pd.Categorical]
    numbers: dict[str, np.ndarray]

    @classmethod
    def read(cls, obs: pd.DataFrame, keys: Sequence[str], fields: Fields) -> Self:
        """A column that the model does not know is continuous if it holds numbers."""
        labels, numbers = {}, {}
        for key in as_list(keys):
            is_number = getattr(column(obs, key).dtype, "kind", "O") in "iuf"
            is_number &= key not in (fields.batch_key, *fields.categorical_covariate_keys)
            if not (is_number or key in fields.continuous_covariate_keys):
                labels[key] = read_labels(obs, key)
            elif np.ptp(values := read_numbers(obs, key)):
                numbers[key] = (values - values.mean()) / values.std()
        return cls(labels, numbers)

    @property
    def keys(self) -> list[str]:
        """The names of them all."""
        return [*self.labels, *self.numbers]


def overlap_weights(
    is_first: np.ndarray, numbers: np.ndarray, stratum: np.ndarray, w: np.ndarray
) -> np.ndarray:
    """Each cell's chance of being on the other side, given its covariates (Li et al. 2018).

    Times `w`, they give both sides the same mean and mean square of each of the `numbers`, of
    shape (cells, covariates), and the same share of each `stratum`, which must hold both sides.
    """
    stratum = np.unique(stratum, return_inverse=True)[1]
    columns = regression.independent_columns(np.hstack([numbers, numbers**2]), stratum)
    share = np.bincount(stratum, w * is_first) / np.bincount(stratum, w)
    logits = np.log(share / (1 - share))[stratum]
    for _ in range(_NEWTON_STEPS if columns.size else 0):
        p = expit(logits)
        variance = p * (1 - p) + 1e-12
        response, weights = ((is_first - p) / variance)[:, None], (w * variance)[:, None]
        step = regression.least_squares(response, weights, columns, stratum)[0][:, 0]

        def loss(length: float, start: np.ndarray = logits, step: np.ndarray = step) -> float:
            return w @ np.logaddexp(0, np.where(is_first, -1, 1) * (start + length * step))

        logits = logits + step * min((1, 0.3, 0.1, 0.01), key=loss)  # A rare group can overshoot.
        if np.abs(step).max() < 1e-3:
            break
    return expit(np.clip(np.where(is_first, -logits, logits), -30, 30))
