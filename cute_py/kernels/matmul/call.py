"""`gemm`: checks the operands, brings them into a form that the kernels take, and launches the chosen one."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import ctm_py as ctm

from ..pointwise.call import copy_into, elementwise, identity
from ..pointwise.staging import TMA_BYTES, has_tma_rows, loadable, padded_matrices, transposed, with_tidy_strides
from .choice import choose_gemm
from .config import Fusion, GemmConfig, GemmShape
from .kernel import persistent_gemm

_OPERAND_TYPES = (ctm.Float16, ctm.BFloat16, ctm.Float8E4M3, ctm.Float8E5M2)


@dataclass(frozen=True)
class _Operands:
    """c = function(a @ b for each of `bs`, *inputs), with the inputs broadcast to c's shape."""

    a: ctm.ArrayView
    bs: list[ctm.ArrayView]
    c: ctm.ArrayView
    inputs: list[ctm.ArrayView]
    function: Callable[..., Any] | None

    def map(self, change: Callable[[ctm.ArrayView], ctm.ArrayView]) -> _Operands:
        return _Operands(
            change(self.a), [*map(change, self.bs)], change(self.c), [*map(change, self.inputs)], self.function
        )


def _result_shape(a: ctm.ArrayView, bs: list[ctm.ArrayView]) -> tuple[int, ...]:
    b = bs[0]
    shapes = f"`a` is {a.shape} and `b` is {b.shape}"
    if min(len(a.shape), len(b.shape)) < 2 or a.shape[-1] != b.shape[-2]:
        raise ctm.LaunchError(f"gemm multiplies (..., M, K) by (..., K, N), but {shapes}")
    if any(other.dtype is not a.dtype for other in bs) or a.dtype not in _OPERAND_TYPES:
        types = " and ".join(view.dtype.short_name for view in (a, *bs))
        raise ctm.LaunchError(f"gemm needs operands of one type out of f16, bf16, e4m3 and e5m2, not {types}")
    if bs[-1].shape != b.shape:
        raise ctm.LaunchError(f"`gate` must have the shape of `b`, {b.shape}, not {bs[-1].shape}")
    try:
        return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    except ValueError:
        raise ctm.LaunchError(f"the batches do not broadcast: {shapes}") from None


def broadcast_input(index: int, tensor: Any, shape: tuple[int, ...]) -> ctm.ArrayView:
    view = ctm.as_array_view(tensor, f"inputs[{index}]")
    try:
        return view.broadcast_to(shape)
    except ValueError:
        raise ctm.LaunchError(
            f"`inputs[{index}]` is {view.shape}, which does not broadcast to the result's {shape}"
        ) from None


def fusion_of(function: Callable[..., Any] | None, inputs: list[ctm.ArrayView], c: ctm.ArrayView) -> Fusion:
    varies = tuple(tuple(map(bool, view.strides)) for view in inputs)
    return Fusion(function, varies, in_place=any(view[:4] == c[:4] for view in inputs))


def _merge_batches(view: ctm.ArrayView) -> ctm.ArrayView:
    return view.with_layout((view.shape[0] * view.shape[1], *view.shape[2:]), view.strides[1:])


def _of_sums(function: Callable[..., Any] | None, splits: int) -> Callable[..., Any]:
    """The function of `splits` partial sums and the inputs. The sums are added in order, so every run agrees."""
    return lambda *values: (function or identity)(functools.reduce(operator.add, values[:splits]), *values[splits:])


