"""Compiled kernels as files: bundles and C headers."""
