import subprocess
import sys

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from jax.test_util import check_grads
from scipy import special, stats

from jaxscvi import SCVI, core
from jaxscvi.compiler import hashed_noise

KEY = jax.random.key(0)


def fresh_state(model, optimizer, **options):
    return core.init(model.vae, KEY, model.variables, optimizer, **options)


def test_importing_the_core_loads_neither_pandas_nor_anndata():
    code = "import sys, jaxscvi.core; print({'pandas', 'anndata'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_elbo_terms_match_scipy(paper):
    cells = paper.get_cells(indices=range(20))
    terms = paper.vae.apply(paper.variables, KEY, cells)
    q = jax.tree.map(np.float64, terms.posterior)
    z, library = terms.posterior.sample(KEY)
    rho, theta, gate = map(np.float64, core.decode(paper.vae, paper.variables, z, cells))
    np.testing.assert_allclose(rho.sum(1), 1, rtol=1e-5)

    count = stats.nbinom.pmf(
        cells.counts, theta, theta / (theta + np.float64(library)[:, None] * rho)
    )
    mass = special.expit(gate) * (cells.counts == 0) + special.expit(-gate) * count
    np.testing.assert_allclose(terms.reconstruction, np.log(mass).sum(1), rtol=1e-4)

    def kl(loc, scale, prior_loc, prior_scale):
        return (
            np.log(prior_scale / scale)
            + (scale**2 + (loc - prior_loc) ** 2) / (2 * prior_scale**2)
            - 0.5
        )

    np.testing.assert_allclose(terms.kl_z, kl(q.z_loc, q.z_scale, 0, 1).sum(1), rtol=1e-4)
    everyone = paper.get_cells()
    totals = [np.log(everyone.counts[everyone.batch == b].sum(1)) for b in cells.batch]
    expected = kl(
        q.library_loc, q.library_scale, *np.array([(t.mean(), t.std()) for t in totals]).T
    )
    np.testing.assert_allclose(terms.kl_library, expected, rtol=1e-3)


def test_marginal_likelihood_matches_quadrature(adata, train):
    model = train(adata, n_latent=1, contrast_weight=0, use_observed_lib_size=True)
    cell, z = model.get_cells(indices=[0]), np.linspace(-8, 8, 2001)
    copies = cell.take(np.zeros(len(z), int))
    decoded = core.decode(model.vae, model.variables, z[:, None], copies)
    joint = (
        model.vae.count_distribution(decoded, copies.counts.sum(1)).log_prob(copies.counts).sum(1)
    )
    prior = model.vae.apply(model.variables, method="z_prior")
    normals = prior.component_distribution.base_dist
    density = stats.norm.pdf(z[:, None], normals.loc[:, 0], normals.scale[:, 0])
    density = density @ np.asarray(prior.mixing_distribution.probs)
    expected = special.logsumexp(joint, b=density * (z[1] - z[0]))
    found = core.marginal_log_likelihood(model.vae, model.variables, KEY, cell, 5000)
    assert found[0] == pytest.approx(expected, abs=0.1)
    assert core.elbo(model.vae, model.variables, KEY, cell, 2000)[0] < expected


def test_the_epoch_loop_is_the_step_and_the_step_traces_once(model):
    cells, order = model.get_cells(), np.arange(96).reshape(3, 32)
    state = start = fresh_state(model, optax.sgd(1e-3))
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(core.train_step.__wrapped__, n=1))
    losses = []
    for rows in order:
        state, info = step(state, cells.take(rows))
        losses.append(info.loss)
    looped, infos = core.train_epoch(start, cells, order)
    chex.assert_trees_all_equal_shapes_and_dtypes(start.variables, looped.variables)
    chex.assert_trees_all_close(looped.variables, state.variables, atol=1e-4)
    np.testing.assert_allclose(infos.loss, losses, rtol=1e-5)


