"""`SCVI`: making a model from data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import flax.linen as nn
import numpy as np
from anndata import AnnData

from jaxscvi import core
from jaxscvi.core.parts.context import check_shapes
from jaxscvi.core.parts.modality import assays_of
from jaxscvi.core.recipe import default_covariate_rank
from jaxscvi.core.sparse import to_scipy
from jaxscvi.data.checks import genes_to_model
from jaxscvi.data.columns import read_labels
from jaxscvi.data.counts import checksum
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.fields import RECORDED, Fields
from jaxscvi.data.files import Data, Files, Source, as_source
from jaxscvi.data.joining import with_numbered_batches_apart
from jaxscvi.data.schema import Schema
from jaxscvi.model.arguments import checking_arguments, passing_on_to
from jaxscvi.model.attached import Attached, encode
from jaxscvi.model.base import BaseModel
from jaxscvi.saving.saved_model import Contents
from jaxscvi.support.messages import require_choice, those_named_by
from jaxscvi.support.scvi_tools_names import activation_name
from jaxscvi.support.settings import settings


@checking_arguments
class SCVI(BaseModel):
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
    extra_categorical_keys, extra_numeric_keys
        For parts of your own, in `Cells.extra`: columns of `obs` as codes; and columns of `obs`
        or matrices of `obsm` as numbers. The assay of each of the `modalities` is one already.
    preset
        "integration", for the best embedding; or "paper", with a standard normal prior, the ELBO
        alone as its loss, and 10 dimensions. The default is the first, unless you give an
        `encoder`, a `decoder` or a `prior`. Any option that you give replaces the preset's.
    n_components, contrast_weight
        The normals in the prior's mixture, and the weight of `jaxscvi.core.Contrast`. 0 is none.
    n_hidden, n_latent, n_layers, dropout_rate, input_dropout_rate
        The networks. See `jaxscvi.core.Config`.
    gene_likelihood, dispersion, use_batch_norm, use_layer_norm, encode_covariates
        The model's options. See `jaxscvi.core.Config`.
    latent_distribution, deeply_inject_covariates, log_variational, var_activation
        Likewise.
    batch_representation, embedding_dim
        "embedding" shows the networks each batch as a few learned numbers, by default 5.
    use_observed_lib_size
        Take each cell's total count as its library, in place of the paper's latent one.
    use_library
        False gives the paper's ablation, with no library factor.
    encoder, decoder, prior, likelihood, posterior, modalities
        Parts to use in place of the defaults. See `jaxscvi.core.VAE`.
    seed
        Fixes the training and every random output. By default `jaxscvi.settings.seed`, or else 0.

    Attributes
    ----------
    vae : jaxscvi.core.VAE
        The Flax module. `variables` holds its arrays.
    schema : Schema
        The genes, and the labels in the order of their codes.

    Examples
    --------
    >>> import jaxscvi
    >>> adata = jaxscvi.datasets.simulate()
    >>> model = jaxscvi.SCVI(adata, batch_key="batch")
    >>> model.train()
    >>> model.get_latent_representation().shape
    (600, 20)
    """

    kind = "SCVI"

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
        extra_categorical_keys: Sequence[str] = (),
        extra_numeric_keys: Sequence[str] = (),
        preset: str | None = None,
        n_components: int | None = None,
        contrast_weight: float | None = None,
        n_hidden: int = core.Config.n_hidden,
        n_latent: int | None = None,
        n_layers: int = core.Config.n_layers,
        dropout_rate: float = core.Config.dropout_rate,
        input_dropout_rate: float = core.Config.input_dropout_rate,
        gene_likelihood: str = core.Config.gene_likelihood,
        dispersion: str = core.Config.dispersion,
        use_observed_lib_size: bool = False,
        use_library: bool = True,
        use_batch_norm: str = core.Config.use_batch_norm,
        use_layer_norm: str = core.Config.use_layer_norm,
        encode_covariates: bool | None = None,
        latent_distribution: str = core.Config.latent_distribution,
        deeply_inject_covariates: bool = True,
        log_variational: bool = True,
        var_activation: Any = "exp",
        batch_representation: str = "one-hot",
        embedding_dim: int | None = None,
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        prior: nn.Module | None = None,
        likelihood: Callable[..., Any] | None = None,
        posterior: Callable[..., Any] | None = None,
        modalities: Sequence[core.Modality] = (),
        seed: int | None = None,
    ) -> None:
        options = locals() | {"var_activation": activation_name(var_activation)}
        if cells is not None or genes is not None:
            if isinstance(adata, Source):
                raise TypeError("cells and genes go with paths. Use adata[cells, genes] instead.")
            adata = Files(adata, cells, genes)
        source = as_source(adata)
        fields = Fields.recorded_in(source, **those_named_by(Fields, **options))
        fields.check_counts &= gene_likelihood != "normal"  # That one is for logged values.
        schema = _schema(source, _with_assays(fields, modalities))
        if dispersion == "gene-label" and fields.labels_key is not None:
            labels = read_labels(source.obs, fields.labels_key, allow_missing=True)
            schema.dispersion_labels = list(labels.categories)
        config = core.Config(
            **schema.sizes,
            **_with_preset(options, source.n_obs, schema),
            library=_library(fields, use_observed_lib_size, use_library),
            batch_embedding_dim=_embedding_dim(batch_representation, embedding_dim),
            covariate_rank=default_covariate_rank(sum(map(len, schema.levels.values()))),
        )
        vae = core.VAE(config, encoder, decoder, prior, likelihood, posterior, modalities)
        contents = Contents("SCVI", schema, vae, None, [], settings.seed_for(seed))
        super().__init__(contents, Attached(source, encode(contents, source, shared=True), True))

    @classmethod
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
            A column of cell types. scVI uses it only for ``dispersion="gene-label"``.
        size_factor_key
            A column of positive size factors, to use in place of the library.
        categorical_covariate_keys, continuous_covariate_keys
            Columns of further effects that the embedding should not show.
        check_counts
            False accepts values that look normalised.
        """
        cls._record(adata, Fields(**those_named_by(Fields, **locals())))

    @classmethod
    @passing_on_to(Fields)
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
            The keywords of `setup_anndata`, and the constructor's for `Cells.extra`.
        """
        recorded = _with_assays(Fields.recorded_in(adata, **fields), vae.modalities)
        schema, config = Schema.learn(adata, recorded), vae.config
        needed = {name: getattr(config, name) for name in schema.sizes}
        needed |= {"size factors": config.library == "size_factor", "extra": {*(cells.extra or ())}}
        found = {"size factors": bool(recorded.size_factor_key), "extra": {*schema.extra}}
        if (found := schema.sizes | found) != needed:
            raise ValueError(f"The model has {needed}, but adata with these keys has {found}.")
        check_shapes(config, cells, adata.n_obs)
        schema.adopt_encoding(adata.obs, cells)
        model = cls.from_contents(Contents("SCVI", schema, vae, None, [], seed), adata)
        _require_same_values(model._require_data().data, cells)
        model.variables = variables
        return model


