"""What a trained model gives: names and DataFrames around the core, with no mathematics."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from anndata import AnnData

from jaxscvi import core
from jaxscvi.core import novelty
from jaxscvi.data import writing
from jaxscvi.data.columns import read_labels
from jaxscvi.data.files import Data, Source, as_source, paths_of
from jaxscvi.data.select import gene_positions
from jaxscvi.de import groups, tables
from jaxscvi.de.for_scanpy import for_scanpy
from jaxscvi.evaluate import gene_checks
from jaxscvi.evaluate.evaluator import Evaluator
from jaxscvi.model.state import State
from jaxscvi.support import device, drafts
from jaxscvi.support.messages import (
    require_between,
    require_choice,
    require_whole,
    suggesting_keywords,
)

Genes = str | Sequence[str] | None


class Outputs(State):
    """The results of a model, on its own data or on other data."""

    @property
    def _key(self) -> np.ndarray:
        return np.random.SeedSequence(self.seed).generate_state(2)

    def _frame(self, values: np.ndarray, evaluator: Evaluator, genes: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(
            values,
            evaluator.data.names[evaluator.rows],
            pd.Index(self.schema.genes)[genes],
            copy=False,
        )

    def _source(self, adata: Data | None) -> Source:
        return self.adata if adata is None else as_source(adata)

    def _genes(self, gene_list: Genes) -> np.ndarray:
        return gene_positions(gene_list, pd.Index(self.schema.genes))

    @suggesting_keywords
    def get_cells(self, adata: Data | None = None, indices: Any = None) -> core.Cells:
        """The encoded arrays that the core takes, with dense counts of shape (cells, genes)."""
        return self._evaluator(adata, indices, trained=False).cells()

    @suggesting_keywords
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
        evaluator = self._evaluator(adata, indices)
        if not (give_mean or return_dist):
            return evaluator.collect(core.sample_posterior, self._key)[0]
        posterior = evaluator.collect(core.encode)
        return (posterior.z_loc, posterior.z_scale**2) if return_dist else posterior.z_loc

    @suggesting_keywords
    def get_latent_library_size(self, adata: Data | None = None, indices: Any = None) -> np.ndarray:
        """Each cell's library `l` in counts, as its posterior median: shape (cells, 1)."""
        return np.exp(self._evaluator(adata, indices).collect(core.encode).library_loc)[:, None]

    @suggesting_keywords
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
        evaluator, genes = self._evaluator(adata, indices), self._genes(gene_list)
        options, factor = self._expression_options(transform_batch, library_size, n_samples)
        options["return_mean"] = return_mean or n_samples == 1
        values = evaluator.collect(core.expression, self._key, np.s_[..., genes], **options)
        values *= factor
        if values.ndim == 3:
            return values.swapaxes(0, 1)
        return values if return_numpy else self._frame(values, evaluator, genes)

    @suggesting_keywords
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
        path, source = Path(path).expanduser(), self._source(adata)
        if path.resolve() in paths_of(source) | paths_of(self.adata):
            raise ValueError(f"{path} holds the counts themselves. Choose another path.")
        evaluator, genes = (
            self._evaluator(None if adata is None else source, indices),
            self._genes(gene_list),
        )
        options, factor = self._expression_options(transform_batch, library_size, n_samples)
        var = pd.DataFrame(index=pd.Index(self.schema.genes)[genes])
        chunks = evaluator.chunks(core.expression, self._key, **options)
        blocks = (chunk[:, genes] * factor for _, chunk in chunks)
        annotations = AnnData(None, writing.writable(source.obs.iloc[evaluator.rows]), var)
        with drafts.replacing(path, overwrite) as draft:
            writing.check_target(draft, 4 * len(evaluator.rows) * len(genes))
            writing.write(draft, annotations, blocks)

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

    @suggesting_keywords
    def get_imputed_means(
        self, adata: Data | None = None, indices: Any = None, gene_list: Genes = None
    ) -> pd.DataFrame:
        """The negative binomial's mean `l * rho`, of shape (cells, genes)."""
        return self.get_normalized_expression(
            adata, indices, gene_list=gene_list, library_size="latent"
        )

    @suggesting_keywords
    def get_likelihood_parameters(
        self, adata: Data | None = None, indices: Any = None, *, gene_list: Genes = None
    ) -> dict[str, np.ndarray]:
        """The likelihood's parameters at the posterior mean.

        Returns
        -------
        "mean", "dispersions" (`theta`; infinite for Poisson) and "dropout" (the probability of a
        forced zero; 0 unless ZINB), each of shape (cells, genes).
        """
        return self._evaluator(adata, indices).collect(
            core.likelihood_parameters, select=np.s_[:, self._genes(gene_list)]
        )

    @suggesting_keywords
    def get_zero_probabilities(
        self, adata: Data | None = None, indices: Any = None, gene_list: Genes = None
    ) -> dict[str, pd.DataFrame]:
        """Zeros split by cause.

        Returns
        -------
        The probability of a zero from the "gate", from the negative binomial's own "sampling", and
        in "total", each of shape (cells, genes).
        """
        evaluator, genes = self._evaluator(adata, indices), self._genes(gene_list)
        found = evaluator.collect(core.zero_probabilities, select=np.s_[:, genes])
        return {cause: self._frame(values, evaluator, genes) for cause, values in found.items()}

    @suggesting_keywords
    def get_gene_checks(self, adata: Data | None = None, indices: Any = None) -> pd.DataFrame:
        """Each gene's counts beside what the model expects of the same cells.

        Returns
        -------
        A row per gene, with "observed_" and "expected_" "mean", "variance" and "zeros" (the share
        of cells), and "gate_zeros", the part of the expected zeros that the gate forces.
        """
        evaluator = self._evaluator(adata, indices, check_batches=False)
        return pd.DataFrame(gene_checks.compare(evaluator), self.schema.genes)

    @suggesting_keywords
    def get_novelty(self, adata: Data | None = None) -> pd.Series:
        """How unlike the reference each cell is. Above 0, do not trust its label.

        One cell's counts say little, so the score is a mean over its neighbours in `adata`. A
        cell with no counts gets 10.

        Returns
        -------
        Shape (cells,).
        """
        from jaxscvi.report.analysis import smoothed  # Its libraries take a second to import.

        evaluator = self._evaluator(adata, check_batches=False)
        z, *surprises = evaluator.collect(novelty.surprises, self._key)
        scores = np.asarray(novelty.novelty(self.vae, self.variables, self._key, *surprises))
        scores = np.where(evaluator.data.totals > 0, smoothed(scores, z), novelty.NO_COUNTS)
        return pd.Series(scores, evaluator.data.names, name="novelty")

    @suggesting_keywords
    def get_total_counts(self, adata: Data | None = None, indices: Any = None) -> np.ndarray:
        """Each cell's total count in the model's genes: shape (cells,)."""
        evaluator = self._evaluator(adata, indices, trained=False)
        return evaluator.data.totals[evaluator.rows]

    @suggesting_keywords
    def get_elbo(
        self, adata: Data | None = None, indices: Any = None, *, n_mc_samples: int = 1
    ) -> float:
        """The evidence lower bound, as a mean per cell. Higher is better."""
        require_whole("n_mc_samples", n_mc_samples)
        return float(
            self._evaluator(adata, indices, check_batches=False)
            .collect(core.elbo, self._key, n_samples=n_mc_samples)
            .mean(dtype=float)
        )

    @suggesting_keywords
    def get_marginal_ll(
        self, adata: Data | None = None, indices: Any = None, n_mc_samples: int = 1000
    ) -> float:
        """`log p(x)` by importance sampling, as a mean per cell. Higher is better."""
        require_whole("n_mc_samples", n_mc_samples)
        found = self._evaluator(adata, indices, check_batches=False).collect(
            core.marginal_log_likelihood, self._key, n_samples=n_mc_samples
        )
        return float(found.mean(dtype=float))

    @suggesting_keywords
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
        select = np.s_[:, self._genes(gene_list)]
        counts = self._evaluator(adata, indices).collect(
            core.posterior_predictive, self._key, select, n_samples=n_samples
        )
        return counts[..., 0] if n_samples == 1 else counts

    @suggesting_keywords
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
        device.require_memory(
            (n_cells, len(self.schema.genes)),
            4,
            "Draw the cells in chunks, each with its own seed.",
        )
        statistics = jax.device_get(self.variables["statistics"])
        if not statistics["library_variance"].all():
            raise ValueError(
                "scvi-tools did not save the library sizes of this model's batches, so new cells "
                "cannot be drawn from its prior. posterior_predictive_sample needs none."
            )
        rng = np.random.default_rng(self.seed if seed is None else seed)
        shares = statistics["batch_shares"].astype(float)
        if batch is None:
            codes = rng.choice(len(shares), n_cells, p=shares / shares.sum())
        else:
            codes = rng.choice(self.schema.batch_codes(batch), n_cells)
        data = self.schema.blank_cells(
            codes, statistics["typical_depth"] / statistics["depth_unit"]
        )
        evaluator = Evaluator(self.vae, self.variables, data, np.arange(n_cells))
        counts, z = evaluator.collect(
            core.prior_predictive, rng.integers(2**32, size=2, dtype=np.uint32)
        )
        drawn = AnnData(
            counts, self.schema.describe(data), pd.DataFrame(index=self.schema.genes), obsm={"z": z}
        )
        if self.schema.fields.layer is not None:
            drawn.layers[self.schema.fields.layer] = counts
        return drawn

    @suggesting_keywords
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
        test = tables.Test(mode, delta, fdr_target, batch_correction, sample_key, n_samples_overall)
        if key_added is not None and (mode != "change" or groupby is None):
            raise ValueError('key_added needs groupby and mode="change".')
        source = self._source(adata)
        evaluator = self._evaluator(None if adata is None else source)
        codes, comparisons = groups.resolve(
            source.obs, evaluator.data.shared_totals > 0, groupby, group1, group2, idx1, idx2
        )
        rows = np.flatnonzero(codes >= 0)
        samples = (
            np.zeros_like(rows)
            if sample_key is None
            else read_labels(source.obs.iloc[rows], sample_key).codes
        )
        table = tables.table(
            evaluator.on(rows),
            self.schema,
            codes[rows],
            samples,
            comparisons,
            test,
            self._key,
        )
        if key_added is not None:
            source.uns[key_added] = for_scanpy(table, groupby, self.schema.fields.layer)
        return table

    @suggesting_keywords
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
