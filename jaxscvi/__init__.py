"""scVI, the deep generative model of single-cell RNA counts, in JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxscvi import core, distributions
from jaxscvi.core import train_step
from jaxscvi.support.scvi_tools_names import no_member
from jaxscvi.support.settings import settings

if TYPE_CHECKING:
    from jaxscvi import bench, data, datasets, external, hub, metrics, model, pl, train
    from jaxscvi.data.files import Files
    from jaxscvi.model import SCANVI, SCVI
    from jaxscvi.model.registry import REGISTRY_KEYS

__version__ = "0.3.0"
__all__ = [
    "REGISTRY_KEYS", "SCANVI", "SCVI", "Files", "bench", "core", "data", "datasets",
    "distributions", "external", "hub", "metrics", "model", "pl", "settings", "train", "train_step",
]  # fmt: skip
_HOMES = {
    "SCANVI": "model",
    "SCVI": "model",
    "Files": "data.files",
    "REGISTRY_KEYS": "model.registry",
}


def __getattr__(name: str) -> Any:
    # On first use only, so that the core can be imported without pandas and anndata.
    if name in _HOMES:
        return getattr(import_module(f"jaxscvi.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"jaxscvi.{name}")
    raise no_member(__name__, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
