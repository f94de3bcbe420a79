"""The models that users hold."""

from jaxscvi.model.scanvi import SCANVI
from jaxscvi.model.scvi import SCVI

__all__ = ["SCANVI", "SCVI"]
