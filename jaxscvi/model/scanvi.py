"""`SCANVI`: `SCVI` with cell types."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
import pandas as pd

from jaxscvi import core
from jaxscvi.core.config import classifier_of
from jaxscvi.core.parts.label_prior import label_statistics
from jaxscvi.core.statistics import sums_by_label
from jaxscvi.data.columns import label_of
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.fields import RECORDED, Fields
from jaxscvi.data.files import Data, Source
from jaxscvi.data.labels import given_labels, label_codes, learn_labels
from jaxscvi.evaluate import novelty
from jaxscvi.evaluate.evaluator import Evaluator
from jaxscvi.model.arguments import checking_arguments, passing_on_to
from jaxscvi.model.attached import Attached
from jaxscvi.model.base import BaseModel
from jaxscvi.model.scvi import SCVI
from jaxscvi.saving.saved_model import Contents
from jaxscvi.support.messages import logger, some
from jaxscvi.support.settings import settings


@checking_arguments
class SCANVI(BaseModel):
    """scANVI (Xu et al. 2021): `SCVI` that also learns cell types, from some or all of the cells.

    Labels are read only to train. Every output treats cells as unlabelled, and a query's labels are
    not used unless you ask, so they can score its predictions.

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
    classifier_parameters
        A dict of its own "n_hidden", "n_layers" or "dropout_rate".
    **options
        Those of `SCVI`, but for `prior` and `n_components`: the labels give the prior.

    Examples
    --------
    Label the half of the cells whose type is missing:

    >>> import jaxscvi
    >>> adata = jaxscvi.datasets.simulate()
    >>> adata.obs["known"] = adata.obs.cell_type[:300]
    >>> model = jaxscvi.SCANVI(adata, labels_key="known", batch_key="batch")
    >>> model.train()
    >>> is_right = model.predict() == adata.obs.cell_type
    >>> print(is_right[300:].mean() > 0.95)
    True
    """

    kind = "SCANVI"

    @passing_on_to(SCVI.__init__)
    def __init__(
        self,
        adata: Data,
        *,
        labels_key: str | None = RECORDED,
        unlabeled_category: Any = RECORDED,
        linear_classifier: bool = False,
        classifier_parameters: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if options.get("n_components"):
            raise ValueError("SCANVI's labels give z its prior, so it takes no n_components.")
        unlabelled = SCVI(adata, labels_key=labels_key, **options)
        classifier = _classifier(linear_classifier, classifier_parameters)
        super().__init__(*_with_labels(unlabelled, None, unlabeled_category, classifier))

    @classmethod
    @passing_on_to(SCVI.setup_anndata)
    def setup_anndata(
        cls,
        adata: Source,
        labels_key: str,
        unlabeled_category: Any,
        layer: str | None = None,
        batch_key: str | None = None,
        **fields: Any,
    ) -> None:
        """Record the labels' column, the value for no label, and `SCVI.setup_anndata`'s fields."""
        fields["unlabeled_category"] = label_of(unlabeled_category)
        cls._record(adata, Fields(layer, batch_key, labels_key, **fields))

    @classmethod
    @passing_on_to(SCVI.__init__)
    def from_scvi_model(
        cls,
        scvi_model: SCVI,
        unlabeled_category: Any,
        labels_key: str | None = None,
        adata: Data | None = None,
        *,
        linear_classifier: bool = False,
        classifier_parameters: dict[str, Any] | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> Self:
        """Start from a trained `SCVI`, which is not changed. Call `train()` next.

        Parameters
        ----------
        unlabeled_category, labels_key, linear_classifier, classifier_parameters, seed
            As in the constructor. `labels_key` and `seed` are by default those of `scvi_model`.
        adata
            The data to train on, in place of those of `scvi_model`.
        **options
            Those of `SCVI`. As in scvi-tools, the trained model's stand, with a warning.
        """
        variables = scvi_model.contents.variables
        if scvi_model.kind != "SCVI" or scvi_model.vae.config.earlier_levels:
            raise ValueError("from_scvi_model takes an SCVI with no labels and no mapped query.")
        if adata is not None:
            scvi_model = SCVI.from_contents(scvi_model.contents, adata)
        config = scvi_model.vae.config
        if others := [name for name, x in options.items() if x != getattr(config, name, None)]:
            logger.warning("The trained SCVI fixes %s, so that is not used.", some(others))
        classifier = _classifier(linear_classifier, classifier_parameters)
        contents, own = _with_labels(scvi_model, labels_key, unlabeled_category, classifier)
        contents = contents._replace(seed=settings.seed_for(seed, contents.seed))
        model = cls.from_contents(contents, own.source, own.data)
        if variables is None:
            logger.warning("The SCVI is not trained, so the SCANVI starts from scratch.")
            return model
        statistics = {"labels": model._label_statistics()}
        model._variables = core.extend_variables(model.vae, model._key, variables, statistics)
        return model

    def _training_data(self) -> Dataset:
        data, own = super()._training_data(), self._require_data()
        if self.vae.config.earlier_levels and not self.vae.config.uses_query_labels:
            return data
        if own.labels is None:
            own.original()  # It raises if the cells of adata changed.
            own.labels = label_codes(own.source.obs, self.schema.fields, self.schema.labels)
        return replace(data, covariates=data.covariates._replace(label=own.labels))

    @property
    def n_labels(self) -> int:
        """The number of labels that it tells apart."""
        return len(self.schema.labels)

    @property
    def original_label_key(self) -> str | None:
        """The column of labels."""
        return self.schema.fields.labels_key

    @property
    def unlabeled_category_(self) -> str:
        """The value that stands for no label."""
        return self.schema.fields.unlabeled_category

    @property
    def labels_(self) -> np.ndarray:
        """The label that each cell of `adata` was given: shape (cells,)."""
        labels = given_labels(self._require_data().source.obs, self.schema.fields)
        return np.where(labels.isna(), self.unlabeled_category_, labels)

    @cached_property
    def _labeled_indices(self) -> np.ndarray:
        """Private in scvi-tools too, as is the next, but scArches' tutorials print both."""
        label = self._training_data().covariates.label
        return np.flatnonzero([] if label is None else label >= 0)

    @cached_property
    def _unlabeled_indices(self) -> np.ndarray:
        return np.setdiff1d(np.arange(self.adata.n_obs), self._labeled_indices)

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
        # Other likelihoods may give a zero no probability.
        if self.vae.likelihood is None and self.vae.config.gene_likelihood != "normal":
            limit = novelty.limit_of(reference, self._key)
            self.schema = replace(self.schema, novelty_limit=limit)

    def predict(
        self,
        adata: Data | None = None,
        indices: Any = None,
        soft: bool = False,
        *,
        use_posterior_mean: bool = True,
    ) -> np.ndarray | pd.DataFrame:
        """Label each cell with one of the reference's types. `get_novelty` finds those it lacks.

        A cell with no counts gets the unlabelled category, and equal probabilities.

        Parameters
        ----------
        soft
            Give every label's probability.
        use_posterior_mean
            False labels one draw of each cell's `z`, by the classifier alone.

        Returns
        -------
        Labels of shape (cells,), or a DataFrame of shape (cells, labels).
        """
        evaluator = self._for_outputs(adata, indices)
        if not use_posterior_mean:
            z, library = evaluator.collect(core.sample_posterior, self._key)
            evaluator = evaluator.encoded(jax.device_get(core.Posterior.at(z, library)))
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


