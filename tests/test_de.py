import anndata
import jax
import matplotlib
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxscvi import SCVI, core, datasets
from jaxscvi.de import covariates, regression, spread
from jaxscvi.de.tables import calls
from jaxscvi.evaluate import evaluator

CALLED = "is_de_fdr_0.05"
SCVI_TOOLS_COLUMNS = """proba_de proba_not_de bayes_factor scale1 scale2 lfc_mean lfc_median lfc_std
lfc_min lfc_max raw_mean1 raw_mean2 non_zeros_proportion1 non_zeros_proportion2 raw_normalized_mean1
raw_normalized_mean2 is_de_fdr_0.05 comparison group1 group2"""


def thinned(adata, cells, genes, share):
    keep = np.where(np.outer(cells, genes), share, 1)
    adata.X = np.random.default_rng(1).binomial(adata.X.toarray().astype(int), keep)
    return adata


def test_the_table_has_scvi_tools_columns_and_the_raw_figures(model):
    table = model.differential_expression(groupby="cell_type")
    assert set(table.columns) == {*SCVI_TOOLS_COLUMNS.split(), "lfc_lower", "lfc_upper", "caveat"}
    assert list(table.comparison.unique()) == [f"type{i} vs Rest" for i in range(3)]
    assert (
        np.diff(table[["lfc_min", "lfc_lower", "lfc_median", "lfc_upper", "lfc_max"]]) >= 0
    ).all()
    np.testing.assert_allclose(table.proba_de + table.proba_not_de, 1, atol=1e-5)
    rows, x = table[table.group1 == "type1"].loc[model.adata.var_names], model.adata.X.toarray()
    inside = model.adata.obs.cell_type == "type1"
    np.testing.assert_allclose(rows.raw_mean1, x[inside].mean(0), rtol=1e-5)
    np.testing.assert_allclose(rows.non_zeros_proportion2, (x[~inside] > 0).mean(0))
    np.testing.assert_allclose(
        rows.raw_normalized_mean1, (1e4 * x / x.sum(1)[:, None])[inside].mean(0), rtol=1e-4
    )


@pytest.mark.parametrize("mode", ["change", "vanilla"])
def test_every_way_to_name_the_groups_gives_the_same_table(model, mode):
    first = (model.adata.obs.cell_type == "type0").to_numpy()
    ways = [
        {"groupby": "cell_type", "group1": "type0"},
        {"groupby": "cell_type", "group1": ["type0"], "group2": ["type1", "type2"]},
        {"idx1": first},
        {"idx1": np.flatnonzero(first)[::-1], "idx2": list(~first)},
        {"idx1": "cell_type == 'type0'", "idx2": "cell_type != 'type0'"},
    ]
    tables = [
        model.differential_expression(**way, mode=mode).select_dtypes("number").sort_index()
        for way in ways
    ]
    for table in tables[1:]:
        pd.testing.assert_frame_equal(table, tables[0], atol=1e-3)


def test_one_against_the_rest_encodes_each_cell_once(model, monkeypatch):
    decoded, original = [], evaluator.Evaluator.chunks

    def counting(job, *arguments):
        decoded.extend(job.rows)
        return original(job, *arguments)

    monkeypatch.setattr(evaluator.Evaluator, "chunks", counting)
    model.differential_expression(groupby="cell_type")
    assert sorted(decoded) == list(range(600))


def test_credible_intervals_cover_the_planted_fold_changes(model):
    table = model.differential_expression(groupby="cell_type", group1="type0", group2="type1")
    truth = (
        model.adata.var.marker_of.astype(str).map({"type0": 2, "type1": -2}).fillna(0)[table.index]
    )
    assert ((table.lfc_lower <= truth) & (truth <= table.lfc_upper)).mean() >= 0.9
    assert (table.lfc_upper - table.lfc_lower).median() < 0.5


@pytest.mark.parametrize("size", [5, 20, 100])
def test_random_halves_of_a_cluster_give_no_call(model, size):
    cluster = np.flatnonzero(model.adata.obs.cell_type == "type0")
    for seed in range(5):
        shuffled = np.random.default_rng(seed).permutation(cluster)
        groups = {"idx1": shuffled[:size], "idx2": shuffled[size:]}
        assert not model.differential_expression(**groups)[CALLED].any()
    assert model.differential_expression(**groups, mode="vanilla").bayes_factor.abs().max() < 3


def test_a_change_that_the_model_never_saw_is_found(adata, model):
    half, genes = np.arange(600) % 2 == 0, np.arange(100) % 10 == 0
    table = model.differential_expression(thinned(adata, half, genes, 0.4), idx1=half).loc[
        adata.var_names
    ]
    assert table[CALLED][genes].mean() >= 0.9 and table[CALLED][~genes].sum() <= 1
    assert table.lfc_mean[genes].median() == pytest.approx(np.log2(0.4), abs=0.15)


