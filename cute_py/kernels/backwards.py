"""The backwards of library functions, each written once for eager mode and for the custom ops.

Each takes first the `library` to call: `cute_py.kernels`, or `cute_py.torch_ops` where torch may be tracing.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Collection, Mapping
from typing import Any

import ctm_py as ctm

_KEPT_OPTIONS = ("arch", "backend", "device", "debug", "simulator")  # autograd chooses the stream


def _launch_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.get("options", {}).items() if name in _KEPT_OPTIONS}


def _is_plain_gemm(arguments: Mapping[str, Any]) -> bool:
    operands = arguments["a"], arguments["b"]
    wide = all(isinstance(operand, sys.modules["torch"].Tensor) and operand.itemsize == 2 for operand in operands)
    return wide and arguments.get("epilogue") is None


def _gemm(library: Any, gradient: Any, arguments: Mapping[str, Any], needed: Collection[str]) -> dict[str, Any]:
    a, b, options = arguments["a"], arguments["b"], _launch_options(arguments)
    gradient = gradient.to(a.dtype)

    def product(left: Any, right: Any, operand: Any) -> Any:
        """Summed in f32 over the batches that `operand` was broadcast to."""
        if operand.shape[:-2] == gradient.shape[:-2]:
            return library.gemm(left, right, **options)
        if operand.ndim == 2:  # the batches join K, so that no product is kept for each
            return library.gemm(left.movedim(-2, 0).flatten(1), right.flatten(0, -2), **options)
        whole = library.gemm(left, right, out_dtype=sys.modules["torch"].float32, **options)
        return whole.sum_to_size(operand.shape).to(operand.dtype)

    products = {"a": (gradient, b.mT, a), "b": (a.mT, gradient, b)}
    return {name: product(*products[name]) for name in needed}


_BACKWARDS = {"gemm": (_gemm, _is_plain_gemm)}


def backward_of(name: str, library: Any) -> ctm.Backward | None:
    if name not in _BACKWARDS:
        return None
    gradients, covers = _BACKWARDS[name]
    return ctm.Backward(functools.partial(gradients, library), covers)
