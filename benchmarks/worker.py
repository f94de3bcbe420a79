"""One measurement in a fresh process, with jaxscvi or scvi-tools. `harness.py` starts it.

It takes a JSON job as its argument, and prints a JSON result as its last line.
"""

import json
import re
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import anndata
import numpy as np

STEP_CELLS, STEPS = 128, 64


def timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def peak_mib() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, getrusage would count the peak of the parent process too.
        return int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def make(job: dict, adata: Any, **options: Any) -> Any:
    if job["library"] == "jaxscvi":
        import jaxscvi

        return jaxscvi.SCVI(adata, batch_key=job["batch_key"], seed=job["seed"], **options)
    import scvi

    scvi.settings.seed = job["seed"]
    scvi.model.SCVI.setup_anndata(adata, batch_key=job["batch_key"])
    return scvi.model.SCVI(adata, **options)


def trained(job: dict, adata: anndata.AnnData) -> Any:
    """On all the cells, with the job's "options"; or, if it says "as_published", the paper's."""
    train = {"train_size": 1.0, "enable_progress_bar": False}
    if not job.get("as_published"):
        (model := make(job, adata, **job.get("options", {}))).train(**train)
        return model
    import optax

    model = make(job, adata, preset="paper", dropout_rate=0.1, input_dropout_rate=0.0)
    # The paper's encoder sees plain log counts, and has a network of its own for the library.
    vae = model.vae.clone(config=replace(model.vae.config, scvi_tools_encoder=True))
    model = model.from_contents(model.contents._replace(vae=vae), adata)
    train |= {"n_epochs": 250, "batch_size": 128, "n_epochs_kl_warmup": 100}
    model.train(**train, optimizer=optax.adam(1e-3, eps=0.01))
    return model


def after_each_epoch(call: Callable[[int], None]) -> Any:
    from lightning.pytorch.callbacks import LambdaCallback

    return LambdaCallback(on_train_epoch_end=lambda trainer, _: call(trainer.current_epoch + 1))


def fit(job: dict) -> dict:
    """Train on nine cells in ten, embed all, and score the tenth."""
    adata = anndata.read_h5ad(job["file"])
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
        "peak_mib": peak_mib(),
        "epochs": len(model.history["elbo_train"]),
        "elbo": float(model.get_elbo(test)),
        "curve": curve,
    }
    if job.get("label_key"):
        result |= neighbour_scores(z, adata.obs[job["label_key"]].to_numpy())
    return result


def first_calls(job: dict) -> dict:
    """Seconds for the first call of each output, after one epoch."""
    model = make(job, anndata.read_h5ad(job["file"]))
    model.train(max_epochs=1, enable_progress_bar=False)
    calls = {
        "get_latent_representation": {},
        "get_normalized_expression": {"library_size": "latent"},
        "get_likelihood_parameters": {},
        "get_elbo": {},
        "get_marginal_ll": {"indices": np.arange(256), "n_mc_samples": 200},
        "posterior_predictive_sample": {},
    }
    if job["label_key"]:
        calls["differential_expression"] = {"groupby": job["label_key"], "mode": "change"}
    return {
        f"{name}_seconds": timed(partial(getattr(model, name), **options))
        for name, options in calls.items()
    }


def predictive(job: dict) -> dict:
    """Train for one epoch, and draw five samples of every count."""
    model = make(job, anndata.read_h5ad(job["file"]))
    model.train(max_epochs=1, enable_progress_bar=False)
    model.posterior_predictive_sample(n_samples=5)
    return {"seconds": time.time() - job["start"], "peak_mib": peak_mib()}


def command(job: dict) -> dict:
    """`jaxscvi fit`."""
    from jaxscvi import cli

    batches = ["--batch-key", job["batch_key"]] if job["batch_key"] else []
    with tempfile.TemporaryDirectory() as folder:
        cli.main(["fit", job["file"], *batches, "-o", folder])
        return {"seconds": time.time() - job["start"], "peak_mib": peak_mib()}


