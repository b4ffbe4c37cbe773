"""Attention of one query over a paged cache."""
