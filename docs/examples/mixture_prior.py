"""A mixture prior on `z`, swapped in; and the gradient of a gene's expression in `z`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxscvi
from jaxscvi import core


class MixturePrior(nn.Module):
    n_components: int
    n_latent: int

    @nn.compact
    def __call__(self):
        shape = (self.n_components, self.n_latent)
        centres = self.param("centres", nn.initializers.normal(1.0), shape)
        logits = self.param("logits", nn.initializers.zeros, (self.n_components,))
        return dist.MixtureSameFamily(
            dist.Categorical(logits=logits), dist.Normal(centres, 0.5).to_event(1)
        )


adata = jaxscvi.datasets.simulate()
model = jaxscvi.SCVI(adata, batch_key="batch", n_latent=4, prior=MixturePrior(6, 4))
model.train(enable_progress_bar=False)
z, is_type0 = model.get_latent_representation(), adata.obs.cell_type.to_numpy() == "type0"
gene = np.flatnonzero(adata.var.marker_of == "type0")[0]


def log_expression(z):
    in_first_batch = core.Cells(batch=jnp.zeros(1, int))
    return jnp.log(core.decode(model.vae, model.variables, z[None], in_first_batch).rho[0, gene])


here, there = z[~is_type0].mean(axis=0), z[is_type0].mean(axis=0)
gradients = jax.vmap(jax.grad(log_expression))(np.linspace(here, there, 50))
rise = gradients.mean(axis=0) @ (there - here)
print(f"{adata.var_names[gene]} rises {np.exp(rise):.1f}-fold on the way to type0 (planted: 4)")
