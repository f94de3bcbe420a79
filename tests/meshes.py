"""Checks for `test_pipelines.py` that need four devices, and so a process of their own."""

import sys
from unittest.mock import patch

import jax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)

import chex  # noqa: E402
import numpy as np  # noqa: E402
import optax  # noqa: E402
from jax.sharding import NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402

from jaxscvi import SCVI, core, datasets  # noqa: E402
from jaxscvi.compiler import products  # noqa: E402

KEY, ORDER = jax.random.key(0), np.arange(192).reshape(3, 64)
adata, mesh = datasets.simulate(), jax.make_mesh((4,), ("cells",))
cells = core.Cells(adata.X.toarray(), adata.obs.batch.cat.codes.to_numpy(np.int32))


def start(objective=core.negative_elbo, **options):
    vae = core.VAE(core.Config(100, 2, **options))
    variables = core.init_variables(vae, KEY, core.summarise(vae.config, cells))
    return core.init(vae, KEY, variables, optax.sgd(1e-3), objective=objective)


def put(tree, *axes):
    return jax.device_put(tree, NamedSharding(mesh, P(*axes)))


def assert_close(found, expected):
    chex.assert_trees_all_close(*jax.device_get((found, expected)), rtol=1e-4, atol=1e-6)


def shard_map():
    def without_noise(params, terms, cells, model):
        centre = {"z": terms.posterior.z_loc}
        context = model.context(cells, cells.n_cells, False)
        return terms.kl_z + terms.kl_library - model.log_likelihood(centre, cells, context)

    step = jax.shard_map(core.train_step, mesh=mesh, in_specs=(P(), P("cells")), out_specs=P())
    state = start(without_noise, use_batch_norm="none", input_dropout_rate=0.0)
    minibatch = cells.take(ORDER[0])
    alone, shared = core.train_step(state, minibatch), jax.jit(step)(state, put(minibatch, "cells"))
    assert_close(shared[0].variables, alone[0].variables)
    assert_close(shared[1].loss, alone[1].loss)

    # With batch norm and noise, the loop is the step, and each device has noise of its own.
    specs = (P(), P(), P(None, "cells"))
    epoch = jax.jit(jax.shard_map(core.train_epoch, mesh=mesh, in_specs=specs, out_specs=P()))
    state = first = put(start())
    for rows in ORDER:
        state, _ = jax.jit(step)(state, put(cells.take(rows), "cells"))
    assert_close(epoch(first, put(cells), put(ORDER, None, "cells"))[0].variables, state.variables)
    squared = start(lambda *_, key: jax.random.normal(key) ** 2)
    losses = [
        jax.jit(step)(put(squared.replace(key=key)), put(minibatch, "cells"))[1].loss
        for key in jax.random.split(KEY, 300)
    ]
    assert 0.3 < np.var(losses) < 0.8  # The mean of four chi-squares has 1/2, and of one, 2.

    # A product in bfloat16 has gradients of its own, which the devices must still share.
    with patch.dict(products.__cpu_features__, AVX512BF16=True):
        weights, x = np.ones((256, 128), "f4"), np.ones((8, 256), "f4")
        gradient = jax.grad(lambda w, x: jax.lax.psum(products.quick_dot(x, w).sum(), "cells"))
        shared = jax.shard_map(gradient, mesh=mesh, in_specs=(P(), P("cells")), out_specs=P())
        assert_close(jax.jit(shared)(put(weights), put(x, "cells")), 8 * weights)

    # Devices that each hold weights of their own are separate runs.
    def own_run(scale, minibatch):
        params = jax.tree.map(lambda x: x * scale[0], plain.variables["params"])
        own = plain.replace(variables={**plain.variables, "params": params})
        return core.train_step(own, minibatch)[1].loss[None]

    plain, scales = start(), np.float32([1, 0.9, 0.8, 0.7])
    each = jax.shard_map(own_run, mesh=mesh, in_specs=P("cells"), out_specs=P("cells"))
    found = jax.device_get(jax.jit(each)(put(scales, "cells"), put(minibatch, "cells")))
    assert_close(found[3:], own_run(scales[3:], cells.take(ORDER[0, 48:])))


def make_mesh():
    state, minibatch = start(), cells.take(ORDER[0])
    step, epoch = core.train_step(state, minibatch), core.train_epoch(state, cells, ORDER)
    z = core.encode(state.vae, epoch[0].variables, cells).z_loc
    elbo = core.elbo(state.vae, epoch[0].variables, KEY, cells)

    def check():
        found = core.train_step(put(state), put(minibatch, "cells"))
        assert_close((found[0].variables, found[1]), (step[0].variables, step[1]))
        for data, order in (
            (put(cells), put(ORDER, None, "cells")),
            (put(cells, "cells"), ORDER),
        ):
            found = core.train_epoch(put(state), data, order)
            assert_close((found[0].variables, found[1]), (epoch[0].variables, epoch[1]))
        variables, split = found[0].variables, put(cells, "cells")
        np.testing.assert_allclose(core.encode(state.vae, variables, split).z_loc, z, atol=1e-4)
        np.testing.assert_allclose(core.elbo(state.vae, variables, KEY, cells), elbo, rtol=1e-4)

    def wrapped(**options):
        model = SCVI(adata, batch_key="batch")
        model.train(2, enable_progress_bar=False, **options)
        return model.get_latent_representation()

    alone = wrapped()
    check()
    np.testing.assert_allclose(wrapped(devices=mesh), alone, atol=2e-3)
    np.testing.assert_allclose(wrapped(accelerator="cpu", devices=4), alone, atol=2e-3)
    moved = SCVI(adata, batch_key="batch")
    moved.to_device("cpu:2")
    moved.train(2, enable_progress_bar=False)
    assert jax.tree.leaves(moved.variables)[0].devices() == {moved.device} == {jax.devices()[2]}
    np.testing.assert_allclose(moved.get_latent_representation(), alone, atol=2e-3)
    with jax.set_mesh(mesh):
        check()
        np.testing.assert_allclose(wrapped(devices=mesh), alone, atol=2e-3)


{"shard_map": shard_map, "make_mesh": make_mesh}[sys.argv[1]]()
