import runpy
from functools import partial
from pathlib import Path

import jax
import numpy as np
import numpyro
import optax
import pytest
from numpyro import handlers
from numpyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO, log_likelihood

from jaxscvi import SCANVI, SCVI, core

KEY = jax.random.key(0)
EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"


@pytest.fixture
def program(model):
    return [partial(f, model.vae, model.variables) for f in (core.model, core.guide)]


@pytest.mark.parametrize("subsample", [None, 200])
def test_numpyros_elbo_agrees_with_the_cores(model, program, subsample):
    cells = model.get_cells()
    estimate = jax.jit(lambda key: -TraceMeanField_ELBO().loss(key, {}, *program, cells, subsample))
    theirs = np.array([estimate(key) for key in jax.random.split(KEY, 200)]) / 600
    ours = core.elbo(model.vae, model.variables, KEY, cells, n_samples=200).mean()
    error = theirs.std() * np.sqrt(2 / 200)
    assert error < 0.2
    assert abs(theirs.mean() - ours) < 4 * error


def test_predictive_draws_from_the_prior_and_the_posterior(model, program):
    cells = model.get_cells()
    blank = cells._replace(counts=None)
    prior = Predictive(program[0], num_samples=3)(KEY, blank)
    assert {k: v.shape for k, v in prior.items()} == {
        "z": (3, 600, 20),
        "library": (3, 600),
        "x": (3, 600, 100),
    }
    latents = Predictive(program[1], num_samples=3)(KEY, cells)
    drawn = Predictive(program[0], latents)(KEY, blank)["x"]
    assert np.corrcoef(drawn.sum((0, 2)), cells.counts.sum(1))[0, 1] > 0.95


def test_log_likelihood_is_the_reconstruction_term(model, program):
    cells = model.get_cells()
    terms = model.vae.apply(model.variables, KEY, cells)
    z, library = terms.posterior.sample(KEY)
    found = log_likelihood(program[0], {"z": z[None], "library": library[None]}, cells)["x"]
    np.testing.assert_allclose(found[0], terms.reconstruction, rtol=1e-5)


def test_condition_scope_and_render(model, program):
    cells = model.get_cells(indices=range(4))
    fixed = handlers.condition(program[0], {"z": np.ones((4, 20))})
    sites = handlers.trace(handlers.seed(handlers.scope(fixed, "rna"), 0)).get_trace(cells)
    assert set(sites) == {"rna/scvi_params", "rna/cells", "rna/z", "rna/library", "rna/x"}
    np.testing.assert_array_equal(sites["rna/z"]["value"], 1)
    drawing = numpyro.render_model(program[0], (cells,)).source
    assert "z -> x" in drawing and "library -> x" in drawing


def test_parameters_go_to_numpyro_and_back(adata, train):
    model = train(adata)
    before, cells = model.get_elbo(), model.get_cells()
    svi = SVI(
        core.model,
        core.guide,
        optax.adam(1e-3),
        TraceMeanField_ELBO(),
        vae=model.vae,
        variables=model.variables,
    )
    params = svi.run(KEY, 300, cells=cells, plate=128, progress_bar=False).params["scvi_params"]
    with pytest.raises(ValueError, match="not the parameters alone"):
        model.variables = params
    model.variables = {**model.variables, "params": params}
    assert model.get_elbo() > before + 1
    model.train(5, enable_progress_bar=False)
    assert model.get_elbo() > before + 1


def test_from_core_learns_the_callers_own_codes_and_scales(adata):
    adata.obs["age"] = np.linspace(20, 80, 600)
    batch, age = 1 - adata.obs.batch.cat.codes.to_numpy(), adata.obs[["age"]].to_numpy() / 100
    cells = core.Cells(adata.X.toarray(), batch, continuous=age)
    vae = core.VAE(core.Config(100, 2, n_continuous=1, encode_covariates=True))
    variables = core.init_variables(vae, KEY, core.summarise(vae.config, cells))
    keys = {"batch_key": "batch", "continuous_covariate_keys": ["age"]}
    wrapped = SCVI.from_core(adata, vae, variables, cells, **keys)
    np.testing.assert_allclose(
        wrapped.get_latent_representation(), core.encode(vae, variables, cells).z_loc, atol=1e-4
    )
    assert len(wrapped.differential_expression(groupby="cell_type")) == 300

    with pytest.raises(ValueError, match="one to one"):
        SCVI.from_core(adata, vae, variables, cells._replace(batch=batch[::-1]), **keys)
    with pytest.raises(ValueError, match="order the same"):
        SCVI.from_core(adata[:, ::-1], vae, variables, cells, **keys)
    with pytest.raises(ValueError, match="n_batches"):
        SCVI.from_core(adata, vae, variables, cells)


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        ("own_loop", lambda v: v["accuracy"] > 0.95),
        ("many_seeds", lambda v: 0 < v["elbos"].std() < 1),
        ("joint_regression", lambda v: v["correlation"] > 0.9),
        (
            "nuts_on_z",
            lambda v: (
                abs(v["draws"].mean(0) - v["encoded"].z_loc[0]) < 2 * v["draws"].std(0)
            ).all(),
        ),
        ("mixture_prior", lambda v: 2.5 < np.exp(v["rise"]) < 5),
    ],
)
def test_example(name, holds):
    assert holds(runpy.run_path(str(EXAMPLES / f"{name}.py")))


def test_scanvis_elbo_agrees_with_the_cores(model):
    scanvi = SCANVI.from_scvi_model(model, "Unknown", "cell_type")
    vae, variables = scanvi.vae, scanvi.contents.variables
    cells = model.get_cells()._replace(label=np.resize([0, -1, 2, -1], 600))
    program = [partial(f, vae, variables) for f in (core.model, core.guide)]
    estimate = jax.jit(lambda key: -Trace_ELBO().loss(key, {}, *program, cells))
    theirs = np.array([estimate(key) for key in jax.random.split(KEY, 200)]) / 600
    ours = core.elbo(vae, variables, KEY, cells, n_samples=200).mean()
    assert ours == pytest.approx(theirs.mean(), abs=0.1)
