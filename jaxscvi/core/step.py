"""Training: `init`, one jitted step, and a compiled loop over that step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from jaxscvi.core.cells import Cells
from jaxscvi.core.vae import VAE, ElboTerms, Variables

Penalty = Callable[[Any, ElboTerms, Cells], Array]
"""An extra term in the loss: ``(params, terms, cells) -> scalar``, in nats per cell."""


class TrainState(struct.PyTreeNode):
    """All that a step needs. The arrays are pytree leaves; the last three fields are static."""

    variables: Variables
    optimizer_state: optax.OptState
    key: Array
    step: Array
    kl_warmup_steps: Array
    vae: VAE = struct.field(pytree_node=False)
    optimizer: optax.GradientTransformation = struct.field(pytree_node=False)
    penalties: tuple[Penalty, ...] = struct.field(pytree_node=False)


class StepInfo(NamedTuple):
    """Means over a minibatch. Only `loss` has the warmed-up KL weight and the penalties."""

    loss: Array
    elbo: Array
    reconstruction: Array
    kl_z: Array
    kl_library: Array


def init(
    vae: VAE,
    key: Array,
    variables: Variables,
    optimizer: optax.GradientTransformation,
    kl_warmup_steps: int = 0,
    penalties: Sequence[Penalty] = (),
) -> TrainState:
    """Start a run.

    Parameters
    ----------
    vae, key
        The model, and the key of the run's noise.
    variables
        From `init_variables`, or from earlier training.
    optimizer
        Any optax optimiser, such as `default_optimizer`.
    kl_warmup_steps
        The steps over which the weight of `KL(z)` rises to 1.
    penalties
        Extra terms in the loss, such as `MMD`.
    """
    variables, optimizer_state = _initial_arrays(vae, variables, optimizer)
    key, step, warmup = jax.device_put((key, np.int32(0), kl_warmup_steps + np.int32(0)))
    return TrainState(
        variables, optimizer_state, key, step, warmup, vae, optimizer, tuple(penalties)
    )


@partial(jax.jit, static_argnames=("vae", "optimizer"))
def _initial_arrays(vae: VAE, variables: Variables, optimizer: optax.GradientTransformation) -> Any:
    # A leaf that is weakly typed, or narrower than JAX's default float, would change its type in
    # the first step, which then compiles twice.
    variables = jax.tree.map(lambda leaf: leaf.astype(jnp.zeros(()).dtype), variables)
    optimizer_state = optimizer.init(vae.trainable(variables["params"]))
    return variables, jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), optimizer_state)


@jax.jit
def train_step(state: TrainState, cells: Cells) -> tuple[TrainState, StepInfo]:
    """Take one gradient step on a minibatch.

    Parameters
    ----------
    state
        From `init` or an earlier step.
    cells
        The minibatch, with counts of shape (cells, genes).

    Returns
    -------
    The next state, and the minibatch's metrics before the step.
    """
    key, sample_key, dropout_key = jax.random.split(state.key, 3)
    kl_weight = jnp.minimum((state.step + 1) / jnp.maximum(state.kl_warmup_steps, 1), 1)

    def objective(trainable: Any) -> tuple[Array, tuple[ElboTerms, Variables]]:
        params = {**state.variables["params"], **trainable}
        terms, updated = state.vae.apply(
            {**state.variables, "params": params},
            sample_key,
            cells,
            train=True,
            rngs={"dropout": dropout_key},
            mutable=["batch_stats"],
        )
        loss = jnp.mean(kl_weight * terms.kl_z + terms.kl_library - terms.reconstruction)
        loss += jnp.mean(terms.classification)
        loss += sum(penalty(params, terms, cells) for penalty in state.penalties)
        return loss, (terms, updated)

    # The optimiser never sees a frozen weight, so not even its weight decay can move one.
    params = state.vae.trainable(state.variables["params"])
    (loss, (terms, updated)), grads = jax.value_and_grad(objective, has_aux=True)(params)
    updates, optimizer_state = optax.with_extra_args_support(state.optimizer).update(
        grads,
        state.optimizer_state,
        params,
        value=loss,
        grad=grads,
        value_fn=lambda p: objective(p)[0],
    )
    params = {**state.variables["params"], **optax.apply_updates(params, updates)}
    variables = {**state.variables, **updated, "params": params}
    info = StepInfo(
        loss, *map(jnp.mean, (terms.elbo, terms.reconstruction, terms.kl_z, terms.kl_library))
    )
    return state.replace(
        variables=variables, optimizer_state=optimizer_state, key=key, step=state.step + 1
    ), info


@jax.jit
def train_epoch(state: TrainState, cells: Cells, order: Array) -> tuple[TrainState, StepInfo]:
    """Run `train_step` many times in one compiled program.

    Parameters
    ----------
    state
        From `init` or an earlier step.
    cells
        The data, best already on the device.
    order
        The rows of `cells` in each minibatch, shape (steps, minibatch size).

    Returns
    -------
    The last state, and each step's metrics, of shape (steps,).
    """
    return jax.lax.scan(lambda state, rows: train_step(state, cells.take(rows)), state, order)
