"""A training run: its plan, its minibatches, its devices, its loop and its checkpoints."""

from jaxscvi.fit.loop import run
from jaxscvi.fit.plan import Plan

__all__ = ["Plan", "run"]
