"""The data that a model holds, and the checks on any others that a call brings."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from anndata import AnnData

from jaxscvi.core.parts.protein import PROTEIN
from jaxscvi.data import minified
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.files import Source
from jaxscvi.data.select import cell_positions
from jaxscvi.evaluate.evaluator import Evaluator
from jaxscvi.query.namesakes import likeliest_batches
from jaxscvi.saving.saved_model import Contents

_CHECKED_CELLS = 1000


@dataclass
class Attached:
    """The user's `source`, and the copy of it in `data` that later edits cannot reach."""

    source: Source
    data: Dataset
    batches_checked: bool  # Whether the cells are known to be from the batches that they name.
    labels: np.ndarray | None = None  # scANVI's codes of the cells, once they are read.
    saved_at: Path | None = None  # The file beside a saved model that holds these data.

    def original(self) -> Dataset:
        """`data`, unless `source` has other cells by now."""
        if not self.source.obs_names.equals(self.data.names):
            raise ValueError("The cells of adata changed. Pass adata to use those it has now.")
        return self.data

    def holds(self, part: Dataset) -> bool:
        """Whether a `part` of `source` still has the counts of `data`."""
        return self.source.obs_names.equals(self.data.names) and self._has_counts(part, part.picked)

    def _has_counts(self, other: Dataset, rows: Any) -> bool:
        """Whether the counts of `other`, of RNA and of any proteins, are those at `rows`."""
        given, own = ((x.covariates.extra or {}).get(PROTEIN) for x in (other, self.data))
        has_proteins = own is None or np.array_equal(given, own[rows], equal_nan=True)  # type: ignore[arg-type]
        return has_proteins and np.array_equal(other.facts.checksum, self.data.facts.checksum[rows])

    def current(self, contents: Contents) -> Dataset:
        """`source` as it is now. Raise `ValueError` if the same cells have other counts."""
        same_cells = self.source.obs_names.equals(self.data.names)
        try:
            data = contents.schema.encode(self.source, may_lack=same_cells)
        except ValueError as error:
            raise ValueError(
                f"adata changed after the model was made; leave it out to use the original. {error}"
            ) from error
        if same_cells and not self._has_counts(data, np.s_[:]):
            raise ValueError(
                "The counts in adata changed after the model was made. Leave adata out to use the "
                "original counts, or pass adata.copy() if the new ones are meant."
            )
        earlier = self.data.covariates.batch if same_cells else None
        return _in_batches(contents, data, self.source, earlier)


def encode(contents: Contents, source: Source, shared: bool = False) -> Dataset:
    """`source` as the model takes it. If `shared`, all processes divide the checking of files."""
    return _in_batches(contents, contents.schema.encode(source, shared), source, None)


def encode_few(
    contents: Contents, source: Any, indices: Any, attached: Attached | None
) -> tuple[Dataset, np.ndarray] | None:
    """A part of a large `source` that holds the cells at `indices`, and their rows in it.

    The part also has cells from all over `source`, as a few cannot show what the data are. None
    means that the whole must be encoded: to choose between batches, or to place an error.
    """
    if indices is None or not isinstance(source, AnnData) or source.isbacked:
        return None
    rows = cell_positions(indices, source.obs_names)
    picked = np.union1d(rows, np.linspace(0, source.n_obs - 1, _CHECKED_CELLS, dtype=int))
    if not len(rows) or 4 * len(picked) > source.n_obs:
        return None
    try:
        if any(len(batches) > 1 for batches in contents.schema.candidates(source.obs)[1]):
            return None
        data = replace(encode(contents, source[picked]), picked=picked)
    except ValueError:
        return None
    if attached and source is attached.source and not attached.holds(data):
        return None
    return data, picked.searchsorted(rows)


def _in_batches(
    contents: Contents, data: Dataset, source: Source, earlier: np.ndarray | None
) -> Dataset:
    if data.is_minified:
        _require_own_posterior(contents, data, source)
    evaluator = Evaluator(contents.vae, contents.variables or {}, data, np.arange(len(data)))
    batch = likeliest_batches(evaluator, contents.schema, source.obs, earlier)
    return contents.schema.in_batches(data, batch)


def _require_own_posterior(contents: Contents, data: Dataset, source: Source) -> None:
    """Another model's posterior would decode to plausible nonsense."""
    if contents.variables is None:
        data.require_counts("A new model")
    config, maker = contents.vae.config, source.uns.get(minified.MAKER_KEY)
    # scvi-tools leaves no mark, so its data pass with any model that is still as it saved it.
    is_own = contents.schema.as_imported if maker is None else maker in contents.fingerprints()
    if not is_own or data.covariates.posterior.z_loc.shape[1] != config.n_latent:
        raise ValueError(
            "These data were minified by another model, or before this one trained further, so "
            "their posterior means nothing to it. Use that model, or the data with their counts."
        )
