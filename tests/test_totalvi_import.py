"""totalVI models saved by scvi-tools give its outputs. See `saved/scvi-tools/totalvi/make.py`."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cite_seq import as_mudata, tiny

from jaxscvi import core
from jaxscvi.model import TOTALVI

FOLDER = Path(__file__).parent / "saved/scvi-tools/totalvi"


@pytest.mark.parametrize("name", sorted(path.parent.name for path in FOLDER.glob("*/model.pt")))
def test_every_output_is_that_of_scvi_tools(name):
    adata, recorded = tiny()[:, ::-1].copy(), np.load(FOLDER / name / "outputs.npz")
    adata.obsm["protein"] = adata.obsm["protein"].iloc[:, ::-1]
    model = TOTALVI.load(FOLDER / name, as_mudata(adata) if "mudata" in name else adata)

    def same(found, key):
        np.testing.assert_allclose(found, recorded[key], rtol=1e-4, atol=1e-5)

    mean, variance = model.get_latent_representation(return_dist=True)
    same(mean, "z")
    same(variance, "variance")
    genes, proteins = model.get_normalized_expression(library_size="latent")
    same(genes, "genes")
    # It draws the log-normal background, where we take its mean.
    same(proteins / np.exp(recorded["background_scale"] ** 2 / 2), "proteins")
    same(model.get_protein_foreground_probability(), "foreground")
    same(model.get_protein_foreground_probability(transform_batch=["a", "b"]), "moved")

    @jax.jit
    def log_likelihood(cells):
        fitted = core.fitted_distributions(model.vae, model.variables, cells)
        proteins = cells.extra["protein"]
        of_proteins = fitted["protein"].log_prob(proteins) * ~jnp.isnan(proteins)
        return fitted["x"].log_prob(cells.counts).sum(1) + of_proteins.sum(1)

    same(log_likelihood(model.get_cells()), "log_likelihood")
