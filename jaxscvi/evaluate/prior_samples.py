"""New cells from a model's prior, as an AnnData that the model can read."""

from typing import Any

import jax
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse import csr_array

from jaxscvi import core
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.panels import Panels
from jaxscvi.data.schema import Schema
from jaxscvi.evaluate.evaluator import Evaluator
from jaxscvi.support import device


def draw(
    vae: core.VAE, variables: core.Variables, schema: Schema, n_cells: int, batch: Any, seed: int
) -> AnnData:
    """Cells of `batch`, or of any. Other covariates take their first level or their mean."""
    shape, fields = (n_cells, len(schema.genes)), schema.fields
    device.require_memory(shape, 4, "Draw the cells in chunks, each with its own seed.")
    statistics, rng = jax.device_get(variables["statistics"]), np.random.default_rng(seed)
    if not statistics["library_variance"].all():
        raise ValueError(
            "scvi-tools did not save the library sizes of this model's batches, so new cells "
            "cannot be drawn from its prior. posterior_predictive_sample needs none."
        )
    shares = statistics["batch_shares"].astype(float)
    if batch is None:
        codes = rng.choice(len(shares), n_cells, p=shares / shares.sum())
    else:
        codes = rng.choice(schema.batch_codes(batch), n_cells)
    size_factor = statistics["typical_depth"] / statistics["depth_unit"]
    first_levels = dict.fromkeys(fields.extra_categorical_keys, np.int32(0))
    extra = statistics.get("extra_means", {}) | first_levels
    categorical = np.zeros(len(vae.config.n_categories), np.int32)
    continuous = np.zeros(vae.config.n_continuous, np.float32)
    one_cell = core.Cells(None, None, categorical, continuous, size_factor, extra=extra)
    cells = jax.tree.map(lambda x: x[None].repeat(n_cells, 0), one_cell)._replace(batch=codes)

    names = pd.RangeIndex(n_cells).astype(str)
    data = Dataset.of(csr_array(shape, dtype=np.float32), cells, names, Panels.complete(*shape))
    key = rng.integers(2**32, size=2, dtype=np.uint32)
    evaluator = Evaluator(vae, variables, data, np.arange(n_cells))
    counts, z = evaluator.collect(core.prior_predictive, key)

    obs = pd.DataFrame({key: mean for key, (mean, _) in schema.moments.items()}, names)
    for name, levels in (schema.levels | {k: schema.extra[k] for k in first_levels}).items():
        obs[name] = pd.Categorical.from_codes(codes * (name == fields.batch_key), levels)
    if fields.size_factor_key is not None:
        obs[fields.size_factor_key] = size_factor
    obsm = {"z": z}
    for name in fields.extra_numeric_keys:  # No other assay is drawn, so it is not measured.
        values = cells.extra[name] * (np.nan if name in fields.assay_keys else 1)
        table = pd.DataFrame(values, names, schema.extra[name])
        (obs if values.ndim == 1 else obsm)[name] = table
    if schema.proteins:
        obsm[schema.proteins.key] = pd.DataFrame(np.nan, names, schema.proteins.names)
    layers = {} if fields.layer is None else {fields.layer: counts}
    return AnnData(counts, obs, pd.DataFrame(index=schema.genes), obsm=obsm, layers=layers)
