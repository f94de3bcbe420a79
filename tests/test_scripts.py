"""What scripts for scvi-tools ask of training, outputs and queries."""

import anndata
import chex
import jax
import numpy as np
import pandas as pd
import pytest
from flax.traverse_util import flatten_dict
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, special, stats
from sklearn.metrics import log_loss

import jaxscvi
from jaxscvi import SCANVI, SCVI, core, datasets
from jaxscvi.train.history import Patience

QUIET = {"enable_progress_bar": False}


def fresh(adata):
    """Its runs on all 600 cells share the program of the `model` fixture."""
    return SCVI(adata, batch_key="batch")


def test_the_split_and_its_figures_match_the_getters_and_are_saved(adata, tmp_path):
    model, seen = fresh(adata), []
    watch = [lambda model, epoch, metrics: seen.append((epoch, metrics))]
    sizes = {"train_size": 0.7, "validation_size": 0.2}
    model.train(5, **sizes, check_val_every_n_epoch=2, callbacks=watch, devices=1, **QUIET)
    parts = model.train_indices, model.validation_indices, model.test_indices
    assert list(map(len, parts)) == [420, 120, 60]
    assert sorted(np.concatenate(parts)) == list(range(600))
    assert list(model.history["kl_local_validation"].index) == [1, 3, 4]
    assert [epoch for epoch, _ in seen] == list(range(5))
    last, held_out = seen[-1][1], model.validation_indices
    assert last == {name: table.iloc[-1, 0] for name, table in model.history.items()}
    assert last["elbo_validation"] == pytest.approx(-model.get_elbo(indices=held_out), abs=1)
    error = model.get_reconstruction_error(indices=held_out)["reconstruction_loss"]
    assert last["reconstruction_loss_validation"] == pytest.approx(error, abs=1)
    model.save(tmp_path)
    np.testing.assert_array_equal(SCVI.load(tmp_path).test_indices, model.test_indices)

    # The test cells' counts leave no trace, and a split can be given cell by cell.
    adata.X = sparse.diags_array(1 + np.isin(np.arange(600), parts[2]) * 1.0) @ adata.X
    other = fresh(adata)
    other.train(5, datasplitter_kwargs={"external_indexing": list(parts)}, **QUIET)
    chex.assert_trees_all_equal(other.variables, model.variables)
    other.train(1, **sizes, shuffle_set_split=False, **QUIET)
    assert list(other.validation_indices) == list(range(420, 540))


def test_a_callback_stops_a_run_and_an_error_in_one_keeps_the_model(adata):
    def raising(error):
        def callback(model, epoch, metrics):
            if epoch == 1:
                raise error

        return [callback]

    stopped, pruned = fresh(adata), fresh(adata)
    stopped.train(5, callbacks=raising(StopIteration), **QUIET)
    with pytest.raises(LookupError):
        pruned.train(5, callbacks=raising(LookupError), **QUIET)
    assert (stopped.was_interrupted, pruned.was_interrupted) == (False, True)
    assert len(stopped.history["elbo_train"]) == 2
    assert stopped.get_elbo() == pruned.get_elbo()
    with pytest.raises(KeyError, match="check_val_every_n_epoch"):
        stopped.history["elbo_validation"]


@given(st.lists(st.integers(0, 9), max_size=30), st.integers(1, 4), st.integers(0, 2))
def test_patience_runs_out_after_that_many_checks_without_a_gain(losses, n_checks, start):
    records = [{"loss": x} for x in losses]
    counted = losses[start:]
    expected = (
        start + i
        for i in range(n_checks + 1, len(counted) + 1)
        if min(counted[i - n_checks : i]) >= min(counted[: i - n_checks])
    )
    patience = Patience("loss", n_checks, start=start)
    assert next(patience.runs_out(records), None) == next(expected, None)
    rising = [{"loss": -x} for x in losses]
    assert [*patience._replace(mode="max").runs_out(rising)] == [*patience.runs_out(records)]


