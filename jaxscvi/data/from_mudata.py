"""A MuData of RNA and proteins, as the AnnData that a model reads. It needs no import of mudata."""

from typing import Any

from anndata import AnnData

from jaxscvi.data.columns import column
from jaxscvi.data.counts import as_table
from jaxscvi.data.fields import Fields, as_list
from jaxscvi.data.proteins import Proteins
from jaxscvi.support.messages import require_choice, some


def is_mudata(data: Any) -> bool:
    """Whether `data` has modalities."""
    return hasattr(data, "mod")


def placed(
    modalities: dict[str, Any], fields: Fields, layer: str | None, panel_key: str | None
) -> tuple[Fields, Proteins]:
    """`fields` and the proteins, where `modalities` puts them. A column becomes "rna:batch"."""
    rna, protein = modalities.get("rna_layer"), modalities.get("protein_layer")
    if not (rna and protein and rna != protein):
        raise ValueError(
            'modalities must name two, as {"rna_layer": "rna", "protein_layer": "adt"}.'
        )
    given: dict[str, Any] = {**vars(fields), "panel_key": panel_key}
    columns = []
    for argument, name in ({"panel_key": modalities.get("batch_key")} | modalities).items():
        require_choice("key of modalities:", argument, ["rna_layer", "protein_layer", *given])
        if name and given.get(argument):
            columns += (keys := [f"{name}:{key}" for key in as_list(given[argument])])
            given[argument] = keys if argument.endswith("_keys") else keys[0]
    proteins = Proteins(protein, None, given.pop("panel_key"), rna, layer, columns)
    return Fields(**given), proteins


def as_anndata(mdata: Any, proteins: Proteins) -> AnnData:
    """Its RNA, with the proteins in `obsm`. `obs` and `uns` are those of `mdata` itself."""
    if proteins.rna_modality is None:
        raise TypeError("This model was set up on an AnnData, so it takes no MuData.")
    rna, obsm = _modality(mdata, proteins.rna_modality), {}
    if proteins.key in mdata.mod or not proteins.names:  # A query may come without.
        protein = _modality(mdata, proteins.key)
        require_choice("protein layer", proteins.layer, [None, *protein.layers])
        table = as_table(protein, proteins.layer)
        if not table.index.equals(rna.obs_names):
            if len(odd := table.index[table.index.duplicated() | ~table.index.isin(rna.obs_names)]):
                raise ValueError(
                    f"{len(odd):,} cell(s) of {proteins.key!r} have other names than the RNA's, or "
                    f"repeat: {some(odd)}. Name them alike, or drop those that have no RNA."
                )
            table = table.reindex(rna.obs_names)
        obsm[proteins.key] = table
    if not rna.obs_names.equals(mdata.obs_names):
        raise ValueError(
            f"mdata has other cells than its modality {proteins.rna_modality!r}, or in another "
            "order. Keep the cells that have RNA, put that modality first, and call update()."
        )
    for key in proteins.modality_columns:
        name, _, own = key.partition(":")
        mdata.obs[key] = column(_modality(mdata, name).obs, own)
    adata = AnnData(rna.X, rna.obs[[]], rna.var, obsm=obsm, layers=rna.layers)
    adata.obs, adata.uns, adata.mudata = mdata.obs, mdata.uns, mdata
    return adata


def _modality(mdata: Any, name: str) -> AnnData:
    require_choice("modality", name, mdata.mod)
    return mdata.mod[name]
