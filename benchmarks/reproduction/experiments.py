"""The experiments. Each yields rows of a measure, a method and a value.

An arrow in a measure's name points the better way.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from embedding_scores import recall, scib
from scipy.cluster import hierarchy
from scipy.spatial.distance import cdist, pdist
from scipy.stats import spearmanr
from sklearn.cluster import KMeans
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import kneighbors_graph

from jaxscvi import metrics
from reproduction import gene_tests, rivals
from reproduction.fits import CONTRASTS, Fits

Rows = Iterator[tuple[str, str, float]]
COLUMNS = ["measure", "method", "value"]
VARIANTS = {
    "The default": {},
    "No library factor": {"options": {"use_library": False}},
    "No batch input": {"batch_key": None},
    "No zero inflation": {"options": {"gene_likelihood": "nb"}},
    "No contrast": {"options": {"contrast_weight": 0}},
    "10 dimensions": {"options": {"n_latent": 10}},
    "The paper preset": {"options": {"preset": "paper"}},
    **{f"Seed {seed}": {"seed": seed} for seed in (1, 2)},
}


def embeddings(fits: Fits, case: str) -> dict[str, np.ndarray]:
    correcting = rivals.BATCH_CORRECTING if "batch" in fits.case(case).obs else ()
    methods = fits.chosen(*fits.models, *rivals.EMBEDDING, *correcting)
    return {method: fits.of(method, case)["z"] for method in methods}


def depths(fits: Fits, case: str) -> np.ndarray:
    return np.ravel(fits.case(case).X.sum(axis=1))


def imputation(fits: Fits) -> Rows:
    for case in ("cortex-uniform", "cortex-binomial", "pbmc3k-uniform", "pbmc3k-binomial"):
        truth = fits.case(case).uns["entries"]["counts"]
        for method in fits.chosen(*fits.models, *rivals.IMPUTING):
            error = np.median(abs(fits.of(method, case)["imputed"] - truth))
            yield f"Imputation error ↓, {case}", method, error
        for method in fits.models:
            low, high = np.quantile(fits.of(method, case)["samples"], [0.05, 0.95], axis=1)
            covered = np.mean((low <= truth) & (truth <= high))
            yield f"True counts in the 90% predictive interval, {case}", method, covered


def likelihood(fits: Fits) -> Rows:
    for case in ("cortex", "pbmc", "cbmc", "hemato"):
        for method in fits.models:
            yield f"Held-out log p(x) ↑, {case}", method, fits.of(method, case)["marginal_ll"]


def clustering(fits: Fits) -> Rows:
    for case in ("cortex", "pbmc"):
        labels = fits.case(case).obs.cell_type
        for method, z in embeddings(fits, case).items():
            yield f"Silhouette ↑, {case}", method, metrics.silhouette(z, labels)
            for name, value in metrics.clustering_scores(z, labels).items():
                yield f"{name.upper()} ↑, {case}", method, value


def cortex_tree(fits: Fits, method: str) -> tuple[pd.DataFrame, np.ndarray]:
    """The centre of each type, and their average linkage."""
    labels = fits.case("cortex").obs.cell_type.to_numpy()
    centres = pd.DataFrame(fits.of(method, "cortex")["z"]).groupby(labels).mean()
    return centres, hierarchy.linkage(centres, "average")


def cortex_hierarchy(fits: Fits) -> Rows:
    for method in embeddings(fits, "cortex"):
        centres, linkage = cortex_tree(fits, method)
        neuron = centres.index.str.contains("pyramidal|neuron", case=False)
        branches = [set(node.pre_order()) for node in hierarchy.to_tree(linkage, rd=True)[1]]
        yield "Neurons form one branch, cortex", method, set(np.flatnonzero(neuron)) in branches
        ratio = pdist(centres[neuron]).mean() / cdist(centres[neuron], centres[~neuron]).mean()
        yield "Distance between neurons ↓, cortex", method, ratio


def proteins(fits: Fits) -> Rows:
    counts = np.asarray(fits.case("cbmc").obsm["protein"])
    centred = np.log1p(counts) - np.log1p(counts).mean(axis=1, keepdims=True)
    for method, z in embeddings(fits, "cbmc").items():
        yield "Protein enrichment ↑, cbmc", method, metrics.protein_enrichment(z, counts)
        correlation = spearmanr(pdist(z[::8]), pdist(centred[::8])).statistic
        yield "Protein correlation ↑, cbmc", method, correlation


def structure(fits: Fits) -> Rows:
    """Whether a method finds gaps in a continuum, or anything at all in noise."""
    for case, k in (("hemato", 7), ("noise", 3)):
        for method, z in embeddings(fits, case).items():
            found = KMeans(k, n_init=10, random_state=0).fit_predict(z)
            # Neighbours that straddle a cut show that the cut runs through no gap.
            a, b = kneighbors_graph(z, 15).nonzero()
            yield f"Continuity ↑, {case}", method, np.mean(found[a] != found[b])
    log_depth = np.log(depths(fits, "noise"))
    for method, z in embeddings(fits, "noise").items():
        explained = LinearRegression().fit(z, log_depth).score(z, log_depth)
        yield "Depth explained ↓, noise", method, explained
        if method in fits.models:
            yield "Spread of the embedding, noise", method, z.std(axis=0).mean()


def _mixing_and_recall(obs: pd.DataFrame, z: np.ndarray) -> dict[str, float]:
    return {
        "Batch entropy ↑": metrics.batch_mixing_entropy(z, obs.batch, n_cells=None),
        "Recall of types ↑": recall(obs, z),
    }


def integration(fits: Fits) -> Rows:
    obs, before = fits.case("pbmc").obs, fits.of("PCA", "pbmc")["z"]
    for method, z in embeddings(fits, "pbmc").items():
        scores = fits.kept(method, "pbmc scib", partial(scib, obs, z, before))
        scores = {f"{name} ↑": value for name, value in scores.items()}
        for name, value in (_mixing_and_recall(obs, z) | scores).items():
            yield f"{name}, pbmc", method, value


def technical(fits: Fits) -> Rows:
    """What the library and the two causes of zeros follow."""
    whole, totals = fits.case("pbmc_all_genes"), depths(fits, "pbmc_all_genes")
    ribosomal = np.ravel(whole[:, whole.var_names.str.match(r"RP[LS]\d")].X.sum(axis=1))
    for method in fits.models:
        result = fits.of(method, "pbmc")
        if len(result["library"]):
            correlation = spearmanr(result["library"], depths(fits, "pbmc")).statistic
            yield "Correlation of the latent library with depth, pbmc", method, correlation
        share = result["gate"].sum() / (result["gate"] + result["sampling"]).sum()
        yield "Share of zeros from the gate, pbmc", method, share
        for cause in ("sampling", "gate"):
            for name, values in (("total counts", totals), ("ribosomal share", ribosomal / totals)):
                correlation = spearmanr(result[cause], values).statistic
                yield f"Correlation of {cause} zeros with {name}, pbmc", method, correlation


def _gene_rankings(fits: Fits) -> Iterator[tuple[str, dict]]:
    """Each test's scores, of shape (subsamples, genes), for each contrast."""
    modes = {"": "change", ", Bayes factor": "vanilla"}
    for method in fits.models:
        for suffix, mode in modes.items():
            yield method + suffix, {c: fits.of(method, "kang_de")[f"{c} {mode}"] for c in CONTRASTS}
    for method in fits.chosen(*gene_tests.TESTS):
        compute = partial(gene_tests.rank_genes, method, fits.case("kang_de"))
        yield method, fits.kept(method, "kang_de", compute)


