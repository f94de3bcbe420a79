from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import psutil
import pytest
from scipy import stats

from jaxscvi import SCVI, core
from jaxscvi.data.schema import Schema
from jaxscvi.evaluate import evaluator
from jaxscvi.model import attached

OUTPUTS = [
    "get_latent_representation",
    "get_latent_library_size",
    "get_normalized_expression",
    "get_imputed_means",
    "get_likelihood_parameters",
    "get_zero_probabilities",
    "get_elbo",
    "get_marginal_ll",
    "posterior_predictive_sample",
]


def test_repr_says_what_it_is_and_whether_it_is_trained(adata, model):
    assert "not trained" in repr(SCVI(adata))
    assert "trained for 64 epochs" in repr(model) and "600 cells, 100 genes, 2 batch" in repr(model)


@pytest.mark.parametrize("name", OUTPUTS)
def test_untrained_outputs_say_to_train(adata, name):
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        getattr(SCVI(adata), name)()


def test_other_untrained_calls_say_to_train(adata, tmp_path):
    model = SCVI(adata)
    for call in (
        lambda: model.differential_expression(groupby="batch"),
        lambda: model.prior_predictive_sample(1),
        lambda: model.save(tmp_path),
    ):
        with pytest.raises(RuntimeError, match=r"train\(\)"):
            call()


@pytest.mark.parametrize("name", OUTPUTS)
def test_the_same_call_gives_the_same_numbers(model, name):
    first, second = (getattr(model, name)(indices=[3, 4]) for _ in range(2))
    for a, b in zip(
        *(v.values() if isinstance(v, dict) else [v] for v in (first, second)), strict=True
    ):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize(
    ("indices", "rows"),
    [
        ([5, 1, 3, 1], [5, 1, 3, 1]),
        (np.array([-1, 300], np.int16), [599, 300]),
        (np.arange(600) % 299 == 0, [0, 299, 598]),
        (np.where(np.arange(600) > 597), [598, 599]),
        (["cell9", "cell2"], [9, 2]),
        (slice(2, 4), [2, 3]),
        (pd.Series(np.arange(600) == 0, [f"cell{i}" for i in range(600)], object)[::-1], [0]),
        (pd.Series(np.arange(600) == 0, [f"cell{i}" for i in reversed(range(600))]), [599]),
    ],
)
def test_rows_come_in_the_order_asked(model, indices, rows):
    np.testing.assert_allclose(
        model.get_latent_representation(indices=indices),
        model.get_latent_representation()[rows],
        atol=1e-5,
    )
    some, everyone = (
        model.get_normalized_expression(indices=i, n_samples=3) for i in (indices, None)
    )
    pd.testing.assert_frame_equal(some, everyone.iloc[rows])


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([600], "position 600"),
        ([True, False], "mask of 2"),
        ([0.5], "positions"),
        (np.arange(600) % 2, "zeros and ones"),
        ([], "empty"),
        (["cel1"], "cell1"),
    ],
)
def test_bad_indices(model, indices, message):
    with pytest.raises((ValueError, IndexError), match=message):
        model.get_latent_representation(indices=indices)


def test_draws_of_z_follow_the_reported_distribution(model):
    mean, variance = model.get_latent_representation(return_dist=True)
    standardised = (model.get_latent_representation(give_mean=False) - mean) / np.sqrt(variance)
    assert stats.kstest(standardised.ravel(), "norm").pvalue > 0.001


def test_expression_outputs_agree_with_each_other(model):
    rho, library = model.get_normalized_expression(), model.get_latent_library_size()
    assert rho.index.equals(model.adata.obs_names) and rho.columns.equals(model.adata.var_names)
    np.testing.assert_allclose(rho.sum(axis=1), 1, rtol=1e-5)
    np.testing.assert_allclose(model.get_imputed_means(), rho * library, rtol=1e-4)
    np.testing.assert_allclose(model.get_likelihood_parameters()["mean"], rho * library, rtol=1e-4)
    genes = ["gene7", "gene2"]
    pd.testing.assert_frame_equal(
        model.get_normalized_expression(gene_list=genes, library_size=1e4), 1e4 * rho[genes]
    )
    draws = model.get_normalized_expression(n_samples=3, return_mean=False, gene_list=genes)
    assert draws.shape == (3, 600, 2)
    np.testing.assert_allclose(
        draws.mean(0), model.get_normalized_expression(n_samples=3)[genes], rtol=1e-4
    )


