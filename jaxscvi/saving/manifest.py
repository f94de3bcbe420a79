"""A saved model on disk: one JSON manifest, and one safetensors file that it names."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxscvi.support import drafts
from jaxscvi.support.messages import some

FORMAT_VERSION = 3
MANIFEST, THEIRS = "jaxscvi.json", "model.pt"  # The second is the file of scvi-tools.


def write(
    folder: Path,
    description: dict[str, Any],
    variables: Any,
    overwrite: bool,
    name: str = MANIFEST,
    beside: Mapping[str, Callable[[Path], None]] = {},
) -> None:
    """Save a model, so that a failure at any point leaves an older one whole.

    `beside` has the names of further files, each with the function that writes it.
    """
    # safetensors stores a non-contiguous array scrambled.
    arrays = {path: np.array(a, order="C") for path, a in flatten_dict(variables, sep="/").items()}
    weights = safetensors.numpy.save(arrays)
    manifest = {"format_version": FORMAT_VERSION, "weights_sha256": _sha256(weights), **description}
    manifest = json.loads(json.dumps(manifest, default=lambda number: number.item()))
    manifest["sha256"] = _manifest_sha256(manifest)

    with drafts.claim(folder, name, wait=60) as draft:
        if (folder / name).exists() and not overwrite:
            raise FileExistsError(
                f"{folder} already holds a model. To replace it, pass overwrite=True."
            )
        for other, write_at in beside.items():
            if (folder / other).exists() and not overwrite:
                raise FileExistsError(
                    f"{folder / other} exists. To replace it, pass overwrite=True."
                )
            write_at(draft.path / other)
        _weights_path(draft.path, name, manifest["weights_sha256"]).write_bytes(weights)
        (draft.path / name).write_bytes(json.dumps(manifest, indent=1).encode())
        draft.publish(stale=files(folder, name))


def files(folder: Path, name: str = MANIFEST) -> list[Path]:
    """The files of the model in `folder`, even a damaged one, relative to the folder."""
    if not (folder / name).exists():
        return []
    checksums = re.findall(rb'"weights_sha256": "([0-9a-f]{64})"', (folder / name).read_bytes())
    return [Path(name), *(_weights_path(Path(), name, found.decode()) for found in checksums[:1])]


def read(folder: Path, name: str = MANIFEST) -> tuple[dict[str, Any], dict[str, Any]]:
    """Check a saved model, and return its description and its variables."""
    path = folder / name
    if not path.is_file():
        raise _no_model(folder, name.removesuffix(MANIFEST))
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

    path = _weights_path(folder, name, manifest["weights_sha256"])
    if not path.is_file():
        raise _damaged(folder, f"{path.name} is missing")
    weights = path.read_bytes()
    if _sha256(weights) != manifest["weights_sha256"]:
        raise _damaged(path, "its checksum does not match")
    return manifest, unflatten_dict(safetensors.numpy.load(weights), sep="/")


def _weights_path(folder: Path, name: str, checksum: str) -> Path:
    """Models with equal weights and different prefixes each keep a file of their own."""
    prefix = name.removesuffix(MANIFEST) if name.endswith(MANIFEST) else ""
    return folder / f"{prefix}weights-{checksum[:16]}.safetensors"


def _no_model(folder: Path, prefix: str) -> FileNotFoundError:
    ends = (MANIFEST, THEIRS)
    others = sorted(path.name.removesuffix(end) for end in ends for path in folder.glob(f"*{end}"))
    advice = f" It has models with the prefix {some(others)}." if others else ""
    if (folder / f"{prefix}model_params.pt").exists():
        advice = " Convert this one, from before scvi-tools 0.15, with its convert_legacy_save."
    if not folder.exists() and len(folder.parts) == 2 and not folder.is_absolute():
        advice = " For a model on the hub, use jaxscvi.hub.HubModel.pull_from_huggingface_hub."
    return FileNotFoundError(
        f"{folder} is not the folder of a saved model: it has no {prefix}{MANIFEST} and no "
        f"{prefix}{THEIRS}.{advice}"
    )


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _manifest_sha256(manifest: dict[str, Any]) -> str:
    return _sha256(json.dumps(manifest, sort_keys=True).encode())


def _damaged(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} is damaged: {reason}. Copy the model again, or save it anew.")
