"""The model's sizes and options."""

import math
from dataclasses import dataclass

from jaxscvi.core.parts.libraries import LIBRARIES
from jaxscvi.core.parts.likelihoods import LIKELIHOODS
from jaxscvi.support.messages import require_between, require_choice, require_whole

NORM_PLACES = ("encoder", "decoder", "both", "none")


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
        "zinb", "nb" or "poisson".
    dispersion
        "gene", or "gene-batch" for one inverse dispersion per gene and batch.
    library
        What scales a cell's expression: "latent" (the paper), "observed" (its total count),
        "size_factor" (`Cells.size_factor`) or "none" (the paper's ablation).
    use_batch_norm, use_layer_norm
        Where to normalise hidden layers: "encoder", "decoder", "both" or "none".
    encode_covariates
        Whether the encoder sees the batch and the covariates too.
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
    earlier_levels
        For a model with mapped queries, its `levels` before each one. Only the last query trains.
    scvi_tools_encoder, log_variational
        Use the encoder of scvi-tools' saved models. Its input is not scaled for depth, and is
        logged only if `log_variational`; its latent library has a network of its own.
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

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_categories", tuple(self.n_categories))
        object.__setattr__(self, "earlier_levels", tuple(map(tuple, self.earlier_levels)))
        for name in ("n_genes", "n_batches", "n_hidden", "n_latent", "n_layers"):
            require_whole(name, getattr(self, name))
        require_whole("n_components", self.n_components, 0)
        if self.gate_units is not None:
            require_whole("gate_units", self.gate_units)
        require_between("contrast_weight", self.contrast_weight, 0, math.inf, "[)")
        for name in ("dropout_rate", "input_dropout_rate", "decoder_dropout_rate"):
            require_between(name, getattr(self, name), 0, 1, "[)")
        require_choice("gene_likelihood", self.gene_likelihood, LIKELIHOODS)
        require_choice("dispersion", self.dispersion, ("gene", "gene-batch"))
        require_choice("library", self.library, LIBRARIES)
        require_choice("use_batch_norm", self.use_batch_norm, NORM_PLACES)
        require_choice("use_layer_norm", self.use_layer_norm, NORM_PLACES)
        require_choice("encode_covariates", self.encode_covariates, (False, True))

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
    def n_covariates(self) -> int:
        """The width of the covariate matrix: one-hot batches and categories, then the numbers."""
        return sum(self.reference_levels) + self.n_continuous

    @property
    def library_from_counts(self) -> bool:
        """Whether `rho` sums to 1, so that the library is the cell's total."""
        return self.library in ("latent", "observed")
