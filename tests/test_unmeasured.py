"""A gene that an input never measured is not a zero: in the core, queries, files and DE."""

import anndata
import jax
import numpy as np
import pandas as pd
import pytest
from commands import run
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer.util import log_density
from scipy import stats

from jaxscvi import SCVI, Files, core
from jaxscvi.cli.read import inputs
from jaxscvi.data.panels import Panels

QUIET = {"enable_progress_bar": False}
LOST = [f"gene{i}" for i in range(0, 100, 5)]
CALLED = "is_de_fdr_0.05"


def without_lost(adata):
    return adata[:, ~adata.var_names.isin(LOST)].copy()


def test_the_likelihood_is_that_of_the_measured_genes_whatever_stands_in_the_others():
    rng, key = np.random.default_rng(0), jax.random.key(0)
    vae = core.VAE(core.Config(12, n_hidden=8, gene_likelihood="poisson", library="observed"))
    counts, measured = rng.poisson(4, (6, 12)).astype("f4"), rng.random((6, 12)) < 0.7
    variables = core.init_variables(vae, key, core.summarise(vae.config, core.Cells(counts)))
    cells = core.Cells(np.where(measured, counts, np.nan), measured=measured)
    terms = jax.jit(vae.apply)(variables, key, cells)
    rho = np.asarray(core.decode(vae, variables, terms.z).rho) * measured
    means = (counts * measured).sum(1, keepdims=True) * rho / rho.sum(1, keepdims=True)
    expected = np.where(measured, stats.poisson.logpmf(counts, means), 0).sum(1)
    np.testing.assert_allclose(terms.reconstruction, expected, rtol=1e-4)
    joint, _ = log_density(core.model, (vae, variables, cells), {}, {"z": terms.z})
    assert joint == pytest.approx(expected.sum() + stats.norm.logpdf(terms.z).sum(), rel=1e-4)
    with pytest.raises(ValueError, match="every cell measured"):
        core.summarise(vae.config, cells._replace(counts=counts))


@given(st.integers(0, 1000))
def test_panels_combine_and_survive_their_record_as_masks_do(seed):
    rng = np.random.default_rng(seed)
    a, b = (Panels(rng.integers(3, size=9), rng.random((3, 4)) < 0.8) for _ in range(2))
    both, obs, var = a & b, pd.DataFrame(index=range(9)), pd.DataFrame(index=range(4))
    both.record_in(obs, var, [f"input/{i}" for i in range(len(both.measured))])
    again = Panels.recorded_in(obs[::-1], var[1:])
    expected = a.measured[a.codes] & b.measured[b.codes]
    np.testing.assert_array_equal(again.measured[again.codes], expected[::-1, 1:])


@pytest.fixture(scope="module")
def mapped(simulated, model):
    """Cells of the reference's first batch, under a new name and without a fifth of the genes."""
    query = without_lost(simulated[simulated.obs.batch == "batch0"])
    query.obs["batch"] = "query"
    mapped = SCVI.load_query_data(query, model)
    mapped.train(**QUIET)
    return mapped


def test_a_querys_missing_genes_are_imputed_and_not_learned_as_zeros(mapped, simulated):
    truth = simulated[mapped.adata.obs_names].to_df().mean()
    ratios = mapped.get_imputed_means().mean() / truth
    assert ratios.drop(LOST).between(0.8, 1.25).all()
    assert 0.85 < ratios[LOST].median() < 1.15
    checks = mapped.get_gene_checks()
    assert list(checks.index[checks.observed_mean.isna()]) == LOST
    assert (mapped.get_novelty() > 0).mean() < 0.2


def test_a_saved_model_knows_the_zeros_of_an_outer_join_for_what_they_are(
    mapped, model, adata, tmp_path
):
    mapped.save(tmp_path)
    both = anndata.concat([adata, mapped.adata], join="outer", index_unique="-")
    z = SCVI.load(tmp_path, both).get_latent_representation()
    np.testing.assert_allclose(z[:600], model.get_latent_representation(), atol=1e-5)
    np.testing.assert_allclose(z[600:], mapped.get_latent_representation(), atol=1e-5)
    with pytest.raises(ValueError, match="lack 20 of the model's"):
        mapped.get_cells(without_lost(adata))
    with pytest.raises(ValueError, match=r"lacks 60 of .* Ensembl"):
        SCVI.load_query_data(adata[:, 60:], model)


@pytest.fixture
def halves(adata, write):
    """The same kind of cells in two files. The second lacks LOST, and truly has none of gene1."""
    adata.X = adata.X.toarray()
    adata.X[300:, 1] = 0
    adata.obs["half"], adata.obs["donor"] = np.repeat(["a", "b"], 300), np.arange(600) // 75
    return [write(adata[:300].copy(), "a.h5ad"), write(without_lost(adata[300:]), "b.h5ad")]


@pytest.mark.parametrize("options", [{}, {"sample_key": "donor"}, {"mode": "vanilla"}])
def test_genes_that_one_side_lacks_are_untested_and_a_true_zero_is_found(model, halves, options):
    table = model.differential_expression(halves, "half", "a", **options)
    assert set(table.index[-20:]) == set(table.index[table.bayes_factor.isna()]) == set(LOST)
    assert table.raw_mean2[LOST].isna().all()
    assert table.raw_mean1.notna().all()
    if CALLED in table:
        assert list(table.index[table[CALLED]]) == ["gene1"]


def test_a_gene_is_tested_on_the_cells_that_measured_it(model, halves):
    files = Files(halves)
    table = model.differential_expression(files, "cell_type", "type0", key_added="de")
    alone = model.differential_expression(halves[0], "cell_type", "type0").loc[LOST]
    np.testing.assert_allclose(table.raw_mean1[LOST], alone.raw_mean1, rtol=1e-6)
    np.testing.assert_allclose(table.lfc_mean[LOST], alone.lfc_mean, atol=0.15)
    assert alone[CALLED].any()
    assert list(table[CALLED][LOST]) == list(alone[CALLED])


def test_the_command_and_files_join_alike_and_the_result_keeps_the_record(
    model, adata, halves, write, tmp_path
):
    paths = [*halves, write(adata[:50, ::-1].copy(), "c.h5ad")]
    files, joined = Files(paths), inputs.read(paths).adata
    assert list(files.obs_names) == list(joined.obs_names)
    assert files.obs_names.is_unique
    assert (
        SCVI(files).schema.genes == SCVI(joined).schema.genes == list(without_lost(adata).var_names)
    )

    model.save(tmp_path / "model")
    run("embed", tmp_path / "model", *halves, "-o", tmp_path / "out")
    result = anndata.read_h5ad(tmp_path / "out" / "result.h5ad")
    np.testing.assert_allclose(
        result.obsm["X_scVI"], model.get_latent_representation(halves), atol=1e-5
    )
    table = model.differential_expression(result[::-1, ::-1], "half", "a")
    assert list(table.index[table[CALLED]]) == ["gene1"]
    for pieces, merge in (([result[:100], result[100:]], None), ([result[300:], adata], "first")):
        with pytest.raises(ValueError, match="the other half of that record, is gone"):
            SCVI(anndata.concat(pieces, merge=merge, index_unique="-"))
