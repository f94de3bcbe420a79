"""`mode="vanilla"`: the paper's Bayes factor, for the comparisons of a study."""

import jax
import numpy as np
from scipy.special import expit

from jaxscvi import core
from jaxscvi.de import centring, design
from jaxscvi.de.groups import Comparison
from jaxscvi.de.study import Columns, Study
from jaxscvi.evaluate import populations

# For a gene that neither group shows, the Bayes factor is the decoder's guess alone. It is held
# well under 3, the mark of strong evidence.
_UNSEEN_GENE_LIMIT = 1.0


class VanillaTest:
    """Call it with each comparison of the `study`, and its raw columns. Cells are encoded once."""

    def __init__(self, study: Study) -> None:
        self.study, self.rng = study, np.random.default_rng(study.test.key)
        self.encoded = (study.evaluator.collect(core.encode), study.evaluator.covariates)

    def __call__(self, comparison: Comparison, raw: Columns) -> Columns:
        """The columns of a comparison, with NaN for a gene that a side never measured."""
        evaluator, cells, test = self.study.evaluator, self.study.cells, self.study.test
        design.require_shared_batch(comparison, cells, self.study.batch_names)
        sides, config = cells.sides(comparison), evaluator.vae.config
        # The decoder knows a group's level of a gene no better than its counts show it.
        variance, limit = np.zeros(config.n_genes), np.inf
        if raw:
            means = (np.nan_to_num(raw[f"raw_mean{number}"]) for number in (1, 2))
            a, b = (mean * side.sum() for mean, side in zip(means, sides, strict=True))
            variance = 1 / (a + 0.5) + 1 / (b + 0.5)
            limit = np.where(a + b > 0, np.inf, _UNSEEN_GENE_LIMIT)  # type: ignore[assignment]
        found = core.bayes_factors(
            evaluator.vae,
            evaluator.variables,
            test.key,
            *map(self._pool, sides),
            test.n_pairs,
            test.batch_correction,
            test.batches,
            log_variance=variance.astype(np.float32),
            centre=config.library != "size_factor" and config.n_genes >= centring.LEAST_GENES,
        )
        measured = evaluator.data.panels.measured
        first, second = (measured[np.unique(cells.panel[side])].any(axis=0) for side in sides)
        _, log_odds, mean_a, mean_b = np.where(first & second, np.asarray(found, float), np.nan)
        log_odds = np.clip(log_odds, -limit, limit)
        columns = {"proba_m1": expit(log_odds), "proba_m2": expit(-log_odds)}
        return columns | {
            "bayes_factor": log_odds,
            "scale1": mean_a,
            "scale2": mean_b,
            "caveat": "",
        }

    def _pool(self, side: np.ndarray) -> tuple[core.Posterior, core.Cells]:
        """Its fixed size, with the cells evenly repeated, gives all comparisons one program."""
        evaluator, test = self.study.evaluator, self.study.test
        if test.n_candidates:
            own = evaluator.on(evaluator.rows[side])
            drawn = populations.draws(own, test.n_pairs, test.key, test.n_candidates).covariates
            return drawn.posterior, drawn
        rows = np.resize(self.rng.permutation(np.flatnonzero(side)), test.n_pairs)
        return jax.tree.map(lambda x: x[rows], self.encoded)
