"""Counts on disk: the same results as in memory, and clear errors for files that go wrong."""

import tracemalloc

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from jaxscvi import SCVI, Files, datasets
from jaxscvi.data import dataset, on_disk, stream
from jaxscvi.train import feed
from jaxscvi.train.placement import Placement

QUIET = {"enable_progress_bar": False}


@pytest.fixture(autouse=True)
def small_files_stream(monkeypatch):
    monkeypatch.setattr(stream, "IN_MEMORY_ENTRIES", 0)
    monkeypatch.setattr(feed, "_BUFFER_ENTRIES", 20_000)
    for module in (on_disk, dataset):
        monkeypatch.setattr(module, "BLOCK_ENTRIES", 15_000)


def attach(model, source, folder):
    model.save(folder / "model", overwrite=True)
    return SCVI.load(folder / "model", source)


@pytest.mark.parametrize("name", ["cells.h5ad", "cells.zarr"])
@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_matrix, sparse.csr_matrix.toarray])
def test_streamed_outputs_equal_those_in_memory(adata, model, write, name, form, tmp_path):
    adata.X = form(adata.X)
    streamed = attach(model, write(adata[:, ::-1].copy(), name), tmp_path)
    assert streamed._require_data().data.on_disk
    rows = [599, 5, 1, 5, *range(100, 400)]
    np.testing.assert_array_equal(
        streamed.get_latent_representation(indices=rows), model.get_latent_representation()[rows]
    )
    tables = [
        m.differential_expression(groupby="cell_type", group1="type0") for m in (streamed, model)
    ]
    pd.testing.assert_frame_equal(*(table.sort_index() for table in tables), rtol=1e-3)


def test_several_files_a_layer_and_subsets(adata, write):
    adata.layers["counts"], adata.X = adata.X, None
    paths = [write(adata[:250].copy(), "a.h5ad"), write(adata[250:, ::-1].copy(), "b.zarr")]
    mask, genes = np.arange(600) % 3 > 0, ["gene7", "gene2", "gene50"]
    model = SCVI(paths, layer="counts", batch_key="file", cells=mask, genes=genes)
    cells = model.get_cells()
    np.testing.assert_array_equal(cells.counts, adata[mask, genes].layers["counts"].toarray())
    np.testing.assert_array_equal(cells.batch, (np.arange(600) >= 250)[mask])
    assert model.schema.batches == ["a", "b"]

    files = Files(paths)
    files.obs["half"] = np.arange(600) % 2
    assert SCVI(files, layer="counts", batch_key="half").schema.batches == ["0", "1"]
    files.obs = files.obs.sort_values("half")
    with pytest.raises(ValueError, match="no longer match the counts"):
        SCVI(files, layer="counts")


def test_a_view_of_a_backed_file_streams(adata, write):
    backed = anndata.read_h5ad(write(adata), backed="r")
    model = SCVI(backed[[9, 3, 400], ::-2])
    assert model._require_data().data.on_disk
    np.testing.assert_array_equal(model.get_cells().counts, adata.X.toarray()[[9, 3, 400], ::-2])


def test_a_sorted_file_fits_as_well_as_memory(adata, model, write):
    streamed = SCVI(
        write(adata[adata.obs.sort_values(["batch", "cell_type"]).index].copy()), batch_key="batch"
    )
    streamed.train(**QUIET)
    assert streamed.get_elbo(adata) == pytest.approx(model.get_elbo(), abs=1)
    for name, values in model.variables["statistics"].items():
        np.testing.assert_allclose(streamed.variables["statistics"][name], values, rtol=1e-4)


class FakeData:
    on_disk = True

    def __init__(self, n_cells):
        self.counts = np.empty((0, 100))
        self.facts = stream.CellFacts(None, np.full(n_cells, 3), None, None)


