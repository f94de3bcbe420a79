"""Random arrays as large as a weight matrix or a minibatch, made cheaply.

JAX's generator costs more per entry than the likelihood does, and each shape takes a while to
compile. Weights, dropout masks and counts need less than it offers, so they hash positions
instead. Every platform does so, which lets a seed mean the same on all of them.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def _mixed(bits: Array, salt: Any = 0) -> Array:
    """MurmurHash3's finaliser, but for its last shift, which only serves the lowest bits."""
    bits = (bits ^ (bits >> 16) ^ salt) * jnp.uint32(0x85EBCA6B)
    return (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)


def uniform(key: Array, shape: tuple[int, ...], stream: Any = 0) -> Array:
    """Numbers strictly between 0 and 1. Each whole number `stream` gives independent ones."""
    seed, offset = jax.random.key_data(key).ravel(), _mixed(jnp.int32(stream).view(jnp.uint32))
    positions = jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    bits = _mixed(positions * jnp.uint32(0x9E3779B1) + (seed[0] + offset), seed[-1] + offset)
    return ((bits >> 8) | 1).astype(jnp.int32) * jnp.float32(2**-24)


def normal_quantile(u: Array) -> Array:
    """The inverse of the standard normal's distribution function."""
    return 2**0.5 * jax.lax.erf_inv(2 * u - 1)


def dropout(key: Array, values: Array, rate: float) -> Array:
    """Zero a share `rate` of `values`, and scale the rest to keep the mean."""
    return jnp.where(uniform(key, values.shape) < rate, 0, values * (1 / (1 - rate)))


def fan_in_uniform(scale: float) -> Callable[..., Array]:
    """A Flax initialiser: uniform weights of variance ``scale**2 / inputs``."""

    def initialise(key: Array, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Array:
        return ((uniform(key, shape) - 0.5) * scale * math.sqrt(12 / shape[0])).astype(dtype)

    return initialise
