"""The default training recipe, which follows from the data's size, shape and depth."""

import math
import re
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

PEAK_LEARNING_RATE = 0.015
KL_WARMUP_SHARE = 0.02
ANNEALING_EPOCHS = 10  # Those that follow an early stop.
MOST_LABEL_EPOCHS = 16  # For scANVI from a trained model. With more, it flags fewer new types.
PROTEIN_STRETCH = 2  # Runs with proteins are this much longer, as imputation goes on gaining.
# Full weight decay in the decoder's heads would blur the rarer genes into one another.
_LEAST_HEAD_SHARE = 0.25
_REFERENCE_SPEED = 0.05  # Of a reference's weights that a query unfroze, which know much already.


def integration_options(
    n_cells: int, n_genes: int, n_batches: int, n_layers: int = 1, use_batch_norm: str = "both"
) -> dict[str, Any]:
    """The options of `Config` that give the best embedding, where its defaults give the paper's."""
    fixed = dict(n_latent=20, n_components=32, encode_covariates=True, skip_connections=True)
    fixed |= dict(bfloat16_training=True)
    # A gate as wide as the other head takes a fifth of a step, and gains a nat or two.
    gate_units = None if n_cells < 3000 else max(16, 2**15 // n_genes)
    weight = min(20, n_cells / 100)  # On few cells the contrast can be met by memorising them.
    # It evens out the distances between types, which hides their hierarchy. With no batches to mix,
    # it need only keep the dimensions in use, and that takes more in a deep network.
    if n_batches == 1:
        weight /= 6 if n_layers == 1 else 2
    # Batch norm's noise keeps a small decoder from memorising few cells. Others need dropout.
    rate = 0.05 * (n_layers > 1) + 0.1 * (use_batch_norm not in ("decoder", "both"))
    rate *= min(1, 3000 / n_cells)
    return fixed | dict(contrast_weight=weight, decoder_dropout_rate=rate, gate_units=gate_units)


def default_batch_size(n_cells: int, platform: str = "cpu") -> int:
    """256 cells; fewer to give a small data set enough steps, more to keep an accelerator busy."""
    if n_cells < 5000:
        return min(n_cells, 128, max(16, n_cells // 4))
    largest = 256 if platform == "cpu" else 4096
    return min(largest, max(256, 2 ** int(math.log2(n_cells / 1000))))


def default_epochs(n_cells: int, density: float, n_genes: int = 2000) -> int:
    """Epochs for data with a share `density` of non-zero counts."""
    before_memorising = min(65, max(15, n_cells / 40, 80 * density))  # Few, shallow cells.
    return math.ceil(min(before_memorising, _cells_to_see(n_cells, n_genes) / n_cells))


def _cells_to_see(n_cells: int, n_genes: int) -> float:
    """Larger data hold more types to learn. Data with many genes to a cell overfit sooner."""
    for_size = np.clip(1300 * math.sqrt(n_cells), 120_000, 350_000)
    return for_size * np.clip(math.sqrt(n_cells / (3 * n_genes)), 0.5, 1)


def useful_epochs(n_cells: int, density: float, n_genes: int) -> int:
    """The longest run that still gains. On large data the default stops sooner, to save time."""
    return max(default_epochs(n_cells, density, n_genes), min(30, 5 * n_cells // n_genes))


def is_long_run(n_epochs: int, n_cells: int = 1, n_genes: int = 1) -> bool:
    """Whether a run is long enough for a model to fit each type of its cells, as a default is."""
    return n_epochs >= 10 or n_epochs * n_cells >= min(200_000, _cells_to_see(n_cells, n_genes))


def get_max_epochs_heuristic(n_obs: int, epochs_cap: int = 400, decay_at_n_obs: int = 20000) -> int:
    """The length of scvi-tools' default run on `n_obs` cells, in epochs."""
    return int(np.clip(round(epochs_cap * decay_at_n_obs / n_obs), 1, epochs_cap))


def query_epochs(steps_per_epoch: int, n_batches: int) -> int:
    """A query's weights belong to its batches, so the steps follow those and not its cells."""
    return math.ceil(300 * math.sqrt(n_batches) / steps_per_epoch)


def default_covariate_rank(n_levels: int) -> int | None:
    """Past 64 batches and categories, a row of genes for each would outweigh the networks."""
    return 32 if n_levels > 64 else None


@cache  # The same arguments give the same object, so `train_step` need not compile again.
def default_optimizer(
    n_steps: int, n_cells: int, n_genes: int, fresh: bool = False
) -> optax.GradientTransformation:
    """AdamW, with a rate that rises for a tenth of `n_steps` and then falls to zero.

    Pass `fresh` for weights from `init_variables`. On few cells the decoder's heads then decay
    faster, which stops them from memorising, but would erase what a trained model knows.
    """
    return _adamw(n_genes, **_settings(n_steps, n_cells, n_genes, fresh))


def _settings(n_steps: int, n_cells: int, n_genes: int, fresh: bool) -> dict[str, Any]:
    """Weights grow with the genes and evidence with the cells, so decay follows their ratio."""
    decay = min(2, 0.6 * math.sqrt(n_genes / n_cells))
    head_share = np.clip(fresh * (900 / n_cells) ** 1.5, _LEAST_HEAD_SHARE, 5)
    settings = {"n_steps": n_steps, "decay": decay, "head_share": head_share}
    return {name: np.float32(value) for name, value in settings.items()}


def _adamw(
    n_genes: int,
    n_steps: Any,
    decay: Any,
    head_share: Any,
    peak_rate: Any = PEAK_LEARNING_RATE,
    epsilon: Any = 1e-8,
) -> optax.GradientTransformation:
    def rate(step: Any) -> Any:
        progress = (step + 0.5) / n_steps
        return peak_rate * jnp.clip(progress / 0.1, 0, 1) * jnp.clip(1 - progress, 0, 1)

    def kernels(in_heads: bool) -> Any:
        def chosen(path: tuple[Any, ...], weights: Any) -> bool:
            names = [str(getattr(step, "key", "")) for step in path]
            is_head = _is_head(names, weights.shape, n_genes)
            return is_head if in_heads else names[-1] == "kernel" and not is_head

        return partial(jax.tree.map_with_path, chosen)

    return optax.chain(
        optax.scale_by_adam(b2=0.99, eps=epsilon),
        optax.add_decayed_weights(decay, kernels(in_heads=False)),
        optax.add_decayed_weights(decay * head_share, kernels(in_heads=True)),
        optax.scale_by_learning_rate(rate),
        optax.stateless(_slowing_the_reference),
    )


def _slowing_the_reference(updates: Any, _: Any) -> Any:
    if not isinstance(updates, dict) or not any(str(name).startswith("query_") for name in updates):
        return updates
    speeds = {name: 1 if name.startswith("query_") else _REFERENCE_SPEED for name in updates}
    return {name: optax.tree.scale(speed, updates[name]) for name, speed in speeds.items()}


def _is_head(names: list[str], shape: tuple[int, ...], n_genes: int) -> bool:
    """Whether weights give the logits of `rho` or the gate. Any decoder's are known by shape."""
    if "decoder" in names:
        return shape[1:] == (n_genes,) and "hidden" not in names
    return bool(re.search(r"query_\d+/(rho|gate)/", "/".join(names)))


@cache
def adjustable_optimizer(
    n_genes: int, largest_norm: float | None = None
) -> optax.GradientTransformation:
    """`default_optimizer` with its settings in its state, so that one program serves any run.

    A gradient is first scaled down to `largest_norm`, if there is one.
    """

    def made(
        n_steps: Any, decay: Any, head_share: Any, peak_rate: Any, epsilon: Any
    ) -> optax.GradientTransformation:
        clip = optax.clip_by_global_norm(largest_norm) if largest_norm else optax.identity()
        return optax.chain(clip, _adamw(n_genes, n_steps, decay, head_share, peak_rate, epsilon))

    return optax.inject_hyperparams(made)(1.0, 0.0, 0.0, PEAK_LEARNING_RATE, 1e-8)


def with_settings(state: Any, n_steps: int, n_cells: int, n_genes: int, fresh: bool) -> Any:
    """A state of `adjustable_optimizer`, set to act as `default_optimizer` with these arguments."""
    return adjusted(state, **_settings(n_steps, n_cells, n_genes, fresh))


def adjusted(state: Any, **settings: Any) -> Any:
    """A state of `adjustable_optimizer`, with some of its settings replaced."""
    settings = {name: np.array(x, state.hyperparams[name].dtype) for name, x in settings.items()}
    return state._replace(hyperparams=state.hyperparams | jax.device_put(settings))
