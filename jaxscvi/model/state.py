"""What a model holds, and the cells that a call runs it on."""

from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from jaxscvi import core
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.fields import Fields
from jaxscvi.data.files import Data, Source
from jaxscvi.data.schema import Schema
from jaxscvi.data.select import cell_positions
from jaxscvi.evaluate.evaluator import Evaluator
from jaxscvi.model.arguments import checking_arguments
from jaxscvi.model.attached import Attached, encode, encode_few
from jaxscvi.query import departure, mapping
from jaxscvi.saving.saved_model import Contents
from jaxscvi.support import device as devices
from jaxscvi.support.messages import require_whole


class Stage(Enum):
    """What a model can do. Training, or assigning `variables`, makes it `TRAINED`."""

    NEW = auto()  # It gives no outputs. Any weights are only where training will start.
    NEW_QUERY = auto()  # It gives outputs for the reference's batches alone.
    TRAINED = auto()


@checking_arguments
class State:
    """A model's `contents`, with the data that are attached to it. Subclasses make the contents."""

    kind: ClassVar[str]  # Its name in a saved model.
    _device: Any = None  # Where its methods run, if not on JAX's default device.

    def __init__(self, contents: Contents, attached: Attached | None) -> None:
        require_whole("seed", contents.seed, 0)
        _, self.schema, self.vae, self._variables, self._history, self.seed, self._split = contents
        self._attached = attached
        is_new_query = self.vae.config.query_adds_levels and not self._history
        is_new_query &= not self.schema.used_untrained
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
            found, lacks_labels = contents.kind, (contents.kind, cls.kind) == ("SCVI", "SCANVI")
            hint = ", and SCANVI.from_scvi_model to add labels" if lacks_labels else ""
            raise ValueError(f"{cls.__name__} cannot open this {found} model. Use {found}{hint}.")
        model = cls.__new__(cls)
        State.__init__(model, contents, None)
        if encoded is None:
            model.adata = adata
        else:
            model._attached = Attached(model._source(adata), encoded, batches_checked=True)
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
        learned = (self._variables, self._history)
        return Contents(self.kind, self.schema, self.vae, *learned, self.seed, self._split)

    @property
    def adata(self) -> Any:
        """The data that methods use by default. Assign to it to check and use others."""
        source = self._attached and self._attached.source
        return getattr(source, "mudata", source) if self.schema.proteins else source

    @adata.setter
    def adata(self, adata: Data | None) -> None:
        attached = None
        if adata is not None:
            data = encode(self.contents, source := self._source(adata), shared=True)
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
        self._stage, self.schema = Stage.TRAINED, replace(self.schema, used_untrained=True)

    is_trained_ = is_trained

    @property
    def device(self) -> Any:
        """The JAX device that the model's methods run on."""
        return self._device or devices.current()

    def to_device(self, device: Any) -> None:
        """Run on a JAX device, or on one named as in torch: "cpu", "cuda:1", or a number."""
        accelerator, _, number = str(device).partition(":")
        if isinstance(device, str):
            self._placed(accelerator, int(number) if number.isdigit() else "auto")
        else:
            self._placed("auto", device)

    def _placed(self, accelerator: str, device: Any) -> Self:
        """The model, on one `device` of that `accelerator`."""
        chosen = devices.chosen(accelerator, device if device in ("auto", None) else [device])
        if chosen is not None and not isinstance(chosen[0], type(self.device)):
            raise TypeError(f'device must be one of jax.devices(), or named as "cpu": {device!r}.')
        self._device = self._device if chosen is None else chosen[0]
        return self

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
        self._forget_earlier_weights()

    def _forget_earlier_weights(self) -> None:
        self.schema = replace(self.schema, novelty_limit=None, as_imported=False)

    def _require_weights(self) -> None:
        if self._stage is Stage.NEW:
            raise RuntimeError(f"This {type(self).__name__} is not trained. Call train() first.")

    def __repr__(self) -> str:
        config = self.vae.config
        status = f"trained for {len(self._history)} epochs" if self._history else "trained"
        cells = f"{len(self._attached.data):,} cells" if self._attached else "no data attached"
        cells += f", {config.n_proteins} proteins" if config.n_proteins else ""
        return (
            f"{type(self).__name__} ({status if self.is_trained else 'not trained'})\n"
            f"  data:    {cells}, {config.n_genes:,} genes, {config.n_batches} batch(es)\n"
            f"  network: n_latent={config.n_latent}, n_hidden={config.n_hidden}, "
            f"n_layers={config.n_layers}\n"
            f"  counts:  {config.gene_likelihood}, dispersion by {config.dispersion}, "
            f"library {config.library}"
        )

    @property
    def summary_string(self) -> str:
        """What printing the model shows."""
        return repr(self)

    def _require_data(self) -> Attached:
        if self._attached is None:
            name = type(self).__name__
            raise ValueError(f"This {name} has no data. Pass adata to load(), or to each output.")
        self._attached.source = self._source(None)  # That of a MuData is made anew, to follow it.
        return self._attached

    def _training_data(self) -> Dataset:
        self._require_data().data.require_counts("Training")
        return self._require_data().data

    def _source(self, adata: Data | None) -> Source:
        """The data of a call, by default the model's own."""
        data: Any = self.adata if adata is None else adata
        return data if data is None else self.schema.source_of(data)

    def _select(self, adata: Data | None, indices: Any = None) -> Evaluator:
        """The model, trained or not, on the cells of a call."""
        if few := encode_few(self.contents, adata, indices, self._attached):
            return Evaluator(self.vae, self._variables or {}, *few)
        if adata is None:
            data = self._require_data().original()
        elif adata is self.adata:
            data = self._require_data().current(self.contents)
        else:
            data = encode(self.contents, self._source(adata))
        if not len(rows := cell_positions(indices, data.names)):
            raise ValueError(
                "indices is empty: it picks no cell. If it is validation_indices or test_indices, "
                "hold cells out with train_size and validation_size."
            )
        return Evaluator(self.vae, self._variables or {}, data, rows)

    def _trained_on(self, adata: Data | None, indices: Any) -> Evaluator:
        """As `_select`, for a model whose weights for those cells are trained."""
        self._require_weights()
        evaluator = self._select(adata, indices)
        if not self.is_trained and np.isin(evaluator.rows, self._untrained_rows(evaluator)).any():
            raise RuntimeError(
                "The query's weights are not trained yet, so its batch effect would pass for "
                "biology. Call train() first; or, to go without, set model.is_trained = True."
            )
        return evaluator

    def _for_scores(self, adata: Data | None, indices: Any = None) -> Evaluator:
        """Cells with counts to score. Those of a strange batch simply get a poor score."""
        evaluator = self._trained_on(adata, indices)
        evaluator.data.require_counts("Scoring cells")
        return evaluator

    def _for_outputs(self, adata: Data | None, indices: Any = None) -> Evaluator:
        """As `_trained_on`, but refuse cells whose counts show them to be of a strange batch."""
        evaluator, own = self._trained_on(adata, indices), self._attached
        data, rows = evaluator.data, evaluator.rows
        if data.is_minified or (own and own.batches_checked and data is own.data):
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
        if self._history or not self.vae.config.earlier_levels:
            return evaluator.rows[:0]
        return mapping.query_rows(self.vae.config, evaluator.data)

    @property
    def _key(self) -> np.ndarray:
        return np.random.SeedSequence(self.seed).generate_state(2)
