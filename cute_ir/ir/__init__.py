"""Modules and their ops, at the tensor level and at the instruction level."""
