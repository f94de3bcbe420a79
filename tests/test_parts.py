"""Models made of a user's own parts."""

from functools import partial

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from numpyro.infer import Predictive, Trace_ELBO
from parts import DonorPrior, FullCovariance, Protein, importance_weighted
from scipy import special, stats

from jaxscvi import SCANVI, SCVI, core

KEY = jax.random.key(0)
QUIET = {"enable_progress_bar": False}
PROTEIN = Protein("protein", 8)


@pytest.fixture(scope="module")
def cite_seq(simulated):
    """Its proteins show a state, "active", that its RNA does not."""
    adata, rng = simulated.copy(), np.random.default_rng(0)
    adata.obs["active"] = rng.random(600) < 0.5
    levels = rng.lognormal(2, 1, (2, 8))[adata.obs.active.astype(int)]
    adata.obsm["protein"] = pd.DataFrame(rng.poisson(levels), adata.obs_names, list("abcdefgh"))
    model = SCVI(adata, batch_key="batch", modalities=[PROTEIN])
    model.train(**QUIET)
    return model, levels


def fresh(cells, **parts):
    vae = core.VAE(core.Config(cells.counts.shape[1], 2), **parts)
    return vae, core.init_variables(vae, KEY, core.summarise(vae.config, cells))


def test_a_second_assay_is_seen_by_the_encoder_and_scored_by_its_own_likelihood(cite_seq):
    model, levels = cite_seq
    z, active = model.get_latent_representation(), model.adata.obs.active.to_numpy()
    along = z @ (z[active].mean(0) - z[~active].mean(0))
    assert stats.mannwhitneyu(along[active], along[~active]).statistic > 0.99 * np.prod(
        np.bincount(active)
    )
    cells = model.get_cells()
    fitted = core.fitted_distributions(model.vae, model.variables, cells)
    assert (
        np.abs(fitted["protein"].mean - levels).mean()
        < 0.7 * np.abs(cells.extra["protein"] - levels).mean()
    )

    terms, parts = model.vae.apply(model.variables, KEY, cells), model.vae.model_at(model.variables)
    z, library = terms.posterior.sample(KEY)
    rna = model.vae.count_distribution(core.decode(model.vae, model.variables, z, cells), library)
    own = parts.modalities[1].distribution({"z": z}, cells, parts.context(cells, 600, False))
    mu, theta = np.float64(own.mu), np.float64(own.theta)
    expected = stats.nbinom.logpmf(cells.extra["protein"], theta, theta / (theta + mu)).sum(1)
    found = terms.reconstruction - rna.log_prob(cells.counts).sum(1)
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_a_second_assay_is_saved_and_matched_by_name(cite_seq, tmp_path):
    model, _ = cite_seq
    model.save(tmp_path)
    with pytest.raises(ValueError, match=r"for protein.*Protein"):
        SCVI.load(tmp_path)
    loaded, other = SCVI.load(tmp_path, modalities=[PROTEIN]), model.adata.copy()
    other.obsm["protein"] = other.obsm["protein"].iloc[:, ::-1]
    expected = model.get_latent_representation()
    np.testing.assert_array_equal(loaded.get_latent_representation(other), expected)

    table = other.obsm["protein"]
    for wrong, message in (
        (table.iloc[:, 1:], "needs the columns 'a'"),
        (table.to_numpy(), "needs the columns 'a'"),
        (table.set_axis(list("aabcdefg"), axis=1), "needs the columns 'a'"),
        (table.assign(c=np.inf), r"obsm\['protein'\]\['c'\] is infinite in 600"),
    ):
        other.obsm["protein"] = wrong
        with pytest.raises(ValueError, match=message):
            loaded.get_elbo(other)
    del other.obsm["protein"]
    with pytest.raises(ValueError, match="'protein'"):
        loaded.get_elbo(other)


