"""The core inside a larger JAX program: sparse counts, export, and meshes."""

import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO, BCSR
from numpyro.infer import Trace_ELBO
from scipy import sparse

from jaxscvi import core
from jaxscvi.core.sparse import PaddedRows, dense, to_scipy, with_row_per_cell

KEY = jax.random.key(0)
OPTIMIZER = optax.sgd(1e-3)
ORDER = np.arange(96).reshape(3, 32) * 5
KINDS = {
    "csr_matrix": sparse.csr_matrix,
    "csc_array": sparse.csc_array,
    "csr with repeats": lambda x: (
        lambda m: sparse.csr_array(
            ((m.data / 2).repeat(2), m.indices.repeat(2), 2 * m.indptr), m.shape
        )
    )(sparse.csr_array(x)),
    "coo_matrix": sparse.coo_matrix,
    "BCOO": lambda x: BCOO.fromdense(x, nse=np.count_nonzero(x) + 9),
    "batched BCOO": lambda x: BCOO.fromdense(x, n_batch=1),
    "BCSR": BCSR.fromdense,
}


@pytest.fixture(scope="module")
def shallow(model):
    cells = model.get_cells()
    return cells._replace(counts=cells.counts * (np.random.default_rng(0).random((600, 100)) < 0.1))


@pytest.fixture
def state(model):
    return core.init(model.vae, KEY, model.variables, OPTIMIZER)


@pytest.mark.parametrize("kind", KINDS)
def test_sparse_counts_give_what_dense_ones_do(model, state, shallow, kind):
    def results(cells):
        arguments = (model.vae, model.variables, KEY, cells)
        return (
            core.summarise(model.vae.config, cells),
            core.train_step(state, cells.take(ORDER[0]))[1],
            core.train_epoch(state, cells, ORDER)[0].variables,
            core.train_epoch(state, jax.device_put(cells), ORDER)[1],
            core.encode(model.vae, model.variables, cells),
            jax.jit(core.elbo, static_argnums=0)(*arguments),
        )

    cells = shallow._replace(counts=KINDS[kind](shallow.counts))
    chex.assert_trees_all_close(results(cells), results(shallow), rtol=1e-4, atol=1e-4)
    assert isinstance(jax.device_put(cells).counts, PaddedRows)


def test_sparse_counts_made_inside_jit_or_given_to_numpyro(model, state, shallow):
    def loss(counts):
        return core.train_epoch(state, shallow._replace(counts=counts), ORDER)[1].loss

    found = jax.jit(loss)(BCOO.fromdense(shallow.counts))
    np.testing.assert_allclose(found, loss(shallow.counts), rtol=1e-5)

    def bound(cells):
        arguments = (model.vae, model.variables, cells, 50)
        return float(Trace_ELBO().loss(KEY, {}, core.model, core.guide, *arguments))

    cells = shallow._replace(counts=sparse.csr_array(shallow.counts))
    assert bound(cells) == pytest.approx(bound(shallow), rel=1e-5)


def test_a_penalty_sees_dense_counts(paper, shallow):
    penalties = [lambda params, terms, cells: cells.counts.sum(axis=1)]
    state = core.init(paper.vae, KEY, paper.variables, OPTIMIZER, penalties=penalties)
    _, info = core.train_epoch(
        state, shallow._replace(counts=sparse.csr_array(shallow.counts)), ORDER
    )
    expected = shallow.counts[ORDER].sum(axis=2).mean(axis=1)
    np.testing.assert_allclose(info.loss + info.elbo, expected, rtol=1e-4)


def test_sparse_minibatches_compile_once(state, shallow, compiled):
    cells = shallow._replace(counts=sparse.csr_matrix(shallow.counts))
    state, _ = core.train_step(state, cells.take(ORDER[0]))
    compiled()
    for rows in np.random.default_rng(0).integers(600, size=(20, 32)):
        state, _ = core.train_step(state, cells.take(rows))
    assert compiled() == []


@given(st.integers(1, 9), st.sampled_from([1, 5, 64]), st.floats(0, 1), st.integers(0, 99))
def test_padded_rows_hold_the_same_matrix(n_cells, n_genes, density, seed):
    matrix = sparse.random_array((n_cells, n_genes), density=density**3, rng=seed, dtype="f4")
    padded = with_row_per_cell(matrix)
    np.testing.assert_array_equal(to_scipy(padded).toarray(), matrix.toarray())
    np.testing.assert_array_equal(dense(padded), matrix.toarray())
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(padded)) <= matrix.toarray().nbytes


def test_rows_out_of_range_do_not_train(model, state):
    cells = jax.device_put(model.get_cells())
    for row in (600, -1):
        order = np.where(ORDER == 5, row, ORDER)
        for given_as in (np.asarray, jax.device_put):
            with pytest.raises(
                IndexError, match=f"order holds row {row}, but the cells are 0 to 599"
            ):
                core.train_epoch(state, cells, given_as(order))
        after, info = jax.jit(core.train_epoch)(state, cells, order)
        assert np.isnan(info.loss).all()
        assert np.isnan(core.encode(model.vae, after.variables, cells).z_loc).all()
    with pytest.raises(IndexError, match="row 600"):
        cells.take(np.array([0, 600]))
    with pytest.raises(ValueError, match="one row per cell"):
        core.train_epoch(state, cells._replace(batch=cells.batch[:100]), ORDER)
    narrow, wide = (core.train_epoch(state, cells, (ORDER // 4).astype(t))[1] for t in ("u1", "i4"))
    chex.assert_trees_all_close(narrow, wide)
    for order in (np.arange(32), ORDER / 1):
        with pytest.raises(ValueError, match=r"shape \(steps, minibatch\)"):
            core.train_epoch(state, cells, order)


def test_only_a_new_optimiser_object_compiles_again(model, compiled):
    def run(optimizer):
        core.train_epoch(core.init(model.vae, KEY, model.variables, optimizer), cells, ORDER)
        return sum("train_epoch" in name for name in compiled())

    cells = model.get_cells()
    assert [run(core.default_optimizer(77, 600, 100)) for _ in range(2)] == [1, 0]
    assert [run(optax.sgd(1e-3)) for _ in range(2)] == [1, 1]


def test_the_encoder_exports_for_any_number_of_cells(model, tmp_path):
    (n,) = jax.export.symbolic_shape("n")
    shapes = core.Cells(jax.ShapeDtypeStruct((n, 100), "f4"), jax.ShapeDtypeStruct((n,), "i4"))
    encode = jax.jit(lambda cells: core.encode(model.vae, model.variables, cells))
    exported = jax.export.deserialize(jax.export.export(encode)(shapes).serialize())
    for n_cells in (1, 37):
        found = exported.call(model.get_cells(indices=slice(n_cells)))
        expected = model.get_latent_representation(indices=slice(n_cells))
        np.testing.assert_allclose(found.z_loc, expected, atol=1e-5)


@pytest.mark.parametrize("case", ["shard_map", "make_mesh"])
def test_training_on_four_devices(case):
    script = Path(__file__).with_name("meshes.py")
    done = subprocess.run([sys.executable, script, case], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
