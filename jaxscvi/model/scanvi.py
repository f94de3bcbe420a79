"""`SCANVI`: `SCVI` with cell types."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxscvi import core
from jaxscvi.core.parts.label_prior import label_statistics
from jaxscvi.core.statistics import sums_by_label
from jaxscvi.data.columns import label_of
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.fields import RECORDED, Fields
from jaxscvi.data.files import Data, Source
from jaxscvi.data.labels import label_codes, learn_labels
from jaxscvi.evaluate import novelty
from jaxscvi.evaluate.evaluator import Evaluator
from jaxscvi.model.attached import Attached
from jaxscvi.model.base import BaseModel
from jaxscvi.model.scvi import SCVI
from jaxscvi.saving.saved_model import Contents
from jaxscvi.support.messages import checking_arguments, logger


@partial(checking_arguments, passes_on_to=SCVI)
class SCANVI(BaseModel):
    """scANVI (Xu et al. 2021): `SCVI` that also learns cell types, from some or all of the cells.

    Labels are read only to train a reference. Every output treats cells as unlabelled, and a
    query's labels are never used, so they can score its predictions.

    Parameters
    ----------
    adata
        As for `SCVI`.
    labels_key
        The column of ``adata.obs`` with the cell types.
    unlabeled_category
        The value that stands for no label, by default "Unknown". A missing value does too.
    linear_classifier
        Whether the classifier goes without hidden layers.
    **options
        Those of `SCVI`, but for `prior` and `n_components`: the labels give the prior.
    """

    kind = "SCANVI"

    def __init__(
        self,
        adata: Data,
        *,
        labels_key: str | None = RECORDED,
        unlabeled_category: Any = RECORDED,
        linear_classifier: bool = False,
        **options: Any,
    ) -> None:
        if options.get("n_components"):
            raise ValueError("SCANVI's labels give z its prior, so it takes no n_components.")
        unlabelled = SCVI(adata, labels_key=labels_key, **options)
        super().__init__(*_with_labels(unlabelled, None, unlabeled_category, linear_classifier))

    @classmethod
    def setup_anndata(
        cls, adata: Source, labels_key: str, unlabeled_category: Any, **fields: Any
    ) -> None:
        """Record the labels' column, the value for no label, and `SCVI.setup_anndata`'s fields."""
        unlabelled = label_of(unlabeled_category)
        cls._record(adata, Fields(labels_key=labels_key, unlabeled_category=unlabelled, **fields))

    @classmethod
    def from_scvi_model(
        cls,
        scvi_model: SCVI,
        unlabeled_category: Any,
        labels_key: str | None = None,
        adata: Data | None = None,
        *,
        linear_classifier: bool = False,
    ) -> Self:
        """Start from a trained `SCVI`, which is not changed. Call `train()` next.

        Parameters
        ----------
        unlabeled_category, labels_key, linear_classifier
            As in the constructor. `labels_key` is by default that of `scvi_model`.
        adata
            The data to train on, in place of those of `scvi_model`.
        """
        variables = scvi_model.variables
        if scvi_model.kind != "SCVI" or scvi_model.vae.config.earlier_levels:
            raise ValueError("from_scvi_model takes an SCVI with no labels and no mapped query.")
        if adata is not None:
            scvi_model = SCVI.from_contents(scvi_model.contents, adata)
        contents, own = _with_labels(scvi_model, labels_key, unlabeled_category, linear_classifier)
        model = cls.from_contents(contents, own.source, own.data)
        statistics = {"labels": model._label_statistics()}
        model._variables = core.extend_variables(model.vae, model._key, variables, statistics)
        return model

    def _training_data(self) -> Dataset:
        data, own = super()._training_data(), self._require_data()
        if self.vae.config.earlier_levels:
            return data
        if own.labels is None:
            own.original()  # It raises if the cells of adata changed.
            own.labels = label_codes(own.source.obs, self.schema.fields, self.schema.labels)
        return replace(data, covariates=data.covariates._replace(label=own.labels))

    def _label_statistics(self) -> dict[str, Any]:
        data, n_labels = self._training_data(), self.vae.config.n_labels
        label, sums = data.covariates.label, np.zeros((n_labels, self.vae.config.n_genes))
        for place, counts in data.blocks(np.arange(len(data))):
            sums += sums_by_label(n_labels, label[place], counts)
        return label_statistics(label, sums)

    def _record_fit(self, reference: Evaluator) -> None:
        super()._record_fit(reference)
        # The run may have been on other cells or labels than those that naive Bayes counted.
        statistics, found = self.variables["statistics"], self._label_statistics()
        labels = statistics["labels"] | {name: found[name] for name in ("profiles", "sizes")}
        self._variables = self.variables | {"statistics": statistics | {"labels": labels}}
        if self.vae.likelihood is None:  # The user's own may give a zero no probability.
            limit = novelty.limit_of(reference, self._key)
            self.schema = replace(self.schema, novelty_limit=limit)

    def predict(
        self, adata: Data | None = None, indices: Any = None, soft: bool = False
    ) -> np.ndarray | pd.DataFrame:
        """Label each cell with one of the reference's types. `get_novelty` finds those it lacks.

        A cell with no counts gets the unlabelled category, and equal probabilities.

        Parameters
        ----------
        soft
            Give every label's probability.

        Returns
        -------
        Labels of shape (cells,), or a DataFrame of shape (cells, labels).
        """
        evaluator = self._for_outputs(adata, indices)
        probabilities, labels = evaluator.collect(core.label_probabilities), self.schema.labels
        empty = evaluator.totals == 0
        if empty.any():
            logger.warning("%d cell(s) have no counts, so they get no label.", empty.sum())
        probabilities[empty] = 1 / len(labels)
        if soft:
            return pd.DataFrame(probabilities, evaluator.names, labels)
        predicted = np.array(labels, object)[probabilities.argmax(axis=1)]
        predicted[empty] = self.schema.fields.unlabeled_category
        return predicted


def _with_labels(
    scvi: BaseModel, labels_key: str | None, unlabelled: Any, linear_classifier: bool
) -> tuple[Contents, Attached]:
    """The contents of an untrained scANVI like `scvi`, and its data with their labels."""
    fields, source, data = scvi.schema.fields, scvi.adata, scvi._require_data().original()
    unlabelled = fields.unlabeled_category if unlabelled is RECORDED else label_of(unlabelled)
    labels_key = labels_key or fields.labels_key
    fields = replace(fields, labels_key=labels_key, unlabeled_category=unlabelled)
    labels = learn_labels(source.obs, fields)
    label_prior: dict[str, Any] = {"n_labels": len(labels), "linear_classifier": linear_classifier}
    config = replace(scvi.vae.config, n_components=0, **label_prior)
    schema, vae = replace(scvi.schema, fields=fields, labels=labels), scvi.vae.clone(config=config)
    attached = Attached(source, data, True, label_codes(source.obs, fields, labels))
    return Contents("SCANVI", schema, vae, None, [], scvi.seed), attached