def _classifier(linear_classifier: bool, parameters: dict[str, Any] | None) -> dict[str, Any]:
    parameters = dict(parameters or {})
    if not parameters.pop("logits", True):
        raise ValueError('"logits": False repeats a fault of scvi-tools 1.0. Leave it out.')
    return classifier_of(linear_classifier, parameters)


def _with_labels(
    scvi: BaseModel, labels_key: str | None, unlabelled: Any, classifier: dict[str, Any]
) -> tuple[Contents, Attached]:
    """The contents of an untrained scANVI like `scvi`, and its data with their labels."""
    fields, source, data = scvi.schema.fields, scvi.adata, scvi._require_data().original()
    unlabelled = fields.unlabeled_category if unlabelled is RECORDED else label_of(unlabelled)
    labels_key = labels_key or fields.labels_key
    fields = replace(fields, labels_key=labels_key, unlabeled_category=unlabelled)
    labels = learn_labels(source.obs, fields)
    config = replace(scvi.vae.config, n_components=0, n_labels=len(labels), **classifier)
    schema, vae = replace(scvi.schema, fields=fields, labels=labels), scvi.vae.clone(config=config)
    attached = Attached(source, data, True, label_codes(source.obs, fields, labels))
    return Contents("SCANVI", schema, vae, None, [], scvi.seed), attached
