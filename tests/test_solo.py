import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import average_precision_score, f1_score

from jaxscvi import SCVI
from jaxscvi.external import SOLO


@pytest.fixture(scope="module")
def mixed(simulated):
    """The cells; then 30 sums of two of them, all in "batch0"; and a barcode with no counts."""
    obs, rng = simulated.obs, np.random.default_rng(0)
    first, second = rng.permutation(np.flatnonzero(obs.batch == "batch0"))[:60].reshape(-1, 2).T
    counts = sparse.vstack([simulated.X, simulated.X[first] + simulated.X[second], np.zeros(100)])
    obs = pd.DataFrame({"batch": [*obs.batch, *["batch0"] * 31]}).rename(index=str)
    obs["is_doublet"] = np.repeat([False, True, False], [600, 30, 1])
    return anndata.AnnData(counts.tocsr(), obs, simulated.var)


@pytest.fixture(scope="module")
def solo(model, mixed):
    solo = SOLO.from_scvi_model(model, mixed)
    solo.train(early_stopping=True, batch_size=128)
    return solo


def test_it_calls_planted_doublets_at_each_lanes_own_rate(solo, mixed):
    chances, calls, truth = solo.predict(), solo.predict(soft=False), mixed.obs.is_doublet
    assert chances.index.equals(mixed.obs_names) and calls.equals(chances.idxmax(axis=1))
    np.testing.assert_allclose(chances.sum(axis=1), 1)
    # A third of the pairs are of one type, and look like large cells. Chance would give 0.05.
    assert average_precision_score(truth, chances.doublet) > 0.55
    assert (calls[mixed.obs.batch == "batch1"] == "doublet").mean() < 0.05
    assert solo.rates["batch0"] > 1.3 * solo.rates["batch1"] and calls.iloc[-1] == "singlet"


def test_its_calls_find_most_doublets(model, mixed):
    scores = []  # With 30 doublets, one seed's score is off by about 0.06.
    for seed in range(3):
        reseeded = SCVI.from_contents(model.contents._replace(seed=seed), mixed)
        (solo := SOLO.from_scvi_model(reseeded)).train()
        scores.append(f1_score(mixed.obs.is_doublet, solo.predict(soft=False) == "doublet"))
    assert np.mean(scores) > 0.5


def test_pairs_are_two_cells_of_one_lane(model, adata):
    adata.obs["lane"] = np.repeat(["tiny", "single", "deep", "usual"], [20, 1, 279, 300])
    adata.X = sparse.diags(np.where(adata.obs.lane == "deep", 1000.0, 1)) @ adata.X
    solo = SOLO.from_scvi_model(model, adata, doublet_ratio=2, lane_key="lane")
    features, lane, is_simulated = solo._droplets
    names = np.array(solo._lanes)[lane]
    assert is_simulated.sum() == 1200 and "single" not in names[is_simulated]
    assert features[names == "deep", 0].min() > features[names != "deep", 0].max()
    assert 38 <= (names[is_simulated] == "tiny").sum() <= 42


def test_its_results_are_saved(solo, model, tmp_path):
    solo.save(tmp_path)
    options = {"include_simulated_doublets": True, "return_logits": True}
    assert SOLO.load(tmp_path).predict(**options).equals(solo.predict(**options))
    assert len(solo.predict(**options)) == 631 + 12_000
    with pytest.raises(ValueError, match="holds a SOLO"):
        SCVI.load(tmp_path)


def test_what_it_cannot_do_is_refused_with_the_cause(model, adata):
    with pytest.raises(
        ValueError, match="needs 200 cells that share a lane with another, and has 20"
    ):
        SOLO.from_scvi_model(model, adata[:20])
    with pytest.raises(ValueError, match="Did you mean 'batch"):
        SOLO.from_scvi_model(model, restrict_to_batch="batch2")
    solo = SOLO.from_scvi_model(model, restrict_to_batch="batch1", doublet_ratio=1)
    assert solo._names.equals(adata.obs_names[adata.obs.batch == "batch1"])
    with pytest.raises(RuntimeError, match="not trained"):
        solo.predict()
