"""The models that users hold."""

from typing import NoReturn

from jaxscvi.core.recipe import get_max_epochs_heuristic
from jaxscvi.model.linear_scvi import LinearSCVI
from jaxscvi.model.scanvi import SCANVI
from jaxscvi.model.scvi import SCVI
from jaxscvi.model.totalvi import TOTALVI
from jaxscvi.support.scvi_tools_names import no_member

__all__ = ["SCANVI", "SCVI", "TOTALVI", "LinearSCVI", "get_max_epochs_heuristic"]
BY_KIND = {model.kind: model for model in (SCVI, SCANVI, TOTALVI, LinearSCVI)}


def __getattr__(name: str) -> NoReturn:
    raise no_member(__name__, name)
