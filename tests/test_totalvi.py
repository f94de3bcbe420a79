from functools import partial

import anndata
import jax
import numpy as np
import pandas as pd
import pytest
from cite_seq import as_mudata, planted
from commands import fails, run
from numpyro.infer import Trace_ELBO
from scipy import sparse, stats

from jaxscvi import SCVI, core
from jaxscvi.model import TOTALVI

PLANTED = planted()
HAS, MEAN, IN_C = PLANTED.obsm["has"], PLANTED.obsm["mean"], (PLANTED.obs.batch == "c").to_numpy()
MODALITIES = {"rna_layer": "rna", "protein_layer": "prot", "batch_key": "rna"}
KEY = jax.random.key(0)


@pytest.fixture
def cite():
    return with_gaps()


def with_gaps():
    """Batch "b" lacks one protein and "c" all, and both hold zeros for them."""
    adata = PLANTED.copy()
    adata.obsm["protein"].loc[IN_C] = 0
    adata.obsm["protein"].loc[adata.obs.batch == "b", "CD0"] = 0
    TOTALVI.setup_anndata(adata, "protein", batch_key="batch")
    return adata


@pytest.fixture(scope="module")
def total():
    model = TOTALVI(with_gaps())
    model.train(enable_progress_bar=False)
    return model


def proteins_of(model, *adata):
    return model.get_cells(*adata).extra["protein"]


def test_the_likelihood_is_scipys_mixture_of_the_measured_counts(total):
    cells = total.get_cells()

    @jax.jit
    def evaluate(variables):
        model = total.vae.model_at(variables)
        context, protein = model.context(cells, 600, False), model.modalities[1]
        draws, _ = model.draw(KEY, model.encode(cells), cells, context)
        background = protein.background(draws["log_background"], draws["z"], context)
        parameters = (background, *protein.foreground(draws["z"], context), protein.theta())
        return protein.log_likelihood(draws, cells, context), parameters

    found, parameters = evaluate(total.variables)
    background, lift, logits, theta = (np.asarray(x, float) for x in parameters)
    low, high = (
        stats.nbinom.pmf(cells.extra["protein"], theta, theta / (theta + mean))
        for mean in (background, background * lift)
    )
    expected = np.nansum(np.log(low + (high - low) * stats.logistic.cdf(logits)), axis=1)
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert (found[IN_C] == 0).all()


def test_it_finds_the_foreground_and_imputes_what_a_batch_lacks(total):
    assert np.abs(total.get_protein_foreground_probability() - HAS).mean(axis=None) < 0.02
    _, denoised = total.get_normalized_expression()
    _, measured = total.get_normalized_expression(include_protein_background=True)
    # Each batch is decoded as itself, so one that measured nothing must get the others' level.
    by_group = [PLANTED.obs.batch, PLANTED.obs.kind]
    for found, truth in ((denoised, MEAN * HAS), (measured, MEAN)):
        found, truth = (x.groupby(by_group).mean() for x in (found, truth))
        np.testing.assert_allclose(found, truth, rtol=0.2, atol=1)
    assert measured.CD7.max() < 0.1
    np.testing.assert_allclose(total.get_protein_background_mean().mean(0)[:3], [5, 10, 20], 0.2)


def test_outputs_follow_their_options(total):
    asked = {"indices": [5, 1], "protein_list": ["CD3", "CD0"], "gene_list": ["7"], "n_samples": 3}
    genes, proteins = total.get_normalized_expression(**asked)
    draws = total.get_normalized_expression(**asked, return_mean=False)
    assert (list(proteins.index), list(proteins)) == (["cell5", "cell1"], ["CD3", "CD0"])
    for mean, each in zip((genes, proteins), draws, strict=True):
        np.testing.assert_allclose(mean, each.mean(axis=-1), rtol=1e-5)
    options = {"scale_protein": True, "sample_protein_mixing": True, "n_samples_overall": 9}
    genes, proteins = total.get_normalized_expression(**options)
    assert genes.index.equals(proteins.index)
    np.testing.assert_allclose(proteins.sum(axis=1), np.ones(9), rtol=1e-5)
    with pytest.raises(ValueError, match="Unknown protein 'CD9'"):
        total.get_protein_foreground_probability(protein_list=["CD9"])


def test_predictive_samples_have_the_planted_means(total):
    drawn = total.posterior_predictive_sample(n_samples=4)
    assert drawn["rna"].shape == (600, 100, 4)
    np.testing.assert_allclose(drawn["protein"].mean((0, 2)), MEAN.mean(), rtol=0.1, atol=0.05)


