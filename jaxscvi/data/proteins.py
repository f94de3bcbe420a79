"""Reading and checking the protein counts of CITE-seq."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from jaxscvi.core.sparse import dense
from jaxscvi.data.columns import read_labels
from jaxscvi.data.fields import Fields
from jaxscvi.data.files import Source
from jaxscvi.support.messages import logger, not_found, require_choice, slot, some, spelled

_UNS_KEY = "jaxscvi_protein_setup"
_STRAY = 0.02  # A protein seen this much less often than in its best panel was not in the stain.


@dataclass(frozen=True)
class Proteins:
    """Where the proteins are, and what a model has learned of them."""

    key: str  # In `obsm`, or the name of their modality.
    names_key: str | None = None
    panel_key: str | None = None
    rna_modality: str | None = None  # This and the next two are for a MuData.
    layer: str | None = None
    modality_columns: list[str] = field(default_factory=list)  # Such as "rna:batch".
    zeros_are_counts: bool = False
    names: list[str] = field(default_factory=list)
    detected: list[float] = field(default_factory=list)  # The share of cells, in its best panel.
    unmeasured: dict[str, list[str]] = field(default_factory=dict)  # By panel, or else by batch.

    def record_in(self, adata: Source) -> None:
        """Keep these fields in ``adata.uns``, as `Fields` does."""
        adata.uns[_UNS_KEY] = json.dumps(asdict(self))

    @classmethod
    def recorded_in(cls, data: Any) -> Self:
        """Those that a setup recorded."""
        if _UNS_KEY not in getattr(data, "uns", {}):
            raise ValueError("Call TOTALVI.setup_anndata or setup_mudata on these data first.")
        return cls(**json.loads(data.uns[_UNS_KEY]))

    def learn(self, adata: Source, fields: Fields) -> Self:
        """With the names, if there are none yet, and the proteins that each new panel lacks."""
        table = self.table_of(adata, fields.check_counts)
        table = table.reindex(columns=self.names or table.columns)
        by_panel = (table > 0).groupby(panels := self._panels(adata, fields)).mean()
        detected = np.array(self.detected or by_panel.max())
        if not self.names and not detected.all():
            blank = f"No cell has a count of {some(table.columns[detected == 0])} in {self._place}."
            if table.isna().all().any() or not detected.any():
                raise ValueError(f"{blank} Drop those proteins.")
            logger.warning("%s Their outputs will be zero.", blank)
        lacking = (by_panel <= _STRAY * detected) & (detected > 0) & (not self.zeros_are_counts)
        unmeasured = dict(self.unmeasured)
        for panel, lacks in (lacking | table.isna().groupby(panels).all()).iterrows():
            known = unmeasured.get(str(panel), [])
            if new := [name for name in lacks.index[lacks] if name not in known]:
                whose = f"For {panel!r}, {self._place}" if panel else self._place
                message = "%s is missing or blank for %d protein(s), which will be imputed: %s."
                logger.warning(message, whose, len(new), some(new))
                unmeasured[str(panel)] = [*known, *new]
        return replace(self, names=[*table], detected=detected.tolist(), unmeasured=unmeasured)

    def encode(self, adata: Source, fields: Fields) -> np.ndarray:
        """Counts of shape (cells, proteins) in the model's order, with NaN if not measured."""
        table = self.table_of(adata, fields.check_counts)
        counts = table.reindex(columns=self.names).to_numpy(np.float32, copy=True)
        names, panels = pd.Index(self.names), self._panels(adata, fields)
        for panel, rows in pd.Series(panels).groupby(panels).indices.items():
            may_lack = names.isin(self.unmeasured.get(str(panel), []))
            if len(absent := names[~may_lack & ~names.isin(table.columns)]):
                raise ValueError(
                    f"{self._place} lacks {len(absent)} of the model's proteins: {some(absent)}. "
                    "Give them, with NaN if they were not measured, or use load_query_data."
                )
            is_blank = (counts[rows] > 0).mean(axis=0) <= _STRAY * np.array(self.detected)
            counts[np.ix_(rows, may_lack & is_blank)] = np.nan
        if not self.zeros_are_counts:
            counts[~(counts > 0).any(axis=1)] = np.nan  # Every stained cell has some background.
        return counts

    @property
    def _place(self) -> str:
        return f"mdata[{self.key!r}]" if self.rna_modality else slot("obsm", self.key)

    def _panels(self, adata: Source, fields: Fields) -> np.ndarray:
        if (key := self.panel_key or fields.batch_key) is None or key not in adata.obs:
            return np.full(adata.n_obs, "")
        return np.asarray(read_labels(adata.obs, key, allow_missing=True), str)

    def table_of(self, adata: Source, check_counts: bool) -> pd.DataFrame:
        """The checked counts as they are given. Data for a model that exists may have none."""
        if not isinstance(adata, AnnData):
            raise TypeError("Proteins need an AnnData, backed or not. Paths have no obsm.")
        if self.key not in adata.obsm:
            if self.names:
                return pd.DataFrame(index=adata.obs_names)
            raise ValueError(not_found(f"key of {slot('obsm')}:", self.key, adata.obsm))
        table = self._named(adata)
        if len(text := table.select_dtypes(exclude="number").columns):
            raise ValueError(f"{self._place} has columns that are not numbers: {some(text)}.")
        values = (table := table.astype(np.float32)).fillna(0).to_numpy()
        faults = {"infinite": np.isinf(values), "negative": values < 0}
        faults |= {"fractional": values != np.rint(values)} if check_counts else {}
        for kind, found in faults.items():
            if found.any():
                cell, protein = np.unravel_index(found.argmax(), found.shape)
                unchecked = spelled("check_counts=False", "--no-check-counts")
                raise ValueError(
                    f"{self._place} holds {kind} values, the first in cell {table.index[cell]!r}, "
                    f"protein {table.columns[protein]!r}. totalVI needs raw counts, not CLR or dsb."
                    + f" If these are counts, pass {unchecked}."
                    * (kind == "fractional")
                )
        return table

    def _named(self, adata: AnnData) -> pd.DataFrame:
        if not isinstance(table := adata.obsm[self.key], pd.DataFrame):
            names = self.names or range(table.shape[1])  # Without names, only the order is known.
            if self.names_key is not None:
                require_choice("key of uns:", self.names_key, adata.uns)
                names = adata.uns[self.names_key]
            elif list(map(str, names)) != list(map(str, range(len(names)))):
                raise ValueError(f"{self._place} has no names to match. Give it as a DataFrame.")
            if len(names) != table.shape[1]:
                raise ValueError(f"{self._place} has {table.shape[1]} columns, not {len(names)}.")
            table = pd.DataFrame(dense(table), adata.obs_names, names)
        if (names := (table := table.rename(columns=str)).columns).has_duplicates:
            raise ValueError(
                f"{self._place} repeats the name(s) {some(names[names.duplicated()])}."
            )
        if self.names and not names.isin(self.names).any():
            raise ValueError(
                f"{self._place} has none of the model's proteins. Its own are named like "
                f"{some(names[:3])}, and the model's like {some(self.names[:3])}."
            )
        return table
