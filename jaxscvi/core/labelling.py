"""The probability of each label, from scANVI's classifier and from the counts themselves."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxscvi.compiler.cpu_forms import exact_product
from jaxscvi.core.cells import Cells, measured_counts
from jaxscvi.core.outputs import encode
from jaxscvi.core.statistics import least_depth
from jaxscvi.core.vae import VAE, Variables

_CLASSIFIER_SHARE = 0.6  # Over half, so that a batch effect cannot overrule it where it is sure.
# A cell's counts are not independent, so however many there are, they are worth at most this many.
_EFFECTIVE_COUNTS = 40
# At this share of the reference's `least_depth`, the classifier has lost half of its say.
_SHALLOW = 0.07


def label_probabilities(vae: VAE, variables: Variables, cells: Cells) -> Array:
    """The probability of each label, of shape (cells, labels).

    It is a mean of scANVI's `q(y | z)`, which sees past batch effects, and of naive Bayes, which
    knows rare types from a few cells. The first loses its say in cells far shallower than those
    that it learned from. A model that has no gene profiles of its labels uses the first alone,
    as do cells that come with a stored posterior.
    """
    by_z = jnp.exp(vae.apply(variables, encode(vae, variables, cells).z_loc, method="classify"))
    statistics = variables["statistics"]
    if "profiles" not in statistics["labels"] or cells.posterior is not None:
        return by_z
    depth = measured_counts(cells).sum(axis=1, keepdims=True) / least_depth(vae.config, statistics)
    weight = _CLASSIFIER_SHARE * depth**2 / (depth**2 + _SHALLOW**2)
    return weight * by_z + (1 - weight) * _naive_bayes(statistics["labels"], cells)


def _naive_bayes(labels: dict[str, Any], cells: Cells) -> Array:
    """A multinomial for each label, over the genes that a cell measured: shape (cells, labels)."""
    counts, profiles = measured_counts(cells), labels["profiles"].T
    totals = counts.sum(axis=1, keepdims=True)
    measured = jnp.ones((1, len(profiles))) if cells.measured is None else cells.measured
    log_likelihood = exact_product(counts, jnp.log(profiles))
    log_likelihood -= totals * jnp.log(exact_product(measured, profiles))
    # The square root of a label's size, as in the classifier's loss.
    log_prior = jnp.log(labels["sizes"]) / 2
    return jax.nn.softmax(log_prior + log_likelihood / (1 + totals / _EFFECTIVE_COUNTS))
