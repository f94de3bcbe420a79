"""The models that users hold."""

from typing import NoReturn

from jaxscvi.core.recipe import get_max_epochs_heuristic
from jaxscvi.model.scanvi import SCANVI
from jaxscvi.model.scvi import SCVI
from jaxscvi.support.scvi_tools_names import no_member

__all__ = ["SCANVI", "SCVI", "get_max_epochs_heuristic"]


def __getattr__(name: str) -> NoReturn:
    raise no_member(__name__, name)
