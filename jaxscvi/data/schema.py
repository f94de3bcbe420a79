"""What a model knows of its data: the genes, every label, and how to encode more."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from jaxscvi.core import Cells
from jaxscvi.core.parts.protein import PROTEIN
from jaxscvi.data import checks, extras, minified
from jaxscvi.data.columns import column, labels_of, read_labels, read_numbers, refuse_cells
from jaxscvi.data.counts import pick_columns, read_counts
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.features import is_gene
from jaxscvi.data.fields import Fields, as_list
from jaxscvi.data.files import Files, Source, as_source
from jaxscvi.data.from_mudata import as_anndata, is_mudata
from jaxscvi.data.panels import Panels
from jaxscvi.data.proteins import Proteins
from jaxscvi.data.select import match_genes
from jaxscvi.data.stream import StreamedCounts
from jaxscvi.support.messages import require_choice, slot, some

MAX_LEVELS = 10_000
# The column that tells queries from a reference that had no batch column.
QUERY_KEY, REFERENCE = "jaxscvi_batch", "reference"


@dataclass
class Schema:
    """Encodes any AnnData the way the training data were encoded."""

    fields: Fields
    genes: list[str]
    levels: dict[str, list[str]]  # Of the batch and each category, in the order of their codes.
    moments: dict[str, list[float]]  # The mean and standard deviation of each continuous covariate.
    labels: list[str] = field(default_factory=list)  # scANVI's cell types, in their codes' order.
    # For each batch of a query that lacked some of the genes, those genes.
    unmeasured_genes: dict[str, list[str]] = field(default_factory=dict)
    # For each earlier batch that came again in a query, the genes that it then lacked.
    optional_genes: dict[str, list[str]] = field(default_factory=dict)
    # The batches whose weights were fitted to zeros for their unmeasured genes, as in format 2.
    padded_batches: list[str] = field(default_factory=list)
    # For each batch that came under the same name as another, that name.
    namesakes: dict[str, str] = field(default_factory=dict)
    long_trained: bool = False  # If so, cells that fit poorly are unlike the training cells.
    novelty_limit: float | None = None  # What few of a labelled reference's own cells exceed.
    extra: dict[str, list[str]] = field(default_factory=dict)  # Labels or columns of `Cells.extra`.
    as_imported: bool = False  # Whether the networks are still those that scvi-tools saved.
    used_untrained: bool = False  # Whether the user chose to go without training the last query.
    dispersion_labels: list[str] = field(default_factory=list)  # Those with their own dispersion.
    proteins: Proteins | None = None

    @classmethod
    def learn(cls, adata: Source, fields: Fields, genes: np.ndarray | None = None) -> Self:
        """Take the labels, the scales, and the mask `genes` or else all, from the training data."""
        names = adata.var_names if genes is None else adata.var_names[genes]
        _require_cells_and_genes(adata.n_obs, len(names))
        for name in (fields.labels_key, fields.batch_key):
            if name is not None:
                column(adata.obs, name)
        levels, moments = {}, {}
        for key in (*as_list(fields.batch_key), *fields.categorical_covariate_keys):
            levels[key] = list(read_labels(adata.obs, key).categories)
            if len(levels[key]) > MAX_LEVELS or len(levels[key]) == adata.n_obs > 20:
                raise ValueError(
                    f"{slot('obs', key)} has {len(levels[key]):,} different values in "
                    f"{adata.n_obs:,} cells. A batch or category needs cells that share it, and at "
                    f"most {MAX_LEVELS:,} values. Give a measurement in continuous_covariate_keys."
                )
        for key in fields.continuous_covariate_keys:
            numbers = read_numbers(adata.obs, key)
            moments[key] = [float(numbers.mean()), float(numbers.std()) if np.ptp(numbers) else 1.0]
        extra = extras.learn(adata, fields)
        return cls(fields, [str(gene) for gene in names], levels, moments, extra=extra)

    def adopt_encoding(self, obs: pd.DataFrame, cells: Cells) -> None:
        """Take the codes and scales that somebody else gave these same cells."""
        fields = self.fields
        coded = [(self.extra, key, cells.extra[key]) for key in fields.extra_categorical_keys]
        if fields.batch_key is not None and cells.batch is not None:
            coded.append((self.levels, fields.batch_key, cells.batch))
        for i, key in enumerate(fields.categorical_covariate_keys):
            coded.append((self.levels, key, cells.categorical[:, i]))
        for levels, key, codes in coded:
            pairs = sorted(set(zip(np.asarray(codes).tolist(), read_labels(obs, key), strict=True)))
            if [code for code, _ in pairs] != list(range(len(levels[key]))):
                raise ValueError(f"The codes in cells do not match adata.obs[{key!r}] one to one.")
            levels[key] = [label for _, label in pairs]
        for i, key in enumerate(fields.continuous_covariate_keys):
            given, numbers = np.asarray(cells.continuous[:, i], float), read_numbers(obs, key)
            scale = float(numbers.std() / given.std()) if np.ptp(given) else 1.0
            self.moments[key] = [float(numbers.mean() - scale * given.mean()), scale]
            if not np.allclose((numbers - self.moments[key][0]) / scale, given, atol=1e-3):
                raise ValueError(f"cells.continuous[:, {i}] is not adata.obs[{key!r}], rescaled.")

    @property
    def batches(self) -> list[str]:
        """The batch labels, in the order of their codes."""
        return ["0"] if self.fields.batch_key is None else self.levels[self.fields.batch_key]

    @property
    def categories(self) -> list[list[str]]:
        """The labels of each categorical covariate."""
        return [self.levels[key] for key in self.fields.categorical_covariate_keys]

    @property
    def sizes(self) -> dict[str, Any]:
        """The fields of `Config` that follow from the data."""
        return {
            "n_genes": len(self.genes),
            "n_batches": len(self.batches),
            "n_categories": tuple(map(len, self.categories)),
            "n_continuous": len(self.fields.continuous_covariate_keys),
            "n_dispersion_labels": len(self.dispersion_labels),
            "n_proteins": len(self.proteins.names) if self.proteins else 0,
        }

    @property
    def minified_prefix(self) -> str:
        """What scvi-tools starts the keys of such a model's minified data with."""
        return "scanvi" if self.labels else "scvi"

    def source_of(self, data: Any) -> Source:
        """`as_source`, which for a model with proteins also takes a MuData."""
        return (
            as_anndata(data, self.proteins)
            if self.proteins and is_mudata(data)
            else as_source(data)
        )

    def extras_of(self, adata: Source) -> dict[str, np.ndarray] | None:
        """`Cells.extra`."""
        proteins = {PROTEIN: self.proteins.encode(adata, self.fields)} if self.proteins else {}
        return extras.encode(adata, self.fields, self.extra) | proteins or None

    def batch_codes(self, batches: Any) -> tuple[int, ...]:
        """The codes of one batch label, or of a list of them."""
        labels = labels_of(batches)
        for label in labels or [""]:
            require_choice("batch", label, self.batches)
        return tuple(map(self.batches.index, labels))

    def encode(self, adata: Source, shared: bool = False, may_lack: bool = False) -> Dataset:
        """Check `adata`, and take its covariates and its counts in the model's order of genes.

        Counts in memory are copied. If `shared`, all processes divide the checking of files. If
        `may_lack`, any gene may be absent, and not only one that the cells' batch is known to lack.
        A cell is in the first batch that `candidates` allows, until `in_batches` settles it.
        """
        fields, obs = self.fields, adata.obs
        _require_cells_and_genes(adata.n_obs, len(self.genes))
        labels, candidates = self.candidates(obs)
        batch = np.array([codes[0] for codes in candidates], np.int32)[labels]
        categorical = [self._codes(obs, key) for key in fields.categorical_covariate_keys]
        moments = [(key, self.moments[key]) for key in fields.continuous_covariate_keys]
        continuous = [(read_numbers(obs, key) - mean) / scale for key, (mean, scale) in moments]
        size_factor = None
        if fields.size_factor_key is not None:
            size_factor = read_numbers(obs, fields.size_factor_key).astype(np.float32)
        covariates = Cells(
            counts=None,
            batch=batch,
            categorical=np.stack(categorical, 1) if categorical else None,
            continuous=np.stack(continuous, 1).astype(np.float32) if continuous else None,
            size_factor=size_factor,
            label=self._dispersion_codes(obs),
            extra=self.extras_of(adata),
        )
        genes, optional = (
            pd.Index(self.genes),
            [*set.intersection(*map(self._optional, candidates))],
        )
        columns = match_genes(genes, adata.var_names, self.genes if may_lack else optional)
        panels = checks.panels_in(adata, genes).on_genes(columns)
        checks.require_most_genes(panels, genes, adata.var_names)
        counts = self._counts(adata, columns, shared)
        data = Dataset.of(counts, covariates, adata.obs_names.copy(), panels)
        if minified.type_of(adata) and not data.totals.any():
            data = minified.with_stored_posterior(data, adata, self.minified_prefix)
        checks.require_counts(data, obs, self.batches)
        if fields.size_factor_key is not None and size_factor is not None:
            bad = (size_factor < 0) | ((size_factor == 0) & (data.totals > 0))
            refuse_cells(obs, fields.size_factor_key, bad, "not positive")
        return data

    def with_every_gene(self, adata: Source, data: Dataset) -> tuple[pd.Index, Dataset]:
        """The names and the data of the model's genes, followed by the other genes of `adata`."""
        genes, others = pd.Index(self.genes), self.other_genes(adata)
        columns = np.append(match_genes(genes, adata.var_names, self.genes), others)
        own = np.pad(data.panels.measured, ((0, 0), (0, len(others))), constant_values=True)
        panels = checks.panels_in(adata, genes).on_genes(columns) & Panels(data.panels.codes, own)
        wide = Dataset.of(self._counts(adata, columns, False), data.covariates, data.names, panels)
        return genes.append(adata.var_names[others]), wide

    def other_genes(self, adata: Source) -> np.ndarray:
        """The positions of those genes of `adata` that the model lacks."""
        return np.flatnonzero(is_gene(adata.var) & ~adata.var_names.isin(self.genes))

    def candidates(self, obs: pd.DataFrame) -> tuple[np.ndarray, list[list[int]]]:
        """A code for each cell's batch label, and for each code the batches that it could mean.

        They are several if batches share a name, or if cells lack the mark of `QUERY_KEY`.
        """
        key, every_batch = self.fields.batch_key, list(range(len(self.batches)))
        if key is None or (key == QUERY_KEY and key not in obs):
            return np.zeros(len(obs), np.int8), [every_batch]
        labels = read_labels(obs, key, allow_missing=key == QUERY_KEY)
        meanings = defaultdict(list, {name: [code] for code, name in enumerate(self.batches)})
        for batch, name in self.namesakes.items():
            meanings[name].append(self.batches.index(batch))
        self._require_known(labels.categories.difference(list(meanings)), key)
        candidates = [meanings[name] for name in labels.categories]
        if not labels.isna().any():
            return labels.codes, candidates
        return np.where(labels.isna(), len(candidates), labels.codes), [*candidates, every_batch]

    def in_batches(self, data: Dataset, batch: np.ndarray) -> Dataset:
        """`data` from `encode`, in these batches and without the genes that those lack."""
        if not self.unmeasured_genes and np.array_equal(batch, data.covariates.batch):
            return data
        padded = np.isin(self.batches, self.padded_batches)[batch] if self.padded_batches else None
        panels = data.panels & Panels(batch, self.measured_by(range(len(self.batches))))
        covariates = data.covariates._replace(batch=batch)
        return replace(data, covariates=covariates, panels=panels, padded=padded)

    def measured_by(self, batches: Iterable[int]) -> np.ndarray:
        """The mask of the genes that each of these batches has: shape (batches, genes)."""
        genes = pd.Index(self.genes)
        lacked = (self.unmeasured_genes.get(self.batches[code], []) for code in batches)
        return ~np.array(list(map(genes.isin, lacked)))

    def _optional(self, batches: list[int]) -> set[str]:
        """The genes that cells of any of these batches may come without."""
        names = [self.batches[code] for code in batches]
        tables = (self.unmeasured_genes, self.optional_genes)
        return {gene for table in tables for name in names for gene in table.get(name, [])}

    def _counts(self, adata: Source, columns: np.ndarray, shared: bool) -> Any:
        layer, check_counts = self.fields.layer, self.fields.check_counts
        if isinstance(adata, AnnData) and not (adata.isbacked and layer is None):
            return pick_columns(read_counts(adata, layer, check_counts), columns)
        files = adata if isinstance(adata, Files) else Files.behind(adata)
        return StreamedCounts(files, layer, check_counts, columns, shared).or_in_memory()

    def _codes(self, obs: pd.DataFrame, key: str) -> np.ndarray:
        labels = read_labels(obs, key)
        self._require_known(labels.categories.difference(self.levels[key]), key)
        return labels.set_categories(self.levels[key]).codes.astype(np.int32)

    def _dispersion_codes(self, obs: pd.DataFrame) -> np.ndarray | None:
        """-1 for a cell with no label that the model knows, which gets the average dispersion."""
        if not self.dispersion_labels or self.fields.labels_key not in obs:
            return None
        labels = read_labels(obs, str(self.fields.labels_key), allow_missing=True)
        return labels.set_categories(self.dispersion_labels).codes.astype(np.int32)

    def _require_known(self, unknown: pd.Index, key: str) -> None:
        if len(unknown):
            raise ValueError(
                f"{slot('obs', key)} holds {some(unknown)}, which the model has not seen; it knows "
                f"{some(self.levels[key])}. To map new batches onto it, use "
                "load_query_data(adata, model), then train()."
            )


def _require_cells_and_genes(n_cells: int, n_genes: int) -> None:
    if not (n_cells and n_genes):
        raise ValueError(f"The data are empty: they have {n_cells} cells and {n_genes} genes.")
