"""From the settings of a scvi-tools model to our schema and configuration."""

from typing import Any

from jaxscvi import core
from jaxscvi.data.columns import label_of
from jaxscvi.data.fields import Fields
from jaxscvi.data.schema import Schema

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
}
_IMPLEMENTED = {
    "gene_likelihood": ("zinb", "nb", "poisson"),
    "dispersion": ("gene", "gene-batch"),
    "latent_distribution": ("normal",),
    "batch_representation": ("one-hot",),
}
# The weights show these, or they do not touch the model.
_HARMLESS = {"use_observed_lib_size", "deeply_inject_covariates", "y_prior"}
_HARMLESS |= {"extra_payload_autotune", "registry", "datamodule"}


def read(saved: dict[str, Any]) -> tuple[Schema, core.Config]:
    """Raise `NotImplementedError`, naming the setting, for a model that we would only resemble."""
    attributes = saved["attr_dict"]
    registry, arguments = attributes["registry_"], attributes["init_params_"]
    if registry["model_name"] not in ("SCVI", "SCANVI"):
        raise NotImplementedError(f"the model {registry['model_name']}")
    if not attributes["is_trained_"]:
        raise NotImplementedError("untrained weights")
    options = dict(arguments["non_kwargs"])
    for group in arguments["kwargs"].values():
        options |= group
    for name, value in options.items():
        unset = value is None or (isinstance(value, dict) and not value)
        if name in _IMPLEMENTED:
            if value not in _IMPLEMENTED[name]:
                raise NotImplementedError(f"{name}={value!r}")
        elif not (name in _SHARED or name in _HARMLESS or unset):
            raise NotImplementedError(f"the setting {name}")

    schema = _schema(registry, saved["var_names"])
    return schema, core.Config(
        **schema.sizes,
        **{name: options.get(name, default) for name, default in _SHARED.items()},
        input_dropout_rate=0.0,
        library="observed" if options.get("use_observed_lib_size", True) else "latent",
        n_labels=len(schema.labels),
        scvi_tools_encoder=True,
    )


def _schema(registry: dict[str, Any], genes: Any) -> Schema:
    setup = registry["setup_args"]
    if setup.get("size_factor_key"):
        raise NotImplementedError("size_factor_key, which scvi-tools decodes with a softplus")
    states = {name: found["state_registry"] for name, found in registry["field_registries"].items()}
    categorical, continuous = states["extra_categorical_covs"], states["extra_continuous_covs"]
    fields = Fields(
        layer=setup.get("layer"),
        batch_key=setup.get("batch_key"),
        labels_key=setup.get("labels_key"),
        categorical_covariate_keys=categorical.get("field_keys"),
        continuous_covariate_keys=continuous.get("columns"),
        unlabeled_category=label_of(setup.get("unlabeled_category", "Unknown")),
    )
    levels = {key: categorical["mappings"][key] for key in fields.categorical_covariate_keys}
    if fields.batch_key is not None:
        levels[fields.batch_key] = states["batch"]["categorical_mapping"]
    labels = states["labels"]["categorical_mapping"] if registry["model_name"] == "SCANVI" else []
    return Schema(
        fields,
        [str(gene) for gene in genes],
        {key: [label_of(level) for level in found] for key, found in levels.items()},
        {key: [0.0, 1.0] for key in fields.continuous_covariate_keys},
        [name for name in map(label_of, labels) if name != fields.unlabeled_category],
    )
