"""The default training recipe, which follows from the number of cells and of genes."""

import math
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

PEAK_LEARNING_RATE = 0.015
KL_WARMUP_SHARE = 0.02


def default_batch_size(n_cells: int, platform: str = "cpu") -> int:
    """128 cells; fewer to give a tiny data set 4 steps an epoch, more once an epoch has 400."""
    if n_cells < 512:
        return min(n_cells, max(16, n_cells // 4))
    # A CPU gains nothing from a larger minibatch; an accelerator needs one to be kept busy.
    largest = 256 if platform == "cpu" else 4096
    return min(largest, max(128, 2 ** int(math.log2(n_cells / 200))))


def default_epochs(n_cells: int) -> int:
    """The work grows as the square root of the cells; past 65 epochs a small data set overfits."""
    return min(65, math.ceil(2800 / math.sqrt(n_cells)))


@lru_cache(maxsize=32)  # The same object for the same run, so that `jit` finds it compiled.
def default_optimizer(n_steps: int, n_cells: int, n_genes: int) -> optax.GradientTransformation:
    """AdamW, with a rate that rises for a tenth of `n_steps` and then falls to zero.

    Weights grow with the genes and evidence with the cells, so weight decay follows their ratio.
    """

    def rate(step: Any) -> Any:
        progress = (step + 0.5) / n_steps
        return PEAK_LEARNING_RATE * jnp.clip(progress / 0.1, 0, 1) * jnp.clip(1 - progress, 0, 1)

    def kernels(in_heads: bool) -> Any:
        def chosen(path: tuple[Any, ...], _: Any) -> bool:
            return path[-1].key == "kernel" and (path[-2].key in ("rho", "gate")) == in_heads

        return partial(jax.tree.map_with_path, chosen)

    decay = min(2, 0.6 * math.sqrt(n_genes / n_cells))
    return optax.chain(
        optax.scale_by_adam(b2=0.99),
        optax.add_decayed_weights(decay, kernels(in_heads=False)),
        # Full decay in the decoder's heads would blur the rarer genes into one another.
        optax.add_decayed_weights(decay / 4, kernels(in_heads=True)),
        optax.scale_by_learning_rate(rate),
    )
