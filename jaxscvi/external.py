"""Where scvi-tools keeps its further models. Asking for one that jaxscvi lacks says so."""

from typing import NoReturn

from jaxscvi.support.scvi_tools_names import no_member


def __getattr__(name: str) -> NoReturn:
    raise no_member(__name__, name)
