"""Compiling, caching, launching and exporting kernels."""