def test_kl_warm_up_and_penalties_enter_the_loss_but_not_the_elbo(paper):
    state = fresh_state(paper, optax.sgd(0.0), kl_warmup_steps=4, penalties=[lambda *_: 7.0])
    _, info = core.train_epoch(state, paper.get_cells(), np.arange(160).reshape(5, 32))
    weight = (info.loss - 7 + info.reconstruction - info.kl_library) / info.kl_z
    np.testing.assert_allclose(weight, [0.25, 0.5, 0.75, 1, 1], atol=1e-3)
    np.testing.assert_allclose(
        info.elbo, info.reconstruction - info.kl_z - info.kl_library, rtol=1e-5
    )


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_and_the_loop_lower_for_accelerators(model, platform):
    state, cells = fresh_state(model, core.default_optimizer(10, 600, 100)), model.get_cells()
    for function, arguments in (
        (core.train_step, ()),
        (core.train_epoch, (np.zeros((2, 8), int),)),
    ):
        exported = jax.export.export(function, platforms=[platform])(state, cells, *arguments)
        assert exported.platforms == (platform,)
        assert "callback" not in exported.mlir_module()


def test_training_works_in_float64(model):
    with jax.enable_x64():
        cells = model.get_cells()
        state, info = core.train_epoch(
            fresh_state(model, optax.adam(1e-3)), cells, np.arange(64).reshape(2, 32)
        )
        assert np.isfinite(info.loss).all()
        assert core.elbo(model.vae, state.variables, KEY, cells).dtype == np.float64


def test_bayes_factors_match_a_direct_simulation(model):
    cells, rng = model.get_cells(), np.random.default_rng(0)
    in_a = (model.adata.obs.cell_type == "type0").to_numpy()
    groups = [
        (core.encode(model.vae, model.variables, c), c)
        for c in (cells.take(in_a), cells.take(~in_a))
    ]

    def simulate(posterior, n=20_000):
        rows = rng.integers(len(posterior.z_loc), size=n)
        z = rng.normal(posterior.z_loc[rows], posterior.z_scale[rows])
        under = [
            core.decode(model.vae, model.variables, z, core.Cells(batch=np.full(n, b))).rho
            for b in (0, 1)
        ]
        return np.average(under, axis=0, weights=np.bincount(cells.batch))

    rho_a, rho_b = (simulate(posterior) for posterior, _ in groups)
    found = core.bayes_factors(model.vae, model.variables, KEY, *groups, n_pairs=20_001)
    np.testing.assert_allclose(found.probability, (rho_a > rho_b).mean(0), atol=0.02)
    np.testing.assert_allclose(found.mean_a, rho_a.mean(0), rtol=0.03)
    np.testing.assert_allclose(special.expit(found.log_odds), found.probability, atol=1e-5)


def test_missing_fields_are_refused_and_unknown_codes_are_not_plausible(model):
    cells = model.get_cells(indices=[0, 1])
    with pytest.raises(ValueError, match=r"Cells.batch of shape \(2,\)"):
        core.encode(model.vae, model.variables, core.Cells(cells.counts))
    with pytest.raises(ValueError, match=r"Cells.counts of shape \(2, 100\)"):
        core.encode(model.vae, model.variables, cells._replace(counts=cells.counts[:, :1]))
    elbo = core.elbo(model.vae, model.variables, KEY, cells._replace(batch=np.array([0, 2])))
    assert np.isnan(elbo).tolist() == [False, True]


def test_dropout_masks_are_independent_across_cells_genes_and_keys():
    masks = np.stack(
        [hashed_noise.dropout(key, jnp.ones((128, 512)), 0.25) for key in jax.random.split(KEY, 8)]
    )
    assert masks.mean() == pytest.approx(1, abs=0.005)
    assert (masks == 0).mean() == pytest.approx(0.25, abs=0.005)
    for axis in range(3):
        assert abs(np.corrcoef(masks.ravel(), np.roll(masks, 1, axis).ravel())[0, 1]) < 0.01


def test_mmd_is_the_weighted_discrepancy_of_each_batch_from_the_pool():
    rng = np.random.default_rng(0)
    batch = np.repeat([0, 1], 1000)

    def penalty(shift):
        terms = core.ElboTerms(*[None] * 4, z=rng.normal(shift * batch)[:, None])
        return core.MMD(weight=1, bandwidth=1)(None, terms, core.Cells(batch=batch))

    # Unit normals 2 apart have MMD^2 = 2 (1 - exp(-4 / 6)) / sqrt(3); the pool is half-way.
    assert penalty(2) == pytest.approx((1 - np.exp(-4 / 6)) / (2 * np.sqrt(3)), rel=0.1)
    assert abs(penalty(0)) < 2e-3


