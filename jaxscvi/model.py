"""`SCVI`: state, names and DataFrames around the core. It holds no mathematics."""

import logging
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd
from anndata import AnnData

from jaxscvi import core, device, fit, saved
from jaxscvi.chunks import Job
from jaxscvi.core.cells import check_shapes
from jaxscvi.data.columns import read_labels
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.schema import RECORDED, Fields, Schema, as_list
from jaxscvi.data.select import cell_positions, gene_positions
from jaxscvi.de import groups, tables
from jaxscvi.messages import require_between, require_choice, require_whole, suggesting_keywords

logger = logging.getLogger("jaxscvi")
Genes = str | Sequence[str] | None


class SCVI:
    """scVI on an AnnData of raw counts.

    The counts are checked and copied here, so later changes to `adata` do not reach the model.
    In every method, `adata` is other data to use in place of these, with genes matched by name,
    and `indices` picks cells, in the order given, by position, name or mask.

    Parameters
    ----------
    adata
        Cells by genes.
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
        adata: AnnData,
        *,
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
        schema = Schema.learn(adata, fields)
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
        )
        self._set(
            saved.Contents(
                schema, core.VAE(config, encoder, decoder, prior, likelihood), None, [], seed
            ),
            adata,
        )

    def _set(self, contents: saved.Contents, adata: AnnData | None) -> Self:
        require_whole("seed", contents.seed, 0)
        self.schema, self.vae, self._variables, self._records, self.seed = contents
        self.adata, self._data = adata, None if adata is None else self.schema.encode(adata)
        return self

    @classmethod
    @suggesting_keywords
    def setup_anndata(
        cls,
        adata: AnnData,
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
            as_list(categorical_covariate_keys),
            as_list(continuous_covariate_keys),
            check_counts,
        )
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
        model = cls.__new__(cls)._set(saved.Contents(schema, vae, None, [], seed), adata)
        if cells.counts is not None and not np.allclose(
            model._job(trained=False).data.counts.sum(0), np.ravel(cells.counts.sum(0)), rtol=1e-3
        ):
            raise ValueError(
                "The counts in cells are not those of adata. Are the genes in the same order?"
            )
        model.variables = variables
        return model

    @property
    def is_trained(self) -> bool:
        """Whether the model has parameters."""
        return self._variables is not None

    @property
    def variables(self) -> core.Variables:
        """The Flax variables of `vae`. Assign to it to bring back parameters trained elsewhere."""
        if self._variables is None:
            raise RuntimeError("The model is not trained yet. Call train() first.")
        return self._variables

    @variables.setter
    def variables(self, variables: core.Variables) -> None:
        core.check_variables(self.vae, variables)
        self._variables = variables

    @property
    def history(self) -> dict[str, pd.DataFrame]:
        """A one-column DataFrame for each figure, with a row per epoch.

        As in scvi-tools they are losses: "elbo_train" and "elbo_validation" are negative ELBOs.
        """
        table = pd.DataFrame(self._records).rename_axis("epoch")
        return {name: table[[name]] for name in table.columns}

    def __repr__(self) -> str:
        config = self.vae.config
        status = f"trained for {len(self._records)} epochs" if self._records else "trained"
        cells = "no data attached" if self._data is None else f"{len(self._data):,} cells"
        return (
            f"SCVI ({status if self.is_trained else 'not trained'})\n"
            f"  data:    {cells}, {config.n_genes:,} genes, {config.n_batches} batch(es)\n"
            f"  network: n_latent={config.n_latent}, n_hidden={config.n_hidden}, "
            f"n_layers={config.n_layers}\n"
            f"  counts:  {config.gene_likelihood}, dispersion by {config.dispersion}, "
            f"library {config.library}"
        )

    @suggesting_keywords
    def train(
        self,
        max_epochs: int | None = None,
        *,
        batch_size: int | None = None,
        train_size: float | None = None,
        early_stopping: bool = False,
        early_stopping_patience: int = 12,
        optimizer: optax.GradientTransformation | None = None,
        n_epochs_kl_warmup: float | None = None,
        n_steps_kl_warmup: int | None = None,
        penalties: Sequence[core.Penalty] = (),
        enable_progress_bar: bool = True,
    ) -> None:
        """Fit the model, or go on from where it is. Ctrl-C stops it and keeps the model so far.

        Parameters
        ----------
        max_epochs, batch_size
            By default they follow from the number of cells and their depth.
        train_size
            The share of cells to train on; the rest give "elbo_validation". By default all, or
            0.9 with early stopping.
        early_stopping, early_stopping_patience
            Stop after that many epochs without a better validation loss, and keep the best epoch.
        optimizer
            Any optax optimiser, in place of `jaxscvi.core.default_optimizer`.
        n_epochs_kl_warmup, n_steps_kl_warmup
            How long the KL weight takes to reach 1. By default 2% of a first run, and none later.
        penalties
            Extra terms in the loss, such as ``[jaxscvi.core.MMD()]``.
        enable_progress_bar
            Whether to show progress.
        """
        plan = fit.Plan(
            max_epochs, batch_size, train_size, early_stopping, early_stopping_patience, optimizer,
            n_epochs_kl_warmup, n_steps_kl_warmup, penalties, enable_progress_bar,
        )  # fmt: skip
        if self._data is None:
            raise ValueError(
                "The model has no data to train on. Open it with SCVI.load(folder, adata)."
            )
        try:
            for variables, record in fit.run(
                self.vae, self._variables, self._data, plan, self.seed, len(self._records)
            ):
                self._variables = variables
                self._records += [record] if record else []
        except KeyboardInterrupt:
            kept = "The model so far is kept" if self.is_trained else "The model is still untrained"
            logger.warning(
                "Training was interrupted after %d epoch(s). %s.", len(self._records), kept
            )

    def _job(self, adata: AnnData | None = None, indices: Any = None, trained: bool = True) -> Job:
        variables = self.variables if trained else {}
        data = self._dataset(adata)
        rows = cell_positions(indices, data.names)
        if not len(rows):
            raise ValueError("indices is empty: it picks no cell.")
        return Job(self.vae, variables, data, rows)

    def _dataset(self, adata: AnnData | None) -> Dataset:
        if (
            self.adata is None
            or self._data is None
            or (adata is not None and adata is not self.adata)
        ):
            if adata is None:
                raise ValueError(
                    "The model was loaded without data. Pass adata, here or to load()."
                )
            return self.schema.encode(adata)
        same_cells = self.adata.obs_names.equals(self._data.names)
        if adata is None:
            if not same_cells:
                raise ValueError(
                    "The cells of adata changed after the model was made. "
                    "Pass adata to use those it has now."
                )
            return self._data
        try:
            data = self.schema.encode(adata)
        except ValueError as error:
            raise ValueError(
                f"adata changed after the model was made; leave it out to use the original. {error}"
            ) from error
        if same_cells and (data.counts != self._data.counts).nnz:
            raise ValueError(
                "The counts in adata changed after the model was made. Leave adata out to use the "
                "original counts, or pass adata.copy() if the new ones are meant."
            )
        return data

    @property
    def _key(self) -> np.ndarray:
        return np.random.SeedSequence(self.seed).generate_state(2)

    def _frame(self, values: np.ndarray, job: Job, genes: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(
            values, job.data.names[job.rows], pd.Index(self.schema.genes)[genes], copy=False
        )

    def _genes(self, gene_list: Genes) -> np.ndarray:
        return gene_positions(gene_list, pd.Index(self.schema.genes))

    @suggesting_keywords
    def get_cells(self, adata: AnnData | None = None, indices: Any = None) -> core.Cells:
        """The encoded arrays that the core takes, with dense counts of shape (cells, genes)."""
        return self._job(adata, indices, trained=False).cells()

    @suggesting_keywords
    def get_latent_representation(
        self,
        adata: AnnData | None = None,
        indices: Any = None,
        give_mean: bool = True,
        *,
        return_dist: bool = False,
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The embedding: the posterior mean of `z`.

        Parameters
        ----------
        give_mean
            False gives one draw from the posterior instead.
        return_dist
            Give the posterior's mean and variance.

        Returns
        -------
        An array, or two, of shape (cells, n_latent).
        """
        job = self._job(adata, indices)
        if not (give_mean or return_dist):
            return job.collect(core.sample_posterior, self._key)[0]
        posterior = job.collect(core.encode)
        return (posterior.z_loc, posterior.z_scale**2) if return_dist else posterior.z_loc

    @suggesting_keywords
    def get_latent_library_size(
        self, adata: AnnData | None = None, indices: Any = None
    ) -> np.ndarray:
        """Each cell's library `l` in counts, as its posterior median: shape (cells, 1)."""
        return np.exp(self._job(adata, indices).collect(core.encode).library_loc)[:, None]

    @suggesting_keywords
    def get_normalized_expression(
        self,
        adata: AnnData | None = None,
        indices: Any = None,
        transform_batch: Any = None,
        gene_list: Genes = None,
        library_size: float | str = 1,
        n_samples: int | None = None,
        *,
        return_mean: bool = True,
        return_numpy: bool = False,
    ) -> pd.DataFrame | np.ndarray:
        """Denoised expression: each gene's share of a cell, `rho`, times `library_size`.

        Parameters
        ----------
        transform_batch
            A batch to decode every cell under, or a list of them to average over.
        gene_list
            The genes to return, in that order.
        library_size
            A number, or "latent" for each cell's own library.
        n_samples
            The number of posterior draws. None decodes the posterior mean.
        return_mean
            False keeps several draws apart, in an array of shape (n_samples, cells, genes).
        return_numpy
            Give an array in place of a DataFrame.

        Returns
        -------
        Shape (cells, genes).
        """
        job, genes = self._job(adata, indices), self._genes(gene_list)
        if isinstance(library_size, str):
            require_choice("library_size", library_size, ["latent"])
        else:
            require_between("library_size", library_size, 0, np.inf)
        if n_samples is not None:
            require_whole("n_samples", n_samples)
        values = job.collect(
            core.expression,
            self._key,
            np.s_[..., genes],
            n_samples=n_samples,
            return_mean=return_mean or n_samples == 1,
            times_library=library_size == "latent",
            batches=None if transform_batch is None else self.schema.batch_codes(transform_batch),
        )
        if library_size != "latent":
            values *= library_size
        if values.ndim == 3:
            return values.swapaxes(0, 1)
        return values if return_numpy else self._frame(values, job, genes)

    @suggesting_keywords
    def get_imputed_means(
        self, adata: AnnData | None = None, indices: Any = None, gene_list: Genes = None
    ) -> pd.DataFrame:
        """The negative binomial's mean `l * rho`, of shape (cells, genes)."""
        return self.get_normalized_expression(
            adata, indices, gene_list=gene_list, library_size="latent"
        )

    @suggesting_keywords
    def get_likelihood_parameters(
        self, adata: AnnData | None = None, indices: Any = None, *, gene_list: Genes = None
    ) -> dict[str, np.ndarray]:
        """The likelihood's parameters at the posterior mean.

        Returns
        -------
        "mean", "dispersions" (`theta`; infinite for Poisson) and "dropout" (the probability of a
        forced zero; 0 unless ZINB), each of shape (cells, genes).
        """
        return self._job(adata, indices).collect(
            core.likelihood_parameters, select=np.s_[:, self._genes(gene_list)]
        )

    @suggesting_keywords
    def get_zero_probabilities(
        self, adata: AnnData | None = None, indices: Any = None, gene_list: Genes = None
    ) -> dict[str, pd.DataFrame]:
        """Zeros split by cause.

        Returns
        -------
        The probability of a zero from the "gate", from the negative binomial's own "sampling", and
        in "total", each of shape (cells, genes).
        """
        job, genes = self._job(adata, indices), self._genes(gene_list)
        found = job.collect(core.zero_probabilities, select=np.s_[:, genes])
        return {cause: self._frame(values, job, genes) for cause, values in found.items()}

    @suggesting_keywords
    def get_elbo(
        self, adata: AnnData | None = None, indices: Any = None, *, n_mc_samples: int = 1
    ) -> float:
        """The evidence lower bound, as a mean per cell. Higher is better."""
        require_whole("n_mc_samples", n_mc_samples)
        return float(
            self._job(adata, indices)
            .collect(core.elbo, self._key, n_samples=n_mc_samples)
            .mean(dtype=float)
        )

    @suggesting_keywords
    def get_marginal_ll(
        self, adata: AnnData | None = None, indices: Any = None, n_mc_samples: int = 1000
    ) -> float:
        """`log p(x)` by importance sampling, as a mean per cell. Higher is better."""
        require_whole("n_mc_samples", n_mc_samples)
        found = self._job(adata, indices).collect(
            core.marginal_log_likelihood, self._key, n_samples=n_mc_samples
        )
        return float(found.mean(dtype=float))

    @suggesting_keywords
    def posterior_predictive_sample(
        self,
        adata: AnnData | None = None,
        indices: Any = None,
        *,
        n_samples: int = 1,
        gene_list: Genes = None,
    ) -> np.ndarray:
        """Counts drawn afresh for each cell: shape (cells, genes), or (cells, genes, n_samples)."""
        require_whole("n_samples", n_samples)
        select = np.s_[:, self._genes(gene_list)]
        counts = self._job(adata, indices).collect(
            core.posterior_predictive, self._key, select, n_samples=n_samples
        )
        return counts[..., 0] if n_samples == 1 else counts

    @suggesting_keywords
    def prior_predictive_sample(
        self, n_cells: int, batch: Any = None, seed: int | None = None
    ) -> AnnData:
        """New cells from the prior. Other covariates take their first level or their mean.

        Parameters
        ----------
        n_cells
            How many.
        batch
            Their batch. By default batches are drawn at their frequencies in the training data.
        seed
            In place of the model's, to get other cells.

        Returns
        -------
        Counts of shape (n_cells, genes), with each cell's `z` in ``obsm["z"]``.
        """
        require_whole("n_cells", n_cells)
        device.require_memory(
            (n_cells, len(self.schema.genes)),
            4,
            "Draw the cells in chunks, each with its own seed.",
        )
        statistics = jax.device_get(self.variables["statistics"])
        rng = np.random.default_rng(self.seed if seed is None else seed)
        shares = statistics["batch_shares"].astype(float)
        if batch is None:
            codes = rng.choice(len(shares), n_cells, p=shares / shares.sum())
        else:
            codes = rng.choice(self.schema.batch_codes(batch), n_cells)
        data = self.schema.blank_cells(
            codes, statistics["typical_depth"] / statistics["depth_unit"]
        )
        job = Job(self.vae, self.variables, data, np.arange(n_cells))
        counts, z = job.collect(core.prior_predictive, rng.integers(2**32, size=2, dtype=np.uint32))
        drawn = AnnData(
            counts, self.schema.describe(data), pd.DataFrame(index=self.schema.genes), obsm={"z": z}
        )
        if self.schema.fields.layer is not None:
            drawn.layers[self.schema.fields.layer] = counts
        return drawn

    @suggesting_keywords
    def differential_expression(
        self,
        adata: AnnData | None = None,
        groupby: str | None = None,
        group1: Any = None,
        group2: Any = None,
        idx1: Any = None,
        idx2: Any = None,
        mode: str = "change",
        delta: float = 0.25,
        *,
        fdr_target: float = 0.05,
        batch_correction: bool = True,
        sample_key: str | None = None,
        n_samples_overall: int = 5000,
        key_added: str | None = None,
    ) -> pd.DataFrame:
        """Compare groups of cells, gene by gene. See docs/differential-expression.md.

        Parameters
        ----------
        groupby, group1, group2
            A column of ``adata.obs``; the group or groups to test, by default each in turn; and
            what to compare them with, by default the rest.
        idx1, idx2
            The two groups as masks, positions or query strings, in place of `groupby`.
        mode
            "change" asks whether the groups' means differ by more than `delta`. "vanilla" is the
            paper's Bayes factor: whether a cell of the first group is above one of the second.
        delta
            The smallest log2 fold change that counts.
        fdr_target
            The false discovery rate of the column ``is_de_fdr_<fdr_target>``.
        batch_correction
            Whether to compare the groups under the same batches.
        sample_key
            A column of donors or samples, which then are the replicates in place of cells.
        n_samples_overall
            The pairs of cells that "vanilla" draws.
        key_added
            Also put the result in ``adata.uns[key_added]``, for ``scanpy.pl.rank_genes_groups``.

        Returns
        -------
        A row per gene and comparison, the strongest evidence first.
        """
        test = tables.Test(mode, delta, fdr_target, batch_correction, sample_key, n_samples_overall)
        if key_added is not None and (mode != "change" or groupby is None):
            raise ValueError('key_added needs groupby and mode="change".')
        job = self._job(adata)
        source: AnnData = self.adata if adata is None else adata
        codes, comparisons = groups.resolve(
            source.obs, job.data.totals > 0, groupby, group1, group2, idx1, idx2
        )
        rows = np.flatnonzero(codes >= 0)
        samples = (
            np.zeros_like(rows)
            if sample_key is None
            else read_labels(source.obs.iloc[rows], sample_key).codes
        )
        table = tables.table(
            job._replace(rows=rows), self.schema, codes[rows], samples, comparisons, test, self._key
        )
        if key_added is not None:
            source.uns[key_added] = tables.for_scanpy(table, groupby, self.schema.fields.layer)
        return table

    @suggesting_keywords
    def save(self, dir_path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write the model, without its data, into a folder. Other files there are never touched."""
        contents = saved.Contents(self.schema, self.vae, self.variables, self._records, self.seed)
        saved.save(Path(dir_path).expanduser(), contents, overwrite)

    @classmethod
    @suggesting_keywords
    def load(
        cls,
        dir_path: str | PathLike[str],
        adata: AnnData | None = None,
        *,
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        prior: nn.Module | None = None,
        likelihood: Callable[..., Any] | None = None,
    ) -> Self:
        """Open a saved model. No code in the folder is run.

        Parameters
        ----------
        dir_path
            The folder given to `save`.
        adata
            The data that methods use by default. Without it, pass data to each call.
        encoder, decoder, prior, likelihood
            The parts that the model was made with, if any: they are code, so they are not saved.
        """
        parts = {"encoder": encoder, "decoder": decoder, "prior": prior, "likelihood": likelihood}
        return cls.__new__(cls)._set(saved.load(Path(dir_path).expanduser(), parts), adata)


def _library(fields: Fields, use_observed_lib_size: bool, use_library: bool) -> str:
    if not use_library and (use_observed_lib_size or fields.size_factor_key):
        raise ValueError("use_library=False rules out use_observed_lib_size and size_factor_key.")
    if fields.size_factor_key is not None:
        return "size_factor"
    return "none" if not use_library else "observed" if use_observed_lib_size else "latent"
