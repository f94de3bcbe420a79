"""Saved models: ours, of every format, and scvi-tools'."""
