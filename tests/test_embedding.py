"""The default embedding: its prior, its contrast, its presets, and the length of its run."""

import os
from pathlib import Path
from types import SimpleNamespace

import anndata
import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from scipy.spatial.distance import cdist, pdist
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import NearestNeighbors

from jaxscvi import SCVI, core, datasets
from jaxscvi.core import recipe
from jaxscvi.report import findings
from jaxscvi.train.checkpoint import Checkpoints

KEY, QUIET = jax.random.key(0), {"enable_progress_bar": False}


def test_the_mixture_and_the_kl_term_match_scipy(model):
    terms = model.vae.apply(model.variables, KEY, model.get_cells(indices=range(20)))
    prior, q = model.vae.apply(model.variables, method="z_prior"), terms.posterior
    normals = prior.component_distribution.base_dist
    by_component = stats.norm.logpdf(terms.z[:, None], normals.loc, normals.scale).sum(axis=2)
    log_prior = special.logsumexp(by_component, axis=1, b=prior.mixing_distribution.probs)
    log_posterior = stats.norm.logpdf(terms.z, q.z_loc, q.z_scale).sum(axis=1)
    np.testing.assert_allclose(terms.kl_z, log_posterior - log_prior, atol=1e-3)


@pytest.mark.parametrize("outsiders", [0, 0.5])
def test_the_contrast_is_infonce_mainly_within_each_batch_and_category(outsiders):
    rng = np.random.default_rng(0)
    first, second = rng.normal(0, 30, (2, 40, 5))
    cells = core.Cells(batch=rng.integers(2, size=40), categorical=rng.integers(3, size=(40, 1)))
    cells.batch[0] = 2  # Alone in its batch, it has outsiders as its only rivals.
    terms = SimpleNamespace(posterior=SimpleNamespace(z_loc=first), z=2 * second - first)
    found = core.Contrast(3.0, temperature=0.5, outsiders=outsiders, noise=0.5)(None, terms, cells)

    log_length = np.log(np.linalg.norm(first, axis=1))
    found -= 3 * 2 * (log_length - log_length.mean()) ** 2
    nearness = np.exp((1 - cdist(first, second, "cosine")) / 0.5)
    groups = 3 * cells.batch + cells.categorical[:, 0]
    for cell, row in enumerate(nearness):
        mates = groups == groups[cell]
        rivals = row[mates].sum() + outsiders * mates.mean() * row[~mates].sum()
        assert found[cell] == pytest.approx(-3 * np.log(row[cell] / rivals), abs=1e-3)


def test_the_contrast_is_in_the_loss_but_not_in_the_elbo(model, paper):
    for trained, has_contrast in ((model, True), (paper, False)):
        loss, elbo = (trained.history[name].iloc[-1, 0] for name in ("train_loss", "elbo_train"))
        assert (abs(loss - elbo) > 1) == has_contrast
    assert model.get_elbo() < model.get_marginal_ll(n_mc_samples=30)


def test_presets_and_the_options_that_replace_them(adata):
    def config(**options):
        return SCVI(adata, batch_key="batch", **options).vae.config

    assert config(preset="paper") == core.Config(100, 2)
    assert config() == core.Config(100, 2, **core.integration_options(600, 100, 2))
    assert config(n_latent=7, contrast_weight=0).contrast_weight == 0
    assert config(prior=core.StandardNormal(10)) == core.Config(100, 2)
    own_prior = config(prior=core.StandardNormal(20), preset="integration")
    assert (own_prior.n_components, own_prior.n_latent) == (0, 20)
    with pytest.raises(ValueError, match="Did you mean 'paper'"):
        config(preset="papers")


def test_batches_mix_but_a_type_that_only_one_has_stays_apart():
    adata = datasets.simulate(1500, 150, n_types=4, n_batches=3)
    adata = adata[(adata.obs.cell_type != "type3") | (adata.obs.batch == "batch0")].copy()
    model = SCVI(adata, batch_key="batch")
    model.train(**QUIET)
    near = NearestNeighbors(n_neighbors=15).fit(model.get_latent_representation()).kneighbors()[1]
    types, batches = adata.obs.cell_type.to_numpy(), adata.obs.batch.to_numpy()
    is_own = types == "type3"
    assert is_own[near][is_own].mean() > 0.85
    assert is_own[near][~is_own].mean() < 0.01
    assert (batches[near] != batches[:, None])[~is_own].mean() > 0.6  # Perfect mixing gives 2/3.