def test_numpyros_elbo_agrees_with_the_cores(total):
    program = [partial(f, total.vae, total.variables) for f in (core.model, core.guide)]
    loss = jax.jit(partial(Trace_ELBO().loss, param_map={}, model=program[0], guide=program[1]))
    theirs = [-loss(key, cells=total.get_cells()) / 600 for key in jax.random.split(KEY, 30)]
    assert np.mean(theirs) == pytest.approx(total.get_elbo(n_mc_samples=30), abs=0.15)


def test_differential_expression_covers_genes_and_measured_proteins(total):
    table = total.differential_expression(groupby="kind")
    assert list(table.group1) == sorted(table.group1) and len(table) == 3 * 108
    first = table[table.group1 == "0"]
    proteins = first.filter(like="_protein", axis=0).sort_index()
    assert list(proteins["is_de_fdr_0.05"]) == [True] * 6 + [False] * 2
    np.testing.assert_allclose(proteins.lfc_mean.iloc[:2], np.log2(20), atol=0.25)
    counts = PLANTED.obsm["protein"].CD0[(PLANTED.obs.kind == "0") & (PLANTED.obs.batch == "a")]
    assert proteins.raw_mean1["CD0_protein"] == pytest.approx(counts.mean())

    kind, half = PLANTED.obs.kind == "0", np.arange(600) < 300
    null = total.differential_expression(idx1=kind & half, idx2=kind & ~half, use_field=["protein"])
    assert len(null) == 8 and not null["is_de_fdr_0.05"].any()


@pytest.mark.parametrize("kept", [["CD5", "CD2", "CD0"], []])
def test_a_query_may_have_another_panel_or_none(total, kept, tmp_path):
    query = PLANTED[:300].copy()
    query.obs["batch"], counts = "query", query.obsm.pop("protein")[kept] * 3
    if kept:
        query.obsm["protein"] = counts.assign(new=1)
    mapped = TOTALVI.load_query_data(query, total)
    mapped.train(enable_progress_bar=False)
    mapped.save(tmp_path)
    mapped = TOTALVI.load(tmp_path, query)
    assert np.abs(mapped.get_protein_foreground_probability() - HAS[:300]).mean(axis=None) < 0.03
    expected = mapped.get_normalized_expression(include_protein_background=True)[1]
    np.testing.assert_allclose(expected[kept].mean(), counts.mean(), rtol=0.15)
    z = mapped.get_latent_representation(total.adata)
    np.testing.assert_allclose(z, total.get_latent_representation(), atol=1e-5)


def test_stray_counts_do_not_make_a_protein_measured(total, cite):
    cite.obsm["protein"].iloc[[1, 2], 0] = 1
    np.testing.assert_array_equal(proteins_of(TOTALVI(cite)), proteins_of(total))


def test_a_protein_that_training_never_saw_cannot_move_a_cell(total, cite):
    cite.obsm["protein"].loc[~IN_C, "CD7"] = 500
    z = total.get_latent_representation(cite)
    np.testing.assert_array_equal(z, total.get_latent_representation())


def test_correlations_cover_the_proteins(total):
    found = total.get_feature_correlation_matrix(n_samples=2, correlation_type="pearson")
    assert found.shape == (108, 108) and found.CD0.CD1 > 0.8 and found.CD0.CD2 < -0.3


