"""Comparing groups of cells: in their genes, and in where they lie."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpyro.distributions as dist
import pandas as pd

from jaxscvi import core
from jaxscvi.data.columns import read_labels
from jaxscvi.data.dataset import Dataset
from jaxscvi.data.fields import as_list
from jaxscvi.data.files import Data, Source, paths_of
from jaxscvi.data.select import gene_positions
from jaxscvi.de import abundance, groups, tables
from jaxscvi.de.for_scanpy import for_scanpy
from jaxscvi.de.study import Test, study_of
from jaxscvi.evaluate import populations
from jaxscvi.model.arguments import checking_arguments
from jaxscvi.model.state import State
from jaxscvi.support.messages import logger, require_between, require_whole, some, those_named_by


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
        within: str | None = None,
        covariate_keys: Sequence[str] | None = None,
        gene_list: str | Sequence[str] | None = None,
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
        within
            A column of cell types. Each comparison is then made within each of them.
        covariate_keys
            The columns to allow for, in place of the model's covariates. A column of numbers is
            taken as continuous.
        gene_list
            The genes to report. By default "change" tests every gene of `adata`, be it the model's
            or not, and "vanilla" the model's.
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
        A row per gene and comparison, the strongest evidence first. Against the rest, the genes
        that are called as raised come before all others.
        """
        return self._compare(tables.table, locals())

    def _compare(self, tabulate: Callable[..., pd.DataFrame], arguments: dict) -> pd.DataFrame:
        """`tabulate` the study that the `arguments` of `differential_expression` describe."""
        asked = SimpleNamespace(**arguments)
        batches: Any = None
        if asked.batchid1 is not None or asked.batchid2 is not None:
            ids = (asked.batchid1, asked.batchid2)
            batches = tuple(
                self.schema.batch_codes(self.schema.batches if x is None else x) for x in ids
            )
        groupby, within, covariate_keys = asked.groupby, asked.within, asked.covariate_keys
        tests_counts = asked.mode == "change" and batches is None
        if covariate_keys is None and tests_counts:
            covariate_keys = self._declared(asked.batch_correction, groupby, within)
        options = arguments | {"n_pairs": asked.n_samples_overall, "key": self._key}
        options |= {"pseudocounts": asked.pseudocounts or 0, "batches": batches}
        options["covariate_keys"] = as_list(covariate_keys)
        options["n_candidates"] = populations.candidates(asked.weights, asked.n_importance_samples)
        test, key_added = Test(**those_named_by(Test, **options)), asked.key_added
        if key_added is not None and (
            test.mode != "change" or groupby is None or within is not None
        ):
            raise ValueError('key_added needs groupby and mode="change", and no within.')

        source = self._source(asked.adata)
        evaluator = self._for_outputs(None if asked.adata is None else source)
        genes, data = pd.Index(self.schema.genes), evaluator.data
        if tests_counts and self._has_other_genes(source, data):
            genes, data = self.schema.with_every_gene(source, data)
        wanted, usable = gene_positions(asked.gene_list, genes), data.shared_totals > 0
        if asked.subset_idx is not None:
            usable &= groups.mask_of(source.obs, asked.subset_idx, "subset_idx")
        sides = (groupby, (asked.group1, asked.group2), (asked.idx1, asked.idx2))
        # The same cells differ from themselves under other batches.
        may_overlap = batches is not None and batches[0] != batches[1]
        grouping = groups.resolve(source.obs, usable, *sides, may_overlap)
        if within is not None:
            grouping = groups.within_each(grouping, source.obs, within)
        if asked.filter_outlier_cells:
            grouping = groups.without_outliers(grouping, evaluator.collect(core.encode).z_loc)
        study = study_of(evaluator, data, self.schema, source.obs, grouping, test)
        table = tabulate(study, genes, wanted)
        if key_added is not None:
            source.uns[key_added] = for_scanpy(table, groupby, self.schema.fields.layer)
        return table

    def _declared(self, batch_correction: bool, *compared: str | None) -> list[str]:
        """The model's covariates that a comparison allows for. Categories count as batches do."""
        fields = self.schema.fields
        categorical = fields.categorical_covariate_keys if batch_correction else []
        return [k for k in (*categorical, *fields.continuous_covariate_keys) if k not in compared]

    def _has_other_genes(self, source: Source, data: Dataset) -> bool:
        """Whether `source` has counts of genes that the model lacks."""
        if data.is_minified or not len(self.schema.other_genes(source)):
            return False
        if self._attached and data is self._attached.data and not paths_of(source):
            try:
                self._attached.current(self.contents)
            except ValueError:
                logger.warning("adata has changed since, so only the model's genes are tested.")
                return False
        return True

    def test_abundance(
        self,
        adata: Data | None = None,
        groupby: str | None = None,
        group1: Any = None,
        group2: Any = None,
        *,
        sample_key: str,
        state_key: str | None = None,
        covariate_keys: Sequence[str] = (),
        batch_correction: bool = True,
        delta: float = 0.25,
        fdr_target: float = 0.05,
    ) -> pd.DataFrame:
        """Which states of cells grow or shrink between conditions, with samples as replicates.

        Parameters
        ----------
        groupby, group1, group2, batch_correction, delta, fdr_target
            As in `differential_expression`. `groupby` is the column of conditions.
        sample_key
            The column of donors or samples. Those that are in both conditions are paired.
        state_key
            A column of cell types or clusters. By default the states are small clusters of the
            embedding, which go into ``adata.obs["jaxscvi_state"]``.
        covariate_keys
            Columns to allow for, such as age.

        Returns
        -------
        A row per state and comparison, with its mean "proportion1" and "proportion2" in a sample,
        the "lfc_" columns, "proba_da" and ``is_da_fdr_<fdr_target>``.
        """
        test = Test(
            "change", delta, fdr_target, batch_correction, sample_key, as_list(covariate_keys)
        )
        source = self._source(adata)
        evaluator = self._for_outputs(None if adata is None else source)
        obs, usable = source.obs, evaluator.totals > 0
        n_samples = len(read_labels(obs, sample_key, allow_missing=True).categories)
        if state_key is None:
            z = evaluator.collect(core.encode).z_loc
            states = abundance.states_of(z, max(n_samples, 1), self.seed)
        else:
            states = read_labels(obs, state_key, allow_missing=True)
        grouping = groups.resolve(
            obs, usable & ~states.isna(), groupby, (group1, group2), (None, None)
        )
        study = study_of(evaluator, evaluator.data, self.schema, obs, grouping, test)
        table = abundance.table(study, states[study.evaluator.rows])
        if state_key is None:
            source.obs["jaxscvi_state"] = states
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

        As in scvi-tools, a cell counts towards its own sample's density. For a test, see
        `test_abundance`.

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
        source = self._source(adata)
        mean, variance = self._moments(None if adata is None else source, None, dof)
        scored = source if adata_sub is None else self._source(adata_sub)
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
