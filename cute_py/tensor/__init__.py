"""Tensors, their tiles and coordinates, and a thread's values of them."""

from cute_ir.moved import names_of_module

__getattr__ = names_of_module(__name__)
