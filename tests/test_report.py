"""Findings fire on a bad fit and stay quiet on a good one; plots show what they say."""

import re

import numpy as np
import optax
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.decomposition import PCA
from sklearn.manifold import trustworthiness
from sklearn.metrics import adjusted_rand_score, silhouette_score

from jaxscvi import SCANVI, SCVI, core, datasets, metrics, pl
from jaxscvi.data import analysis
from jaxscvi.report import findings

QUIET = {"enable_progress_bar": False}
MARKUP = "<img src=x onerror=alert(1)>$\\frac$"


def test_a_good_fit_is_quiet_and_names_stay_text(adata, tmp_path):
    adata.obs[MARKUP] = adata.obs.batch.cat.rename_categories([MARKUP, "_other"])
    model = SCVI(adata, batch_key=MARKUP)
    model.train(train_size=0.9, **QUIET)
    found = model.report(tmp_path / "report.html", label_key="cell_type")
    assert [finding.ok for finding in found] == [True] * 6
    page = (tmp_path / "report.html").read_text()
    assert "&lt;img src=x" in page
    assert not re.search(r'<script|<img src=x|(src|href)="(?!data:)|url\(|@import', page)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        model.report(tmp_path / "report.html")


def test_a_column_named_depth_is_scored_as_itself(adata, train, tmp_path):
    adata.obs["depth"] = adata.obs.batch
    model = train(adata)
    plain, named = (model.report(tmp_path / key, batch_key=key) for key in ("batch", "depth"))
    assert plain == named


def test_a_short_run_has_not_converged_and_its_genes_fit_badly(adata):
    adata.X = adata.X.multiply(np.random.default_rng(0).random(adata.shape) < 0.5).tocsr()
    model = SCVI(adata, batch_key="batch")
    model.train(2, **QUIET)
    assert findings.convergence(model.history, 600).ok is False
    assert findings.overfitting(model.history).ok is None
    assert findings.genes(findings.badly_fitted(model.get_gene_checks(), 600), 100).ok is False


def test_a_long_run_on_few_cells_overfits(adata):
    model = SCVI(adata[:80], input_dropout_rate=0)
    model.train(60, train_size=0.5, optimizer=optax.adam(0.01), **QUIET)
    assert findings.overfitting(model.history).ok is False


def test_a_forced_long_run_is_reported_without_held_out_cells(adata, tmp_path):
    model = SCVI(adata, batch_key="batch")
    model.train(n_epochs=300, **QUIET)
    found = {finding.topic: finding for finding in model.report(tmp_path / "report.html")}
    assert found["Overfitting"].ok is False
    assert "300 epochs" in found["Overfitting"].text


def test_a_type_of_one_batch_that_merged_into_another_is_reported():
    types = pd.Series(np.repeat(["common", "own", "other"], [300, 40, 100]), dtype="category")
    batches = pd.Series(np.where(types == "own", 0, np.arange(440) % 3), dtype="category")
    noise = np.random.default_rng(0).normal(size=(440, 3))
    apart, merged = (noise + 10 * np.eye(3)[to][types.cat.codes] for to in ([0, 1, 2], [0, 1, 0]))
    assert [finding.ok for finding in findings.own_types(apart, batches, types)] == [True]
    (finding,) = findings.own_types(merged, batches, types)
    assert finding.ok is False
    assert finding.text.startswith("'own'")
    assert findings.own_types(merged, batches, types.where(types != "common"))[0].ok
    assert findings.own_types(merged, batches, types.where(types != "own")) == []


@pytest.mark.filterwarnings("ignore:Observation names")
def test_unlabelled_cells_are_no_type_and_cell_names_may_repeat(adata, train, tmp_path):
    adata.obs["type"] = np.where(adata.obs.batch == "batch0", adata.obs.cell_type.cat.codes, -1)
    adata.obs_names = [str(i % 300) for i in range(600)]
    model = SCANVI.from_scvi_model(train(adata), -1, "type")
    model.train(3, **QUIET)
    (finding,) = (f for f in model.report(tmp_path / "a.html") if f.topic == "Over-correction")
    assert finding.ok
    assert "-1" not in finding.text


