"""`TOTALVI`: `SCVI` with surface proteins."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from jaxscvi import core
from jaxscvi.core.parts.protein import PROTEIN
from jaxscvi.data.fields import Fields, as_list
from jaxscvi.data.files import as_source
from jaxscvi.data.from_mudata import as_anndata, is_mudata, placed
from jaxscvi.data.proteins import Proteins
from jaxscvi.data.select import gene_positions
from jaxscvi.de import proteins as de_proteins
from jaxscvi.de import tables
from jaxscvi.de.study import Study
from jaxscvi.evaluate import populations
from jaxscvi.model.arguments import checking_arguments, defaults_of, passing_on_to
from jaxscvi.model.attached import Attached
from jaxscvi.model.base import BaseModel
from jaxscvi.model.outputs import Genes, mean_over
from jaxscvi.model.scvi import SCVI
from jaxscvi.saving.saved_model import Contents
from jaxscvi.support.messages import require_choice, require_whole, those_named_by


@checking_arguments
class TOTALVI(BaseModel):
    """totalVI (Gayoso et al. 2021): RNA and surface proteins in one latent space.

    Parameters
    ----------
    adata
        An AnnData after `setup_anndata`, or a MuData after `setup_mudata`.
    override_missing_proteins
        Take every zero as a count. By default a protein with no count in a batch, or a cell with
        none of any protein, is taken as not measured. NaN always is.
    n_layers_decoder, dropout_rate_decoder
        Where the decoders differ from the encoder.
    **options
        Those of `SCVI`. The `gene_likelihood` is by default "nb".

    Examples
    --------
    >>> import jaxscvi
    >>> adata = jaxscvi.datasets.simulate(n_proteins=8)
    >>> jaxscvi.model.TOTALVI.setup_anndata(adata, "protein", batch_key="batch")
    >>> model = jaxscvi.model.TOTALVI(adata)
    >>> model.train()
    >>> genes, proteins = model.get_normalized_expression()
    >>> genes.shape, proteins.shape
    ((600, 100), (600, 8))
    """

    kind = "TOTALVI"

    @passing_on_to(SCVI.__init__)
    def __init__(
        self,
        adata: Any,
        *,
        override_missing_proteins: bool = False,
        n_layers_decoder: int | None = None,
        dropout_rate_decoder: float | None = None,
        **options: Any,
    ) -> None:
        proteins = replace(Proteins.recorded_in(adata), zeros_are_counts=override_missing_proteins)
        source = as_anndata(adata, proteins) if is_mudata(adata) else as_source(adata)
        options.setdefault("gene_likelihood", "nb")
        rna = SCVI(source, **options)
        fields, config, data = rna.schema.fields, rna.vae.config, rna._require_data().data
        schema = replace(rna.schema, proteins=proteins.learn(source, fields))
        config = replace(config, **schema.sizes, n_decoder_layers=n_layers_decoder)
        if dropout_rate_decoder is not None:
            config = replace(config, decoder_dropout_rate=dropout_rate_decoder)
        data = replace(data, covariates=data.covariates._replace(extra=schema.extras_of(source)))
        contents = Contents(self.kind, schema, rna.vae.clone(config=config), None, [], rna.seed)
        super().__init__(contents, Attached(source, data, True))

    @classmethod
    @passing_on_to(SCVI.setup_anndata)
    def setup_anndata(
        cls,
        adata: AnnData,
        protein_expression_obsm_key: str,
        protein_names_uns_key: str | None = None,
        batch_key: str | None = None,
        panel_key: str | None = None,
        **fields: Any,
    ) -> None:
        """Record where the data are. The further fields are those of `SCVI.setup_anndata`.

        Parameters
        ----------
        protein_expression_obsm_key, protein_names_uns_key
            The counts in `obsm`; and their names in `uns`, unless they are a DataFrame.
        panel_key
            The column of antibody panels, if those are not the batches. It becomes a covariate.
        """
        if not isinstance(adata, AnnData):
            raise TypeError("setup_anndata takes an AnnData. For a MuData, call setup_mudata.")
        proteins = Proteins(protein_expression_obsm_key, protein_names_uns_key, panel_key)
        cls._record_both(adata, Fields(batch_key=batch_key, **fields), proteins)

    @classmethod
    @passing_on_to(SCVI.setup_anndata)
    def setup_mudata(
        cls,
        mdata: Any,
        rna_layer: str | None = None,
        protein_layer: str | None = None,
        batch_key: str | None = None,
        panel_key: str | None = None,
        *,
        modalities: dict[str, str] | None = None,
        **fields: Any,
    ) -> None:
        """`setup_anndata` for a MuData.

        `modalities` says where each argument is, as in ``{"rna_layer": "rna", "protein_layer":
        "prot", "batch_key": "rna"}``. A column that it does not place is in ``mdata.obs``.
        """
        if not is_mudata(mdata):
            raise TypeError("setup_mudata takes a MuData. For an AnnData, call setup_anndata.")
        given = Fields(rna_layer, batch_key, **fields)
        given, proteins = placed(modalities or {}, given, protein_layer, panel_key)
        cls._record_both(as_anndata(mdata, proteins), given, proteins)

    @classmethod
    def _record_both(cls, adata: AnnData, fields: Fields, proteins: Proteins) -> None:
        if proteins.panel_key not in (None, fields.batch_key, *fields.categorical_covariate_keys):
            fields.categorical_covariate_keys.append(proteins.panel_key)
        cls._record(adata, fields)
        proteins.table_of(adata, fields.check_counts)
        proteins.record_in(adata)

    @classmethod
    def prepare_query_mudata(cls, mdata: Any, reference_model: Any, *, inplace: bool = True) -> Any:
        """It changes nothing, as `load_query_data` matches genes and proteins by name."""
        return None if inplace else mdata.copy()

    @property
    def _protein_names(self) -> pd.Index:
        return pd.Index(self.schema.proteins.names)  # type: ignore[union-attr]

    def _of_proteins(self, output: str, asked: dict[str, Any]) -> Any:
        """One of `core.protein_expression`'s results, for the arguments of a public method."""
        cells, n_samples = self._for_outputs(asked["adata"], asked["indices"]), asked["n_samples"]
        columns = gene_positions(asked["protein_list"], self._protein_names, "protein")
        require_whole("n_samples", 1 if n_samples is None else n_samples)
        if asked.get("n_samples_overall"):
            cells = populations.draws(cells, asked["n_samples_overall"], self._key)
        options = those_named_by(core.protein_expression, **asked)
        options["return_mean"] = bool(asked["return_mean"]) or (n_samples or 1) == 1
        given = (core.protein_expression, self._key, np.s_[:, columns])
        each = cells.under(self._batches(asked["transform_batch"]))
        values = mean_over(each, lambda moved: moved.collect(*given, **options)[output])
        if asked["return_numpy"] or values.ndim > 2:
            return values
        return pd.DataFrame(values, cells.names, self._protein_names[columns])

    def get_normalized_expression(  # type: ignore[override]
        self,
        adata: Any = None,
        indices: Any = None,
        n_samples_overall: int | None = None,
        transform_batch: Any = None,
        gene_list: Genes = None,
        protein_list: Genes = None,
        library_size: float | str = 1,
        n_samples: int | None = None,
        *,
        sample_protein_mixing: bool = False,
        scale_protein: bool = False,
        include_protein_background: bool = False,
        include_protein_efficiency: bool = False,
        return_mean: bool = True,
        return_numpy: bool = False,
    ) -> tuple[Any, Any]:
        """The genes as `SCVI` gives them, and the denoised counts of proteins, measured or not.

        Parameters
        ----------
        sample_protein_mixing
            Draw whether each cell has each protein, in place of weighing by the probability.
        scale_protein
            Make each cell's proteins sum to 1.
        include_protein_background, include_protein_efficiency
            Give the counts that would be measured. Only scvi-tools' models have an efficiency.

        Returns
        -------
        Shapes (cells, genes) and (cells, proteins). Draws that are not averaged lie on a last axis.
        """
        asked = {name: x for name, x in locals().items() if name != "self"}
        of_genes = BaseModel.get_normalized_expression
        genes = of_genes(self, **those_named_by(of_genes, **asked))
        genes = np.moveaxis(genes, 0, -1) if genes.ndim > 2 else genes
        return genes, self._of_proteins("denoised", asked)

    def get_protein_foreground_probability(
        self,
        adata: Any = None,
        indices: Any = None,
        transform_batch: Any = None,
        protein_list: Genes = None,
        n_samples: int | None = None,
        *,
        return_mean: bool = True,
        return_numpy: bool = False,
    ) -> Any:
        """The probability that a cell has each protein on its surface: shape (cells, proteins)."""
        return self._of_proteins("foreground_probability", locals())

    def get_protein_background_mean(
        self, adata: Any = None, indices: Any = None, batch_size: int | None = None
    ) -> np.ndarray:
        """The count to expect if a cell lacked the protein: shape (cells, proteins)."""
        cells = self._for_outputs(adata, indices)
        return cells.collect(core.protein_expression, self._key)["background"]

    def posterior_predictive_sample(  # type: ignore[override]
        self,
        adata: Any = None,
        indices: Any = None,
        n_samples: int = 1,
        *,
        gene_list: Genes = None,
        protein_list: Genes = None,
    ) -> dict[str, np.ndarray]:
        """Counts of "rna" and "protein", or by a MuData's own names, shaped as `SCVI`'s are."""
        rna = super().posterior_predictive_sample(adata, indices, None, n_samples, gene_list)
        columns = gene_positions(protein_list, self._protein_names, "protein")
        cells, own = self._for_outputs(adata, indices), self.schema.proteins
        counts = cells.draws(
            core.posterior_predictive, self._key, columns, n_samples, assay=PROTEIN
        )
        names = (own.rna_modality, own.key) if own and own.rna_modality else ("rna", "protein")
        return {names[0]: rna, names[1]: counts[..., 0] if n_samples == 1 else counts}

    @passing_on_to(BaseModel.differential_expression)
    def differential_expression(  # type: ignore[override]
        self,
        adata: Any = None,
        groupby: str | None = None,
        group1: Any = None,
        group2: Any = None,
        *,
        use_field: Sequence[str] | None = None,
        protein_prior_count: float | None = None,
        include_protein_background: bool = False,
        **options: Any,
    ) -> pd.DataFrame:
        """As `SCVI`'s, with each comparison's proteins after its genes, named as "CD4_protein".

        Parameters
        ----------
        use_field
            ``["rna"]`` or ``["protein"]``, to test only those.
        include_protein_background
            Test the counts as they are. By default each is replaced by a common level, as far as
            it is likely to be background.
        protein_prior_count
            That level. By default each protein's mean background.
        """
        asked = defaults_of(BaseModel.differential_expression) | options
        asked |= {"adata": adata, "groupby": groupby, "group1": group1, "group2": group2}
        for name in (assays := as_list(use_field or ["rna", "protein"])):
            require_choice("use_field", name, ("rna", "protein"))

        def table(study: Study, genes: pd.Index, wanted: np.ndarray) -> pd.DataFrame:
            parts = [tables.table(study, genes, wanted)] if "rna" in assays else []
            if "protein" in assays:
                how = (include_protein_background, protein_prior_count)
                parts.append(de_proteins.table(study, self._protein_names, *how))
            return tables.by_comparison(parts)

        return self._compare(table, asked)
