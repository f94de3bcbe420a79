"""Models saved by scvi-tools give the outputs that it gave. See `saved/scvi-tools/make.py`."""

import os
import pickle
import zipfile
from pathlib import Path

import anndata
import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaxscvi import SCANVI, SCVI, data
from jaxscvi.saving.scvi_tools import archive

FOLDER = Path(__file__).parent / "saved" / "scvi-tools"
RECORDED = dict(np.load(FOLDER / "outputs.npz"))
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/model.pt"))
DATA = Path(os.environ.get("JAXSCVI_DATA", "no data"))


@pytest.fixture
def cells():
    obs = {key[4:]: values for key, values in RECORDED.items() if key.startswith("obs/")}
    counts, genes = RECORDED["counts"], pd.DataFrame(index=[f"gene{i}" for i in range(12)])
    return anndata.AnnData(
        counts, pd.DataFrame(obs).rename(index=str), genes, layers={"counts": counts}
    )


def load(name, *adata):
    return (SCANVI if "scanvi" in str(name) else SCVI).load(FOLDER / name, *adata)


@pytest.mark.parametrize("name", NAMES)
def test_every_output_is_that_of_scvi_tools(name, cells):
    model = load(name, cells[:, ::-1])

    def same(found, key):
        np.testing.assert_allclose(found, RECORDED[f"{name}/{key}"], rtol=1e-4, atol=1e-5)

    for found, key in zip(
        model.get_latent_representation(return_dist=True), ("z", "variance"), strict=True
    ):
        same(found, key)
    mean, theta, gate = map(
        model.get_likelihood_parameters().get, ("mean", "dispersions", "dropout")
    )
    same(mean, "mean")
    if name == "poisson":
        sampled = stats.poisson.pmf(cells.X, mean.astype(float))
    elif name == "normal":
        sampled = stats.norm.pdf(cells.X, mean.astype(float), theta)
    else:
        sampled = stats.nbinom.pmf(cells.X, theta, theta / (theta + mean.astype(float)))
    same(np.log(gate * (cells.X == 0) + (1 - gate) * sampled).sum(axis=1), "log_likelihood")
    assert model.get_elbo(n_mc_samples=2000) == pytest.approx(RECORDED[f"{name}/elbo"], abs=0.05)
    if "scanvi" in name:
        same(model.predict(soft=True)[["T", "B", "NK"]], "probabilities")


def test_the_outputs_of_particular_options(cells):
    # Both libraries take this mean by sampling.
    proportions = load("by_label", cells).get_latent_representation(mc_samples=200_000)
    np.testing.assert_allclose(proportions, RECORDED["by_label/proportions"], atol=3e-3)
    model = load("embedding", cells)
    np.testing.assert_allclose(model.get_batch_representation(), RECORDED["embedding/batches"])
    for dof in (None, 3):
        model.differential_abundance(sample_key="site", dof=dof)
        found = cells.obsm["da_log_probs"][["north", "south"]]
        np.testing.assert_allclose(found, RECORDED[f"embedding/densities_{dof}"], 1e-5, 1e-4)
    north = model.get_aggregated_posterior(indices=cells.obs.site == "north")
    densities = jax.jit(north.log_prob)(RECORDED["embedding/z"])
    np.testing.assert_allclose(densities, found.north, 1e-5, 1e-4)


@pytest.mark.parametrize("older_keys", [False, True])
def test_its_minified_data_give_its_outputs(older_keys):
    model = load(name := "scanvi_minified")
    if older_keys:
        adata = model.adata
        adata.obsm = {f"_{key}": value for key, value in adata.obsm.items()}
        adata.obs = adata.obs.rename(columns={"observed_lib_size": "_scanvi_observed_lib_size"})
        model = load(name, adata)
    np.testing.assert_allclose(model.get_imputed_means(), RECORDED[f"{name}/mean"], 1e-4)
    probabilities = model.predict(soft=True)[["T", "B", "NK"]]
    np.testing.assert_allclose(probabilities, RECORDED[f"{name}/probabilities"], atol=1e-5)
    assert list(model.validation_indices) == sorted(RECORDED[f"{name}/validation"])


def test_poisson_gene_selection_is_the_limit_of_its_sampling(cells):
    found = data.poisson_gene_selection(cells, n_top_genes=5, batch_key="site", inplace=False)
    for name in ("observed_fraction_zeros", "expected_fraction_zeros", "prob_zero_enrichment"):
        np.testing.assert_allclose(found[name], RECORDED[f"selection/{name}"], atol=3e-3)
    data.poisson_gene_selection(cells, n_top_genes=5, batch_key="site", subset=True)
    assert list(cells.var_names) == list(found.index[RECORDED["selection/highly_variable"]])


