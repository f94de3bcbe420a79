import logging
import os
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import anndata
import jax
import pytest
from hypothesis import settings

from jaxscvi import SCVI, datasets
from jaxscvi.compiler import programs

USUAL_OPTIONS = programs._CPU_OPTIONS
QUICK_COMPILING = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Most of the tests' time is compiling, so the workers and their children share programs.

    Programs go unoptimised too, but for the package's own in a child process or if `optimised`.
    """
    programs._CPU_OPTIONS = USUAL_OPTIONS | programs._RUN_ONCE
    os.environ.setdefault("XLA_FLAGS", QUICK_COMPILING)
    os.environ.setdefault("NUMBA_OPT", "1")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder = tempfile.mkdtemp()
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
        config.add_cleanup(lambda: shutil.rmtree(folder))


@pytest.fixture(autouse=True)
def room_for_programs():
    """Each compiled program maps memory, and Linux lets a process have 65,530 such maps."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()


def compiling_as_for_users():
    """Two programs agree to the last bit only then."""
    with patch.object(programs, "_CPU_OPTIONS", USUAL_OPTIONS):
        programs.tuned.cache_clear()
        yield
    programs.tuned.cache_clear()


optimised = pytest.fixture(compiling_as_for_users, name="optimised")
optimised_module = pytest.fixture(compiling_as_for_users, scope="module", name="optimised_module")


@pytest.fixture(scope="session")
def simulated():
    return datasets.simulate()


@pytest.fixture
def adata(simulated):
    return simulated.copy()


@pytest.fixture(scope="session")
def model(simulated):
    """Trained with the defaults. Tests must not change it."""
    model = SCVI(simulated.copy(), batch_key="batch")
    model.train(enable_progress_bar=False)
    return model


@pytest.fixture(scope="session")
def paper(simulated):
    """As `model`, with the paper's prior and loss."""
    model = SCVI(simulated.copy(), batch_key="batch", preset="paper")
    model.train(enable_progress_bar=False)
    return model


@pytest.fixture
def train():
    """A short run. Tests of one shape share its compiled program."""

    def train(adata, **options):
        model = SCVI(adata, **{"batch_key": "batch"} | options)
        model.train(5, enable_progress_bar=False)
        return model

    return train


@pytest.fixture
def write(tmp_path):
    def write(adata, name="cells.h5ad"):
        with anndata.settings.override(allow_write_nullable_strings=True):
            (adata.write_zarr if name.endswith("zarr") else adata.write_h5ad)(tmp_path / name)
        return tmp_path / name

    return write


@pytest.fixture
def compiled(caplog):
    """A function that lists the programs compiled since it was last called."""

    def since_last_call():
        names = [m.split()[1] for m in caplog.messages if m.startswith("Compiling")]
        caplog.clear()
        return names

    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        yield since_last_call