def test_mmd_pulls_batches_together(adata):
    adata.obs["batch"] = (adata.obs.cell_type == "type0") ^ (np.arange(600) % 5 == 0)

    def gap(**options):
        model = SCVI(adata, batch_key="batch", preset="paper")
        model.train(30, enable_progress_bar=False, **options)
        z = model.get_latent_representation()
        return np.linalg.norm(z[adata.obs.batch].mean(0) - z[~adata.obs.batch].mean(0))

    assert gap(penalties=[core.MMD(1000)]) < 0.5 * gap()


class LinearEncoder(nn.Module):
    @nn.compact
    def __call__(self, features, covariates, train):
        return nn.Dense(11)(features), nn.Dense(11, kernel_init=nn.initializers.zeros)(features)


class LinearDecoder(nn.Module):
    @nn.compact
    def __call__(self, z, covariates, train):
        return nn.Dense(100, name="loadings")(z), 0.0


class HeavyTails(nn.Module):
    def __call__(self):
        return dist.StudentT(4, jnp.zeros(10)).to_event(1)


def geometric(mu, theta, gate_logits):
    return dist.Geometric(1 / (1 + mu))


def test_every_part_swaps_and_a_saved_model_asks_for_them(adata, train, tmp_path):
    parts = {
        "encoder": LinearEncoder(),
        "decoder": LinearDecoder(),
        "prior": HeavyTails(),
        "likelihood": geometric,
    }
    model = train(adata, **parts)
    assert model.variables["params"]["decoder"]["loadings"]["kernel"].shape == (10, 100)
    cells = model.get_cells(indices=range(5))
    terms = model.vae.apply(model.variables, KEY, cells)
    z, library = terms.posterior.sample(KEY)
    mu = library[:, None] * core.decode(model.vae, model.variables, z, cells).rho
    np.testing.assert_allclose(
        terms.reconstruction, stats.geom.logpmf(cells.counts + 1, 1 / (1 + mu)).sum(1), rtol=1e-4
    )
    np.testing.assert_allclose(
        terms.kl_z, terms.posterior.z.log_prob(z) - stats.t.logpdf(z, 4).sum(1), atol=1e-3
    )

    model.save(tmp_path)
    with pytest.raises(ValueError, match="LinearEncoder"):
        SCVI.load(tmp_path)
    assert SCVI.load(tmp_path, adata, **parts).get_elbo() == model.get_elbo()


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_the_default_schedule_grows_slowly_and_always_has_enough_steps(platform):
    sizes = np.unique(np.logspace(2, 7, 60).astype(int))
    epochs = np.array([core.default_epochs(n, 0.9) for n in sizes])
    steps = epochs * sizes / [core.default_batch_size(n, platform) for n in sizes]
    assert (np.diff(epochs) <= 0).all()
    assert steps.min() > 250
    assert core.default_epochs(600, 0.05) < core.default_epochs(600, 0.4) < epochs[0]
    assert steps[sizes > 8000].min() > 400


@pytest.mark.parametrize("n_genes", [1, 7, 9, 100])
def test_rho_is_the_softmax_wherever_a_huge_logit_lies(n_genes):
    class Spike(nn.Module):
        def __call__(self, z, covariates, train):
            return 500 * jnp.eye(len(z), n_genes) - 200, 0.0

    vae = core.VAE(core.Config(n_genes), decoder=Spike())
    cells = core.Cells(np.ones((n_genes, n_genes)))
    variables = core.init_variables(vae, KEY, core.summarise(vae.config, cells))
    rho = core.decode(vae, variables, np.zeros((n_genes, 10)), cells).rho
    np.testing.assert_array_equal(rho, np.eye(n_genes))


def test_the_gradient_of_the_elbo_matches_finite_differences(model):
    cells = model.get_cells(indices=range(0, 600, 30))
    with jax.enable_x64():
        variables = jax.tree.map(np.float64, model.variables)

        @jax.jit
        def elbo(params):
            return model.vae.apply({**variables, "params": params}, KEY, cells).elbo.mean()

        check_grads(elbo, (variables["params"],), order=1, eps=1e-7, rtol=1e-5)


def test_a_negative_count_gives_nan_rather_than_an_embedding(model):
    cells = model.get_cells(indices=[0, 1])
    cells.counts[0, 0] = -5
    z = core.encode(model.vae, model.variables, cells).z_loc
    assert np.isnan(z[0]).all() and np.isfinite(z[1]).all()
