"""The tensor cores: one interface, its tiled MMAs, and the layouts of their operands."""

from cute_ir.moved import names_of_module

__getattr__ = names_of_module(__name__)
