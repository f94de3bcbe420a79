import chex
import jax
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from scipy import special, stats
from sklearn.naive_bayes import MultinomialNB

from jaxscvi import SCANVI, SCVI, core, datasets, metrics
from jaxscvi.compiler.programs import Program

QUIET = {"enable_progress_bar": False}


@pytest.fixture(scope="module")
def everything():
    return datasets.simulate(1500, 150, n_types=4, n_batches=3)


@pytest.fixture(scope="module")
def reference(everything):
    """It lacks type3, has few cells of type2, and labels one cell in three."""
    obs, rng = everything.obs, np.random.default_rng(0)
    rare = (obs.cell_type == "type2") & (rng.random(len(obs)) > 0.12)
    cells = everything[(obs.batch != "batch2") & (obs.cell_type != "type3") & ~rare].copy()
    cells.obs["label"] = np.where(np.arange(len(cells)) % 3, "Unknown", cells.obs.cell_type)
    return cells


@pytest.fixture
def query(everything):
    return everything[everything.obs.batch == "batch2"].copy()


@pytest.fixture(scope="module")
def scvi(reference):
    model = SCVI(reference, batch_key="batch")
    model.train(**QUIET)
    return model


@pytest.fixture(scope="module")
def scanvi(scvi):
    model = SCANVI.from_scvi_model(scvi, "Unknown", "label")
    model.train(**QUIET)
    return model


@pytest.fixture(scope="module")
def mapped(everything, scanvi):
    model = SCANVI.load_query_data(everything[everything.obs.batch == "batch2"].copy(), scanvi)
    model.train(**QUIET)
    return model


def recalls(predicted, truth):
    return (truth == predicted).groupby(truth, observed=True).mean()


def test_unlabelled_cells_get_their_type_even_a_rare_one(reference, scvi, scanvi):
    SCANVI.setup_anndata(copy := reference.copy(), "label", "Unknown", batch_key="batch")
    from_scratch = SCANVI(copy)
    from_scratch.train(**QUIET)
    for model in (scanvi, from_scratch):
        assert recalls(model.predict(), reference.obs.cell_type).min() > 0.85
    soft = scanvi.predict(indices=[4, 2], soft=True)
    assert list(soft.columns) == ["type0", "type1", "type2"]
    assert list(soft.index) == list(reference.obs_names[[4, 2]])
    np.testing.assert_allclose(soft.sum(axis=1), 1, rtol=1e-5)
    assert "labels" not in scvi.variables["params"]


def test_the_bound_and_the_estimate_of_the_prior_agree_with_brute_force():
    config = core.Config(5, n_latent=1, n_hidden=8, n_labels=3, use_batch_norm="none")
    vae, key = core.VAE(config), jax.random.key(0)
    cells = core.Cells(np.ones((3, 5)), label=np.arange(3))
    variables = core.init_variables(vae, key, core.summarise(config, cells))
    variables["params"] = jax.tree.map(lambda p: 2 * p, variables["params"])
    z, keys = np.array([[-1.0], [0.0], [0.7]], np.float32), jax.random.split(key, 20_000)

    def over_keys(method):
        return Program(jax.vmap(lambda key: vae.apply(variables, key, method=method)))(keys)

    draws = vae.apply(variables, key, 400_000, method="sample_prior")[:, 0]
    density = np.log(stats.gaussian_kde(draws, 0.03)(z[:, 0]))
    estimates = over_keys(lambda vae, key: vae.log_prior(key, z))
    np.testing.assert_allclose(
        special.logsumexp(estimates, 0) - np.log(len(keys)), density, atol=0.05
    )

    def bound(label):
        q, cells = dist.Normal(z, 1).to_event(1), core.Cells(label=label)
        kl = over_keys(lambda vae, key: vae.model.prior.kl(key, q, z, cells, False)[0])
        return -np.float64(kl).mean(0) - stats.norm.entropy()

    unlabelled, labelled = bound(None), [bound(np.full(3, y)) for y in range(3)]
    log_q = vae.apply(variables, z, method="classify").T
    np.testing.assert_allclose(
        unlabelled, (np.exp(log_q) * (np.array(labelled) - log_q)).sum(0), rtol=1e-4
    )
    assert (unlabelled < density).all()


