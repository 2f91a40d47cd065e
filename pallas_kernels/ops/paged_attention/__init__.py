"""Causal attention of whole pages of queries to a paged cache."""
