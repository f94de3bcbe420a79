"""`jaxscvi.settings`, under the names of scvi-tools' own."""

import logging
import random
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxscvi.support.messages import logger, not_found, require_whole


@dataclass
class Settings:
    """Settings for the whole process.

    Attributes
    ----------
    seed
        The seed of each model that is made later without its own. As in scvi-tools, it also seeds
        the global generators of NumPy and Python.
    verbosity
        The level of the log, such as ``logging.INFO``.

    Notes
    -----
    The others are accepted and not used, as they cannot change a result. JAX chooses its threads
    when it starts.

    Examples
    --------
    >>> import jaxscvi
    >>> jaxscvi.settings.seed = 7
    >>> jaxscvi.SCVI(jaxscvi.datasets.simulate()).seed
    7
    >>> jaxscvi.settings.seed = None
    """

    seed: int | None = None
    verbosity: int | str | None = None
    batch_size: int = 128
    num_threads: int | None = None
    dl_num_workers: int = 0
    dl_persistent_workers: bool = False
    dl_pin_memory_gpu_training: bool = False
    progress_bar_style: str = "tqdm"
    logging_dir: Any = None
    warnings_stacklevel: int = 2

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("mlflow"):
            raise AttributeError(f"jaxscvi has no {name}. Log to MLflow from train(callbacks=...).")
        if name not in Settings.__annotations__:
            raise AttributeError(not_found("setting", name, Settings.__annotations__))
        if name == "seed" and value is not None:
            require_whole("seed", value, 0)
            np.random.seed(value % 2**32)  # noqa: NPY002
            random.seed(int(value))
        if name == "verbosity" and value is not None:
            logger.setLevel(value)
            if not logger.hasHandlers():  # Python's fallback shows only warnings.
                logger.addHandler(logging.StreamHandler())
        super().__setattr__(name, value)

    def reset_logging_handler(self) -> None:
        """Nothing needs doing: the log is plain text."""

    def seed_for(self, given: int | None, otherwise: int = 0) -> int:
        """The seed of a new model."""
        return next(seed for seed in (given, self.seed, otherwise) if seed is not None)


settings = Settings()
