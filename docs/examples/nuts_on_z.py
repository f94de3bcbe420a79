"""NUTS on one cell's `z` under the trained decoder, beside the encoder's approximation."""

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS, init_to_value

import jaxscvi
from jaxscvi import core

trained = jaxscvi.SCVI(jaxscvi.datasets.simulate(), batch_key="batch", n_latent=3)
trained.train(enable_progress_bar=False)
vae, variables, cell = trained.vae, trained.variables, trained.get_cells(indices=[0])

encoded = core.encode(vae, variables, cell)
start = init_to_value(values={"z": encoded.z_loc, "library": np.exp(encoded.library_loc)})
kernel = NUTS(core.model, init_strategy=start)
mcmc = MCMC(kernel, num_warmup=300, num_samples=600, progress_bar=False)
mcmc.run(jax.random.key(0), vae, variables, cell)
draws = mcmc.get_samples()["z"][:, 0]

with np.printoptions(precision=2, suppress=True):
    print("NUTS:    mean", draws.mean(axis=0), "sd", draws.std(axis=0))
    print("encoder: mean", encoded.z_loc[0], "sd", encoded.z_scale[0])
