"""The model's sizes and options."""

import math
from dataclasses import dataclass, replace
from typing import Any

from jaxscvi.core.parts.libraries import LIBRARIES
from jaxscvi.core.parts.likelihoods import LIKELIHOODS
from jaxscvi.support.messages import require_between, require_choice, require_whole

NORM_PLACES = ("encoder", "decoder", "both", "none")
CLASSIFIER_OPTIONS = ("n_hidden", "n_layers", "dropout_rate")
# What a query can unfreeze, with a pattern for the paths of those weights.
UNFROZEN_PATHS = {
    "all": r"(?!query_)",
    "expression": r"encoder/.*dense_0/",
    "decoder_first_layer": r"decoder/.*dense_0/",
    "batchnorm_encoder": r"encoder/.*batch_norm_",
    "batchnorm_decoder": r"decoder/.*batch_norm_",
    "classifier": r"labels/classifier_",
}


@dataclass(frozen=True)
class Config:
    """The model's sizes and options, by default the paper's. `jit` takes it as static.

    `integration_options` gives those of the model that `SCVI` trains by default.

    Parameters
    ----------
    n_genes, n_batches
        The number of genes and of experimental batches.
    n_categories
        The number of levels of each extra categorical covariate.
    n_continuous
        The number of continuous covariates.
    n_hidden, n_latent, n_layers
        The width of the hidden layers, the size of `z`, and the hidden layers in each network.
    dropout_rate, input_dropout_rate
        The share of the encoder's hidden units, and of its input genes, dropped in training.
    decoder_dropout_rate
        The share of the decoder's hidden units dropped in training.
    gene_likelihood
        "zinb", "nb" or "poisson"; or "normal", for logged values, with `theta` as its scale.
    dispersion
        What has an inverse dispersion of its own: each "gene"; each gene in each batch, label or
        cell, as "gene-batch", "gene-label" or "gene-cell".
    n_dispersion_labels
        The labels of "gene-label", whose codes are `Cells.label`.
    latent_distribution
        "normal"; or "ln", the logistic normal, whose decoder sees the softmax of `z`.
    library
        What scales a cell's expression: "latent" (the paper), "observed" (its total count),
        "size_factor" (`Cells.size_factor`) or "none" (the paper's ablation).
    use_batch_norm, use_layer_norm
        Where to normalise hidden layers: "encoder", "decoder", "both" or "none".
    encode_covariates
        Whether the encoder sees the batch and the covariates too.
    deeply_inject_covariates
        Whether every hidden layer sees them, and not only the first.
    batch_embedding_dim
        If given, the hidden layers see each batch as this many learned numbers, and not one-hot.
    n_components
        If not 0, the prior on `z` is a learned mixture of this many normals.
    contrast_weight
        If not 0, training adds `Contrast` with this weight to the loss.
    skip_connections
        Whether each hidden layer after the first adds to its input, in place of replacing it.
    gate_units
        If given, the gate sees only this many of the decoder's hidden units, which is faster.
    bfloat16_training
        Whether training rounds the factors of its wide products, on a CPU where that is faster.
    covariate_rank
        If given, the covariates' learned effects on genes share this many patterns, so that
        thousands of batches stay cheap.
    n_labels, linear_classifier
        With labels the model is scANVI, whose classifier may go without hidden layers.
    classifier_options
        Pairs such as ``("n_layers", 2)``, for options in which its classifier differs.
    earlier_levels
        For a model with mapped queries, its `levels` before each one. Only the last query trains.
    unfrozen
        What of the reference trains with that query: "all", or any of "expression",
        "decoder_first_layer", "batchnorm_encoder", "batchnorm_decoder" and "classifier". With
        "dropout" its networks drop units, as they did in their own training.
    uses_query_labels
        Whether that query trains on its own labels.
    scvi_tools_encoder
        Use the encoder of scvi-tools' saved models. Its input is not scaled for depth, its latent
        library has a network of its own, and size factors go with a softplus.
    var_activation
        What makes the posterior's variance positive: "exp" or "softplus".
    log_variational
        False gives the encoder the counts as they are.
    n_proteins
        With proteins the model is totalVI. Their counts are ``Cells.extra["protein"]``.
    linear_decoder
        Whether the logits of `rho` are linear in `z`, as in `LinearSCVI`.
    n_decoder_layers
        The decoder's hidden layers, if not `n_layers`.
    totalvi_version
        For a totalVI that scvi-tools saved, that release, such as ``(1, 5, 3)``.

    Examples
    --------
    >>> core.Config(n_genes=2000, n_batches=4).n_latent
    10
    >>> core.Config(2000, 4, **core.integration_options(10_000, 2000, 4)).n_latent
    20
    """

    n_genes: int
    n_batches: int = 1
    n_categories: tuple[int, ...] = ()
    n_continuous: int = 0
    n_hidden: int = 128
    n_latent: int = 10
    n_layers: int = 1
    dropout_rate: float = 0.0
    input_dropout_rate: float = 0.25
    gene_likelihood: str = "zinb"
    dispersion: str = "gene"
    library: str = "latent"
    use_batch_norm: str = "both"
    use_layer_norm: str = "none"
    encode_covariates: bool = False
    covariate_rank: int | None = None
    n_labels: int = 0
    linear_classifier: bool = False
    earlier_levels: tuple[tuple[int, ...], ...] = ()
    scvi_tools_encoder: bool = False
    log_variational: bool = True
    n_components: int = 0
    contrast_weight: float = 0.0
    skip_connections: bool = False
    decoder_dropout_rate: float = 0.0
    gate_units: int | None = None
    bfloat16_training: bool = False
    n_dispersion_labels: int = 0
    latent_distribution: str = "normal"
    deeply_inject_covariates: bool = True
    batch_embedding_dim: int | None = None
    classifier_options: tuple[tuple[str, Any], ...] = ()
    unfrozen: tuple[str, ...] = ()
    uses_query_labels: bool = False
    var_activation: str = "exp"
    n_proteins: int = 0
    linear_decoder: bool = False
    n_decoder_layers: int | None = None
    totalvi_version: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name in ("n_categories", "unfrozen", "totalvi_version"):  # `jit` needs to hash them.
            object.__setattr__(self, name, tuple(getattr(self, name)))
        for name in ("earlier_levels", "classifier_options"):
            object.__setattr__(self, name, tuple(map(tuple, getattr(self, name))))
        for name in ("n_genes", "n_batches", "n_hidden", "n_latent", "n_layers"):
            require_whole(name, getattr(self, name))
        require_whole("n_components", self.n_components, 0)
        for name in ("gate_units", "batch_embedding_dim", "n_decoder_layers"):
            if getattr(self, name) is not None:
                require_whole(name, getattr(self, name))
        require_between("contrast_weight", self.contrast_weight, 0, math.inf, "[)")
        for name in ("dropout_rate", "input_dropout_rate", "decoder_dropout_rate"):
            require_between(name, getattr(self, name), 0, 1, "[)")
        require_choice("gene_likelihood", self.gene_likelihood, LIKELIHOODS)
        dispersions = ("gene", "gene-batch", "gene-label", "gene-cell")
        require_choice("dispersion", self.dispersion, dispersions)
        if self.dispersion == "gene-label" and (self.n_labels or not self.n_dispersion_labels):
            raise ValueError('dispersion="gene-label" needs a labels_key, and is not for SCANVI.')
        require_choice("latent_distribution", self.latent_distribution, ("normal", "ln"))
        require_choice("var_activation", self.var_activation, ("exp", "softplus"))
        for part in self.unfrozen:
            require_choice("part to unfreeze", part, [*UNFROZEN_PATHS, "dropout"])
        for name, _ in self.classifier_options:
            require_choice("option of the classifier", name, CLASSIFIER_OPTIONS)
        if self.classifier_options:
            self.for_classifier()  # It checks the values.
        require_choice("library", self.library, LIBRARIES)
        require_choice("use_batch_norm", self.use_batch_norm, NORM_PLACES)
        require_choice("use_layer_norm", self.use_layer_norm, NORM_PLACES)
        require_choice("encode_covariates", self.encode_covariates, (False, True))

    def for_classifier(self) -> "Config":
        """The options of the hidden layers of scANVI's classifier."""
        return replace(self, classifier_options=(), **dict(self.classifier_options))

    def layers_of(self, network: str) -> int:
        """The hidden layers of an "encoder" or a "decoder"."""
        return (self.n_decoder_layers if network == "decoder" else None) or self.n_layers

    @property
    def levels(self) -> tuple[int, ...]:
        """The number of batches, then of each categorical covariate's levels."""
        return (self.n_batches, *self.n_categories)

    @property
    def reference_levels(self) -> tuple[int, ...]:
        """The `levels` that the networks were made with, before any query."""
        return (*self.earlier_levels, self.levels)[0]

    @property
    def query_adds_levels(self) -> bool:
        """Whether the last query brought a batch or a category, and so has weights to train."""
        return bool(self.earlier_levels) and self.levels != self.earlier_levels[-1]

    @property
    def reference_is_frozen(self) -> bool:
        """Whether the model has a query, and no weights but that query's train."""
        return bool(self.earlier_levels) and {*self.unfrozen} <= {"dropout"}

    @property
    def n_covariates(self) -> int:
        """The width of the covariate matrix: one-hot batches and categories, then the numbers."""
        return sum(self.reference_levels) + self.n_continuous

    @property
    def library_from_counts(self) -> bool:
        """Whether `rho` sums to 1, so that the library is the cell's total."""
        return self.library in ("latent", "observed")


def classifier_of(linear_classifier: bool, parameters: dict[str, Any]) -> dict[str, Any]:
    """The options of `Config` for scvi-tools' `classifier_parameters`. No layers means linear."""
    sizes = {"n_layers": 0, "n_hidden": 0} if linear_classifier else {}
    if 0 in map((sizes | parameters).get, ("n_layers", "n_hidden")):
        return {"linear_classifier": True}
    return {"linear_classifier": False, "classifier_options": tuple(sorted(parameters.items()))}
