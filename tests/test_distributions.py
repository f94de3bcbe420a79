import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer import MCMC, NUTS
from scipy import special, stats

from jaxscvi.distributions import ZINB, NegativeBinomial, sampling


def scipy_zinb(x, mu, theta, gate):
    count = stats.nbinom.logpmf(x, theta, theta / (theta + mu))
    return np.where(x == 0, np.logaddexp(gate, count), count) - np.logaddexp(0, gate)


def gamma_function_zinb(x, mu, theta, gate):
    """For a `theta` so large that SciPy's `p` rounds away, and for fractional counts."""
    count = -special.betaln(theta, x + 1) - np.log(x + theta) - theta * np.log1p(mu / theta)
    count -= x * np.log1p(theta / mu)
    return np.where(x == 0, np.logaddexp(gate, count), count) - np.logaddexp(0, gate)


def numpyro_zinb(x, mu, theta, gate):
    return dist.ZeroInflatedNegativeBinomial2(mu, theta, gate_logits=gate).log_prob(x)


def ours(x, mu, theta, gate):
    return ZINB(mu, theta, gate, validate_args=False).log_prob(x)


def grid(*axes):
    return np.array(list(itertools.product(*axes))).T


def relative_error(found, expected):
    return np.max(np.abs(np.asarray(found) - expected) / (1 + np.abs(expected)))


USUAL = grid(
    [0, 1, 2, 7, 100, 1000, 5000], np.logspace(-4, 3, 15), np.logspace(-2, 3, 11), [-9, 0, 3]
)


def test_float32_values_match_scipy():
    assert relative_error(ours(*USUAL), scipy_zinb(*USUAL)) < 1e-4
    x, mu, theta, _ = USUAL
    expected = stats.nbinom.logpmf(x, theta, theta / (theta + mu))
    assert relative_error(NegativeBinomial(mu, theta).log_prob(x), expected) < 1e-4


def test_float64_values_match_scipy():
    with jax.enable_x64():
        assert relative_error(ours(*USUAL), scipy_zinb(*USUAL)) < 1e-8


def test_extreme_parameters_give_accurate_values_and_finite_gradients():
    points = grid([0, 1e-3, 0.5, 1, 1e6], [1e-20, 1e-8, 1, 1e6], [1e-6, 1, 1e8], [-100, 0, 100])
    assert relative_error(ours(*points), gamma_function_zinb(*points)) < 2e-2
    assert np.isfinite(jax.vmap(jax.grad(ours, (1, 2, 3)))(*points)).all()


def test_the_limits_of_float32_and_of_shape():
    assert ours(0, np.inf, 2.0, 0.0) == pytest.approx(np.log(0.5))
    found = NegativeBinomial(5.0, 1e35).log_prob(10_000)
    assert found == pytest.approx(stats.poisson.logpmf(10_000, 5), rel=1e-4)
    no_cells = jnp.ones((0, 3))
    gradients = jax.grad(lambda p: ours(no_cells, *p, 0.0).sum())((no_cells, jnp.ones(3)))
    np.testing.assert_array_equal(gradients[1], np.zeros(3))


def test_valid_input_does_not_trip_debug_nans():
    with jax.debug_nans(True):
        assert ours(1, 2.0, 3.0, 0.0) == pytest.approx(scipy_zinb(1, 2, 3, 0), rel=1e-5)
        assert jax.grad(ours, 1)(1, 2.0, 3.0, 0.0) == pytest.approx(-0.3)


def test_a_mean_of_zero_is_certain_of_zero():
    assert NegativeBinomial(0.0, 2.0).log_prob(0) == 0
    assert NegativeBinomial(0.0, 2.0).log_prob(1) == -np.inf
    assert jax.grad(lambda mu: NegativeBinomial(mu, 2.0).log_prob(0))(0.0) == -1


@pytest.mark.parametrize(("x64", "tolerance"), [(False, 2e-3), (True, 1e-7)])
def test_gradients_match_autodiff_of_numpyro(x64, tolerance):
    def gradients(log_prob):
        def on_log_scale(x, log_mu, log_theta, gate):
            return log_prob(x, jnp.exp(log_mu), jnp.exp(log_theta), gate)

        x, mu, theta, gate = USUAL
        return np.array(
            jax.vmap(jax.grad(on_log_scale, (1, 2, 3)))(x, np.log(mu), np.log(theta), gate)
        )

    with jax.enable_x64():
        expected = gradients(numpyro_zinb)
        assert relative_error(numpyro_zinb(*USUAL), np.asarray(ours(*USUAL))) < 1e-5
    with jax.enable_x64(x64):
        assert relative_error(gradients(ours), expected) < max(tolerance, 1e-5)


@given(st.integers(0, 10_000), st.floats(-9, 7), st.floats(-4.6, 7), st.floats(-20, 20))
def test_any_point_matches_scipy(x, log_mu, log_theta, gate):
    point = float(x), np.exp(log_mu), np.exp(log_theta), gate
    assert relative_error(jax.jit(ours)(*np.float32(point)), scipy_zinb(*point)) < 2e-3


