"""A model's fields and labels, laid out as scvi-tools shows them."""

from operator import is_
from os import PathLike
from pathlib import Path
from pprint import pformat
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from jaxscvi import __version__
from jaxscvi.data.columns import read_labels
from jaxscvi.data.files import Data, Source
from jaxscvi.data.schema import Schema
from jaxscvi.model.arguments import checking_arguments
from jaxscvi.model.attached import encode
from jaxscvi.model.state import State
from jaxscvi.saving import saved_model
from jaxscvi.saving.saved_model import Contents
from jaxscvi.support.messages import require_choice

REGISTRY_KEYS = SimpleNamespace(
    X_KEY="X",
    BATCH_KEY="batch",
    LABELS_KEY="labels",
    CAT_COVS_KEY="extra_categorical_covs",
    CONT_COVS_KEY="extra_continuous_covs",
)
_SETUP_ARGUMENTS = ["layer", "batch_key", "labels_key", "size_factor_key"]
_SETUP_ARGUMENTS += ["categorical_covariate_keys", "continuous_covariate_keys"]


class Entries(dict):
    """A dict whose items are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no {name}, only {', '.join(self)}.")
        return self[name]


class Manager:
    """How a model reads some data: what scripts use of scvi-tools' `AnnDataManager`."""

    def __init__(self, contents: Contents, adata: Source | None) -> None:
        self.adata, self._contents, schema = adata, contents, contents.schema
        fields, labels = schema.fields, _labels(schema, adata)
        setup = {name: getattr(fields, name) or None for name in _SETUP_ARGUMENTS}
        setup |= {"unlabeled_category": fields.unlabeled_category} if schema.labels else {}
        categories = dict(zip(fields.categorical_covariate_keys, schema.categories, strict=True))
        states = {
            "X": Entries(n_vars=len(schema.genes), column_names=np.array(schema.genes, object)),
            "batch": _mapping(fields.batch_key, schema.batches),
            "labels": _mapping(fields.labels_key, labels),
            "extra_categorical_covs": Entries(
                field_keys=list(categories),
                mappings={key: np.array(names, object) for key, names in categories.items()},
                n_cats_per_key=list(map(len, schema.categories)),
            ),
            "extra_continuous_covs": Entries(columns=fields.continuous_covariate_keys),
        }
        self.summary_stats = Entries(
            n_cells=None if adata is None else adata.n_obs,
            n_vars=len(schema.genes),
            n_proteins=contents.vae.config.n_proteins,
            n_batch=len(schema.batches),
            n_labels=len(labels),
            n_extra_categorical_covs=len(categories),
            n_extra_continuous_covs=len(fields.continuous_covariate_keys),
        )
        self.registry: dict[str, Any] = {
            "scvi_version": __version__,
            "model_name": contents.kind,
            "setup_args": setup,
            "field_registries": {key: {"state_registry": x} for key, x in states.items()},
        }

    def get_state_registry(self, registry_key: str) -> Entries:
        """What is known of one of the `REGISTRY_KEYS`, such as its `categorical_mapping`."""
        require_choice("registry_key", registry_key, self.registry["field_registries"])
        return self.registry["field_registries"][registry_key]["state_registry"]

    def get_from_registry(self, registry_key: str) -> Any:
        """The counts; the codes of the batch or label, of shape (cells, 1); or the covariates."""
        state, schema = self.get_state_registry(registry_key), self._contents.schema
        if self.adata is None:
            raise ValueError("This model has no data.")
        obs, data = self.adata.obs, encode(self._contents, self.adata)
        if registry_key == "X":
            return data.counts[np.arange(len(data))]
        if registry_key == "batch":
            return data.covariates.batch[:, None]
        if registry_key == "labels":
            key, names = schema.fields.labels_key, state.categorical_mapping
            codes = read_labels(obs, key, True).set_categories(names).codes if key else 0
            return np.broadcast_to(codes, len(obs))[:, None]
        if registry_key == "extra_continuous_covs":
            return obs[state.columns]
        return pd.DataFrame(data.covariates.categorical, obs.index, state.field_keys)

    def view_registry(self, hide_state_registries: bool = False) -> None:
        """Print the fields, the sizes and, unless they are hidden, the labels in their order."""
        tables = {"Set up with": self.registry["setup_args"], "Sizes": self.summary_stats}
        levels = dict(self._contents.schema.levels)
        if (labels := self.get_state_registry("labels")).original_key:
            levels[labels.original_key] = list(labels.categorical_mapping)
        if levels and not hide_state_registries:
            tables["Labels, in the order of their codes"] = levels
        for title, table in tables.items():
            _show(title, table)


