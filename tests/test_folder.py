"""A folder holds one whole run or the whole run before it, and the user's files are untouched."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from commands import fails, run
from scipy import sparse

from jaxscvi import SCVI, datasets
from jaxscvi.data import writing
from jaxscvi.support import drafts

MINE = {"notes.txt": b"mine", "labels.csv": b"cell,type\n", "model/README": b"mine too"}


def shown(folder):
    """What a user finds in `folder`, by name."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {str(p): (folder / p).read_bytes() for p in paths if not str(p).startswith(".")}


def is_tidy(folder):
    return not any(path.name.startswith(".") or path.is_symlink() for path in folder.rglob("*"))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Counts, and a fit of them with a table of DE and some files of the user's."""
    home = tmp_path_factory.mktemp("folder")
    with anndata.settings.override(allow_write_nullable_strings=True):
        datasets.simulate().write_h5ad(home / "counts.h5ad")
    out = home / "out"
    run("fit", home / "counts.h5ad", "--batch-key", "batch", "--max-epochs", 5, "-o", out)
    run("de", out / "model", out / "result.h5ad", "--groupby", "cell_type", "-o", out)
    for name, content in MINE.items():
        (out / name).write_bytes(content)
    return home


@pytest.fixture
def home(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "home"))
    return Path.cwd()


FIT = ["fit", "counts.h5ad", "--batch-key", "batch", "--max-epochs", "5", "--seed", "1"]


def test_a_kill_at_any_moment_leaves_one_whole_run(original, home):
    out, old = home / "out", shown(home / "out")
    killer = [sys.executable, Path(__file__).with_name("killer.py"), out]
    words = [*FIT, "-o", out, "--overwrite"]
    subprocess.run([*killer, "copy", home / "moments", *words], check=True, capture_output=True)
    new = shown(out)
    assert "de.csv" in old.keys() - new.keys()
    assert {name: new[name] for name in new if new[name] == old.get(name)} == MINE
    assert is_tidy(out)

    moments = sorted((home / "moments").iterdir(), key=lambda path: int(path.name))
    runs = [[old, new].index(shown(moment)) for moment in moments]
    assert runs == sorted(runs)
    assert min(runs.count(0), runs.count(1)) > 5
    for moment, whole in zip(moments, runs, strict=True):
        with drafts.claim(moment, "results"):
            pass
        assert (shown(moment), is_tidy(moment)) == ([old, new][whole], True)

    for moment in (runs.index(1) - 1, runs.index(1) + 2):  # On either side of the switch.
        shutil.rmtree(out)
        shutil.copytree(original / "out", out)
        killed = subprocess.run([*killer, "kill", str(moment), *words], capture_output=True)
        assert killed.returncode == -signal.SIGKILL
        assert shown(out).keys() == [old, new][runs[moment]].keys()
        result = anndata.read_h5ad(out / "result.h5ad")
        z = SCVI.load(out / "model", result).get_latent_representation()
        np.testing.assert_allclose(z, result.obsm["X_scVI"], atol=1e-4)


@pytest.mark.parametrize("limit", [2_000, 20_000, 100_000, 400_000])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_full_disk_is_an_error_and_no_crash(limit, streamed, tmp_path):
    counts = sparse.csr_array(np.random.default_rng(0).random((400, 200)))
    adata = anndata.AnnData(None if streamed else counts, shape=counts.shape if streamed else None)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    with pytest.raises(OSError, match="too large"):
        try:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
            writing.write(tmp_path / "a.h5ad", adata, [counts[:100], counts[100:]] * streamed)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)


def test_a_failed_write_leaves_the_older_files(home, model, capsys, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = shown(home / "out")
    monkeypatch.setattr(pd.DataFrame, "to_csv", full_disk)
    words = ["de", "out/model", "counts.h5ad", "--groupby", "cell_type", "-o", "out", "--overwrite"]
    assert fails(capsys, *words)[0] == 1
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        model.report("out/report.html", overwrite=True)
    assert (shown(home / "out"), is_tidy(home / "out")) == (before, True)


def test_a_folder_is_claimed_before_any_work(home, capsys, monkeypatch):
    monkeypatch.setattr(SCVI, "train", lambda *_, **__: pytest.fail("It trained."))
    with drafts.claim(home / "new", "results"):
        code, line = fails(capsys, *FIT, "-o", "new")
    assert (code, "Another run" in line) == (2, True)
    assert "cannot be written" in fails(capsys, *FIT, "-o", "counts.h5ad/out")[1]
    assert "is a file" in fails(capsys, *FIT, "-o", "counts.h5ad")[1]


def test_another_command_replaces_the_whole_run_but_for_its_own_inputs(home, capsys):
    words = ["embed", "out/model", "counts.h5ad", "-o", "out"]
    model = {name for name in shown(home / "out") if name.startswith("model/")}
    assert "--overwrite" in fails(capsys, *words)[1]
    run(*words, "--overwrite")
    assert shown(home / "out").keys() == {"result.h5ad", *model, *MINE}


def test_a_smaller_run_from_elsewhere_does_not_replace_a_fit(home, capsys):
    shutil.copytree("out/model", "elsewhere")
    for job in (["embed"], ["de", "--groupby", "cell_type"]):
        words = [job[0], "elsewhere", "counts.h5ad", *job[1:], "-o", "out", "--overwrite"]
        assert "of a larger run" in fails(capsys, *words)[1]


def test_what_the_user_saved_from_python_is_no_earlier_run(home, model, capsys):
    model.save("mine/model")
    model.report("mine/report.html")
    model.differential_expression(groupby="cell_type").to_csv("mine/de.csv", index_label="gene")
    before = shown(home / "mine")
    for _ in range(2):
        run("embed", "out/model", "counts.h5ad", "-o", "mine", "--overwrite")
    assert "is not the result of a command" in fails(capsys, *FIT, "-o", "mine", "--overwrite")[1]
    assert {k: v for k, v in shown(home / "mine").items() if k != "result.h5ad"} == before


@pytest.mark.parametrize("name", ["report.html", "result.h5ad", "markers.csv"])
def test_a_users_file_with_a_results_name_is_never_replaced(home, name, capsys):
    shutil.copy("counts.h5ad", home / "out" / name)
    before = shown(home / "out")
    assert "is not the result of a command" in fails(capsys, *FIT, "-o", "out", "--overwrite")[1]
    assert shown(home / "out") == before


def test_a_file_system_without_links(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "symlink_to", unsupported)
    for name in ("a", "stale", "mine"):
        (tmp_path / name).write_text("old")
    with drafts.claim(tmp_path, "test") as draft:
        (draft.path / "a").write_text("new")
        draft.publish([Path("stale")])
    assert (shown(tmp_path), is_tidy(tmp_path)) == ({"a": b"new", "mine": b"old"}, True)


def test_a_save_clears_what_a_killed_one_left(model, tmp_path):
    litter = tmp_path / ".jaxscvi.json.draft" / "new"
    litter.mkdir(parents=True)
    (litter / "weights-0.safetensors").write_text("half")
    model.save(tmp_path)
    assert (len(shown(tmp_path)), is_tidy(tmp_path)) == (2, True)


def test_text_is_not_taken_for_a_yes(model, tmp_path):
    model.save(tmp_path)
    for call in (
        lambda: model.save(tmp_path, "prefix_"),
        lambda: model.report(tmp_path / "jaxscvi.json", overwrite="no"),
        lambda: model.get_latent_representation(None, None, "False"),
    ):
        with pytest.raises(TypeError, match="must be True or False"):
            call()
    model.save(tmp_path, True)
