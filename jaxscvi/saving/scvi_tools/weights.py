"""From scvi-tools' tensors to the variables of `core.VAE`."""

from dataclasses import replace
from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict

from jaxscvi import core
from jaxscvi.core.parts.decoder import GATE_SPEED
from jaxscvi.core.parts.networks import COVARIATE_SPEED
from jaxscvi.core.parts.rna import INITIAL_GATE_LOGIT, INITIAL_LOG_THETA

# scvi-tools saves these whether or not the model uses them.
_SPARE = ("l_encoder.", "decoder.px_r_decoder.", "decoder.px_dropout_decoder.", "px_r", "pyro_")


def convert(config: core.Config, tensors: dict[str, Any]) -> core.Variables:
    """Raise `NotImplementedError` if a tensor has no place here."""
    converter = _Converter(config, dict(tensors))
    converter.encoder()
    converter.decoder()
    if config.n_labels:
        converter.labels()
    converter.statistics()
    for name in converter.tensors:
        if not name.startswith(_SPARE) and not name.endswith("num_batches_tracked"):
            raise NotImplementedError(f"the weights {name}")
    arrays = {path: np.array(a, np.float32, order="C") for path, a in converter.arrays.items()}
    return unflatten_dict(arrays, sep="/")


class _Converter:
    def __init__(self, config: core.Config, tensors: dict[str, Any]) -> None:
        self.config, self.tensors = config, tensors
        self.arrays: dict[str, Any] = {}

    def encoder(self) -> None:
        config = self.config
        inputs = (config.n_genes, config.levels if config.encode_covariates else None)
        n_continuous = config.n_continuous * config.encode_covariates
        self._gaussian("z_encoder", "encoder", "encoder/z", config, *inputs, n_continuous)
        if config.library == "latent":
            shallow = replace(config, n_layers=1)
            self._gaussian(
                "l_encoder", "encoder", "encoder/library", shallow, *inputs, n_continuous
            )

    def decoder(self) -> None:
        config, arrays = self.config, self.arrays
        inputs = (config.n_latent, config.levels, config.n_continuous)
        self._hidden("decoder.px_decoder", "decoder", "decoder/hidden", config, *inputs)
        heads = {"rho": ("px_scale_decoder.0", 1.0, 0.0)}
        if config.gene_likelihood == "zinb":
            heads["gate"] = ("px_dropout_decoder", GATE_SPEED, INITIAL_GATE_LOGIT)
        for head, (theirs, speed, baseline) in heads.items():
            kernel, bias = self._linear(f"decoder.{theirs}")
            arrays[f"params/decoder/{head}/kernel"] = kernel / speed
            arrays[f"params/{head}_offsets/bias"] = bias - baseline
            arrays[f"params/{head}_offsets/kernel"] = np.zeros((config.n_covariates, len(bias)))
        if config.gene_likelihood != "poisson":
            by_batch = self.tensors.pop("px_r").reshape(config.n_genes, -1).T
            arrays["params/log_theta/kernel"] = by_batch - INITIAL_LOG_THETA
            arrays["params/log_theta/bias"] = np.zeros(config.n_genes)

    def labels(self) -> None:
        config = self.config
        inputs = (config, config.n_latent, (config.n_labels,), 0)
        self._gaussian("encoder_z2_z1", "encoder", "labels/u_given_z", *inputs)
        self._gaussian("decoder_z1_z2", "decoder", "labels/z_given_u", *inputs)
        if not config.linear_classifier:
            hidden = ("classifier.classifier.0", "encoder", "labels/classifier_hidden")
            self._hidden(*hidden, config, config.n_latent, None, 0)
        head = self._linear(f"classifier.classifier.{int(not config.linear_classifier)}")
        self._dense("labels/classifier_head", *head)
        self.arrays["statistics/labels/shares"] = self.tensors.pop("y_prior").ravel()
        self.arrays["statistics/labels/weights"] = np.ones(config.n_labels)

    def statistics(self) -> None:
        """The file has no batch sizes, and library priors only if its library is latent."""
        config = self.config
        unknown = np.zeros(config.n_batches)
        found = {
            "batch_shares": np.full(config.n_batches, 1 / config.n_batches),
            "library_mean": self.tensors.pop("library_log_means", unknown).ravel(),
            "library_variance": self.tensors.pop("library_log_vars", unknown).ravel(),
            "depth_unit": 1,
            "typical_depth": 1,
            "log_shares": np.zeros((config.n_batches, config.n_genes)),
            "covariate_gains": np.ones(config.n_covariates),
        }
        self.arrays |= {f"statistics/{name}": value for name, value in found.items()}

    def _linear(self, theirs: str) -> tuple[np.ndarray, np.ndarray]:
        return self.tensors.pop(f"{theirs}.weight").T, self.tensors.pop(f"{theirs}.bias")

    def _dense(self, ours: str, kernel: np.ndarray, bias: np.ndarray) -> None:
        self.arrays |= {f"params/{ours}/kernel": kernel, f"params/{ours}/bias": bias}

    def _gaussian(self, theirs: str, network: str, ours: str, *shape: Any) -> None:
        self._hidden(f"{theirs}.{network}", network, f"{ours}/hidden", *shape)
        mean, variance = (self._linear(f"{theirs}.{part}_{network}") for part in ("mean", "var"))
        self._dense(f"{ours}/head", *map(np.hstack, zip(mean, variance, strict=True)))

    def _hidden(
        self,
        theirs: str,
        network: str,
        ours: str,
        config: core.Config,
        n_inputs: int,
        levels: tuple[int, ...] | None,
        n_continuous: int,
    ) -> None:
        for i in range(config.n_layers):
            layer = f"{theirs}.fc_layers.Layer {i}"
            kernel, bias = self._linear(f"{layer}.0")
            kernel, extra = np.split(kernel, [config.n_hidden if i else n_inputs])
            if levels is not None:
                rows = _covariate_rows(extra, levels, n_continuous, first_layer=i == 0)
                self.arrays[f"params/{ours}/covariates_{i}"] = rows / COVARIATE_SPEED
            elif len(extra):
                raise NotImplementedError(f"the inputs of {layer}")
            self._dense(f"{ours}/dense_{i}", kernel, bias)
            if config.use_batch_norm in (network, "both"):
                # Our layer has no bias before a batch norm, whose mean can take it up.
                bias = self.arrays.pop(f"params/{ours}/dense_{i}/bias")
                norm, take = f"{ours}/batch_norm_{i}", self.tensors.pop
                self.arrays |= {
                    f"params/{norm}/scale": take(f"{layer}.1.weight"),
                    f"params/{norm}/bias": take(f"{layer}.1.bias"),
                    f"batch_stats/{norm}/mean": take(f"{layer}.1.running_mean") - bias,
                    f"batch_stats/{norm}/var": take(f"{layer}.1.running_var"),
                }
            if config.use_layer_norm in (network, "both"):
                self.arrays[f"params/{ours}/layer_norm_{i}/scale"] = np.ones_like(bias)
                self.arrays[f"params/{ours}/layer_norm_{i}/bias"] = np.zeros_like(bias)


def _covariate_rows(
    theirs: np.ndarray, levels: tuple[int, ...], n_continuous: int, first_layer: bool
) -> np.ndarray:
    """Theirs start with the numbers, in the first layer alone, and skip a category of one level."""
    ours = np.zeros((sum(levels) + n_continuous, theirs.shape[1]))
    places = np.flatnonzero(np.repeat(np.array(levels) > 1, levels))
    if first_layer:
        places = np.concatenate([sum(levels) + np.arange(n_continuous), places])
    if first_layer or len(theirs):  # Later layers have none if deeply_inject_covariates is off.
        ours[places] = theirs
    return ours
