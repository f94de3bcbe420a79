"""`SOLO`: finding doublets with a trained model."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit

from jaxscvi.data.columns import read_labels
from jaxscvi.external import classifier, droplets
from jaxscvi.model.arguments import checking_arguments
from jaxscvi.model.base import BaseModel
from jaxscvi.saving import manifest
from jaxscvi.support.messages import require_between, require_whole

LEAST_CELLS, _DOUBLETS = 200, (12_000, 200_000)


@dataclass(eq=False, repr=False)
@checking_arguments
class SOLO:
    """Solo (Bernstein et al. 2020): a classifier tells single cells from sums of two.

    Make one with `from_scvi_model`. Once it is trained, `rates` has each lane's share of doublets.

    Examples
    --------
    >>> import jaxscvi
    >>> model = jaxscvi.SCVI(jaxscvi.datasets.simulate(), batch_key="batch")
    >>> model.train()
    >>> solo = jaxscvi.external.SOLO.from_scvi_model(model)
    >>> solo.train()
    >>> list(solo.predict().columns)
    ['doublet', 'singlet']
    """

    _names: pd.Index
    _has_counts: np.ndarray
    _lanes: list[str]
    _droplets: Any = None
    _key: Any = None
    _log_odds: Any = None
    rates: pd.Series | None = None
    _device = None

    @classmethod
    def from_scvi_model(
        cls,
        scvi_model: BaseModel,
        adata: Any = None,
        restrict_to_batch: Any = None,
        doublet_ratio: float | None = None,
        *,
        lane_key: str | None = None,
    ) -> Self:
        """Simulate doublets within each lane, from the cells of `adata` or else of the model.

        Parameters
        ----------
        restrict_to_batch
            Use only the cells of this batch, or of a list of them.
        doublet_ratio
            The doublets to simulate for each cell. By default 2, but 12,000 to 200,000 in all.
        lane_key
            The column of lanes, if those are not the batches, as when donors were pooled.
        """
        if not isinstance(scvi_model, BaseModel):
            raise TypeError(f"SOLO starts from a trained SCVI, not {type(scvi_model).__name__}.")
        cells, batches = scvi_model._for_outputs(adata), scvi_model._batches(restrict_to_batch)
        cells.data.require_counts("SOLO")
        lanes = pd.Categorical.from_codes(cells.covariates.batch, scvi_model.schema.batches)
        if lane_key is not None:
            lanes = read_labels(scvi_model._source(adata).obs, lane_key)
        if batches is not None:
            cells = cells.on(cells.rows[np.isin(cells.covariates.batch, batches)])
        names, has_counts = cells.names, cells.totals > 0
        cells = cells.on(cells.rows[has_counts])
        lanes = lanes[cells.rows].remove_unused_categories()
        if (n_paired := lanes.value_counts().loc[lambda n: n > 1].sum()) < LEAST_CELLS:
            raise ValueError(
                f"SOLO needs {LEAST_CELLS} cells that share a lane with another, and has "
                f"{n_paired}. A small lane works if it comes with the others."
            )
        n_doublets = np.clip(2 * len(lanes), *_DOUBLETS)
        if doublet_ratio is not None:
            require_between("doublet_ratio", doublet_ratio, 0.1, 100, "[]")
            n_doublets = round(doublet_ratio * len(lanes))
        found = droplets.simulate(cells, lanes.codes.astype(np.int32), n_doublets, scvi_model._key)
        return cls(names, has_counts, list(lanes.categories), found, scvi_model._key)

    def train(self, max_epochs: int = 400) -> None:
        """Fit the classifier, for at most `max_epochs`. It needs no early stopping."""
        require_whole("max_epochs", max_epochs)
        if self._droplets is None:
            raise ValueError("A saved SOLO holds only its results. To train, use from_scvi_model.")
        steps_per_epoch = 1 + len(self._droplets.lane) // classifier.MINIBATCH
        n_steps = min(max_epochs * steps_per_epoch, np.clip(8 * steps_per_epoch, 1000, 5000))
        self._log_odds, rates = classifier.log_odds(self._droplets, n_steps, self._key)
        self.rates = pd.Series(rates, self._lanes)

    @property
    def is_trained(self) -> bool:
        """Whether it can `predict`."""
        return self._log_odds is not None

    def predict(
        self,
        soft: bool = True,
        include_simulated_doublets: bool = False,
        return_logits: bool = False,
    ) -> pd.DataFrame | pd.Series:
        """Each cell's probability of being a "doublet" and a "singlet", at its lane's own rate.

        ``soft=False`` gives the likelier of the two, and `return_logits` their logits. The
        simulated doublets can follow the cells. A cell with no counts is a singlet.
        """
        if not self.is_trained:
            raise RuntimeError("This SOLO is not trained. Call train() first.")
        n_simulated = len(self._log_odds) - self._has_counts.sum()
        odds = np.full(len(self._names) + n_simulated, -30.0)
        odds[np.pad(self._has_counts, (0, n_simulated), constant_values=True)] = self._log_odds
        names = self._names.append(pd.Index(range(n_simulated)).map("sim_doublet_{}".format))
        table = pd.DataFrame({"doublet": odds, "singlet": -odds}, names)
        table = table if include_simulated_doublets else table.iloc[: len(self._names)]
        return table.idxmax(axis=1) if not soft else table / 2 if return_logits else expit(table)

    def save(self, dir_path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write what `predict` needs into a folder."""
        self.predict()  # It raises if there is nothing to save.
        description = {"model": "SOLO", "cells": list(self._names), "rates": dict(self.rates)}  # type: ignore[arg-type]
        arrays = {"log_odds": self._log_odds, "has_counts": self._has_counts}
        manifest.write(Path(dir_path).expanduser(), description, arrays, overwrite)

    @classmethod
    def load(cls, dir_path: str | PathLike[str]) -> Self:
        """Open what `save` wrote."""
        saved, arrays = manifest.read(Path(dir_path).expanduser())
        if saved["model"] != "SOLO":
            raise ValueError(f"SOLO cannot open this {saved['model']} model.")
        names, rates = pd.Index(saved["cells"]), pd.Series(saved["rates"])
        return cls(
            names, arrays["has_counts"], list(rates.index), None, None, arrays["log_odds"], rates
        )