def test_transform_batch_decodes_under_that_batch(model):
    own, in_first = model.get_normalized_expression(), model.adata.obs.batch == "batch0"
    first, second, both = (
        model.get_normalized_expression(transform_batch=b)
        for b in ("batch0", "batch1", ["batch0", "batch1"])
    )
    np.testing.assert_allclose(first[in_first], own[in_first], rtol=1e-4)
    np.testing.assert_allclose(both, (first + second) / 2, rtol=1e-4)
    gap = lambda rho: np.abs(np.log(rho[in_first].mean() / rho[~in_first].mean())).mean()  # noqa: E731
    assert gap(first) < gap(own) / 4


def test_zeros_and_samples_follow_the_likelihood(model):
    p, zeros = model.get_likelihood_parameters(), model.get_zero_probabilities()
    own = stats.nbinom.pmf(0, p["dispersions"], p["dispersions"] / (p["dispersions"] + p["mean"]))
    np.testing.assert_allclose(zeros["sampling"], own, atol=1e-5)
    np.testing.assert_allclose(zeros["gate"], p["dropout"], rtol=1e-5)
    drawn = model.posterior_predictive_sample(n_samples=10)
    assert drawn.shape == (600, 100, 10)
    np.testing.assert_allclose((drawn == 0).mean((0, 2)), zeros["total"].mean(), atol=0.03)
    np.testing.assert_allclose(drawn.mean((0, 2)), model.adata.X.mean(0).A1, rtol=0.15)


def test_the_marginal_likelihood_lies_just_above_the_elbo(model):
    assert 0 < model.get_marginal_ll(n_mc_samples=100) - model.get_elbo(n_mc_samples=20) < 5


def test_prior_cells_take_the_batch_and_seed_asked(model):
    first, again, other = (model.prior_predictive_sample(50, "batch1", seed) for seed in (0, 0, 1))
    assert set(first.obs.batch) == {"batch1"} and first.obsm["z"].shape == (50, 20)
    assert np.array_equal(first.X, again.X) and not np.array_equal(first.X, other.X)


def test_a_result_too_large_for_memory_is_refused(model, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100_000))
    for call in (model.get_normalized_expression, model.get_likelihood_parameters, model.get_cells):
        with pytest.raises(MemoryError, match=r"\(600, 100\) needs .* GiB.*in chunks"):
            call()
    assert model.get_normalized_expression(gene_list=["gene0"]).shape == (600, 1)


def test_a_few_cells_of_large_data_are_encoded_alone_and_give_the_same(adata, model, monkeypatch):
    whole, encoded, encode = model.posterior_predictive_sample(adata), [], Schema.encode
    monkeypatch.setattr(attached, "_CHECKED_CELLS", 20)
    monkeypatch.setattr(
        Schema, "encode", lambda s, x, *a: encoded.append(len(x)) or encode(s, x, *a)
    )
    for data in (adata, model.adata):
        few = model.posterior_predictive_sample(data, indices=[500, 7, 500])
        np.testing.assert_array_equal(few, whole[[500, 7, 500]])
    assert encoded == [22, 22]
    adata.X.data[adata.X.indptr[500]] = -1
    with pytest.raises(ValueError, match=adata.obs_names[500]):
        model.get_latent_representation(adata, indices=[500])


def test_another_number_of_cells_compiles_nothing(adata, model, compiled):
    for n_cells in (300, 41):
        compiled()
        for name in ("get_novelty", "get_latent_representation", "posterior_predictive_sample"):
            getattr(model, name)(adata[:n_cells])
    assert compiled() == []


def test_a_chunk_of_many_draws_has_few_cells(model):
    sizes = [model._select(None)._chunk_size(n, 100) for n in (1, 1000, 10**6)]
    assert sizes[0] == 256 and sizes[1] * 1000 * 100 <= 2**23 and sizes[2] == 1


def test_outputs_ask_for_products_in_full_precision(model):
    cells = model.get_cells(indices=range(8))
    arguments = model.vae, model.variables, {}, np.uint32([0, 0]), np.arange(8), cells
    with jax.default_matmul_precision("bfloat16"):
        program = evaluator._apply.lower(core.expression, (), *arguments).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