def harmony(job: dict) -> dict:
    """PCA of the log counts, kept sparse and unscaled, which is fastest; then Harmony."""
    import harmonypy
    import scanpy

    adata = anndata.read_h5ad(job["file"])
    adata.X.check_format()  # It gives both arrays of indices one type, as scikit-learn needs.
    scanpy.pp.normalize_total(adata)
    scanpy.pp.log1p(adata)
    scanpy.pp.pca(adata, 30, svd_solver=job["solver"])
    harmonypy.run_harmony(adata.obsm["X_pca"], adata.obs, job["batch_key"], verbose=False)
    return {"seconds": time.time() - job["start"], "peak_mib": peak_mib()}


def embed(job: dict) -> dict:
    """Train on all the cells and save their embedding; then scANVI's, from a share of labels."""
    model = trained(job, adata := anndata.read_h5ad(job["file"]))
    np.save(job["to"], model.get_latent_representation())
    if "scanvi_to" in job:
        is_given = np.load(job["given"])
        adata.obs["given"] = np.where(is_given, adata.obs[job["label_key"]].astype(str), "Unknown")
        np.save(job["scanvi_to"], with_labels(job, model, "given").get_latent_representation())
    return {}


def library_of(job: dict) -> Any:
    library = import_module(job["library"])
    library.settings.seed = job["seed"]
    return library


def totalvi(job: dict) -> dict:
    """Train and embed; then impute the batch "hidden", and correlate its logs with the truth."""
    adata, kind = anndata.read_h5ad(job["file"]), library_of(job).model.TOTALVI
    kind.setup_anndata(adata, "protein", batch_key="batch")
    (model := kind(adata)).train(enable_progress_bar=False)
    z, seconds = model.get_latent_representation(), time.time() - job["start"]
    is_hidden, correlations = (adata.obs.batch == "hidden").to_numpy(), []
    for source in adata.obs.source.unique():
        rows = np.flatnonzero(is_hidden & (adata.obs.source == source))
        options = {"transform_batch": [source], "n_samples": 25, "include_protein_background": True}
        imputed = model.get_normalized_expression(indices=rows, **options)[1].to_numpy()
        pairs = zip(np.log1p(imputed).T, np.log1p(adata.obsm["truth"][rows]).T, strict=True)
        correlations += [np.corrcoef(*pair)[0, 1] for pair in pairs]
    from sklearn.neighbors import NearestNeighbors

    near = NearestNeighbors(n_neighbors=30).fit(z).kneighbors()[1]
    mixing = (~is_hidden)[near[is_hidden]].mean() / (~is_hidden).mean()
    found = {"seconds": seconds, "correlation": np.nanmean(correlations), "mixing": mixing}
    return found | neighbour_scores(z, adata.obs.cell_type.to_numpy())


def solo(job: dict) -> dict:
    """Train scVI and then SOLO, and score its ranking and its calls."""
    model = make(job | {"batch_key": None}, adata := anndata.read_h5ad(job["file"]))
    model.train(enable_progress_bar=False)
    start = time.time()
    (finder := library_of(job).external.SOLO.from_scvi_model(model)).train(
        enable_progress_bar=False
    )
    chances = finder.predict()["doublet"].to_numpy()
    found = {"seconds": time.time() - job["start"], "seconds_after_scvi": time.time() - start}
    from sklearn.metrics import average_precision_score, f1_score

    truth = adata.obs.doublet == "doublet"
    found |= {
        "auprc": average_precision_score(truth, chances),
        "f1": f1_score(truth, chances > 0.5),
    }
    return found | {"called": np.mean(chances > 0.5), "true": truth.mean()}


def linear(job: dict) -> dict:
    """Train on nine cells in ten and take the loadings; the ELBO is that of the tenth."""
    adata, kind = anndata.read_h5ad(job["file"]), library_of(job).model.LinearSCVI
    held = np.arange(adata.n_obs) % 10 == 0
    kind.setup_anndata(cells := adata[~held].copy(), batch_key="batch")
    (model := kind(cells)).train(train_size=1.0, enable_progress_bar=False)
    z, _ = model.get_latent_representation(adata), model.get_loadings()
    found = {
        "seconds": time.time() - job["start"],
        "elbo": float(model.get_elbo(adata[held].copy())),
    }
    return found | neighbour_scores(z, adata.obs.cell_type.to_numpy())


