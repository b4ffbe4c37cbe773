"""`gemm`: checks the operands, brings them into a form that the kernels take, and launches the chosen one."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Unpack

import ctm_py as ctm
from cute_py import host, library

from ..pointwise.call import ScalarFunction, identity, map_into
from .choice import choose_gemm
from .config import GemmConfig, GemmShape
from .fusion import epilogue_inputs, fusion_of, store_empty_products
from .kernel import persistent_gemm

_OPERAND_TYPES = (ctm.Float16, ctm.BFloat16, ctm.Float8E4M3, ctm.Float8E5M2)


@dataclass(frozen=True)
class _Operands:
    """c = function(a @ b for each of `bs`, *inputs), with the inputs broadcast to c's shape."""

    a: ctm.ArrayView
    bs: list[ctm.ArrayView]
    c: ctm.ArrayView
    inputs: list[ctm.ArrayView]
    function: ScalarFunction | None

    def map(self, change: Callable[[ctm.ArrayView], ctm.ArrayView]) -> _Operands:
        return _Operands(
            change(self.a), [*map(change, self.bs)], change(self.c), [*map(change, self.inputs)], self.function
        )


class _Request(NamedTuple):
    """What the caller says about how to multiply."""

    promote: bool
    batch_invariant: bool
    config: GemmConfig | None


