"""A training loop of one's own over `train_step`, on plain arrays."""

import jax
import numpy as np
import optax

from jaxscvi import core

rng = np.random.default_rng(0)
cell_type = rng.integers(3, size=600)
counts = rng.poisson(rng.lognormal(1, 0.7, (3, 50))[cell_type])
cells = core.Cells(counts)

vae = core.VAE(core.Config(n_genes=50, n_latent=4))
init_key, train_key = jax.random.split(jax.random.key(0))
variables = core.init_variables(vae, init_key, core.summarise(vae.config, cells))
state = core.init(vae, train_key, variables, optax.adam(3e-3), kl_warmup_steps=20)

for step in range(301):
    state, info = core.train_step(state, cells.take(rng.integers(600, size=64)))
    if step % 100 == 0:
        print(f"step {step:3}: ELBO {info.elbo:.1f}")

z = np.asarray(core.encode(vae, state.variables, cells).z_loc)
centres = np.stack([z[cell_type == k].mean(axis=0) for k in range(3)])
accuracy = np.mean(np.linalg.norm(z[:, None] - centres, axis=2).argmin(axis=1) == cell_type)
print(f"{accuracy:.0%} of cells lie nearest to their own type's centre")
