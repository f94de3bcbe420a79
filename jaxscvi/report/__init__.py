"""A page that says whether a fit can be trusted."""

from jaxscvi.report.page import write

__all__ = ["write"]