def test_plan_kwargs_set_the_rate_the_decay_and_the_length(adata):
    def moved_by_epoch(n_epochs=None, **options):
        model, kernels = fresh(adata), []
        keep = [
            lambda m, *_: kernels.append(
                np.array(m.variables["params"]["decoder"]["rho"]["kernel"])
            )
        ]
        model.train(n_epochs, callbacks=keep, **options, **QUIET)
        return np.abs(np.diff(kernels, axis=0)).max(axis=(1, 2)), kernels[-1]

    usual, kernel = moved_by_epoch()
    assert not moved_by_epoch(3, plan_kwargs={"lr": 0})[0].any()
    # Adam moves a weight by about its rate in a step, of which an epoch has five.
    slow, _ = moved_by_epoch(plan_kwargs={"lr": 1e-3})
    assert 1e-3 < slow.max() < 1e-2 and len(slow) > 3 * len(usual)
    assert (
        np.abs(moved_by_epoch(plan_kwargs={"weight_decay": 30})[1]).mean()
        < np.abs(kernel).mean() / 3
    )
    plateau = {"reduce_lr_on_plateau": True, "lr_scheduler_metric": "elbo_train"}
    plateau |= {"lr_patience": 0, "lr_threshold": 1e6, "lr_factor": 0.01}
    cut, _ = moved_by_epoch(5, plan_kwargs=plateau)
    assert cut[1] < cut[0] / 50
    watch = {"early_stopping_monitor": "elbo_train", "early_stopping_min_delta": 1e6}
    early, _ = moved_by_epoch(early_stopping=True, early_stopping_patience=2, **watch)
    assert len(early) + 1 == 3 + core.recipe.ANNEALING_EPOCHS < len(usual)


def test_the_kl_weight_runs_between_its_ends():
    terms = core.ElboTerms(-5.0, 2.0, 1.0, None, None)
    objective = jaxscvi.train.plan.Plan(
        tuning=jaxscvi.train.tuning.Tuning(min_kl_weight=0.5, max_kl_weight=3)
    ).objective
    assert [objective(None, terms, None, warm_up) for warm_up in (0, 1)] == [7, 12]


def test_new_models_learn_what_their_options_are_for():
    rng = np.random.default_rng(0)
    adata = datasets.simulate(600, 60)
    is_noisy = (adata.obs.cell_type == "type0").to_numpy()
    adata.X = adata.X.toarray()
    adata.X[is_noisy] = rng.poisson(adata.X[is_noisy] * rng.gamma(1, 1, (is_noisy.sum(), 60)))
    adata.obs["run"] = adata.obs.batch.astype(str) + rng.choice(["a", "b"], 600)
    by_label = {"dispersion": "gene-label", "labels_key": "cell_type", "latent_distribution": "ln"}
    by_cell = {"dispersion": "gene-cell", "batch_representation": "embedding", "n_layers": 2}
    for options in (by_label, by_cell | {"deeply_inject_covariates": False}):
        model = SCVI(adata, batch_key="run", gene_likelihood="nb", **options)
        model.train(**QUIET)
        theta = model.get_likelihood_parameters()["dispersions"]
        assert np.median(theta[is_noisy]) < np.median(theta[~is_noisy]) / 2
        if options is by_label:
            np.testing.assert_allclose(model.get_latent_representation().sum(axis=1), 1, 1e-5)
    runs = pd.DataFrame(model.get_batch_representation()).groupby(adata.obs.run.to_numpy()).mean()
    distance = np.linalg.norm(runs - runs.iloc[0], axis=1)
    assert runs.shape == (4, 5) and distance[1] < distance[2:].min() / 2
    assert "covariates_1" not in model.variables["params"]["decoder"]["hidden"]


def test_draws_of_a_population_and_under_other_batches(model):
    rho = model.get_normalized_expression(indices=range(7), n_samples=200)
    draws = model.get_normalized_expression(indices=range(7), n_samples_overall=1400)
    assert (draws.index.value_counts() == 200).all() and draws.iloc[:, 0].nunique() > 1390
    np.testing.assert_allclose(draws.groupby(level=0).mean().loc[rho.index], rho, rtol=0.1)

    expected = model.get_normalized_expression(transform_batch="batch1", library_size="latent")
    counts = model.posterior_predictive_sample(transform_batch="batch1")
    assert np.abs(np.log(counts.mean(axis=0) / expected.mean())).mean() < 0.06
    own = model.get_imputed_means().mean()
    assert np.abs(np.log(counts.mean(axis=0) / own)).mean() > 0.12

    found = model.get_likelihood_parameters(indices=range(7), n_samples=200)["mean"]
    assert found.shape == (200, 7, 100)
    counted = model.get_normalized_expression(None, range(7), None, None, "latent", 200)
    np.testing.assert_allclose(found.mean(axis=0), counted, 1e-4)

    is_marker = (model.adata.var.marker_of == "type0").to_numpy()
    correlation = model.get_feature_correlation_matrix(transform_batch="batch0").to_numpy()
    among = correlation[np.ix_(is_marker, is_marker)]
    assert among.min() > 0.3 > np.median(np.abs(correlation[is_marker][:, ~is_marker]))


