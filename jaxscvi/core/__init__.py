"""scVI as pure functions over pytrees. Nothing here needs pandas or anndata; see docs/jax.md."""

from jaxscvi.core.bayes import BayesFactors, bayes_factors
from jaxscvi.core.cells import Cells
from jaxscvi.core.change import Evidence, FoldChanges, fold_changes
from jaxscvi.core.config import Config
from jaxscvi.core.losses import MMD, Penalty, negative_elbo
from jaxscvi.core.numpyro_model import cell_plate, guide, model
from jaxscvi.core.outputs import (
    count_moments,
    decode,
    elbo,
    encode,
    expression,
    fitted_distributions,
    label_probabilities,
    likelihood_parameters,
    marginal_log_likelihood,
    posterior_predictive,
    prior_predictive,
    sample_posterior,
    zero_probabilities,
)
from jaxscvi.core.parts.context import Context
from jaxscvi.core.parts.decoder import Decoder
from jaxscvi.core.parts.encoder import Encoder
from jaxscvi.core.parts.modality import Modality
from jaxscvi.core.parts.priors import Prior, StandardNormal
from jaxscvi.core.parts.rna import Decoded
from jaxscvi.core.posterior import Posterior
from jaxscvi.core.recipe import default_batch_size, default_epochs, default_optimizer
from jaxscvi.core.statistics import summarise
from jaxscvi.core.step import StepInfo, TrainState, init, train_epoch, train_step
from jaxscvi.core.vae import VAE, Variables
from jaxscvi.core.variables import check_variables, extend_variables, init_variables
from jaxscvi.core.variational_model import ElboTerms, Model

__all__ = [
    "MMD",
    "VAE",
    "BayesFactors",
    "Cells",
    "Config",
    "Context",
    "Decoded",
    "Decoder",
    "ElboTerms",
    "Encoder",
    "Evidence",
    "FoldChanges",
    "Modality",
    "Model",
    "Penalty",
    "Posterior",
    "Prior",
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
    "fitted_distributions",
    "fold_changes",
    "guide",
    "init",
    "init_variables",
    "label_probabilities",
    "likelihood_parameters",
    "marginal_log_likelihood",
    "model",
    "negative_elbo",
    "posterior_predictive",
    "prior_predictive",
    "sample_posterior",
    "summarise",
    "train_epoch",
    "train_step",
    "zero_probabilities",
]
