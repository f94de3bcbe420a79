"""From scvi-tools' tensors to the variables of `core.VAE`."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import unflatten_dict

from jaxscvi import core
from jaxscvi.core.parts.decoder import GATE_SPEED
from jaxscvi.core.parts.dispersions import INITIAL_LOG_THETA
from jaxscvi.core.parts.networks import COVARIATE_SPEED
from jaxscvi.core.parts.rna import INITIAL_GATE_LOGIT
from jaxscvi.saving.scvi_tools.settings import BATCH_EMBEDDING

# scvi-tools saves these whether or not the model uses them.
_SPARE = ("l_encoder.", "decoder.px_r_decoder.", "decoder.px_dropout_decoder.", "px_r", "pyro_")


class _Places(NamedTuple):
    """Where the covariates of their first layer, and of their later ones, lie among ours."""

    first: np.ndarray
    later: np.ndarray
    width: int


def _covariate_places(config: core.Config) -> _Places:
    """Theirs start with the numbers, in the first layer alone, and skip a category of one level."""
    n_embedded = config.batch_embedding_dim or 0
    levels = np.array(config.n_categories if n_embedded else config.levels, int)
    one_hot = n_embedded + np.flatnonzero(np.repeat(levels > 1, levels))
    continuous = n_embedded + levels.sum() + np.arange(config.n_continuous)
    first = np.concatenate([continuous, np.arange(n_embedded), one_hot])
    return _Places(first, one_hot, n_embedded + levels.sum() + config.n_continuous)


class Converter:
    """It takes each tensor out of its `tensors` as it finds a place for it."""

    def __init__(self, config: core.Config, tensors: dict[str, Any]) -> None:
        self.config, self.tensors = config, dict(tensors)
        self.arrays: dict[str, Any] = {}
        self.places = _covariate_places(config)

    def variables(self) -> core.Variables:
        """Raise `NotImplementedError` if a tensor has no place here."""
        self._encoder()
        self._decoder()
        if self.config.n_labels:
            self._labels()
        self._statistics()
        for name in self.tensors:
            if not name.startswith(_SPARE) and not name.endswith("num_batches_tracked"):
                raise NotImplementedError(f"the weights {name}")
        arrays = {path: np.array(a, np.float32, order="C") for path, a in self.arrays.items()}
        return unflatten_dict(arrays, sep="/")

    def _encoder(self) -> None:
        config = self.config
        inputs = (
            config.n_genes + config.n_proteins,
            self.places if config.encode_covariates else None,
        )
        self._gaussian("z_encoder", "encoder", "encoder/z", config, *inputs)
        if config.library == "latent":
            shallow = replace(config, n_layers=1)
            self._gaussian("l_encoder", "encoder", "encoder/library", shallow, *inputs)

    def _decoder(self) -> None:
        config, arrays = self.config, self.arrays
        inputs = (config.n_latent, self.places)
        self._hidden("decoder.px_decoder", "decoder", "decoder/hidden", config, *inputs)
        heads = {"rho": ("px_scale_decoder.0", 1.0, 0.0)}
        if config.gene_likelihood == "zinb":
            heads["gate"] = ("px_dropout_decoder", GATE_SPEED, INITIAL_GATE_LOGIT)
        for head, (theirs, speed, baseline) in heads.items():
            kernel, bias = self._linear(f"decoder.{theirs}")
            arrays[f"params/decoder/{head}/kernel"] = kernel / speed
            arrays[f"params/{head}_offsets/bias"] = bias - baseline
            n_rows = config.covariate_rank or config.n_covariates
            arrays[f"params/{head}_offsets/kernel"] = np.zeros((n_rows, len(bias)))
            if config.covariate_rank:  # Zeros on both sides of the product could never train.
                loadings = np.random.default_rng(0).normal(size=(config.n_covariates, n_rows))
                arrays[f"params/{head}_offsets/loadings"] = loadings
        if config.gene_likelihood != "poisson":
            self._dispersion()

    def _dispersion(self) -> None:
        config, arrays = self.config, self.arrays
        if config.dispersion == "gene-cell":
            kernel, log_theta = self._linear("decoder.px_r_decoder")
            arrays["params/decoder/theta/kernel"], log_theta = kernel / GATE_SPEED, log_theta[None]
        else:
            log_theta = self.tensors.pop("px_r").reshape(config.n_genes, -1).T
        if config.dispersion == "gene-label":
            arrays["params/log_theta/by_label"], log_theta = log_theta, 0 * log_theta[:1]
        arrays["params/log_theta/kernel"] = log_theta - INITIAL_LOG_THETA
        arrays["params/log_theta/bias"] = np.zeros(config.n_genes)

    def _labels(self) -> None:
        config = replace(self.config, deeply_inject_covariates=True)
        labels = np.arange(config.n_labels)
        inputs = (config, config.n_latent, _Places(labels, labels, len(labels)))
        self._gaussian("encoder_z2_z1", "encoder", "labels/u_given_z", *inputs)
        self._gaussian("decoder_z1_z2", "decoder", "labels/z_given_u", *inputs)
        if not config.linear_classifier:
            hidden = ("classifier.classifier.0", "encoder", "labels/classifier_hidden")
            self._hidden(*hidden, config.for_classifier(), config.n_latent, None)
        head = self._linear(f"classifier.classifier.{int(not config.linear_classifier)}")
        self._dense("labels/classifier_head", *head)
        self.arrays["statistics/labels/shares"] = self.tensors.pop("y_prior").ravel()
        self.arrays["statistics/labels/weights"] = np.ones(config.n_labels)

    def _statistics(self) -> None:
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
        if config.batch_embedding_dim:
            found["batch_patterns"] = table = self.tensors.pop(BATCH_EMBEDDING)
            self.arrays["params/batch_embedding/table"] = np.zeros_like(table)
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
        places: _Places | None,
    ) -> None:
        for i in range(config.layers_of(network)):
            layer = f"{theirs}.fc_layers.Layer {i}"
            kernel, bias = self._linear(f"{layer}.0")
            kernel, extra = np.split(kernel, [config.n_hidden if i else n_inputs])
            if places is not None and (i == 0 or config.deeply_inject_covariates):
                rows = np.zeros((places.width, config.n_hidden))
                rows[places.later if i else places.first] = extra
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
