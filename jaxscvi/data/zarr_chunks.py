"""Noticing that a sparse matrix in a Zarr store has lost a chunk."""

import math
from typing import Any

import numpy as np


def require_all_chunks(group: Any) -> None:
    """Zarr leaves out a chunk of zeros, and so reads a lost chunk as zeros too. Tell them apart."""
    data, indices, indptr = (group[name] for name in ("data", "indices", "indptr"))
    if all(map(_has_every_file, (data, indices, indptr))):
        return
    starts = indptr[:].astype(np.int64)
    if (np.diff(starts) < 0).any() or starts[-1] != data.shape[0]:
        raise ValueError(f"chunks of {indptr.path} are missing")
    for start, stop in _blank_stretches(indices):
        # A row names each column once, so true zeros here are each the first of their row.
        if stop - start > len(np.unique(starts[(starts >= start) & (starts < stop)])):
            raise ValueError(f"chunks of {indices.path} are missing")
    for start, stop in _blank_stretches(data):
        # Values that were set to zero do not begin and end just where the chunks do.
        around = data[max(start - 1, 0) : start], data[stop : stop + 1]
        whole_cells = np.isin((start, stop), starts).all() and stop - start < data.shape[0]
        if np.concatenate(around).all() and not whole_cells:
            raise ValueError(f"chunks of {data.path} are missing")


def _has_every_file(array: Any) -> bool:
    """A file holds a chunk, or a shard of them. Zarr counts all of a shard's, even past the end."""
    per_file = (array.shards or array.chunks)[0]
    n_files = math.ceil(array.shape[0] / per_file)
    return array.nchunks_initialized >= n_files * (per_file // array.chunks[0])


def _blank_stretches(array: Any) -> list[list[int]]:
    """The start and stop of each run of chunks that hold only zeros."""
    stretches: list[list[int]] = []
    if _has_every_file(array):
        return stretches
    for start in range(0, array.shape[0], array.chunks[0]):
        stop = min(start + array.chunks[0], array.shape[0])
        if not array[start:stop].any():
            if stretches and stretches[-1][1] == start:
                start = stretches.pop()[0]
            stretches.append([start, stop])
    return stretches
