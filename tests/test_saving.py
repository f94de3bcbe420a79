import json
import os
import shutil
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest

from jaxscvi.model import SCANVI, SCVI, TOTALVI, LinearSCVI

FIXTURES = Path(__file__).parent / "saved"


@pytest.fixture
def folder(model, tmp_path):
    model.save(tmp_path / "nested" / "model")
    return tmp_path / "nested" / "model"


def test_a_loaded_model_gives_the_same_outputs_and_trains_on(adata, model, folder):
    loaded = SCVI.load(str(folder), adata[:, ::-1])
    np.testing.assert_array_equal(
        loaded.get_latent_representation(), model.get_latent_representation()
    )
    assert loaded.get_elbo() == model.get_elbo()
    pd.testing.assert_frame_equal(loaded.history["elbo_train"], model.history["elbo_train"])
    loaded.train(5, enable_progress_bar=False)
    assert len(loaded.history["elbo_train"]) == len(model.history["elbo_train"]) + 5


def test_a_model_opens_without_its_data(adata, model, folder):
    loaded = SCVI.load(folder)
    pd.testing.assert_frame_equal(loaded.get_imputed_means(adata), model.get_imputed_means())
    assert "no data" in repr(loaded)
    for call in (loaded.get_latent_representation, loaded.train):
        with pytest.raises(ValueError, match="adata"):
            call()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("format1", SCVI),
        ("format2", SCANVI),
        ("format3", SCVI),
        ("format3-totalvi", TOTALVI),
        ("format3-linear", LinearSCVI),
    ],
)
def test_a_model_saved_in_each_format_still_gives_its_recorded_outputs(name, kind):
    recorded = json.loads((FIXTURES / name / "outputs.json").read_text())
    model = kind.load(FIXTURES / name)
    obs = pd.DataFrame(recorded["obs"]).rename(index=str)
    cells = anndata.AnnData(
        np.array(recorded["counts"]), obs, pd.DataFrame(index=model.schema.genes)
    )
    if kind is TOTALVI:
        cells.obsm["protein"] = pd.DataFrame(recorded["protein"], cells.obs_names)
        _, denoised = model.get_normalized_expression(cells)
        np.testing.assert_allclose(denoised, recorded["denoised"], rtol=1e-3)
    np.testing.assert_allclose(model.get_latent_representation(cells), recorded["z"], atol=1e-4)
    for parameter, values in model.get_likelihood_parameters(cells).items():
        np.testing.assert_allclose(values, recorded[parameter], rtol=1e-3)
    if kind is SCANVI:
        np.testing.assert_allclose(model.predict(cells, soft=True), recorded["labels"], atol=1e-4)


def test_overwriting_must_be_asked_for_and_spares_other_files(adata, train, folder):
    mine = [folder / name for name in ("notes.txt", "weights-mine.safetensors", "model.json")]
    for path in mine:
        path.write_text("mine")
    newer = train(adata)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        newer.save(folder)
    for _ in range(2):
        newer.save(folder, overwrite=True)
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert len(list(folder.iterdir())) == 5
    assert SCVI.load(folder, adata).get_elbo() == newer.get_elbo()


@pytest.mark.parametrize("files_written", [0, 1])
def test_a_failed_save_leaves_the_older_model_whole(
    adata, model, train, folder, monkeypatch, files_written
):
    successes = [None] * files_written

    def filling_disk(descriptor):
        if not successes:
            raise OSError("No space left on device")
        successes.pop()

    newer = train(adata)
    monkeypatch.setattr(os, "fsync", filling_disk)
    with pytest.raises(OSError, match="No space"):
        newer.save(folder, overwrite=True)
    assert SCVI.load(folder, adata).get_elbo() == model.get_elbo()
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[: len(b) // 2],
        lambda b: b"",
        lambda b: b.replace(b"batch", b"botch", 1),
        lambda b: b"[1]",
    ],
)
def test_a_damaged_file_is_named(folder, pattern, damage):
    (path,) = folder.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        SCVI.load(folder)


def test_a_newer_format_missing_weights_and_no_model(folder):
    manifest = json.loads((folder / "jaxscvi.json").read_text())
    next(folder.glob("*.safetensors")).unlink()
    with pytest.raises(ValueError, match="safetensors is missing"):
        SCVI.load(folder)
    (folder / "jaxscvi.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(ValueError, match=r"jaxscvi.json has format 99, which is newer"):
        SCVI.load(folder)
    shutil.rmtree(folder)
    with pytest.raises(FileNotFoundError, match=r"no jaxscvi\.json"):
        SCVI.load(folder)
