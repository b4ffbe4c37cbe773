"""What a backend is, and NVIDIA's tools that turn its PTX into a cubin."""

from ..moved import names_of_module

__getattr__ = names_of_module(__name__)
