"""What the encoder says of each cell."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array


class Posterior(NamedTuple):
    """`q(z | x)`, of shape (cells, n_latent), and `q(log l | x)`, of shape (cells,): both normal.

    `library_scale` is zero unless the library is latent. For another family, make a subclass with
    a `z` of its own; `z_loc` stays the embedding, and `z_scale` may be any arrays by cell.
    """

    z_loc: Array
    z_scale: Array
    library_loc: Array
    library_scale: Array

    @staticmethod
    def at(z: Array, library: Array) -> "Posterior":
        """The posterior that is certain of this `z` and this library."""
        return Posterior(z, 0 * z, jnp.log(library), 0 * library)

    @property
    def z(self) -> dist.Distribution:
        """`q(z | x)` as a distribution."""
        return dist.Normal(self.z_loc, self.z_scale, validate_args=False).to_event(1)

    @property
    def library(self) -> dist.Distribution:
        """`q(l | x)` as a distribution."""
        return dist.LogNormal(self.library_loc, self.library_scale, validate_args=False)

    def sample(self, key: Array) -> tuple[Array, Array]:
        """One reparameterised draw of `z` and of `l`."""
        n_cells, n_latent = self.z_loc.shape
        noise = jax.random.normal(key, (n_cells, n_latent + 1), self.z_loc.dtype)
        library = jnp.exp(self.library_loc + self.library_scale * noise[:, 0])
        if type(self).z is not Posterior.z:  # A subclass has a family of its own.
            return self.z.rsample(jax.random.fold_in(key, 2)), library
        return self.z_loc + self.z_scale * noise[:, 1:], library


jax.export.register_namedtuple_serialization(Posterior, serialized_name="jaxscvi.Posterior")
