"""Telling genes from the other things that stand among them: antibodies, peaks and summaries."""

import re

import numpy as np
import pandas as pd

_KIND_COLUMNS = ("feature_types", "feature_type", "modality")
# Cell Ranger's kinds of feature, and the short forms of muon, Seurat and Open Problems.
_RNA = {"gene expression", "gex", "rna"}
ANTIBODIES = {"antibody capture", "protein expression", "adt", "antibody", "prot", "protein"}
_OTHER_ASSAYS = ANTIBODIES | {
    "antigen capture", "crispr guide capture", "multiplexing capture", "custom", "peaks", "atac",
    "hto",
}  # fmt: skip
_NOT_A_GENE = re.compile(
    r"^X?__\w+$|^(no_feature|ambiguous|too_low_aQual|not_aligned|alignment_not_unique)$"  # HTSeq
    r"|^N_(unmapped|multimapping|noFeature|ambiguous)$|^Unassigned_\w+$"  # STAR, featureCounts
    r"|^(?i:(umap|t.?sne)[-_. ]?|PC_)\d+$|^(?i:(centroid|center).?[xyz])$"  # Coordinates
    r"|^(?i:n.?genes?|size.?factors?|(cell|animal).?(id|index)|fov)$"
    r"|(?i:total_?seq|^(adt|hto|cite)[-_]|([-_]adt|\|pAbO)$)"  # Antibodies
    r"|^chr\w+[:-]\d+-\d+$"  # Peaks
)
# The words that Seurat, scanpy and people use for facts about a cell. None is a gene's symbol.
_CELL_FACTS = {
    "age", "annotation", "batch", "celltype", "class", "cluster", "clusters", "condition", "count",
    "counts", "day", "depth", "donor", "doublet", "feature", "features", "genes", "genotype",
    "group", "ident", "label", "labels", "lane", "leiden", "libsize", "louvain", "patient", "pct",
    "percent", "phase", "plate", "pseudotime", "reads", "replicate", "res", "sample", "score",
    "sex", "stage", "sum", "sums", "time", "timepoint", "tissue", "total", "totals", "treatment",
    "tsne", "type", "umap", "umi", "umis", "unmapped", "well",
}  # fmt: skip
_FILLERS = {
    "adt", "aligned", "by", "cell", "detected", "grand", "id", "integrated", "log", "mapped",
    "mito", "mt", "num", "of", "orig", "ribo", "rna", "sct", "seurat", "snn",
}  # fmt: skip


def is_gene(var: pd.DataFrame) -> np.ndarray:
    """A mask of shape (features,). If there is nothing but another assay, that is kept."""
    other = assay_of(var).notna().to_numpy() | named_as_no_gene(var.index)
    return np.ones(len(var), bool) if other.all() else ~other


def assay_of(var: pd.DataFrame) -> pd.Series:
    """The assay of each feature that `var` says is not RNA, and a missing value for the rest."""
    assays = pd.Series(None, var.index, object)
    for name, kinds in var.items():
        if str(name).lower() in _KIND_COLUMNS:
            text = kinds.astype(str).str.strip()
            is_rna, other = text.str.lower().isin(_RNA), text.str.lower().isin(_OTHER_ASSAYS)
            if is_rna.any():  # Then any other kind is not RNA, such as Xenium's control probes.
                other = ~is_rna & kinds.notna() & (text != "")
            assays = assays.mask(other.to_numpy(), text.to_numpy())
    return assays


def named_as_no_gene(names: pd.Index) -> np.ndarray:
    """A mask of the names such as `__no_feature`, `nCount_RNA` and `cluster`."""
    found = [(bool(_NOT_A_GENE.search(name)), _is_cell_fact(name)) for name in map(str, names)]
    certain, by_words = np.array(found, bool).reshape(-1, 2).T
    # Where most names are such as "feature1", they are the genes.
    return certain | (by_words & (by_words.sum() < len(names) / 2))


def words(name: str) -> list[str]:
    """The words of a name, in lower case: "nCount_RNA" has "n", "count" and "rna"."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _is_cell_fact(name: str) -> bool:
    if re.fullmatch(r"[A-Za-z]{3}-?\d+[A-Za-z]?", name):  # The genes SUM1, res1 and age-1.
        return False
    telling = {word for word in words(name) if len(word) > 1 and word not in _FILLERS}
    return bool(telling) and telling <= _CELL_FACTS
