"""scVI, the deep generative model of single-cell RNA counts, in JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxscvi import core, distributions
from jaxscvi.core import train_step

if TYPE_CHECKING:
    from jaxscvi import bench, datasets, metrics, pl
    from jaxscvi.data.files import Files
    from jaxscvi.model import SCANVI, SCVI

__version__ = "0.3.0"
__all__ = [
    "SCANVI", "SCVI", "Files", "bench", "core", "datasets", "distributions", "metrics", "pl",
    "train_step",
]  # fmt: skip
_HOMES = {"SCANVI": "model", "SCVI": "model", "Files": "data.files"}


def __getattr__(name: str) -> Any:
    # On first use only, so that the core can be imported without pandas and anndata.
    if name in _HOMES:
        return getattr(import_module(f"jaxscvi.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"jaxscvi.{name}")
    raise AttributeError(f"module 'jaxscvi' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
