"""What a model holds, and the calls that change it: training, saving and loading."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import flax.linen as nn
import numpy as np
import optax
import pandas as pd

from jaxscvi import core
from jaxscvi.core.recipe import is_long_run
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.files import Data, Source, as_source
from jaxscvi.data.select import cell_positions
from jaxscvi.evaluate.evaluator import Evaluator
from jaxscvi.query import departure, mapping
from jaxscvi.query.namesakes import likeliest_batches
from jaxscvi.saving import saved_model
from jaxscvi.support.messages import require_whole, suggesting_keywords
from jaxscvi.train import loop
from jaxscvi.train.plan import Plan

logger = logging.getLogger("jaxscvi")


class State:
    """The schema, module, variables, history and data of a model."""

    has_labels = False

    def _set(
        self, contents: saved_model.Contents, adata: Data | None, encoded: Dataset | None = None
    ) -> None:
        require_whole("seed", contents.seed, 0)
        self.schema, self.vae, self._variables, self._records, self.seed = contents
        self._attach(adata, encoded)
        self._untrained_query_allowed = False
        # Where the next run starts, if that is not the model as it stands.
        self._start: core.Variables | None = None
        self._unfinished: tuple[Any, core.Variables | None, list[dict[str, float]]] | None = None

    def _attach(self, adata: Data | None, encoded: Dataset | None = None) -> None:
        source = None if adata is None else as_source(adata)
        # Whether the data are known to be from the batches that they name.
        batches_checked = encoded is not None or self._variables is None
        if source is not None and encoded is None:
            encoded = self._encode(source, shared=True)
        self._adata, self._data, self._batches_checked = source, encoded, batches_checked

    @property
    def adata(self) -> Any:
        """The data that methods use by default. Assign to it to check and use others."""
        return self._adata

    @adata.setter
    def adata(self, adata: Data | None) -> None:
        self._attach(adata)
        self._unfinished = None  # A run on other data cannot be resumed.

    @property
    def contents(self) -> saved_model.Contents:
        """All of the trained model but its data."""
        return saved_model.Contents(self.schema, self.vae, self.variables, self._records, self.seed)

    @classmethod
    def from_contents(
        cls, contents: saved_model.Contents, adata: Data | None, encoded: Dataset | None = None
    ) -> Self:
        """A model of this class from its parts. Give `encoded` if `adata` is checked already."""
        if bool(contents.schema.labels) != cls.has_labels:
            raise ValueError(
                "This is an SCVI model. Use SCVI, and SCANVI.from_scvi_model to add labels."
                if cls.has_labels
                else "This is a SCANVI model. Use SCANVI in place of SCVI."
            )
        model = cls.__new__(cls)
        model._set(contents, adata, encoded)
        return model

    @property
    def is_trained(self) -> bool:
        """Whether it gives outputs. Set it to True to use a query's weights before they train."""
        return self._variables is not None and not self._awaits_query_training

    @is_trained.setter
    def is_trained(self, value: bool) -> None:
        if not value or self._variables is None:
            raise ValueError("is_trained can only be set to True, and for a mapped query.")
        self._untrained_query_allowed = True

    @property
    def _query_adds_levels(self) -> bool:
        config = self.vae.config
        return bool(config.earlier_levels) and config.levels != config.earlier_levels[-1]

    @property
    def _awaits_query_training(self) -> bool:
        return self._query_adds_levels and not (self._records or self._untrained_query_allowed)

    @property
    def was_interrupted(self) -> bool:
        """Whether the last `train()` was cut short, by Ctrl-C or by an error."""
        return self._unfinished is not None

    @property
    def variables(self) -> core.Variables:
        """The Flax variables of `vae`. Assign to it to bring back parameters trained elsewhere."""
        if self._variables is None:
            raise RuntimeError("The model is not trained yet. Call train() first.")
        return self._variables

    @variables.setter
    def variables(self, variables: core.Variables) -> None:
        core.check_variables(self.vae, variables)
        self._variables, self._untrained_query_allowed = variables, True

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
            f"{type(self).__name__} ({status if self.is_trained else 'not trained'})\n"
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
        devices: str | Sequence[Any] | None = None,
        checkpoint_dir: str | PathLike[str] | None = None,
        checkpoint_seconds: float = 60,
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
        devices
            "all", or a list of JAX devices, to share each minibatch between them.
        checkpoint_dir, checkpoint_seconds
            Keep a checkpoint in this folder, that often. The same call resumes from it.
        """
        plan = Plan(
            max_epochs, batch_size, train_size, early_stopping, early_stopping_patience, optimizer,
            n_epochs_kl_warmup, n_steps_kl_warmup, penalties, enable_progress_bar, devices,
            checkpoint_dir, checkpoint_seconds,
        )  # fmt: skip
        data, config = self._training_data(), self.vae.config
        rows = mapping.query_rows(config, data) if config.earlier_levels else np.arange(len(data))
        if not len(rows):
            if self._query_adds_levels:
                raise ValueError(
                    "Only the model's query can train, and these data hold none of it."
                )
            logger.warning("The reference has all of the query's batches, so nothing is trained.")
            return
        start, earlier = self._variables or self._start, self._records
        folder = None if checkpoint_dir is None else Path(checkpoint_dir).expanduser().resolve()
        if folder is not None and self._unfinished and self._unfinished[0] == folder:
            _, start, earlier = self._unfinished
        self._unfinished = (folder, start, earlier)
        try:
            for variables, records in loop.run(
                self.vae, start, data, rows, plan, self.seed, len(earlier)
            ):
                self._variables, self._records = variables, earlier + records
                self._batches_checked = True
            self._unfinished = None
            if not config.earlier_levels and is_long_run(len(self._records), len(rows)):
                self.schema = replace(self.schema, long_trained=True)
        except KeyboardInterrupt:
            kept = "The model so far is kept" if self.is_trained else "The model is still untrained"
            logger.warning(
                "Training was interrupted after %d epoch(s). %s.", len(self._records), kept
            )

    def _training_data(self) -> Dataset:
        if self._data is None:
            raise ValueError("The model has no data to train on. Open it with load(folder, adata).")
        return self._data

    def _evaluator(
        self,
        adata: Data | None = None,
        indices: Any = None,
        trained: bool = True,
        check_batches: bool = True,
    ) -> Evaluator:
        """The model and the cells of a call.

        A measure of fit is right for any cells, so it has no need to `check_batches`.
        """
        variables = self.variables if trained else {}
        data = self._dataset(adata)
        rows = cell_positions(indices, data.names)
        if not len(rows):
            raise ValueError("indices is empty: it picks no cell.")
        evaluator, unadapted = Evaluator(self.vae, variables, data, rows), rows[:0]
        if trained and self.vae.config.earlier_levels and not self._records:
            unadapted = mapping.query_rows(self.vae.config, data)
        if self._awaits_query_training and np.isin(rows, unadapted).any():
            raise RuntimeError(
                "The query's weights are not trained yet, so its batch effect would pass for "
                "biology. Call train() first; or, to go without, set model.is_trained = True."
            )
        if trained and check_batches and not (data is self._data and self._batches_checked):
            self._require_named_batches(evaluator, unadapted)
        return evaluator

    def _require_named_batches(self, evaluator: Evaluator, excused: np.ndarray) -> None:
        """Raise if counts show that cells are not from the batch that they would be taken as."""
        data, own = evaluator.data, self._data
        rows = np.setdiff1d(np.arange(len(data)) if data is own else evaluator.rows, excused)
        if own is not None and self._batches_checked:
            rows = rows[~np.isin(data.facts.checksum[rows], own.facts.checksum)]
        departure.require_named_batches(evaluator.on(rows), self.schema)
        self._batches_checked |= data is own

    def _encode(self, source: Source, shared: bool = False) -> Dataset:
        return self._in_batches(self.schema.encode(source, shared), source)

    def _in_batches(self, data: Dataset, source: Source, earlier: Any = None) -> Dataset:
        evaluator = Evaluator(self.vae, self._variables or {}, data, np.arange(len(data)))
        batch = likeliest_batches(evaluator, self.schema, source.obs, earlier)
        return self.schema.in_batches(data, batch)

    def _dataset(self, adata: Data | None) -> Dataset:
        if self._data is None or (adata is not None and adata is not self.adata):
            if adata is None:
                raise ValueError(
                    "The model was loaded without data. Pass adata, here or to load()."
                )
            return self._encode(as_source(adata))
        same_cells = self.adata.obs_names.equals(self._data.names)
        if adata is None:
            if not same_cells:
                raise ValueError(
                    "The cells of adata changed after the model was made. "
                    "Pass adata to use those it has now."
                )
            return self._data
        try:
            data = self.schema.encode(self.adata, may_lack=same_cells)
        except ValueError as error:
            raise ValueError(
                f"adata changed after the model was made; leave it out to use the original. {error}"
            ) from error
        if same_cells and not np.array_equal(data.facts.checksum, self._data.facts.checksum):
            raise ValueError(
                "The counts in adata changed after the model was made. Leave adata out to use the "
                "original counts, or pass adata.copy() if the new ones are meant."
            )
        return self._in_batches(
            data, self.adata, self._data.covariates.batch if same_cells else None
        )

    @suggesting_keywords
    def save(self, dir_path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write the model, without its data, into a folder. Other files there are never touched."""
        saved_model.save(Path(dir_path).expanduser(), self.contents, overwrite)

    @classmethod
    @suggesting_keywords
    def load(
        cls,
        dir_path: str | PathLike[str],
        adata: Data | None = None,
        *,
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        prior: nn.Module | None = None,
        likelihood: Callable[..., Any] | None = None,
    ) -> Self:
        """Open a model that jaxscvi or scvi-tools saved. No code in the folder is run.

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
        return cls.from_contents(saved_model.load(Path(dir_path).expanduser(), parts), adata)

    @classmethod
    @suggesting_keywords
    def load_query_data(
        cls, adata: Data, reference_model: "State | str | PathLike[str]", seed: int | None = None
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
        reference = (
            reference_model if isinstance(reference_model, State) else cls.load(reference_model)
        )
        contents, source = reference.contents, as_source(adata)
        mapping.mark(contents.schema, source)
        schema, encoded = mapping.encode_query(contents, source)
        contents = mapping.extend(contents, schema, encoded)
        return cls.from_contents(
            contents if seed is None else contents._replace(seed=seed), source, encoded
        )