def _with_preset(options: dict[str, Any], n_cells: int, schema: Schema) -> dict[str, Any]:
    """The options of `Config`: those that were given, and the preset's for the rest."""
    n_batches = math.prod(map(len, schema.levels.values()))  # Categories count as batches do.
    sizes = n_cells, len(schema.genes), n_batches, options["n_layers"], options["use_batch_norm"]
    presets = {"integration": core.integration_options(*sizes), "paper": {}}
    has_own_part = any(options[part] is not None for part in ("encoder", "decoder", "prior"))
    name = options["preset"] or ("paper" if has_own_part else "integration")
    require_choice("preset", name, presets)
    # A mixture's components lie far apart, where the softmax of a logistic normal is flat.
    takes_mixture = options["prior"] is None and options["latent_distribution"] != "ln"
    preset = presets[name] | ({} if takes_mixture else {"n_components": 0})
    given = those_named_by(core.Config, **options)
    return preset | {option: value for option, value in given.items() if value is not None}


def _with_assays(fields: Fields, modalities: Sequence[core.Modality]) -> Fields:
    assays = [name for name in assays_of(modalities) if name not in fields.extra_categorical_keys]
    numeric = dict.fromkeys([*fields.extra_numeric_keys, *assays])
    return replace(fields, extra_numeric_keys=numeric, assay_keys=assays)


def _schema(source: Source, fields: Fields) -> Schema:
    namesakes: dict[str, str] = {}
    if isinstance(source, Files):
        labels, namesakes = with_numbered_batches_apart(source.obs, fields.batch_key, source.origin)
        if namesakes:
            source.obs[fields.batch_key] = labels
    return replace(Schema.learn(source, fields, genes_to_model(source)), namesakes=namesakes)


def _require_same_values(data: Dataset, cells: core.Cells) -> None:
    pairs = {key: (x, data.covariates.extra[key]) for key, x in (cells.extra or {}).items()}
    if cells.counts is not None:
        pairs["counts"] = (checksum(to_scipy(cells.counts)), data.facts.checksum)
    for name, (given, own) in pairs.items():
        if given.shape != own.shape or not np.allclose(given, own, 1e-5, equal_nan=True):
            raise ValueError(f"The {name} in cells differ from adata's. Is their order the same?")


def _embedding_dim(batch_representation: str, embedding_dim: int | None) -> int | None:
    require_choice("batch_representation", batch_representation, ("one-hot", "embedding"))
    if batch_representation == "embedding":
        return 5 if embedding_dim is None else embedding_dim
    if embedding_dim is not None:
        raise ValueError('embedding_dim goes with batch_representation="embedding".')
    return None


def _library(fields: Fields, use_observed_lib_size: bool, use_library: bool) -> str:
    if not use_library and (use_observed_lib_size or fields.size_factor_key):
        raise ValueError("use_library=False rules out use_observed_lib_size and size_factor_key.")
    if fields.size_factor_key is not None:
        return "size_factor"
    return "none" if not use_library else "observed" if use_observed_lib_size else "latent"
