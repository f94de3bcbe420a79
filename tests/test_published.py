"""Sharing a model: with its data, under a prefix, minified, and from the hub."""

import shutil
import sys
from pathlib import Path

import anndata
import jax
import numpy as np
import pandas as pd
import pytest

from jaxscvi import SCANVI, SCVI
from jaxscvi.hub import HubModel

THEIRS = Path(__file__).parent / "saved" / "scvi-tools"


@pytest.fixture
def small(model, adata):
    small = SCVI.from_contents(model.contents, adata)
    small.minify_adata()
    return small


def test_models_share_a_folder_and_keep_their_data(model, adata, train, tmp_path):
    for prefix in ("a_", "b_"):
        model.save(tmp_path, prefix=prefix, save_anndata=prefix == "b_", compression="gzip")
    train(adata).save(tmp_path, prefix="a_", overwrite=True)
    opened = SCVI.load(tmp_path, prefix="b_")
    assert opened.get_elbo() == model.get_elbo()
    pd.testing.assert_frame_equal(opened.adata.obs, adata.obs)
    assert SCVI.load(tmp_path, False, prefix="b_").adata is None
    with pytest.raises(FileNotFoundError, match="with the prefix 'a_', 'b_'"):
        SCVI.load(tmp_path)
    with pytest.raises(ValueError, match="cannot hold a folder"):
        model.save(tmp_path, prefix="../")


def test_data_keep_their_values_and_stay_with_a_model_that_is_saved_again(model, adata, tmp_path):
    adata.obs["flag"] = np.array([False, None] * 300, object)
    adata.obs["note"] = ["", "a"] * 300
    SCVI.from_contents(model.contents, adata).save(tmp_path, save_anndata=True)
    SCVI.load(tmp_path).save(tmp_path, overwrite=True)
    obs = SCVI.load(tmp_path).adata.obs
    assert not obs.flag.any() and obs.flag.isna().sum() == 300 and obs.note.iloc[0] == ""
    shutil.copytree(THEIRS / "deep", tmp_path / "theirs")
    with pytest.raises(FileExistsError, match="from scvi-tools"):
        model.save(tmp_path / "theirs")


def test_a_query_keeps_its_references_minified_data_but_not_another_querys(model, small, adata):
    adata.obs["batch"] = "new"
    first, second = (SCVI.load_query_data(adata, model) for _ in range(2))
    first.is_trained = True
    second.variables = jax.tree.map_with_path(
        lambda path, x: x + 0.1 * ("query_0" in str(path)), second.variables
    )
    second.get_cells(small.adata)
    first.minify_adata()
    with pytest.raises(ValueError, match="minified by another model"):
        second.get_cells(first.adata)


def test_saving_data_spares_the_users_file_and_refuses_changed_counts(model, adata, tmp_path):
    (tmp_path / "adata.h5ad").write_text("mine")
    with pytest.raises(FileExistsError, match=r"adata\.h5ad exists"):
        model.save(tmp_path, save_anndata=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    model.save(tmp_path)
    opened = SCVI.load(tmp_path)
    assert opened.adata is None
    opened.adata = adata
    adata.X = adata.X * 2
    with pytest.raises(ValueError, match="counts in adata changed"):
        opened.save(tmp_path / "other", save_anndata=True)


def test_minified_data_give_the_outputs_of_the_counts(model, small, adata, tmp_path):
    assert adata.X.sum() > 0 and small.adata.X.nnz == 0
    small.save(tmp_path, save_anndata=True)
    opened = SCVI.load(tmp_path)
    assert opened.minified_data_type == "latent_posterior_parameters"
    np.testing.assert_allclose(opened.get_imputed_means(), model.get_imputed_means(), 1e-4)
    z = opened.get_latent_representation(opened.adata[::-1])
    np.testing.assert_allclose(z[::-1], model.get_latent_representation(), atol=1e-5)

    planted = set(adata.var_names[adata.var.marker_of.isin(["type0", "type1"])])
    groups = {"groupby": "cell_type", "group1": "type0", "group2": "type1"}
    table = opened.differential_expression(**groups)
    assert set(table.index[table["is_de_fdr_0.05"]]) == planted and "raw_mean1" not in table
    ours, full = (m.differential_expression(**groups, mode="vanilla") for m in (opened, model))
    np.testing.assert_allclose(ours.proba_m1[full.index], full.proba_m1, atol=0.02)


def test_what_needs_counts_refuses_minified_data(model, small, tmp_path):
    for call in (
        small.train,
        small.get_elbo,
        small.get_novelty,
        lambda: small.report(tmp_path / "report.html"),
        lambda: small.differential_expression(groupby="cell_type", sample_key="batch"),
        lambda: small.get_normalized_expression(n_samples_overall=5, weights="importance"),
        lambda: SCVI(small.adata),
        lambda: SCVI.load_query_data(small.adata, model),
        lambda: SCANVI.from_scvi_model(small, "Unknown", "cell_type"),
    ):
        with pytest.raises(ValueError, match="needs counts, and minified data have none"):
            call()


def test_a_posterior_that_is_not_the_models_is_refused(model, paper, small, adata, train):
    for other in (train(adata), paper):
        with pytest.raises(ValueError, match="minified by another model"):
            other.get_normalized_expression(small.adata)
    with pytest.raises(ValueError, match=r"counts of 600 cell.* are gone"):
        model.get_normalized_expression(anndata.concat([small.adata]))
    adata.obsm["X_latent_qzm"] = model.get_latent_representation()[::-1]
    with pytest.raises(ValueError, match="not this model's posterior"):
        SCVI.from_contents(model.contents, adata).minify_adata()


def test_a_model_opens_by_its_hub_name_from_the_cache(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--lab--atlas", "0" * 40
    shutil.copytree(THEIRS / "scanvi_minified", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    hub = HubModel.pull_from_huggingface_hub("lab/atlas", tmp_path, local_files_only=True)
    recorded = np.load(THEIRS / "outputs.npz")
    assert type(hub.model) is SCANVI and hub.model.adata is hub.adata
    np.testing.assert_array_equal(
        hub.model.get_latent_representation(), recorded["scanvi_minified/z"]
    )
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match="pip install huggingface_hub"):
        HubModel.pull_from_huggingface_hub("lab/atlas")


def test_a_missing_model_comes_from_its_backup(tmp_path):
    url = (THEIRS / "deep" / "model.pt").as_uri()
    assert SCVI.load(tmp_path / "new", backup_url=url).vae.config.n_layers == 2
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["model.pt"]
