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

from jaxscvi.compiler.programs import Program, partitioned_by_compiler, varying_axes
from jaxscvi.core.cells import Cells, require_rows
from jaxscvi.core.losses import Penalty, mean_of, negative_elbo, penalties_of
from jaxscvi.core.sparse import Nonzeros, PaddedRows, dense, is_concrete, with_row_per_cell
from jaxscvi.core.vae import VAE, Variables


class TrainState(struct.PyTreeNode):
    """All that a step needs. The arrays are pytree leaves; the last four fields are static."""

    variables: Variables
    optimizer_state: optax.OptState
    key: Array
    step: Array
    kl_warmup_steps: Array
    vae: VAE = struct.field(pytree_node=False)
    optimizer: optax.GradientTransformation = struct.field(pytree_node=False)
    penalties: tuple[Penalty, ...] = struct.field(pytree_node=False)
    objective: Penalty = struct.field(pytree_node=False, default=negative_elbo)


class StepInfo(NamedTuple):
    """Means over a minibatch. `loss` is what is minimised: the objective and the penalties."""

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
    objective: Penalty = negative_elbo,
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
        Extra terms in the loss, such as `MMD`. They add to the `Contrast` of `vae.config`.
    objective
        The main term of the loss, called as a penalty is.

    Examples
    --------
    >>> optimizer = core.default_optimizer(n_steps=500, n_cells=200, n_genes=30, fresh=True)
    >>> state = core.init(vae, key, variables, optimizer, penalties=[core.MMD()])
    >>> print(state.step)
    0
    """
    variables, optimizer_state = _initial_arrays(vae, variables, optimizer)
    key, step, warmup = jax.device_put((key, np.int32(0), kl_warmup_steps + np.int32(0)))
    static = (vae, optimizer, tuple(penalties), objective)
    return TrainState(variables, optimizer_state, key, step, warmup, *static)


@partial(Program, static=("vae", "optimizer"), runs_once=True)
def _initial_arrays(vae: VAE, variables: Variables, optimizer: optax.GradientTransformation) -> Any:
    # A leaf that is weakly typed, or narrower than JAX's default float, would change its type in
    # the first step, which then compiles twice.
    variables = jax.tree.map(lambda leaf: leaf.astype(jnp.zeros(()).dtype), variables)
    optimizer_state = optimizer.init(vae.trainable(variables["params"]))
    return variables, jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), optimizer_state)


class _PureModel:
    """A `Model` that is bound afresh for each call, so none can change the batch statistics."""

    def __init__(self, bind: Callable[[], VAE]) -> None:
        self._bind = bind

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bind().model, name)


def _training(dropout_key: Array) -> dict[str, Any]:
    return {"rngs": {"dropout": dropout_key}, "mutable": ["batch_stats"]}


def _dense_minibatch(state: TrainState, cells: Cells) -> tuple:
    """Sparse counts would have a new shape to compile at every step, so they are made dense."""
    is_padded = isinstance(cells.counts, PaddedRows | Nonzeros)
    return state, cells if is_padded else cells._replace(counts=dense(cells.counts))


def _checked_order(state: TrainState, cells: Cells, order: Any) -> tuple:
    if np.ndim(order) != 2 or not jnp.issubdtype(order.dtype, jnp.integer):
        raise ValueError("order must be an array of whole numbers, of shape (steps, minibatch).")
    if is_concrete(order) and getattr(order, "is_fully_addressable", True):
        require_rows("order", order, 0, cells.n_cells)
    return state, cells._replace(counts=with_row_per_cell(cells.counts)), order


@partial(Program, prepare=_dense_minibatch)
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

    Examples
    --------
    >>> state, info = core.train_step(state, cells.take(np.arange(64)))
    >>> print(state.step, info.loss.shape)
    1 ()
    """
    return partitioned_by_compiler(_step, state, cells)


