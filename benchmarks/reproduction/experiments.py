"""The experiments. Each yields rows of a measure, a method and a value."""

import importlib.util
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from embedding_scores import scib
from scipy.spatial.distance import cdist, pdist
from scipy.stats import spearmanr
from sklearn.cluster import KMeans
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import KNeighborsClassifier, kneighbors_graph

from jaxscvi import metrics
from reproduction import baselines
from reproduction.fits import CONTRASTS, Fits

Rows = Iterator[tuple[str, str, float]]
PAPER_RECIPE = {
    "options": {"preset": "paper", "dropout_rate": 0.1, "input_dropout_rate": 0.0},
    "train": {"max_epochs": 250, "batch_size": 128, "n_epochs_kl_warmup": 100},
    "adam": {"learning_rate": 1e-3, "eps": 0.01},
}
VARIANTS = {
    "default": {},
    "no library": {"options": {"use_library": False}},
    "no batch input": {"batch_key": None},
    "NB": {"options": {"gene_likelihood": "nb"}},
    **{f"{n} dimensions": {"options": {"n_latent": n}} for n in (5, 10)},
    "paper's recipe": PAPER_RECIPE,
    **{f"seed {seed}": {"seed": seed} for seed in range(1, 5)},
}


def embeddings(fits: Fits, case: str) -> dict[str, np.ndarray]:
    adata = fits.case(case)
    found = {library: fits.model(library, case)["z"] for library in fits.libraries}
    for method in ("PCA", "FA", *(("ComBat", "Harmony") if "batch" in adata.obs else ())):
        found[method] = fits.kept(method, case, partial(baselines.embed, method, adata))["z"]
    return found


def variant(fits: Fits, name: str) -> dict:
    return fits.model("jaxscvi", "pbmc", "" if name == "default" else name, **VARIANTS[name])


def imputation(fits: Fits) -> Rows:
    others = ["PCA", "FA", *(["MAGIC"] if importlib.util.find_spec("magic") else [])]
    for base in ("cortex", "pbmc3k"):
        for case in (f"{base}-uniform", f"{base}-binomial"):
            adata = fits.case(case)
            truth = adata.uns["entries"]["counts"]
            results = {library: fits.model(library, case) for library in fits.libraries}
            results |= {m: fits.kept(m, case, partial(baselines.impute, m, adata)) for m in others}
            for method, result in results.items():
                yield (
                    f"Imputation error ↓, {case}",
                    method,
                    np.median(abs(result["imputed"] - truth)),
                )
            for library in fits.libraries:
                low, high = np.quantile(results[library]["samples"], [0.05, 0.95], axis=1)
                covered = np.mean((low <= truth) & (truth <= high))
                yield f"True counts in the 90% predictive interval, {case}", library, covered


def likelihood(fits: Fits) -> Rows:
    for case in ("cortex", "pbmc", "cbmc", "hemato"):
        for library in fits.libraries:
            yield f"Held-out log p(x) ↑, {case}", library, fits.model(library, case)["marginal_ll"]


def clustering(fits: Fits) -> Rows:
    for case in ("cortex", "pbmc"):
        labels = fits.case(case).obs.cell_type
        for method, z in embeddings(fits, case).items():
            yield f"Silhouette ↑, {case}", method, metrics.silhouette(z, labels)
            for name, value in metrics.clustering_scores(z, labels).items():
                yield f"{name.upper()} ↑, {case}", method, value
    labels = fits.case("cortex").obs.cell_type.to_numpy()
    for method, z in embeddings(fits, "cortex").items():
        centres = pd.DataFrame(z).groupby(labels).mean()
        neuron = centres.index.str.contains("pyramidal|neuron", case=False)
        ratio = pdist(centres[neuron]).mean() / cdist(centres[neuron], centres[~neuron]).mean()
        yield "Distance between neuron types over that to other types ↓, cortex", method, ratio


def proteins(fits: Fits) -> Rows:
    counts = np.asarray(fits.case("cbmc").obsm["protein"])
    centred = np.log1p(counts) - np.log1p(counts).mean(axis=1, keepdims=True)
    for method, z in embeddings(fits, "cbmc").items():
        yield "Protein enrichment ↑, cbmc", method, metrics.protein_enrichment(z, counts)
        correlation = spearmanr(pdist(z[::8]), pdist(centred[::8])).statistic
        yield "Correlation with protein distances ↑, cbmc", method, correlation


def structure(fits: Fits) -> Rows:
    for case, k in (("hemato", 7), ("noise", 3)):
        for method, z in embeddings(fits, case).items():
            found = KMeans(k, n_init=10, random_state=0).fit_predict(z)
            # Neighbours that straddle a cut show that the cut runs through no gap.
            a, b = kneighbors_graph(z, 15).nonzero()
            yield (
                f"Neighbours across {k}-means borders ↑, {case}",
                method,
                np.mean(found[a] != found[b]),
            )


