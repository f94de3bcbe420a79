"""Random arrays as large as a weight matrix or a minibatch, made cheaply.

JAX's generator costs more per entry than the likelihood does, and each shape takes a while to
compile. Weights and dropout masks need less than it offers, so they hash positions instead.
Every platform does so, which lets a seed mean the same on all of them.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def _uniform(key: Array, shape: tuple[int, ...]) -> Array:
    seed = jax.random.key_data(key).ravel()
    positions = jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    bits = positions * jnp.uint32(0x9E3779B1) + seed[0]
    bits = (bits ^ (bits >> 16) ^ seed[-1]) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return (bits >> 8).astype(jnp.int32) * jnp.float32(2**-24)


def dropout(key: Array, values: Array, rate: float) -> Array:
    """Zero a share `rate` of `values`, and scale the rest to keep the mean."""
    return jnp.where(_uniform(key, values.shape) < rate, 0, values * (1 / (1 - rate)))


def fan_in_uniform(scale: float) -> Callable[..., Array]:
    """A Flax initialiser: uniform weights of variance ``scale**2 / inputs``."""

    def initialise(key: Array, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Array:
        return ((_uniform(key, shape) - 0.5) * scale * math.sqrt(12 / shape[0])).astype(dtype)

    return initialise
