"""What a saved model holds. `manifest` puts it on disk."""

import hashlib
import zlib
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

from jaxscvi import core
from jaxscvi.core.recipe import is_long_run
from jaxscvi.core.vae import PARTS
from jaxscvi.data.fields import Fields
from jaxscvi.data.on_disk import MAX_CELLS
from jaxscvi.data.proteins import Proteins
from jaxscvi.data.schema import Schema
from jaxscvi.saving import manifest
from jaxscvi.saving.scvi_tools import archive, settings, totalvi, weights

DATA = "adata.h5ad"
_READERS = dict.fromkeys(["SCVI", "SCANVI"], (settings.read, weights.Converter))
_READERS["TOTALVI"] = (totalvi.read, totalvi.TotalConverter)


class Contents(NamedTuple):
    """All of a model but its data. `kind` is the name of its class."""

    kind: str
    schema: Schema
    vae: core.VAE
    variables: core.Variables | None
    history: list[dict[str, float]]
    seed: int
    split: np.ndarray | None = None  # The `Split.roles` of the last run's cells.

    def fingerprints(self) -> list[str]:
        """A hash of the weights that make `z`: for the reference, and then with each query."""
        params, digest, found = (self.variables or {})["params"], hashlib.sha256(), []
        queries = [f"query_{i}" for i in range(len(self.vae.config.earlier_levels))]
        for parts in (sorted(params.keys() - {*queries, "labels"}), *zip(queries)):
            for array in jax.tree.leaves([params[name] for name in parts]):
                digest.update(np.asarray(array, np.float32).tobytes())
            found.append(digest.hexdigest())
        return found


def save(
    folder: Path,
    contents: Contents,
    overwrite: bool,
    by_command: bool = False,
    prefix: str = "",
    write_data: Callable[[Path], None] | None = None,
    has_data: bool = False,
) -> None:
    """Write `contents` into `folder`, with its data if it can `write_data` or `has_data` there.

    `by_command` tells a result from the user's own model.
    """
    if (folder / (prefix + manifest.THEIRS)).exists() and not overwrite:
        raise FileExistsError(
            f"{folder} holds a model from scvi-tools, which this one would hide from load. Choose "
            "another folder, or pass overwrite=True."
        )
    description = {
        "model": contents.kind,
        "config": asdict(contents.vae.config),
        "parts": _part_names(contents.vae),
        "part_settings": _part_settings(contents.vae),
        "by_command": by_command,
        "seed": contents.seed,
        "schema": asdict(contents.schema),
        "history": contents.history,
        "with_data": has_data or write_data is not None,
    }
    arrays = dict(contents.variables or {})
    if contents.split is not None:
        arrays["split"] = np.frombuffer(zlib.compress(contents.split.tobytes(), 1), np.uint8)
    beside = {} if write_data is None else {prefix + DATA: write_data}
    manifest.write(folder, description, arrays, overwrite, _manifest_name(prefix), beside)


def _manifest_name(prefix: str) -> str:
    if Path(name := prefix + manifest.MANIFEST).name != name:
        raise ValueError(f"prefix starts the names of files, so cannot hold a folder: {prefix!r}.")
    return name


def _theirs(folder: Path, prefix: str) -> Path | None:
    """The file of a model from scvi-tools, unless one of ours lies beside it."""
    path = folder if folder.suffix == ".pt" else folder / (prefix + manifest.THEIRS)
    return path if path.is_file() and not (folder / _manifest_name(prefix)).exists() else None


def data_of(folder: Path, prefix: str = "") -> Path | None:
    """The file of the data that were saved with a model, if there is one."""
    if not (path := folder / (prefix + DATA)).is_file():
        return None
    if _theirs(folder, prefix):
        return path
    description, _ = manifest.read(folder, _manifest_name(prefix))
    return path if description.get("with_data") else None