def noise(fits: Fits) -> Rows:
    for library in fits.libraries:
        spread = fits.model(library, "noise")["z"].std(axis=0).mean()
        yield "Spread of the embedding, against the prior's 1 ↓, noise", library, spread


def _recall(z: np.ndarray, labels: pd.Series) -> float:
    return balanced_accuracy_score(labels, KNeighborsClassifier(15).fit(z, labels).predict(None))


def integration(fits: Fits) -> Rows:
    adata, found = fits.case("pbmc"), embeddings(fits, "pbmc")
    for method, z in found.items():
        entropy = metrics.batch_mixing_entropy(z, adata.obs.batch, n_cells=None)
        yield "Entropy of batch mixing ↑, pbmc", method, entropy
        yield "Recall of types by 15 neighbours ↑, pbmc", method, _recall(z, adata.obs.cell_type)
        scores = fits.kept(method, "pbmc scib", partial(scib, adata.obs, z, found["PCA"]))
        for name, value in scores.items():
            yield f"scib-metrics {name.lower()} ↑, pbmc", method, value


def quality(fits: Fits) -> pd.DataFrame:
    """Each pbmc cell's quality measures, from all of its genes."""
    whole = fits.case("pbmc_all_genes")
    totals = np.ravel(whole.X.sum(axis=1))
    ribosomal = np.ravel(whole[:, whole.var_names.str.match(r"RP[LS]\d")].X.sum(axis=1))
    return pd.DataFrame({"total counts": totals, "ribosomal share": ribosomal / totals})


def technical(fits: Fits) -> Rows:
    totals = np.ravel(fits.case("pbmc").X.sum(axis=1))
    library = fits.model("jaxscvi", "pbmc")["library"]
    yield (
        "Correlation of the latent library with depth, pbmc",
        "jaxscvi",
        spearmanr(library, totals)[0],
    )
    for method in fits.libraries:
        result = fits.model(method, "pbmc")
        share = result["gate"].sum() / (result["gate"] + result["sampling"]).sum()
        yield "Share of zeros from the gate, pbmc", method, share
        for cause in ("sampling", "gate"):
            for name, values in quality(fits).items():
                correlation = spearmanr(result[cause], values).statistic
                yield f"Correlation of {cause} zeros with {name}, pbmc", method, correlation


def de_scores(fits: Fits) -> pd.DataFrame:
    """A row per contrast, method and subsample."""
    adata = fits.case("kang_de")
    bulk = pd.read_csv(fits.args.data / "bulk_de.csv", index_col=0).loc[adata.var_names]
    rankings = {
        (library, mode): {c: fits.model(library, "kang_de")[f"{c} {mode}"] for c in CONTRASTS}
        for library in fits.libraries
        for mode in ("vanilla", "change")
    }
    for method in ("Wilcoxon", "PyDESeq2"):
        compute = partial(baselines.rank_genes, method, adata)
        rankings[method, "change"] = fits.kept(method, "kang_de", compute)

    def score(ranking: dict) -> dict:
        return {
            c: [
                (metrics.de_auroc(s, bulk[f"{c}_padj"]), metrics.idr(s, -bulk[f"{c}_padj"]))
                for s in np.abs(ranking[c])
            ]
            for c in CONTRASTS
        }

    rows = [
        (contrast, mode, method, *pair)
        for (method, mode), ranking in rankings.items()
        for contrast, pairs in fits.kept(method, f"de {mode}", partial(score, ranking)).items()
        for pair in pairs
    ]
    return pd.DataFrame(rows, columns=["contrast", "mode", "method", "AUROC", "IDR"])


def differential_expression(fits: Fits) -> Rows:
    means = de_scores(fits).groupby(["contrast", "mode", "method"], sort=False).mean()
    for measure in ("AUROC", "IDR"):
        for (contrast, mode, method), value in means[measure].sort_index().items():
            yield f"DE {measure} ↑, {' v '.join(CONTRASTS[contrast])}, {mode}", method, value


def ablations(fits: Fits) -> Rows:
    obs = fits.case("pbmc").obs
    for name in VARIANTS:
        result, row = variant(fits, name), f"Variant: {name}"
        z = result["z"]
        yield row, "log p(x) ↑", result["marginal_ll"]
        yield row, "Silhouette ↑", metrics.silhouette(z, obs.cell_type)
        yield row, "Recall ↑", _recall(z, obs.cell_type)
        yield row, "Batch entropy ↑", metrics.batch_mixing_entropy(z, obs.batch, n_cells=None)
        yield row, "Epochs", result["epochs"]


ALL = {
    experiment.__name__: experiment
    for experiment in (
        imputation,
        likelihood,
        clustering,
        proteins,
        structure,
        noise,
        integration,
        technical,
        differential_expression,
        ablations,
    )
}