def test_a_fall_in_depth_or_in_abundant_genes_changes_no_other_gene(adata, model):
    half, abundant = np.arange(600) % 2 == 0, adata.X.sum(0).A1.argsort().argsort() >= 90
    table = model.differential_expression(thinned(adata.copy(), half, abundant, 0.1), idx1=half)
    assert set(table.index[table[CALLED]]) == set(adata.var_names[abundant])
    assert not model.differential_expression(thinned(adata, half, np.ones(100), 0.1), idx1=half)[
        CALLED
    ].any()


def test_groups_are_compared_within_batches(model):
    lopsided = (model.adata.obs.batch == "batch0").to_numpy() ^ (np.arange(600) % 8 == 0)
    assert not model.differential_expression(idx1=lopsided)[CALLED].any()
    assert model.differential_expression(idx1=lopsided, batch_correction=False)[CALLED].sum() > 10


@pytest.mark.parametrize("mode", ["change", "vanilla"])
def test_groups_that_share_no_batch(model, mode):
    with pytest.raises(ValueError, match=r"share no batch.*batch effect.*batch_correction=False"):
        model.differential_expression(groupby="batch", mode=mode)
    table = model.differential_expression(groupby="batch", mode=mode, batch_correction=False)
    assert table.bayes_factor.max() > 1


