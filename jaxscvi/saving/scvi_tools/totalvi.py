"""What a totalVI from scvi-tools has besides the parts of an scVI."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from jaxscvi import core
from jaxscvi.core.parts.decoder import GATE_SPEED
from jaxscvi.core.parts.protein import PROTEIN
from jaxscvi.data import from_mudata
from jaxscvi.data.proteins import Proteins
from jaxscvi.data.schema import Schema
from jaxscvi.saving.scvi_tools import settings
from jaxscvi.saving.scvi_tools.weights import Converter

_DEFAULTS: dict[str, Any] = {"n_hidden": 256, "n_layers_encoder": 2, "dropout_rate_encoder": 0.2}
_DEFAULTS |= {"encode_covariates": True}
_OPTIONS = {"n_layers_encoder": "n_layers", "dropout_rate_encoder": "dropout_rate"}
_OPTIONS |= {"gene_dispersion": "dispersion"}
# The names that an scVI has for the same weights.
_AS_IN_SCVI = {
    r"^encoder\.(z_|(?=encoder))": "z_encoder.",
    r"^encoder\.l_gene_": "l_encoder.",
    r"px_scale_decoder\.fc_layers\.Layer 0": "px_scale_decoder",
    r"px_dropout_decoder_gene\.fc_layers\.Layer 0\.0": "px_dropout_decoder",
}


def read(saved: dict[str, Any], options: dict[str, Any]) -> tuple[Schema, core.Config]:
    """As `settings.read`."""
    given, registry = _DEFAULTS | options, saved["attr_dict"]["registry_"]
    given, setup = (
        {_OPTIONS.get(name, name): x for name, x in given.items()},
        registry["setup_args"],
    )
    given.pop("empirical_protein_background_prior", None)
    if setup.get("panel_key") or given.pop("protein_dispersion", "protein") != "protein":
        raise NotImplementedError("a panel_key, or a protein_dispersion by batch or label")
    own = {
        "n_decoder_layers": given.pop("n_layers_decoder", 1),
        "decoder_dropout_rate": given.pop("dropout_rate_decoder", 0.2),
        "totalvi_version": tuple(map(int, re.findall(r"\d+", registry["scvi_version"])[:3])),
    }
    zeros_are_counts = given.pop("override_missing_proteins", False)
    rna, state = (registry["field_registries"][k]["state_registry"] for k in ("X", "proteins"))
    schema, config = settings.read(saved | {"var_names": rna["column_names"]}, given)

    names, masks = np.array(state["column_names"], str), state.get("protein_batch_mask", {})
    batches = schema.batches if schema.fields.batch_key else [""]
    lacking = {batches[int(code)]: names[~mask].tolist() for code, mask in masks.items()}
    keys = [setup.get(f"protein_{key}_key") for key in ("expression_obsm", "names_uns")]
    proteins = Proteins(*keys)
    if places := setup.get("modalities"):
        fields = replace(schema.fields, layer=setup.get("rna_layer"))
        fields, proteins = from_mudata.placed(places, fields, setup.get("protein_layer"), None)
        renamed = {key.partition(":")[2]: key for key in proteins.modality_columns}
        schema.levels = {renamed.get(key, key): x for key, x in schema.levels.items()}
        schema.moments = {renamed.get(key, key): x for key, x in schema.moments.items()}
        schema.fields = fields
    learned = {"names": names.tolist(), "unmeasured": {} if zeros_are_counts else lacking}
    schema.proteins = replace(
        proteins, zeros_are_counts=zeros_are_counts, detected=[1.0] * len(names), **learned
    )
    return schema, replace(config, **schema.sizes, covariate_rank=None, **own)


class TotalConverter(Converter):
    """Each head of its decoders sees the hidden layers, `z` and the covariates."""

    def __init__(self, config: core.Config, tensors: dict[str, Any]) -> None:
        for pattern, name in _AS_IN_SCVI.items():
            tensors = {re.sub(pattern, name, key): x for key, x in tensors.items()}
        super().__init__(config, tensors)

    def _decoder(self) -> None:
        config, tensors, arrays = self.config, dict(self.tensors), self.arrays
        inputs = (config, config.n_latent, self.places)
        if config.gene_likelihood == "zinb":  # The gate shares these with the proteins.
            self._hidden("decoder.sigmoid_decoder", "decoder", "decoder/gate_hidden", *inputs)
            self.tensors = tensors
        super()._decoder()
        for head, speed in {"rho": 1, "gate": GATE_SPEED}.items():
            if (kernel := arrays.get(name := f"params/decoder/{head}/kernel")) is not None:
                arrays[name], effects = self._by_input(kernel)
                arrays[f"params/{head}_offsets/kernel"] = speed * effects
        for ours, (hidden, *heads) in {
            "of_background": ("py_back_decoder", "py_back_mean_log_alpha", "py_back_mean_log_beta"),
            "of_lift": ("py_fore_decoder", "py_fore_scale_decoder"),
            "of_logits": ("sigmoid_decoder", "py_background_decoder"),
        }.items():
            self._hidden(f"decoder.{hidden}", "decoder", f"{PROTEIN}/{ours}/hidden", *inputs)
            layers = (self._linear(f"decoder.{head}.fc_layers.Layer 0.0") for head in heads)
            kernel, bias = map(np.hstack, zip(*layers, strict=True))
            self._dense(f"{PROTEIN}/{ours}/head", np.vstack(self._by_input(kernel)), bias)
        names = ("background_pro_alpha", "background_pro_log_beta", "log_per_batch_efficiency")
        tables = (self.tensors.pop(name, np.zeros(config.n_proteins)).T for name in names)
        shape = (config.n_batches, config.n_proteins)
        arrays[f"params/{PROTEIN}/by_batch"] = [np.broadcast_to(x, shape) for x in tables]
        arrays[f"params/{PROTEIN}/log_theta"] = self.tensors.pop("py_r")
        arrays[f"statistics/extra_means/{PROTEIN}"] = np.zeros(config.n_proteins)

    def _by_input(self, kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A head's rows for the hidden units and `z`, and those for our covariates."""
        n_own, effects = (
            self.config.n_hidden + self.config.n_latent,
            np.zeros((self.places.width, kernel.shape[1])),
        )
        effects[self.places.first] = kernel[n_own:]
        return kernel[:n_own], effects