def load(folder: Path, parts: dict[str, Any], prefix: str = "") -> Contents:
    """Read a model from `folder`, and give it back the `parts` it was made with."""
    if theirs := _theirs(folder, prefix):
        if any(parts.values()):
            raise ValueError(f"{theirs} was saved by scvi-tools, so it takes no parts.")
        return _from_scvi_tools(theirs)
    description, variables = manifest.read(folder, _manifest_name(prefix))
    if (options := description.get("config")) is None:
        raise ValueError(f"{folder} holds a {description['model']}. Open it with that class.")
    if description["format_version"] < 3 and not options.get("scvi_tools_encoder"):
        options["log_variational"] = True  # Our own encoder took no notice of it.
    vae, split = core.VAE(core.Config(**options), **parts), variables.pop("split", None)
    if split is not None:
        split = np.frombuffer(zlib.decompressobj().decompress(split, MAX_CELLS), np.int8)
    if _part_names(vae) != description["parts"]:
        raise ValueError(
            f"The model in {folder} was made with the parts {description['parts']}, but load was "
            f"given {_part_names(vae)}. Parts are code and are not saved: pass the same ones."
        )
    if (given := _part_settings(vae)) != description.get("part_settings", given):
        raise ValueError(f"The saved parts had {description['part_settings']}, not {given}.")
    core.check_variables(vae, variables)
    schema, variables = _schema(description, vae.config), jax.device_put(variables)
    kind, history, seed = map(description.__getitem__, ("model", "history", "seed"))
    return Contents(kind, schema, vae, variables, history, seed, split)


def _schema(description: dict[str, Any], config: core.Config) -> Schema:
    """The schema of any format, as today's."""
    stored = description["schema"]
    if description["format_version"] < 3:
        stored.pop("marked_queries", None)  # Hashes. A query is known by its counts instead.
        padded = stored.pop("padded_genes", {})
        stored |= {"unmeasured_genes": padded, "padded_batches": list(padded)}
        n_epochs = 0 if config.earlier_levels else len(description["history"])
        stored["long_trained"] = is_long_run(n_epochs)
    if stored.get("proteins"):
        stored["proteins"] = Proteins(**stored["proteins"])
    return Schema(**stored | {"fields": Fields(**stored["fields"])})


def _from_scvi_tools(path: Path) -> Contents:
    found = archive.read(path)
    try:
        if (kind := found["attr_dict"]["registry_"]["model_name"]) not in _READERS:
            raise NotImplementedError(f"the model {kind}")
        read, converter = _READERS[kind]
        schema, config = read(found, settings.options_of(found))
        vae, variables = core.VAE(config), converter(config, found["model_state_dict"]).variables()
        core.check_variables(vae, variables)
    except NotImplementedError as error:
        raise ValueError(f"{path} has {error}, which jaxscvi does not implement.") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is not laid out as scvi-tools saves its models: {error!r}. If it is "
            "old, load and save it with a current scvi-tools."
        ) from error
    return Contents(kind, schema, vae, jax.device_put(variables), [], 0, settings.split(found))


def _parts(vae: core.VAE) -> dict[str, Any]:
    parts = {name: getattr(vae, name) for name in PARTS}
    for i, modality in enumerate(parts.pop("modalities")):
        parts[f"modalities[{i}] for {modality.assay}"] = modality
    return {name: part for name, part in parts.items() if part is not None}


def _part_names(vae: core.VAE) -> dict[str, str]:
    return {name: getattr(x, "__name__", type(x).__name__) for name, x in _parts(vae).items()}


def _part_settings(vae: core.VAE) -> dict[str, Any]:
    """The fields of the user's Flax modules that are plain numbers or text."""
    modules = {name: part for name, part in _parts(vae).items() if isinstance(part, nn.Module)}
    found = {
        f"{name}.{f.name}": getattr(x, f.name) for name, x in modules.items() for f in fields(x)
    }
    return {name: value for name, value in found.items() if isinstance(value, str | int | float)}
