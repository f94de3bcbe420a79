"""Files as users save them give the clean file's counts, or a message that names the cause."""

import gzip
import os
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import io, sparse

from jaxscvi import SCVI
from jaxscvi.cli.read import cell_table, inputs

GENES = ["NA", "nan", "1-Mar", "ACTB", "5'UTR, x"]
CELLS = ["AAACCTGAGAAG-1", "AAACCTGAGCCT-1", "TTTGTCATCTTG-1"]
COUNTS = np.array([[1, 0, 3, 0, 7], [0, 0, 12, 5, 0], [2, 1, 0, 0, 4]])
FORMATS = Path(os.environ.get("JAXSCVI_DATA", "no data")) / "formats"


def assert_clean(adata):
    assert (list(adata.obs_names), list(adata.var_names)) == (CELLS, GENES)
    np.testing.assert_array_equal(adata.X.toarray(), COUNTS)


@given(
    separator=st.sampled_from(",;\t"),
    newline=st.sampled_from(["\n", "\r\n"]),
    title=st.sampled_from([[], ["My counts, day 2"], ["# made by hand", ""], ["Counts{0}{0}{0}"]]),
    corner=st.sampled_from([None, "", "name"]),
    empty=st.sampled_from([[], [""], ["{0}{0}{0}"]]),
    genes_in_rows=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    name=st.sampled_from(["t.csv", "T.CSV", "t.txt.gz", "t.tsv"]),
)
def test_tables_as_people_save_them(
    tmp_path_factory, separator, newline, title, corner, empty, genes_in_rows, encoding, name
):
    table = pd.DataFrame(COUNTS, CELLS, GENES)
    text = (table.T if genes_in_rows else table).to_csv(
        sep=separator, index_label=False if corner is None else corner
    )
    lines = text.splitlines()
    lines = [*title, *lines[:2], *empty, *lines[2:], *empty]
    content = newline.join(line.format(separator) for line in lines).encode(encoding)
    path = tmp_path_factory.mktemp("table") / name
    path.write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    assert_clean(inputs.read([path]).adata)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b",a,b\nx,1,2\ny,3,4", "--genes-in rows or --genes-in columns"),
        (b",cell1,cell2\nx,1,2\ny,,4", "Line 3 .* holds '' under 'cell1'"),
        (b",gene1,gene2,gene3\nx,1,2,3\ny,4,five,6\nz,7,8,9", "Line 3 .* 'five' under 'gene2'"),
        (b",gene1,gene2,gene3\nx,1,NA,3\ny,4,NA,6\nz,7,NA,9", "Line 2 .* 'NA' under 'gene2'"),
        (b",a,b\nx,1,2\nw,1\ny,3,4\nz,1,1\nv,1,1", "Line 3 .* 2 field"),
        (b"a,b,c\n0,1,2\n0,3,4\n1,1,1", "first column .* holds counts"),
        (b"x,0,0,1\ny,3,4,1\nz,1,1,1", "header .* holds counts"),
        (b",gene1,gene2,gene3\nx,1,-2,0\ny,3,4,0", "t.csv.*negative"),
        (",a,b\nx,1,2".encode("utf-16"), "not UTF-8"),
        (
            b";cell1;cell2\nx;1.400;2\ny;3;4",
            "Line 2 .* '1.400', where the point may mark thousands",
        ),
        (b"g,a,b\n,1,2\ny,3,4", "first column .* lacks 1 of its names"),
        (b"g,a,b,\nx,1,2,3\ny,3,4,7", "last column .* has no name"),
        (b"", "t.csv"),
    ],
)
def test_tables_that_are_ambiguous_or_wrong(content, message, tmp_path):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        inputs.read([tmp_path / "t.csv"])


def test_the_flag_settles_the_layout_totals_go_and_repeats_get_a_suffix(tmp_path, caplog):
    (tmp_path / "t.csv").write_text(",a,b,Sum\nx,1,2,3\nx,3,4,7\nTOTAL,4,6,10")
    adata = inputs.read([tmp_path / "t.csv"], genes_in="rows").adata
    assert adata.to_df().to_dict("list") == {"x": [1, 2], "x-1": [3, 4]}
    assert "repeats the gene name(s) 'x'" in caplog.text


def matrix_market(folder, prefix="", kinds=("Gene Expression",) * 5):
    folder.mkdir(exist_ok=True)
    io.mmwrite(folder / f"{prefix}matrix.mtx", sparse.coo_matrix(COUNTS.T))
    (folder / f"{prefix}barcodes.tsv").write_text("\n".join(CELLS))
    rows = (
        f"id{i}\t{gene}\t{kind}\n" for i, (gene, kind) in enumerate(zip(GENES, kinds, strict=True))
    )
    (folder / f"{prefix}features.tsv.gz").write_bytes(gzip.compress("".join(rows).encode()))
    return folder


def test_matrix_market_folders(tmp_path):
    assert_clean(inputs.read([matrix_market(tmp_path, "GSM1_")]).adata)
    matrix_market(tmp_path, "GSM2_", ["Gene Expression"] * 4 + ["Antibody Capture"])
    with pytest.raises(ValueError, match="several matrices"):
        inputs.read([tmp_path])
    adata = inputs.read([tmp_path / "GSM2_matrix.mtx"]).adata
    assert adata.shape == (3, 4)
    assert adata.obsm["Antibody Capture"].to_dict("list") == {GENES[4]: [7, 0, 4]}