@pytest.mark.usefixtures("optimised")
def test_every_output_and_later_stage_works_with_a_second_assay(cite_seq):
    model, _ = cite_seq
    assert np.isfinite(model.get_novelty()).all()
    assert model.get_marginal_ll(n_mc_samples=20) > model.get_elbo(n_mc_samples=20)
    assert np.isfinite(model.get_elbo(model.prior_predictive_sample(5)))
    table = model.differential_expression(groupby="cell_type", mode="vanilla", group1="type0")
    assert (model.adata.var.marker_of[table.index[:10]] == "type0").all()

    labeller = SCANVI.from_scvi_model(model, "Unknown", "cell_type")
    labeller.train(10, **QUIET)
    query = model.adata[::3].copy()
    query.obs["batch"] = "new"
    mapped = SCANVI.load_query_data(query, labeller)
    mapped.train(3, **QUIET)
    assert np.mean(mapped.predict() == query.obs.cell_type) > 0.9

    cells = model.get_cells()
    wrapped = SCVI.from_core(model.adata, model.vae, model.variables, cells, batch_key="batch")
    assert wrapped.get_elbo() == model.get_elbo()
    reordered = cells._replace(extra={"protein": cells.extra["protein"][:, ::-1]})
    with pytest.raises(ValueError, match="protein in cells differ"):
        SCVI.from_core(model.adata, model.vae, model.variables, reordered, batch_key="batch")


class WithBackground(core.Modality):
    """A number that is a latent of its own, plus noise."""

    def features(self, cells, context):
        return self.observed(cells)[:, None]

    def priors(self, z, cells, context):
        return {"background": dist.Normal(z[:, 0], 1.0)}

    def posteriors(self, q, z, cells, context):
        return {"background": dist.Normal(z[:, 0] + 0.5, 0.8)}

    def distribution(self, draws, cells, context):
        return dist.Normal(draws["background"], 2.0)


def test_a_modalitys_own_latent_and_mask_enter_the_elbo_as_in_numpyro(model):
    cells = model.get_cells(indices=range(50))._replace(
        extra={"y": np.r_[[np.nan] * 9, np.linspace(-1, 3, 41)]}
    )
    vae, variables = fresh(cells, modalities=[WithBackground("y")])
    terms = vae.apply(variables, KEY, cells)
    prior = vae.apply(variables, cells, method="library_prior").base_dist
    of_library = dist.kl_divergence(terms.posterior.library.base_dist, prior)
    of_background = np.log(1 / 0.8) + (0.8**2 + 0.5**2) / 2 - 0.5
    np.testing.assert_allclose(terms.kl_library - of_library, of_background, atol=1e-4)

    program = [partial(f, vae, variables) for f in (core.model, core.guide)]
    theirs = -jax.jit(lambda: Trace_ELBO(2000).loss(KEY, {}, *program, cells))() / 50
    assert core.elbo(vae, variables, KEY, cells, 2000).mean() == pytest.approx(
        float(theirs), abs=0.1
    )
    drawn = Predictive(program[0], num_samples=2)(KEY, cells._replace(counts=None, extra=None))
    assert drawn["y"].shape == drawn["background"].shape == (2, 50)


def test_parts_of_a_wrong_shape_or_name_are_refused(model):
    class Column(WithBackground):
        def distribution(self, draws, cells, context):
            return dist.Normal(draws["background"][:, None])

    class Flat(core.Posterior):
        z = property(lambda self: dist.Normal(self.z_loc, self.z_scale))

    class NoEvent(nn.Module):
        def __call__(self):
            return dist.Normal(jnp.zeros(10))

    cells = model.get_cells()._replace(extra={"y": np.ones(600), "w": np.ones(600)})
    for parts, message in (
        ({"modalities": [Column("y")]}, r"'y' has shape \(1,\), its scores \(1, 1\)"),
        ({"modalities": [WithBackground("other")]}, r"lack \['other'\]"),
        ({"modalities": [WithBackground("x")]}, "its own name"),
        ({"modalities": [WithBackground("y"), WithBackground("w")]}, "'background' needs its own"),
        ({"posterior": Flat}, r"z needs event shape"),
        ({"prior": NoEvent()}, r"event shape \(10,\)"),
    ):
        with pytest.raises(ValueError, match=message):
            fresh(cells, **parts)
    with pytest.raises(ValueError, match="one row per cell"):
        fresh(cells._replace(extra={"y": np.ones(5)}))


