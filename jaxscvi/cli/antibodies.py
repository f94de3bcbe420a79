"""Finding the antibodies of a command's inputs."""

import numpy as np
import pandas as pd
from scipy import sparse

from jaxscvi.cli.read.inputs import Inputs
from jaxscvi.core.sparse import dense
from jaxscvi.data.features import ANTIBODIES, assay_of
from jaxscvi.support.messages import logger, some

KEY = "Antibody Capture"
_HASHTAG = r"(?i)^hto|hashtag|^hash[-_ ]?\d"


def find(inputs: Inputs, rows: np.ndarray, key: str = KEY) -> pd.DataFrame | None:
    """Their counts in the cells at `rows`: from ``obsm[key]``, a like name, or among the genes."""
    adata = inputs.adata
    if inputs.matrices:
        raise ValueError("Inputs this large are streamed, and proteins need them in memory.")
    named = [name for name in adata.obsm if name.lower().replace("_", " ") in ANTIBODIES]
    if key not in adata.obsm and len(named) > 1:
        raise ValueError(f"The antibodies could be any of {some(named)} in obsm. Keep only one.")
    if key in adata.obsm or named:
        key = key if key in adata.obsm else named[0]
        if not isinstance(table := adata.obsm[key], pd.DataFrame):
            values = dense((table.tocsr() if sparse.issparse(table) else table)[rows])
            table = pd.DataFrame(values, adata.obs_names[rows], adata.uns.get(key))
        else:
            table = table.iloc[rows]
    elif (is_antibody := assay_of(adata.var).astype(str).str.lower().isin(ANTIBODIES)).any():
        table = adata[rows, is_antibody.to_numpy()].to_df()
    else:
        return None
    if (is_hashtag := table.columns.astype(str).str.contains(_HASHTAG)).any():
        logger.info(
            "The hashtags %s mark samples, so are left out.", some(table.columns[is_hashtag])
        )
    return table.loc[:, ~is_hashtag].rename(columns=lambda name: str(name).replace("/", "_"))
