import anndata
import numpy as np

from jaxscvi.model import LinearSCVI


def test_the_loadings_are_the_decoder_and_recover_planted_factors(tmp_path):
    rng = np.random.default_rng(0)
    planted, factors = rng.normal(0, 0.5, (3, 100)), rng.normal(size=(600, 3))
    rates = np.exp(factors @ planted + rng.normal(size=100))
    counts = rng.poisson(rng.gamma(8, 1000 * rates / rates.sum(axis=1, keepdims=True) / 8))
    LinearSCVI.setup_anndata(adata := anndata.AnnData(counts.astype(np.float32)))
    model = LinearSCVI(adata, n_latent=3)
    model.train(enable_progress_bar=False)
    model.save(tmp_path)
    model = LinearSCVI.load(tmp_path, adata)
    loadings, z = model.get_loadings(), model.get_latent_representation()
    assert list(loadings) == ["Z_0", "Z_1", "Z_2"] and loadings.index.equals(adata.var_names)

    def centred(x):
        """Shares do not tell a constant of a cell, and each gene has a baseline."""
        return x - x.mean(axis=0) - x.mean(axis=1, keepdims=True) + x.mean()

    effects = centred(z @ loadings.to_numpy().T)
    decoded = np.log(model.get_normalized_expression(return_numpy=True))
    np.testing.assert_allclose(effects, centred(decoded), atol=1e-3)
    model.minify_adata()
    np.testing.assert_allclose(np.log(model.get_normalized_expression()), decoded, atol=1e-4)
    # Any rotation of the factors fits as well, so their product with the loadings is what is known.
    truth = centred(factors @ planted)
    assert ((effects - truth) ** 2).sum() < 0.05 * (truth**2).sum()
