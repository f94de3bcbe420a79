"""Weighted least squares with an intercept for each level of a factor, for many genes at once."""

import numpy as np

from jaxscvi.core.statistics import indicator


def within(values: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """`values`, of shape (rows, columns), less the mean of each level of `factor`."""
    levels = indicator(factor, factor.max() + 1)
    return values - (levels @ values / np.maximum(levels.sum(axis=1), 1)[:, None])[factor]


def independent_columns(columns: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """An orthonormal basis of what the `columns` add to the intercepts: shape (rows, rank)."""
    added = within(columns, factor)
    added = added[:, np.abs(added).max(axis=0, initial=0) > 1e-9]
    left, singular, _ = np.linalg.svd(added, full_matrices=False)
    return left[:, singular > 1e-7]


def least_squares(
    response: np.ndarray, weights: np.ndarray, columns: np.ndarray, factor: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit each gene's `response` by the `columns`, beside an intercept for each level of `factor`.

    The intercepts are never columns, so thousands of them cost little.

    Parameters
    ----------
    response, weights
        Shape (rows, genes).
    columns, factor
        Shape (rows, columns), and codes from 0 with no gap, of shape (rows,).

    Returns
    -------
    The fitted values; and the last column's coefficient and its variance, of shape (genes,).
    """
    levels = indicator(factor, factor.max() + 1)
    totals = levels @ weights

    def centred(values: np.ndarray) -> np.ndarray:
        return values - (levels @ (weights * values) / totals)[factor]

    x, y = np.stack([centred(column[:, None]).T for column in columns.T], 1), centred(response).T
    weighted = x * weights.T[:, None]
    covariance = np.linalg.inv(weighted @ x.swapaxes(1, 2))
    coefficients = covariance @ (weighted @ y[..., None])
    residuals = y - (coefficients * x).sum(axis=1)
    return response - residuals.T, coefficients[:, -1, 0], covariance[:, -1, -1]
