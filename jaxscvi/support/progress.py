"""Progress bars."""

from collections.abc import Iterable, Iterator
from typing import Any

from tqdm.auto import tqdm


def over_cells(task: str, n_cells: int, initial: int = 0) -> tqdm:
    """A bar with the time left, which shows only once a pass has lasted three seconds."""
    return tqdm(desc=task, total=n_cells, initial=initial, unit=" cells", unit_scale=True, delay=3)


def shown(task: str, n_cells: int, parts: Iterable[tuple[slice, Any]]) -> Iterator[Any]:
    """Pass `parts` on, under a bar. Its clock starts after the first, which may have to compile."""
    parts = iter(parts)
    for first in parts:
        yield first
        with over_cells(task, n_cells, first[0].stop) as bar:
            for part in parts:
                yield part
                bar.update(part[0].stop - part[0].start)
