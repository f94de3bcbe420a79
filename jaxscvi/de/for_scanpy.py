"""A table of differential expression, in the form that scanpy's plots read."""

from typing import Any

import numpy as np
import pandas as pd

from jaxscvi.de.tables import expected_fdr


def for_scanpy(frame: pd.DataFrame, groupby: str | None, layer: str | None) -> dict[str, Any]:
    """A "change" table in the form of ``adata.uns["rank_genes_groups"]``.

    Genes run from the surest rise to the surest fall. `pvals` holds `proba_not_de`, and `pvals_adj`
    the false discovery rate of calling every gene at least as sure.
    """
    fields: dict[str, list[np.ndarray]] = {}
    untested = {"lfc_mean": 0.0, "bayes_factor": -np.inf, "proba_not_de": 1.0}
    for _, rows in frame.fillna(untested).groupby("group1", sort=False):
        rows = rows.sort_values("bayes_factor", ascending=False, kind="stable")
        scores = np.sign(rows.lfc_mean) * np.logaddexp(0, rows.bayes_factor)
        columns = {
            "names": rows.index.to_numpy(object),
            "scores": scores.to_numpy(),
            "logfoldchanges": rows.lfc_mean.to_numpy(),
            "pvals": rows.proba_not_de.to_numpy(),
            "pvals_adj": expected_fdr(rows.proba_not_de.to_numpy()),
        }
        order = np.lexsort((-columns["logfoldchanges"], -columns["scores"]))
        for name, values in columns.items():
            fields.setdefault(name, []).append(values[order])
    reference = frame.group2.iloc[0]
    params = {"groupby": groupby, "layer": layer, "method": "jaxscvi", "use_raw": False}
    params["reference"] = "rest" if reference == "Rest" else reference
    names = list(frame.group1.unique())
    return {"params": params} | {
        name: np.rec.fromarrays(arrays, dtype=[(group, arrays[0].dtype) for group in names])
        for name, arrays in fields.items()
    }
