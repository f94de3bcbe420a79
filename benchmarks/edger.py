"""edgeR, through `Rscript`. Debian has it as r-bioc-edger and r-cran-statmod."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

_READ = """
suppressMessages(library(edgeR))
counts <- t(read.csv("counts.csv"))
design <- model.matrix(as.formula(commandArgs(TRUE)[1]), read.csv("samples.csv"))
prepared <- function(kept) estimateDisp(calcNormFactors(DGEList(counts[kept, ])), design)
p <- rep(NaN, nrow(counts))
"""
_TESTS = {
    # The quasi-likelihood pipeline of edgeR's guide, with its filter of genes.
    "pseudobulks": """
kept <- suppressWarnings(filterByExpr(counts, design))
p[kept] <- glmQLFTest(glmQLFit(prepared(kept), design, robust = TRUE))$table$PValue
""",
    # That filter would drop nearly every gene of single cells.
    "cells": """
kept <- rowSums(counts) > 0
p[kept] <- glmLRT(glmFit(prepared(kept), design))$table$PValue
""",
}


def p_values(counts: pd.DataFrame, samples: pd.DataFrame, design: str, unit: str) -> np.ndarray:
    """For the last term of `design`, given rows of "pseudobulks" or "cells". NaN is not tested."""
    with tempfile.TemporaryDirectory() as folder:
        counts.to_csv(Path(folder, "counts.csv"), index=False)
        samples.to_csv(Path(folder, "samples.csv"), index=False)
        Path(folder, "test.R").write_text(f"{_READ}{_TESTS[unit]}cat(p)")
        output = subprocess.check_output(["Rscript", "test.R", design], cwd=folder, text=True)
    return np.array(output.split(), float)
