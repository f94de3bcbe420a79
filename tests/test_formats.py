"""The field's ordinary files. Each holds the same cells and genes, among other things."""

import gzip

import anndata
import dask.array
import hdf5plugin
import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import io, sparse

from jaxscvi import SCVI, datasets
from jaxscvi.cli.read import cell_table, inputs

CLEAN = datasets.pbmc()[:40, :30]
COUNTS, SYMBOLS, BARCODES = (
    CLEAN.X.toarray().astype(int),
    list(CLEAN.var_names),
    list(CLEAN.obs_names),
)
IDS = [f"ENSG{i:011d}" for i in range(30)]
WELLS = [f"P{i // 12}_B{i % 12 + 1}" for i in range(40)]
BY_GENE, BY_CELL = pd.DataFrame(COUNTS.T, IDS, WELLS), pd.DataFrame(COUNTS, BARCODES, SYMBOLS)


def read(path, cells, genes, **options):
    adata = inputs.read([path], **options).adata
    assert (list(adata.obs_names), list(adata.var_names)) == (cells, genes)
    np.testing.assert_array_equal(sparse.csr_array(adata.X).toarray(), COUNTS)
    return adata


@pytest.mark.parametrize(
    "names",
    [
        ["__no_feature", "__ambiguous", "__too_low_aQual", "__alignment_not_unique"],
        ["N_unmapped", "N_multimapping", "N_noFeature", "N_ambiguous"],
        ["no_feature", "X__not_aligned", "Unassigned_NoFeatures", "Total"],
        ["nUMI", "percent.mt", "RNA_snn_res.0.8", "my_own_group"],
    ],
)
@pytest.mark.parametrize("on_top", [False, True])
def test_rows_that_are_no_genes_become_columns_of_obs(names, on_top, tmp_path):
    extra = pd.DataFrame(np.arange(160).reshape(4, 40) % 7, names, WELLS)
    pd.concat([BY_GENE, extra][:: -1 if on_top else 1]).to_csv(tmp_path / "t.tsv", sep="\t")
    assert read(tmp_path / "t.tsv", WELLS, IDS).obs.to_dict("list") == extra.T.to_dict("list")


def test_featurecounts_and_a_row_of_labels(tmp_path):
    about = {
        "Chr": ["1"] * 29 + ["X;X"],
        "Start": ["5;9", "7"] * 15,
        "Strand": "+",
        "Length": 1.400,
    }
    table = pd.DataFrame(about, IDS).join(BY_GENE)
    labels = pd.DataFrame([["T cell", "B cell"] * 20], ["kind"], WELLS)
    text = pd.concat([labels, table])[table.columns].to_csv(sep="\t", index_label="Geneid")
    (tmp_path / "t.txt").write_text(f'# Program:featureCounts; Command:"a" "b"\n{text}')
    adata = read(tmp_path / "t.txt", WELLS, IDS)
    assert (list(adata.var), list(adata.obs.kind[:2])) == (list(about), ["T cell", "B cell"])


@pytest.mark.parametrize("numbers", [None, range(30), range(1, 31), range(90, 0, -3)])
def test_ids_names_and_row_numbers(numbers, tmp_path):
    about = pd.DataFrame({"id": IDS, "entrez": range(7000, 7030), "name": SYMBOLS}, IDS)
    table = about.join(BY_GENE).assign(gc=0.415).set_axis(numbers or range(30))
    table.to_csv(tmp_path / "t.csv", index=numbers is not None)
    assert list(read(tmp_path / "t.csv", WELLS, IDS).var.name) == SYMBOLS


def test_columns_beside_the_genes_but_not_genes_with_odd_names(tmp_path):
    genes = ["SNN", "Y_RNA", "SUM1", *SYMBOLS[3:-3], "C1orf112", "tdTomato", "hsa-mir-8072"]
    table = BY_CELL.set_axis(genes, axis=1).assign(UMAP_1=-1.5, Cluster=3, well="1E3", dose=2)
    table.insert(0, "orig.ident", "pbmc")
    table.insert(9, "nCount_RNA", COUNTS.sum(axis=1))
    table.to_csv(tmp_path / "t.csv")
    obs = read(tmp_path / "t.csv", BARCODES, genes).obs
    assert list(obs.iloc[0]) == ["pbmc", COUNTS[0].sum(), -1.5, 3, "1E3", 2]