def test_a_prior_can_depend_on_the_donor(adata, tmp_path):
    adata.obs["donor"] = adata.obs.cell_type  # Each donor has cells of its own kind.
    options = {"prior": DonorPrior(3), "extra_categorical_keys": ["donor"]}
    model = SCVI(adata, batch_key="batch", **options)
    model.train(**QUIET)
    cells, z = model.get_cells(), model.get_latent_representation()
    centres = model.variables["params"]["prior"]["Embed_0"]["embedding"]
    own = centres[adata.obs.donor.cat.codes.to_numpy()]
    nearest = np.linalg.norm(z[:, None] - centres, axis=2).argmin(axis=1)
    assert np.mean(nearest == cells.extra["donor"]) > 0.95

    terms = model.vae.apply(model.variables, KEY, cells)
    loc, scale = terms.posterior[:2]
    expected = ((scale**2 + (loc - own) ** 2 - 1) / 2 - np.log(scale)).sum(axis=1)
    np.testing.assert_allclose(terms.kl_z, expected, rtol=1e-4)
    _, drawn = core.prior_predictive(model.vae, model.variables, KEY, cells)
    assert np.abs((drawn - own).std(axis=0) - 1).max() < 0.12
    assert (model.prior_predictive_sample(3).obs.donor == "type0").all()
    assert np.isfinite(model.get_novelty()).all()

    model.save(tmp_path)
    loaded = SCVI.load(tmp_path, prior=DonorPrior(3))
    some = adata[adata.obs.donor == "type2"]  # Their code must stay 2.
    np.testing.assert_array_equal(loaded.get_cells(some).extra["donor"], 2)
    assert loaded.get_elbo(adata) == model.get_elbo()
    with pytest.raises(ValueError, match="no weights for a query"):
        SCVI.load_query_data(adata.copy(), model)
    adata.obs["donor"] = "stranger"
    with pytest.raises(ValueError, match="'stranger', new to the model"):
        loaded.get_elbo(adata)


def test_scanvi_refuses_another_prior_in_the_core_too(adata):
    with pytest.raises(ValueError, match="each give z a prior"):
        core.VAE(core.Config(10, n_labels=2), prior=core.StandardNormal(10))
    with pytest.raises(ValueError, match="each give z a prior"):
        SCANVI(adata, labels_key="cell_type", prior=core.StandardNormal(10))


def test_a_posterior_with_a_full_covariance(adata, tmp_path):
    model = SCVI(adata, batch_key="batch", preset="paper", n_latent=3, posterior=FullCovariance())
    model.train(10, **QUIET)
    q = core.encode(model.vae, model.variables, model.get_cells(indices=[0]))
    covariance = np.asarray(q.z_scale[0] @ q.z_scale[0].T)
    assert np.abs(np.tril(q.z_scale[0], -1)).max() > 0.03
    draws = jax.vmap(q.sample)(jax.random.split(KEY, 20_000))[0][:, 0]
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.03 * covariance.max())
    variance = model.get_latent_representation(indices=[0], return_dist=True)[1]
    np.testing.assert_allclose(variance[0], covariance.diagonal(), rtol=1e-3)

    cell, mean = model.get_cells(indices=[0]), np.asarray(q.z_loc[0])
    kl = jax.vmap(lambda key: model.vae.apply(model.variables, key, cell).kl_z)
    expected = (covariance.trace() + mean @ mean - 3 - np.linalg.slogdet(covariance)[1]) / 2
    assert kl(jax.random.split(KEY, 5000)).mean() == pytest.approx(expected, abs=0.08)

    table = model.differential_expression(groupby="cell_type", mode="vanilla", group1="type0")
    assert (adata.var.marker_of[table.index[:10]] == "type0").all()
    model.save(tmp_path)
    assert SCVI.load(tmp_path, adata, posterior=FullCovariance()).get_elbo() == model.get_elbo()


def test_an_importance_weighted_objective_is_the_tighter_bound(adata, paper):
    trained = SCVI(adata, batch_key="batch", preset="paper")
    trained.train(objective=importance_weighted, **QUIET)
    history = trained.history
    assert 0 < history["elbo_train"].iloc[-1, 0] - history["train_loss"].iloc[-1, 0] < 10
    assert trained.get_marginal_ll(n_mc_samples=50) > paper.get_marginal_ll(n_mc_samples=50) - 1
    # It rewards a wider posterior than the ELBO does.
    variances = [m.get_latent_representation(return_dist=True)[1] for m in (trained, paper)]
    assert variances[0].min(axis=1).mean() > variances[1].min(axis=1).mean()


