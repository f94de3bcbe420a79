"""A batch is known by its counts, not by its name."""

import itertools

import anndata
import numpy as np
import pytest
from commands import run
from hypothesis import given
from hypothesis import strategies as st

from jaxscvi import SCVI, datasets
from jaxscvi.query import namesakes

pytestmark = pytest.mark.usefixtures("optimised_module")
QUIET = {"enable_progress_bar": False}


@pytest.fixture(scope="module")
def atlas():
    return datasets.simulate(2700, 100, n_batches=3)


@pytest.fixture(scope="module")
def reference(atlas):
    """Trained on 600 cells of the first two batches."""
    model = SCVI(atlas[atlas.obs.batch != "batch2"][:600].copy(), batch_key="batch")
    model.train(**QUIET)
    return model


@pytest.fixture
def stranger(atlas):
    """Another study, whose batch has the name of one of the reference's."""
    cells = atlas[atlas.obs.batch == "batch2"][:300].copy()
    cells.obs["batch"] = "batch0"
    return cells


@pytest.fixture
def later(atlas):
    """Cells of the reference's batches that it has not seen."""
    return atlas[atlas.obs.batch != "batch2"][600:1200].copy()


def test_a_stranger_is_refused_but_can_be_scored(reference, stranger, tmp_path):
    reference.save(tmp_path)
    loaded = SCVI.load(tmp_path, stranger)
    for call in (lambda: reference.get_latent_representation(stranger), loaded.get_imputed_means):
        with pytest.raises(ValueError, match=r"'batch0'.*another batch.*load_query_data"):
            call()
    assert reference.get_elbo(stranger) < reference.get_elbo() - 5


def test_unseen_cells_of_a_known_batch_pass_whole_by_type_thinned_or_treated(reference, later):
    rng, counts = np.random.default_rng(0), later.X.toarray().astype(int)
    thinned, treated = later.copy(), later.copy()
    thinned.X = rng.binomial(counts, 0.3)
    treated.X = rng.binomial(counts, np.where(np.arange(100) % 10, 1, 0.25))
    for cells in (later, later[later.obs.cell_type == "type1"], later[:3], thinned, treated):
        assert len(reference.get_latent_representation(cells)) == cells.n_obs


def test_a_stranger_is_mapped_as_under_a_name_of_its_own_and_is_known_again(
    reference, stranger, later, tmp_path
):
    renamed = stranger.copy()
    renamed.obs["batch"] = "its own"
    mapped, expected = (SCVI.load_query_data(cells, reference) for cells in (stranger, renamed))
    for model in (mapped, expected):
        model.train(**QUIET)
    assert mapped.schema.batches == ["batch0", "batch1", "batch0-query"]
    z = expected.get_latent_representation()
    np.testing.assert_array_equal(mapped.get_latent_representation(), z)

    mapped.save(tmp_path)
    both, order = anndata.concat([later, stranger]), np.random.default_rng(0).permutation(900)
    wanted = np.vstack([reference.get_latent_representation(later), z])
    np.testing.assert_array_equal(SCVI.load(tmp_path, both).get_latent_representation(), wanted)
    with pytest.raises(ValueError, match=r"mixture of .*'batch0-query'.*no order"):
        mapped.get_latent_representation(both[order])


def test_a_query_that_trained_briefly_or_lacked_genes_is_known_again(reference, stranger, tmp_path):
    mapped = SCVI.load_query_data(stranger[:, 10:].copy(), reference)
    mapped.train(2, **QUIET)
    mapped.save(tmp_path)
    for again in (stranger[:, 10:], stranger):
        assert set(SCVI.load(tmp_path, again).get_cells().batch) == {2}


@pytest.mark.parametrize("n_own", [250, 900])
def test_a_stranger_joined_onto_its_namesake_is_refused(reference, stranger, atlas, n_own, write):
    own = atlas[atlas.obs.batch == "batch0"][-n_own:].copy()
    both = anndata.concat([own, stranger])
    with pytest.raises(ValueError, match="another batch"):
        reference.get_latent_representation(both)
    with pytest.raises(ValueError, match="some of the cells of 'batch0' are the model's own"):
        SCVI.load_query_data(both, reference)
    apart = SCVI.load_query_data([write(own, "a.h5ad"), write(stranger, "b.h5ad")], reference)
    assert list(apart.get_cells().batch) == [0] * len(own) + [2] * 300


