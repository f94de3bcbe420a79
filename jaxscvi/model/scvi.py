"""`SCVI`: making a model from data."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import flax.linen as nn
import numpy as np
from anndata import AnnData

from jaxscvi import core
from jaxscvi.core.cells import check_shapes
from jaxscvi.core.recipe import default_covariate_rank
from jaxscvi.data.checks import genes_to_model
from jaxscvi.data.counts import checksum
from jaxscvi.data.fields import RECORDED, Fields
from jaxscvi.data.files import Data, Files, Source, as_source
from jaxscvi.data.joining import with_numbered_batches_apart
from jaxscvi.data.schema import Schema
from jaxscvi.model.outputs import Outputs
from jaxscvi.saving import saved_model
from jaxscvi.support.messages import suggesting_keywords


class SCVI(Outputs):
    """scVI on raw counts, in an AnnData or on disk.

    Counts in memory are checked and copied here, so later changes to them do not reach the model.
    In every method, `adata` is other data to use in place of these, with genes matched by name,
    and `indices` picks cells, in the order given, by position, name or mask.

    Parameters
    ----------
    adata
        Cells by genes: an AnnData, backed or not, or the paths of h5ad files or Zarr stores.
    cells, genes
        With paths, the cells (positions, names or a mask) and the genes (names) to use.
    layer, batch_key, labels_key, size_factor_key, check_counts
        See `setup_anndata`. Those given here replace those it recorded.
    categorical_covariate_keys, continuous_covariate_keys
        Likewise.
    n_hidden, n_latent, n_layers, dropout_rate, input_dropout_rate
        The networks. See `jaxscvi.core.Config`.
    gene_likelihood, dispersion, use_batch_norm, use_layer_norm, encode_covariates
        The model's options. See `jaxscvi.core.Config`.
    use_observed_lib_size
        Take each cell's total count as its library, in place of the paper's latent one.
    use_library
        False gives the paper's ablation, with no library factor.
    encoder, decoder, prior, likelihood
        Parts to use in place of the defaults. See `jaxscvi.core.VAE`.
    seed
        Fixes the training and every random output.

    Attributes
    ----------
    vae : jaxscvi.core.VAE
        The Flax module. `variables` holds its arrays.
    schema : Schema
        The genes, and the labels in the order of their codes.
    """

    @suggesting_keywords
    def __init__(
        self,
        adata: Data,
        *,
        cells: Any = None,
        genes: Sequence[str] | None = None,
        layer: str | None = RECORDED,
        batch_key: str | None = RECORDED,
        labels_key: str | None = RECORDED,
        size_factor_key: str | None = RECORDED,
        categorical_covariate_keys: Sequence[str] | None = RECORDED,
        continuous_covariate_keys: Sequence[str] | None = RECORDED,
        check_counts: bool = RECORDED,
        n_hidden: int = core.Config.n_hidden,
        n_latent: int = core.Config.n_latent,
        n_layers: int = core.Config.n_layers,
        dropout_rate: float = core.Config.dropout_rate,
        input_dropout_rate: float = core.Config.input_dropout_rate,
        gene_likelihood: str = core.Config.gene_likelihood,
        dispersion: str = core.Config.dispersion,
        use_observed_lib_size: bool = False,
        use_library: bool = True,
        use_batch_norm: str = core.Config.use_batch_norm,
        use_layer_norm: str = core.Config.use_layer_norm,
        encode_covariates: bool = core.Config.encode_covariates,
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        prior: nn.Module | None = None,
        likelihood: Callable[..., Any] | None = None,
        seed: int = 0,
    ) -> None:
        if cells is not None or genes is not None:
            if isinstance(adata, Source):
                raise TypeError("cells and genes go with paths. Use adata[cells, genes] instead.")
            adata = Files(adata, cells, genes)
        adata = as_source(adata)
        fields = Fields.recorded_in(
            adata,
            layer=layer,
            batch_key=batch_key,
            labels_key=labels_key,
            size_factor_key=size_factor_key,
            categorical_covariate_keys=categorical_covariate_keys,
            continuous_covariate_keys=continuous_covariate_keys,
            check_counts=check_counts,
        )
        namesakes: dict[str, str] = {}
        if isinstance(adata, Files):
            labels, namesakes = with_numbered_batches_apart(
                adata.obs, fields.batch_key, adata.origin
            )
            if namesakes:
                adata.obs[fields.batch_key] = labels
        schema = replace(Schema.learn(adata, fields, genes_to_model(adata)), namesakes=namesakes)
        config = core.Config(
            **schema.sizes,
            n_hidden=n_hidden,
            n_latent=n_latent,
            n_layers=n_layers,
            dropout_rate=dropout_rate,
            input_dropout_rate=input_dropout_rate,
            gene_likelihood=gene_likelihood,
            dispersion=dispersion,
            library=_library(fields, use_observed_lib_size, use_library),
            use_batch_norm=use_batch_norm,
            use_layer_norm=use_layer_norm,
            encode_covariates=encode_covariates,
            covariate_rank=default_covariate_rank(sum(map(len, schema.levels.values()))),
        )
        self._set(
            saved_model.Contents(
                schema, core.VAE(config, encoder, decoder, prior, likelihood), None, [], seed
            ),
            adata,
        )

    @classmethod
    @suggesting_keywords
    def setup_anndata(
        cls,
        adata: Source,
        layer: str | None = None,
        batch_key: str | None = None,
        labels_key: str | None = None,
        size_factor_key: str | None = None,
        categorical_covariate_keys: Sequence[str] | None = None,
        continuous_covariate_keys: Sequence[str] | None = None,
        check_counts: bool = True,
    ) -> None:
        """Record in ``adata.uns`` where the data are, for models made from `adata` later.

        Parameters
        ----------
        layer
            The layer that holds the counts. None is ``adata.X``.
        batch_key
            The column of ``adata.obs`` with the batches, which the embedding should not show.
        labels_key
            A column of cell types. scVI does not use it.
        size_factor_key
            A column of positive size factors, to use in place of the library.
        categorical_covariate_keys, continuous_covariate_keys
            Columns of further effects that the embedding should not show.
        check_counts
            False accepts values that look normalised.
        """
        fields = Fields(
            layer,
            batch_key,
            labels_key,
            size_factor_key,
            categorical_covariate_keys,
            continuous_covariate_keys,
            check_counts,
        )
        if not isinstance(adata, Source):
            raise TypeError("setup_anndata needs an AnnData. With paths, give the keys to SCVI.")
        Schema.learn(adata, fields)
        fields.record_in(adata)

    @classmethod
    def from_core(
        cls,
        adata: AnnData,
        vae: core.VAE,
        variables: core.Variables,
        cells: core.Cells,
        seed: int = 0,
        **fields: Any,
    ) -> Self:
        """Wrap a model that was trained on the core, or in NumPyro.

        Parameters
        ----------
        adata
            The data, with the genes in the order the model was trained on.
        vae, variables
            The trained model.
        cells
            The cells of `adata` as the model saw them. They show which label each code stands for.
        **fields
            The keywords of `setup_anndata`.
        """
        schema = Schema.learn(adata, Fields.recorded_in(adata, **fields))
        expected = {name: getattr(vae.config, name) for name in schema.sizes}
        if schema.sizes != expected or (vae.config.library == "size_factor") != bool(
            schema.fields.size_factor_key
        ):
            raise ValueError(
                f"The model has {expected} and library={vae.config.library!r}, but adata with "
                f"these keys has {schema.sizes} and "
                f"size_factor_key={schema.fields.size_factor_key!r}."
            )
        check_shapes(vae.config, cells, adata.n_obs)
        schema.adopt_encoding(adata.obs, cells)
        model = cls.from_contents(saved_model.Contents(schema, vae, None, [], seed), adata)
        if cells.counts is not None and not np.allclose(
            model._dataset(None).facts.checksum, checksum(cells.counts), rtol=1e-5
        ):
            raise ValueError(
                "The counts in cells are not those of adata. Are the genes in the same order?"
            )
        model.variables = variables
        return model


def _library(fields: Fields, use_observed_lib_size: bool, use_library: bool) -> str:
    if not use_library and (use_observed_lib_size or fields.size_factor_key):
        raise ValueError("use_library=False rules out use_observed_lib_size and size_factor_key.")
    if fields.size_factor_key is not None:
        return "size_factor"
    return "none" if not use_library else "observed" if use_observed_lib_size else "latent"