def test_measurements_at_the_ends_go_by_their_values_and_oddly_named_counts_stay(tmp_path):
    rng, genes = np.random.default_rng(0), [*SYMBOLS[:-2], "egfp", "Luciferase"]
    before = {"Mouse": rng.integers(2, size=40), "Behavior": "Naive", "Bregma": -0.26}
    before |= {"Area": COUNTS.sum(axis=1) + 0.5, "Run": rng.integers(1, 9, 40)}
    table = pd.DataFrame(before, BARCODES).join(BY_CELL.set_axis(genes, axis=1))
    table.to_csv(tmp_path / "t.csv")
    assert list(read(tmp_path / "t.csv", BARCODES, genes).obs) == list(before)
    cells = ["ESC", *(f"ESC.{i}" for i in range(1, 40))]  # As R's make.unique names them.
    BY_GENE.set_axis(cells, axis=1).to_csv(tmp_path / "t.csv")
    read(tmp_path / "t.csv", cells, IDS)


def test_fractional_counts_at_the_ends_of_a_table_stay_counts(tmp_path):
    table = BY_CELL.rename(columns={SYMBOLS[-1]: "MT-CYB"}).astype(float)
    table["MT-CYB"] += 0.4
    table.iloc[-3:] += 0.25
    table.to_csv(tmp_path / "t.csv")
    assert inputs.read([tmp_path / "t.csv"], check_counts=False).adata.shape == (40, 30)


def test_names_in_the_last_column_and_decimal_commas(tmp_path):
    table = BY_CELL.assign(percent_mito=2.5, barcode=BARCODES)
    for columns in (table, table.assign(kind="T")[["kind", *table]]):
        columns.to_csv(tmp_path / "t.csv", index=False, sep=";", decimal=",")
        assert set(read(tmp_path / "t.csv", BARCODES, SYMBOLS).obs.percent_mito) == {2.5}


def numbered(names, separator):
    return ['"x"', *(f'"{i}"{separator}"{name}"' for i, name in enumerate(names, 1))]


PAIRS = [f"{i},{symbol},hg38" for i, symbol in zip(IDS, SYMBOLS, strict=True)]
FOLDERS = {
    "kb": (
        "cells_x_genes.mtx",
        {
            "cells_x_genes.barcodes.txt": BARCODES,
            "cells_x_genes.genes.txt": IDS,
            "cells_x_genes.genes.names.txt": SYMBOLS,
        },
    ),
    "alevin-fry": (
        "alevin/quants_mat.mtx",
        {"alevin/quants_mat_rows.txt": BARCODES, "alevin/quants_mat_cols.txt": SYMBOLS},
    ),
    "Parse": (
        "count_matrix.mtx",
        {
            "all_genes.csv": ["gene_id,gene_name,genome", *PAIRS],
            "cell_metadata.csv": ["bc_wells,sample", *(f"{name},s1" for name in BARCODES)],
        },
    ),
    "write.table": (
        "counts.mtx",
        {"genes.txt": numbered(SYMBOLS, " "), "cells.txt": numbered(BARCODES, " ")},
    ),
    "write.csv": (
        "counts.mtx",
        {
            "features.csv": ['"","x"', *numbered(SYMBOLS, ",")[1:]],
            "barcodes.csv": ["x", *BARCODES],
            "notes.txt": ["hello"],
        },
    ),
    "by hand": (
        "colon_matrix.mtx",
        {
            "genes_colon.csv": ["My genes", "seqnames,Symbol,", *(f"1,{s}," for s in SYMBOLS)],
            "barcodes_colon.csv": ["0", *BARCODES],
        },
    ),
    "no quotes": (
        "E-1.mtx.txt",
        {
            "E-1.genes.txt": ["x", *(f"{i} {name}" for i, name in enumerate(SYMBOLS, 1))],
            "E-1.cells.txt": ["colnames(counts)", *BARCODES],
        },
    ),
    "unnamed": ("m.mtx", {"a.tsv.gz": SYMBOLS, "b.tsv.gz": [*BARCODES, ""]}),
}


def write_folder(folder, matrix_name, matrix, lists):
    (folder / matrix_name).parent.mkdir(exist_ok=True)
    with (folder / matrix_name).open("wb") as file:
        io.mmwrite(file, sparse.coo_matrix(matrix))
    for name, lines in lists.items():
        text = "\r\n".join(lines).encode()
        (folder / name).write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    return folder


@pytest.mark.parametrize("tool", FOLDERS)
@pytest.mark.parametrize("by_gene", [False, True])
def test_a_matrix_with_two_lists_in_either_orientation(tool, by_gene, tmp_path):
    name, lists = FOLDERS[tool]
    matrix = COUNTS.T if by_gene and tool != "alevin-fry" else COUNTS  # Its lists name their sides.
    read(write_folder(tmp_path, name, matrix, lists), BARCODES, SYMBOLS)


