"""Which genes were measured in which cells. A gene that an input lacked is not a zero.

A panel is a set of measured genes. In an AnnData, ``obs[PANEL_KEY]`` names each cell's panel and
``var[PREFIX + panel]`` lists its genes, so the record outlives subsetting and saving.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from jaxscvi.data.columns import read_labels, storable
from jaxscvi.support.messages import slot

PANEL_KEY, PREFIX, COMPLETE = "jaxscvi_panel", "jaxscvi_measured_in_", "all genes"


class Panels(NamedTuple):
    """Each cell's panel, of shape (cells,), and each panel's mask, of shape (panels, genes)."""

    codes: np.ndarray
    measured: np.ndarray

    @classmethod
    def complete(cls, n_cells: int, n_genes: int) -> Self:
        """Every gene, in every cell."""
        return cls(np.zeros(n_cells, np.int8), np.ones((1, n_genes), bool))

    @classmethod
    def recorded_in(cls, obs: pd.DataFrame, var: pd.DataFrame) -> Self:
        """The panels in use in these tables. Cells with no record measured every gene."""
        if PANEL_KEY not in obs:
            if stray := [name for name in record_columns(var) if not var[name].all()]:
                raise _half_lost(slot("var", stray[0]), slot("obs", PANEL_KEY))
            return cls.complete(len(obs), len(var))
        labels = read_labels(obs, PANEL_KEY, allow_missing=True)
        codes, names = pd.factorize(pd.Series(labels, dtype=object).fillna(COMPLETE))
        if lost := [name for name in names if name != COMPLETE and PREFIX + name not in var]:
            raise _half_lost(slot("obs", PANEL_KEY), slot("var", PREFIX + lost[0]))
        masks = [
            np.ones(len(var), bool)
            if name == COMPLETE
            else read_labels(var, PREFIX + name, allow_missing=True).isin(["True", "1"])
            for name in names
        ]
        return cls(codes, np.array(masks, bool).reshape(len(names), len(var)))

    def record_in(self, obs: pd.DataFrame, var: pd.DataFrame, names: Sequence[str]) -> None:
        """Replace the record in these tables. Equal panels share the first of their `names`."""
        if PANEL_KEY in obs:
            del obs[PANEL_KEY]
        for name in record_columns(var):
            del var[name]
        if self.measured.all():
            return
        name_of = {np.ones(len(var), bool).tobytes(): COMPLETE}
        for name, mask in zip(names, self.measured, strict=True):
            if mask.tobytes() not in name_of:
                name_of[mask.tobytes()] = name = storable(name)
                var[PREFIX + name] = mask
        obs[PANEL_KEY] = pd.Categorical([name_of[m.tobytes()] for m in self.measured])[self.codes]

    @property
    def shared(self) -> np.ndarray:
        """The mask of the genes that every panel has: shape (genes,)."""
        return np.asarray(self.measured.all(axis=0))

    def on_genes(self, columns: np.ndarray) -> "Panels":
        """These panels on the genes at `columns`, where -1 is a gene that none measured."""
        return Panels(self.codes, np.pad(self.measured, ((0, 0), (0, 1)))[:, columns])

    def __and__(self, other: "Panels") -> "Panels":
        """In each cell, the genes that both have."""
        n_other = len(other.measured)
        codes, pairs = pd.factorize(self.codes.astype(np.int64) * n_other + other.codes)
        both = self.measured[pairs // n_other] & other.measured[pairs % n_other]
        masks, merged = np.unique(both, axis=0, return_inverse=True)
        return Panels(merged.ravel().astype(np.int32)[codes], masks)


def _half_lost(kept: str, lost: str) -> ValueError:
    return ValueError(
        f"{kept} says that some cells did not measure every gene, but {lost}, the other half of "
        "that record, is gone. Keep both, as anndata.concat(..., join='outer', merge='first') "
        f"does. If all these cells did measure all these genes, drop {kept}."
    )


def record_columns(var: pd.DataFrame) -> list[str]:
    """The columns of `var` that list a panel's genes."""
    return [name for name in var.columns if str(name).startswith(PREFIX)]
