"""Several devices, several processes, and checkpoints."""

import itertools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import optax
import pandas as pd
import pytest

from jaxscvi import SCVI
from jaxscvi.data import stream
from jaxscvi.train import checkpoint, feed

QUIET = {"enable_progress_bar": False}


@pytest.fixture
def start(adata, write, tmp_path):
    """Starts `trainer.py`, which saves its model under `name`."""
    started, file = [], write(adata)

    def start(name, in_memory=0, **job):
        job |= {"file": file, "out": tmp_path / name, "in_memory": in_memory}
        command = [
            sys.executable,
            Path(__file__).with_name("trainer.py"),
            json.dumps(job, default=str),
        ]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def streamed(tmp_path, start, monkeypatch):
    """What `trainer.py` does, in this process."""
    monkeypatch.setattr(stream, "IN_MEMORY_ENTRIES", 0)
    monkeypatch.setattr(feed, "_BUFFER_ENTRIES", 20_000)

    def streamed(**options):
        model = SCVI(tmp_path / "cells.h5ad", batch_key="batch")
        model.train(3, **QUIET, **options)
        return model

    return streamed


def assert_same_fit(found, expected, adata):
    np.testing.assert_allclose(
        found.history["elbo_train"], expected.history["elbo_train"], rtol=1e-5
    )
    z = [model.get_latent_representation(adata) for model in (found, expected)]
    np.testing.assert_allclose(*z, atol=2e-3)


def test_several_devices_give_the_result_of_one(adata, start, tmp_path):
    process = start("four", in_memory=10**9, n_devices=4, train={"devices": "all"})
    alone = SCVI(adata, batch_key="batch")
    alone.train(3, **QUIET)
    assert process.wait(200) == 0
    assert_same_fit(SCVI.load(tmp_path / "four"), alone, adata)


def test_two_processes_each_read_half_and_give_the_result_of_one(adata, start, streamed, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    train = {"devices": "all", "checkpoint_dir": tmp_path / "checkpoint"}
    processes = [
        start(f"rank{rank}", port=port, rank=rank, n_devices=2, train=train) for rank in (0, 1)
    ]
    alone = streamed()
    for rank, process in enumerate(processes):
        printed = process.communicate(timeout=200)[0]
        assert process.returncode == 0
        # One pass to check, one to summarise, and three epochs.
        assert int(printed.split()[-1]) == pytest.approx(5 * 600 / 2, abs=10)
        assert_same_fit(SCVI.load(tmp_path / f"rank{rank}"), alone, adata)


@pytest.mark.usefixtures("optimised")
def test_a_run_killed_during_a_write_resumes_to_the_same_parameters(
    start, streamed, tmp_path, caplog
):
    train = {"checkpoint_dir": tmp_path / "checkpoint", "checkpoint_seconds": 0}
    process = start("killed", killed_at_write=10, train=train)
    whole = streamed()
    assert process.wait(200) == -9
    resumed = streamed(**train)
    assert "after step 8" in caplog.text  # The fourth checkpoint, in the middle of an epoch.
    chex.assert_trees_all_equal(resumed.variables, whole.variables)
    pd.testing.assert_frame_equal(resumed.history["elbo_train"], whole.history["elbo_train"])
    assert len(list(train["checkpoint_dir"].iterdir())) == 2


def test_a_full_disk_then_the_same_call_again(adata, tmp_path, monkeypatch):
    options = {"max_epochs": 5, "early_stopping": True, **QUIET}
    whole, model = (SCVI(adata, batch_key="batch") for _ in range(2))
    whole.train(**options)
    options |= {"checkpoint_dir": tmp_path, "checkpoint_seconds": 0}
    calls = itertools.count()

    def filling_disk(descriptor):
        if next(calls) == 4:
            raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", filling_disk)
    with pytest.raises(OSError, match=r"No space.*The one before it is whole"):
        model.train(**options)
    assert model.was_interrupted
    model.train(**options)
    chex.assert_trees_all_equal(model.variables, whole.variables)
    assert len(model.history["elbo_train"]) == 5

    finished = SCVI(adata, batch_key="batch")
    finished.train(**options)
    chex.assert_trees_all_equal(finished.variables, whole.variables)


def test_a_checkpoint_of_another_run_is_refused(adata, tmp_path):
    SCVI(adata, batch_key="batch").train(2, checkpoint_dir=tmp_path, **QUIET)
    for model, epochs, part in (
        (SCVI(adata[::-1], batch_key="batch"), 2, "data"),
        (SCVI(adata, batch_key="batch", seed=1), 2, "seed"),
        (SCVI(adata, batch_key="batch"), 3, "settings"),
    ):
        with pytest.raises(ValueError, match=f"another run, which differs in its {part}"):
            model.train(epochs, checkpoint_dir=tmp_path)


def test_a_checkpoint_knows_its_optimiser_and_serves_a_second_stage(adata, tmp_path):
    def two_stages(rate):
        model = SCVI(adata, batch_key="batch")
        for optimizer in (optax.sgd(rate), None):
            model.train(2, optimizer=optimizer, checkpoint_dir=tmp_path, **QUIET)
        return model

    chex.assert_trees_all_equal(two_stages(1e-4).variables, two_stages(1e-4).variables)
    with pytest.raises(ValueError, match="differs in its settings"):
        two_stages(1e-3)


def test_a_checkpoint_of_another_release_is_refused_and_kept(adata, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "__version__", "0.0.1")
    SCVI(adata, batch_key="batch").train(2, checkpoint_dir=tmp_path, **QUIET)
    monkeypatch.undo()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=r"another release of jaxscvi\. Finish its run"):
        SCVI(adata, batch_key="batch").train(2, checkpoint_dir=tmp_path, **QUIET)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_devices_must_be_devices(adata):
    with pytest.raises(TypeError, match=r"jax\.devices\(\)"):
        SCVI(adata).train(devices=["first"])
    with pytest.raises(ValueError, match=r"jax\.devices\(\)"):
        SCVI(adata).train(devices=[0, jax.device_count()])
