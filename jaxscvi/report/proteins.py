"""What the report shows of a model's proteins."""

from typing import Any

import numpy as np
import pandas as pd

from jaxscvi.core.parts.protein import PROTEIN
from jaxscvi.report.findings import Finding
from jaxscvi.support.messages import some

_N_SHOWN = 6


def check(model: Any, rows: np.ndarray) -> tuple[Finding, pd.DataFrame]:
    """Whether the proteins fit; and the log denoised counts of those that differ most by cell."""
    asked = {"indices": rows, "gene_list": model.schema.genes[:1]}
    denoised = model.get_normalized_expression(**asked)[1]
    with_all = {"include_protein_background": True, "include_protein_efficiency": True}
    expected = model.get_normalized_expression(**asked, **with_all)[1]
    observed = model._require_data().data.covariates.extra[PROTEIN][rows]
    ratio = (expected.where(~np.isnan(observed)).sum() + 10) / (np.nansum(observed, axis=0) + 10)
    bad = ratio.index[np.abs(np.log2(ratio)) > 1]
    chance = model.get_protein_foreground_probability(indices=rows)
    text = (
        f"{((chance > 0.9).mean() >= 0.01).sum()} of {len(ratio)} proteins are clearly above "
        f"background in at least 1% of the cells. {np.isnan(observed).mean():.0%} of the values "
        "were not measured, and are imputed."
    )
    if len(bad):
        text += f" {some(bad)} miss(es) the mean count 2-fold."
    shown = np.log1p(denoised[chance.var().nlargest(_N_SHOWN).index])
    return Finding("Proteins", len(bad) <= len(ratio) / 10, text), shown
