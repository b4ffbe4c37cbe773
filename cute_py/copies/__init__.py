"""Copies: by threads, by ldmatrix and stmatrix, and by TMA."""

from cute_ir.moved import names_of_module

__getattr__ = names_of_module(__name__)