def _result_shape(a: ctm.ArrayView, bs: list[ctm.ArrayView]) -> tuple[int, ...]:
    b = bs[0]
    if min(len(a.shape), len(b.shape)) < 2 or a.shape[-1] != b.shape[-2]:
        raise ctm.LaunchError(f"gemm multiplies (..., M, K) by (..., K, N), but `a` is {a.shape} and `b` is {b.shape}")
    if any(other.dtype is not a.dtype for other in bs) or a.dtype not in _OPERAND_TYPES:
        types = " and ".join(view.dtype.short_name for view in (a, *bs))
        raise ctm.LaunchError(f"gemm needs operands of one type out of f16, bf16, e4m3 and e5m2, not {types}")
    if bs[-1].shape != b.shape:
        raise ctm.LaunchError(f"`gate` must have the shape of `b`, {b.shape}, not {bs[-1].shape}")
    try:
        return (*ctm.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    except ValueError:
        raise ctm.LaunchError(f"the batches do not broadcast: `a` is {a.shape} and `b` is {b.shape}") from None


def _merge_batches(view: ctm.ArrayView) -> ctm.ArrayView:
    return view.with_layout((view.shape[0] * view.shape[1], *view.shape[2:]), view.strides[1:])


def _of_partials(function: ScalarFunction | None, splits: int) -> ScalarFunction:
    """The function of `splits` partial products and the inputs. They are added in order, so every run agrees."""
    return lambda *values: (function or identity)(functools.reduce(operator.add, values[:splits]), *values[splits:])


def _as_truth(function: ScalarFunction) -> ScalarFunction:
    return lambda *values: ctm.Bool(function(*values))


def _launch(operands: _Operands, request: _Request, options: ctm.LaunchOptions) -> None:
    c = host.with_tidy_strides(operands.c)
    shared = [
        view.at(0) if len(view.shape) == 3 and not view.strides[0] else view for view in (operands.a, *operands.bs)
    ]
    eight_bit = operands.a.itemsize == 1  # the tensor cores transpose only 16-bit operands
    a = host.loadable(shared[0], options, rows_only=eight_bit)
    b, *gates = (
        host.transposed(host.loadable(host.transposed(view), options, rows_only=eight_bit)) for view in shared[1:]
    )

    target, sms = ctm.placement(a, **options)
    library.require_target(gemm, target)
    input_axes = sum(stride != 0 for view in operands.inputs for stride in view.strides[-2:])
    shape = GemmShape(
        math.prod(c.shape[:-2]),
        m=c.shape[-2],
        n=c.shape[-1],
        k=a.shape[-1],
        bits=a.dtype.bits,
        multiprocessors=sms,
        products=len(operands.bs),
        promote=request.promote,
        may_split=len(c.shape) == 2 and not gates and not request.batch_invariant,
        whole_lines=all(max(view.strides[-2:]) * view.itemsize % 128 == 0 for view in (a, b)),
        transposed=(a.strides[-1] != 1, any(view.strides[-2] != 1 for view in (b, *gates))),
        input_axes=None if operands.function is None else input_axes,
    )
    config, splits = (request.config, 1) if request.config else choose_gemm(target, shape)
    if splits > 1:
        partial = host.padded_matrices((splits, *c.shape), ctm.Float32, like=c)
        persistent_gemm.launch(a, b, partial, config=config, **options)
        parts = [partial.at(part).with_layout(c.shape, partial.strides[1:]) for part in range(splits)]
        map_into(c, _of_partials(operands.function, splits), [*parts, *operands.inputs], options)
        return

    gate = gates[0] if gates else None
    with host.written_safely(c, options, in_place=operands.inputs, apart=[a, b, gate], tma=True) as written:
        fusion = fusion_of(operands.function, operands.inputs, written)
        persistent_gemm.launch(a, b, written, *operands.inputs, gate=gate, fusion=fusion, config=config, **options)


def _multiply(operands: _Operands, request: _Request, options: ctm.LaunchOptions) -> None:
    """Reduces the problem to one batch axis at most, with c's rows contiguous if its columns were."""
    c, views = operands.c, (operands.a, *operands.bs, operands.c, *operands.inputs)
    if len(c.shape) > 3 and all(view.strides[0] == view.strides[1] * view.shape[1] for view in views):
        return _multiply(operands.map(_merge_batches), request, options)
    if len(c.shape) > 3 or (len(c.shape) == 3 and c.shape[0] == 1):
        for batch in range(c.shape[0]):
            _multiply(operands.map(functools.partial(ctm.ArrayView.at, index=batch)), request, options)
        return
    if c.strides[-2] == 1 and c.strides[-1] != 1 and len(operands.bs) == 1:  # cᵀ = bᵀ @ aᵀ
        flipped = operands.map(host.transposed)
        operands = replace(flipped, a=flipped.bs[0], bs=[flipped.a])
    _launch(operands, request, options)


def _has_backward(arguments: Mapping[str, Any]) -> bool:
    wide = all(hasattr(arguments[name], "requires_grad") and arguments[name].itemsize == 2 for name in "ab")
    return wide and arguments.get("epilogue") is None


def _gradients(gradient: Any, arguments: Mapping[str, Any], needed: Collection[str]) -> dict[str, object]:
    a, b, options = arguments["a"], arguments["b"], library.launch_options(arguments)
    gradient, found = gradient.to(a.dtype), {}
    for name, left, right, operand in (("a", gradient, b.mT, a), ("b", a.mT, gradient, b)):
        if name not in needed:
            continue
        if operand.shape[:-2] == gradient.shape[:-2]:
            found[name] = gemm(left, right, **options)
        elif operand.ndim == 2:  # the batches join K, so that no product is kept for each
            found[name] = gemm(left.movedim(-2, 0).flatten(1), right.flatten(0, -2), **options)
        else:  # summed in f32 over the batches that it was broadcast to
            import torch

            whole = gemm(left, right, out_dtype=torch.float32, **options)
            found[name] = whole.sum_to_size(operand.shape).to(operand.dtype)
    return found


def _fake(a: Any, b: Any, out_dtype: object = None, batch_invariant: bool = False) -> object:
    import torch

    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return a.new_empty(shape, dtype=out_dtype or (torch.bfloat16 if a.itemsize == 1 else a.dtype))


@library.function(
    needs=["mma.sync"],
    backward=ctm.Backward(_gradients, covers=_has_backward),
    ops=[
        library.Op("gemm(Tensor a, Tensor b, ScalarType? out_dtype=None, bool batch_invariant=False) -> Tensor", _fake)
    ],
)
def gemm(
    a: ctm.ArrayT,
    b: ctm.Array,
    epilogue: ScalarFunction | None = None,
    *inputs: ctm.Array,
    gate: ctm.Array | None = None,
    out: ctm.ArrayT | None = None,
    out_dtype: ctm.DTypeLike | None = None,
    fast_accumulation: bool = False,
    batch_invariant: bool = False,
    config: GemmConfig | None = None,
    **options: Unpack[ctm.LaunchOptions],
) -> ctm.ArrayT:
    """`epilogue(a @ b, *inputs)`, accumulated in f32, with the inputs broadcast to the result.

    With `gate`, it is `epilogue(a @ b, a @ gate, *inputs)`. The result has the type of `out`, else `out_dtype`, else
    that of the operands, or bf16 if those are fp8. `fast_accumulation` leaves fp8's accumulation to the tensor cores,
    which keep fewer bits on Hopper. With `batch_invariant`, K is never split, so a row's bits do not depend on how many
    rows there are. `options` are those of a launch: `arch`, `backend`, `device`, `stream` and `debug`.
    """
    left = ctm.as_array_view(a, "a")
    rights = [ctm.as_array_view(b, "b"), *([] if gate is None else [ctm.as_array_view(gate, "gate")])]
    shape = _result_shape(left, rights)
    extras = epilogue_inputs(epilogue, inputs, shape, gated=gate is not None)
    if out is None and out_dtype is None and left.itemsize == 1:
        out_dtype = ctm.BFloat16
    out, result = host.output(out, "out", shape, left, out_dtype)
    ctm.placement(left, *rights, result, *extras, **options)

    if not result.size or not left.shape[-1]:
        store_empty_products(result, epilogue, len(rights), extras, options)
        return out
    if result.dtype is ctm.Bool:  # TMA moves bytes
        result, epilogue = result._replace(dtype=ctm.Uint8), _as_truth(epilogue or identity)
    left, *rights = (view.broadcast_to((*shape[:-2], *view.shape[-2:])) for view in (left, *rights))
    # One launch guards against its own overlap, but an early batch could overwrite a later one's operands.
    read = [left, *rights, *extras] if len(shape) > 3 else []
    request = _Request(left.itemsize == 1 and not fast_accumulation, bool(batch_invariant), config)
    with host.written_safely(result, options, apart=read) as written:
        _multiply(_Operands(left, rights, written, extras, epilogue), request, options)
    return out