def test_a_row_shared_by_all_cells_gets_the_sum_of_their_gradients():
    rng = np.random.default_rng(0)
    x, rows = rng.poisson(2, (5, 3)), tuple(rng.uniform(0.5, 2, (3, 1, 3)).astype(np.float32))
    found, expected = (
        jax.grad(lambda p, f=f: (f(x, *p) * np.arange(5)[:, None]).sum())(rows)
        for f in (ours, numpyro_zinb)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


def test_hessian_matches_the_closed_form():
    x, mu, theta, gate = 3.0, 2.0, 1.5, 0.0
    by_theta = special.polygamma(1, x + theta) - special.polygamma(1, theta) + 1 / theta
    by_theta += (x - 2 * mu - theta) / (mu + theta) ** 2
    mixed = (x - mu) / (mu + theta) ** 2
    expected = [
        [(x + theta) / (mu + theta) ** 2 - x / mu**2, mixed, 0],
        [mixed, by_theta, 0],
        [0, 0, -0.25],
    ]
    found = jax.hessian(lambda p: ours(x, *p))(jnp.array([mu, theta, gate]))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_hessian_and_jvp_at_zero_match_numpyro():
    point = jnp.array([2.0, 1.5, -0.3])
    for transform in (jax.hessian, jax.jacfwd):
        found, expected = (transform(lambda p, f=f: f(0, *p))(point) for f in (ours, numpyro_zinb))
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("counts", [ZINB(4.0, 2.0, -0.5), NegativeBinomial(4.0, 2.0)])
def test_moments_and_samples_agree_with_the_probabilities(counts):
    support = np.arange(200)
    mass = np.exp(counts.log_prob(support))
    assert mass.sum() == pytest.approx(1, abs=1e-4)
    assert counts.mean == pytest.approx(mass @ support, rel=1e-4)
    assert counts.variance == pytest.approx(mass @ support**2 - (mass @ support) ** 2, rel=1e-3)
    draws = counts.sample(jax.random.key(0), (40_000,))
    assert counts.support(draws).all()
    np.testing.assert_allclose(np.bincount(draws, minlength=200) / len(draws), mass, atol=0.01)


def test_gamma_draws_follow_scipy():
    concentrations = np.float32([0.1, 0.7, 1, 3, 50, 1e4])
    draws = sampling.gamma(jax.random.key(0), concentrations, (50_000, 6))
    uniforms = stats.gamma.cdf(np.float64(draws), concentrations)
    assert stats.kstest(uniforms, "uniform").pvalue.min() > 0.001
    assert np.abs(np.corrcoef(uniforms.T) - np.eye(6)).max() < 0.02


def test_poisson_quantiles_are_scipys():
    u = np.float32([2**-24, *np.linspace(1e-4, 1 - 1e-4, 4000), 1 - 2**-24])[:, None]
    rate = np.float32([0, 1e-9, 0.01, 1, 7, 15.99, 16, 40, 1000, 1e5])
    counts = np.asarray(sampling.poisson_quantile(u, rate))
    assert (stats.poisson.cdf(counts, rate) > u - 5e-5).all()
    assert (stats.poisson.cdf(counts - 1, rate) < u + 5e-5).all()
    assert (counts <= stats.poisson.isf(1e-9, rate + 1e-12) + 1).all()


def test_the_first_draws_of_the_first_keys_are_as_good_as_any():
    draws = jax.vmap(NegativeBinomial(1000.0, 5.0).sample)(jax.vmap(jax.random.key)(np.arange(300)))
    uniforms = stats.nbinom.cdf(draws, 5, 5 / 1005)
    assert 0.001 < uniforms[0] < 0.999 and stats.kstest(uniforms, "uniform").pvalue > 0.001


def test_draws_of_other_keys_and_entries_are_independent():
    draws = jax.vmap(ZINB(np.full(3000, 5.0), 2.0, -1.0).sample)(
        jax.random.split(jax.random.key(0), 20)
    )
    shifted = [np.roll(draws[0], shift) for shift in (1, 2, 256)]
    assert np.abs(np.corrcoef([*draws, *shifted]) - np.eye(23)).max() < 0.075


@pytest.mark.parametrize("make", [lambda mu, t: ZINB(mu, t, 0.0), NegativeBinomial])
def test_shapes_and_transforms_follow_numpyro(make):
    counts, x = make(jnp.ones((2, 1)), jnp.arange(1.0, 4)), jnp.ones((2, 3))
    assert counts.batch_shape == counts.mean.shape == counts.variance.shape == (2, 3)
    assert counts.expand((5, 2, 3)).sample(jax.random.key(0), (4,)).shape == (4, 5, 2, 3)
    expected = counts.log_prob(x)
    np.testing.assert_allclose(counts.to_event(1).log_prob(x), expected.sum(1), rtol=1e-6)
    np.testing.assert_array_equal(counts.mask(jnp.array([True, False, True])).log_prob(x)[:, 1], 0)
    np.testing.assert_allclose(jax.jit(lambda d: d.log_prob(x))(counts), expected, rtol=1e-5)
    stacked = jax.vmap(lambda mu: make(mu, jnp.arange(1.0, 4)))(jnp.ones((2, 1)))
    np.testing.assert_allclose(
        jax.vmap(lambda d, x: d.log_prob(x))(stacked, x), expected, rtol=1e-5
    )
    with pytest.raises(ValueError, match="mu"):
        make(-1.0, 1.0)


def test_nuts_recovers_known_parameters():
    rng = np.random.default_rng(0)
    x = rng.negative_binomial(3, 3 / (3 + 8), 2000) * (rng.random(2000) > special.expit(-1))

    def model():
        log_mu, log_theta, gate = numpyro.sample("p", dist.Normal(0, 3).expand([3]))
        numpyro.sample("x", ZINB(jnp.exp(log_mu), jnp.exp(log_theta), gate), obs=x)

    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=300, progress_bar=False)
    mcmc.run(jax.random.key(0))
    draws = mcmc.get_samples()["p"]
    assert (draws.std(0) < 0.1).all()
    assert (np.abs(draws.mean(0) - np.array([np.log(8), np.log(3), -1])) < 3 * draws.std(0)).all()
