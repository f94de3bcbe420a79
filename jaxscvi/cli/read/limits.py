"""The largest input that is read into memory."""

from pathlib import Path

from jaxscvi.data.on_disk import MAX_GENES
from jaxscvi.support import device

MAX_CELLS = 20_000_000  # An unfiltered 10x matrix lists up to 7 million barcodes.
MAX_ENTRIES = 2**31 - 1


def check_size(path: Path, n_cells: int, n_genes: int, n_entries: int) -> None:
    """Refuse a file by the size that it states, before that much memory is taken."""
    advice = "Convert it to h5ad or Zarr, which are streamed."
    limits = {"cells": MAX_CELLS, "genes": MAX_GENES, "values": MAX_ENTRIES}
    for stated, (what, limit) in zip((n_cells, n_genes, n_entries), limits.items(), strict=True):
        if stated > limit:
            raise ValueError(f"{path} has {stated:,} {what}, past the limit of {limit:,}. {advice}")
    device.require_memory((int(n_entries),), 24, f"These are the values of {path}. {advice}")