def test_importance_draws_follow_the_true_posterior():
    """In one dimension it is known from a grid. The encoder is untrained, so far from it."""
    counts = np.random.default_rng(0).poisson(5, (30, 4)).astype(np.float32)
    config = core.Config(4, n_hidden=4, n_latent=1, library="observed", gene_likelihood="poisson")
    vae, cell, key = core.VAE(config), core.Cells(counts[:1]), jax.random.key(0)
    variables = core.init_variables(vae, key, core.summarise(config, core.Cells(counts)))
    variables["params"]["decoder"]["rho"]["kernel"] *= 30
    variables["params"]["encoder"]["head"]["bias"] += np.array([0.5, 0, 3, 0], np.float32)

    grid = np.linspace(-6, 6, 600)
    means = counts[0].sum() * core.decode(vae, variables, grid[:, None]).rho
    true = special.softmax(stats.poisson.logpmf(counts[0], means).sum(axis=1) - grid**2 / 2)

    def distance(n_candidates):
        z, _ = jax.jit(core.posterior_draws, static_argnums=(0, 4, 5))(
            vae, variables, key, cell, 2000, n_candidates
        )
        return stats.wasserstein_distance(z.ravel(), grid, v_weights=true)

    assert distance(4000) < 0.05 < distance(0) / 5


def test_the_options_of_differential_expression(model):
    obs, var = model.adata.obs, model.adata.var
    groups = {"groupby": "cell_type", "group1": "type0", "group2": "type1"}
    usual = model.differential_expression(**groups).loc[var.index]

    def table(**options):
        return model.differential_expression(**groups | options).loc[var.index]

    pd.testing.assert_frame_equal(table(weights="importance", silent=True, batch_size=9), usual)
    assert "raw_mean1" not in table(all_stats=False)
    assert (table(test_mode="two").proba_de >= usual.proba_de - 1e-6).all()
    assert table(pseudocounts=0.05).lfc_mean.abs().max() < usual.lfc_mean.abs().max() / 1.5
    in_subset = model.adata[(obs.cell_type == "type0") & (obs.batch == "batch0")].X.mean(axis=0)
    np.testing.assert_allclose(table(subset_idx="batch == 'batch0'").raw_mean1, in_subset.A1, 1e-5)

    # The same cells under two batches differ by the batch effect.
    by_batch = model.adata.to_df().groupby(obs.batch, observed=True).sum()
    effect = np.log2(by_batch.iloc[0] / by_batch.iloc[1])
    moved = {"group2": "type0", "batchid1": ["batch0"], "batchid2": ["batch1"]}
    for mode in ("change", "vanilla"):
        found = table(**moved, mode=mode)
        assert np.corrcoef(np.log(found.scale1 / found.scale2), effect)[0, 1] > 0.9

    # Mislabelled cells are outliers.
    mixed = model.adata.copy()
    mixed.obs.loc[obs.index[obs.cell_type == "type2"][:12], "cell_type"] = "type0"
    strays = (var.marker_of == "type2").to_numpy()
    kept, filtered = (table(adata=mixed, filter_outlier_cells=x).raw_mean1 for x in (False, True))
    assert (
        (filtered / usual.raw_mean1)[strays].mean() < 1.05 < (kept / usual.raw_mean1)[strays].mean()
    )


@pytest.fixture(scope="module")
def labeller(model):
    labeller = SCANVI.from_scvi_model(model, "Unknown", "cell_type")
    tuning = {"n_samples_per_label": 10, "plan_kwargs": {"classification_ratio": 100}}
    labeller.train(4, check_val_every_n_epoch=4, **tuning, **QUIET)
    return labeller


@pytest.fixture
def query(adata):
    adata.obs["batch"] = "new"
    return adata


