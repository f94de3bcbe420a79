"""Empty droplets are told from cells, and shallow cells are not taken for them."""

import anndata
import numpy as np
import pandas as pd
import pytest
from commands import run
from scipy import sparse

from jaxscvi import SCVI, datasets
from jaxscvi.data import droplets


@pytest.fixture(scope="module")
def blood():
    return datasets.pbmc().X.toarray().astype(int)


def soup(cells, totals, seed=0, skew=0.0):
    rng = np.random.default_rng(seed)
    shares = cells.sum(axis=0) * rng.lognormal(0, skew, cells.shape[1])
    return rng.multinomial(totals, shares / shares.sum())


def find(*blocks):
    counts = sparse.csr_array(np.vstack(blocks))
    return droplets.find(np.arange(counts.shape[0]), counts.sum(axis=1), counts.__getitem__)


def thinned(cells, depth, spread=0.0):
    rng = np.random.default_rng(0)
    kept = depth / np.median(cells.sum(axis=1)) * rng.lognormal(0, spread, (len(cells), 1))
    return rng.binomial(cells, np.minimum(kept, 1))


@pytest.mark.parametrize(("n_stray", "n_ambient"), [(7000, 2000), (0, 3000), (3000, 0), (0, 300)])
@pytest.mark.parametrize("seed", range(2))
def test_droplets_are_found_with_or_without_stray_barcodes(blood, n_stray, n_ambient, seed):
    rng = np.random.default_rng(seed)
    ambient = rng.poisson(np.median(blood.sum(axis=1)) / 30 * rng.lognormal(0, 0.4, n_ambient))
    empty = find(blood, soup(blood, np.r_[rng.geometric(0.5, n_stray) - 1, ambient], seed, 0.3))
    assert empty[:700].mean() < 0.01
    assert empty[700:].mean() > 0.995


def test_a_soup_with_the_rna_of_cells_that_burst(blood):
    burst = blood * np.where(np.arange(765) % 50, 1, 25)
    assert list(find(blood, soup(burst, np.full(4000, 30)))) == [False] * 700 + [True] * 4000


@pytest.mark.parametrize(("depth", "spread"), [(10**6, 0), (30, 0), (8, 0), (15, 1)])
def test_filtered_cells_stay_however_shallow(blood, depth, spread):
    assert not find(thinned(np.tile(blood, (4, 1)), depth, spread)).any()


def test_shallow_cells_stay_beside_deep_ones(blood):
    assert not find(blood, thinned(np.tile(blood, (3, 1)), 30)).any()


def test_a_plentiful_type_of_small_cell_stays_even_among_droplets(blood):
    rng = np.random.default_rng(0)
    small = soup(blood * np.where(np.arange(765) % 20, 1, 30), rng.poisson(70, 1500))
    assert not find(blood, small).any()
    empty = find(blood, small, soup(blood, np.r_[rng.geometric(0.5, 5000), rng.poisson(7, 5000)]))
    assert empty[:2200].mean() < 0.02
    assert empty[2200:].mean() > 0.995


@pytest.fixture(scope="module")
def raw(simulated):
    counts, rng = simulated.X.toarray(), np.random.default_rng(0)
    empty = soup(counts, np.r_[rng.geometric(0.5, 2000) - 1, rng.poisson(15, 1000)])
    names = [*simulated.obs_names, *(f"cell{i}" for i in range(600, 3600))]
    whole = anndata.AnnData(np.vstack([counts, empty]), pd.DataFrame(index=names), simulated.var)
    return whole[rng.permutation(3600)].copy()


def test_the_commands_keep_droplets_in_the_result_and_out_of_the_model(
    raw, simulated, write, tmp_path
):
    simulated.obs.to_csv(tmp_path / "cells.csv")  # As usual, it lists the cells alone.
    out = tmp_path / "out"
    options = ["--obs", tmp_path / "cells.csv", "--batch-key", "batch", "--max-epochs", 5]
    run("fit", write(raw), *options, "-o", out)
    result, is_cell = (
        anndata.read_h5ad(out / "result.h5ad"),
        raw.obs_names.isin(simulated.obs_names),
    )
    np.testing.assert_array_equal(result.X, raw.X)
    assert (
        list(result.obs.empty_droplet)
        == list(result.obs.leiden == "empty droplet")
        == list(~is_cell)
    )
    assert list(np.isfinite(result.obsm["X_scVI"]).all(axis=1)) == list(is_cell)
    assert "600 cells and 3,000 empty droplets" in (out / "report.html").read_text()

    run("de", out / "model", out / "result.h5ad", "--groupby", "leiden", "-o", out)
    assert "empty droplet" not in set(pd.read_csv(out / "de.csv").group1.astype(str))


def test_the_report_of_a_model_of_droplets_says_so(raw, tmp_path):
    model = SCVI(raw)
    model.train(2, enable_progress_bar=False)
    finding = model.report(tmp_path / "report.html")[0]
    assert (finding.topic, finding.ok, "3,000 empty" in finding.text) == ("Droplets", False, True)