def test_a_log_weight_matches_scipy(paper):
    cells, parts = paper.get_cells(indices=range(9)), paper.vae.model_at(paper.variables)
    q, terms = parts.encode(cells), parts.elbo_terms(KEY, cells)
    z, library = q.sample(KEY)
    prior = paper.vae.apply(paper.variables, cells, method="library_prior")
    expected = terms.reconstruction + stats.norm.logpdf(z).sum(1)
    expected -= stats.norm.logpdf(z, q.z_loc, q.z_scale).sum(1)
    expected += stats.lognorm.logpdf(library, prior.scale, scale=np.exp(prior.loc))
    expected -= stats.lognorm.logpdf(library, q.library_scale, scale=np.exp(q.library_loc))
    np.testing.assert_allclose(parts.log_weight(KEY, q, cells), expected, rtol=1e-5)


def test_penalties_get_the_step_and_keys_of_their_own(paper):
    def added(*penalties):
        state = core.init(paper.vae, KEY, paper.variables, optax.sgd(0.0), penalties=penalties)
        _, info = core.train_epoch(state, paper.get_cells(), np.zeros((50, 8), int))
        return info.loss + info.elbo

    def noise(params, terms, cells, key):
        return jax.random.normal(key)

    np.testing.assert_allclose(added(lambda *_, step: 1.0 * step), np.arange(50), atol=1e-3)
    assert 0.7 < added(noise).std() < 1.3
    assert added(noise, lambda *terms, key: -noise(*terms, key)).std() > 1


@pytest.mark.parametrize("gated", [False, True])
def test_moments_and_zeros_are_those_of_the_users_likelihood(model, gated):
    def likelihood(mu, theta, gate_logits):
        counts = dist.Geometric(1 / (1 + mu))
        return dist.ZeroInflatedDistribution(counts, gate=0.2) if gated else counts

    vae, cells = core.VAE(model.vae.config, likelihood=likelihood), model.get_cells(indices=[0, 1])
    arguments, gate = (vae, model.variables, cells), 0.2 * gated
    parameters = core.likelihood_parameters(*arguments)
    counts = stats.geom(1 / (1 + np.float64(parameters["mean"])), loc=-1)
    mean, factorial = core.count_moments(*arguments)
    np.testing.assert_allclose(mean, (1 - gate) * counts.mean(), rtol=1e-4)
    np.testing.assert_allclose(factorial + mean, (1 - gate) * counts.moment(2), rtol=1e-4)
    zeros = core.zero_probabilities(*arguments)
    np.testing.assert_allclose(zeros["total"], gate + (1 - gate) * counts.pmf(0), rtol=1e-4)
    np.testing.assert_allclose([zeros["gate"], parameters["dropout"]], gate, rtol=1e-6)


def test_the_zinbs_moments_and_zeros_match_scipy(model):
    arguments = (model.vae, model.variables, model.get_cells(indices=[0, 1]))
    mu, theta, gate_logits = (lambda d: map(np.float64, (d.mu, d.theta, d.gate_logits)))(
        core.fitted_distributions(*arguments)["x"]
    )
    counts, gate = stats.nbinom(theta, theta / (theta + mu)), special.expit(gate_logits)
    np.testing.assert_allclose(
        sum(core.count_moments(*arguments)), (1 - gate) * counts.moment(2), 1e-4
    )
    found = core.zero_probabilities(*arguments)["total"]
    np.testing.assert_allclose(found, gate + (1 - gate) * counts.pmf(0), rtol=1e-4)


def test_a_likelihood_that_cannot_answer_says_so(model):
    class Bare(dist.Distribution):
        pass

    for likelihood, function, message in (
        (lambda mu, *_: Bare(mu.shape), core.count_moments, "mean and variance of Bare"),
        (lambda mu, *_: dist.Normal(mu), core.zero_probabilities, "Normal is continuous"),
    ):
        vae = core.VAE(model.vae.config, likelihood=likelihood)
        with pytest.raises(ValueError, match=message):
            function(vae, model.variables, model.get_cells(indices=[0]))


