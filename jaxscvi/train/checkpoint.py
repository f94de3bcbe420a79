"""How far a run has come, and keeping that on disk."""

import hashlib
import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxscvi import __version__, core
from jaxscvi.saving import manifest
from jaxscvi.support.messages import logger


@dataclass
class Progress:
    """All that a run needs to go on. The order of the cells follows from the seed."""

    state: core.TrainState
    scans_done: int = 0
    metrics: list[list[float]] = field(default_factory=list)  # Of each scan of this epoch.
    records: list[dict[str, float]] = field(default_factory=list)  # Of each epoch.
    best: core.Variables | None = None


def fingerprint(*parts: Any) -> str:
    """A hash of arrays and plain values."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(parts):
        digest.update(np.asarray(leaf).tobytes() if hasattr(leaf, "shape") else repr(leaf).encode())
    return digest.hexdigest()


class Checkpoints:
    """The last checkpoint of one run, which `identity` describes, in a folder.

    Its name follows from the weights that the run starts from, so stages can share a folder.
    """

    def __init__(self, folder: Path, start: Any, identity: dict[str, str], seconds: float) -> None:
        stage = "" if start is None else f"-{fingerprint(start)[:8]}"
        self.name = f"checkpoint{stage}.json"
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.identity, self.seconds = folder, identity, seconds
        self._written_at = -math.inf  # The first comes early, to show a folder that cannot be used.

    def resume(self, fresh: Progress) -> Progress:
        """The checkpoint in the folder, or else `fresh`."""
        if not (self.folder / self.name).exists():
            return fresh
        found, arrays = manifest.read(self.folder, self.name)
        if found.get("release") != __version__:
            raise ValueError(
                f"{self.folder} holds a checkpoint of another release of jaxscvi. Finish its run "
                f"with the release that wrote it, or give {__version__} another checkpoint_dir."
            )
        changed = [part for part in self.identity if found["run"].get(part) != self.identity[part]]
        if changed:
            raise ValueError(
                f"{self.folder} holds a checkpoint of another run, which differs in its "
                f"{' and '.join(changed)}. Repeat that run's calls, or use another checkpoint_dir."
            )
        leaves = [arrays["state"][str(i)] for i in range(len(arrays["state"]))]
        state = jax.tree.unflatten(jax.tree.structure(fresh.state), leaves)
        logger.warning("Resuming from %s, after step %d.", self.folder, state.step)
        return Progress(state, **found["progress"], best=arrays.get("best"))

    def keep(self, progress: Progress, last: bool) -> None:
        """Write `progress` if a checkpoint is due."""
        if not last and time.monotonic() - self._written_at < self.seconds:
            return
        leaves = {str(i): leaf for i, leaf in enumerate(jax.tree.leaves(progress.state))}
        done = {key: getattr(progress, key) for key in ("scans_done", "metrics", "records")}
        description = {"release": __version__, "run": self.identity, "progress": done}
        arrays = {"state": leaves, "best": progress.best or {}}
        try:
            manifest.write(self.folder, description, arrays, True, self.name)
        except OSError as error:
            raise OSError(
                f"A checkpoint could not be written in {self.folder}: {error}. The one before it "
                "is whole. Make room, and repeat the call to go on."
            ) from error
        self._written_at = time.monotonic()