def _step(state: TrainState, cells: Cells, is_valid: Any = True) -> tuple[TrainState, StepInfo]:
    """A minibatch that is not valid gives NaN, as compiled code cannot raise."""
    vae, cells = state.vae, cells._replace(counts=dense(cells.counts))
    losses = (state.objective, *state.penalties, *penalties_of(vae.config))
    next_key, *keys = jax.random.split(state.key, 3 + len(losses))
    # Under `shard_map`, devices that hold the same weights and other cells share one step.
    shards = tuple(sorted(varying_axes(cells) - varying_axes(state.variables)))
    if shards:
        keys = [jax.random.fold_in(key, jax.lax.axis_index(shards)) for key in keys]
    sample_key, dropout_key, *loss_keys = keys
    kl_weight = jnp.minimum((state.step + 1) / jnp.maximum(state.kl_warmup_steps, 1), 1)

    def loss(trainable: Any) -> tuple[Array, tuple[StepInfo, Variables]]:
        variables = {**state.variables, "params": _updated(state.variables["params"], trainable)}
        terms, batch_stats = vae.apply(variables, sample_key, cells, True, **_training(dropout_key))
        total = jnp.mean(terms.classification)
        for term, key in zip(losses, loss_keys, strict=True):
            model = _PureModel(partial(vae.bind, variables, **_training(key)))
            offered = {"key": key, "step": state.step, "kl_weight": kl_weight, "model": model}
            total += mean_of(term, variables["params"], terms, cells, **offered)
        parts = (terms.elbo, terms.reconstruction, terms.kl_z, terms.kl_library)
        info = StepInfo(total * jnp.where(is_valid, 1, jnp.nan), *map(jnp.mean, parts))
        info, batch_stats = jax.lax.pmean((info, batch_stats), shards)
        return info.loss, (info, batch_stats)

    # The optimiser never sees a frozen weight, so not even its weight decay can move one.
    params = vae.trainable(state.variables["params"])
    grads, (info, batch_stats) = jax.grad(loss, has_aux=True)(params)
    for_line_search = {"value": info.loss, "grad": grads, "value_fn": lambda p: loss(p)[0]}
    optimizer = optax.with_extra_args_support(state.optimizer)
    updates, updated = optimizer.update(grads, state.optimizer_state, params, **for_line_search)
    params = _updated(state.variables["params"], optax.apply_updates(params, updates))
    variables = {**state.variables, **batch_stats, "params": params}
    state = state.replace(variables=variables, optimizer_state=updated)
    return state.replace(key=next_key, step=state.step + 1), info


def _updated(params: Any, trained: Any) -> Any:
    """`params`, with the part of them that `VAE.trainable` picked replaced."""
    if not isinstance(trained, dict):
        return trained
    return {**params, **{name: _updated(params[name], part) for name, part in trained.items()}}


@partial(Program, prepare=_checked_order)
def train_epoch(state: TrainState, cells: Cells, order: Array) -> tuple[TrainState, StepInfo]:
    """Run `train_step` many times in one compiled program.

    Parameters
    ----------
    state
        From `init` or an earlier step.
    cells
        The data, best already on the device.
    order
        The rows of `cells` in each minibatch, shape (steps, minibatch size). A row out of range
        is an `IndexError`; inside a compiled program, which cannot raise, it gives NaN.

    Returns
    -------
    The last state, and each step's metrics, of shape (steps,).

    Examples
    --------
    >>> state, infos = core.train_epoch(state, cells, rng.integers(200, size=(50, 64)))
    >>> print(infos.loss[-1] < infos.loss[0])
    True
    """
    return partitioned_by_compiler(_epoch, state, cells, order)


def _epoch(state: TrainState, cells: Cells, order: Array) -> tuple[TrainState, StepInfo]:
    def step(state: TrainState, rows: Array) -> tuple[TrainState, StepInfo]:
        return _step(state, cells.take(rows), ((rows >= 0) & (rows < cells.n_cells)).all())

    return jax.lax.scan(step, state, order.astype(int))
