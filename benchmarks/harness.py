"""What the benchmarks share: scvi-tools' own environment, and measurements in fresh processes."""

import argparse
import json
import os
import platform
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import anndata
import psutil

HERE = Path(__file__).parent
PEER = ["scvi-tools==1.5.3", "torch==2.14.1", "scikit-learn"]


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    made.add_argument("--out", type=Path, default=HERE / "out")
    made.add_argument("--no-peer", action="store_true", help="leave scvi-tools out")
    made.add_argument(
        "--peer-env", type=Path, default=Path(".venv-scvi"), help="made if it is missing"
    )
    made.add_argument(
        "--peer-base", default=sys.executable, help="a Python of 3.12 or later to make it from"
    )
    return made


def python_for(library: str, args: argparse.Namespace) -> str:
    if library == "jaxscvi":
        return sys.executable
    python = str(args.peer_env.absolute() / "bin" / "python")
    if not any(args.peer_env.glob("lib/*/site-packages/scvi")):
        subprocess.run([args.peer_base, "-m", "venv", args.peer_env], check=True)
        subprocess.run([python, "-m", "pip", "install", *PEER], check=True)
    return python


def worker_command(args: argparse.Namespace, job: dict) -> list:
    """What runs `worker.py` on `job`, with the Python that has the job's library."""
    python = job.get("python") or python_for(job["library"], args)
    return [python, HERE / "worker.py", json.dumps(job | {"start": time.time()}, default=str)]


def run_worker(args: argparse.Namespace, job: dict, environment: dict | None = None) -> Any:
    variables = os.environ | (environment or {})
    done = subprocess.run(worker_command(args, job), capture_output=True, text=True, env=variables)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def write(adata: anndata.AnnData, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with anndata.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(path)
    return path


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    processor = next(
        (line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine()
    )
    return f"{processor}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"