def test_other_files_beside_a_matrix_never_give_its_names(tmp_path):
    lists = {"genes2.tsv": SYMBOLS, "barcodes2.tsv": BARCODES, "._genes2.tsv": ["junk"]}
    lists |= {"genes1.tsv": IDS, "barcodes1.tsv": WELLS}
    lists |= {"variable_features.csv": SYMBOLS[::-1], "metadata.csv": ["cell", *BARCODES[::-1]]}
    write_folder(tmp_path, "matrix1.mtx", COUNTS.T, {})
    read(write_folder(tmp_path, "matrix2.mtx", COUNTS.T, lists) / "matrix2.mtx", BARCODES, SYMBOLS)
    (tmp_path / "barcodes2.tsv").rename(tmp_path / "samples.txt")
    with pytest.raises(ValueError, match="same names in different orders"):
        inputs.read([tmp_path / "matrix2.mtx"])


def test_any_kind_but_gene_expression_goes_into_obsm_and_stays_when_inputs_are_joined(tmp_path):
    kinds = ["Gene Expression"] * 28 + ["Negative Control Probe"] * 2
    lists = {"features.tsv": list(map("\t".join, zip(IDS, SYMBOLS, kinds, strict=True)))}
    lists["barcodes.tsv"] = BARCODES
    folders = [write_folder(tmp_path / name, "matrix.mtx", COUNTS.T, lists) for name in "ab"]
    adata = inputs.read(folders).adata
    assert list(adata.var_names) == SYMBOLS[:28]
    np.testing.assert_array_equal(adata.obsm[kinds[-1]], np.tile(COUNTS[:, 28:], (2, 1)))
    inputs.read(folders[:1]).write(tmp_path / "result.h5ad")
    written = anndata.read_h5ad(tmp_path / "result.h5ad").obsm[kinds[-1]]
    np.testing.assert_array_equal(written, COUNTS[:, 28:])