def test_scanvi_has_the_outputs_of_scvi_and_saves(mapped, query, tmp_path):
    assert mapped.get_elbo() < mapped.get_marginal_ll(n_mc_samples=30)
    assert mapped.prior_predictive_sample(5).shape == (5, 150)
    table = mapped.differential_expression(groupby="cell_type", group1="type1")
    assert set(query.var.marker_of[table.index[:10]]) == {"type1"}
    mapped.save(tmp_path)
    np.testing.assert_array_equal(
        SCANVI.load(tmp_path).predict(query, soft=True), mapped.predict(soft=True)
    )


def test_a_query_is_labelled_and_a_type_that_the_reference_lacks_stands_out(mapped, query):
    truth = query.obs.cell_type
    assert recalls(mapped.predict(), truth).drop("type3").min() > 0.85
    unlike = (mapped.get_novelty() > 0).groupby(truth, observed=True).mean()
    assert unlike["type3"] > 0.6
    assert unlike.drop("type3").max() < 0.15


def test_a_shallow_batch_of_the_reference_is_left_to_the_classifier():
    adata = datasets.simulate()
    is_deep = (adata.obs.batch == "batch0").to_numpy() | (np.arange(600) % 3 == 0)
    adata.obs["batch"], rng = np.where(is_deep, "deep", "shallow"), np.random.default_rng(0)
    gains = np.where(is_deep[:, None], 100 * rng.lognormal(0, 2, 100), 1)
    adata.X = rng.poisson(adata.X.toarray() * gains).astype("f4")
    model = SCANVI(adata, batch_key="batch", labels_key="cell_type")
    model.train(**QUIET)
    assert (model.predict() == adata.obs.cell_type)[~is_deep].mean() > 0.97

    swapped = adata.copy()
    swapped.obs["cell_type"] = adata.obs.cell_type.map(
        {"type0": "type1", "type1": "type0", "type2": "type2"}
    )
    model.adata = swapped
    model.train(**QUIET)
    assert (
        model.predict(soft=True)["type0"][is_deep & (adata.obs.cell_type == "type1")].mean() > 0.8
    )
    with pytest.raises(ValueError, match="no n_components"):
        SCANVI(adata, labels_key="cell_type", n_components=8)


def test_a_very_shallow_query_is_labelled_as_well_as_by_naive_bayes(mapped, reference, query):
    query = query[query.obs.cell_type != "type3"].copy()
    query.X = np.random.default_rng(0).binomial(query.X.toarray().astype(int), 0.02)
    query = query[query.X.sum(axis=1) > 0].copy()
    labelled = reference[reference.obs.label != "Unknown"]
    plain = MultinomialNB().fit(labelled.X, labelled.obs.label).score(query.X, query.obs.cell_type)
    cells = core.Cells(query.X, batch=np.full(len(query), 2))
    found = np.asarray(core.label_probabilities(mapped.vae, mapped.variables, cells))
    accuracy = (np.array(mapped.schema.labels)[found.argmax(axis=1)] == query.obs.cell_type).mean()
    assert accuracy > plain - 0.03
    assert found.max(axis=1).mean() == pytest.approx(accuracy, abs=0.1)
    np.testing.assert_allclose(found.sum(axis=1), 1, rtol=1e-5)


def test_a_cell_with_no_counts_gets_no_label(mapped, query):
    query.X = query.X.toarray() * (np.arange(len(query)) > 0)[:, None]
    assert list(mapped.predict(query) == "Unknown") == [True] + [False] * (len(query) - 1)
    np.testing.assert_allclose(mapped.predict(query, soft=True).iloc[0], 1 / 3)


