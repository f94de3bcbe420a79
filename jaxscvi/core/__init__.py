"""scVI as pure functions over pytrees. Nothing here needs pandas or anndata; see docs/jax.md."""

from jaxscvi.core.bayes import BayesFactors, bayes_factors
from jaxscvi.core.cells import Cells
from jaxscvi.core.change import Evidence, FoldChanges, fold_changes
from jaxscvi.core.config import Config
from jaxscvi.core.networks import Decoder, Encoder, StandardNormal
from jaxscvi.core.penalties import MMD
from jaxscvi.core.posterior import (
    count_moments,
    decode,
    elbo,
    encode,
    expression,
    label_probabilities,
    likelihood_parameters,
    marginal_log_likelihood,
    posterior_predictive,
    prior_predictive,
    sample_posterior,
    zero_probabilities,
)
from jaxscvi.core.program import cell_plate, guide, model
from jaxscvi.core.recipe import default_batch_size, default_epochs, default_optimizer
from jaxscvi.core.statistics import summarise
from jaxscvi.core.step import Penalty, StepInfo, TrainState, init, train_epoch, train_step
from jaxscvi.core.vae import VAE, Decoded, ElboTerms, Posterior, Variables
from jaxscvi.core.variables import check_variables, extend_variables, init_variables

__all__ = [
    "MMD",
    "VAE",
    "BayesFactors",
    "Cells",
    "Config",
    "Decoded",
    "Decoder",
    "ElboTerms",
    "Encoder",
    "Evidence",
    "FoldChanges",
    "Penalty",
    "Posterior",
    "StandardNormal",
    "StepInfo",
    "TrainState",
    "Variables",
    "bayes_factors",
    "cell_plate",
    "check_variables",
    "count_moments",
    "decode",
    "default_batch_size",
    "default_epochs",
    "default_optimizer",
    "elbo",
    "encode",
    "expression",
    "extend_variables",
    "fold_changes",
    "guide",
    "init",
    "init_variables",
    "label_probabilities",
    "likelihood_parameters",
    "marginal_log_likelihood",
    "model",
    "posterior_predictive",
    "prior_predictive",
    "sample_posterior",
    "summarise",
    "train_epoch",
    "train_step",
    "zero_probabilities",
]