def test_spliced_and_unspliced_counts_are_added_up(tmp_path):
    names = [gene + suffix for suffix in ("", "-U", "-A") for gene in IDS]
    matrix = np.hstack([COUNTS // 3, COUNTS // 3, COUNTS - 2 * (COUNTS // 3)])
    lists = {"quants_mat_rows.txt": BARCODES, "quants_mat_cols.txt": names}
    read(write_folder(tmp_path, "quants_mat.mtx", matrix, lists), BARCODES, IDS)


def test_a_square_matrix_and_a_list_of_the_wrong_length(tmp_path):
    lists = {"genes.tsv": SYMBOLS, "barcodes.tsv": BARCODES[:30]}
    write_folder(tmp_path, "counts.mtx", COUNTS[:30], lists)
    with pytest.raises(ValueError, match=r"square.*--genes-in"):
        inputs.read([tmp_path])
    found = inputs.read([tmp_path], genes_in="columns").adata.to_df()
    assert found.to_dict() == BY_CELL[:30].to_dict()
    write_folder(tmp_path, "counts.mtx", COUNTS[:29], lists)
    with pytest.raises(ValueError, match=r"29 rows.*barcodes\.tsv has 30"):
        inputs.read([tmp_path])


def counts_of(source):
    return SCVI(source).get_cells().counts


@pytest.mark.parametrize("name", ["cells.h5ad", "cells.zarr"])
@pytest.mark.parametrize("streamed", [False, True])
def test_counts_in_raw(name, streamed, write, monkeypatch, tmp_path):
    monkeypatch.setattr(inputs, "STREAMED_ENTRIES", 0 if streamed else 10**9)
    adata = CLEAN.copy()
    adata.raw, adata.X = adata.copy(), adata.X.log1p()
    for stored in (adata, adata[:, 20::-1].copy()):  # scanpy's users cut X down to variable genes.
        path = write(stored, name)
        np.testing.assert_array_equal(counts_of(path), BY_CELL[stored.var_names])
        inputs.read([path]).write(tmp_path / "out.h5ad")
        result = anndata.read_h5ad(tmp_path / "out.h5ad")
        assert result.to_df().to_dict() == BY_CELL.to_dict()

    adata.layers["corrected"] = adata.raw.X * 2
    with pytest.raises(ValueError, match="layer='corrected'"):
        SCVI(write(adata, name))
    adata.uns["schema_version"] = "6.0.0"
    for source in (adata, write(adata, name)):
        np.testing.assert_array_equal(counts_of(source), COUNTS)


@pytest.mark.parametrize(
    ("column", "kinds"),
    [("feature_types", ["Gene Expression", "Antibody Capture"]), ("modality", ["rna", "ADT"])],
)
def test_antibodies_and_summaries_in_an_anndata_stay_out_of_the_model(column, kinds, write):
    adata = anndata.AnnData(BY_CELL.assign(CD3=900, CD4_TotalSeqB=900, __no_feature=50))
    adata.var[column] = np.repeat([*kinds, kinds[0]], [30, 1, 2])
    adata.var["feature_type"] = "protein_coding"  # CELLxGENE's column of biotypes.
    for source in (adata, write(adata)):
        np.testing.assert_array_equal(counts_of(source), COUNTS)


def test_a_categorical_index_zstd_and_dask(write, tmp_path):
    adata = CLEAN.copy()
    adata.var.index = pd.CategoricalIndex(SYMBOLS, name="feature_name")
    with anndata.settings.override(allow_write_nullable_strings=True):
        CLEAN.copy().write_h5ad(tmp_path / "zstd.h5ad", compression=hdf5plugin.FILTERS["zstd"])
    for path in (write(adata), write(adata, "cells.zarr"), tmp_path / "zstd.h5ad"):
        read(path, BARCODES, SYMBOLS)
        np.testing.assert_array_equal(counts_of(path), COUNTS)
    for matrix in (sparse.csr_matrix(COUNTS), sparse.csc_matrix(COUNTS), COUNTS):
        lazy = anndata.AnnData(dask.array.from_array(matrix, (16, 20)))
        np.testing.assert_array_equal(counts_of(lazy), COUNTS)


def chunked(adata, path, sharded):
    root = zarr.open_group(path, mode="w", zarr_format=3 if sharded else 2)
    anndata.io.write_elem(root, "/", adata)
    layout = {"chunks": (4,), "shards": (8,)} if sharded else {"chunks": (8,)}
    anndata.io.write_elem(root, "X", adata.X, dataset_kwargs=layout)
    return path


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("array", ["indptr", "indices", "data"])
def test_a_zarr_chunk_of_zeros_is_told_from_a_lost_one(array, sharded, tmp_path):
    counts = COUNTS.copy()
    counts[:20] = 0 if array == "indptr" else np.eye(30)[0] if array == "indices" else counts[:20]
    adata = anndata.AnnData(sparse.csr_matrix(counts))
    if array == "data":
        adata.X.data[5:30] = 0
    with anndata.settings.override(allow_write_nullable_strings=True):
        path = chunked(adata, tmp_path / "cells.zarr", sharded)
    np.testing.assert_array_equal(counts_of(path), adata.X.toarray())
    chunks = [p for p in (path / "X" / array).rglob("[0-9]*") if p.is_file()]
    sorted(chunks, key=lambda p: int(p.name))[-2].unlink()
    with pytest.raises(OSError, match=f"chunks of X/{array} are missing"):
        SCVI(path)


def metadata(table, cells, tmp_path):
    table.to_csv(tmp_path / "obs.csv")
    return cell_table.read(
        tmp_path / "obs.csv", pd.Index(map(str, cells)), np.ones(len(cells), bool)
    )


@pytest.mark.parametrize("name", ["cell_id", "Barcode", "cell"])
@pytest.mark.parametrize("row_names", [range(1, 21), range(20), range(20, 0, -1)])
def test_cells_named_by_numbers_are_not_joined_on_row_numbers(name, row_names, tmp_path):
    cells = np.random.default_rng(0).permutation(20) + 1
    table = pd.DataFrame({name: cells, "twice": 2 * cells}, row_names)
    assert list(metadata(table, range(1, 21), tmp_path).twice) == list(range(2, 42, 2))


@pytest.mark.parametrize(
    ("columns", "cells", "message"),
    [
        ({"order": range(20, 0, -1)}, range(1, 21), "any of 'column 1', 'order'"),
        ({"barcode": BARCODES[:20]}, range(1, 21), "any of 'column 1', 'barcode'"),
        ({"sample": [f"Cell_{20 - i}" for i in range(20)]}, range(1, 21), "'sample'"),
        ({"kind": "T"}, range(20), "numbers of its rows"),
        ({"kind": "T"}, range(1, 31), "numbers of its rows"),
    ],
)
def test_row_numbers_that_may_not_be_the_names_are_refused(columns, cells, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        metadata(pd.DataFrame(columns, range(1, 21)), cells, tmp_path)


def test_names_that_look_like_numbers_stay_text_and_numbers_stay_numbers(tmp_path):
    text = {"well": ["1E3", "2E5"], "id": ["12345678901234567", "1"], "sub": ["1.9", "1.10"]}
    numbers = {"p": ["1e-05", "2.5E+03"], "age": ["2.50", "3.10"], "n": ["3", "-4"]}
    obs = metadata(pd.DataFrame(text | numbers, ["a", "b"]), ["a", "b"], tmp_path)
    assert obs.to_dict("list") == text | {k: list(map(float, v)) for k, v in numbers.items()}
