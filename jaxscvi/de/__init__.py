"""Differential expression: from groups of cells to a table."""
