"""`swiglu`: the gate of a transformer's feed-forward layer, and its backward."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, TypeVar, Unpack, overload

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library

from .activations import silu
from .call import THREADS, map_into

TensorT = TypeVar("TensorT", bound=cute.Tensor)


def _gated(gate: ctm.Scalar, up: ctm.Scalar) -> ctm.Scalar:
    return silu(gate) * up


@ctm.kernel(block=THREADS)
def swiglu_backward_kernel(
    dy: cute.Tensor, gate: cute.Tensor, up: cute.Tensor, d_gate: cute.TensorMut, d_up: cute.TensorMut
) -> None:
    """Each thread takes one vector along the last axis."""
    for tensor in (gate, up, d_gate, d_up):
        ctm.require_tensor(tensor, shape=dy.shape)
    width = max(cute.vector_size(tensor.dtype) for tensor in (dy, gate, up))
    places = (cute.ceil_div(dy.shape[-1], width), *dy.shape[-2::-1])
    ctm.launch_with(grid=cute.ceil_div(math.prod(places), THREADS))

    def differentiate(part: cute.Layout, column: ctm.Index, row: list[ctm.Index]) -> None:
        def of(tensor: TensorT) -> TensorT:
            return tensor[(*row[::-1], None)].domain_offset(column).compose(part)

        d, g, u = (of(tensor).load().to(ctm.Float32) for tensor in (dy, gate, up))
        sigmoid = ctm.math.fast.reciprocal(1 + ctm.math.fast.exp(-g))
        activated = g * sigmoid
        of(d_gate).store(d * u * cute.apply(ctm.math.fma, activated, 1 - sigmoid, sigmoid))
        of(d_up).store(d * activated)

    cute.follow_previous_kernel()
    index = ctm.thread.index_1d()
    if index < math.prod(places):
        vector, *row = cute.idx2crd(index.to(dy.size.dtype), places)  # type: ignore[attr-defined]
        if dy.shape[-1] - vector * width >= width:
            differentiate(cute.Layout(width), vector * width, row)
        else:
            for column in ctm.runtime_range(vector * width, dy.shape[-1], unroll=1):
                differentiate(cute.Layout(1), column, row)


def _gates_and_ups(gate: ctm.Array, up: ctm.Array | None) -> tuple[ctm.ArrayView, ctm.ArrayView]:
    gates = host.float_view(gate, "gate")
    if up is not None:
        return gates, host.float_view(up, "up", gates.shape)
    half, odd = divmod(gates.shape[-1], 2)
    if odd:
        raise ctm.LaunchError(f"without `up`, the last axis of `gate` must be even, but its shape is {gates.shape}")
    return host.columns(gates, 0, half), host.columns(gates, half, 2 * half)


@overload
def swiglu_backward(
    gradient: ctm.Array, gate: ctm.ArrayT, up: None = ..., **options: Unpack[ctm.LaunchOptions]
) -> ctm.ArrayT: ...
@overload
def swiglu_backward(
    gradient: ctm.Array, gate: ctm.ArrayT, up: ctm.Array, **options: Unpack[ctm.LaunchOptions]
) -> tuple[ctm.ArrayT, ctm.ArrayT]: ...
@library.function(
    ops=[
        library.Op(
            "packed_swiglu_backward(Tensor gradient, Tensor gate) -> Tensor",
            lambda gradient, gate: gate.new_empty(gate.shape),
        ),
        library.Op(
            "swiglu_backward(Tensor gradient, Tensor gate, Tensor up) -> (Tensor, Tensor)",
            lambda gradient, gate, up: (gate.new_empty(gate.shape), up.new_empty(up.shape)),
        ),
    ]
)
def swiglu_backward(
    gradient: ctm.Array, gate: ctm.ArrayT, up: ctm.Array | None = None, **options: Unpack[ctm.LaunchOptions]
) -> ctm.ArrayT | tuple[ctm.ArrayT, ctm.ArrayT]:
    """The gradients of `gate` and `up`, from that of `swiglu(gate, up)`. Without `up`, they are halves of one array."""
    gates, ups = _gates_and_ups(gate, up)
    dy = host.float_view(gradient, "gradient", gates.shape)
    host.require_one_device(gradient=dy, gate=gates, up=ups)
    d_gate: ctm.ArrayT = ctm.empty(ctm.as_array_view(gate).shape, gates.dtype, like=gates)
    d_up: ctm.ArrayT | None = None if up is None else ctm.empty(ups.shape, ups.dtype, like=gates)
    d_gates, d_ups, dy, gates, ups = host.with_fewest_axes(*_gates_and_ups(d_gate, d_up), dy, gates, ups, whole=0)
    swiglu_backward_kernel.launch(dy, gates, ups, d_gates, d_ups, **options)
    return d_gate if d_up is None else (d_gate, d_up)


def _gradients(gradient: ctm.Array, arguments: Mapping[str, Any], needed: Collection[str]) -> dict[str, object]:
    gate, up, options = arguments["gate"], arguments["up"], library.launch_options(arguments)
    if up is None:
        return {"gate": swiglu_backward(gradient, gate, **options)}
    return dict(zip(("gate", "up"), swiglu_backward(gradient, gate, up, **options), strict=True))


def _fake(gate: Any, up: object = None) -> object:
    return gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2) if up is None else gate.shape)


@library.function(
    backward=ctm.Backward(_gradients), ops=[library.Op("swiglu(Tensor gate, Tensor? up=None) -> Tensor", _fake)]
)
def swiglu(
    gate: ctm.ArrayT,
    up: ctm.Array | None = None,
    *,
    out: ctm.ArrayT | None = None,
    **options: Unpack[ctm.LaunchOptions],
) -> ctm.ArrayT:
    """silu(gate) * up, in f32. Without `up`, they are the two halves of `gate`'s last axis.

    `options` are those of a launch.
    """
    gates, ups = _gates_and_ups(gate, up)
    out, result = host.output(out, "out", gates.shape, gates)
    host.require_one_device(gate=gates, up=ups, out=host.float_view(result, "out"))
    map_into(result, _gated, [gates, ups], options)
    return out
