import itertools
import tracemalloc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from jaxscvi import SCVI, core, datasets
from jaxscvi.train import feed
from jaxscvi.train.placement import Placement


def losses(model, name="elbo_train"):
    return model.history[name][name].to_numpy()


def test_planted_clusters_libraries_and_genes_are_recovered(model):
    obs, var = model.adata.obs, model.adata.var
    clusters = KMeans(3, n_init=5, random_state=0).fit_predict(model.get_latent_representation())
    assert adjusted_rand_score(obs.cell_type, clusters) > 0.95
    assert abs(adjusted_rand_score(obs.batch, clusters)) < 0.02
    assert np.median(abs(model.get_latent_library_size()[:, 0] / obs.library - 1)) < 0.1

    planted = set(var.index[var.marker_of.isin(["type0", "type1"])])
    groups = {"groupby": "cell_type", "group1": "type0", "group2": "type1"}
    change = model.differential_expression(**groups)
    called = set(change.index[change["is_de_fdr_0.05"]])
    assert planted <= called and len(called - planted) <= 2
    vanilla = model.differential_expression(**groups, mode="vanilla")
    assert set(vanilla.bayes_factor.abs().nlargest(len(planted)).index) == planted
    assert (vanilla.bayes_factor[var.marker_of == "type0"] > 2).all()


def test_training_compiles_its_step_once_and_a_second_model_nothing(compiled):
    def run(seed):
        model = SCVI(datasets.simulate(200, 31, seed=seed), batch_key="batch", seed=seed)
        model.train(enable_progress_bar=False)
        model.get_latent_representation()
        return model

    run(0)
    assert sum("_checked_scan" in name or "train_step" in name for name in compiled()) == 1
    model = run(1)
    model.train(3, enable_progress_bar=False)
    for n_cells in (1, 7, 199, 700):
        model.get_latent_representation(indices=np.arange(n_cells) % 200)
    assert compiled() == []


def test_the_seed_fixes_the_result(adata, train):
    first, again, other = (
        train(adata, seed=seed).get_latent_representation() for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)


def test_training_again_goes_on_from_where_it_was(adata, train):
    model = train(adata)
    model.train(5, enable_progress_bar=False)
    assert list(model.history["elbo_train"].index) == list(range(10))
    assert losses(model)[5] < losses(model)[0] - 3
    assert losses(model)[9] < losses(model)[4]


def test_early_stopping_keeps_the_best_epoch(adata):
    model = SCVI(adata[:100], input_dropout_rate=0)
    model.train(
        400,
        train_size=0.9,
        early_stopping=True,
        early_stopping_patience=4,
        optimizer=optax.adam(0.01),
        enable_progress_bar=False,
    )
    validation = losses(model, "elbo_validation")
    assert len(validation) == validation.argmin() + 5 < 400

    stopped_there = SCVI(adata[:100], input_dropout_rate=0)
    warmup = round(0.02 * 400 * 5)
    stopped_there.train(
        int(validation.argmin()) + 1,
        train_size=0.9,
        optimizer=optax.adam(0.01),
        n_steps_kl_warmup=warmup,
    )
    chex.assert_trees_all_close(model.variables, stopped_there.variables)


def test_ctrl_c_keeps_the_model_so_far(adata, monkeypatch, caplog):
    scans = feed.Feed.scans

    def interrupted(*arguments):
        yield from itertools.islice(scans(*arguments), 3)
        raise KeyboardInterrupt

    monkeypatch.setattr(feed.Feed, "scans", interrupted)
    model = SCVI(adata, batch_key="batch")
    model.train(5)
    assert len(losses(model)) == 2
    assert "interrupted" in caplog.text
    assert np.isfinite(model.get_latent_representation()).all()


def test_a_non_finite_loss_names_the_step_and_keeps_good_parameters(adata):
    model = SCVI(adata, batch_key="batch")
    with pytest.raises(FloatingPointError, match=r"step 13\b.*after 10 steps.*learning rate"):
        model.train(5, optimizer=optax.sgd(lambda step: jnp.where(step < 11, 1e-3, jnp.nan)))
    assert np.isfinite(model.get_elbo())


@pytest.mark.parametrize("spare_room", [5, -15])
def test_the_feed_delivers_each_cells_own_counts_whatever_room_it_left(monkeypatch, spare_room):
    monkeypatch.setattr(feed, "_SPARE_ROOM", spare_room)
    counts = np.random.default_rng(0).poisson(np.linspace(0.2, 2, 256)[:, None], (256, 300))
    counts[5, 299] = 70_001
    adata = AnnData(counts, {"number": np.arange(256.0)})
    data = SCVI(adata, continuous_covariate_keys=["number"])._training_data()
    feeder = feed.Feed(data, np.arange(256), 64, Placement())
    first_capacity, (scan,) = feeder.capacity, feeder.scans(1, np.random.default_rng(0))
    order = np.argsort(scan.continuous.ravel())
    found = jax.lax.map(lambda step: step.todense(), scan.counts).reshape(256, 300)
    np.testing.assert_array_equal(found[order], counts)
    assert (feeder.capacity > first_capacity) == (spare_room < 0)


def test_counts_are_never_dense_as_a_whole(monkeypatch):
    monkeypatch.setattr(feed, "_SCAN_ENTRIES", 2**20)
    counts = sparse.random_array((40_000, 1000), density=0.004, rng=0, format="csr").ceil()
    model = SCVI(AnnData(counts), n_hidden=8, gene_likelihood="poisson")
    model.train(1, enable_progress_bar=False)  # Compiling takes memory of its own.
    tracemalloc.start()
    model.train(1, enable_progress_bar=False)
    model.get_latent_representation()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40_000 * 1000 / 2


