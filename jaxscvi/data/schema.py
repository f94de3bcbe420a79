"""What a model knows of its data: the genes, every label, and how to encode more."""

import logging
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse import csr_array

from jaxscvi.core import Cells
from jaxscvi.data.columns import column, label_of, read_labels, read_numbers, refuse_cells
from jaxscvi.data.counts import pick_columns, read_counts
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.fields import Fields, as_list
from jaxscvi.data.files import Files, Source
from jaxscvi.data.select import match_genes
from jaxscvi.data.stream import StreamedCounts
from jaxscvi.messages import require_choice, some

MAX_LEVELS = 10_000
# The column that tells queries from a reference that had no batch column. Blank is the reference.
QUERY_KEY, REFERENCE = "jaxscvi_batch", "reference"
logger = logging.getLogger("jaxscvi")


@dataclass
class Schema:
    """Encodes any AnnData the way the training data were encoded.

    Attributes
    ----------
    levels
        The labels of the batches and of each categorical covariate, in the order of their codes.
    moments
        The mean and standard deviation of each continuous covariate in the training data.
    labels
        scANVI's cell types, in the order of their codes.
    padded_genes
        For each batch of a query that lacked some of the genes, those genes. They count as zeros.
    marked_queries
        For each query that was marked in `QUERY_KEY`, hashes of its cells' names and counts. A file
        cannot keep the mark, so it is known by these.
    """

    fields: Fields
    genes: list[str]
    levels: dict[str, list[str]]
    moments: dict[str, list[float]]
    labels: list[str] = field(default_factory=list)
    padded_genes: dict[str, list[str]] = field(default_factory=dict)
    marked_queries: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def learn(cls, adata: Source, fields: Fields) -> Self:
        """Take the genes, labels and scales from the training data."""
        _require_cells_and_genes(adata.n_obs, len(adata.var_names))
        for name in (fields.labels_key, fields.batch_key):
            if name is not None:
                column(adata.obs, name)
        levels, moments = {}, {}
        for key in (*as_list(fields.batch_key), *fields.categorical_covariate_keys):
            levels[key] = list(read_labels(adata.obs, key).categories)
            if len(levels[key]) > MAX_LEVELS or len(levels[key]) == adata.n_obs > 20:
                raise ValueError(
                    f"adata.obs[{key!r}] has {len(levels[key]):,} different values in "
                    f"{adata.n_obs:,} cells. A batch or category needs cells that share it, and at "
                    f"most {MAX_LEVELS:,} values. Give a measurement in continuous_covariate_keys."
                )
        for key in fields.continuous_covariate_keys:
            numbers = read_numbers(adata.obs, key)
            moments[key] = [float(numbers.mean()), float(numbers.std()) if np.ptp(numbers) else 1.0]
        return cls(fields, [str(gene) for gene in adata.var_names], levels, moments)

    def adopt_encoding(self, obs: pd.DataFrame, cells: Cells) -> None:
        """Take the codes and scales that somebody else gave these same cells."""
        fields = self.fields
        coded = (
            []
            if fields.batch_key is None or cells.batch is None
            else [(fields.batch_key, cells.batch)]
        )
        coded += [
            (key, cells.categorical[:, i])
            for i, key in enumerate(fields.categorical_covariate_keys)
        ]
        for key, codes in coded:
            pairs = sorted(set(zip(np.asarray(codes).tolist(), read_labels(obs, key), strict=True)))
            if [code for code, _ in pairs] != list(range(len(self.levels[key]))):
                raise ValueError(f"The codes in cells do not match adata.obs[{key!r}] one to one.")
            self.levels[key] = [label for _, label in pairs]
        for i, key in enumerate(fields.continuous_covariate_keys):
            given, numbers = np.asarray(cells.continuous[:, i], float), read_numbers(obs, key)
            scale = float(numbers.std() / given.std()) if np.ptp(given) else 1.0
            self.moments[key] = [float(numbers.mean() - scale * given.mean()), scale]
            if not np.allclose((numbers - self.moments[key][0]) / scale, given, atol=1e-3):
                raise ValueError(
                    f"cells.continuous[:, {i}] is not adata.obs[{key!r}], shifted and scaled."
                )

    @property
    def batches(self) -> list[str]:
        """The batch labels, in the order of their codes."""
        return ["0"] if self.fields.batch_key is None else self.levels[self.fields.batch_key]

    @property
    def sizes(self) -> dict[str, Any]:
        """The fields of `Config` that follow from the data."""
        return {
            "n_genes": len(self.genes),
            "n_batches": len(self.batches),
            "n_categories": tuple(
                len(self.levels[k]) for k in self.fields.categorical_covariate_keys
            ),
            "n_continuous": len(self.fields.continuous_covariate_keys),
        }

    def batch_codes(self, batches: Any) -> tuple[int, ...]:
        """The codes of one batch label, or of a list of them."""
        labels = [
            label_of(b) for b in (batches if pd.api.types.is_list_like(batches) else [batches])
        ]
        for label in labels or [""]:
            require_choice("batch", label, self.batches)
        return tuple(map(self.batches.index, labels))

    def blank_cells(self, batch: np.ndarray, size_factor: float) -> Dataset:
        """Cells in these batches, with no counts, and other covariates at first level or mean."""
        n, sizes = len(batch), self.sizes
        categorical = np.zeros((n, len(sizes["n_categories"])), np.int32)
        continuous = np.zeros((n, sizes["n_continuous"]), np.float32)
        covariates = Cells(
            None, batch, categorical, continuous, np.full(n, size_factor, np.float32)
        )
        return Dataset(
            csr_array((n, len(self.genes)), dtype=np.float32),
            covariates,
            pd.RangeIndex(n).astype(str),
        )

    def describe(self, data: Dataset) -> pd.DataFrame:
        """The `obs` that `encode` would turn into the covariates of `data`."""
        fields, cells = self.fields, data.covariates
        obs = pd.DataFrame(index=data.names)
        for i, key in enumerate(fields.categorical_covariate_keys):
            obs[key] = pd.Categorical.from_codes(cells.categorical[:, i], self.levels[key])
        for i, key in enumerate(fields.continuous_covariate_keys):
            obs[key] = self.moments[key][0] + self.moments[key][1] * cells.continuous[:, i].astype(
                float
            )
        if fields.batch_key is not None:
            obs[fields.batch_key] = pd.Categorical.from_codes(cells.batch, self.batches)
        if fields.size_factor_key is not None:
            obs[fields.size_factor_key] = cells.size_factor
        return obs

    def encode(self, adata: Source, shared: bool = False) -> Dataset:
        """Check `adata`, and take its covariates and its counts in the model's order of genes.

        Counts in memory are copied. If `shared`, all processes divide the checking of files.
        """
        fields, obs = self.fields, adata.obs
        _require_cells_and_genes(adata.n_obs, len(self.genes))
        if fields.batch_key == QUERY_KEY and QUERY_KEY not in obs:
            return self._encode_unmarked(adata, shared)
        if fields.batch_key is None:
            batch = np.zeros(len(obs), np.int32)
        else:
            batch = self._codes(obs, fields.batch_key)
        return self._encode(adata, batch, shared)

    def _encode_unmarked(self, adata: Source, shared: bool) -> Dataset:
        names, zeros = digest(adata.obs_names), np.zeros(adata.n_obs, np.int32)
        for label, (its_names, its_counts) in self.marked_queries.items():
            if names == its_names:
                data = self._encode(adata, zeros + self.batches.index(label), shared)
                if digest(data.facts.checksum) == its_counts:
                    return data
        logger.warning(
            "These cells have no column %r, so they count as the reference. Set it to %s for "
            "cells of a query, and to %r for the rest.",
            QUERY_KEY, some(self.batches[1:]), REFERENCE,
        )  # fmt: skip
        return self._encode(adata, zeros, shared)

    def _encode(self, adata: Source, batch: np.ndarray, shared: bool) -> Dataset:
        fields, obs = self.fields, adata.obs
        categorical = [self._codes(obs, key) for key in fields.categorical_covariate_keys]
        continuous = [
            (read_numbers(obs, key) - self.moments[key][0]) / self.moments[key][1]
            for key in fields.continuous_covariate_keys
        ]
        size_factor = None
        if fields.size_factor_key is not None:
            size_factor = read_numbers(obs, fields.size_factor_key).astype(np.float32)
        covariates = Cells(
            counts=None,
            batch=batch,
            categorical=np.stack(categorical, 1) if categorical else None,
            continuous=np.stack(continuous, 1).astype(np.float32) if continuous else None,
            size_factor=size_factor,
        )
        data = Dataset(self._counts(adata, batch, shared), covariates, adata.obs_names.copy())
        if fields.size_factor_key is not None and size_factor is not None:
            bad = (size_factor < 0) | ((size_factor == 0) & (data.totals > 0))
            refuse_cells(obs, fields.size_factor_key, bad, "not positive")
        return data

    def _counts(self, adata: Source, batch: np.ndarray, shared: bool) -> Any:
        layer, check_counts = self.fields.layer, self.fields.check_counts
        padded = [set(self.padded_genes.get(self.batches[code], ())) for code in np.unique(batch)]
        optional = list(set.intersection(*padded))
        match = partial(match_genes, pd.Index(self.genes), optional=optional)
        if isinstance(adata, AnnData) and not (adata.isbacked and layer is None):
            columns = match(adata.var_names)
            return pick_columns(read_counts(adata, layer, check_counts), columns)
        files = adata if isinstance(adata, Files) else Files.behind(adata)
        return StreamedCounts(files, layer, check_counts, match, shared).or_in_memory()

    def _codes(self, obs: pd.DataFrame, key: str) -> np.ndarray:
        labels = read_labels(obs, key, allow_missing=key == QUERY_KEY)
        codes = pd.Index(self.levels[key]).get_indexer(labels.categories)
        if (codes < 0).any():
            raise ValueError(
                f"adata.obs[{key!r}] holds {some(labels.categories[codes < 0])}, which the model "
                f"has not seen; it knows {some(self.levels[key])}. To map new batches onto it, "
                "use load_query_data(adata, model), then train()."
            )
        return np.append(codes, 0)[labels.codes].astype(np.int32)


def digest(values: Any) -> str:
    """A short hash of names or numbers, in any order."""
    return f"{pd.util.hash_array(np.asarray(values)).sum():016x}"


def _require_cells_and_genes(n_cells: int, n_genes: int) -> None:
    if not (n_cells and n_genes):
        raise ValueError(f"The data are empty: they have {n_cells} cells and {n_genes} genes.")
