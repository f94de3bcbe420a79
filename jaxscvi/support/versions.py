"""The software that a result came from."""

import platform
from importlib.metadata import version

_NAMES = (
    "jaxscvi",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "numpyro",
    "numpy",
    "anndata",
    "scanpy",
    "igraph",
)


def versions() -> dict[str, str]:
    """Those of Python and of the libraries that a result depends on."""
    return {"python": platform.python_version()} | {name: version(name) for name in _NAMES}
