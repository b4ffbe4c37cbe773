"""Attention over many queries, with a schedule for each MMA."""