def test_a_model_of_an_early_version(cells):
    model, recorded = load("1.0.4/scanvi", cells), np.load(FOLDER / "1.0.4" / "outputs.npz")
    np.testing.assert_allclose(model.get_latent_representation(), recorded["scanvi/z"], atol=1e-5)
    probabilities = model.predict(soft=True)[["T", "B", "NK"]]
    np.testing.assert_allclose(probabilities, recorded["scanvi/probabilities"], atol=1e-5)


@pytest.mark.parametrize("name", ["deep", "scanvi"])
@pytest.mark.usefixtures("optimised")
def test_an_opened_model_tests_takes_a_query_and_saves(name, cells, tmp_path):
    model = load(name, cells)
    before = model.get_latent_representation()
    assert len(model.differential_expression(groupby="kind", group1="B")) == 12

    query = cells.copy()
    query.obs["batch"], query.obs["site"] = "new", "east"
    mapped = type(model).load_query_data(query, FOLDER / name)
    mapped.train(20, enable_progress_bar=False)
    mapped.save(tmp_path)
    reopened = type(model).load(tmp_path)
    np.testing.assert_array_equal(reopened.get_latent_representation(cells), before)
    np.testing.assert_array_equal(
        reopened.get_latent_representation(query), mapped.get_latent_representation()
    )
    with pytest.raises(ValueError, match="did not save the library sizes"):
        model.prior_predictive_sample(3)


@pytest.mark.parametrize(
    ("group", "setting", "value"),
    [
        ("init_params_/kwargs/kwargs", "batch_embedding_kwargs", {"max_norm": 1.0}),
        ("init_params_/kwargs/kwargs", "classifier_parameters", {"activation_fn": "tanh"}),
        ("init_params_/kwargs/kwargs", "extra_encoder_kwargs", {"residual": True}),
        ("init_params_/kwargs/kwargs", "a_future_setting", False),
        ("registry_", "model_name", "PEAKVI"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(group, setting, value, monkeypatch):
    contents = archive.read(FOLDER / "deep" / "model.pt")
    place = contents["attr_dict"]
    for key in group.split("/"):
        place = place[key]
    place[setting] = value
    monkeypatch.setattr(archive, "read", lambda path: contents)
    with pytest.raises(ValueError, match=f"({setting}|{value}).*does not implement"):
        load("deep")


def test_a_pickle_cannot_run_code(tmp_path):
    class Intruder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with zipfile.ZipFile(tmp_path / "model.pt", "w") as file:
        file.writestr("model/data.pkl", pickle.dumps({"attr_dict": Intruder()}, 2))
    with pytest.raises(ValueError, match=r"\.mkdir, which is not on the allow-list"):
        SCVI.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_truncated_file_and_the_wrong_class(tmp_path):
    (tmp_path / "model.pt").write_bytes((FOLDER / "deep" / "model.pt").read_bytes()[:9000])
    with pytest.raises(ValueError, match=r"model\.pt is damaged"):
        SCVI.load(tmp_path)
    with pytest.raises(ValueError, match="from_scvi_model"):
        SCANVI.load(FOLDER / "deep")


@pytest.mark.skipif(not (DATA.parent / "peer-models").exists(), reason="needs JAXSCVI_DATA")
@pytest.mark.parametrize("name", ["scvi_cortex", "scvi_pbmc", "scanvi_pbmc"])
def test_models_of_real_data(name):
    path, adata = (
        DATA.parent / "peer-models" / name,
        anndata.read_h5ad(DATA / f"{name.split('_')[1]}.h5ad"),
    )
    model = load(path, adata[adata.obs.batch != "kang_stim"] if "scanvi" in name else adata)
    outputs = {"latent": model.get_latent_representation()}
    if "scanvi" in name:
        outputs["probabilities"] = model.predict(soft=True)
    for kind, found in outputs.items():
        np.testing.assert_allclose(found, np.load(f"{path}_{kind}.npy"), atol=1e-4, rtol=0)


@pytest.mark.skipif(not (DATA.parent / "peer-models").exists(), reason="needs JAXSCVI_DATA")
@pytest.mark.parametrize("name", ["scvi_0150", "scarches_ref", "scanvi_pre_logits_fix"])
def test_published_models_of_early_versions_take_a_query(name):
    reference = load(DATA.parent / "peer-models" / "public" / name)
    query = data.synthetic_iid(n_genes=len(reference.schema.genes))
    query.var_names, query.obs["batch"], query.obs["study"] = reference.schema.genes, "new", "new"
    mapped = type(reference).load_query_data(query, reference)
    mapped.train(20, enable_progress_bar=False)
    loss = mapped.history["elbo_train"].elbo_train
    assert loss.iloc[-1] < loss.iloc[0] - 1
