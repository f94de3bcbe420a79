"""What users call on every model: names and DataFrames around the core, with no mathematics."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd
from anndata import AnnData

from jaxscvi import core
from jaxscvi.core.recipe import is_long_run
from jaxscvi.data import writing
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.fields import Fields
from jaxscvi.data.files import Data, Source, as_source, paths_of
from jaxscvi.data.schema import Schema
from jaxscvi.data.select import cell_positions, gene_positions
from jaxscvi.de import groups, tables
from jaxscvi.de.for_scanpy import for_scanpy
from jaxscvi.evaluate import gene_checks, novelty, prior_samples
from jaxscvi.evaluate.evaluator import Evaluator
from jaxscvi.model.attached import Attached, encode, encode_few
from jaxscvi.query import departure, mapping
from jaxscvi.saving import saved_model
from jaxscvi.saving.saved_model import Contents
from jaxscvi.support import drafts
from jaxscvi.support.messages import (
    checking_arguments,
    logger,
    require_between,
    require_choice,
    require_whole,
    those_named_by,
)
from jaxscvi.train import loop
from jaxscvi.train.plan import Plan

Genes = str | Sequence[str] | None


class Stage(Enum):
    """What a model can do. Training, or assigning `variables`, makes it `TRAINED`."""

    NEW = auto()  # It gives no outputs. Any weights are only where training will start.
    NEW_QUERY = auto()  # It gives outputs for the reference's batches alone.
    TRAINED = auto()


@checking_arguments
class BaseModel:
    """A model's `contents`, with the data that are attached to it. Subclasses make the contents."""

    kind: ClassVar[str]  # Its name in a saved model.

    def __init__(self, contents: Contents, attached: Attached | None) -> None:
        require_whole("seed", contents.seed, 0)
        _, self.schema, self.vae, self._variables, self._history, self.seed = contents
        self._attached = attached
        is_new_query = self.vae.config.query_adds_levels and not self._history
        stage = Stage.NEW_QUERY if is_new_query else Stage.TRAINED
        self._stage = Stage.NEW if self._variables is None else stage
        # The checkpoint folder of a run that was cut short, and the model before that run.
        self._interrupted: tuple[Path | None, Contents] | None = None

    @classmethod
    def from_contents(
        cls, contents: Contents, adata: Data | None, encoded: Dataset | None = None
    ) -> Self:
        """A model of this class. Give `encoded` if `adata` is checked already."""
        if contents.kind != cls.kind:
            hint = ", and SCANVI.from_scvi_model to add labels" if cls.kind == "SCANVI" else ""
            found = contents.kind
            raise ValueError(f"{cls.__name__} cannot open this {found} model. Use {found}{hint}.")
        model = cls.__new__(cls)
        BaseModel.__init__(model, contents, None)
        if encoded is None:
            model.adata = adata
        else:
            model._attached = Attached(as_source(adata), encoded, batches_checked=True)
        return model

    @classmethod
    def _record(cls, adata: Source, fields: Fields) -> None:
        if not isinstance(adata, Source):
            raise TypeError(f"This needs an AnnData. With paths, give the keys to {cls.__name__}.")
        Schema.learn(adata, fields)
        fields.record_in(adata)

    @property
    def contents(self) -> Contents:
        """All of the model but its data."""
        return Contents(self.kind, self.schema, self.vae, self._variables, self._history, self.seed)

    @property
    def adata(self) -> Any:
        """The data that methods use by default. Assign to it to check and use others."""
        return self._attached and self._attached.source

    @adata.setter
    def adata(self, adata: Data | None) -> None:
        attached = None
        if adata is not None:
            data = encode(self.contents, source := as_source(adata), shared=True)
            attached = Attached(source, data, batches_checked=self._stage is Stage.NEW)
        self._attached, self._interrupted = attached, None  # A run on other data cannot resume.

    @property
    def is_trained(self) -> bool:
        """Whether it gives outputs. Set it to True to use a query's weights before they train."""
        return self._stage is Stage.TRAINED

    @is_trained.setter
    def is_trained(self, value: bool) -> None:
        if not value or self._stage is Stage.NEW:
            raise ValueError("is_trained can only be set to True, and for a mapped query.")
        self._stage = Stage.TRAINED

    @property
    def was_interrupted(self) -> bool:
        """Whether the last `train()` was cut short, by Ctrl-C or by an error."""
        return self._interrupted is not None

    @property
    def variables(self) -> core.Variables:
        """The Flax variables of `vae`. Assign to it to bring back parameters trained elsewhere."""
        self._require_weights()
        return self._variables or {}

    @variables.setter
    def variables(self, variables: core.Variables) -> None:
        core.check_variables(self.vae, variables)
        self._variables, self._stage = variables, Stage.TRAINED
        self.schema = replace(self.schema, novelty_limit=None)  # It was for the earlier weights.

    def _require_weights(self) -> None:
        if self._stage is Stage.NEW:
            raise RuntimeError(f"This {type(self).__name__} is not trained. Call train() first.")

    @property
    def history(self) -> dict[str, pd.DataFrame]:
        """A one-column DataFrame for each metric, with a row per epoch.

        As in scvi-tools they are losses: "elbo_train" and "elbo_validation" are negative ELBOs.
        """
        table = pd.DataFrame(self._history).rename_axis("epoch")
        return {name: table[[name]] for name in table.columns}

    def __repr__(self) -> str:
        config = self.vae.config
        status = f"trained for {len(self._history)} epochs" if self._history else "trained"
        cells = f"{len(self._attached.data):,} cells" if self._attached else "no data attached"
        return (
            f"{type(self).__name__} ({status if self.is_trained else 'not trained'})\n"
            f"  data:    {cells}, {config.n_genes:,} genes, {config.n_batches} batch(es)\n"
            f"  network: n_latent={config.n_latent}, n_hidden={config.n_hidden}, "
            f"n_layers={config.n_layers}\n"
            f"  counts:  {config.gene_likelihood}, dispersion by {config.dispersion}, "
            f"library {config.library}"
        )

    def train(
        self,
        max_epochs: int | None = None,
        *,
        n_epochs: int | None = None,
        batch_size: int | None = None,
        train_size: float | None = None,
        early_stopping: bool = False,
        early_stopping_patience: int = 12,
        optimizer: optax.GradientTransformation | None = None,
        n_epochs_kl_warmup: float | None = None,
        n_steps_kl_warmup: int | None = None,
        penalties: Sequence[core.Penalty] = (),
        objective: core.Penalty = core.negative_elbo,
        enable_progress_bar: bool = True,
        devices: Any = None,
        checkpoint_dir: str | PathLike[str] | None = None,
        checkpoint_seconds: float = 60,
    ) -> None:
        """Fit the model, or go on from where it is. Ctrl-C stops it and keeps the model so far.

        Parameters
        ----------
        max_epochs
            The most epochs to run. The run is shorter if more would overfit, unless you bring
            your own `optimizer`. A warm-up that you ask for adds to its length.
        n_epochs, batch_size
            The exact epochs, and the minibatch. By default they follow from the size of the data.
        train_size
            The share of cells to train on; the rest give "elbo_validation". By default all, or
            0.95 with early stopping.
        early_stopping, early_stopping_patience
            Stop after that many epochs without a better validation loss. The best epoch then
            anneals for a few more, unless you bring your own `optimizer`.
        optimizer
            Any optax optimiser, in place of `jaxscvi.core.default_optimizer`.
        n_epochs_kl_warmup, n_steps_kl_warmup
            How long the KL weight takes to reach 1. By default 2% of a first run, and none later.
        penalties, objective
            Extra terms in the loss, such as ``[jaxscvi.core.MMD()]``; and its main term.
        enable_progress_bar
            Whether to show progress.
        devices
            "all", a list of JAX devices or a mesh, to share each minibatch between them.
        checkpoint_dir, checkpoint_seconds
            Keep a checkpoint in this folder, that often. The same call resumes from it.
        """
        plan = Plan(**those_named_by(Plan, **locals()))
        data, before = self._training_data(), self.contents
        if not len(rows := mapping.trainable_rows(self.vae.config, data)):
            if self.vae.config.query_adds_levels:
                raise ValueError("Only the model's query trains, and these data hold none of it.")
            logger.warning("The reference has all of the query's batches, so nothing is trained.")
            return
        if plan.folder and self._interrupted and self._interrupted[0] == plan.folder:
            before = self._interrupted[1]
        self._interrupted = (plan.folder, before)
        run = loop.run(self.vae, before.variables, data, rows, plan, self.seed, len(before.history))
        try:
            with jax.set_mesh(None):  # `devices` says where to train, whatever mesh is in use.
                for variables, history in run:
                    self._variables, self._history = variables, before.history + history
                    self._require_data().batches_checked = True
                    if not self.vae.config.earlier_levels:  # The limit was for earlier weights.
                        self.schema = replace(self.schema, novelty_limit=None)
                    if self._history or self._stage is Stage.NEW:
                        self._stage = Stage.TRAINED
        except KeyboardInterrupt:
            kept = "The model so far is kept" if self.is_trained else "The model is still untrained"
            logger.warning(f"Training was interrupted after {len(self._history)} epoch(s). {kept}.")
            return
        self._interrupted = None
        if not self.vae.config.earlier_levels:
            self._record_fit(Evaluator(self.vae, self.variables, data, rows))

    def _record_fit(self, reference: Evaluator) -> None:
        """Note what later cells are judged against, once a reference has trained."""
        if is_long_run(len(self._history), len(reference.rows), self.vae.config.n_genes):
            self.schema = replace(self.schema, long_trained=True)

    def _require_data(self) -> Attached:
        if self._attached is None:
            name = type(self).__name__
            raise ValueError(f"This {name} has no data. Pass adata to load(), or to each output.")
        return self._attached

    def _training_data(self) -> Dataset:
        return self._require_data().data

    def save(self, dir_path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write the model, without its data, into a folder. Other files there are never touched."""
        self._require_weights()
        saved_model.save(Path(dir_path).expanduser(), self.contents, overwrite)

    @classmethod
    def load(
        cls,
        dir_path: str | PathLike[str],
        adata: Data | None = None,
        *,
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        prior: nn.Module | None = None,
        likelihood: Callable[..., Any] | None = None,
        posterior: Callable[..., Any] | None = None,
        modalities: Sequence[core.Modality] = (),
    ) -> Self:
        """Open a model that jaxscvi or scvi-tools saved. No code in the folder is run.

        Parameters
        ----------
        dir_path
            The folder given to `save`.
        adata
            The data that methods use by default. Without it, pass data to each call.
        encoder, decoder, prior, likelihood, posterior, modalities
            The parts that the model was made with, if any: they are code, so they are not saved.
        """
        parts = those_named_by(core.VAE, **locals())
        return cls.from_contents(saved_model.load(Path(dir_path).expanduser(), parts), adata)

    @classmethod
    def load_query_data(
        cls,
        adata: Data,
        reference_model: "BaseModel | str | PathLike[str]",
        seed: int | None = None,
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
        """
        if not isinstance(reference_model, BaseModel):
            reference_model = cls.load(reference_model)
        reference_model._require_weights()
        reference, source = reference_model.contents, as_source(adata)
        mapping.mark(reference.schema, source)
        schema, encoded = mapping.encode_query(reference, source)
        contents = mapping.extend(reference, schema, encoded)
        contents = contents if seed is None else contents._replace(seed=seed)
        return cls.from_contents(contents, source, encoded)

    def _select(self, adata: Data | None, indices: Any = None) -> Evaluator:
        """The model, trained or not, on the cells of a call."""
        if few := encode_few(self.contents, adata, indices, self._attached):
            return Evaluator(self.vae, self._variables or {}, *few)
        if adata is None:
            data = self._require_data().original()
        elif adata is self.adata:
            data = self._require_data().current(self.contents)
        else:
            data = encode(self.contents, as_source(adata))
        if not len(rows := cell_positions(indices, data.names)):
            raise ValueError("indices is empty: it picks no cell.")
        return Evaluator(self.vae, self._variables or {}, data, rows)

    def _for_scores(self, adata: Data | None, indices: Any = None) -> Evaluator:
        """As `_select`, for a trained model. Cells of a strange batch simply get a poor score."""
        self._require_weights()
        evaluator = self._select(adata, indices)
        if not self.is_trained and np.isin(evaluator.rows, self._untrained_rows(evaluator)).any():
            raise RuntimeError(
                "The query's weights are not trained yet, so its batch effect would pass for "
                "biology. Call train() first; or, to go without, set model.is_trained = True."
            )
        return evaluator

    def _for_outputs(self, adata: Data | None, indices: Any = None) -> Evaluator:
        """As `_for_scores`, but refuse cells whose counts show them to be of a strange batch."""
        evaluator, own = self._for_scores(adata, indices), self._attached
        data, rows = evaluator.data, evaluator.rows
        if own and own.batches_checked and data is own.data:
            return evaluator
        if own and own.batches_checked:
            rows = rows[~np.isin(data.facts.checksum[rows], own.data.facts.checksum)]
        elif own and data is own.data:
            rows = np.arange(len(data))
        rows = np.setdiff1d(rows, self._untrained_rows(evaluator))
        departure.require_named_batches(evaluator.on(rows), self.schema)
        if own and data is own.data:
            own.batches_checked = True
        return evaluator

    def _untrained_rows(self, evaluator: Evaluator) -> np.ndarray:
        """The rows of a query that has not trained."""
        rows = mapping.trainable_rows(self.vae.config, evaluator.data)
        return rows if self.vae.config.earlier_levels and not self._history else rows[:0]

    @property
    def _key(self) -> np.ndarray:
        return np.random.SeedSequence(self.seed).generate_state(2)

    def _columns(self, genes: np.ndarray) -> Any:
        """The index of these genes in an array of (cells, genes). A slice of all copies nothing."""
        are_all = np.array_equal(genes, np.arange(len(self.schema.genes)))
        return np.s_[:] if are_all else np.s_[:, genes]

    def _genes(self, gene_list: Genes) -> np.ndarray:
        return gene_positions(gene_list, pd.Index(self.schema.genes))

    def _frame(self, values: np.ndarray, evaluator: Evaluator, genes: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, evaluator.names, pd.Index(self.schema.genes)[genes], copy=False)

    def get_cells(self, adata: Data | None = None, indices: Any = None) -> core.Cells:
        """The encoded arrays that the core takes, with dense counts of shape (cells, genes)."""
        return self._select(adata, indices).cells()

    def get_latent_representation(
        self,
        adata: Data | None = None,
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
        evaluator = self._for_outputs(adata, indices)
        if not (give_mean or return_dist):
            return evaluator.collect(core.sample_posterior, self._key)[0]
        return evaluator.collect(_embedding, with_variance=return_dist)

    def get_latent_library_size(self, adata: Data | None = None, indices: Any = None) -> np.ndarray:
        """Each cell's library `l` in counts, as its posterior median: shape (cells, 1)."""
        return np.exp(self._for_outputs(adata, indices).collect(core.encode).library_loc)[:, None]

    def get_normalized_expression(
        self,
        adata: Data | None = None,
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
        evaluator, genes = self._for_outputs(adata, indices), self._genes(gene_list)
        options, factor = self._expression_options(transform_batch, library_size, n_samples)
        if not return_mean and (n_samples or 1) > 1:
            draws = evaluator.draws(core.expression, self._key, genes, return_mean=False, **options)
            return np.multiply(draws, factor, out=draws).swapaxes(0, 1)
        values = evaluator.collect(core.expression, self._key, self._columns(genes), **options)
        values *= factor
        return values if return_numpy else self._frame(values, evaluator, genes)

    def write_normalized_expression(
        self,
        path: str | PathLike[str],
        adata: Data | None = None,
        indices: Any = None,
        *,
        transform_batch: Any = None,
        gene_list: Genes = None,
        library_size: float | str = 1,
        n_samples: int | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write `get_normalized_expression` as the `X` of a new file, a chunk at a time.

        Parameters
        ----------
        path
            Ends in ".h5ad" or ".zarr". It gets the cells' `obs` too.
        library_size
            "latent" gives the imputed means.
        overwrite
            Whether to replace an earlier result. A file of the counts is never replaced.
        """
        path, source = Path(path).expanduser(), None if adata is None else as_source(adata)
        if path.resolve() in paths_of(source) | paths_of(self.adata):
            raise ValueError(f"{path} holds the counts themselves. Choose another path.")
        evaluator, genes = self._for_outputs(source, indices), self._genes(gene_list)
        options, factor = self._expression_options(transform_batch, library_size, n_samples)
        obs = (self.adata if source is None else source).obs.iloc[
            evaluator.data.positions(evaluator.rows)
        ]
        var = pd.DataFrame(index=pd.Index(self.schema.genes)[genes])
        chunks = evaluator.chunks(core.expression, self._key, **options)
        blocks = (chunk[:, genes] * factor for _, chunk in chunks)
        with drafts.replacing(path, overwrite) as draft:
            writing.check_target(draft, 4 * len(obs) * len(genes))
            writing.write(draft, AnnData(None, writing.writable(obs), var), blocks)

    def _expression_options(
        self, transform_batch: Any, library_size: float | str, n_samples: int | None
    ) -> tuple[dict[str, Any], float]:
        if isinstance(library_size, str):
            require_choice("library_size", library_size, ["latent"])
        else:
            require_between("library_size", library_size, 0, np.inf)
        if n_samples is not None:
            require_whole("n_samples", n_samples)
        batches = None if transform_batch is None else self.schema.batch_codes(transform_batch)
        latent = library_size == "latent"
        options = {"n_samples": n_samples, "times_library": latent, "batches": batches}
        return options, 1.0 if latent else float(library_size)

    def get_imputed_means(
        self, adata: Data | None = None, indices: Any = None, gene_list: Genes = None
    ) -> pd.DataFrame:
        """The negative binomial's mean `l * rho`, of shape (cells, genes)."""
        return self.get_normalized_expression(adata, indices, None, gene_list, "latent")

    def get_likelihood_parameters(
        self, adata: Data | None = None, indices: Any = None, *, gene_list: Genes = None
    ) -> dict[str, np.ndarray]:
        """The likelihood's parameters at the posterior mean.

        Returns
        -------
        "mean", "dispersions" (`theta`; infinite for Poisson) and "dropout" (the probability of a
        forced zero; 0 unless ZINB), each of shape (cells, genes).
        """
        select = self._columns(self._genes(gene_list))
        return self._for_outputs(adata, indices).collect(core.likelihood_parameters, select=select)

    def get_zero_probabilities(
        self, adata: Data | None = None, indices: Any = None, gene_list: Genes = None
    ) -> dict[str, pd.DataFrame]:
        """Zeros split by cause.

        Returns
        -------
        The probability of a zero from the "gate", from the negative binomial's own "sampling", and
        in "total", each of shape (cells, genes).
        """
        evaluator, genes = self._for_outputs(adata, indices), self._genes(gene_list)
        found = evaluator.collect(core.zero_probabilities, select=self._columns(genes))
        return {cause: self._frame(values, evaluator, genes) for cause, values in found.items()}

    def get_gene_checks(self, adata: Data | None = None, indices: Any = None) -> pd.DataFrame:
        """Each gene's counts beside what the model expects of the same cells.

        Returns
        -------
        A row per gene, with "observed_" and "expected_" "mean", "variance" and "zeros" (the share
        of cells), and "gate_zeros", the part of the expected zeros that the gate forces.
        """
        checks = gene_checks.compare(self._for_scores(adata, indices))
        return pd.DataFrame(checks, self.schema.genes)

    def get_novelty(self, adata: Data | None = None) -> pd.Series:
        """How unlike the reference each cell is. Above 0, do not trust its label.

        One cell's counts say little, so the score is a mean over its neighbours in `adata`. A
        cell with no counts gets 10.

        Returns
        -------
        Shape (cells,).
        """
        evaluator = self._for_scores(adata)
        scores = novelty.scores(evaluator, self._key, self.schema.novelty_limit)
        return pd.Series(scores, evaluator.names, name="novelty")

    def get_total_counts(self, adata: Data | None = None, indices: Any = None) -> np.ndarray:
        """Each cell's total count in the model's genes: shape (cells,)."""
        return self._select(adata, indices).totals

    def get_elbo(
        self, adata: Data | None = None, indices: Any = None, *, n_mc_samples: int = 1
    ) -> float:
        """The evidence lower bound, as a mean per cell. Higher is better."""
        return self._mean_of(core.elbo, adata, indices, n_mc_samples)

    def get_marginal_ll(
        self, adata: Data | None = None, indices: Any = None, n_mc_samples: int = 1000
    ) -> float:
        """`log p(x)` by importance sampling, as a mean per cell. Higher is better."""
        return self._mean_of(core.marginal_log_likelihood, adata, indices, n_mc_samples)

    def _mean_of(self, bound: Any, adata: Data | None, indices: Any, n_samples: int) -> float:
        require_whole("n_mc_samples", n_samples)
        by_cell = self._for_scores(adata, indices).collect(bound, self._key, n_samples=n_samples)
        return float(by_cell.mean(dtype=float))

    def posterior_predictive_sample(
        self,
        adata: Data | None = None,
        indices: Any = None,
        *,
        n_samples: int = 1,
        gene_list: Genes = None,
    ) -> np.ndarray:
        """Counts drawn afresh for each cell: shape (cells, genes), or (cells, genes, n_samples)."""
        require_whole("n_samples", n_samples)
        evaluator, genes = self._for_outputs(adata, indices), self._genes(gene_list)
        counts = evaluator.draws(core.posterior_predictive, self._key, genes, n_samples)
        return counts[..., 0] if n_samples == 1 else counts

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
        seed = self.seed if seed is None else seed
        return prior_samples.draw(self.vae, self.variables, self.schema, n_cells, batch, seed)

    def differential_expression(
        self,
        adata: Data | None = None,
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
        options = (mode, delta, fdr_target, batch_correction, sample_key, n_samples_overall)
        test = tables.Test(*options, self._key)
        if key_added is not None and (mode != "change" or groupby is None):
            raise ValueError('key_added needs groupby and mode="change".')
        source = self.adata if adata is None else as_source(adata)
        evaluator = self._for_outputs(None if adata is None else source)
        has_counts = evaluator.data.shared_totals > 0
        grouping = groups.resolve(source.obs, has_counts, groupby, (group1, group2), (idx1, idx2))
        table = tables.table(evaluator, self.schema, source.obs, grouping, test)
        if key_added is not None:
            source.uns[key_added] = for_scanpy(table, groupby, self.schema.fields.layer)
        return table

    def report(
        self,
        path: str | PathLike[str],
        label_key: str | None = None,
        batch_key: str | None = None,
        overwrite: bool = False,
    ) -> list[Any]:
        """Write one self-contained web page on whether this fit can be trusted.

        Parameters
        ----------
        path
            Of the HTML file.
        label_key, batch_key
            Columns of ``adata.obs`` with labels to show and batches to check. By default the
            model's own.
        overwrite
            Whether to replace a file at `path`.

        Returns
        -------
        The findings that the page opens with, each with a `topic`, `ok` and `text`.
        """
        from jaxscvi.report import page  # Plotting takes seconds to import.

        with drafts.replacing(Path(path).expanduser(), overwrite) as draft:
            return page.write(self, draft, label_key, batch_key)


def _embedding(vae: core.VAE, variables: Any, cells: core.Cells, with_variance: bool) -> Any:
    posterior = core.encode(vae, variables, cells)
    return (posterior.z_loc, posterior.z.variance) if with_variance else posterior.z_loc