def test_a_shallow_query_is_reported(model):
    cells = model.get_cells()
    counts = np.random.default_rng(0).binomial(np.asarray(cells.counts, int), 0.05)
    finding = findings.depth(model.vae, model.variables, cells._replace(counts=counts))
    assert finding.ok is False
    assert "shallow" in finding.text


def test_a_model_without_batches_or_a_library_shows_both(adata):
    model = SCVI(adata, use_library=False)
    model.train(**QUIET)
    assert findings.mixing(model.get_latent_representation(), adata.obs.batch).ok is False
    assert findings.depth(model.vae, model.variables, model.get_cells()).ok is False


def test_gene_checks_agree_with_the_counts_and_with_samples(model, simulated):
    checks, counts = model.get_gene_checks(), simulated.X.toarray()
    draws = model.posterior_predictive_sample(n_samples=20).swapaxes(1, 2).reshape(-1, 100)
    for side, values, tolerance in (("observed", counts, 1e-4), ("expected", draws, 0.2)):
        np.testing.assert_allclose(checks[f"{side}_mean"], values.mean(0), tolerance)
        np.testing.assert_allclose(checks[f"{side}_variance"], values.var(0), tolerance)
        np.testing.assert_allclose(
            checks[f"{side}_zeros"], (values == 0).mean(0), atol=tolerance / 8
        )


def test_plots_draw_their_data_on_the_given_axes(model):
    adata, checks = datasets.simulate(), model.get_gene_checks()
    adata.obsm["X_scVI"] = model.get_latent_representation()
    table = model.differential_expression(groupby="cell_type")

    def points(plot, *arguments):
        ax = Figure().add_subplot()
        assert plot(*arguments, ax=ax) is ax
        return np.concatenate(
            [c.get_offsets() for c in ax.collections] or [ax.lines[0].get_xydata()]
        )

    for found, expected in (
        (points(pl.training, model)[:, 1], model.history["elbo_train"]),
        (points(pl.embedding, adata, "depth")[:, 0], adata.obsm["X_scVI"][:, 0]),
        (points(pl.volcano, table, "type1")[:, 0], table.lfc_mean[table.group1 == "type1"]),
        (points(pl.predictive_check, model, "variance")[:, 1], checks.expected_variance),
        (points(pl.zeros, checks)[100:, 1], checks.gate_zeros),
        (points(pl.library, model)[:, 0], adata.X.sum(axis=1)),
    ):
        np.testing.assert_allclose(np.sort(found), np.sort(np.ravel(expected)), rtol=1e-6)
    with pytest.raises(ValueError, match="'type0', 'type1', 'type2'"):
        pl.volcano(table)


@pytest.mark.parametrize("seed", range(3))
def test_the_umap_parts_groups_that_two_principal_components_cannot(seed):
    labels = np.arange(600) % 10
    z = np.random.default_rng(seed).normal(size=(600, 10)) + 6 * np.eye(10)[labels]
    z[:3] = z[3]  # Equal cells are at distance 0.
    umap, clusters = analysis.layout(z, np.ones(600, bool), seed)
    assert metrics.silhouette(umap, labels) > 0.75
    assert adjusted_rand_score(labels, clusters) > 0.95


def test_the_umap_keeps_neighbours_that_two_principal_components_lose():
    rng, types = np.random.default_rng(0), np.arange(600) % 12
    z = 6 * np.eye(12)[types] + rng.normal(size=(600, 12))
    z[1] = z[0]
    umap, _ = analysis.layout(z, np.ones(600, bool), 0)
    assert trustworthiness(z, umap) > 0.95 > trustworthiness(z, PCA(2).fit_transform(z))
    assert silhouette_score(umap, types) > 0.6
    np.testing.assert_array_equal(umap, analysis.layout(z, np.ones(600, bool), 0)[0])


def test_a_default_run_on_an_atlas_is_not_called_too_short():
    for n_cells in (150_000, 400_000):
        losses = np.geomspace(600, 550, core.default_epochs(n_cells, 0.1))
        assert findings.convergence({"elbo_train": pd.DataFrame(losses)}, n_cells).ok is None
