"""A command's results folder, which holds one whole run beside any files of the user's own."""

import argparse
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import h5py

from jaxscvi.saving import manifest
from jaxscvi.support import drafts
from jaxscvi.support.messages import some

MODEL, RESULT, REPORT, DE = "model", "result.h5ad", "report.html", "de.csv"
# How each text file that a command writes is told from a user's of the same name. A table that
# was saved from Python has the same header, but more digits.
_SIGNS = {
    "markers.csv": rb"gene,(proba_de,proba_not_de|group1,group2),(?!.*\.\d{11})",
    DE: rb"gene,proba_de,proba_not_de,(?!.*\.\d{11})",
    "labels.csv": rb"cell,predicted,probability,novelty,unlike_reference\r?\n",
    REPORT: rb"<!doctype html>.{,500}<title>jaxscvi report</title>.*<dt>command</dt>",
}


class Results:
    """The draft of a run. Its files go under `path`, and `publish` makes them the folder's."""

    def __init__(self, draft: drafts.Draft, arguments: argparse.Namespace) -> None:
        self.path, self._draft, self._folder = draft.path, draft, draft.folder
        self._overwrite = arguments.overwrite
        given = [*arguments.inputs, arguments.obs, vars(arguments).get("model")]
        self._inputs = [path for path in given if path is not None]
        self._names: list[str] = []
        self._replaced: list[str] = []

    def reserve(self, *names: str) -> None:
        """Raise, before the work is done, unless the run may write these names too."""
        self._names += names
        folder, earlier = self._folder, _earlier_results(self._folder)
        for name in self._names:
            if path := self._input_in(name):
                raise ValueError(f"Writing {name} would alter the input {path}. Change -o.")
            if name not in earlier and _is_taken(folder / name):
                raise FileExistsError(
                    f"{folder / name} is not the result of a command, so it is not replaced. "
                    "Move it, or change -o."
                )
        self._replaced = [name for name in earlier if not self._input_in(name)]
        if self._names == [DE] and len(self._replaced) < len(earlier):
            # A test of the folder's own model or cells belongs with the run that made them.
            self._replaced = [name for name in self._replaced if name == DE]
        elif (RESULT in self._replaced and RESULT not in self._names) or (
            {MODEL, REPORT} <= set(self._replaced) and REPORT not in self._names
        ):
            raise FileExistsError(
                f"{folder} holds {some(self._replaced)} of a larger run, which this command does "
                "not replace. Change -o."
            )
        if self._replaced and not self._overwrite:
            raise FileExistsError(
                f"{folder} already holds {some(self._replaced)}. Change -o, or add --overwrite."
            )
        model = folder / MODEL
        changes_model = MODEL in self._names + self._replaced
        if changes_model and model.exists() and not os.access(model, os.W_OK):
            raise PermissionError(f"{model} cannot be written: permission denied.")

    def _input_in(self, name: str) -> Path | None:
        target = (self._folder / name).resolve()
        return next((path for path in self._inputs if path.resolve().is_relative_to(target)), None)

    def publish(self) -> None:
        """Replace the earlier run by this one."""
        self.reserve()  # The user may have put a file there in the meantime.
        stale = [Path(name) for name in self._replaced if name != MODEL]
        if MODEL in self._replaced:
            stale += [MODEL / name for name in manifest.files(self._folder / MODEL)]
        self._draft.publish(stale)


@contextmanager
def claim(arguments: argparse.Namespace, names: Sequence[str]) -> Iterator[Results]:
    """Claim the output folder for a run that writes `names`, and publish if the block succeeds."""
    for path in arguments.inputs:
        if drafts.is_zarr(path) and arguments.output.resolve().is_relative_to(path.resolve()):
            raise ValueError(f"Writing {arguments.output} would alter the input {path}. Change -o.")
    with drafts.claim(arguments.output, "results") as draft:
        results = Results(draft, arguments)
        results.reserve(*names)
        yield results
        results.publish()


def _earlier_results(folder: Path) -> list[str]:
    """The names in `folder` that a command wrote, told by their contents."""
    names = [name for name in (MODEL, RESULT, *_SIGNS) if not (folder / name).is_symlink()]
    names = [name for name in names if _is_result(folder / name)]
    return [] if names == [MODEL] else names  # No command writes a model alone.


def _is_result(path: Path) -> bool:
    try:
        if path.name == MODEL:  # Formats 1 and 2 do not say.
            return b'"by_command": false' not in (path / manifest.MANIFEST).read_bytes()
        if path.name == RESULT:
            with h5py.File(path, locking=False) as file:  # A notebook may have it open.
                return "uns/jaxscvi" in file
        with path.open("rb") as file:
            top = file.read(2**25 if path.name == REPORT else 2000)
        return bool(re.match(_SIGNS[path.name], top, re.DOTALL))
    except OSError:
        return False


def _is_taken(path: Path) -> bool:
    """A model's files can join other files of the user's in their folder."""
    if path.name == MODEL and path.is_dir() and not path.is_symlink():
        path /= manifest.MANIFEST
    return path.is_symlink() or path.exists()