@pytest.mark.skipif("JAXSCVI_DATA" not in os.environ, reason="Set JAXSCVI_DATA to run it.")
def test_with_one_batch_the_neurons_of_the_cortex_lie_together():
    adata = anndata.read_h5ad(Path(os.environ["JAXSCVI_DATA"], "cortex.h5ad"))
    model = SCVI(adata)
    model.train(**QUIET)
    z, types = model.get_latent_representation(), adata.obs.cell_type.to_numpy()
    centres = pd.DataFrame(z).groupby(types).mean()
    is_neuron = centres.index.str.contains("pyramidal|neuron", case=False)
    neurons, others = centres[is_neuron], centres[~is_neuron]
    assert pdist(neurons).mean() < 0.82 * cdist(neurons, others).mean()  # A strong contrast: 0.86.


def test_the_contrast_is_weakest_for_one_batch_and_one_layer():
    def weight(n_batches, n_layers):
        return core.integration_options(1200, 100, n_batches, n_layers)["contrast_weight"]

    assert [weight(1, 1), weight(1, 2), weight(2, 1), weight(2, 2)] == [2, 6, 12, 12]


def test_the_embedding_of_pure_noise_does_not_follow_depth():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.gamma(2, rng.lognormal(1, 1, 100) / 2, (600, 100)))
    model = SCVI(anndata.AnnData(counts))
    model.train(**QUIET)
    z, log_depth = model.get_latent_representation(), np.log(model.get_total_counts())
    assert LinearRegression().fit(z, log_depth).score(z, log_depth) < 0.25


def test_a_deep_model_keeps_its_dimensions_and_the_report_sees_a_collapse():
    model = SCVI(datasets.pbmc(), n_latent=30, n_layers=2, gene_likelihood="nb")
    model.train(**QUIET)
    assert findings.dimensions(*model.get_latent_representation(return_dist=True)).ok
    mean = np.random.default_rng(0).normal(size=(500, 30)) * np.where(np.arange(30) < 4, 1, 0.05)
    collapsed = findings.dimensions(mean, np.ones_like(mean))
    assert not collapsed.ok
    assert "4 of 30" in collapsed.text


def test_a_decoder_without_batch_norm_drops_units_in_training_only(adata, model):
    plain = SCVI(adata, batch_key="batch", use_batch_norm="none").vae.config
    assert (plain.decoder_dropout_rate, model.vae.config.decoder_dropout_rate) == (0.1, 0)
    assert core.integration_options(6000, 100, 2, n_layers=2)["decoder_dropout_rate"] == 0.025
    decoder, inputs = core.Decoder(plain), (np.ones((4, 20), "f4"), np.ones((4, 2), "f4"))
    variables = decoder.init(KEY, *inputs, False)
    for train in (True, False):
        logits = decoder.apply(variables, *inputs, train, rngs={"dropout": KEY})[0]
        assert (np.ptp(logits, axis=0).max() > 1e-4) == train


def test_max_epochs_is_a_maximum_and_n_epochs_is_exact(adata, model):
    def trained(**options):
        fresh = SCVI(adata, batch_key="batch")
        fresh.train(**options, **QUIET)
        return fresh

    assert trained(max_epochs=400).get_elbo() == model.get_elbo()
    for options in ({"n_epochs": 70}, {"max_epochs": 70, "n_epochs_kl_warmup": 68}):
        assert len(trained(**options).history["elbo_train"]) == 70
    usual = len(model.history["elbo_train"])
    assert len(trained(max_epochs=400, n_epochs_kl_warmup=9).history["elbo_train"]) == usual + 9
    with pytest.raises(ValueError, match="not both"):
        trained(max_epochs=3, n_epochs=3)
    assert recipe.useful_epochs(10**6, 0.1, 2000) > 5 * core.default_epochs(10**6, 0.1)


def test_an_early_stop_anneals_the_best_epoch_and_resumes(adata, tmp_path, monkeypatch):
    options = {"n_epochs": 400, "early_stopping": True, "early_stopping_patience": 3, **QUIET}
    whole, resumed = (SCVI(adata, batch_key="batch") for _ in range(2))
    whole.train(**options)
    validation = np.ravel(whole.history["elbo_validation"])
    before, annealed = np.split(validation, [-recipe.ANNEALING_EPOCHS])
    assert len(before) == before.argmin() + 4 < 400
    assert annealed.min() < before.min()

    keep = Checkpoints.keep

    def stopping_while_it_anneals(self, progress, last):
        keep(self, progress, last)
        if len(progress.records) == len(before) + 1:
            raise KeyboardInterrupt

    options |= {"checkpoint_dir": tmp_path, "checkpoint_seconds": 0}
    monkeypatch.setattr(Checkpoints, "keep", stopping_while_it_anneals)
    resumed.train(**options)
    assert resumed.was_interrupted
    resumed.train(**options)
    assert resumed.get_elbo() == whole.get_elbo()
