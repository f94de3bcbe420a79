"""From an AnnData to checked, encoded arrays."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxscvi.support.scvi_tools_names import no_member

if TYPE_CHECKING:
    from jaxscvi.data.helpers import organize_cite_seq_10x, poisson_gene_selection, synthetic_iid

__all__ = ["organize_cite_seq_10x", "poisson_gene_selection", "synthetic_iid"]


def __getattr__(name: str) -> Any:
    # What scripts use of `scvi.data`. The rest of this package is not public.
    if name in __all__:
        return getattr(import_module("jaxscvi.data.helpers"), name)
    if name in ("read_csv", "read_h5ad", "read_loom", "read_text"):
        return getattr(import_module("anndata.io"), name)
    raise no_member(__name__, name)