def test_labels_count_alike_and_have_figures_of_their_own(labeller):
    label = labeller.adata.obs.cell_type.cat.codes.to_numpy()
    sizes = np.bincount(label[labeller.train_indices])
    weights = labeller.variables["statistics"]["labels"]["weights"]
    np.testing.assert_allclose(sizes * weights, 2 * sizes.mean(), 1e-5)
    z = labeller.get_latent_representation(indices=(rows := labeller.validation_indices))
    q = np.exp(labeller.vae.apply(labeller.variables, z, method="classify"))
    last = {name: table.iloc[-1, 0] for name, table in labeller.history.items()}
    assert last["validation_accuracy"] == (q.argmax(axis=1) == label[rows]).mean()
    loss = log_loss(label[rows], q / q.sum(axis=1, keepdims=True))
    assert last["validation_classification_loss"] == pytest.approx(loss, 1e-2)


def test_a_query_trains_on_its_labels_only_if_asked(labeller, query, caplog):
    query.obs["cell_type"] = query.obs.cell_type.cat.rename_categories(["type1", "type2", "type0"])
    assert not SCANVI.load_query_data(query, labeller).vae.config.uses_query_labels
    assert "use_labels=True" in caplog.text
    mapped = SCANVI.load_query_data(query, labeller, freeze_classifier=False)
    mapped.train(**QUIET)
    assert (mapped.predict(use_posterior_mean=False) == query.obs.cell_type).mean() > 0.8
    before, after = (flatten_dict(m.variables, sep="/") for m in (labeller, mapped))
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert {name.split("_")[0] for name in changed if "statistics" not in name} == {
        "params/labels/classifier"
    }
    query.obs["cell_type"] = "type9"
    with pytest.raises(ValueError, match="'type9', which the model lacks"):
        SCANVI.load_query_data(query, labeller, use_labels=True)


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ({"unfrozen": True}, "rho_offsets/bias"),
        ({"freeze_expression": False}, "encoder/hidden/dense_0/kernel"),
        ({"freeze_decoder_first_layer": False}, "decoder/hidden/dense_0/kernel"),
        ({"freeze_batchnorm_encoder": False}, "encoder/hidden/batch_norm_0/scale"),
        ({"freeze_batchnorm_decoder": False}, "decoder/hidden/batch_norm_0/scale"),
    ],
)
def test_each_flag_unfreezes_its_weights(model, query, option, expected):
    mapped = SCVI.load_query_data(query, model, **option)
    trained = flatten_dict(mapped.vae.trainable(mapped.variables["params"]), sep="/")
    others = [name for name in trained if not name.startswith("query_")]
    everything = len(jax.tree.leaves(model.variables["params"]))
    assert expected in others and (
        len(others) == everything if "unfrozen" in option else len(others) < 3
    )


@pytest.mark.parametrize("form", [np.asarray, sparse.csc_matrix])
def test_a_prepared_query_is_mapped_as_the_unprepared_one(model, query, form, write):
    query.X = form(query.X.toarray())
    query.var["is_variable"], query.layers["other"] = True, query.X.copy()
    query = query[:, :9:-1].copy()
    as_it_was = SCVI.load_query_data(query.copy(), model)
    SCVI.prepare_query_anndata(query, model)
    assert list(query.var_names) == model.schema.genes and query.layers["other"][:, :10].sum() == 0
    prepared = SCVI.load_query_data(write(query), model)
    assert prepared.schema == as_it_was.schema
    chex.assert_trees_all_equal(prepared.get_cells(query), as_it_was.get_cells())
    joined = anndata.concat([query[:300], query[300:]])[:, ::-1].copy()
    SCVI.prepare_query_anndata(joined, model)
    assert SCVI.load_query_data(joined, model).schema == as_it_was.schema
    joined.obs["batch"] = "batch0"
    assert list(model.get_cells(joined).measured[0]) == [False] * 10 + [True] * 90
    with pytest.raises(ValueError, match="at least half"):
        SCVI.prepare_query_anndata(query[:, :40].copy(), model)
    with pytest.raises(ValueError, match="the new batch 'new'"):
        SCVI.load_query_data(query, model, transfer_batch=False)


def test_antibodies_move_out_of_the_genes(adata):
    adata.var["feature_types"] = ["Antibody Capture"] * 3 + ["Gene Expression"] * 97
    organized = jaxscvi.data.organize_cite_seq_10x(adata, copy=True)
    expected = pd.DataFrame(adata.X[:, :3].toarray(), adata.obs_names, adata.var_names[:3])
    pd.testing.assert_frame_equal(organized.obsm["protein_expression"], expected)
    pd.testing.assert_frame_equal(organized.to_df(), adata[:, 3:].to_df())
