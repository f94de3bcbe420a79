"""A training run: its plan, its minibatches, its devices, its loop and its checkpoints."""

from typing import NoReturn

from jaxscvi.support.scvi_tools_names import no_member


def __getattr__(name: str) -> NoReturn:
    raise no_member(__name__, name)