def differential_expression(fits: Fits) -> Rows:
    bulk = pd.read_csv(fits.args.data / "bulk_de.csv", index_col=0)
    bulk = bulk.loc[fits.case("kang_de").var_names]

    def score(ranking: dict) -> dict:
        return {
            c: [
                (metrics.de_auroc(s, bulk[f"{c}_padj"]), metrics.idr(s, -bulk[f"{c}_padj"]))
                for s in np.abs(ranking[c])
            ]
            for c in CONTRASTS
        }

    for test, ranking in _gene_rankings(fits):
        scores = fits.kept(test.split(",")[0], f"{test} against bulk", partial(score, ranking))
        for contrast, types in CONTRASTS.items():
            auroc, idr = scores[contrast].mean(axis=0)
            yield f"AUROC against bulk ↑, {' v '.join(types)}", test, auroc
            yield f"IDR against bulk, {' v '.join(types)}", test, idr


def ablations(fits: Fits) -> Rows:
    obs = fits.case("pbmc").obs
    for name, settings in VARIANTS.items():
        result = fits.of("jaxscvi", "pbmc", name if settings else "", **settings)
        scores = {"Held-out log p(x) ↑": result["marginal_ll"]}
        scores["Silhouette ↑"] = metrics.silhouette(result["z"], obs.cell_type)
        for measure, value in (scores | _mixing_and_recall(obs, result["z"])).items():
            yield measure, name, value


COMPARISONS = {
    experiment.__name__: experiment
    for experiment in (
        imputation,
        likelihood,
        clustering,
        cortex_hierarchy,
        proteins,
        structure,
        integration,
        technical,
        differential_expression,
    )
}


def best_first(scores: pd.DataFrame) -> Iterator[tuple[str, pd.Series]]:
    """Each measure that has a better way, with its values by method."""
    for measure, rows in scores[scores.measure.str.contains("[↑↓]")].groupby("measure", sort=False):
        yield str(measure), rows.set_index("method").value.sort_values(ascending="↓" in measure)


def standings(scores: pd.DataFrame) -> pd.DataFrame:
    """In each measure, jaxscvi's value and place, and the best of the other methods."""
    rows = {}
    for measure, values in best_first(scores):
        others = values[~values.index.str.startswith("jaxscvi")]
        place = f"{values.index.get_loc('jaxscvi') + 1} of {len(values)}"
        rows[measure] = (values["jaxscvi"], place, others.iloc[0], others.index[0])
    return pd.DataFrame.from_dict(rows, "index", columns=["jaxscvi", "Place", "Best other", "By"])
