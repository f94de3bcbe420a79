"""Several seeds trained at once with `vmap`, to see how much a result depends on the seed."""

import jax
import numpy as np

from jaxscvi import core

rng = np.random.default_rng(0)
counts = rng.poisson(rng.lognormal(1, 0.7, (3, 50))[rng.integers(3, size=600)])
training, held_out = core.Cells(counts[:500]), core.Cells(counts[500:])

vae = core.VAE(core.Config(n_genes=50, n_latent=4))
statistics = core.summarise(vae.config, training)
optimizer = core.default_optimizer(n_steps=250, n_cells=500, n_genes=50, fresh=True)


def held_out_elbo(key):
    init_key, train_key, order_key, elbo_key = jax.random.split(key, 4)
    state = core.init(vae, train_key, core.init_variables(vae, init_key, statistics), optimizer)
    order = jax.random.randint(order_key, (250, 64), 0, 500)
    state, _ = core.train_epoch(state, training, order)
    return core.elbo(vae, state.variables, elbo_key, held_out).mean()


elbos = jax.jit(jax.vmap(held_out_elbo))(jax.random.split(jax.random.key(0), 5))
print(f"held-out ELBO over 5 seeds: {elbos.mean():.2f} +/- {elbos.std():.2f}")
