"""Writing into a folder, so that it shows all of the new files or all of those before them.

Everything that jaxscvi writes goes through here. A writer claims the folder, writes into a hidden
draft inside it, and publishes. The next claim clears away whatever a killed writer left.
"""

import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxscvi.support.messages import spelled


class Draft:
    """Files on their way into `folder`. Write them under `path`, and then `publish` them."""

    def __init__(self, folder: Path, work: Path) -> None:
        self.folder, self.path = folder, work / "new"
        self._work, self._old, self._shown = work, work / "old", work / "shown"
        self._aside = work / "aside"

    def publish(self, stale: Iterable[Path] = ()) -> None:
        """Put the draft's files in place and remove the `stale` ones, as one step.

        `stale` is relative to the folder. No other file there is touched.
        """
        # A manifest comes after the weights that it names, for file systems without links.
        new = sorted(_entries(self.path), key=lambda name: name.suffix == ".json")
        for path in filter(Path.is_file, self.path.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        stale = [name for name in stale if name not in new]
        if len(new) + len(stale) > 1:
            with suppress(OSError):  # FAT and some network drives have no links.
                self._switch([*new, *stale])
            self._resolve_links()
        for name in new:
            if (self.path / name).exists():
                self._move_in(name)
        for name in stale:
            (self.folder / name).unlink(missing_ok=True)
        for subfolder in {name.parent for name in stale} - {Path()}:
            with suppress(OSError):  # It stays if anything else is in it.
                (self.folder / subfolder).rmdir()

    def _switch(self, names: list[Path]) -> None:
        """A rename changes only one name, so route all the names through one link, and turn it."""
        self._old.mkdir()
        for name in names:
            if (self.folder / name).exists():
                (self._old / name).parent.mkdir(parents=True, exist_ok=True)
                (self._old / name).hardlink_to(self.folder / name)
        self._link(self._shown, self._old)
        for name in names:
            self._link(self.folder / name, self._shown / name)
        self._link(self._shown, self.path)

    def _link(self, link: Path, target: Path) -> None:
        link.parent.mkdir(parents=True, exist_ok=True)
        (self._work / "link").symlink_to(os.path.relpath(target, link.parent))
        (self._work / "link").replace(link)

    def _resolve_links(self) -> None:
        """Replace each link of `_switch` by the file that it shows, be that the old or the new."""
        for name in {*_entries(self._old), *_entries(self.path)}:
            link, file = self.folder / name, self._shown / name
            if link.is_symlink() and str(link.readlink()) == os.path.relpath(file, link.parent):
                if file.exists():
                    file.replace(link)
                else:
                    link.unlink()

    def _move_in(self, name: Path) -> None:
        target = self.folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():  # A rename cannot replace a Zarr store, which is a folder.
            self._aside.mkdir()
            target.rename(self._aside / name)
        (self.path / name).replace(target)

    def _clear(self) -> None:
        self._resolve_links()
        for name in _entries(self._aside):
            if not (self.folder / name).exists():
                (self._aside / name).rename(self.folder / name)
        shutil.rmtree(self._work, ignore_errors=True)


def _entries(folder: Path) -> Iterator[Path]:
    """The files under `folder`, relative to it. A Zarr store counts as one."""
    for path in folder.glob("*"):
        if path.is_dir() and path.suffix.lower() != ".zarr":
            yield from (path.name / entry for entry in _entries(path))
        else:
            yield Path(path.name)


@contextmanager
def claim(folder: Path, purpose: str, wait: float = 0) -> Iterator[Draft]:
    """Keep other writers of the same `purpose` out of `folder`, and give an empty draft.

    `purpose` names what is written, such as its main file. Another writer is waited for up to
    `wait` seconds. A folder that this makes is removed again if nothing is published in it.
    """
    from filelock import FileLock, Timeout  # Most programs write nothing, and need not import it.

    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file, and a folder is needed.")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    lock_path, work = (folder / f".{purpose}.{part}" for part in ("lock", "draft"))
    lock = FileLock(lock_path, timeout=wait)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise FileExistsError(
            f"Another run is writing {purpose} in {folder}. Wait for it, or choose another folder."
        ) from None
    except OSError as error:
        raise type(error)(f"{folder} cannot be written: {error.strerror}.") from error
    draft = Draft(folder, work)
    try:
        draft._clear()
        draft.path.mkdir(parents=True)
        yield draft
    finally:
        try:
            draft._clear()
        finally:
            with suppress(OSError):  # Windows cannot remove a file that is open.
                lock_path.unlink()
            lock.release()
        with suppress(OSError):
            for path in made:
                path.rmdir()


@contextmanager
def replacing(path: Path, overwrite: bool) -> Iterator[Path]:
    """A path to write one file or Zarr store at. It becomes `path` if the block succeeds."""
    with claim(path.parent, path.name) as draft:
        if path.exists() and not overwrite:
            overwriting = spelled("overwrite=True", "--overwrite")
            raise FileExistsError(f"{path} exists. Pass {overwriting} to replace it.")
        if path.is_dir() and not is_zarr(path):
            raise FileExistsError(f"{path} is a folder and not a Zarr store, so is not replaced.")
        yield draft.path / path.name
        draft.publish()


def unused(stem: str, suffix: str = "") -> Path:
    """A name that nothing in the working folder has yet, numbered if need be."""
    numbered = (Path(f"{stem}{f'-{i}' * (i > 1)}{suffix}") for i in itertools.count(1))
    return next(path for path in numbered if not path.exists())


def is_zarr(path: Path) -> bool:
    """Whether `path` is the folder of a Zarr group."""
    return (path / "zarr.json").is_file() or (path / ".zgroup").is_file()
