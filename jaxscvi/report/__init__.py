"""A page that says whether a fit can be trusted."""
