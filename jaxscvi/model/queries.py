"""Mapping new batches onto a trained model."""

from os import PathLike
from pathlib import Path
from typing import Any, Self

import pandas as pd
from anndata import AnnData

from jaxscvi.data import padding
from jaxscvi.data.checks import panels_in, require_most_genes
from jaxscvi.data.files import Data, Source
from jaxscvi.data.labels import given_labels, label_codes
from jaxscvi.data.schema import Schema
from jaxscvi.data.select import match_genes
from jaxscvi.model.arguments import checking_arguments
from jaxscvi.model.state import State
from jaxscvi.query import mapping
from jaxscvi.saving import saved_model
from jaxscvi.saving.saved_model import Contents
from jaxscvi.support.messages import logger, require_choice, some
from jaxscvi.support.settings import settings

Reference = State | str | PathLike[str]


@checking_arguments
class Queries(State):
    """`prepare_query_anndata` and `load_query_data`."""

    @classmethod
    def prepare_query_anndata(
        cls,
        adata: AnnData,
        reference_model: Reference,
        return_reference_var_names: bool = False,
        inplace: bool = True,
    ) -> AnnData | pd.Index | None:
        """Give `adata` the reference's genes, in their order. `load_query_data` does not need it.

        A gene that it lacks gets zeros and a mark in `obs`, so still counts as not measured.

        Parameters
        ----------
        reference_model
            A trained model, or the folder of one.
        return_reference_var_names
            Only return the reference's genes.
        inplace
            False returns a copy, and leaves `adata` with all of its genes.
        """
        genes = pd.Index(_contents(reference_model).schema.genes)
        if return_reference_var_names:
            return genes
        if not isinstance(adata, AnnData) or adata.isbacked:
            raise TypeError(
                "Only an AnnData in memory is padded. load_query_data needs no padding."
            )
        columns = match_genes(genes, adata.var_names, optional=list(genes))
        require_most_genes(panels_in(adata, genes).on_genes(columns), genes, adata.var_names)
        prepared = padding.padded(adata, genes, columns)
        if not inplace:
            return prepared
        adata._init_as_actual(prepared)
        return None

    @classmethod
    def load_query_data(
        cls,
        adata: Data,
        reference_model: Reference,
        seed: int | None = None,
        *,
        use_labels: bool | None = None,
        unfrozen: bool = False,
        freeze_expression: bool = True,
        freeze_decoder_first_layer: bool = True,
        freeze_batchnorm_encoder: bool = True,
        freeze_batchnorm_decoder: bool = True,
        freeze_classifier: bool = True,
        freeze_dropout: bool = True,
        transfer_batch: bool = True,
        inplace_subset_query_vars: bool = False,
        accelerator: str = "auto",
        device: Any = "auto",
    ) -> Self:
        """Extend a reference by new batches. `train()` then fits their weights, and no other.

        Parameters
        ----------
        adata
            The query. Genes are matched by name, and up to half may be missing. A batch that is
            named as one of the reference's is taken as that batch only if its counts agree. If the
            reference has no batch column, ``adata.obs["jaxscvi_batch"]`` is added to mark the
            query; fill that column yourself to give it several batches.
        reference_model
            A trained model, which is not changed, or the folder of one.
        seed
            In place of the reference's.
        use_labels
            Whether a `SCANVI` trains on the query's own labels. By default it does only if its
            classifier is unfrozen, so that they can otherwise score its predictions.
        unfrozen
            Let all of the reference's weights train too, slowly. Its cells' embedding then moves.
        freeze_expression, freeze_decoder_first_layer
            False lets the first layer of the encoder, or of the decoder, train too.
        freeze_batchnorm_encoder, freeze_batchnorm_decoder, freeze_classifier
            False does so for the scales and shifts of batch norm, or for scANVI's classifier.
        freeze_dropout
            False drops units out while the query trains.
        transfer_batch
            False refuses a query that has a new batch.
        inplace_subset_query_vars
            Call `prepare_query_anndata` first.
        accelerator, device
            As in `load`.
        """
        flags = {name: x for name, x in locals().items() if name.startswith("freeze_")}
        parts = [
            name.removeprefix("freeze_") for name, x in flags.items() if x is not None and not x
        ]
        reference = _contents(reference_model)
        source = cls.from_contents(reference, None)._source(adata)  # It refuses another kind.
        if inplace_subset_query_vars:
            cls.prepare_query_anndata(source, reference_model)
        mapping.mark(reference.schema, source)
        schema, encoded = mapping.encode_query(reference, source)
        if not transfer_batch and (new := schema.batches[len(reference.schema.batches) :]):
            raise ValueError(
                f"transfer_batch is False, but the query has the new batch {some(new)}."
            )
        options = {
            "unfrozen": ("all",) if unfrozen else parts,
            "uses_query_labels": _uses_labels(
                schema, source, use_labels, unfrozen or not freeze_classifier
            ),
        }
        contents = mapping.extend(reference, schema, encoded, **options)
        contents = contents._replace(seed=settings.seed_for(seed, reference.seed))
        return cls.from_contents(contents, source, encoded)._placed(accelerator, device)


def _contents(reference: Reference) -> Contents:
    if not isinstance(reference, State):
        return saved_model.load(Path(reference).expanduser(), {})
    reference._require_weights()
    return reference.contents


def _uses_labels(
    schema: Schema, query: Source, asked: bool | None, trains_classifier: bool
) -> bool:
    require_choice("use_labels", asked, (True, False, None))
    if asked and not schema.labels:
        raise ValueError("use_labels is for SCANVI, which learns labels.")
    if asked is None and schema.labels and schema.fields.labels_key in query.obs:
        asked = trains_classifier
        n_labelled = given_labels(query.obs, schema.fields).isin(schema.labels).sum()
        if n_labelled and not asked:
            logger.warning(
                f"The labels of {n_labelled:,} query cells are not used. Pass use_labels=True to "
                "train on them, as scvi-tools does, or False to keep them for scoring."
            )
    if asked:
        label_codes(query.obs, schema.fields, schema.labels)  # It refuses a label that is new.
    return bool(asked)
