"""Rings of stages between producers and consumers."""