@pytest.mark.usefixtures("optimised")
def test_the_reference_does_not_move_by_a_bit_even_under_weight_decay(scanvi, reference, query):
    model = SCANVI.load_query_data(query, scanvi)
    model.train(3, optimizer=optax.adamw(0.01, weight_decay=1.0), **QUIET)
    params = dict(model.variables["params"])
    assert np.abs(params.pop("query_0")["shift"]["kernel"]).max() > 0
    chex.assert_trees_all_equal(params, scanvi.variables["params"])
    chex.assert_trees_all_equal(model.variables["batch_stats"], scanvi.variables["batch_stats"])
    np.testing.assert_array_equal(
        model.get_latent_representation(reference), scanvi.get_latent_representation()
    )


@pytest.mark.usefixtures("optimised")
def test_mapping_mixes_the_query_in_and_a_second_query_leaves_the_first_alone(
    scvi, reference, query, tmp_path
):
    scvi.save(tmp_path)
    query = query[query.obs.cell_type.isin(["type0", "type1"])].copy()
    rng = np.random.default_rng(0)
    query.X = rng.binomial(query.X.toarray().astype(int), rng.uniform(0.1, 1, 150))
    model = SCVI.load_query_data(query, tmp_path)

    def mixing():
        z = np.vstack([scvi.get_latent_representation(), model.get_latent_representation()])
        return metrics.batch_mixing_entropy(z, np.arange(len(z)) < len(reference), n_cells=None)

    with pytest.raises(RuntimeError, match=r"not trained yet.*train\(\)"):
        mixing()
    model.is_trained = True
    before = mixing()
    model.train(**QUIET)
    assert mixing() > before + 0.05

    second = query.copy()
    second.obs["batch"] = "later"
    chained = SCVI.load_query_data(second, model)
    chained.train(2, **QUIET)
    np.testing.assert_array_equal(
        chained.get_latent_representation(query), model.get_latent_representation()
    )


def test_a_query_with_an_unknown_label(scanvi, query, caplog):
    query.obs["label"] = query.obs.cell_type
    assert SCANVI.load_query_data(query, scanvi).schema.labels == scanvi.schema.labels
    assert "lacks the query's label(s) 'type3'" in caplog.text


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["Unknown", None], "no labelled cell"),
        (["Unknown", "B"], "only one label, 'B'"),
        (["unknown", "B", "T"], "Spell them the same"),
    ],
)
def test_labels_that_cannot_be_learned(adata, labels, message):
    adata.obs["label"] = np.resize(np.array(labels, object), 600)
    with pytest.raises(ValueError, match=message):
        SCANVI(adata, labels_key="label")


def test_missing_labels_count_as_unlabelled(adata, caplog):
    adata.obs["label"] = np.resize([2, np.nan, -1, 1], 600)
    model = SCANVI(adata, labels_key="label", unlabeled_category=-1)
    assert "missing in 150 cell(s)" in caplog.text
    assert list(model._training_data().covariates.label[:4]) == [1, -1, -1, 0]


def test_scanvi_gives_nothing_before_it_is_trained(scvi):
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        SCANVI.from_scvi_model(scvi, "Unknown", "label").predict()
    with pytest.raises(ValueError, match="needs labels_key"):
        SCANVI.from_scvi_model(scvi, "Unknown")


def test_a_cell_far_from_the_reference_has_a_finite_loss(model):
    variables, cells = jax.tree.map(np.array, model.variables), model.get_cells(indices=range(8))
    variables["params"]["rho_offsets"]["bias"][:50] = -200
    value, gradient = jax.jit(
        jax.value_and_grad(
            lambda variables: core.elbo(model.vae, variables, jax.random.key(0), cells).sum()
        )
    )(variables)
    chex.assert_tree_all_finite((value, gradient["params"]))
