"""The IR of kernels: types, targets, atoms, ops, the verifier and the shared lowering.

This package serves the tracer and the backends. Only the names below are public.
"""

__cute_internal__ = True  # errors point past this package, at the user's line

from .errors import KernelError, KernelWarning
from .targets import TARGETS, Target
from .toolchain.backend import Backend, Binary, Resources
from .types import dtypes as dtypes  # first: it and `arithmetic` import each other

__all__ = ["TARGETS", "Backend", "Binary", "KernelError", "KernelWarning", "Resources", "Target"]
