"""scVI as pure functions over pytrees. Nothing here needs pandas or anndata; see docs/jax.md.

Examples
--------
The other examples of the core go on from these lines.

>>> import jax, numpy as np, optax
>>> from jaxscvi import core
>>> rng, key = np.random.default_rng(0), jax.random.key(0)
>>> cells = core.Cells(counts=rng.poisson(3, (200, 30)), batch=rng.integers(2, size=200))
>>> vae = core.VAE(core.Config(n_genes=30, n_batches=2))
>>> variables = core.init_variables(vae, key, core.summarise(vae.config, cells))
>>> state = core.init(vae, key, variables, optax.adam(1e-3))
"""

from jaxscvi.core.bayes import BayesFactors, bayes_factors
from jaxscvi.core.cells import Cells
from jaxscvi.core.change import Evidence, FoldChanges, fold_changes
from jaxscvi.core.config import Config
from jaxscvi.core.labelling import label_probabilities
from jaxscvi.core.losses import MMD, Contrast, Penalty, negative_elbo
from jaxscvi.core.numpyro_model import cell_plate, guide, model
from jaxscvi.core.outputs import (
    count_moments,
    decode,
    elbo,
    encode,
    expression,
    fitted_distributions,
    likelihood_parameters,
    marginal_log_likelihood,
    mean_proportions,
    posterior_draws,
    posterior_predictive,
    prior_predictive,
    reconstruction,
    sample_posterior,
    sampled_parameters,
    zero_probabilities,
)  # fmt: skip
from jaxscvi.core.parts.context import Context
from jaxscvi.core.parts.decoder import Decoder
from jaxscvi.core.parts.encoder import Encoder
from jaxscvi.core.parts.modality import Modality
from jaxscvi.core.parts.priors import NormalMixture, Prior, StandardNormal
from jaxscvi.core.parts.rna import Decoded
from jaxscvi.core.posterior import Posterior
from jaxscvi.core.protein_outputs import protein_expression
from jaxscvi.core.recipe import (
    default_batch_size,
    default_epochs,
    default_optimizer,
    integration_options,
)
from jaxscvi.core.statistics import summarise
from jaxscvi.core.step import StepInfo, TrainState, init, train_epoch, train_step
from jaxscvi.core.vae import VAE, Variables
from jaxscvi.core.variables import check_variables, extend_variables, init_variables
from jaxscvi.core.variational_model import ElboTerms, Model

__all__ = [  # noqa: RUF022
    # The model and its parts
    "Cells", "Config", "VAE", "Model", "Modality", "Context", "Prior", "StandardNormal", "Encoder",
    "Decoder", "Posterior", "Decoded", "ElboTerms", "NormalMixture", "integration_options",
    # Its variables
    "Variables", "summarise", "init_variables", "extend_variables", "check_variables",
    # Training
    "init", "train_step", "train_epoch", "TrainState", "StepInfo", "Penalty", "negative_elbo",
    "Contrast", "MMD", "default_optimizer", "default_epochs", "default_batch_size",
    # Outputs
    "encode", "decode", "sample_posterior", "expression", "elbo", "marginal_log_likelihood",
    "fitted_distributions", "likelihood_parameters", "count_moments", "zero_probabilities",
    "label_probabilities", "posterior_predictive", "prior_predictive", "reconstruction",
    "posterior_draws", "sampled_parameters", "mean_proportions", "protein_expression",
    # Differential expression
    "bayes_factors", "BayesFactors", "fold_changes", "FoldChanges", "Evidence",
    # NumPyro
    "model", "guide", "cell_plate",
]  # fmt: skip
