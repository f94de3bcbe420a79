"""The posterior of each gene's fold change, from the evidence of two groups' counts.

docs/differential-expression.md gives the method in equations.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxscvi.compiler.cpu_forms import log1p
from jaxscvi.compiler.programs import Program

_LARGEST_LFC = 10.0
_STEP = 0.02
_GRID = np.linspace(-_LARGEST_LFC, _LARGEST_LFC, round(2 * _LARGEST_LFC / _STEP) + 1)
_PRIOR_WIDTHS = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2)
_PREDICTED_WIDTHS = (0.15, 0.5, 1.5)
_LEAST_LOG_ODDS = -28.0
_GENES_AT_ONCE = 128
# Imaginary unchanged genes in the fit of the prior, so that noise alone does not open the slabs.
_NULL_GENES = 10.0
_QUANTILES = (0.001, 0.025, 0.5, 0.975, 0.999)


class Evidence(NamedTuple):
    """Each group's mean expression, and how well it is known. Every array has shape (genes,).

    Attributes
    ----------
    mean_a, mean_b
        The estimated means.
    noise_a, noise_b
        Each estimate's variance divided by its mean, which stays positive at a mean of zero.
    degrees_of_freedom
        Of the noise estimates.
    """

    mean_a: Any
    mean_b: Any
    noise_a: Any
    noise_b: Any
    degrees_of_freedom: Any

    @classmethod
    def of_unseen(cls) -> "Evidence":
        """That of a gene that neither group shows, as scalars."""
        return cls(mean_a=0, mean_b=0, noise_a=1, noise_b=1, degrees_of_freedom=1)


class FoldChanges(NamedTuple):
    """Summaries of the posterior of `log2(mean_a / mean_b)`. Every array has shape (genes,).

    `proba_de` is the larger of `P(lfc > delta)` and `P(lfc < -delta)`. `lfc_lower` and `lfc_upper`
    bound the central 95%, `lfc_min` and `lfc_max` the central 99.8%. `log_odds` are those of
    `proba_de`, and still tell genes apart where it rounds to 1.
    """

    proba_de: Array
    proba_not_de: Array
    lfc_mean: Array
    lfc_std: Array
    lfc_min: Array
    lfc_lower: Array
    lfc_median: Array
    lfc_upper: Array
    lfc_max: Array
    log_odds: Array


def _prior_components() -> np.ndarray:
    """A spike at zero and centred normals, as masses on the grid: shape (components, grid)."""
    slabs = [np.exp(-0.5 * (_GRID / width) ** 2) for width in _PRIOR_WIDTHS]
    shapes = np.stack([np.abs(_GRID) < _STEP / 2, *slabs])
    return shapes / shapes.sum(axis=1, keepdims=True)


def _predicted_components(predicted: Array) -> Array:
    """Normals around one gene's predicted change: shape (components, grid)."""
    shapes = jnp.exp(-0.5 * ((_GRID - predicted) / np.array(_PREDICTED_WIDTHS)[:, None]) ** 2)
    return shapes / shapes.sum(axis=1, keepdims=True)


def _log_likelihood(gene: Evidence) -> Array:
    """One gene's, on the grid: quasi-Poisson, baseline profiled out, with Student's tails."""
    # No mean is trusted beyond 1%, which also keeps the likelihood wider than the grid's step.
    noise_a, noise_b = gene.noise_a + 1e-4 * gene.mean_a, gene.noise_b + 1e-4 * gene.mean_b
    a, b = gene.mean_a / noise_a, gene.mean_b / noise_b
    odds = noise_b / noise_a * 2.0**_GRID
    log_likelihood = -a * log1p(noise_a / noise_b * 2.0**-_GRID) - b * log1p(odds)
    deviance, freedom = 2 * (log_likelihood.max() - log_likelihood), gene.degrees_of_freedom
    return -(freedom + 1) / 2 * log1p(deviance / freedom)


def _rescaled(predicted: Array, evidence: Evidence) -> Array:
    """`predicted`, times the slope of the genes' own estimates on it."""
    mean_a, mean_b, noise_a, noise_b, _ = evidence
    is_clear = (mean_a > noise_a) & (mean_b > noise_b)
    weights = jnp.where(is_clear, 1 / (noise_a / mean_a + noise_b / mean_b + 0.1), 0)
    estimates = jnp.where(is_clear, jnp.log2(mean_a / mean_b), 0)
    slope = (weights * predicted) @ estimates / ((weights * predicted) @ predicted + 1e-12)
    return jnp.clip(jnp.clip(slope, 0, 2) * predicted, -_LARGEST_LFC, _LARGEST_LFC)