def test_an_unseen_gene_is_never_called_and_one_seen_in_one_group_is(adata, model):
    first, x = (adata.obs.cell_type == "type0").to_numpy(), adata.X.toarray()
    unseen, one_sided = np.flatnonzero(adata.var.marker_of == "type0")[:2]
    x[:, unseen], x[~first, one_sided], x[0] = 0, 0, 0
    adata.X = x
    change, vanilla = (
        model.differential_expression(adata, idx1=first, mode=m).loc[adata.var_names]
        for m in ("change", "vanilla")
    )
    assert not change[CALLED].iloc[unseen] and abs(vanilla.bayes_factor.iloc[unseen]) <= 1
    assert change[CALLED].iloc[one_sided] and change.lfc_lower.iloc[one_sided] > 4
    assert all(np.isfinite(t.select_dtypes("number")).all(axis=None) for t in (change, vanilla))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"idx1": [], "idx2": [1, 2]}, "empty.* 0 and 2 cells"),
        ({"idx1": "cell_type == 'none'"}, "empty.* 0 and 600 cells"),
        ({"idx1": [0, 1, 2], "idx2": [2, 3]}, "overlap.* 3 and 2 cells"),
        ({"groupby": "cell_type", "group1": "type0", "group2": "type0"}, "overlap"),
        ({"idx1": np.arange(600) % 2}, "zeros and ones"),
        ({"idx1": "B cells"}, "must be a condition"),
        ({}, "either with groupby"),
        ({"groupby": "cell_type", "idx1": [0]}, "either with groupby"),
        ({"groupby": "cell_type", "delta": -1}, "delta"),
        ({"groupby": "cell_type", "fdr_target": 5}, "fdr_target"),
        (
            {"groupby": "cell_type", "mode": "vanilla", "sample_key": "batch"},
            "knows no samples",
        ),
        ({"groupby": "batch", "sample_key": "batch"}, "Too few samples.* 1 and 1"),
    ],
)
def test_bad_comparisons(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.differential_expression(**arguments)


@pytest.fixture(scope="module")
def donors():
    """Eight donors that differ at every gene. In the treated four, ten genes are cut 8-fold."""
    adata = datasets.simulate(1600, n_types=2, n_batches=8).copy()
    adata.obs["donor"] = adata.obs.batch
    adata.obs["treated"] = adata.obs.batch.cat.codes < 4
    adata.var["cut"] = np.arange(100) % 10 == 0
    model = SCVI(thinned(adata, adata.obs.treated, adata.var.cut, 1 / 8), batch_key="batch")
    model.train(10, enable_progress_bar=False)
    return model


def found(table):
    return set(table.index[table[CALLED]])


def test_treated_against_control_donors_when_the_donor_is_the_batch(donors):
    cut = set(donors.adata.var_names[donors.adata.var.cut])
    by_donor = found(
        donors.differential_expression(groupby="treated", group1=True, sample_key="donor")
    )
    assert cut <= by_donor and len(by_donor - cut) <= 1
    by_cell = found(
        donors.differential_expression(groupby="treated", group1=True, batch_correction=False)
    )
    assert len(by_cell - cut) > 15


def test_a_split_of_donors_gives_no_call(donors):
    assert not found(
        donors.differential_expression(
            idx1=donors.adata.obs.batch.cat.codes % 2 == 0, sample_key="donor"
        )
    )


def test_pairing_within_donors_finds_what_their_spread_would_hide(donors):
    adata, half = donors.adata.copy(), np.arange(1600) % 2 == 0
    genes = adata.X.sum(0).argsort().argsort() >= 90
    adata.X = np.random.default_rng(0).binomial(adata.X, np.where(np.outer(half, genes), 0.65, 1))
    adata.obs["unpaired"] = adata.obs.donor.astype(str) + half.astype(str)
    paired, unpaired = (
        found(
            donors.differential_expression(adata, idx1=half, sample_key=key, batch_correction=False)
        )
        for key in ("donor", "unpaired")
    )
    assert paired == set(adata.var_names[genes])
    assert len(unpaired) < 5


def test_samples_nested_in_batches(adata, model):
    adata.obs["donor"] = adata.obs.batch.cat.codes * 6 + np.arange(600) % 6
    lopsided = adata.obs.donor.isin([0, 1, 2, 3, 4, 6])
    assert not found(model.differential_expression(adata, idx1=lopsided, sample_key="donor"))
    genes = np.arange(100) % 10 == 0
    table = model.differential_expression(
        thinned(adata, lopsided, genes, 0.2), idx1=lopsided, sample_key="donor"
    )
    assert len(found(table)) >= 8 and found(table) <= set(adata.var_names[genes])
    with pytest.raises(ValueError, match="share no batch"):
        model.differential_expression(adata, groupby="batch", sample_key="donor")


def test_scanpy_reads_plots_and_saves_the_result(adata, model, tmp_path):
    model.differential_expression(adata, "cell_type", key_added="rank_genes_groups")
    with anndata.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(tmp_path / "cells.h5ad")
    adata = anndata.read_h5ad(tmp_path / "cells.h5ad")
    top = sc.get.rank_genes_groups_df(adata, "type2", pval_cutoff=0.05, log2fc_min=1)
    assert set(top.names) == set(adata.var_names[adata.var.marker_of == "type2"])
    matplotlib.use("agg")
    sc.pl.rank_genes_groups(adata, show=False)
    sc.pl.rank_genes_groups_dotplot(adata, n_genes=2, dendrogram=False, show=False)


def test_the_posterior_is_calibrated_where_its_assumptions_hold():
    rng, n = np.random.default_rng(0), 4000
    truth = np.where(rng.random(n) < 0.3, rng.normal(0, 0.8, n), 0)
    level, ones = rng.lognormal(3.5, 1, n), np.ones(n, np.float32)
    a, b = (rng.poisson(level * 2 ** (side * truth / 2)).astype(np.float32) for side in (1, -1))
    changes = jax.device_get(core.fold_changes(core.Evidence(a, b, ones, ones, 1e4 * ones)))
    assert np.mean((changes.lfc_lower - 0.01 <= truth) & (truth <= changes.lfc_upper + 0.01)) > 0.94
    right = truth * np.sign(changes.lfc_mean) > 0.25
    for low, high in ((0.1, 0.5), (0.5, 0.9), (0.9, 1)):
        inside = (low < changes.proba_de) & (changes.proba_de <= high)
        assert right[inside].mean() == pytest.approx(changes.proba_de[inside].mean(), abs=0.06)

    mirrored = core.fold_changes(core.Evidence(b, a, ones, ones, 1e4 * ones))
    np.testing.assert_allclose(mirrored.proba_de, changes.proba_de, atol=1e-3)
    np.testing.assert_allclose(mirrored.lfc_mean, -changes.lfc_mean, atol=1e-3)


@given(st.lists(st.floats(0, 1), min_size=1), st.floats(0.001, 0.4))
def test_calls_are_the_longest_list_within_the_target(wrong, target):
    wrong = np.sort(wrong)
    n = calls(wrong, target).sum()
    assert n == 0 or wrong[:n].mean() <= target + 1e-9
    assert n == len(wrong) or wrong[n] >= 0.5 or wrong[: n + 1].mean() > target - 1e-9


def test_cells_are_compared_within_categorical_covariates(adata, train):
    model = train(adata, batch_key=None, categorical_covariate_keys=["batch"])
    lopsided = (adata.obs.batch == "batch0").to_numpy() ^ (np.arange(600) % 8 == 0)
    assert not found(model.differential_expression(idx1=lopsided))
    with pytest.raises(ValueError, match=r"share no batch .*'batch0'"):
        model.differential_expression(idx1="batch == 'batch0'")


@pytest.mark.parametrize("n_donors", [4, 12])
def test_donors_pooled_across_batches(donors, n_donors):
    adata, rng = donors.adata.copy(), np.random.default_rng(0)
    adata.obs["person"] = person = rng.integers(n_donors, size=1600)

    def called(cells, **groups):
        return found(donors.differential_expression(cells, sample_key="person", **groups))

    markers = set(adata.var_names[adata.var.marker_of != "none"])
    paired = called(adata, groupby="cell_type", group1="type0")
    assert len(paired & markers) >= 18 and len(paired - markers) <= 1

    # Groups that lean to different batches, within each donor or between donors, do not differ.
    leaning = adata.obs.treated.to_numpy() ^ (rng.random(1600) < 0.2)
    assert not called(adata, idx1=leaning)
    adata.obs["person"] = person + n_donors * leaning
    assert not called(adata, idx1=leaning)


@given(st.integers(0, 1000))
def test_least_squares_with_absorbed_intercepts_is_the_plain_one(seed):
    rng = np.random.default_rng(seed)
    factor, columns = np.arange(20) % 6, rng.normal(size=(20, 2))
    response, weights = rng.normal(size=(20, 3)), rng.uniform(1, 30, (20, 3))
    fitted, slope, variance = regression.least_squares(response, weights, columns, factor)
    design = np.hstack([np.eye(6)[factor], columns])
    for gene, w in enumerate(weights.T):
        covariance = np.linalg.inv(design.T * w @ design)
        coefficients = covariance @ (design.T * w) @ response[:, gene]
        np.testing.assert_allclose(fitted[:, gene], design @ coefficients, atol=1e-9)
        np.testing.assert_allclose(
            [slope[gene], variance[gene]], [coefficients[-1], covariance[-1, -1]]
        )


@given(st.integers(0, 1000))
def test_overlap_weights_balance_the_covariates_exactly(seed):
    rng, stratum = np.random.default_rng(seed), np.arange(400) % 3
    is_first, w = np.arange(400) < rng.integers(15, 200), rng.uniform(0.2, 1, 400)
    numbers = rng.normal(size=(400, 2)) + is_first[:, None]
    signed = w * covariates.overlap_weights(is_first, numbers, stratum, w) * (2 * is_first - 1)
    terms = np.hstack([np.eye(3)[stratum], numbers, numbers**2])
    np.testing.assert_allclose(signed @ terms / np.abs(signed).sum(), 0, atol=1e-4)


@pytest.mark.parametrize("freedom", [3, 10, 40])
def test_a_mixture_of_normals_that_is_a_t_is_recognised(freedom):
    factors = np.geomspace(1e-2, 1e4, 400)[None]
    chances = stats.invgamma.pdf(factors, freedom / 2, scale=freedom) * factors
    found = spread.as_student(chances / chances.sum(), factors, np.array([40.0]))
    np.testing.assert_allclose(np.ravel(found), [2, freedom], rtol=0.08)


def test_a_rare_types_marker_leads_however_badly_the_model_fits_it(adata, model):
    rare, x = np.arange(600) < 6, adata.X.toarray()
    x[:, 0] = np.where(rare, np.random.default_rng(0).poisson(100, 600), np.arange(600) % 100 == 7)
    adata.X, adata.obs["rare"] = x, rare
    table = model.differential_expression(adata, "rare", True)
    assert table.index[0] == "gene0" and table.lfc_lower.iloc[0] > 7


def test_markers_come_first_and_do_not_tie(model):
    table = model.differential_expression(groupby="cell_type", group1="type0")
    assert set(table.index[:10]) == set(model.adata.var.query("marker_of == 'type0'").index)
    assert (np.diff(table.bayes_factor[:10]) < 0).all() and table.bayes_factor.iloc[0] > 50
    assert (table.lfc_mean[10:30] < 0).all()


def test_genes_outside_the_model_are_tested_like_its_own(adata, model, write):
    wide = anndata.concat([adata, adata], axis=1, keys=["", "b"], index_unique="", merge="first")
    for data in (wide[:, ::-1], write(wide)):
        table = model.differential_expression(data, "cell_type", "type0").select_dtypes("number")
        np.testing.assert_allclose(
            table.loc[adata.var_names + "b"], table.loc[adata.var_names], atol=1e-4
        )
    assert list(model.differential_expression(wide, idx1=[0, 1], gene_list="gene3b").index) == [
        "gene3b"
    ]
    attached = SCVI.from_contents(model.contents, wide)
    assert len(attached.differential_expression(idx1=[0, 1])) == 200
    wide.X = wide.X.log1p()
    assert len(attached.differential_expression(idx1=[0, 1])) == 100


@pytest.mark.parametrize("sample_key", [None, "person"])
def test_genes_that_only_follow_a_covariate_are_not_called(donors, sample_key):
    rng, adata = np.random.default_rng(0), donors.adata.copy()
    adata.obs["person"] = person = rng.integers(24, size=1600)
    adata.obs["age"] = age = (rng.normal(size=24) + np.arange(24) % 2 * 1.5)[person]
    follows, changes = np.arange(100) % 10 == 1, np.arange(100) % 10 == 2
    keep = np.exp(np.outer(0.4 * (age - age.max()), follows) - 2 * np.outer(person % 2, changes))
    adata.X = rng.binomial(adata.X, keep)
    asked = {"idx1": person % 2 == 1, "sample_key": sample_key}
    assert (
        len(found(donors.differential_expression(adata, **asked)) & {*adata.var_names[follows]}) > 3
    )
    adjusted = found(donors.differential_expression(adata, covariate_keys="age", **asked))
    assert adjusted <= set(adata.var_names[changes]) and len(adjusted) >= 8
    adata.obs["dose"] = person % 2
    with pytest.raises(ValueError, match="allows for 'dose'"):
        donors.differential_expression(adata, covariate_keys="dose", **asked)


def test_a_condition_within_each_type_and_a_type_that_lacks_it(adata, model, caplog):
    kind, genes = adata.obs.cell_type.to_numpy(), np.arange(100) % 10 == 0
    adata.obs["treated"] = treated = (np.arange(600) % 2 == 0) & (kind != "type2")
    adata = thinned(adata, treated & (kind == "type0"), genes, 0.2)
    table = model.differential_expression(adata, "treated", True, False, within="cell_type")
    responding, other, lacking = (table[table.within == f"type{i}"] for i in range(3))
    assert found(responding) == set(adata.var_names[genes]) and not found(other)
    assert lacking.lfc_mean.isna().all() and not found(lacking)
    assert "True has no cells" in lacking.caveat.iloc[0] and "in type2" in caplog.text


def test_when_most_genes_fall_the_totals_show_the_unchanged_ones(adata, train):
    half, genes = np.arange(600) % 2 == 0, np.arange(100) % 10 < 7
    table = train(thinned(adata, half, genes, 0.4)).differential_expression(idx1=half)
    assert found(table) <= set(adata.var_names[genes]) and len(found(table)) > 60
    assert table.caveat.str.startswith("Most genes moved").all()


def test_a_prediction_helps_as_far_as_the_genes_bear_it_out():
    rng, ones = np.random.default_rng(0), np.ones(4000, np.float32)
    truth = np.where(rng.random(4000) < 0.3, rng.normal(0, 1, 4000), 0)
    a, b = (rng.poisson(8 * 2 ** (side * truth / 2)).astype(np.float32) for side in (1, -1))
    noisy = (truth + rng.normal(0, 0.3, 4000)).astype(np.float32)
    errors = [
        np.std(
            core.fold_changes(core.Evidence(a, b, ones, ones, 1e4 * ones), 0.25, False, x).lfc_mean
            - truth
        )
        for x in (0 * noisy, 3 * noisy, rng.permutation(noisy))
    ]
    errors = list(map(float, errors))
    assert errors[1] < 0.7 * errors[0] and errors[2] == pytest.approx(errors[0], rel=0.02)


def test_states_that_grow_between_conditions_are_found_with_donors_as_replicates(donors):
    rng, adata = np.random.default_rng(0), donors.adata.copy()
    treated = adata.obs.treated.to_numpy()
    odds = rng.lognormal(0, 0.2, (8, 8))[adata.obs.batch.cat.codes] * np.where(
        np.outer(treated, np.arange(8) == 0), 5, 1
    )
    adata.obs["state"] = (np.log(odds) + rng.gumbel(size=odds.shape)).argmax(axis=1)
    table = donors.test_abundance(adata, "treated", True, sample_key="donor", state_key="state")
    assert list(table.index[table["is_da_fdr_0.05"]]) == ["0"]
    assert table.lfc_lower["0"] < np.log2(5) < table.lfc_upper["0"]
    shares = (adata.obs.state == 0)[treated].groupby(adata.obs.donor, observed=True).mean()
    assert table.proportion1["0"] == pytest.approx(shares.mean())
    adata.obs["half"] = np.arange(1600) % 2
    null = donors.test_abundance(adata, "half", 1, sample_key="donor")
    assert not null["is_da_fdr_0.05"].any() and {*null.index} == {*adata.obs.jaxscvi_state}