def test_a_number_that_two_files_use_for_a_batch_is_two_batches(reference, atlas, write, tmp_path):
    paths = []
    for name in ("batch0", "batch2"):
        cells = atlas[atlas.obs.batch == name][:300].copy()
        cells.obs["batch"] = cells.obs["donor"] = 0
        paths.append(write(cells, f"{name}.h5ad"))
    model, expected = SCVI(paths, batch_key="batch"), ["0-batch0", "0-batch2"]
    assert (
        model.schema.batches
        == SCVI.load_query_data(paths, reference).schema.batches[2:]
        == expected
    )
    assert SCVI(paths, batch_key="donor").schema.batches == ["0"]
    model.train(5, **QUIET)
    model.save(tmp_path / "model")
    assert list(SCVI.load(tmp_path / "model", paths).get_cells().batch) == [0] * 300 + [1] * 300


def test_a_known_batch_that_lacks_genes_maps_and_opens_again(reference, later, tmp_path):
    mapped = SCVI.load_query_data(later[:, 5:], reference)
    mapped.save(tmp_path)
    np.testing.assert_array_equal(
        SCVI.load(tmp_path, later[:, 5:]).get_latent_representation(),
        mapped.get_latent_representation(),
    )


def test_a_later_release_keeps_its_known_batches_and_adapts_to_the_rest(reference, atlas, later):
    release = atlas[:900].copy()
    mapped, known = SCVI.load_query_data(release, reference), (release.obs.batch != "batch2").values
    mapped.train(3, **QUIET)
    assert mapped.schema.batches == ["batch0", "batch1", "batch2"]
    np.testing.assert_array_equal(
        mapped.get_latent_representation()[known],
        reference.get_latent_representation(release[known]),
    )
    unchanged = SCVI.load_query_data(later, reference)
    unchanged.train(**QUIET)
    np.testing.assert_array_equal(
        unchanged.get_latent_representation(), reference.get_latent_representation(later)
    )


def test_the_command_adapts_a_model_without_batches_to_a_new_study_alone(write, tmp_path):
    # With only 600 training cells, the model's own errors can reach the limit for adapting.
    atlas = datasets.simulate(5400, 100, n_batches=3)
    own, new = (atlas[atlas.obs.batch == name].copy() for name in ("batch0", "batch2"))
    model = SCVI(own[:1500].copy())
    model.train(**QUIET)
    model.save(tmp_path / "model")
    paths = write(own[1500:].copy(), "own.h5ad"), write(new[:300].copy(), "new.h5ad")
    run("embed", tmp_path / "model", paths[0], "-o", tmp_path / "same")
    assert not (tmp_path / "same" / "model").exists()

    run("embed", tmp_path / "model", *paths, "-o", tmp_path / "both")
    result = anndata.read_h5ad(tmp_path / "both" / "result.h5ad")
    assert (
        list(result.obs.pop("jaxscvi_batch")) == ["reference"] * (own.n_obs - 1500) + ["new"] * 300
    )
    adapted = SCVI.load(tmp_path / "both" / "model")
    np.testing.assert_array_equal(adapted.get_latent_representation(result), result.obsm["X_scVI"])


def test_the_command_takes_a_name_as_another_batch_in_each_input(
    reference, stranger, later, write, tmp_path
):
    reference.save(tmp_path / "model")
    paths = write(later, "later.h5ad"), write(stranger, "study.h5ad")
    run("embed", tmp_path / "model", *paths, "-o", tmp_path / "out")
    obs = anndata.read_h5ad(tmp_path / "out" / "result.h5ad").obs
    assert list(obs.batch) == [*later.obs.batch, *["batch0-study"] * 300]
    assert set(obs.batch_input[600:]) == {"batch0"}


@given(st.integers(0, 1000))
def test_the_path_through_the_batches_is_the_best_of_all(seed):
    scores = np.random.default_rng(seed).normal(0, namesakes._SWITCH, (5, 3))

    def worth(path):
        return scores[np.arange(5), path].sum() - namesakes._SWITCH * np.count_nonzero(
            np.diff(path)
        )

    best = max(map(worth, itertools.product(range(3), repeat=5)))
    assert worth(namesakes._best_path(scores)) == pytest.approx(best)
