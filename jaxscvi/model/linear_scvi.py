"""`LinearSCVI`: `SCVI` with a decoder that can be read."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxscvi.core.parts.decoder import LinearDecoder
from jaxscvi.data.files import Data, Source
from jaxscvi.model.arguments import checking_arguments, passing_on_to
from jaxscvi.model.base import BaseModel
from jaxscvi.model.scvi import SCVI


@checking_arguments
class LinearSCVI(BaseModel):
    """Linearly decoded scVI (Svensson et al. 2020): each dimension of `z` is a factor of genes.

    It takes the options of `SCVI`, by default with ``preset="paper"`` and no zero inflation.

    Examples
    --------
    >>> import jaxscvi
    >>> model = jaxscvi.model.LinearSCVI(jaxscvi.datasets.simulate(), batch_key="batch", n_latent=5)
    >>> model.train()
    >>> model.get_loadings().shape
    (100, 5)
    """

    kind = "LinearSCVI"

    @passing_on_to(SCVI.__init__)
    def __init__(self, adata: Data, **options: Any) -> None:
        if options.get("decoder"):
            raise ValueError("LinearSCVI has its own decoder. Pass yours to SCVI.")
        if isinstance(options.get("use_batch_norm"), bool):
            del options["use_batch_norm"]  # In scvi-tools it only rescales the linear decoder.
        options = {"preset": "paper", "gene_likelihood": "nb", **options}
        scvi = SCVI(adata, **options)
        vae = scvi.vae.clone(config=replace(scvi.vae.config, linear_decoder=True, gate_units=None))
        super().__init__(scvi.contents._replace(kind=self.kind, vae=vae), scvi._attached)

    @classmethod
    @passing_on_to(SCVI.setup_anndata)
    def setup_anndata(cls, adata: Source, batch_key: str | None = None, **fields: Any) -> None:
        """As `SCVI.setup_anndata`."""
        SCVI.setup_anndata(adata, batch_key=batch_key, **fields)

    def get_loadings(self) -> pd.DataFrame:
        """How far one unit of each factor moves each gene's log-expression: (genes, n_latent)."""
        loadings = LinearDecoder.SPEED * np.asarray(
            self.variables["params"]["decoder"]["rho"]["kernel"]
        )
        return pd.DataFrame(loadings.T, self.schema.genes).add_prefix("Z_")
