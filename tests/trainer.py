"""A training run in a process of its own, for `test_long_runs.py`. Its argument is JSON."""

import json
import os
import signal
import sys

import jax

job = json.loads(sys.argv[1])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", job.get("n_devices", 1))
if "port" in job:
    address = f"127.0.0.1:{job['port']}"
    jax.distributed.initialize(
        address,
        2,
        job["rank"],
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )

from jaxscvi import SCVI  # noqa: E402
from jaxscvi.data import on_disk, stream  # noqa: E402
from jaxscvi.train import feed  # noqa: E402

stream.IN_MEMORY_ENTRIES, feed._BUFFER_ENTRIES = job["in_memory"], 20_000
rows_read, spans, fsync, n_writes = [], on_disk.StoredMatrix.spans, os.fsync, []


def counted_spans(matrix, rows):
    rows_read.append(len(rows))
    return spans(matrix, rows)


def fatal_fsync(descriptor):
    n_writes.append(None)
    if len(n_writes) == job.get("killed_at_write"):
        os.kill(os.getpid(), signal.SIGKILL)
    fsync(descriptor)


on_disk.StoredMatrix.spans, os.fsync = counted_spans, fatal_fsync
model = SCVI(job["file"], batch_key="batch")
model.train(3, enable_progress_bar=False, **job["train"])
model.save(job["out"])
print(sum(rows_read))
