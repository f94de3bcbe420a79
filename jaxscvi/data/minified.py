"""Minified data, as scvi-tools lays them out: each cell's posterior in place of its counts."""

from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData
from scipy.sparse import csr_matrix

from jaxscvi.core import Posterior
from jaxscvi.data.columns import read_numbers, refuse_cells
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.files import Source
from jaxscvi.support.messages import slot

WITHOUT_COUNTS = "latent_posterior_parameters"
WITH_COUNTS = "latent_posterior_parameters_with_counts"
_TYPE_KEY, _TOTAL_KEY = "_scvi_adata_minify_type", "observed_lib_size"
# Our additions: the posterior of a library that is not the total, and which model it all came from.
_LIBRARY_KEY, MAKER_KEY = "jaxscvi_latent_library", "jaxscvi_minified_by"


def type_of(source: Source | None) -> str | None:
    """How `source` says that it was minified, if at all."""
    return source.uns.get(_TYPE_KEY) if isinstance(source, AnnData) else None


def make(
    adata: AnnData, minified_type: str, prefix: str, q: Posterior, totals: np.ndarray
) -> AnnData:
    """A copy of `adata` with the posterior `q`, under keys that start with `prefix`."""
    if minified_type == WITH_COUNTS:
        small = adata.to_memory(copy=True)
    else:
        slots = ("obs", "var", "uns", "obsm", "varm", "obsp", "varp")
        small = AnnData(**{name: getattr(adata, name) for name in slots}).copy()
        small.X = csr_matrix(adata.shape, dtype=np.float32)
        for layer in filter(None, adata.layers):
            small.layers[layer] = small.X.copy()
    small.uns[_TYPE_KEY], small.obs[_TOTAL_KEY] = minified_type, totals.astype(float)
    if np.array_equal(totals, np.rint(totals)):
        small.obs[_TOTAL_KEY] = totals.astype(int)
    small.obsm[f"{prefix}_latent_qzm"] = q.z_loc
    small.obsm[f"{prefix}_latent_qzv"] = q.z_scale**2
    small.obsm[_LIBRARY_KEY] = np.column_stack([q.library_loc, q.library_scale])
    return small


def with_stored_posterior(data: Dataset, adata: Any, prefix: str) -> Dataset:
    """`data`, which have no counts, with the posterior and the totals that `adata` stores."""
    # Releases of scvi-tools have spelled the keys in these ways.
    prefixes = (f"{prefix}_", f"_{prefix}_", "")
    total_key = _first(adata, "obs", [p + _TOTAL_KEY for p in prefixes[::-1]])
    mean, variance = (
        np.asarray(adata.obsm[_first(adata, "obsm", [f"{p}latent_{part}" for p in prefixes])], "f4")
        for part in ("qzm", "qzv")
    )
    totals = read_numbers(adata.obs, total_key)
    refuse_cells(adata.obs, total_key, totals < 0, "negative")
    depth = data.covariates.size_factor
    depth = np.maximum(totals, 1) if depth is None else np.maximum(depth, 1e-30)
    library = adata.obsm.get(_LIBRARY_KEY, np.column_stack([np.log(depth), 0 * depth]))
    is_finite = all(np.isfinite(x).all() for x in (mean, variance, library))
    if not is_finite or mean.shape != variance.shape or (variance < 0).any():
        raise ValueError(
            f"The posterior in {slot('obsm')} is damaged: its means and variances must be finite "
            "and of one shape, and no variance negative."
        )
    posterior = Posterior(mean.copy(), np.sqrt(variance), *np.array(library, "f4").T)  # type: ignore[arg-type]
    covariates = data.covariates._replace(posterior=posterior)
    return replace(data, covariates=covariates, facts=data.facts._replace(total=totals))


def _first(adata: AnnData, table: str, keys: list[str]) -> str:
    if not (found := [key for key in keys if key in getattr(adata, table)]):
        raise ValueError(
            f"The data are minified, but {slot(table, keys[0])} is missing. Were they minified by "
            "another kind of model? Use that model, or the data with their counts."
        )
    return found[0]