@given(st.integers(2, 60_000), st.sampled_from([2, 7, 100, 128]))
def test_an_epoch_sees_every_cell_and_each_buffer_the_whole_file(n_cells, batch_size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(feed, "_BUFFER_ENTRIES", 20_000)
        rows = np.arange(n_cells)
        feeder = feed.Feed(FakeData(n_cells), rows, min(batch_size, n_cells), Placement())
    buffers = list(feeder.buffers(np.random.default_rng(0)))
    assert np.array_equal(np.unique(buffers), rows)
    assert np.size(buffers) < n_cells + feeder.scans_per_epoch * batch_size * 2
    if n_cells > 1000:
        for buffer in buffers:
            assert np.mean(buffer < n_cells / 3) == pytest.approx(1 / 3, abs=0.05)


def test_memory_does_not_follow_the_size_of_the_counts(write, monkeypatch, tmp_path):
    monkeypatch.setattr(feed, "_BUFFER_ENTRIES", 200_000)
    counts = sparse.csr_matrix(np.random.default_rng(0).integers(1, 4, (12_000, 500), np.int8))
    path = write(anndata.AnnData(counts))
    for module in (on_disk, dataset):
        monkeypatch.setattr(module, "BLOCK_ENTRIES", 150_000)

    def run():
        model = SCVI(path, n_hidden=4, gene_likelihood="poisson")
        model.train(1, **QUIET)
        model.write_normalized_expression(tmp_path / "out.h5ad", overwrite=True)

    run()  # Compiling takes memory of its own.
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < counts.nnz * 8 / 3


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["out.h5ad", "out.zarr"])
def test_expression_is_written_to_disk(model, name, tmp_path):
    options = {"gene_list": ["gene3", "gene1"], "library_size": 1e4, "indices": slice(20, None)}
    for overwrite in (False, True):
        model.write_normalized_expression(tmp_path / name, overwrite=overwrite, **options)
    written = on_disk.read_whole(tmp_path / name)
    pd.testing.assert_frame_equal(
        written.to_df(), model.get_normalized_expression(**options), check_index_type=False,
        check_column_type=False,
    )  # fmt: skip
    assert list(written.obs.cell_type) == list(model.adata.obs.cell_type[20:])
    with pytest.raises(FileExistsError, match="overwrite=True"):
        model.write_normalized_expression(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_writing_never_replaces_the_counts_or_a_folder(adata, model, write, tmp_path):
    path = write(adata)
    with pytest.raises(ValueError, match="holds the counts"):
        model.write_normalized_expression(path, path, overwrite=True)
    (tmp_path / "mine.zarr").mkdir()
    with pytest.raises(FileExistsError, match="not a Zarr store"):
        model.write_normalized_expression(tmp_path / "mine.zarr", overwrite=True)


def test_a_truncated_file_or_store(adata, write):
    path, store = write(adata), write(adata, "cells.zarr")
    path.write_bytes(path.read_bytes()[:-5000])
    max(
        (p for p in (store / "X" / "data").rglob("*") if p.is_file()),
        key=lambda p: p.stat().st_size,
    ).unlink()
    for damaged in (path, store):
        with pytest.raises(OSError, match=f"{damaged.name} cannot be read.*truncated"):
            SCVI(damaged)


def test_a_file_that_changes_stops_training_and_the_model_is_kept(adata, model, write, tmp_path):
    path = write(adata)
    streamed = attach(model, path, tmp_path)
    with h5py.File(path, "r+") as file:
        file["X/data"][30_000] += 1
    with pytest.raises(OSError, match=r"cells\.h5ad changed after it was opened"):
        streamed.train(**QUIET)
    assert np.isfinite(streamed.get_elbo(adata))


def test_genes_that_do_not_match(adata, write):
    paths = [write(adata, "a.h5ad"), write(adata[:, 2:].copy(), "b.h5ad")]
    assert SCVI(paths).schema.genes == list(adata.var_names[2:])
    with pytest.raises(ValueError, match=r"b\.h5ad: Unknown gene 'gene1'"):
        SCVI(paths, genes=["gene1", "gene5"])
    assert SCVI(paths, genes=adata.var_names[2:]).vae.config.n_genes == 98


def test_a_large_csc_matrix_and_bad_values_name_the_file(adata, write, monkeypatch):
    monkeypatch.setattr(on_disk, "MAX_CSC_ENTRIES", 1000)
    with pytest.raises(ValueError, match=r"cells\.h5ad is stored by gene.*tocsr"):
        SCVI(write(anndata.AnnData(adata.X.tocsc())))
    adata.layers["counts"], adata.X = adata.X.copy(), adata.X.toarray()
    adata.X[450, 7] = np.nan
    with pytest.raises(
        ValueError, match=r"cells\.h5ad holds 1 NaN.*'cell450' \(row 450\).*'gene7'"
    ):
        SCVI(write(adata))
    adata.X = np.log1p(adata.layers["counts"].toarray())
    with pytest.raises(ValueError, match=r"log-normalised.*layer='counts'"):
        SCVI(write(adata))


def test_hundreds_of_batches_share_a_few_patterns(train):
    adata = datasets.simulate(3000, 60)
    adata.obs["lane"] = adata.obs.batch.cat.codes.astype(int) * 100 + np.arange(3000) % 100
    lanes, batches = train(adata, batch_key="lane"), train(adata)
    assert lanes.variables["params"]["rho_offsets"]["kernel"].shape == (32, 60)
    assert lanes.get_elbo() > batches.get_elbo() - 3
    table = lanes.differential_expression(groupby="cell_type", group1="type0", mode="vanilla")
    assert set(adata.var.marker_of[table.index[:4]]) == {"type0"}
