import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

from jaxscvi.compiler import products
from jaxscvi.compiler.cpu_forms import log, log1p, one_hot_product, row_sums
from jaxscvi.compiler.programs import Program

# About one float32 in a thousand, from the least normal one to the largest.
POSITIVE = np.arange(0x00800000, 0x7F800000, 1009, dtype=np.int32).view(np.float32)
AROUND_ONE = 1 + np.arange(-2000, 2000, dtype=np.float32) * 2**-23


def test_log_is_within_rounding_of_numpy_over_all_floats():
    t = np.concatenate([POSITIVE[POSITIVE < 1e38], AROUND_ONE])
    np.testing.assert_allclose(log(t), np.log(t, dtype=float), rtol=4e-7)
    np.testing.assert_allclose(log(POSITIVE[-1]), 88.7228, rtol=1e-5)


def test_log1p_keeps_the_digits_of_small_numbers():
    u = POSITIVE[(POSITIVE > 1e-36) & (POSITIVE < 1e38)]
    u = np.concatenate([[0], u, -u[u < 1]], dtype=np.float32)
    np.testing.assert_allclose(log1p(u), np.log1p(u, dtype=float), rtol=4e-7)


@pytest.mark.parametrize(("function", "expected"), [(log, np.log), (log1p, np.log1p)])
def test_the_edges_of_the_domain_and_beyond_match_numpy(function, expected):
    t = np.float32([0, -0.0, -1e-9, -1, -1.5, -3e38, np.nan, -np.nan, np.inf, -np.inf])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(function(t), expected(t), rtol=1e-6)


@pytest.mark.parametrize(("function", "offset"), [(log, 0), (log1p, 1)])
def test_two_derivatives_match_the_closed_form(function, offset):
    t = np.float32([*np.logspace(-8, 8, 200), 1, 2**0.5])
    first, second = jax.grad(function), jax.grad(jax.grad(function))
    np.testing.assert_allclose(jax.jit(jax.vmap(first))(t), 1 / (t + offset), rtol=1e-4)
    np.testing.assert_allclose(jax.jit(jax.vmap(second))(t), -1 / (t + offset) ** 2, rtol=1e-3)


def test_a_lookup_and_its_gradient_are_the_plain_products():
    rng = np.random.default_rng(0)
    one_hot, table = np.eye(5, dtype="f4")[rng.integers(5, size=40)], rng.normal(size=(5, 7))
    table = jax.device_put(table)
    found = [
        jax.value_and_grad(lambda t, f=f: (f(one_hot, t) ** 3).sum())(table)
        for f in one_hot_product
    ]
    chex.assert_trees_all_close(*found, rtol=1e-5)
    one_hot[3] = np.nan
    np.testing.assert_allclose(one_hot_product.tuned(one_hot, table), one_hot @ table, rtol=1e-6)


def test_row_sums_match_numpy():
    values = np.random.default_rng(0).random((9, 333), np.float32)
    np.testing.assert_allclose(row_sums(values), values.sum(axis=1, dtype=float), rtol=1e-6)


@pytest.mark.parametrize("shape", [(300, 20), (20, 300)])
def test_a_rounded_product_and_its_gradients_are_near_the_plain_ones(shape):
    rng = np.random.default_rng(0)
    x, weights = (rng.normal(size=size).astype("f4") for size in ((16, shape[0]), shape))
    by_result = rng.normal(size=(16, shape[1])).astype("f4")
    result, backward = jax.vjp(products.bfloat16_product, x, weights)
    expected = x @ weights, by_result @ weights.T, x.T @ by_result
    for found, plain in zip((result, *backward(by_result)), expected, strict=True):
        assert found.dtype == np.float32
        assert 1e-4 < np.linalg.norm(found - plain) / np.linalg.norm(plain) < 2**-8


def test_only_a_wide_matrix_in_float32_is_rounded_and_only_where_that_is_faster(monkeypatch):
    def is_rounded(shape, n_outputs):
        layer, x = nn.Dense(n_outputs, dot_general=products.quick_dot), np.ones(shape, "f4")
        return "bf16" in str(jax.make_jaxpr(layer.init_with_output)(jax.random.key(0), x))

    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setitem(products.__cpu_features__, "AVX512BF16", True)
    assert is_rounded((4, 256), 256)
    assert not is_rounded((4, 256), 8) and not is_rounded((4, 3, 256), 256)
    monkeypatch.setitem(products.__cpu_features__, "AVX512BF16", False)
    assert not is_rounded((4, 256), 256)


def test_other_platforms_get_the_plain_forms(monkeypatch):
    def lowered():
        return str(jax.make_jaxpr(lambda t: log(t))(AROUND_ONE))

    assert "bitcast" in lowered()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert "bitcast" not in lowered()


def test_a_program_gets_large_nested_sums_right():
    """With its default options, jaxlib 0.10.2 does not."""

    def nested(weights, x):
        return weights[:, 0] - (weights * (x.sum(axis=-1)[..., None] + x - weights)).sum(axis=-1)

    x = np.random.default_rng(0).normal(size=(20_000, 3, 3)).astype(np.float32)
    np.testing.assert_allclose(Program(nested)(x[0], x), nested(x[0], x), atol=1e-4)
