"""Comparing groups of cells: in their genes, and in where they lie."""

from typing import Any

import numpy as np
import numpyro.distributions as dist
import pandas as pd

from jaxscvi import core
from jaxscvi.data.columns import read_labels
from jaxscvi.data.files import Data, as_source
from jaxscvi.de import groups, tables
from jaxscvi.de.for_scanpy import for_scanpy
from jaxscvi.evaluate import populations
from jaxscvi.model.arguments import checking_arguments
from jaxscvi.model.state import State
from jaxscvi.support.messages import require_between, require_whole, some


@checking_arguments
class Comparisons(State):
    """Differential expression and abundance."""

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
        subset_idx: Any = None,
        filter_outlier_cells: bool = False,
        batchid1: Any = None,
        batchid2: Any = None,
        weights: str | None = "uniform",
        n_importance_samples: int = populations.IMPORTANCE_SAMPLES,
        pseudocounts: float | None = None,
        test_mode: str = "three",
        all_stats: bool = True,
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
        subset_idx
            The only cells to use, given as `idx1` is.
        filter_outlier_cells
            Leave out the tenth of each group that lies farthest out in the embedding.
        batchid1, batchid2
            Compare what the decoder gives for each group under these batches, by default all.
        weights, n_importance_samples
            How "vanilla" draws, as in `get_normalized_expression`. "change" makes no draws.
        pseudocounts
            A share that "change" adds to both means, which shrinks the changes of rare genes.
        test_mode
            "two" counts a rise and a fall together in `proba_de`, and "three" takes the likelier.
        all_stats
            Whether to add the columns of raw means.

        Returns
        -------
        A row per gene and comparison, the strongest evidence first.
        """
        options = (mode, delta, fdr_target, batch_correction, sample_key, n_samples_overall)
        batches: Any = None
        if batchid1 is not None or batchid2 is not None:
            named = (self.schema.batches if ids is None else ids for ids in (batchid1, batchid2))
            batches = tuple(map(self.schema.batch_codes, named))
        draws = (self._key, populations.candidates(weights, n_importance_samples))
        test = tables.Test(*options, *draws, batches, pseudocounts or 0, test_mode, all_stats)
        if key_added is not None and (mode != "change" or groupby is None):
            raise ValueError('key_added needs groupby and mode="change".')
        source = self.adata if adata is None else as_source(adata)
        evaluator = self._for_outputs(None if adata is None else source)
        usable = evaluator.data.shared_totals > 0
        if subset_idx is not None:
            usable &= groups.mask_of(source.obs, subset_idx, "subset_idx")
        sides = (groupby, (group1, group2), (idx1, idx2))
        # The same cells differ from themselves under other batches.
        may_overlap = batches is not None and batches[0] != batches[1]
        grouping = groups.resolve(source.obs, usable, *sides, may_overlap)
        if filter_outlier_cells:
            grouping = groups.without_outliers(grouping, evaluator.collect(core.encode).z_loc)
        table = tables.table(evaluator, self.schema, source.obs, grouping, test)
        if key_added is not None:
            source.uns[key_added] = for_scanpy(table, groupby, self.schema.fields.layer)
        return table

    def _moments(self, adata: Data | None, indices: Any, dof: float | None) -> tuple[Any, Any]:
        if dof is not None:
            require_between("dof", dof, 0, np.inf)
        q = self._for_outputs(adata, indices).collect(core.encode)
        return q.z_loc, np.asarray(q.z.variance)

    def get_aggregated_posterior(
        self, adata: Data | None = None, indices: Any = None, *, dof: float | None = 3.0
    ) -> dist.Distribution:
        """The even mixture of the cells' posteriors of `z`, as a NumPyro distribution.

        Each has the tails of Student's t with `dof` degrees of freedom, or with None is normal.
        """
        mean, variance = self._moments(adata, indices, dof)
        shares = dist.Categorical(logits=np.zeros(len(mean), np.float32))
        return dist.MixtureSameFamily(shares, populations.components(mean, variance, dof))

    def differential_abundance(
        self,
        adata: Data | None = None,
        adata_sub: Data | None = None,
        sample_key: str | None = None,
        *,
        num_cells_posterior: int | None = None,
        dof: float | None = None,
    ) -> pd.DataFrame:
        """The log-density of each cell's `z` under each sample's `get_aggregated_posterior`.

        As in scvi-tools, a cell counts towards its own sample's density. This is no test.

        Parameters
        ----------
        adata_sub
            The cells to score, by default `adata`. Their ``obsm["da_log_probs"]`` gets the result.
        sample_key
            The column of samples.
        num_cells_posterior
            The most cells to take from each sample. The time grows with them.

        Returns
        -------
        Shape (cells, samples).
        """
        mean, variance = self._moments(adata, None, dof)
        source = self.adata if adata is None else as_source(adata)
        scored = source if adata_sub is None else as_source(adata_sub)
        z = mean if adata_sub is None else self._moments(scored, None, dof)[0]
        if sample_key is None:
            raise ValueError("sample_key must name the column of samples.")
        samples, wanted = read_labels(source.obs, sample_key), read_labels(scored.obs, sample_key)
        if len(lacking := wanted.categories.difference(samples.categories)):
            raise ValueError(f"adata has no cell of the sample(s) {some(lacking)} of adata_sub.")
        codes = pd.Series(samples.set_categories(list(wanted.unique())).codes)
        codes = codes[codes >= 0].sample(frac=1, random_state=self._key)
        if num_cells_posterior is not None:
            require_whole("num_cells_posterior", num_cells_posterior)
            codes = codes.groupby(codes).head(num_cells_posterior)
        known = (mean[codes.index], variance[codes.index], codes.to_numpy(np.int32))
        names = scored.obs[sample_key][~pd.Series(wanted).duplicated().to_numpy()].tolist()
        found = pd.DataFrame(populations.log_densities(z, *known, dof), scored.obs_names, names)
        if hasattr(scored, "obsm"):
            scored.obsm["da_log_probs"] = found
        return found
