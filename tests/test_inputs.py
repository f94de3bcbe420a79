"""Odd input gives the right result; bad input gives an error that names the cause."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import sparse

from jaxscvi import SCVI, datasets
from jaxscvi.data.counts import read_counts


def untidy(matrix):
    """Explicit zeros, unsorted indices, and every count split over two entries."""
    dense = matrix.toarray()[:, ::-1]
    n_cells, n_genes = dense.shape
    halves = np.hstack([dense // 2, dense - dense // 2])
    columns = np.tile(np.arange(n_genes)[::-1], 2 * n_cells)
    return sparse.csr_matrix(
        (halves.ravel(), columns, np.arange(n_cells + 1) * 2 * n_genes), dense.shape
    )


def finite(model):
    table = model.differential_expression(idx1=np.arange(model.adata.n_obs) % 2 == 0)
    outputs = (
        model.history["elbo_train"],
        model.get_latent_representation(),
        model.get_imputed_means(),
        model.get_elbo(),
        table.select_dtypes("number"),
    )
    return all(np.isfinite(np.asarray(output)).all() for output in outputs)


FORMS = {
    "csc_matrix": sparse.csc_matrix,
    "csr_array": lambda x: sparse.csr_array(x, dtype=np.int64),
    "csc_array": lambda x: sparse.csc_array(x, dtype=np.uint16),
    "dense": lambda x: x.toarray().astype(np.float64),
    "float16": lambda x: np.asfortranarray(x.toarray().astype(np.float16)),
    "untidy": untidy,
}


@pytest.mark.parametrize("backed", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_matrix_gives_the_same_embedding(adata, train, form, backed, write):
    expected = train(adata).get_latent_representation(indices=[5, 1, 5])
    adata.X = FORMS[form](adata.X)
    if backed:
        adata = anndata.read_h5ad(write(adata), backed="r")
    model = train(adata)
    np.testing.assert_array_equal(model.get_latent_representation(indices=[5, 1, 5]), expected)
    np.testing.assert_array_equal(
        model.get_latent_representation(adata[[1, 5]])[[1, 0, 1]], expected
    )


def test_a_view_a_layer_and_setup_anndata_give_the_same_embedding(adata, train, write):
    expected = train(adata).get_latent_representation()
    doubled = anndata.concat([adata, adata], index_unique="-")
    np.testing.assert_array_equal(train(doubled[:600]).get_latent_representation(), expected)

    adata.layers["counts"] = adata.X.copy()
    sc.pp.log1p(adata)
    SCVI.setup_anndata(adata, layer="counts", batch_key="batch", labels_key="cell_type")
    model = SCVI(anndata.read_h5ad(write(adata)))
    model.train(5, enable_progress_bar=False)
    assert SCVI(adata, batch_key=None).vae.config.n_batches == 1
    np.testing.assert_array_equal(model.get_latent_representation(), expected)


def test_the_users_matrix_is_left_as_it_was(adata):
    adata.X = untidy(adata.X)
    before = adata.X.data.copy(), adata.X.indices.copy()
    SCVI(adata)
    np.testing.assert_array_equal((adata.X.data, adata.X.indices), before)


@pytest.mark.parametrize(
    "kind",
    [
        "ambient",
        "multimapped",
        "halved",
        "million",
        "zero gene",
        "empty cell",
        "lone cell",
        "equal totals",
    ],
)
def test_odd_counts_train(adata, train, kind, caplog):
    rng, x = np.random.default_rng(0), adata.X.toarray()
    match kind:
        case "ambient":
            x *= rng.uniform(0.7, 1, x.shape)
        case "multimapped":
            x += rng.choice([0, 1 / 2, 1 / 3], x.shape, p=[0.9, 0.05, 0.05])
        case "halved":
            x /= 2
        case "million":
            x[3, 4] = 1e6
        case "zero gene":
            x[:, 4] = 0
        case "empty cell":
            x[:2] = 0
        case "lone cell":
            adata.obs["batch"] = ["alone"] + ["rest"] * 599
        case "equal totals":
            x = rng.multinomial(300, x / x.sum(1, keepdims=True, dtype=float))
    adata.X = x
    assert finite(train(adata))
    assert ("2 cell(s) have no counts" in caplog.text) == (kind == "empty cell")


@pytest.mark.parametrize(("n_cells", "batch_size"), [(3, None), (20, 128), (129, 128)])
def test_few_cells_and_a_last_minibatch_of_one(adata, n_cells, batch_size):
    model = SCVI(adata[:n_cells])
    model.train(batch_size=batch_size, enable_progress_bar=False)
    assert finite(model)


@pytest.mark.parametrize("labels", [(0, 1), (False, True), (1.0, 2.0), ("a", "b")])
def test_batch_labels_are_matched_by_value(adata, train, labels):
    expected = train(adata).get_normalized_expression()
    values = np.array(labels)[adata.obs.batch.cat.codes]
    adata.obs["batch"] = values
    model, later = train(adata), adata.copy()
    later.obs["batch"] = pd.Categorical(values, labels[::-1]).add_categories(["unused"])
    pd.testing.assert_frame_equal(model.get_normalized_expression(later), expected)
    second = values == labels[1]
    pd.testing.assert_frame_equal(model.get_normalized_expression(later[second]), expected[second])
    assert SCVI(later, batch_key="batch").vae.config.n_batches == 2


@given(st.permutations(range(103)))
def test_genes_are_matched_by_name(model, order):
    extra = model.adata[:20, :3].copy()
    extra.var_names = ["x", "y", "z"]
    wider = anndata.concat([model.adata[:20], extra], axis=1, merge="first")
    np.testing.assert_array_equal(
        model.get_latent_representation(wider[:, order]),
        model.get_latent_representation(indices=range(20)),
    )


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize(
    ("value", "word"),
    [(np.nan, "NaN"), (np.inf, "infinite"), (-np.inf, "infinite"), (-1, "negative")],
)
def test_impossible_values_are_located(adata, model, form, value, word):
    x = adata.X.toarray()
    x[[598, 599], [99, 0]] = value
    adata.X = form(x)
    for call in (SCVI, model.get_latent_representation):
        with pytest.raises(ValueError, match=f"2 {word} .*'cell598'.*'gene99'"):
            call(adata)


@pytest.fixture(scope="module")
def real():
    return datasets.pbmc()


def test_the_built_in_cells_are_scanpys(real):
    shipped = sc.datasets.pbmc68k_reduced()
    per_10k = real.X.toarray() / shipped.obs.n_counts.to_numpy()[:, None] * 1e4
    np.testing.assert_allclose(np.log1p(per_10k), shipped.raw.X.toarray(), atol=2e-3)
    assert list(real.obs.cell_type) == list(shipped.obs.bulk_labels)


def normalise(adata, kind):
    if "depth" in kind:
        sc.pp.normalize_total(adata, target_sum=1e4 if "1e4" in kind else None)
    if "log" in kind:
        sc.pp.log1p(adata, base=2 if "base2" in kind else None)
    if "scale" in kind:
        sc.pp.scale(adata, zero_center="centre" in kind)
    if "rounded" in kind:
        adata.X.data = adata.X.data.round(2)
    return adata[:, ::2].copy() if "subset" in kind else adata


@pytest.mark.filterwarnings("ignore:zero-centering")
@pytest.mark.parametrize("source", ["simulated", "real"])
@pytest.mark.parametrize(
    "kind",
    [
        "log",
        "depth",
        "depth subset",
        "depth log",
        "depth 1e4 log subset",
        "depth log base2 subset",
        "depth 1e4 log rounded subset",
        "depth log scale",
        "depth log scale centre",
    ],
)
def test_normalised_values_are_refused_and_the_counts_pointed_to(request, source, kind):
    adata = request.getfixturevalue(source).copy()
    adata.layers["umis"] = adata.X.copy()
    with pytest.raises(ValueError, match=r"not counts.*layer='umis'"):
        SCVI(normalise(adata, kind))


@pytest.mark.parametrize("genes", [slice(None), slice(0, None, 4)], ids=["all", "cut"])
@pytest.mark.parametrize("digits", [6, 2, 0])
@pytest.mark.parametrize("unit", ["CPM", "per 10,000", "FPKM", "TPM", "log TPM"])
def test_per_million_units_are_refused_though_rounded_or_cut(real, unit, digits, genes):
    x = real.X.toarray().astype(float)
    cpm = 1e6 * x / x.sum(axis=1, keepdims=True)
    fpkm = cpm / np.random.default_rng(0).lognormal(0.7, 0.6, x.shape[1])
    tpm = 1e6 * fpkm / fpkm.sum(axis=1, keepdims=True)
    units = {
        "CPM": cpm,
        "per 10,000": cpm / 100,
        "FPKM": fpkm,
        "TPM": tpm,
        "log TPM": np.log1p(tpm),
    }
    digits = max(digits, 2) if unit == "log TPM" else digits
    with pytest.raises(ValueError, match="not counts"):
        SCVI(anndata.AnnData(units[unit].round(digits)[:, genes]))


@pytest.mark.parametrize(
    "kind", ["soup taken out", "a little soup", "reads", "no ones", "a floor", "never low"]
)
def test_counts_with_few_ones_or_low_values_that_follow_depth_pass(real, kind):
    x, rng = real.X.toarray().astype(float), np.random.default_rng(0)
    match kind:
        case "soup taken out":
            x = np.maximum(x - 0.1 * np.outer(x.sum(1), x.sum(0)) / x.sum(), 0)
        case "a little soup":
            x = np.maximum(x - 0.03 * np.outer(x.sum(1), x.sum(0)) / x.sum(), 0).round(2)
        case "a floor":
            x = np.ceil(rng.gamma(0.7 * x, 30))
            x *= x >= 5
        case "reads":
            x = np.ceil(rng.gamma(0.7 * x, rng.lognormal(3.5, 0.7, (700, 1))))
        case "no ones":
            x *= x > 1
        case "never low":
            x = rng.poisson(50, x.shape) * (x > 0)
    assert read_counts(anndata.AnnData(x), None).sum() == pytest.approx(x.sum(), rel=1e-4)


def test_data_whose_counts_are_gone(adata, model):
    adata.X = adata.X.toarray()
    minified, one_batch = adata.copy(), adata.copy()
    minified.obs["_scvi_observed_lib_size"], minified.X[:3] = adata.X.sum(axis=1), 0
    one_batch.X[adata.obs.batch == "batch1"] = 0
    adata.X[:] = 0
    for cells, message in (
        (adata, "the data have no counts"),
        (one_batch, "'batch1' have no counts"),
        (minified, "counts of 3 cell.* are gone"),
    ):
        for call in (model.get_latent_representation, lambda a: SCVI(a, batch_key="batch")):
            with pytest.raises(ValueError, match=message):
                call(cells)


def test_assigning_adata_takes_its_counts_or_changes_nothing(adata, train):
    model, other = train(adata), adata.copy()
    expected, other.X = model.get_latent_representation()[::-1], adata.X[::-1]
    other.obs["batch"] = adata.obs.batch.array[::-1]
    model.adata = other
    with pytest.raises(ValueError, match="lack 2 of"):
        model.adata = adata[:, 2:]
    assert model.adata is other
    np.testing.assert_array_equal(model.get_latent_representation(), expected)


def test_studies_normalised_in_different_ways_and_square_roots_are_refused(real):
    studies = [normalise(real[:350].copy(), "depth 1e4"), normalise(real[350:].copy(), "depth log")]
    x = real.X.toarray()
    transformed = map(anndata.AnnData, (np.log2(1 + x).round(2), np.arcsinh(x / 5)))
    for bad in (anndata.concat(studies), sc.pp.sqrt(real, copy=True), *transformed):
        with pytest.raises(ValueError, match="not counts"):
            SCVI(bad)


def test_a_list_where_one_column_or_gene_names_belong(adata, model):
    with pytest.raises(ValueError, match="one column"):
        SCVI(adata, batch_key=["batch", "cell_type"])
    with pytest.raises(ValueError, match="must hold names"):
        model.get_imputed_means(gene_list=np.ones(100, bool))


def test_one_normalised_study_among_counts_is_refused(adata):
    with pytest.raises(ValueError, match="not counts"):
        SCVI(anndata.concat([adata[:550], normalise(adata[550:].copy(), "depth log")]))


@given(st.integers(0, 1000), st.floats(0.05, 1), st.floats(0, 0.9))
@example(seed=0, kept=0.0625, spread=0.004)
def test_fractional_counts_are_never_taken_for_normalised(real, seed, kept, spread):
    rng, adata = np.random.default_rng(seed), real.copy()
    thinned = rng.binomial(adata.X.data.astype(int), kept)
    adata.X.data = thinned * rng.uniform(1 - spread, 1, len(thinned))
    assert read_counts(adata, None).sum() == pytest.approx(adata.X.sum(), rel=1e-4)


def test_raw_is_pointed_to_and_the_check_can_be_overridden(adata, train):
    adata.raw = adata.copy()
    normalise(adata, "depth log")
    with pytest.raises(ValueError, match=r"adata\.raw.*check_counts=False"):
        SCVI(adata)
    assert finite(train(adata, check_counts=False))


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda a, m: SCVI(a, batch_key="Batch"), "'batch'"),
        (lambda a, m: SCVI.setup_anndata(a, labels_key="celltype"), "'cell_type'"),
        (lambda a, m: SCVI(a, continuous_covariate_keys=["libary"]), "'library'"),
        (lambda a, m: SCVI(a, layer="count"), "'counts'"),
        (lambda a, m: SCVI(a, gene_likelihood="ZINB"), "'zinb'"),
        (lambda a, m: SCVI(a, dispersion="gene_batch"), "'gene-batch'"),
        (lambda a, m: SCVI(a, n_latents=5), "'n_latent'"),
        (lambda a, m: m.train(max_epoch=5), "'max_epochs'"),
        (lambda a, m: m.get_imputed_means(gene_list=["GENE17"]), "'gene17'"),
        (lambda a, m: m.get_normalized_expression(transform_batch="batch_1"), "'batch1'"),
        (lambda a, m: m.get_normalized_expression(library_size="latnet"), "'latent'"),
        (lambda a, m: m.differential_expression(groupby="cell_type", group1="Type1"), "'type1'"),
        (lambda a, m: m.differential_expression(groupby="cell_type", mode="vanila"), "'vanilla'"),
        (lambda a, m: m.differential_expression(groupby="cell_type", sample_key="bach"), "'batch'"),
        (lambda a, m: m.differential_expression(idx1="celltype == 'type1'"), "'cell_type'"),
    ],
)
def test_typos_get_the_close_match(adata, model, call, match):
    adata.layers["counts"] = adata.X
    with pytest.raises((ValueError, TypeError), match=f"Did you mean {match}"):
        call(adata, model)


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 0},
        {"max_epochs": 2.5},
        {"batch_size": -1},
        {"train_size": 90},
        {"n_epochs_kl_warmup": -1},
        {"train_size": 1.0, "early_stopping": True},
        {"optimizer": "adam"},
    ],
)
def test_impossible_training_options_are_named(adata, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        SCVI(adata).train(**options)


@pytest.mark.parametrize(
    ("argument", "good", "bad", "fault"),
    [
        ("batch_key", "a", None, "missing"),
        ("batch_key", "a", " ", "missing"),
        ("batch_key", 1.0, np.nan, "missing"),
        ("categorical_covariate_keys", "a", pd.NA, "missing"),
        ("continuous_covariate_keys", 1.0, np.nan, "missing"),
        ("continuous_covariate_keys", 1.0, np.inf, "infinite"),
        ("continuous_covariate_keys", "1", "high", "not a number"),
        ("size_factor_key", 1.0, 0.0, "not positive"),
    ],
)
def test_bad_annotations_are_counted_and_located(adata, argument, good, bad, fault):
    adata.obs["column"] = [bad if i in (7, 9) else good for i in range(600)]
    with pytest.raises(ValueError, match=f"'column'.* {fault} in 2 cell.*'cell7'"):
        SCVI(adata, **{argument: "column"})


def test_data_that_cannot_be_trained_on(adata):
    with pytest.raises(ValueError, match="600 different values"):
        SCVI(adata, batch_key="library")
    with pytest.raises(ValueError, match="0 cells"):
        SCVI(adata[:0])
    with pytest.raises(TypeError, match="AnnData"):
        SCVI(adata.X)
    with pytest.raises(ValueError, match="at least 2 cells with counts"):
        SCVI(anndata.AnnData(np.zeros((5, 4)))).train()


def test_new_data_with_missing_genes_or_batches(adata, model):
    with pytest.raises(ValueError, match="lack 2 of the model's 100 genes: 'gene0', 'gene1'"):
        model.get_latent_representation(adata[:, 2:])
    adata.obs["batch"] = "batch7"
    with pytest.raises(ValueError, match=r"'batch7'.*load_query_data"):
        model.get_latent_representation(adata)


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_duplicate_genes_matter_only_where_names_are_matched(adata, model, train):
    with pytest.raises(ValueError, match=r"'gene3'.*var_names_make_unique"):
        model.get_latent_representation(adata[:, [*range(100), 3]])
    adata.var_names = ["twin", "twin", *adata.var_names[2:]]
    twins = train(adata)
    assert finite(twins)
    assert (
        len(twins.differential_expression(groupby="batch", mode="vanilla", batch_correction=False))
        == 200
    )
    for call in (
        lambda: twins.get_latent_representation(adata[:, ::-1]),
        lambda: twins.get_imputed_means(gene_list=["twin"]),
    ):
        with pytest.raises(ValueError, match=r"'twin'.*var_names_make_unique"):
            call()


@pytest.mark.parametrize(
    "change", [lambda a: normalise(a, "depth log"), lambda a: a.X.data.__imul__(2)]
)
def test_counts_changed_in_place_never_reach_the_model(adata, train, change):
    expected = train(adata).get_latent_representation()
    model = SCVI(adata, batch_key="batch")
    change(adata)
    model.train(5, enable_progress_bar=False)
    np.testing.assert_array_equal(model.get_latent_representation(), expected)
    with pytest.raises(ValueError, match="changed after the model was made"):
        model.get_latent_representation(adata)


def test_cells_filtered_in_place_are_noticed(adata, train):
    model = train(adata)
    sc.pp.filter_cells(adata, min_counts=400)
    with pytest.raises(ValueError, match="cells of adata changed"):
        model.differential_expression(groupby="cell_type")
    assert len(model.get_latent_representation(adata)) == adata.n_obs < 600
