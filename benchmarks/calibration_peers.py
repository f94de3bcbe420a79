"""The peers of calibration.py. Each gives adjusted p-values, in the order of `Trial.changed`."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from calibration_trials import Trial
from pydeseq2.dds import DeseqDataSet
from pydeseq2.ds import DeseqStats
from scipy import stats

# The quasi-likelihood pipeline of edgeR's guide, with its filter of genes.
_EDGER = """
suppressMessages(library(edgeR))
counts <- t(read.csv("counts.csv"))
design <- model.matrix(as.formula(commandArgs(TRUE)[1]), read.csv("samples.csv"))
kept <- suppressWarnings(filterByExpr(counts, design))
y <- estimateDisp(calcNormFactors(DGEList(counts[kept, ])), design)
q <- rep(1, nrow(counts))
q[kept] <- p.adjust(glmQLFTest(glmQLFit(y, design, robust = TRUE))$table$PValue, "BH")
cat(q)
"""


def _pseudobulks(trial: Trial) -> tuple[pd.DataFrame, pd.DataFrame, str]:
    obs = trial.cells.obs
    obs = obs.assign(group=np.where(obs["first"], "a", "b"), donor="d" + obs.donor.astype(str))
    counts = (
        trial.cells.to_df() if trial.state_key is None else pd.get_dummies(obs[trial.state_key])
    )
    counts = counts.reindex(columns=trial.changed.index, fill_value=0)
    sums = counts.groupby([obs.group, obs.donor]).sum().astype(int)
    samples = sums.index.to_frame(index=False).rename(index=str)
    terms = ["donor"] if trial.replicates == "pairs" else []
    if "age" in obs:
        samples["age"] = obs.groupby(["group", "donor"]).age.mean().to_numpy()
        terms.append("age")
    return sums.set_axis(samples.index), samples, "~ " + " + ".join([*terms, "group"])


def edger(trial: Trial) -> np.ndarray:
    counts, samples, design = _pseudobulks(trial)
    with tempfile.TemporaryDirectory() as folder:
        counts.to_csv(Path(folder, "counts.csv"), index=False)
        samples.to_csv(Path(folder, "samples.csv"), index=False)
        Path(folder, "test.R").write_text(_EDGER)
        output = subprocess.check_output(["Rscript", "test.R", design], cwd=folder, text=True)
    return np.array(output.split(), float)


def pydeseq2(trial: Trial) -> np.ndarray:
    counts, samples, design = _pseudobulks(trial)
    data = DeseqDataSet(counts=counts, metadata=samples, design=design, quiet=True, n_cpus=1)
    data.deseq2()
    test = DeseqStats(data, contrast=["group", "a", "b"], quiet=True, n_cpus=1)
    test.summary()
    return test.results_df.padj.fillna(1).to_numpy()


def wilcoxon(trial: Trial) -> np.ndarray:
    sides = (trial.cells[trial.cells.obs["first"] == side].X.toarray() for side in (True, False))
    shares = (x / np.maximum(x.sum(axis=1, keepdims=True), 1) for x in sides)
    return stats.false_discovery_control(np.nan_to_num(stats.mannwhitneyu(*shares).pvalue, nan=1))