@pytest.mark.parametrize(
    "options",
    [
        {
            "gene_likelihood": "nb",
            "dispersion": "gene-batch",
            "use_observed_lib_size": True,
            "n_layers": 2,
        },
        {
            "gene_likelihood": "poisson",
            "use_batch_norm": "none",
            "use_layer_norm": "both",
            "dropout_rate": 0.1,
        },
        {
            "size_factor_key": "size",
            "encode_covariates": True,
            "categorical_covariate_keys": ["lane"],
            "continuous_covariate_keys": ["reads"],
        },
        {"use_library": False},
    ],
    ids=lambda options: "-".join(options),
)
def test_every_option_fits_samples_and_saves(adata, options, tmp_path):
    rng = np.random.default_rng(1)  # Seed 0 would make the lanes a copy of the cell types.
    adata.obs = adata.obs.assign(
        size=adata.obs.library / 1e6,
        lane=rng.integers(3, size=600),
        reads=rng.normal(5e6, 1e6, 600),
    )
    model = SCVI(adata, batch_key="batch", **options)
    model.train(30, enable_progress_bar=False)
    assert losses(model)[-1] < losses(model)[0] - 10

    totals = adata.X.sum(1).A1
    imputed = model.get_imputed_means().sum(axis=1)
    assert np.corrcoef(imputed, totals)[0, 1] > 0.9
    assert imputed.mean() == pytest.approx(totals.mean(), rel=0.1)
    theta = model.get_likelihood_parameters()["dispersions"]
    assert len(np.unique(theta[:, 0])) == (2 if "dispersion" in options else 1)
    zeros = model.get_zero_probabilities()["total"].to_numpy().mean()
    assert zeros == pytest.approx((adata.X.toarray() == 0).mean(), abs=0.05)

    drawn = model.prior_predictive_sample(300)
    assert drawn.X.sum(1).mean() == pytest.approx(totals.mean(), rel=0.3)
    assert model.differential_expression(groupby="cell_type")["is_de_fdr_0.05"].sum() >= 30
    model.save(tmp_path)
    np.testing.assert_array_equal(
        SCVI.load(tmp_path).get_latent_representation(drawn), model.get_latent_representation(drawn)
    )


def test_a_covariate_keeps_its_effect_out_of_the_embedding(adata):
    adata.obs["millions"] = 1e6 * (adata.obs.batch == "batch1")

    def batch_gap(**keys):
        model = SCVI(adata, **keys)
        model.train(enable_progress_bar=False)
        z, second = model.get_latent_representation(), adata.obs.millions > 0
        return np.linalg.norm(z[second].mean(0) - z[~second].mean(0))

    unaware = batch_gap()
    assert batch_gap(continuous_covariate_keys=["millions"]) < unaware / 3
    assert batch_gap(categorical_covariate_keys=["batch"]) < unaware / 3


def test_an_optimiser_that_needs_the_loss_works(adata):
    model = SCVI(adata)
    model.train(3, optimizer=optax.chain(optax.adam(0.01), optax.contrib.reduce_on_plateau()))
    assert losses(model)[-1] < losses(model)[0]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model.variables))


@pytest.mark.filterwarnings("error")
def test_updating_in_place_spares_weights_that_the_optimiser_also_holds(adata, train):
    model = train(adata)
    held = model.variables
    copied = jax.tree.map(np.array, held)
    keeps_the_weights = optax.GradientTransformation(lambda p: p, lambda g, s, p: (g, s))
    model.train(
        2, optimizer=optax.chain(optax.adam(0.01), keeps_the_weights), enable_progress_bar=False
    )
    chex.assert_trees_all_equal(held, copied)
    assert losses(model)[-1] < losses(model)[0]


def test_few_cells_decay_the_heads_of_a_fresh_model_but_not_of_a_trained_one():
    adata = datasets.simulate(500, 400)
    few, held_out = adata[:128].copy(), adata[128:].copy()
    mild = core.default_optimizer(n_steps=120, n_cells=128, n_genes=400)
    default, undecayed = SCVI(few, batch_key="batch"), SCVI(few, batch_key="batch")
    default.train(30, enable_progress_bar=False)
    undecayed.train(30, optimizer=mild, enable_progress_bar=False)
    assert default.get_elbo(held_out) > undecayed.get_elbo(held_out) + 3

    expected = SCVI(few, batch_key="batch")
    expected.train(30, enable_progress_bar=False)
    expected.train(30, optimizer=mild, enable_progress_bar=False)
    default.train(30, enable_progress_bar=False)
    assert default.get_elbo(held_out) == pytest.approx(expected.get_elbo(held_out), abs=0.3)


def test_many_small_batches_do_not_overfit():
    adata = datasets.simulate(1200, n_batches=1)
    adata.obs["well"] = np.arange(1200) % 50

    def held_out_elbo(batch_key):
        model = SCVI(adata[:600], batch_key=batch_key)
        model.train(enable_progress_bar=False)
        return model.get_elbo(adata[600:])

    assert held_out_elbo("well") > held_out_elbo(None) - 5


def test_small_batches_that_really_differ_are_corrected():
    adata = datasets.simulate(120, 300, n_batches=4)

    def share_between_batches(batch_key):
        model = SCVI(adata, batch_key=batch_key)
        model.train(enable_progress_bar=False)
        z = pd.DataFrame(model.get_latent_representation())
        return (
            z.groupby(adata.obs.batch.cat.codes.to_numpy()).transform("mean").var().sum()
            / z.var().sum()
        )

    assert share_between_batches("batch") < 0.1 < share_between_batches(None) / 2
