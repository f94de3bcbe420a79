"""scVI inside a larger NumPyro model: a cell-level outcome regressed on `z`, trained jointly."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.infer import SVI, TraceMeanField_ELBO

from jaxscvi import core

rng = np.random.default_rng(0)
activation = rng.normal(size=600)
cells = core.Cells(rng.poisson(np.exp(1.5 + np.outer(activation, rng.normal(0, 0.4, 50)))))
outcome = 2 * activation + rng.normal(0, 0.5, 600)

vae = core.VAE(core.Config(n_genes=50, n_latent=4))
key = jax.random.key(0)
variables = core.init_variables(vae, key, core.summarise(vae.config, cells))


def model(cells, outcome):
    slopes = numpyro.param("slopes", np.zeros(4))
    noise = numpyro.param("noise", 1.0, constraint=dist.constraints.positive)
    plate = core.cell_plate(len(outcome), subsample_size=100)
    z = core.model(vae, variables, cells, plate)
    with plate:
        numpyro.sample("outcome", dist.Normal(z @ slopes, noise), obs=numpyro.subsample(outcome, 0))


def guide(cells, outcome):
    core.guide(vae, variables, cells, plate=100)


svi = SVI(model, guide, optax.adam(5e-3), TraceMeanField_ELBO())
fitted = svi.run(key, 1000, cells, jax.numpy.asarray(outcome), progress_bar=False).params

z = core.encode(vae, {**variables, "params": fitted["scvi_params"]}, cells).z_loc
correlation = np.corrcoef(z @ fitted["slopes"], outcome)[0, 1]
print(f"outcome from counts alone: r = {correlation:.2f}, noise {fitted['noise']:.2f}")