def with_labels(job: dict, model: Any, labels_key: str) -> Any:
    """A trained scANVI from a trained scVI. scvi-tools gets the 20 epochs of its tutorials."""
    ours = job["library"] == "jaxscvi"
    scanvi = import_module("jaxscvi" if ours else "scvi.model").SCANVI
    labeller = scanvi.from_scvi_model(model, "Unknown", labels_key=labels_key)
    labeller.train(None if ours else 20, train_size=1.0, enable_progress_bar=False)
    return labeller


def atlas(job: dict) -> dict:
    """Train on a large file with the library's defaults, embed it, and score the real cells."""
    source = job["file"]
    if job.get("in_memory"):
        source = anndata.read_h5ad(source)
        if job["library"] == "jaxscvi":
            source = source[np.random.default_rng(0).permutation(source.n_obs)].copy()
    model = make(job, source)
    result = {"checked_after_seconds": time.time() - job["start"]}
    result["training_seconds"] = timed(lambda: model.train(enable_progress_bar=False))
    result["embedding_seconds"] = timed(model.get_latent_representation)
    result |= {"seconds": time.time() - job["start"], "peak_mib": peak_mib()}
    test = anndata.read_h5ad(job["test"])
    result |= neighbour_scores(model.get_latent_representation(test), test.obs.cell_type.to_numpy())
    draws = {"n_mc_samples": 10} if job["library"] == "jaxscvi" else {}
    return result | {
        "elbo": float(model.get_elbo(test, **draws)),
        "epochs": len(model.history["elbo_train"]),
    }


def outputs(job: dict) -> dict:
    """Train for the reproduction, and save the arrays that its experiments score."""
    adata = anndata.read_h5ad(job["file"])
    entries, groups = adata.uns.pop("entries", None), adata.uns.pop("groups", {})
    held = (np.arange(adata.n_obs) % 10 == 0) & (entries is None and not groups)
    model, ours = trained(job, adata[~held].copy()), job["library"] == "jaxscvi"
    found = {"z": model.get_latent_representation(adata)}
    found["epochs"] = len(model.history["elbo_train"])
    if entries is not None:
        place = entries["rows"], entries["columns"]
        means = model.get_normalized_expression(library_size="latent", n_samples=25)
        found["imputed"] = means.to_numpy()[place]
        draws = (
            model.posterior_predictive_sample(n_samples=40, indices=rows)
            for rows in np.array_split(np.arange(adata.n_obs), 20)
        )
        dense = [np.asarray(d.todense() if hasattr(d, "todense") else d, np.float32) for d in draws]
        found["samples"] = np.concatenate(dense)[place]
    for name, masks in groups.items():
        for mode, score in (("vanilla", "bayes_factor"), ("change", "proba_de")):
            tables = (model.differential_expression(idx1=a, idx2=b, mode=mode) for a, b in masks)
            found[f"{name} {mode}"] = [table.loc[adata.var_names, score] for table in tables]
    if held.any():
        found["marginal_ll"] = model.get_marginal_ll(adata[held].copy(), n_mc_samples=200)
        found["library"] = np.ravel(model.get_latent_library_size(adata)) if ours else []
        mean, theta, gate = map(
            model.get_likelihood_parameters(adata).get, ("mean", "dispersions", "dropout")
        )
        found["gate"] = np.mean(gate, axis=1)
        found["sampling"] = np.mean((1 - gate) * (theta / (theta + mean)) ** theta, axis=1)
    np.savez(Path(job["file"]).with_suffix(".npz"), **found)
    return {}


