"""What a model knows of its data: where each field lies, the genes, and every label."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse import csr_array

from jaxscvi.core import Cells
from jaxscvi.data.columns import column, label_of, read_labels, read_numbers, refuse_cells
from jaxscvi.data.counts import read_counts
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.select import match_genes
from jaxscvi.messages import require_choice, some

MAX_LEVELS = 10_000
RECORDED: Any = ...  # The default of an argument that `setup_anndata` may have set.
_UNS_KEY = "jaxscvi_setup"


@dataclass
class Fields:
    """Where in an AnnData the counts and the covariates are. See `SCVI.setup_anndata`."""

    layer: str | None = None
    batch_key: str | None = None
    labels_key: str | None = None
    size_factor_key: str | None = None
    categorical_covariate_keys: Sequence[str] = ()
    continuous_covariate_keys: Sequence[str] = ()
    check_counts: bool = True

    def __post_init__(self) -> None:
        self.categorical_covariate_keys = as_list(self.categorical_covariate_keys)
        self.continuous_covariate_keys = as_list(self.continuous_covariate_keys)
        self.check_counts = bool(self.check_counts)

    def record_in(self, adata: AnnData) -> None:
        """Keep these fields in ``adata.uns``, as text that any version of anndata can write."""
        adata.uns[_UNS_KEY] = json.dumps(asdict(self))

    @classmethod
    def recorded_in(cls, adata: AnnData, **given: Any) -> Self:
        """The fields recorded in `adata`, replaced by those of `given` that are not `RECORDED`."""
        _require_anndata(adata)
        for name in given:
            require_choice("argument", name, asdict(cls()))
        recorded = json.loads(adata.uns.get(_UNS_KEY, "{}"))
        return cls(
            **recorded | {name: value for name, value in given.items() if value is not RECORDED}
        )


def as_list(keys: Any) -> list[str]:
    """None, one key or several, as a list."""
    return [] if keys is None else [keys] if isinstance(keys, str) else list(keys)


@dataclass
class Schema:
    """Encodes any AnnData the way the training data were encoded.

    Attributes
    ----------
    levels
        The labels of the batches and of each categorical covariate, in the order of their codes.
    moments
        The mean and standard deviation of each continuous covariate in the training data.
    """

    fields: Fields
    genes: list[str]
    levels: dict[str, list[str]]
    moments: dict[str, list[float]]

    @classmethod
    def learn(cls, adata: AnnData, fields: Fields) -> Self:
        """Take the genes, labels and scales from the training data."""
        _require_anndata(adata)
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

    def encode(self, adata: AnnData) -> Dataset:
        """Check `adata` and copy out its counts, in the model's order of genes, and covariates."""
        _require_anndata(adata)
        fields, obs = self.fields, adata.obs
        counts = read_counts(adata, fields.layer, fields.check_counts)
        if list(adata.var_names) != self.genes:
            counts = counts[:, match_genes(pd.Index(self.genes), adata.var_names)]
            counts.sort_indices()

        batch = (
            np.zeros(len(obs), np.int32)
            if fields.batch_key is None
            else self._codes(obs, fields.batch_key)
        )
        categorical = [self._codes(obs, key) for key in fields.categorical_covariate_keys]
        continuous = [
            (read_numbers(obs, key) - self.moments[key][0]) / self.moments[key][1]
            for key in fields.continuous_covariate_keys
        ]
        size_factor = None
        if fields.size_factor_key is not None:
            size_factor = read_numbers(obs, fields.size_factor_key).astype(np.float32)
            bad = (size_factor < 0) | ((size_factor == 0) & (np.diff(counts.indptr) > 0))
            refuse_cells(obs, fields.size_factor_key, bad, "not positive")
        covariates = Cells(
            counts=None,
            batch=batch,
            categorical=np.stack(categorical, 1) if categorical else None,
            continuous=np.stack(continuous, 1).astype(np.float32) if continuous else None,
            size_factor=size_factor,
        )
        return Dataset(counts, covariates, adata.obs_names.copy())

    def _codes(self, obs: pd.DataFrame, key: str) -> np.ndarray:
        labels = read_labels(obs, key)
        codes = pd.Index(self.levels[key]).get_indexer(labels.categories)
        if (codes < 0).any():
            raise ValueError(
                f"adata.obs[{key!r}] holds {some(labels.categories[codes < 0])}, which the model "
                f"has not seen; it knows {some(self.levels[key])}. New batches need "
                "load_query_data, which jaxscvi does not have yet: train a model on the old and "
                "the new cells together."
            )
        return codes[labels.codes].astype(np.int32)


def _require_anndata(adata: Any) -> None:
    if not isinstance(adata, AnnData):
        raise TypeError(
            f"Expected an AnnData, not {type(adata).__name__}. Read a file with anndata.read_h5ad, "
            "or wrap a matrix of cells by genes in anndata.AnnData."
        )