def _as_truth(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: ctm.Bool(function(*values))


def _launch(operands: _Operands, promote: bool, config: GemmConfig | None, options: dict[str, Any]) -> None:
    c = with_tidy_strides(operands.c)
    shared = [
        view.at(0) if len(view.shape) == 3 and not view.strides[0] else view for view in (operands.a, *operands.bs)
    ]
    eight_bit = operands.a.itemsize == 1  # the tensor cores transpose only 16-bit operands
    a = loadable(shared[0], options, rows_only=eight_bit)
    b, *gates = (transposed(loadable(transposed(view), options, rows_only=eight_bit)) for view in shared[1:])

    target, multiprocessors = ctm.placement(a, **options)
    input_axes = sum(stride != 0 for view in operands.inputs for stride in view.strides[-2:])
    shape = GemmShape(
        math.prod(c.shape[:-2]),
        m=c.shape[-2],
        n=c.shape[-1],
        k=a.shape[-1],
        bits=a.dtype.bits,
        multiprocessors=multiprocessors,
        products=len(operands.bs),
        promote=promote,
        may_split=len(c.shape) == 2 and not gates and config is None,
        whole_lines=all(max(view.strides[-2:]) * view.itemsize % 128 == 0 for view in (a, b)),
        transposed=(a.strides[-1] != 1, any(view.strides[-2] != 1 for view in (b, *gates))),
        input_axes=None if operands.function is None else input_axes,
    )
    chosen, splits = choose_gemm(target, shape)
    if splits > 1:
        partial = padded_matrices((splits, *c.shape), ctm.Float32, like=c)
        persistent_gemm.launch(a, b, partial, config=chosen, **options)
        parts = [partial.at(part).with_layout(c.shape, partial.strides[1:]) for part in range(splits)]
        elementwise(_of_sums(operands.function, splits), *parts, *operands.inputs, out=c, **options)
        return

    # A thread reads an input's element before its warpgroup stores that place, so c itself may be an input.
    read = [a, b, *gates, *(view for view in operands.inputs if view[:4] != c[:4])]
    direct = has_tma_rows(c) and c.shape[-1] * c.itemsize % TMA_BYTES == 0 and not any(map(c.may_overlap, read))
    written = c if direct else padded_matrices(c.shape, c.dtype, like=c)
    fusion = fusion_of(operands.function, operands.inputs, written)
    gate = gates[0] if gates else None
    config = config or chosen
    persistent_gemm.launch(a, b, written, *operands.inputs, gate=gate, fusion=fusion, config=config, **options)
    if not direct:
        copy_into(c, written.with_layout(c.shape, written.strides), options)


def _multiply(operands: _Operands, promote: bool, config: GemmConfig | None, options: dict[str, Any]) -> None:
    """Reduces the problem to one batch axis at most, with c's rows contiguous if its columns were."""
    c, views = operands.c, (operands.a, *operands.bs, operands.c, *operands.inputs)
    if len(c.shape) > 3 and all(view.strides[0] == view.strides[1] * view.shape[1] for view in views):
        return _multiply(operands.map(_merge_batches), promote, config, options)
    if len(c.shape) > 3 or (len(c.shape) == 3 and c.shape[0] == 1):
        for batch in range(c.shape[0]):
            _multiply(operands.map(functools.partial(ctm.ArrayView.at, index=batch)), promote, config, options)
        return
    if c.strides[-2] == 1 and c.strides[-1] != 1 and len(operands.bs) == 1:  # cᵀ = bᵀ @ aᵀ
        flipped = operands.map(transposed)
        operands = replace(flipped, a=flipped.bs[0], bs=[flipped.a])
    _launch(operands, promote, config, options)


@ctm.replayed
def gemm(
    a: Any,
    b: Any,
    epilogue: Callable[..., Any] | None = None,
    *inputs: Any,
    gate: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    fast_accumulation: bool = False,
    config: GemmConfig | None = None,
    **options: Any,
) -> Any:
    """`epilogue(a @ b, *inputs)`, with sums in f32 and the inputs broadcast to the result.

    With `gate`, it is `epilogue(a @ b, a @ gate, *inputs)`. The result has the type of `out`, else `out_dtype`, else
    that of the operands, or bf16 if those are fp8. `fast_accumulation` leaves fp8 sums to the tensor cores, which keep
    fewer bits on Hopper. `options` are those of a launch: `arch`, `backend`, `device`, `stream` and `debug`.
    """
    left = ctm.as_array_view(a, "a")
    rights = [ctm.as_array_view(b, "b"), *([] if gate is None else [ctm.as_array_view(gate, "gate")])]
    shape = _result_shape(left, rights)
    if not callable(epilogue) and (epilogue is not None or inputs or gate is not None):
        raise ctm.LaunchError("`epilogue` must be a function of the sum, then of the gate's sum and the inputs if any")
    if out is None:
        out = ctm.empty(shape, out_dtype or (ctm.BFloat16 if left.itemsize == 1 else left.dtype), like=left)
    result = ctm.as_array_view(out, "out")
    if result.shape != shape:
        raise ctm.LaunchError(f"`out` has the shape {result.shape}, but the result has {shape}")
    if out_dtype is not None and ctm.as_dtype(out_dtype).numpy != result.dtype.numpy:
        raise ctm.LaunchError(f"`out` holds {result.dtype}, but `out_dtype` is {ctm.as_dtype(out_dtype)}")
    extras = [broadcast_input(index, tensor, shape) for index, tensor in enumerate(inputs)]
    ctm.placement(left, *rights, result, *extras, **options)

    if not result.size or not left.shape[-1]:
        empty_sum, count = epilogue or identity, len(rights)
        elementwise(
            lambda _, *rest: empty_sum(*[ctm.Float32(0)] * count, *rest), result, *extras, out=result, **options
        )
        return out
    if result.dtype is ctm.Bool:  # TMA moves bytes
        result, epilogue = result._replace(dtype=ctm.Uint8), _as_truth(epilogue or identity)
    left, *rights = (view.broadcast_to((*shape[:-2], *view.shape[-2:])) for view in (left, *rights))
    # One launch guards against its own overlap, but an early batch could overwrite a later one's operands.
    overlaps = len(shape) > 3 and any(map(result.may_overlap, (left, *rights, *extras)))
    written = ctm.as_array_view(ctm.empty(shape, result.dtype, like=result)) if overlaps else result
    promote = left.itemsize == 1 and not fast_accumulation
    _multiply(_Operands(left, rights, written, extras, epilogue), promote, config, options)
    if overlaps:
        copy_into(result, written, options)
    return out