def _fit_prior_weights(marginals: Array, seen: Array) -> Array:
    """Expectation-maximisation, from each gene's likelihood under each component."""
    # A trace on every slab lets one clear change stand out among thousands of unchanged genes.
    n_slabs = marginals.shape[1] - 1
    imaginary = jnp.array([_NULL_GENES] + [0.02] * n_slabs)

    def update(_: int, weights: Array) -> Array:
        genes = weights * ((seen / (marginals @ weights)) @ marginals) + imaginary
        return genes / genes.sum()

    return jax.lax.fori_loop(0, 300, update, jnp.array([0.7] + [0.3 / n_slabs] * n_slabs))


def _summary(log_likelihood: Array, prior: Array, delta: Array, either_way: Array) -> FoldChanges:
    """Of one gene's posterior."""
    above = jnp.clip((_GRID - delta) / _STEP + 0.5, 0, 1) * (_GRID > _STEP / 2)
    below, mass = above[::-1], jnp.exp(log_likelihood) * prior
    changed = jnp.where(
        either_way, above + below, jnp.where(mass @ above > mass @ below, above, below)
    )
    # In logarithms, as the chance that a marker is unchanged is far too small for a float.
    log_unchanged = jax.nn.logsumexp(
        jnp.where(changed < 1, log_likelihood, -1e30), b=prior * (1 - changed)
    )
    log_odds = jnp.maximum(jnp.log(mass @ changed) - log_unchanged, _LEAST_LOG_ODDS)
    mean, total = mass @ _GRID / mass.sum(), mass.sum()
    spread = jnp.sqrt(mass @ (_GRID - mean) ** 2 / total)
    steps = jnp.searchsorted(mass.cumsum(), total * jnp.array(_QUANTILES))
    chances = jax.nn.sigmoid(log_odds), jax.nn.sigmoid(-log_odds)
    quantiles = (steps - len(_GRID) // 2) * _STEP
    return FoldChanges._make([*chances, mean, spread, *quantiles, log_odds])


@Program
@jax.default_matmul_precision("highest")
def fold_changes(
    evidence: Evidence, delta: float = 0.25, either_way: bool = False, predicted: Any = None
) -> FoldChanges:
    """Shrink every gene's log2 fold change under a prior that is fitted to all of them.

    The integrals are sums over a grid, so there is no Monte-Carlo error.

    Parameters
    ----------
    evidence
        Arrays of shape (genes,).
    delta
        The smallest log2 fold change that counts as a change.
    either_way
        Whether `proba_de` is the sum of the chances of a rise and of a fall, and not the larger.
    predicted
        Log2 fold changes of shape (genes,) that owe nothing to the noise of the `evidence`. The
        prior follows them as far as the genes as a whole bear them out.

    Returns
    -------
    Arrays of shape (genes,). A gene seen in neither group has `proba_de` 0.

    Examples
    --------
    The first of three genes is four times as high in group A:

    >>> noise, freedom = np.full(3, 0.01), np.full(3, 100.0)
    >>> evidence = core.Evidence(np.array([4.0, 1, 1]), np.ones(3), noise, noise, freedom)
    >>> print(core.fold_changes(evidence).proba_de > 0.95)
    [ True False False]
    """
    centred, seen = _prior_components(), evidence.mean_a + evidence.mean_b > 0
    predicted = jnp.zeros(seen.shape) if predicted is None else _rescaled(predicted, evidence)

    def marginals(gene: tuple[Evidence, Array]) -> Array:
        likelihood = jnp.exp(_log_likelihood(gene[0]))
        return jnp.append(centred @ likelihood, _predicted_components(gene[1]) @ likelihood)

    weights = _fit_prior_weights(_by_gene(marginals, (evidence, predicted)), seen)
    shared, own = weights[: len(centred)] @ centred, weights[len(centred) :]

    def summary(gene: tuple[Evidence, Array]) -> FoldChanges:
        prior = shared + own @ _predicted_components(gene[1])
        return _summary(_log_likelihood(gene[0]), prior, delta, either_way)  # type: ignore[arg-type]

    found = _by_gene(summary, (evidence, predicted))
    unseen = {"proba_de": 0, "proba_not_de": 1, "lfc_mean": 0, "log_odds": _LEAST_LOG_ODDS}
    return found._replace(**{k: jnp.where(seen, getattr(found, k), x) for k, x in unseen.items()})


def _by_gene(function: Callable[..., Any], arrays: Any) -> Any:
    """A few genes at a time, so their grids stay in the cache. Padding spares a second loop."""
    n_genes = len(jax.tree.leaves(arrays)[0])
    padded = jax.tree.map(lambda x: jnp.pad(x, (0, -n_genes % _GENES_AT_ONCE), "edge"), arrays)
    found = jax.lax.map(function, padded, batch_size=_GENES_AT_ONCE)
    return jax.tree.map(lambda x: x[:n_genes], found)
