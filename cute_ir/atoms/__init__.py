"""Atoms and descriptors: what each MMA and copy instruction moves, as data."""

from ..moved import names_of_module

__getattr__ = names_of_module(__name__)
