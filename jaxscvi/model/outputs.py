"""What a model says of cells: names and DataFrames around the core, with no mathematics."""

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from jaxscvi import core
from jaxscvi.core.parts.rna import LATENT_SPACES
from jaxscvi.data import writing
from jaxscvi.data.files import Data, paths_of
from jaxscvi.data.select import gene_positions
from jaxscvi.evaluate import populations, prior_samples
from jaxscvi.evaluate.evaluator import Evaluator
from jaxscvi.model.arguments import checking_arguments
from jaxscvi.model.state import State
from jaxscvi.support import drafts
from jaxscvi.support.messages import require_between, require_choice, require_whole

Genes = str | Sequence[str] | None


@checking_arguments
class Outputs(State):
    """The embedding, expression and samples."""

    def _columns(self, genes: np.ndarray) -> Any:
        """The index of these genes in an array of (cells, genes). A slice of all copies nothing."""
        are_all = np.array_equal(genes, np.arange(len(self.schema.genes)))
        return np.s_[:] if are_all else np.s_[:, genes]

    def _genes(self, gene_list: Genes) -> np.ndarray:
        return gene_positions(gene_list, pd.Index(self.schema.genes))

    def _batches(self, transform_batch: Any) -> tuple[int, ...] | None:
        return None if transform_batch is None else self.schema.batch_codes(transform_batch)

    def _frame(self, values: np.ndarray, evaluator: Evaluator, genes: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, evaluator.names, pd.Index(self.schema.genes)[genes], copy=False)

    def get_cells(self, adata: Data | None = None, indices: Any = None) -> core.Cells:
        """The encoded arrays that the core takes, with dense counts of shape (cells, genes)."""
        return self._select(adata, indices).cells()

    def get_latent_representation(
        self,
        adata: Data | None = None,
        indices: Any = None,
        give_mean: bool = True,
        mc_samples: int = 5000,
        *,
        return_dist: bool = False,
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The embedding: the posterior mean of `z`, or for a logistic normal that of its softmax.

        Parameters
        ----------
        give_mean
            False gives one draw from the posterior instead.
        mc_samples
            The draws behind the mean of a logistic normal.
        return_dist
            Give the mean and variance of `z` itself.

        Returns
        -------
        An array, or two, of shape (cells, n_latent).
        """
        require_whole("mc_samples", mc_samples)
        evaluator, space = self._for_outputs(adata, indices), self.vae.config.latent_distribution
        if not (give_mean or return_dist):
            return np.array(
                LATENT_SPACES[space](evaluator.collect(core.sample_posterior, self._key)[0])
            )
        if space == "ln" and not return_dist:
            return evaluator.collect(core.mean_proportions, n_draws=mc_samples)
        return evaluator.collect(_embedding, with_variance=return_dist)

    def get_batch_representation(
        self, adata: Data | None = None, indices: Any = None
    ) -> np.ndarray:
        """The learned embedding of each cell's batch: shape (cells, embedding_dim)."""
        if not self.vae.config.batch_embedding_dim:
            raise ValueError('This needs a model made with batch_representation="embedding".')
        return self._for_outputs(adata, indices).collect(_batch_embedding)

    def get_latent_library_size(
        self, adata: Data | None = None, indices: Any = None, give_mean: bool | None = None
    ) -> np.ndarray:
        """Each cell's library `l` in counts, as its posterior median: shape (cells, 1).

        `give_mean` gives the posterior's mean if it is True, and one draw if it is False.
        """
        evaluator = self._for_outputs(adata, indices)
        if give_mean is not None and not give_mean:
            return evaluator.collect(core.sample_posterior, self._key)[1][:, None]
        q = evaluator.collect(core.encode)
        return np.exp(q.library_loc + bool(give_mean) * q.library_scale**2 / 2)[:, None]

    def get_normalized_expression(
        self,
        adata: Data | None = None,
        indices: Any = None,
        transform_batch: Any = None,
        gene_list: Genes = None,
        library_size: float | str = 1,
        n_samples: int | None = None,
        n_samples_overall: int | None = None,
        weights: str | None = None,
        *,
        n_importance_samples: int = populations.IMPORTANCE_SAMPLES,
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
        n_samples_overall
            Give this many draws from the cells as a whole, a row each, in place of a row per cell.
        weights, n_importance_samples
            "importance" takes those from among that many for each cell, by their importance
            weights. That brings them nearer to the true posterior.
        return_mean
            False keeps several draws apart, in an array of shape (n_samples, cells, genes).
        return_numpy
            Give an array in place of a DataFrame.

        Returns
        -------
        Shape (cells, genes).
        """
        evaluator, genes = self._for_outputs(adata, indices), self._genes(gene_list)
        options, factor = self._expression_options(transform_batch, library_size, n_samples)
        n_candidates = populations.candidates(weights, n_importance_samples)
        if n_samples_overall is not None:
            require_whole("n_samples_overall", n_samples_overall)
            if n_samples not in (None, 1):
                raise ValueError("Give n_samples or n_samples_overall, not both.")
            evaluator = populations.draws(evaluator, n_samples_overall, self._key, n_candidates)
        if not return_mean and (n_samples or 1) > 1:
            draws = evaluator.draws(core.expression, self._key, genes, return_mean=False, **options)
            return np.multiply(draws, factor, out=draws).swapaxes(0, 1)
        values = evaluator.collect(core.expression, self._key, self._columns(genes), **options)
        values *= factor
        return values if return_numpy else self._frame(values, evaluator, genes)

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
        path, source = Path(path).expanduser(), None if adata is None else self._source(adata)
        if path.resolve() in paths_of(source) | paths_of(self.adata):
            raise ValueError(f"{path} holds the counts themselves. Choose another path.")
        evaluator, genes = self._for_outputs(source, indices), self._genes(gene_list)
        options, factor = self._expression_options(transform_batch, library_size, n_samples)
        obs = (self.adata if source is None else source).obs.iloc[
            evaluator.data.positions(evaluator.rows)
        ]
        var = pd.DataFrame(index=pd.Index(self.schema.genes)[genes])
        chunks = evaluator.chunks(core.expression, self._key, **options)
        blocks = (chunk[:, genes] * factor for _, chunk in chunks)
        with drafts.replacing(path, overwrite) as draft:
            writing.check_target(draft, 4 * len(obs) * len(genes))
            writing.write(draft, AnnData(None, writing.writable(obs), var), blocks)

    def _expression_options(
        self, transform_batch: Any, library_size: float | str, n_samples: int | None
    ) -> tuple[dict[str, Any], float]:
        if isinstance(library_size, str):
            require_choice("library_size", library_size, ["latent"])
        else:
            require_between("library_size", library_size, 0, np.inf)
        if n_samples is not None:
            require_whole("n_samples", n_samples)
        batches, latent = self._batches(transform_batch), library_size == "latent"
        options = {"n_samples": n_samples, "times_library": latent, "batches": batches}
        return options, 1.0 if latent else float(library_size)

    def get_imputed_means(
        self, adata: Data | None = None, indices: Any = None, gene_list: Genes = None
    ) -> pd.DataFrame:
        """The negative binomial's mean `l * rho`, of shape (cells, genes)."""
        return Outputs.get_normalized_expression(self, adata, indices, None, gene_list, "latent")

    def get_likelihood_parameters(
        self,
        adata: Data | None = None,
        indices: Any = None,
        n_samples: int | None = None,
        give_mean: bool = False,
        *,
        gene_list: Genes = None,
    ) -> dict[str, np.ndarray]:
        """The likelihood's parameters at the posterior mean.

        Parameters
        ----------
        n_samples, give_mean
            Take them at that many posterior draws instead; and average those. Several draws that
            are not averaged lie along a first axis.

        Returns
        -------
        "mean", "dispersions" (`theta`; infinite for Poisson) and "dropout" (the probability of a
        forced zero; 0 unless ZINB), each of shape (cells, genes).
        """
        evaluator, genes = self._for_outputs(adata, indices), self._genes(gene_list)
        if n_samples is None:
            return evaluator.collect(core.likelihood_parameters, select=self._columns(genes))
        require_whole("n_samples", n_samples)
        averaged = bool(give_mean or n_samples == 1)
        options = {"genes": genes, "n_samples": n_samples, "return_mean": averaged}
        found = evaluator.collect(core.sampled_parameters, self._key, **options)
        return {name: x if averaged else x.swapaxes(0, 1) for name, x in found.items()}

    def get_zero_probabilities(
        self, adata: Data | None = None, indices: Any = None, gene_list: Genes = None
    ) -> dict[str, pd.DataFrame]:
        """Zeros split by cause.

        Returns
        -------
        The probability of a zero from the "gate", from the negative binomial's own "sampling", and
        in "total", each of shape (cells, genes).
        """
        evaluator, genes = self._for_outputs(adata, indices), self._genes(gene_list)
        found = evaluator.collect(core.zero_probabilities, select=self._columns(genes))
        return {cause: self._frame(values, evaluator, genes) for cause, values in found.items()}

    def get_total_counts(self, adata: Data | None = None, indices: Any = None) -> np.ndarray:
        """Each cell's total count in the model's genes: shape (cells,)."""
        return self._select(adata, indices).totals

    def posterior_predictive_sample(
        self,
        adata: Data | None = None,
        indices: Any = None,
        transform_batch: Any = None,
        n_samples: int = 1,
        gene_list: Genes = None,
    ) -> np.ndarray:
        """Counts drawn afresh for each cell: shape (cells, genes), or (cells, genes, n_samples).

        With `transform_batch` they are drawn under that batch, or are the mean over a list of them.
        """
        require_whole("n_samples", n_samples)
        evaluator, genes = self._for_outputs(adata, indices), self._genes(gene_list)
        counts = mean_over(
            evaluator.under(self._batches(transform_batch)),
            lambda cells: cells.draws(core.posterior_predictive, self._key, genes, n_samples),
        )
        return counts[..., 0] if n_samples == 1 else counts

    def get_feature_correlation_matrix(
        self,
        adata: Data | None = None,
        indices: Any = None,
        n_samples: int = 10,
        *,
        transform_batch: Any = None,
        correlation_type: str = "spearman",
    ) -> pd.DataFrame:
        """The correlation between genes, over draws of each cell's expression before it is counted.

        Parameters
        ----------
        n_samples
            The draws for each cell.
        transform_batch
            A batch to decode every cell under, or a list of them to average the correlations over.
        correlation_type
            "spearman" or "pearson".

        Returns
        -------
        Shape (genes, genes). Any proteins follow the genes.
        """
        require_whole("n_samples", n_samples)
        require_choice("correlation_type", correlation_type, ("spearman", "pearson"))
        by_rank = correlation_type == "spearman"
        found = mean_over(
            self._for_outputs(adata, indices).under(self._batches(transform_batch)),
            lambda cells: populations.gene_correlations(cells, self._key, n_samples, by_rank),
        )
        names = self.schema.genes + (self.schema.proteins.names if self.schema.proteins else [])
        return pd.DataFrame(found, names, names)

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
        seed = self.seed if seed is None else seed
        return prior_samples.draw(self.vae, self.variables, self.schema, n_cells, batch, seed)


def mean_over(each: list[Evaluator], output: Callable[[Evaluator], np.ndarray]) -> np.ndarray:
    """The mean of an `output` under several batches."""
    return output(each[0]) if len(each) == 1 else sum(output(cells) / len(each) for cells in each)  # type: ignore[return-value]


def _embedding(vae: core.VAE, variables: Any, cells: core.Cells, with_variance: bool) -> Any:
    posterior = core.encode(vae, variables, cells)
    return (posterior.z_loc, posterior.z.variance) if with_variance else posterior.z_loc


def _batch_embedding(vae: core.VAE, variables: Any, cells: core.Cells) -> Any:
    return vae.apply(variables, cells, method="embed_batch")
