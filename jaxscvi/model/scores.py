"""How well a model fits cells."""

from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from jaxscvi import core
from jaxscvi.data.files import Data
from jaxscvi.evaluate import gene_checks, novelty
from jaxscvi.model.arguments import checking_arguments
from jaxscvi.model.state import State
from jaxscvi.support import drafts
from jaxscvi.support.messages import require_whole


@checking_arguments
class Scores(State):
    """Likelihoods, checks of the genes, novelty and the report."""

    def get_elbo(
        self,
        adata: Data | None = None,
        indices: Any = None,
        *,
        n_mc_samples: int = 1,
        return_mean: bool = True,
    ) -> Any:
        """The evidence lower bound, as a mean or of shape (cells,). Higher is better."""
        require_whole("n_mc_samples", n_mc_samples)
        return self._score(core.elbo, adata, indices, return_mean, n_samples=n_mc_samples)

    def get_marginal_ll(
        self,
        adata: Data | None = None,
        indices: Any = None,
        n_mc_samples: int = 1000,
        *,
        return_mean: bool = True,
    ) -> Any:
        """`log p(x)` by importance sampling, as a mean or of shape (cells,). Higher is better."""
        require_whole("n_mc_samples", n_mc_samples)
        bound = core.marginal_log_likelihood
        return self._score(bound, adata, indices, return_mean, n_samples=n_mc_samples)

    def get_reconstruction_error(
        self, adata: Data | None = None, indices: Any = None, *, return_mean: bool = True
    ) -> dict[str, Any]:
        """`-log p(x | z, l)` as "reconstruction_loss": a mean, or of shape (cells,)."""
        return {
            "reconstruction_loss": -self._score(core.reconstruction, adata, indices, return_mean)
        }

    def _score(
        self, score: Any, adata: Data | None, indices: Any, return_mean: bool, **options: Any
    ) -> Any:
        by_cell = self._for_scores(adata, indices).collect(score, self._key, **options)
        return by_cell.mean(dtype=float) if return_mean else by_cell

    def get_gene_checks(self, adata: Data | None = None, indices: Any = None) -> pd.DataFrame:
        """Each gene's counts beside what the model expects of the same cells.

        Returns
        -------
        A row per gene, with "observed_" and "expected_" "mean", "variance" and "zeros" (the share
        of cells), and "gate_zeros", the part of the expected zeros that the gate forces.
        """
        checks = gene_checks.compare(self._for_scores(adata, indices))
        return pd.DataFrame(checks, self.schema.genes)

    def get_novelty(self, adata: Data | None = None) -> pd.Series:
        """How unlike the reference each cell is. Above 0, do not trust its label.

        One cell's counts say little, so the score is a mean over its neighbours in `adata`. A
        cell with no counts gets 10.

        Returns
        -------
        Shape (cells,).
        """
        evaluator = self._for_scores(adata)
        scores = novelty.scores(evaluator, self._key, self.schema.novelty_limit)
        return pd.Series(scores, evaluator.names, name="novelty")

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
        self._require_data().data.require_counts("A report")
        from jaxscvi.report import page  # Plotting takes seconds to import.

        with drafts.replacing(Path(path).expanduser(), overwrite) as draft:
            return page.write(self, draft, label_key, batch_key)
