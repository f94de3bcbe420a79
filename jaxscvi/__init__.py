"""scVI, the deep generative model of single-cell RNA counts, in JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxscvi import core, distributions
from jaxscvi.core import train_step

if TYPE_CHECKING:
    from jaxscvi import datasets
    from jaxscvi.model import SCVI

__version__ = "0.1.0"
__all__ = ["SCVI", "core", "datasets", "distributions", "train_step"]


def __getattr__(name: str) -> Any:
    # On first use only, so that the core can be imported without pandas and anndata.
    if name == "SCVI":
        return import_module("jaxscvi.model").SCVI
    if name == "datasets":
        return import_module("jaxscvi.datasets")
    raise AttributeError(f"module 'jaxscvi' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
