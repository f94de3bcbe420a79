"""One measurement in a fresh process, with jaxscvi or scvi-tools. `compare.py` starts it.

It takes a JSON job as its argument, and prints a JSON result as its last line.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import anndata
import numpy as np

STEP_CELLS, STEPS = 128, 64


def timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def make(job: dict, adata: anndata.AnnData, **options: Any) -> Any:
    if job["library"] == "jaxscvi":
        import jaxscvi

        return jaxscvi.SCVI(adata, batch_key=job["batch_key"], seed=job["seed"], **options)
    import scvi

    scvi.settings.seed = job["seed"]
    scvi.model.SCVI.setup_anndata(adata, batch_key=job["batch_key"])
    return scvi.model.SCVI(adata, **options)


def after_each_epoch(call: Callable[[int], None]) -> Any:
    from lightning.pytorch.callbacks import LambdaCallback

    return LambdaCallback(on_train_epoch_end=lambda trainer, _: call(trainer.current_epoch + 1))


def fit(job: dict, adata: anndata.AnnData) -> dict:
    """Train on nine cells in ten, embed all, and score the tenth."""
    held = np.random.default_rng(0).permutation(adata.n_obs) % 10 == 0
    model, test = make(job, adata[~held].copy()), adata[held].copy()
    options, curve, pauses = {"enable_progress_bar": False, **job["train"]}, [], []

    def watch(epoch: int) -> None:
        if epoch in (2, 5, 10) or epoch % 25 == 0:
            now = time.time()
            model.is_trained_ = True
            model.module.eval()
            curve.append((now - job["start"] - sum(pauses), float(model.get_elbo(test))))
            model.module.train()
            model.is_trained_ = False
            pauses.append(time.time() - now)

    if job["library"] == "scvi":
        options["callbacks"] = [after_each_epoch(watch)]
        options.setdefault("train_size", 1.0)
    model.train(**options)
    z = model.get_latent_representation(adata)
    result = {
        "seconds": time.time() - job["start"] - sum(pauses),
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        / (2**20 if sys.platform == "darwin" else 2**10),
        "epochs": len(model.history["elbo_train"]),
        "elbo": float(model.get_elbo(test)),
        "curve": curve,
    }
    if job["outputs"]:
        result["embedding_seconds"] = timed(model.get_latent_representation)
        result["imputation_seconds"] = timed(
            lambda: model.get_normalized_expression(library_size="latent")
        )
    if job["outputs"] and job["label_key"]:
        result["de_seconds"] = timed(
            lambda: model.differential_expression(groupby=job["label_key"], mode="change")
        )
        result |= neighbour_scores(z, adata.obs[job["label_key"]].to_numpy())
    return result


def neighbour_scores(z: np.ndarray, labels: np.ndarray) -> dict:
    from sklearn.metrics import balanced_accuracy_score
    from sklearn.neighbors import KNeighborsClassifier

    voted = KNeighborsClassifier(15).fit(z, labels).predict(None)
    return {
        "knn_accuracy": np.mean(voted == labels),
        "knn_recall": balanced_accuracy_score(labels, voted),
    }


class NoLikelihood:
    """Keeps a gradient flowing to both of the decoder's heads at next to no cost."""

    def __init__(self, mu: Any, theta: Any, gate_logits: Any) -> None:
        self.mu, self.gate_logits = mu, gate_logits

    def log_prob(self, counts: Any) -> Any:
        """Not a probability."""
        return -1e-3 * ((self.mu - counts) ** 2 + (self.gate_logits + 4) ** 2)


def step(job: dict, adata: anndata.AnnData) -> dict:
    """Median milliseconds a step, minibatch gathering included, after the first epochs."""
    rows = np.random.default_rng(0).integers(adata.n_obs, size=STEP_CELLS * STEPS)
    adata = anndata.AnnData(
        adata.X[rows], adata.obs.iloc[rows].reset_index(drop=True).rename(index=str)
    )
    if job["library"] == "jaxscvi":
        return {
            "step_ms": our_step(job, adata),
            "floor_ms": our_step(job, adata, likelihood=NoLikelihood),
        }

    import torch

    model, ends = make(job, adata), []
    clock = after_each_epoch(lambda _: ends.append(time.perf_counter()))
    model.train(
        5, batch_size=STEP_CELLS, train_size=1.0, callbacks=[clock], enable_progress_bar=False
    )
    tensors = next(iter(model._make_data_loader(adata, batch_size=STEP_CELLS)))
    optimizer = torch.optim.Adam(model.module.train().parameters())

    def bare() -> None:
        optimizer.zero_grad()
        loss = model.module(tensors)[2].loss
        loss.backward()
        optimizer.step()
        loss.item()

    return {
        "step_ms": np.median(np.diff(ends)) / STEPS * 1e3,
        "without_lightning_ms": np.median([timed(bare) for _ in range(40)]) * 1e3,
    }


def our_step(job: dict, adata: anndata.AnnData, **parts: Any) -> float:
    from jaxscvi import fit

    model = make(job, adata, **parts)
    plan = fit.Plan(max_epochs=5, batch_size=STEP_CELLS, enable_progress_bar=False)
    run = fit.run(model.vae, None, model.schema.encode(adata), plan, seed=0, epochs_done=0)
    return np.median(np.diff([time.perf_counter() for _, record in run if record])) / STEPS * 1e3


def environment(library: str) -> dict:
    if library == "jaxscvi":
        import jax

        return {"device": jax.devices()[0].device_kind} | {
            p: version(p) for p in ("jaxscvi", "jax")
        }
    import torch

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    return {"device": device} | {p: version(p) for p in ("scvi-tools", "torch")}


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    result = {"fit": fit, "step": step}[job["task"]](job, anndata.read_h5ad(job["file"]))
    print(json.dumps(result | {"environment": environment(job["library"])}, default=float))
