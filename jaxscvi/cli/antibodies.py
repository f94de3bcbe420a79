"""Finding the antibodies of a command's inputs."""

import re

import numpy as np
import pandas as pd
from scipy import sparse

from jaxscvi.cli.read.inputs import Inputs
from jaxscvi.core.sparse import dense
from jaxscvi.data.columns import storable
from jaxscvi.data.counts import as_table
from jaxscvi.data.features import ANTIBODIES, assay_of
from jaxscvi.data.proteins import Proteins
from jaxscvi.support.messages import logger, some

_HASHTAG = re.compile(r"^hto|hashtag|^hash[-_ ]?\d", re.IGNORECASE)
_NEW = Proteins("Antibody Capture")


def find(inputs: Inputs, rows: np.ndarray, known: Proteins = _NEW) -> dict[str, pd.DataFrame]:
    """Their counts in the cells at `rows`, if there are any, as the `obsm` of a model's data."""
    adata, key = inputs.adata, known.key
    if inputs.matrices:
        raise ValueError("Inputs this large are streamed, and proteins need them in memory.")
    named = [
        x for x in adata.obsm if x.lower().replace("_", " ").removesuffix(" counts") in ANTIBODIES
    ]
    if len(named := [key] if key in adata.obsm else named) > 1:
        raise ValueError(f"The antibodies could be any of {some(named)} in obsm. Keep only one.")
    if named:
        key, table = key if known.names else named[0], adata.obsm[named[0]]
        if isinstance(table, pd.DataFrame):
            table = table.iloc[rows]
        else:
            values = dense((table.tocsr() if sparse.issparse(table) else table)[rows])
            names = adata.uns.get(known.names_key or named[0])
            if names is None:
                return {key: values}
            table = pd.DataFrame(values, adata.obs_names[rows], names)
    elif (is_antibody := assay_of(adata.var).astype(str).str.lower().isin(ANTIBODIES)).any():
        table = as_table(adata[rows, is_antibody.to_numpy()])
    else:
        return {}
    table = table.rename(columns=lambda x: x if x in known.names else storable(x))
    if hashtags := [name for name in table if _HASHTAG.search(name) and name not in known.names]:
        logger.info("The hashtags %s mark samples, so are left out.", some(hashtags))
    return {key: table.drop(columns=hashtags)}
