"""The peers of calibration.py. Each gives adjusted p-values, in the order of `Trial.changed`."""

import numpy as np
import pandas as pd
from calibration_trials import Trial
from edger import p_values
from pydeseq2.dds import DeseqDataSet
from pydeseq2.ds import DeseqStats
from scipy import stats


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
    p = p_values(*_pseudobulks(trial), "pseudobulks")
    p[~np.isnan(p)] = stats.false_discovery_control(p[~np.isnan(p)])
    return np.nan_to_num(p, nan=1)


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