def test_a_swapped_decoders_head_decays_as_the_defaults_does(model):
    class Swapped(nn.Module):
        @nn.compact
        def __call__(self, z, covariates, train):
            hidden = nn.Dense(16, name="rho")(z)  # A name proves nothing.
            bare = self.param("loadings", nn.initializers.ones, (16, 100))
            return nn.Dense(100, name="out")(hidden), hidden @ bare

    def decay(**parts):
        params = jax.tree.map(jnp.ones_like, fresh(model.get_cells(), **parts)[1]["params"])
        optimizer = core.default_optimizer(10, 600, 100)
        no_gradient = jax.tree.map(jnp.zeros_like, params)
        # As under NumPyro, the parameters are part of a larger tree.
        updates, _ = optimizer.update({0: no_gradient}, optimizer.init({0: params}), {0: params})
        return jax.tree.map(lambda x: x.ravel()[0], updates[0]["decoder"])

    default, swapped = decay(), decay(decoder=Swapped())
    head, hidden = default["rho"]["kernel"], default["hidden"]["dense_0"]["kernel"]
    assert hidden == pytest.approx(4 * head) and head < 0
    found = [swapped["out"]["kernel"], swapped["loadings"], swapped["rho"]["kernel"]]
    chex.assert_trees_all_close(found, [head, head, hidden])


def test_a_checkpoint_knows_the_parts_and_the_objective(adata, tmp_path):
    class Wide(nn.Module):
        def __call__(self):
            return dist.Normal(jnp.zeros(10), 3.0).to_event(1)

    options = {"checkpoint_dir": tmp_path, **QUIET}
    SCVI(adata, batch_key="batch").train(2, **options)
    first, second = (
        {"penalties": [lambda p, terms, c, w=w: terms.z @ w], "checkpoint_dir": tmp_path / "own"}
        for w in (np.zeros(20, "f4"), np.ones(20, "f4"))
    )
    SCVI(adata, batch_key="batch").train(2, **first, **QUIET)
    with pytest.raises(ValueError, match="differs in its settings"):
        SCVI(adata, batch_key="batch").train(2, **second, **QUIET)
    for parts, more in (({"prior": Wide()}, {}), ({}, {"objective": importance_weighted})):
        with pytest.raises(ValueError, match=r"differs in its (model and )?settings"):
            SCVI(adata, batch_key="batch", **parts).train(2, **options, **more)


class Gaussian(core.Modality):
    joint: bool = False

    def measured(self, cells):
        return cells.extra["known"]

    def features(self, cells, context):
        return self.observed(cells)

    def distribution(self, draws, cells, context):
        return dist.Normal(draws["z"][:, :4]).to_event(int(self.joint))


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 4)])
def test_a_mask_hides_values_from_the_encoder_and_the_likelihood(model, joint, shape):
    values, known = np.arange(16.0).reshape(4, 4) / 9, np.array([True, False, True, True])
    mask = np.broadcast_to(known, shape[::-1]).T
    cells = model.get_cells(indices=range(4))._replace(extra={"y": values, "known": mask})
    vae, variables = fresh(cells, modalities=[Gaussian("y", joint)])
    altered = cells._replace(extra={"y": np.where(known[:, None], values, 999), "known": mask})
    chex.assert_trees_all_equal(*(vae.apply(variables, KEY, c) for c in (cells, altered)))
    found = (
        vae.model_at(variables).modalities[1].log_likelihood({"z": jnp.zeros((4, 10))}, cells, None)
    )
    np.testing.assert_allclose(found, stats.norm.logpdf(values).sum(1) * known, rtol=1e-5)


def test_nan_in_an_assay_is_not_measured_and_in_a_covariate_is_refused(cite_seq):
    model, _ = cite_seq
    lacking, zeros = model.adata.copy(), model.adata.copy()
    lacking.obsm["protein"] = lacking.obsm["protein"].assign(a=np.nan)
    zeros.obsm["protein"] = zeros.obsm["protein"].assign(a=0)
    assert model.get_elbo(lacking) > model.get_elbo(zeros) + 0.5
    with pytest.raises(ValueError, match="is missing in 600"):
        SCVI(lacking, extra_numeric_keys=["protein"])


def test_a_saved_model_knows_the_settings_of_its_parts(adata, train, tmp_path):
    class Scaled(nn.Module):
        scale: float

        def __call__(self):
            return dist.Normal(jnp.zeros(10), self.scale).to_event(1)

    train(adata, prior=Scaled(2.0)).save(tmp_path)
    with pytest.raises(ValueError, match=r"'prior.scale': 2.0}, not {'prior.scale': 1.0"):
        SCVI.load(tmp_path, prior=Scaled(1.0))


