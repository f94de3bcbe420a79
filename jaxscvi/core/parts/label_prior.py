"""scANVI (Xu et al. 2021): a prior on `z` that knows cell types, and a classifier."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxscvi.compiler.hashed_noise import fan_in_uniform
from jaxscvi.core.cells import Cells
from jaxscvi.core.config import Config
from jaxscvi.core.parts.networks import LEAST_VARIANCE, HiddenLayers, Network

CLASSIFICATION_WEIGHT = 50.0


class LabelPrior(nn.Module):
    """A label `y` and a standard normal `u` give `z`. It holds `q(y | z)` and `q(u | z, y)`."""

    config: Config

    def setup(self) -> None:
        """Make the three networks."""
        config = replace(self.config, deeply_inject_covariates=True)  # Here they are the labels.
        self.classifier_hidden = HiddenLayers(config.for_classifier(), "encoder")
        self.classifier_head = nn.Dense(config.n_labels, kernel_init=fan_in_uniform(0.3))
        self.u_given_z = Network(config, "encoder", 2 * config.n_latent)
        self.z_given_u = Network(config, "decoder", 2 * config.n_latent)

    def distribution(self, cells: Cells) -> dist.Distribution:
        """Unlike other priors, this one is no single distribution."""
        raise ValueError("scANVI's prior on z has no closed form.")

    def sample_parents(self, sample: Callable[..., Array], cells: Cells) -> dist.Distribution:
        y = sample("y", dist.Categorical(logits=self._log_shares()))
        u = sample("u", dist.Normal(jnp.zeros(self.config.n_latent), 1.0).to_event(1))
        out = self.z_given_u(u, jax.nn.one_hot(y, self.config.n_labels), False)
        return _normal(out, 0).to_event(1)

    def infer_parents(self, sample: Callable[..., Array], z: Array, cells: Cells) -> None:
        logits, n_labels = self.classify(z), self.config.n_labels
        if (label := cells.label) is not None:  # A label that is given is certain.
            certain = 1e30 * (jax.nn.one_hot(label, n_labels) - 1)
            logits = jnp.where(label[:, None] < 0, logits, certain)
        y = jax.nn.one_hot(sample("y", dist.Categorical(logits=logits)), n_labels)
        sample("u", _normal(self.u_given_z(z, y, False), LEAST_VARIANCE).to_event(1))

    def classify(self, z: Array, train: bool = False) -> Array:
        """`log q(y | z)`, of shape (cells, labels)."""
        h = z if self.config.linear_classifier else self.classifier_hidden(z, None, train)
        return jax.nn.log_softmax(self.classifier_head(h))

    def kl(
        self, key: Array, q: dist.Distribution, z: Array, cells: Cells, train: bool
    ) -> tuple[Array, Array]:
        """From a lower bound on `log p(z, y)`, or on `log p(z)` for a cell with no label."""
        q_u, _, log_p_z = self._under_each_label(key, z, train)
        kl_u = dist.kl_divergence(q_u, dist.Normal(0.0, 1.0)).sum(axis=-1)
        joint = log_p_z - kl_u + self._log_shares()
        log_q = self.classify(z, train)
        unlabelled = (jnp.exp(log_q) * (joint - log_q)).sum(axis=1)
        if (label := cells.label) is None:
            return -q.entropy() - unlabelled, jnp.zeros_like(unlabelled)
        given = jax.nn.one_hot(label, self.config.n_labels)
        weights = CLASSIFICATION_WEIGHT * self.get_variable("statistics", "weights")
        bound = jnp.where(label < 0, unlabelled, (given * joint).sum(axis=1))
        return -q.entropy() - bound, -(given * weights * log_q).sum(axis=1)

    def log_prob(self, key: Array, z: Array, cells: Cells) -> Array:
        """The logarithm of an unbiased estimate of `p(z)`, of shape (cells,)."""
        q_u, u, log_p_z = self._under_each_label(key, z, train=False)
        log_ratio = (dist.Normal(0.0, 1.0).log_prob(u) - q_u.log_prob(u)).sum(axis=-1)
        return jax.nn.logsumexp(log_p_z + log_ratio + self._log_shares(), axis=1)

    def sample(self, key: Array, n_cells: int, cells: Cells) -> Array:
        """Draw `z`, of shape (cells, n_latent)."""
        y_key, u_key, z_key = jax.random.split(key, 3)
        y = jax.random.categorical(y_key, self._log_shares(), shape=(n_cells,))
        u = jax.random.normal(u_key, (n_cells, self.config.n_latent))
        out = self.z_given_u(u, jax.nn.one_hot(y, self.config.n_labels), False)
        return _normal(out, 0).sample(z_key)

    def _under_each_label(
        self, key: Array, z: Array, train: bool
    ) -> tuple[dist.Normal, Array, Array]:
        """`q(u | z, y)`, a draw of `u`, and `log p(z | u, y)`, with axes (cells, labels, ...)."""
        y = jnp.eye(self.config.n_labels)
        q_u = _normal(self.u_given_z(z[:, None], y, train), LEAST_VARIANCE)
        u = q_u.sample(key)
        return q_u, u, _normal(self.z_given_u(u, y, train), 0).log_prob(z[:, None]).sum(axis=-1)

    def _log_shares(self) -> Array:
        return jnp.log(self.get_variable("statistics", "shares"))


def _normal(out: Array, least_variance: float) -> dist.Normal:
    mean, log_variance = jnp.split(out, 2, axis=-1)
    return dist.Normal(mean, jnp.sqrt(jnp.exp(log_variance) + least_variance), validate_args=False)


def label_statistics(label: np.ndarray, sums: np.ndarray) -> dict[str, Any]:
    """The uniform `p(y)`, weights that lift rare labels in the loss, and what naive Bayes needs.

    `label` has the training cells' codes, of shape (cells,), with -1 for no label. `sums` has the
    counts of each label's cells, of shape (labels, genes).
    """
    n_labels = len(sums)
    sizes = np.bincount(label[label >= 0], minlength=n_labels)
    shares, weights = np.full(n_labels, 1 / n_labels), label_weights(label, n_labels)
    found = {"shares": shares, "weights": weights, "profiles": sums + 1, "sizes": sizes}
    return {name: values.astype(np.float32) for name, values in found.items()}


def label_weights(label: np.ndarray, n_labels: int, balance: float = 0.5) -> np.ndarray:
    """Each label's weight in the classifier's loss. At a `balance` of 1 all labels count alike."""
    sizes = np.bincount(label[label >= 0], minlength=n_labels)
    weights = np.maximum(sizes, 1) ** -float(balance)
    return (weights * len(label) / max(float(sizes @ weights), 1)).astype(np.float32)
