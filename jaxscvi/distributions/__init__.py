"""NumPyro distributions for counts, with fused log-probabilities."""

from jaxscvi.distributions.counts import ZINB, NegativeBinomial

__all__ = ["ZINB", "NegativeBinomial"]
