"""What the numbers say about a fit, in plain words. docs/command.md lists the thresholds."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.neighbors import NearestNeighbors

from jaxscvi import core
from jaxscvi.compiler.programs import Program
from jaxscvi.core.recipe import is_long_run
from jaxscvi.core.statistics import least_depth
from jaxscvi.support.messages import some, spelled


class Finding(NamedTuple):
    """`ok` is False for a problem, and None for what could not be checked."""

    topic: str
    ok: bool | None
    text: str


def droplets(n_cells: int, n_droplets: int, left_out: bool) -> Finding:
    """What became of the empty droplets of an unfiltered matrix."""
    text = f"The counts are unfiltered, with {n_cells:,} cells and {n_droplets:,} empty droplets."
    if left_out:
        return Finding("Droplets", True, f"{text} Only the cells are in the model and this page.")
    advice = "The model takes the droplets as cells. Filter them out, as jaxscvi fit does."
    return Finding("Droplets", False, f"{text} {advice}")


def doublets(is_called: np.ndarray, groups: pd.Series) -> Finding:
    """How many cells are called as doublets, and whether any of their `groups` mostly is."""
    text = f"{is_called.sum():,} cells ({is_called.mean():.1%}) are marked, and not removed."
    shares = pd.Series(is_called).groupby(groups.to_numpy()).mean()
    if len(mostly := shares.index[shares > 0.5]):
        return Finding("Doublets", False, f"Mostly doublets: {some(mostly)}. {text}")
    return Finding("Doublets", True, f"No group is mostly doublets. {text}")


def convergence(history: dict[str, pd.DataFrame], n_cells: int) -> Finding:
    """Whether the loss had stopped falling: that of held-out cells, if there were any."""
    topic, longer = "Convergence", f"Train for longer, with {spelled('n_epochs', '--n-epochs')}."
    if not history:
        return Finding(topic, None, "The model has no history of training.")
    loss = np.ravel(history["elbo_train"])
    if len(history.get("elbo_validation", ())) == len(loss):
        loss = np.ravel(history["elbo_validation"])
    if len(loss) < 5 and is_long_run(len(loss), n_cells):
        text = f"{len(loss)} epoch(s) of {n_cells:,} cells is a long run, but shows no trend."
        return Finding(topic, None, text)
    if len(loss) == 1:
        return Finding(topic, False, f"Training ran for 1 epoch only. {longer}")
    last = math.ceil(len(loss) / 10)
    fall = (loss[-1 - last] - loss[-1]) / abs(loss[-1])
    text = f"The loss changed by {-fall:+.2%} in the last {last} of {len(loss)} epochs"
    if fall > 0.01:
        return Finding(topic, False, f"{text}, so it was still falling. {longer}")
    if fall < -0.01:
        return Finding(topic, False, f"{text}, so it was rising. Train for fewer epochs.")
    return Finding(topic, True, f"Training converged. {text}.")


def overfitting(history: dict[str, pd.DataFrame], useful_epochs: float = math.inf) -> Finding:
    """Whether held-out cells were fitted better earlier; with none, whether the run was long."""
    topic = "Overfitting"
    n_epochs, held_out = len(history.get("elbo_train", ())), history.get("elbo_validation")
    if held_out is None or held_out.index[-1] < n_epochs - 1:
        text = "No cells were held out. Train with train_size=0.9 to check."
        if n_epochs > 4 * useful_epochs:
            risk = f"{n_epochs} epochs may overfit, as data of this size need {useful_epochs}."
            return Finding(topic, False, f"{risk} {text}")
        return Finding(topic, None, text)
    loss = np.ravel(held_out)
    best = held_out.index[loss.argmin()] + 1
    rise = (loss[-1] - loss.min()) / abs(loss[-1])
    text = f"The loss of held-out cells ended {rise:.2%} above its best"
    if rise > 0.015:
        advice = "Train for fewer epochs, unless early stopping kept that one."
        return Finding(topic, False, f"{text}, at epoch {best}. {advice}")
    return Finding(topic, True, f"No overfitting. {text}.")


def mixing(z: np.ndarray, batches: pd.Series | None) -> Finding:
    """Whether cells have neighbours from other batches."""
    topic = "Batch mixing"
    if batches is None or batches.nunique() < 2:
        return Finding(topic, None, "There is 1 batch, so nothing to mix.")
    codes, names = pd.factorize(batches, use_na_sentinel=False)
    near = _neighbours(z, 30)
    foreign, sizes = (codes[near] != codes[:, None]).mean(axis=1), np.bincount(codes)
    by_chance = 1 - (sizes - 1) / (len(z) - 1)
    text = (
        f"{foreign.mean():.0%} of a cell's neighbours are from other batches; perfect mixing would "
        f"give {by_chance[codes].mean():.0%}."
    )
    apart = (np.bincount(codes, foreign) / sizes < by_chance / 4) & (sizes >= 20)
    if apart.any():
        cause = "Either they hold cell types of their own, or a batch effect remains."
        return Finding(topic, False, f"{some(names[apart])} stay(s) apart. {text} {cause}")
    return Finding(topic, True, f"The batches mix. {text}")


def own_types(z: np.ndarray, batches: pd.Series | None, types: pd.Series | None) -> list[Finding]:
    """Whether the types that only one batch has stay apart. There is no finding if none does."""
    if batches is None or types is None or batches.nunique() < 2:
        return []
    table = pd.crosstab(types.array, batches.array)
    sizes = table.sum(axis=1)
    own = table.index[(table.max(axis=1) >= 0.95 * sizes) & (sizes >= 20)]
    if own.empty:
        return []
    codes, batch, near = pd.factorize(types)[0], pd.factorize(batches)[0], _neighbours(z, 15)
    # A cell with no label may well be of the same type.
    is_stranger = (batch[near] != batch[:, None]) & (codes[near] != codes[:, None])
    is_stranger &= codes[near] >= 0
    merged = [name for name in own if is_stranger[(types == name).to_numpy()].mean() > 0.5]
    if merged:
        text = f"{some(merged)} come(s) from one batch, but lie(s) among other batches' types."
        cause = "Either the batches name a type differently, or the model corrected too much."
        return [Finding("Over-correction", False, f"{text} {cause}")]
    return [Finding("Over-correction", True, f"Types from one batch stay apart: {some(own)}.")]


def _neighbours(z: np.ndarray, n_neighbours: int) -> np.ndarray:
    return NearestNeighbors(n_neighbors=min(n_neighbours, len(z) - 1)).fit(z).kneighbors()[1]


def dimensions(mean: np.ndarray, variance: np.ndarray | None) -> Finding:
    """Whether the embedding has collapsed, from its posterior: two arrays of (cells, n_latent).

    A dimension is in use if cells differ in it by over a twentieth of the variance of each.
    """
    if variance is None:
        return Finding("Dimensions", None, "The model's posterior gives no variance.")
    n_used, n_latent = int((mean.var(axis=0) > variance.mean(axis=0) / 20).sum()), mean.shape[1]
    text = f"{n_used} of {n_latent} dimensions are in use."
    if n_used < min(n_latent, 12) / 2:
        cause = "Either the cells are much alike, or close types have merged."
        advice = "Compare with the default model, which keeps more in use."
        return Finding("Dimensions", False, f"Only {text} {cause} {advice}")
    return Finding("Dimensions", True, text)


def depth(vae: core.VAE, variables: core.Variables, cells: core.Cells) -> Finding:
    """Whether a query is very shallow, or cells move when they are sequenced half as deeply.

    A correlation with depth would not tell: cell types really differ in their amount of RNA.
    """
    least = float(least_depth(vae.config, variables["statistics"]))
    if (median := np.median(cells.counts.sum(axis=1))) < least / 10:
        text = f"They have about {median:,.0f} counts, and the training cells {least:,.0f} or more."
        advice = "The embedding may blur their types. Trust a label only as far as its probability."
        return Finding("Depth", False, f"The cells are shallow. {text} {advice}")
    counts = np.random.default_rng(0).binomial(np.rint(cells.counts).astype(int), 0.5)
    halved = cells._replace(counts=counts.astype(np.float32))
    if cells.size_factor is not None:
        halved = halved._replace(size_factor=cells.size_factor / 2)
    encode = Program(core.encode, static=("vae",))
    z, moved = (np.asarray(encode(vae, variables, c).z_loc) for c in (cells, halved))
    shift = np.linalg.norm((moved - z).mean(axis=0)) / max(np.sqrt(z.var(axis=0).sum()), 1e-9)
    text = f"Halving every cell's counts shifts the embedding by {shift:.0%} of its spread."
    if shift > 0.35:
        advice = "Clusters may reflect sequencing depth: compare them with the plot of depth."
        return Finding("Depth", False, f"Depth drives the embedding. {text} {advice}")
    return Finding("Depth", True, f"Depth does not drive the embedding. {text}")


def badly_fitted(checks: pd.DataFrame, n_cells: int) -> pd.DataFrame:
    """The genes of `checks` whose mean is off 2-fold, variance 4-fold, or zeros by 10 points."""
    floor = 10 / n_cells  # A handful of counts proves nothing.
    mean, variance = (
        np.abs(np.log2((checks[f"observed_{s}"] + floor) / (checks[f"expected_{s}"] + floor)))
        for s in ("mean", "variance")
    )
    zeros = (checks.observed_zeros - checks.expected_zeros).abs() / (0.1 + 1 / math.sqrt(n_cells))
    misfit = np.max([mean, variance / 2, zeros], axis=0)
    return checks.iloc[np.argsort(-misfit)[: (misfit > 1).sum()]]


def genes(bad: pd.DataFrame, n_genes: int) -> Finding:
    """Whether many genes fit badly."""
    text = f"{len(bad):,} of {n_genes:,} genes miss their mean, variance or share of zeros"
    text += f", the worst being {some(bad.index)}." if len(bad) else "."
    if len(bad) > n_genes / 10:
        return Finding("Genes", False, f"Many genes fit badly. {text} Distrust imputed values.")
    return Finding("Genes", True, f"{'Most' if len(bad) else 'The'} genes fit. {text}")