def test_any_form_of_the_proteins_gives_the_same_counts(total, cite):
    expected, table = proteins_of(total), cite.obsm["protein"]
    assert np.isnan(expected).sum(axis=0).tolist() == [400] + [200] * 7
    for form in (
        table.iloc[:, ::-1].assign(other=3),
        table.mask(np.isnan(expected)).astype("Int64"),
    ):
        cite.obsm["protein"] = form
        np.testing.assert_array_equal(proteins_of(total, cite), expected)
    np.testing.assert_array_equal(proteins_of(total, cite[:2]), expected[:2])
    cite.obsm["protein"], cite.uns["names"] = sparse.csr_matrix(table), list(table)
    TOTALVI.setup_anndata(cite, "protein", "names", "batch")
    np.testing.assert_array_equal(proteins_of(TOTALVI(cite)), expected)
    np.testing.assert_array_equal(proteins_of(TOTALVI(cite, override_missing_proteins=True)), table)
    TOTALVI.setup_anndata(cite, "protein", "names", panel_key="batch")
    np.testing.assert_array_equal(proteins_of(TOTALVI(cite)), expected)
    assert SCVI(cite).get_cells().extra is None


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_mudata_is_matched_by_cell_and_followed(total, cite):
    mdata = as_mudata(cite)
    mdata.mod["prot"] = mdata["prot"][~IN_C][::-1].copy()
    TOTALVI.setup_mudata(mdata, batch_key="batch", modalities=MODALITIES)
    model = TOTALVI(mdata)
    np.testing.assert_array_equal(proteins_of(model), proteins_of(total))
    model.variables = total.variables
    mdata.obs = mdata.obs.assign(later=cite.obs.kind)
    assert model.adata is mdata and len(model.differential_expression(groupby="later")) == 324
    del (alone := as_mudata(cite[IN_C])).mod["prot"]
    assert np.isnan(proteins_of(model, alone)).all()
    mdata["prot"].obs_names = mdata["prot"].obs_names + "-1"
    with pytest.raises(ValueError, match="other names than the RNA's"):
        TOTALVI(mdata)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (np.log1p, "fractional values, the first in cell 'cell0', protein 'CD0'"),
        (lambda table: table - 3, "negative values"),
        (lambda table: table.assign(CD2=np.inf), "infinite values.*'CD2'"),
        (lambda table: table.assign(CD2=np.nan), "No cell has a count of.*'CD2'"),
        (lambda table: table.assign(CD2="high"), "not numbers: 'CD2'"),
        (lambda table: 0 * table, "No cell has a count"),
        (lambda table: table.rename(columns={"CD1": "CD0"}), "repeats the name.*'CD0'"),
    ],
)
def test_bad_proteins_are_refused_with_the_cause(cite, spoil, message):
    cite.obsm["protein"] = spoil(cite.obsm["protein"])
    with pytest.raises(ValueError, match=message):
        TOTALVI(cite)


def test_new_data_must_have_the_models_proteins(total, cite):
    table = cite.obsm["protein"]
    for form, message in (
        (table.iloc[:, 1:], "lacks 1 of.*'CD0'"),
        (table.to_numpy(), "no names"),
        (table.add_prefix("x"), "none of"),
    ):
        cite.obsm["protein"] = form
        with pytest.raises(ValueError, match=message):
            total.get_latent_representation(cite)
    cite.obsm["protein"] = table.to_numpy()
    unnamed = TOTALVI(cite)
    with pytest.raises(ValueError, match="has 7 columns, not 8"):
        unnamed.get_cells(
            anndata.AnnData(cite.to_df(), cite.obs, obsm={"protein": table.to_numpy()[:, 1:]})
        )
    cite.obsm["protein"] = 2 * table.to_numpy()
    with pytest.raises(ValueError, match="changed after the model was made"):
        unnamed.get_cells(cite)
    with pytest.raises(ValueError, match=r"Call TOTALVI\.setup_anndata"):
        TOTALVI(PLANTED)


def test_the_command_models_antibodies_and_marks_doublets(cite, write, tmp_path, capsys):
    table = cite.obsm["protein"].assign(Hashtag1=50)
    adata = anndata.AnnData(pd.concat([cite.to_df(), table], axis=1), cite.obs)
    adata.var["feature_types"] = np.repeat(["Gene Expression", "Antibody Capture"], [100, 9])
    path, out = write(adata), tmp_path / "out"
    run("fit", path, "--proteins", "--doublets", "--batch-key", "batch", "-o", out)
    result = anndata.read_h5ad(out / "result.h5ad")
    chance = result.obsm["protein_foreground_probability"]
    assert list(chance) == list(HAS) and np.abs(chance - HAS).mean(axis=None) < 0.02
    assert list(result.obs.doublet == "doublet") == list(result.obs.doublet_probability > 0.5)
    assert "CD0_protein" in (out / "markers.csv").read_text()
    report = (out / "report.html").read_text()
    assert "6 of 8 proteins are clearly above" in report and "<b>Doublets</b>" in report

    run("embed", out / "model", path, "-o", tmp_path / "again")
    again = anndata.read_h5ad(tmp_path / "again/result.h5ad").obsm["protein_denoised"]
    np.testing.assert_allclose(again, result.obsm["protein_denoised"], rtol=1e-4)
    genes = write(adata[:, :100].copy(), "genes.h5ad")
    assert (
        "found no Antibody" in fails(capsys, "fit", genes, "--proteins", "-o", tmp_path / "no")[1]
    )
