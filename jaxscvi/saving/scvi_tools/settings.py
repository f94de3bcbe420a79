"""From the settings of a scvi-tools model to our schema and configuration."""

from collections import ChainMap
from typing import Any

import numpy as np

from jaxscvi import core
from jaxscvi.core.config import CLASSIFIER_OPTIONS, classifier_of
from jaxscvi.core.recipe import default_covariate_rank
from jaxscvi.data.columns import label_of
from jaxscvi.data.fields import Fields
from jaxscvi.data.schema import Schema
from jaxscvi.support.scvi_tools_names import activation_name

# Settings that keep their name here, with scvi-tools' defaults.
_SHARED = {
    "n_hidden": 128,
    "n_latent": 10,
    "n_layers": 1,
    "dropout_rate": 0.1,
    "gene_likelihood": "zinb",
    "dispersion": "gene",
    "use_batch_norm": "both",
    "use_layer_norm": "none",
    "encode_covariates": False,
    "linear_classifier": False,
    "log_variational": True,
    "latent_distribution": "normal",
    "deeply_inject_covariates": True,
}
_TRANSLATED = {"use_observed_lib_size", "classifier_parameters", "batch_embedding_kwargs"}
_TRANSLATED |= {"var_activation"}
# The weights show these, or they do not touch the model.
_HARMLESS = {"batch_representation", "y_prior", "labels_groups", "use_labels_groups"}
_HARMLESS |= {"extra_payload_autotune", "registry", "datamodule"}
BATCH_EMBEDDING = "_embeddings_dict.batch.weight"


def options_of(saved: dict[str, Any]) -> dict[str, Any]:
    """The arguments that the model was made with."""
    arguments = saved["attr_dict"]["init_params_"]
    return dict(ChainMap(*arguments["kwargs"].values(), arguments["non_kwargs"]))


def read(saved: dict[str, Any], options: dict[str, Any]) -> tuple[Schema, core.Config]:
    """Raise `NotImplementedError`, naming the setting, for a model that we would only resemble."""
    if not saved["attr_dict"]["is_trained_"]:
        raise NotImplementedError("untrained weights")
    for name, value in options.items():
        unset = value is None or (isinstance(value, dict) and not value)
        if not (name in {*_SHARED, *_TRANSLATED, *_HARMLESS} or unset):
            raise NotImplementedError(f"the setting {name}")
    for name in {*(options.get("batch_embedding_kwargs") or ())} - {"embedding_dim"}:
        raise NotImplementedError(f"the setting {name} in batch_embedding_kwargs")

    if (activation := activation_name(options.get("var_activation"))) not in ("exp", "softplus"):
        raise NotImplementedError("a var_activation other than the plain softplus")

    tensors, schema = saved["model_state_dict"], _schema(saved, options)
    library = "observed" if options.get("use_observed_lib_size", True) else "latent"
    shared = {name: options.get(name, default) for name, default in _SHARED.items()}
    # It changes no output, but keeps thousands of batches cheap. Their dispersions need a row each.
    rank = default_covariate_rank(sum(map(len, schema.levels.values())))
    return schema, core.Config(
        **schema.sizes,
        **shared | _classifier(options),
        var_activation=activation,
        covariate_rank=None if shared["dispersion"] == "gene-batch" else rank,
        input_dropout_rate=0.0,
        library="size_factor" if schema.fields.size_factor_key else library,
        batch_embedding_dim=tensors[BATCH_EMBEDDING].shape[1]
        if BATCH_EMBEDDING in tensors
        else None,
        n_labels=len(schema.labels),
        scvi_tools_encoder=True,
    )


def split(saved: dict[str, Any]) -> np.ndarray | None:
    """The `Split.roles` of the cells that the model was trained with, if the file has them."""
    parts = [saved["attr_dict"].get(f"{name}_indices_") for name in ("train", "validation", "test")]
    parts = [np.asarray(x if isinstance(x, np.ndarray | list) else [], int) for x in parts]
    order = np.argsort(rows := np.concatenate(parts))
    if not len(rows) or not np.array_equal(rows[order], np.arange(len(rows))):
        return None
    return np.repeat(np.arange(3, dtype=np.int8), list(map(len, parts)))[order]


def _classifier(options: dict[str, Any]) -> dict[str, Any]:
    given = dict(options.get("classifier_parameters") or {})
    given.pop("logits", None)  # The probabilities are the same either way.
    for name in {*given} - {*CLASSIFIER_OPTIONS}:
        raise NotImplementedError(f"the setting {name} in classifier_parameters")
    return classifier_of(options.get("linear_classifier", False), given)


def _schema(saved: dict[str, Any], options: dict[str, Any]) -> Schema:
    registry = saved["attr_dict"]["registry_"]
    # A model that was converted from before version 0.15 names the columns that it made up.
    setup = registry["setup_args"].items()
    setup = {name: x for name, x in setup if not str(x).startswith(("_scvi_batch", "_scvi_labels"))}
    states = {name: found["state_registry"] for name, found in registry["field_registries"].items()}
    categorical, continuous = (
        states.get(f"extra_{k}_covs", {}) for k in ("categorical", "continuous")
    )
    fields = Fields(
        layer=setup.get("layer"),
        batch_key=setup.get("batch_key"),
        labels_key=setup.get("labels_key"),
        size_factor_key=setup.get("size_factor_key"),
        check_counts=options.get("gene_likelihood") != "normal",
        categorical_covariate_keys=categorical.get("field_keys"),
        continuous_covariate_keys=continuous.get("columns"),
        unlabeled_category=label_of(setup.get("unlabeled_category", "Unknown")),
    )
    levels = {key: categorical["mappings"][key] for key in fields.categorical_covariate_keys}
    if fields.batch_key is not None:
        levels[fields.batch_key] = states["batch"]["categorical_mapping"]
    labels = [label_of(name) for name in states["labels"]["categorical_mapping"]]
    # The unlabelled category comes last, and the classifier seldom has an output for it.
    n_labels = np.size(saved["model_state_dict"].get("y_prior", ()))
    return Schema(
        fields,
        [str(gene) for gene in saved["var_names"]],
        {key: [label_of(level) for level in found] for key, found in levels.items()},
        {key: [0.0, 1.0] for key in fields.continuous_covariate_keys},
        sorted(labels, key=fields.unlabeled_category.__eq__)[:n_labels],
        as_imported=True,
        dispersion_labels=labels if options.get("dispersion") == "gene-label" else [],
    )