def _labels(schema: Schema, adata: Source | None) -> list[str]:
    if schema.labels:
        return list(dict.fromkeys([*schema.labels, schema.fields.unlabeled_category]))
    if schema.dispersion_labels or adata is None or schema.fields.labels_key not in adata.obs:
        return schema.dispersion_labels or ["0"]
    return list(read_labels(adata.obs, str(schema.fields.labels_key), True).categories)


def _mapping(key: str | None, names: list[str]) -> Entries:
    return Entries(original_key=key, categorical_mapping=np.array(names, object))


def _show(title: str, table: dict[str, Any]) -> None:
    rows = (f"  {name}: {pformat(value, compact=True)}" for name, value in table.items())
    print(title, *rows, sep="\n")


@checking_arguments
class Registry(State):
    """The methods by which scripts look at how a model was set up."""

    _manager: Manager | None = None  # Scripts ask it for one label at a time.

    def get_anndata_manager(self, adata: Data | None = None) -> Manager:
        """The model's fields and labels, with these data or else its own."""
        source, last = self._source(adata), self._manager
        if not (last and last.adata is source and all(map(is_, last._contents, self.contents))):
            self._manager = last = Manager(self.contents, source)
        return last

    @property
    def adata_manager(self) -> Manager:
        """`get_anndata_manager` for the model's own data."""
        return self.get_anndata_manager()

    @property
    def registry(self) -> dict[str, Any]:
        """The "setup_args", and the "field_registries" with the genes and labels."""
        return self.adata_manager.registry

    registry_ = registry

    @property
    def summary_stats(self) -> Entries:
        """`n_cells`, `n_vars`, `n_batch`, `n_labels` and the numbers of covariates."""
        return self.adata_manager.summary_stats

    def get_var_names(self) -> pd.Index:
        """The model's genes."""
        return pd.Index(self.schema.genes)

    def get_setup_arg(self, setup_arg: str) -> Any:
        """An argument of `setup_anndata`."""
        require_choice("setup_arg", setup_arg, self.registry["setup_args"])
        return self.registry["setup_args"][setup_arg]

    def get_state_registry(self, registry_key: str) -> Entries:
        """What is known of "batch", "labels" or another of `jaxscvi.REGISTRY_KEYS`."""
        return self.adata_manager.get_state_registry(registry_key)

    def get_from_registry(self, adata: Data, registry_key: str) -> Any:
        """The counts, codes or covariates of `adata`, for one of `jaxscvi.REGISTRY_KEYS`."""
        return self.get_anndata_manager(adata).get_from_registry(registry_key)

    def view_anndata_setup(
        self, adata: Data | None = None, hide_state_registries: bool = False
    ) -> None:
        """Print the fields, the sizes and, unless they are hidden, the labels in their order."""
        self.get_anndata_manager(adata).view_registry(hide_state_registries)

    def view_registry(self, hide_state_registries: bool = False) -> None:
        """`view_anndata_setup` for the model's own data."""
        self.view_anndata_setup(None, hide_state_registries)

    def view_setup_method_args(self) -> None:
        """Print the arguments of `setup_anndata`."""
        _show("Set up with", self.registry["setup_args"])

    @classmethod
    def load_registry(cls, dir_path: str | PathLike[str], prefix: str | None = None) -> dict:
        """The `registry` of a saved model."""
        return Manager(
            saved_model.load(Path(dir_path).expanduser(), {}, prefix or ""), None
        ).registry

    @classmethod
    def view_setup_args(cls, dir_path: str | PathLike[str], prefix: str | None = None) -> None:
        """Print the arguments of `setup_anndata` of a saved model."""
        _show("Set up with", cls.load_registry(dir_path, prefix)["setup_args"])
