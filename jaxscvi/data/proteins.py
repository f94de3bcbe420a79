"""Reading and checking the protein counts of CITE-seq, from `obsm` or from a MuData."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from jaxscvi.core.sparse import dense
from jaxscvi.data.columns import column, read_labels
from jaxscvi.data.fields import Fields, as_list
from jaxscvi.data.files import Source
from jaxscvi.support.messages import logger, not_found, require_choice, slot, some, spelled

_UNS_KEY = "jaxscvi_protein_setup"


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
    blank: list[str] = field(default_factory=list)  # No training cell has them. Their zeros count.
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

    @classmethod
    def in_mudata(
        cls, places: dict[str, Any], fields: Fields, layer: str | None, panel_key: str | None
    ) -> tuple[Fields, Self]:
        """`fields` and proteins, for the modality in which `places` puts each argument."""
        if not {"rna_layer", "protein_layer"} <= places.keys():
            raise ValueError(
                'Name the modalities, as in {"rna_layer": "rna", "protein_layer": "p"}.'
            )
        given: dict[str, Any] = {**vars(fields), "panel_key": panel_key}
        columns = []
        for argument, name in ({"panel_key": places.get("batch_key")} | places).items():
            if name and given.get(argument):
                columns += (keys := [f"{name}:{key}" for key in as_list(given[argument])])
                given[argument] = keys if argument.endswith("_keys") else keys[0]
        where = (given.pop("panel_key"), places["rna_layer"], layer, columns)
        return Fields(**given), cls(places["protein_layer"], None, *where)

    def from_mudata(self, mdata: Any) -> AnnData:
        """Its RNA, with the proteins in `obsm`. `obs` and `uns` are those of `mdata` itself."""
        if self.rna_modality is None:
            raise TypeError("This model was set up on an AnnData, so it takes no MuData.")
        for name in (self.rna_modality, self.key):
            require_choice("modality", name, mdata.mod)
        rna, protein = mdata.mod[self.rna_modality], mdata.mod[self.key]
        if not rna.obs_names.equals(mdata.obs_names):
            raise ValueError(
                f"mdata has other cells than its modality {self.rna_modality!r}, or in another "
                "order. Keep the cells that have RNA, put that modality first, and call update()."
            )
        require_choice("protein layer", self.layer, [None, *protein.layers])
        table = protein.to_df(self.layer)
        if not table.index.equals(rna.obs_names):
            if table.index.has_duplicates or not table.index.isin(rna.obs_names).all():
                raise ValueError(f"The cells of {self.key!r} have other names than the RNA's.")
            table = table.reindex(rna.obs_names)
        for key in self.modality_columns:
            name, _, own = key.partition(":")
            mdata.obs[key] = column(mdata.mod[name].obs, own)
        adata = AnnData(rna.X, rna.obs[[]], rna.var, obsm={self.key: table}, layers=rna.layers)
        adata.obs, adata.uns, adata.mudata = mdata.obs, mdata.uns, mdata
        return adata

    def learn(self, adata: Source, fields: Fields) -> Self:
        """With the names, if there are none yet, and the proteins that each new panel lacks."""
        is_query, table = bool(self.names), self.table_of(adata, fields.check_counts)
        names = self.names or list(table.columns)
        most = table.reindex(columns=names).groupby(self._panels(adata, fields)).max()
        blank = self.blank if is_query else list(most.columns[~(most > 0).any()])
        if not is_query and (most.isna().all().any() or blank == names):
            raise ValueError(
                f"No cell has a count of the protein(s) {some(blank)} of {self._place}."
            )
        is_filler = (most == 0) & ~most.columns.isin(blank) & (not self.zeros_are_counts)
        unmeasured = dict(self.unmeasured)
        for panel, lacks in (most.isna() | is_filler).iterrows():
            known = unmeasured.get(str(panel), [])
            if new := [name for name in lacks.index[lacks] if name not in known]:
                message = "In %s, %d protein(s) have no counts, so are taken as not measured: %s."
                logger.warning(
                    message, repr(panel) if panel else "these cells", len(new), some(new)
                )
                unmeasured[str(panel)] = [*known, *new]
        return replace(self, names=names, blank=blank, unmeasured=unmeasured)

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
            counts[np.ix_(rows, may_lack & ~(counts[rows] > 0).any(axis=0))] = np.nan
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
        if not isinstance(table := adata.obsm[self.key], pd.DataFrame):
            require_choice("key of uns:", self.names_key, [None, *adata.uns])
            table = pd.DataFrame(dense(table), adata.obs_names, adata.uns.get(self.names_key))
        table = table.rename(columns=str).astype(np.float32)
        if table.columns.has_duplicates:
            repeated = some(table.columns[table.columns.duplicated()])
            raise ValueError(f"{self._place} repeats the protein name(s) {repeated}.")
        if self.names and not table.columns.isin(self.names).any():
            raise ValueError(
                f"{self._place} has none of the model's proteins. Its own are named like "
                f"{some(table.columns[:3])}, and the model's like {some(self.names[:3])}."
            )
        values = table.fillna(0).to_numpy()
        faults = {"infinite": np.isinf(values), "negative": values < 0}
        faults |= {"fractional": values != np.rint(values)} if check_counts else {}
        for kind, found in faults.items():
            if found.any():
                cell, protein = np.unravel_index(found.argmax(), found.shape)
                unchecked = spelled("check_counts=False", "--no-check-counts")
                raise ValueError(
                    f"{self._place} holds {kind} values, the first in cell {table.index[cell]!r}, "
                    f"protein {table.columns[protein]!r}. totalVI needs raw counts, not values "
                    f"normalised by CLR or dsb. If these are counts, pass {unchecked}."
                )
        return table
