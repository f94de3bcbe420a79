"""A saved model on disk: one JSON manifest, and one safetensors file that it names."""

import hashlib
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

FORMAT_VERSION = 2
MANIFEST = "jaxscvi.json"


def write(
    folder: Path, description: dict[str, Any], variables: Any, overwrite: bool, name: str = MANIFEST
) -> None:
    """Save a model, so that a failure at any point leaves an older one whole.

    The weights go under a name made from their checksum. Renaming the manifest into place is
    then the one step that switches from the old model to the new.
    """
    manifest_path = folder / name
    if manifest_path.exists() and not overwrite:
        raise FileExistsError(f"{folder} already holds a model. Pass overwrite=True to replace it.")
    old = manifest_path.read_bytes() if manifest_path.exists() else b""

    # safetensors stores a non-contiguous array scrambled.
    arrays = {path: np.array(a, order="C") for path, a in flatten_dict(variables, sep="/").items()}
    weights = safetensors.numpy.save(arrays)
    manifest = {"format_version": FORMAT_VERSION, "weights_sha256": _sha256(weights), **description}
    manifest = json.loads(json.dumps(manifest, default=lambda number: number.item()))
    manifest["sha256"] = _manifest_sha256(manifest)

    folder.mkdir(parents=True, exist_ok=True)
    _replace(_weights_path(folder, manifest["weights_sha256"]), weights)
    _replace(manifest_path, json.dumps(manifest, indent=1).encode())
    stale = re.search(rb'"weights_sha256": "([0-9a-f]{64})"', old)
    if stale and stale[1].decode() != manifest["weights_sha256"]:
        _weights_path(folder, stale[1].decode()).unlink(missing_ok=True)


def read(folder: Path, name: str = MANIFEST) -> tuple[dict[str, Any], dict[str, Any]]:
    """Check a saved model, and return its description and its variables."""
    path = folder / name
    if not path.is_file():
        raise FileNotFoundError(
            f"{folder} is not the folder of a saved model: it has no {name} and no model.pt."
        )
    try:
        manifest = json.loads(path.read_bytes())
        newer = manifest["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path, "it cannot be read as a manifest") from error
    if newer:
        raise ValueError(
            f"{path} has format {manifest['format_version']}, which is newer than the format "
            f"{FORMAT_VERSION} that this jaxscvi reads. Upgrade jaxscvi."
        )
    if manifest.pop("sha256", None) != _manifest_sha256(manifest):
        raise _damaged(path, "its checksum does not match")

    path = _weights_path(folder, manifest["weights_sha256"])
    if not path.is_file():
        raise _damaged(folder, f"{path.name} is missing")
    weights = path.read_bytes()
    if _sha256(weights) != manifest["weights_sha256"]:
        raise _damaged(path, "its checksum does not match")
    return manifest, unflatten_dict(safetensors.numpy.load(weights), sep="/")


def _weights_path(folder: Path, checksum: str) -> Path:
    return folder / f"weights-{checksum[:16]}.safetensors"


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _manifest_sha256(manifest: dict[str, Any]) -> str:
    return _sha256(json.dumps(manifest, sort_keys=True).encode())


def _damaged(path: Path, reason: str) -> ValueError:
    return ValueError(
        f"{path} is damaged: {reason}. Copy the model's folder again, or save it anew."
    )


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
