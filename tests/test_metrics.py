import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import silhouette_score

from jaxscvi import metrics

RNG = np.random.default_rng(0)


def test_uniform_corruption_zeroes_nine_in_ten_of_a_tenth_of_the_non_zeros(adata):
    corrupted, entries = metrics.corrupt(adata)
    before, after = adata.X.toarray(), corrupted.X.toarray()
    assert len(entries.counts) == round(adata.X.nnz / 10)
    np.testing.assert_array_equal(before[entries[:2]], entries.counts)
    assert np.mean(after[entries[:2]] == 0) == pytest.approx(0.9, abs=0.02)
    assert (before != after).sum() == (after[entries[:2]] == 0).sum()
    assert metrics.imputation_error(before + 2, entries) == 2


def test_binomial_corruption_thins_a_tenth_of_all_entries(adata):
    corrupted, entries = metrics.corrupt(adata, "binomial")
    left = corrupted.X.toarray()[entries[:2]]
    assert len(left) == 6000
    assert left.sum() / entries.counts.sum() == pytest.approx(0.2, abs=0.01)
    assert (adata.X - corrupted.X).sum() == (entries.counts - left).sum()


def test_scores_of_clusters_far_apart_and_of_none():
    labels = np.repeat(["a", "b", "c"], 200)
    noise = RNG.normal(size=(600, 2))
    apart = noise + 1000 * np.arange(3).repeat(200)[:, None]
    assert metrics.silhouette(apart, labels) > 0.99
    assert metrics.clustering_scores(apart, labels, 3) == pytest.approx({"ari": 1, "nmi": 1})
    assert abs(metrics.clustering_scores(noise, labels, 3)["ari"]) < 0.02
    assert metrics.batch_mixing_entropy(apart, labels) == 0
    assert metrics.batch_mixing_entropy(noise, labels) == pytest.approx(np.log(3), abs=0.05)
    with pytest.raises(ValueError, match="1 are missing"):
        metrics.silhouette(noise, [None, *labels[1:]])


@given(st.integers(0, 1000), st.integers(2, 30))
def test_the_silhouette_is_scikit_learns(seed, n_labels):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.r_[0, 1, rng.integers(n_labels, size=48)])
    points = rng.normal(labels[:, None] % 3, size=(50, 4))
    assert metrics.silhouette(points, labels) == pytest.approx(silhouette_score(points, labels))


def test_a_sample_of_cells_estimates_the_score_of_all():
    rng = np.random.default_rng(0)
    labels = np.arange(3000) // 1000
    points = rng.normal(labels[:, None], size=(3000, 5))
    proteins = np.exp(points + rng.normal(3, 0.5, points.shape))
    for score, other in ((metrics.silhouette, labels), (metrics.protein_enrichment, proteins)):
        exact, sampled = score(points, other, n_cells=None), score(points, other, n_cells=600)
        assert sampled == pytest.approx(exact, rel=0.06) and sampled != exact


def test_protein_enrichment_runs_from_chance_to_its_ceiling():
    proteins = RNG.lognormal(3, 1, (501, 5))
    centred = np.log1p(proteins) - np.log1p(proteins).mean(axis=1, keepdims=True)
    assert metrics.protein_enrichment(centred, proteins) == pytest.approx(500 / 100)
    assert metrics.protein_enrichment(RNG.normal(size=(501, 3)), proteins) == pytest.approx(
        1, abs=0.1
    )


@given(st.integers(0, 1000))
def test_de_auroc_is_the_share_of_pairs_in_the_right_order(seed):
    scores, p = np.random.default_rng(seed).normal(size=30), np.resize([0.01, 0.2, 0.06], 30)
    ordered = np.abs(scores[p < 0.05, None]) > np.abs(scores[p >= 0.05])
    assert metrics.de_auroc(scores, p) == pytest.approx(ordered.mean())


@pytest.mark.parametrize("share", [0.1, 0.4, 0.7])
def test_idr_finds_a_planted_share_whatever_the_scales(share):
    rng = np.random.default_rng(0)
    signal = rng.multivariate_normal([2.5, 2.5], [[1, 0.8], [0.8, 1]], 4000)
    first, second = np.where(rng.random((4000, 1)) < share, signal, rng.normal(size=(4000, 2))).T
    assert metrics.idr(np.exp(first), second**3) == pytest.approx(share, abs=0.05)