def test_upper_case_folders_with_dots_and_float16(tmp_path, write):
    folder = matrix_market(tmp_path / "dose_0.5uM")
    (folder / "MATRIX.MTX.GZ").write_bytes(gzip.compress((folder / "matrix.mtx").read_bytes()))
    (folder / "matrix.mtx").unlink()
    half = anndata.AnnData(pd.DataFrame(COUNTS, CELLS, GENES, np.float16))
    half.obs["barcode"] = half.obs_names = half.obs_names.rename("barcode")
    found = inputs.read([write(half), folder])
    assert list(found.origin.unique()) == ["cells", "dose_0.5uM"]
    found.write(tmp_path / "out.h5ad")
    np.testing.assert_array_equal(
        anndata.read_h5ad(tmp_path / "out.h5ad").X.toarray(), [*COUNTS] * 2
    )


def hdf5(path, genomes, shape=(5, 3)):
    counts = sparse.csr_matrix(COUNTS, dtype=np.int32)
    with h5py.File(path, "w") as file:
        for genome in genomes:
            arrays = {"data": counts.data, "indices": counts.indices, "indptr": counts.indptr}
            arrays |= {"shape": shape, "barcodes": np.array(CELLS, "S")}
            arrays |= {"genes": np.array(list("abcde"), "S"), "gene_names": np.array(GENES, "S")}
            for name, values in arrays.items():
                file[f"{genome}/{name}"] = values
    return path


def test_hdf5_files_and_their_genomes(tmp_path):
    path = hdf5(tmp_path / "two.H5", ["hg19", "mm10"])
    with pytest.raises(ValueError, match=r"'hg19', 'mm10'.*--genome"):
        inputs.read([path])
    assert_clean(inputs.read([path], genome="mm10").adata)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(ValueError, match=r"two\.H5.*truncated"):
        inputs.read([path])


def test_a_stated_size_past_the_limit_is_refused(tmp_path):
    header = "%%MatrixMarket matrix coordinate integer general\n5 3 9000000000\n1 1 1\n"
    (matrix_market(tmp_path / "m") / "matrix.mtx").write_text(header)
    for path in (tmp_path / "m", hdf5(tmp_path / "big.h5", ["hg19"], (5, 10**10))):
        with pytest.raises(ValueError, match="past the limit"):
            inputs.read([path])


@pytest.mark.parametrize("streamed", [False, True])
def test_several_inputs_keep_every_cell_gene_and_count(write, streamed, monkeypatch, tmp_path):
    monkeypatch.setattr(inputs, "STREAMED_ENTRIES", 0 if streamed else 10**9)
    whole = anndata.AnnData(pd.DataFrame(COUNTS + 2**24, CELLS, GENES))
    whole.obs["flag"] = True
    paths = [
        write(whole[:, :4].copy(), "a.h5ad"),
        write(anndata.AnnData(whole[:, :0:-1].to_df()), "b.zarr"),
    ]
    found = inputs.read(paths)
    assert bool(found.matrices) == streamed
    found.write(tmp_path / "out.h5ad")
    result = anndata.read_h5ad(tmp_path / "out.h5ad")
    assert list(result.obs_names) == [f"{cell}-{name}" for name in "ab" for cell in CELLS]
    expected = np.vstack([whole.X * [1, 1, 1, 1, 0], whole.X * [0, 1, 1, 1, 1]])
    np.testing.assert_array_equal(result[:, GENES].X.toarray(), expected)
    assert SCVI(result).schema.genes == GENES[1:4]


def test_metadata_is_joined_by_barcode(tmp_path, caplog):
    path, cells = tmp_path / "obs.csv", (pd.Index(CELLS), np.ones(3, bool))
    top = "Table S1; cells\n\n;;Donor\nlane;Barcode;age\n"
    path.write_text(f"{top}01;{CELLS[2]};40\n1;{CELLS[0]};NA\n2;other;3\n")
    obs = cell_table.read(path, *cells)
    assert obs.astype(str).fillna("nan").to_dict("list") == {
        "lane": ["1", "nan", "01"],
        "age": ["nan", "nan", "40.0"],
    }
    assert "1 cell(s) are not in" in caplog.text
    for rows, message in (
        ([f"{cell[:-2]},x" for cell in CELLS], "--obs .* match only 0 of the 3"),
        ([f"{cell},x" for cell in CELLS] + [f"{CELLS[0]},y"], "differing rows"),
    ):
        path.write_text("\n".join(["barcode,kind", *rows]))
        with pytest.raises(ValueError, match=message):
            cell_table.read(path, *cells)


@pytest.mark.skipif(not FORMATS.exists(), reason="needs JAXSCVI_DATA")
@pytest.mark.parametrize(
    ("name", "shape", "total"),
    [
        ("10x_v2.h5", (12, 343), 12),
        ("10x_v2_mtx", (12, 343), 12),
        ("10x_v3.h5", (1107, 507), 41_549),
        ("10x_v3_mtx", (1107, 507), 41_549),
        ("geo_genes_by_cells.csv.gz", (1774, 11_757), 1_686_011),
        ("old_anndata.h5ad", (4530, 33), 847_624),
    ],
)
def test_real_files(name, shape, total):
    adata = inputs.read([FORMATS / name]).adata
    assert (adata.shape, adata.X.sum()) == (shape, total)