def annotate(job: dict) -> dict:
    """Train scVI and scANVI on a reference, map the query in, and label it."""
    adata, ours = anndata.read_h5ad(job["file"]), job["library"] == "jaxscvi"
    in_query, labels = adata.obs[job["batch_key"]] == job["query"], adata.obs[job["label_key"]]
    reference = adata[~in_query & (labels != job["left_out"])].copy()
    query, truth = adata[in_query].copy(), labels[in_query].to_numpy(str)
    query.obs[job["label_key"]] = "Unknown"
    model, options = make(job, reference), {"train_size": 1.0, "enable_progress_bar": False}
    model.train(**options)
    labeller = with_labels(job, model, job["label_key"])
    mapped = labeller.load_query_data(query, labeller)
    mapped.train(
        **options, **({} if ours else {"max_epochs": 100, "plan_kwargs": {"weight_decay": 0}})
    )
    predicted = mapped.predict()
    result = {"seconds": time.time() - job["start"]}

    from sklearn.metrics import f1_score, roc_auc_score
    from sklearn.neighbors import NearestNeighbors

    def scores(model: Any, predicted: np.ndarray, suffix: str = "") -> dict:
        z = np.vstack([model.get_latent_representation(), labeller.get_latent_representation()])
        near = NearestNeighbors(n_neighbors=30).fit(z).kneighbors()[1][: len(query)]
        f1 = f1_score(truth, predicted, labels=np.unique(truth), average="macro")
        return {
            f"accuracy{suffix}": np.mean(predicted == truth),
            f"macro_f1{suffix}": f1,
            f"neighbours_in_reference{suffix}": np.mean(near >= len(query)),
        }

    result |= scores(mapped, predicted) | {"perfect_mixing": len(reference) / len(adata)}
    if ours:
        untrained = labeller.load_query_data(query, labeller)
        untrained.is_trained = True
        result |= scores(untrained, untrained.predict(), "_before")
        novelty, new = mapped.get_novelty().to_numpy(), truth == job["left_out"]
        result["known_flagged"] = np.mean(novelty[~new] > 0)
        if new.any():
            doubt = -mapped.predict(soft=True).max(axis=1)
            result |= {"new_cells": float(new.sum()), "new_flagged": np.mean(novelty[new] > 0)}
            result["novelty_auroc"] = roc_auc_score(new, novelty)
            result["probability_auroc"] = roc_auc_score(new, doubt)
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


def step(job: dict) -> dict:
    """Median milliseconds a step, minibatch gathering included, after the first epochs."""
    adata = anndata.read_h5ad(job["file"])
    rows = np.random.default_rng(0).integers(adata.n_obs, size=STEP_CELLS * STEPS)
    adata = anndata.AnnData(
        adata.X[rows], adata.obs.iloc[rows].reset_index(drop=True).rename(index=str)
    )
    if job["library"] == "jaxscvi":
        return {
            "step_ms": our_step(job, adata),
            "floor_ms": our_step(job, adata, likelihood=NoLikelihood),
            "own_loop_ms": own_loop_step(job, adata),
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
    from jaxscvi.train import loop
    from jaxscvi.train.plan import Plan
    from jaxscvi.train.split import Split

    model = make(job, adata, **parts)
    plan = Plan(n_epochs=5, batch_size=STEP_CELLS, enable_progress_bar=False)
    data, rows = model.schema.encode(adata), np.arange(adata.n_obs)
    run = loop.run(model.vae, None, data, Split(rows), plan, seed=0, epochs_done=0)
    ends: dict[int, float] = {}
    for _, records in run:
        ends.setdefault(len(records), time.perf_counter())
    return np.median(np.diff([ends[epoch] for epoch in range(1, 6)])) / STEPS * 1e3


def own_loop_step(job: dict, adata: anndata.AnnData) -> float:
    """`core.train_epoch` as a user's own loop calls it."""
    import jax

    from jaxscvi import core

    model, key = make(job, adata), jax.random.key(0)
    cells = model.schema.encode(adata).dense(np.arange(adata.n_obs))
    variables = core.init_variables(model.vae, key, core.summarise(model.vae.config, cells))
    state = core.init(model.vae, key, variables, core.default_optimizer(STEPS, *adata.shape, True))
    order = np.random.default_rng(0).permutation(adata.n_obs).reshape(STEPS, STEP_CELLS)
    arguments = jax.device_put((state, cells, order))
    epochs = [timed(lambda: jax.block_until_ready(core.train_epoch(*arguments))) for _ in range(5)]
    return np.median(epochs[1:]) / STEPS * 1e3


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
    tasks = (fit, first_calls, predictive, command, harmony, step, embed, atlas, outputs, annotate)
    result = {task.__name__: task for task in (*tasks, totalvi, solo, linear)}[job["task"]](job)
    print(json.dumps(result | {"environment": environment(job["library"])}, default=float))
