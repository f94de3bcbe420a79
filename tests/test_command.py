import json
import shutil
import tempfile

import anndata
import numpy as np
import pandas as pd
import pytest
from commands import fails, run
from sklearn.metrics import homogeneity_score

from jaxscvi import SCANVI, SCVI, datasets
from jaxscvi.cli.read import inputs
from jaxscvi.data import analysis, stream
from jaxscvi.train import feed

pytestmark = pytest.mark.usefixtures("optimised_module")
FORMULA = "=HYPERLINK(1)"


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """Three tables, of which two are fitted, with labels from a fourth."""
    folder, adata = tmp_path_factory.mktemp("command"), datasets.simulate(900, 150, n_batches=3)
    adata.var_names = [FORMULA, *adata.var_names[1:]]
    adata.X = adata.X.toarray() * (np.arange(900) != 5)[:, None]
    for batch in adata.obs.batch.unique():
        adata[adata.obs.batch == batch].to_df().T.to_csv(folder / f"{batch}.csv")
    adata.obs[["cell_type"]].to_csv(folder / "obs.csv")
    run("fit", folder / "batch0.csv", folder / "batch1.csv", "--obs", folder / "obs.csv",
        "--labels-key", "cell_type", "-o", folder / "out")  # fmt: skip
    return folder, adata


def test_fit_keeps_every_count_and_finds_the_types(fitted):
    folder, adata = fitted
    result = anndata.read_h5ad(folder / "out" / "result.h5ad")
    given = adata[result.obs_names]
    assert result.n_obs == (adata.obs.batch != "batch2").sum()
    np.testing.assert_array_equal(result.X.toarray(), given.X)
    assert list(result.obs.batch) == list(given.obs.batch)
    assert homogeneity_score(given.obs.cell_type, result.obs.leiden) > 0.9
    assert np.isfinite(result.obsm["X_umap"]).all()
    np.testing.assert_array_equal(
        SCANVI.load(folder / "out" / "model").get_latent_representation(result),
        result.obsm["X_scVI"],
    )
    assert json.loads(result.uns["jaxscvi"])["seed"] == 0
    genes = set(pd.read_csv(folder / "out" / "markers.csv").gene)
    assert genes == {f"'{FORMULA}", *adata.var_names[1:]}


def test_embed_de_and_annotate(fitted, tmp_path):
    folder, adata = fitted
    model, result = folder / "out" / "model", folder / "out" / "result.h5ad"
    run("embed", model, folder / "batch1.csv", "-o", tmp_path / "same")
    again = anndata.read_h5ad(tmp_path / "same" / "result.h5ad")
    expected = anndata.read_h5ad(result)[again.obs_names].obsm["X_scVI"]
    np.testing.assert_array_equal(again.obsm["X_scVI"], expected)

    run("de", model, result, "--groupby", "cell_type", "--group1", "type1", "-o", tmp_path / "de")
    top = pd.read_csv(tmp_path / "de" / "de.csv").query("lfc_mean > 0").gene[:10].str.lstrip("'")
    assert set(adata.var.marker_of[top]) == {"type1"}

    run("annotate", model, folder / "batch2.csv", "-o", tmp_path)
    labels = pd.read_csv(tmp_path / "labels.csv", index_col=0)
    assert np.mean(labels.predicted == adata.obs.cell_type[labels.index].astype(str)) > 0.95
    assert SCANVI.load(tmp_path / "model").schema.batches == ["batch0", "batch1", "batch2"]


def test_known_and_new_batches_ensembl_ids_and_a_name_that_clashes(fitted, write, tmp_path):
    folder, adata = fitted
    model, cells = folder / "out" / "model", adata.copy()
    cells.var["gene_ids"], cells.var_names = cells.var_names, [f"symbol{i}" for i in range(150)]
    cells.obsm["X_scVI"] = np.ones((900, 2))
    run("embed", model, write(cells), "-o", tmp_path / "mixed")
    result, fit = (
        anndata.read_h5ad(p / "result.h5ad") for p in (tmp_path / "mixed", folder / "out")
    )
    np.testing.assert_array_equal(result[fit.obs_names].obsm["X_scVI"], fit.obsm["X_scVI"])
    assert result.obsm["X_scVI_input"].shape == (900, 2)

    same_name = adata[adata.obs.batch == "batch2"].copy()
    same_name.obs["batch"], same_name.X[0] = "batch0", 0
    run("annotate", model, write(same_name), "-o", tmp_path)
    assert SCANVI.load(tmp_path / "model").schema.batches[-1] == "batch0-query"
    assert pd.read_csv(tmp_path / "labels.csv").unlike_reference[0]


