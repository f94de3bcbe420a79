"""Choosing between the plain form of a function and one that is tuned for XLA on a CPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax


class CpuForm(NamedTuple):
    """Two ways to the same numbers. Only a CPU gets the tuned one, as only there is it measured."""

    plain: Callable[..., Any]
    tuned: Callable[..., Any]

    def __call__(self, *arrays: Any) -> Any:
        return (self.tuned if jax.default_backend() == "cpu" else self.plain)(*arrays)
