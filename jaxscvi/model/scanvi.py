"""`SCANVI`: `SCVI` with cell types."""

import logging
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxscvi import core
from jaxscvi.core.labels import label_statistics
from jaxscvi.data.columns import label_of
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.fields import RECORDED, Fields
from jaxscvi.data.files import Data, Source
from jaxscvi.data.labels import label_codes, learn_labels
from jaxscvi.model.scvi import SCVI
from jaxscvi.support.messages import suggesting_keywords

logger = logging.getLogger("jaxscvi")


class SCANVI(SCVI):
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
        Those of `SCVI`, but for `prior`.
    """

    has_labels = True
    _label: np.ndarray | None = None  # Copied like the counts, so that later edits cannot reach it.

    def __init__(
        self,
        adata: Data,
        *,
        labels_key: str | None = RECORDED,
        unlabeled_category: Any = RECORDED,
        linear_classifier: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(adata, labels_key=labels_key, **options)
        self._add_labels(None, unlabeled_category, linear_classifier)

    @classmethod
    def setup_anndata(  # type: ignore[override]
        cls, adata: Source, labels_key: str, unlabeled_category: Any, **fields: Any
    ) -> None:
        """Record the labels' column, the value for no label, and `SCVI.setup_anndata`'s fields."""
        SCVI.setup_anndata(adata, labels_key=labels_key, **fields)
        Fields.recorded_in(adata, unlabeled_category=label_of(unlabeled_category)).record_in(adata)

    @classmethod
    @suggesting_keywords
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
        if scvi_model.has_labels or scvi_model.vae.config.earlier_levels:
            raise ValueError("from_scvi_model takes an SCVI with no labels and no mapped query.")
        model = cls.__new__(cls)
        contents = scvi_model.contents._replace(variables=None, history=[])
        if adata is None:
            model._set(contents, scvi_model.adata, scvi_model._dataset(None))
        else:
            model._set(contents, adata)
        model._add_labels(labels_key, unlabeled_category, linear_classifier)
        label = model._training_data().covariates.label
        statistics = {"labels": label_statistics(model.vae.config.n_labels, label)}
        model._start = core.extend_variables(model.vae, model._key, variables, statistics)
        return model

    def _add_labels(self, labels_key: str | None, unlabelled: Any, linear_classifier: bool) -> None:
        if self.vae.prior is not None:
            raise ValueError("scANVI has a prior of its own, so it cannot take another.")
        fields = replace(self.schema.fields, labels_key=labels_key or self.schema.fields.labels_key)
        if unlabelled is not RECORDED:
            fields.unlabeled_category = label_of(unlabelled)
        labels = learn_labels(self.adata.obs, fields)
        self.schema = replace(self.schema, fields=fields, labels=labels)
        config = replace(self.vae.config, n_labels=len(labels), linear_classifier=linear_classifier)
        self.vae = self.vae.clone(config=config)
        self._label = label_codes(self.adata.obs, fields, labels)

    def _attach(self, adata: Data | None, encoded: Dataset | None = None) -> None:
        super()._attach(adata, encoded)
        self._label = None

    def _training_data(self) -> Dataset:
        data = super()._training_data()
        if self.vae.config.earlier_levels:
            return data
        if self._label is None:
            self._dataset(None)  # Raises if the cells of adata changed.
            self._label = label_codes(self.adata.obs, self.schema.fields, self.schema.labels)
        return replace(data, covariates=data.covariates._replace(label=self._label))

    @suggesting_keywords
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
        evaluator = self._evaluator(adata, indices)
        probabilities, labels = evaluator.collect(core.label_probabilities), self.schema.labels
        empty = evaluator.data.totals[evaluator.rows] == 0
        if empty.any():
            logger.warning("%d cell(s) have no counts, so they get no label.", empty.sum())
        probabilities[empty] = 1 / len(labels)
        if soft:
            return pd.DataFrame(probabilities, evaluator.data.names[evaluator.rows], labels)
        predicted = np.array(labels, object)[probabilities.argmax(axis=1)]
        predicted[empty] = self.schema.fields.unlabeled_category
        return predicted