def test_a_loss_keeps_its_own_arguments_and_cannot_move_the_batch_statistics(paper):
    def step(**losses):
        state = core.init(paper.vae, KEY, paper.variables, optax.sgd(0.0), **losses)
        return core.train_step(state, paper.get_cells(indices=range(32)))

    def encoding(model, terms, cells, step=3.0):
        return step

    def meddling(params, terms, cells, model):
        return 0 * model.encode(cells._replace(counts=cells.counts[:, ::-1]), True).z_loc.sum()

    usual, info = step()
    beta = step(objective=partial(core.negative_elbo, kl_weight=50.0))[1]
    np.testing.assert_allclose(beta.loss - info.loss, 49 * info.kl_z, rtol=1e-4)
    after, more = step(penalties=[encoding, meddling])
    np.testing.assert_allclose(more.loss - info.loss, 3, atol=1e-3)
    chex.assert_trees_all_close(after.variables, usual.variables, rtol=1e-5)
    with pytest.raises(ValueError, match=r"not shape \(32, 10\)"):
        step(penalties=[lambda params, terms, cells: terms.z])


@pytest.mark.usefixtures("optimised")
def test_a_posterior_needs_no_variance_and_a_whole_prior_takes_a_query(adata, train, tmp_path):
    class Transformed(core.Posterior):
        @property
        def z(self):
            scale = dist.transforms.AffineTransform(self.z_loc, self.z_scale)
            noise = dist.Laplace(jnp.zeros_like(self.z_loc))
            return dist.TransformedDistribution(noise, scale).to_event(1)

    class Whole(nn.Module):
        def distribution(self, cells):
            return dist.Normal(jnp.zeros(10)).to_event(1)

        def kl(self, key, q, z, cells, train):
            return q.log_prob(z) - self.log_prob(key, z, cells), 0.0

        def log_prob(self, key, z, cells):
            return self.distribution(cells).log_prob(z)

        def sample(self, key, n_cells, cells):
            return jax.random.normal(key, (n_cells, 10))

    model = train(adata, posterior=Transformed, prior=Whole())
    assert {found.topic: found.ok for found in model.report(tmp_path / "a")}["Dimensions"] is None
    before, query = model.get_latent_representation(), adata[:99].copy()
    query.obs["batch"] = "new"
    mapped = SCVI.load_query_data(query, model)
    mapped.train(1, **QUIET)
    np.testing.assert_array_equal(mapped.get_latent_representation(adata), before)


def test_parts_given_in_the_wrong_way_are_named(adata):
    for parts, message in (
        ({"modalities": PROTEIN}, "list of instances"),
        ({"modalities": [Protein]}, "list of instances"),
        ({"prior": dist.Normal()}, "Flax module that returns"),
    ):
        with pytest.raises(TypeError, match=message):
            SCVI(adata, **parts)
    with pytest.raises(KeyError, match=r"extra_.*_keys"):
        SCVI(adata, prior=DonorPrior(3)).train(1, **QUIET)
    with pytest.raises(TypeError, match=r"Training does not call \{'z_prior'\}"):
        type("Own", (core.VAE,), {"z_prior": lambda self: None})


def test_errors_name_the_class_that_was_called(adata, model, tmp_path):
    class Mine(SCVI):
        pass

    model.save(tmp_path)
    scanvi = SCANVI(adata, labels_key="cell_type")
    for call, error, message in (
        (lambda: SCANVI(adata, n_latnet=3), TypeError, "argument of SCANVI: .*'n_latent'"),
        (lambda: SCANVI(adata, use_library="no"), TypeError, "use_library of SCANVI must"),
        (lambda: SCANVI.setup_anndata(adata, "a", "b", batch=1), TypeError, "SCANVI.setup_anndata"),
        (lambda: scanvi.train(max_epoch=1), TypeError, "argument of SCANVI.train:"),
        (lambda: scanvi.train(1, 2), TypeError, "SCANVI.train: too many positional"),
        (scanvi.get_elbo, RuntimeError, "This SCANVI is not trained"),
        (lambda: SCANVI.load(tmp_path), ValueError, "SCANVI cannot open this SCVI model"),
        (lambda: Mine.load(tmp_path).get_elbo(), ValueError, "This Mine has no data"),
        (lambda: Mine.load(tmp_path).save(), TypeError, "Mine.save: missing"),
    ):
        with pytest.raises(error, match=message):
            call()