def test_a_large_input_streams_and_trains_on_variable_genes(write, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "STREAMED_ENTRIES", 0)
    monkeypatch.setattr(stream, "IN_MEMORY_ENTRIES", 0)
    monkeypatch.setattr(analysis, "MOST_CELLS", 400)
    adata = datasets.simulate(600, 250)
    path = write(anndata.AnnData(None, adata.obs, adata.var, layers={"counts": adata.X}))
    before = path.read_bytes()
    run("fit", path, "--layer", "counts", "--batch-key", "batch", "--n-genes", 100, "-o", tmp_path)
    result = anndata.read_h5ad(tmp_path / "result.h5ad")
    assert path.read_bytes() == before
    assert (result.X != adata.X).nnz == 0
    assert result.var.highly_variable.sum() == 100
    assert result.var.highly_variable[result.var.marker_of != "none"].mean() > 0.9
    assert homogeneity_score(result.obs.cell_type, result.obs.leiden) > 0.9


def test_bad_input_gets_one_line_and_code_2(fitted, adata, write, capsys, tmp_path):
    folder = shutil.copytree(fitted[0], tmp_path / "copy")
    adata.layers["counts"], adata.X = adata.X.copy(), adata.X.log1p()
    table, out = folder / "batch0.csv", ["-o", tmp_path / "new"]
    for words, message in (
        (["fit", table, "-o", folder / "out"], "--overwrite"),
        (
            ["fit", folder / "out/result.h5ad", "-o", folder / "out", "--overwrite"],
            "alter the input",
        ),
        (["fit", write(adata), *out], "pass --layer counts"),
        (["fit", write(adata), "--layer", "counts", "--groupby", "celltype", *out], "'cell_type'"),
        (["fit", shutil.copy(table, tmp_path / "cut.h5ad"), *out], "truncated"),
        (["fit", tmp_path / "absent.h5", *out], "does not exist"),
        (["embed", tmp_path, table, *out], "not the folder of a saved model"),
    ):
        code, line = fails(capsys, *words)
        assert code == 2
        assert line.startswith("jaxscvi: error: ")
        assert message in line
    assert not (tmp_path / "new").exists()


def test_a_late_failure_keeps_the_model_and_ctrl_c_keeps_nothing(
    adata, write, tmp_path, monkeypatch, capsys
):
    words = ["fit", write(adata), "--batch-key", "batch", "--max-epochs", 2, "-o"]
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(analysis, "layout", lambda *_: 1 / 0)
    code, line = fails(capsys, *words, tmp_path / "late")
    assert (code, "model is safe" in line) == (1, True)
    assert SCVI.load(line.split()[-1].rstrip(".")).is_trained
    assert not (tmp_path / "late").exists()

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(feed.Feed, "scans", interrupt)
    assert fails(capsys, *words, tmp_path / "stopped")[0] == 130
    assert not (tmp_path / "stopped").exists()


def test_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jaxscvi-demo").mkdir()
    (tmp_path / "jaxscvi-demo" / "notes.txt").touch()
    run("demo")
    assert any(
        "CD19+ B" in line and "CD79A" in line for line in capsys.readouterr().out.splitlines()
    )
    names = {path.name for path in (tmp_path / "jaxscvi-demo-2").iterdir()}
    assert names == {"model", "result.h5ad", "markers.csv", "report.html"}
    assert "not empty" in fails(capsys, "demo", "-o", "jaxscvi-demo")[1]


def test_advice_is_in_the_callers_terms_and_names_stay_as_they_are(adata, write, capsys, tmp_path):
    adata.obs["adata.obs unlabeled_category"] = np.nan
    key = ["--batch-key", "adata.obs unlabeled_category"]
    line = fails(capsys, "fit", write(adata), *key, "-o", tmp_path / "out")[1]
    assert "error: obs['adata.obs unlabeled_category'] is missing" in line

    adata.layers["counts"], adata.X = adata.X.copy(), adata.X.log1p()
    assert "--no-check-counts" in fails(capsys, "fit", write(adata), "-o", tmp_path / "out")[1]
    with pytest.raises(ValueError, match=r"adata\.X.*pass layer='counts'.*check_counts=False"):
        SCVI(adata)
