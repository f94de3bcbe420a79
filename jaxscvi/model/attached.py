"""The data that a model holds, and the checks on any others that a call brings."""

from dataclasses import dataclass

import numpy as np

from jaxscvi.data.dataset import Dataset
from jaxscvi.data.files import Source
from jaxscvi.evaluate.evaluator import Evaluator
from jaxscvi.query.namesakes import likeliest_batches
from jaxscvi.saving.saved_model import Contents


@dataclass
class Attached:
    """The user's `source`, and the copy of it in `data` that later edits cannot reach."""

    source: Source
    data: Dataset
    batches_checked: bool  # Whether the cells are known to be from the batches that they name.
    labels: np.ndarray | None = None  # scANVI's codes of the cells, once they are read.

    def original(self) -> Dataset:
        """`data`, unless `source` has other cells by now."""
        if not self.source.obs_names.equals(self.data.names):
            raise ValueError("The cells of adata changed. Pass adata to use those it has now.")
        return self.data

    def current(self, contents: Contents) -> Dataset:
        """`source` as it is now. Raise `ValueError` if the same cells have other counts."""
        same_cells = self.source.obs_names.equals(self.data.names)
        try:
            data = contents.schema.encode(self.source, may_lack=same_cells)
        except ValueError as error:
            raise ValueError(
                f"adata changed after the model was made; leave it out to use the original. {error}"
            ) from error
        if same_cells and not np.array_equal(data.facts.checksum, self.data.facts.checksum):
            raise ValueError(
                "The counts in adata changed after the model was made. Leave adata out to use the "
                "original counts, or pass adata.copy() if the new ones are meant."
            )
        earlier = self.data.covariates.batch if same_cells else None
        return _in_batches(contents, data, self.source, earlier)


def encode(contents: Contents, source: Source, shared: bool = False) -> Dataset:
    """`source` as the model takes it. If `shared`, all processes divide the checking of files."""
    return _in_batches(contents, contents.schema.encode(source, shared), source, None)


def _in_batches(
    contents: Contents, data: Dataset, source: Source, earlier: np.ndarray | None
) -> Dataset:
    evaluator = Evaluator(contents.vae, contents.variables or {}, data, np.arange(len(data)))
    batch = likeliest_batches(evaluator, contents.schema, source.obs, earlier)
    return contents.schema.in_batches(data, batch)
