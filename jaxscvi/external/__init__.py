"""Where scvi-tools keeps its further models. Asking for one that jaxscvi lacks says so."""

from typing import NoReturn

from jaxscvi.external.solo import SOLO
from jaxscvi.support.scvi_tools_names import no_member

__all__ = ["SOLO"]


def __getattr__(name: str) -> NoReturn:
    raise no_member(__name__, name)
