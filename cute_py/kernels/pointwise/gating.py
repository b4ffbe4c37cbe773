"""`swiglu`: the gate of a transformer's feed-forward layer."""

from __future__ import annotations

from typing import Any, Unpack

import ctm_py as ctm
from cute_py import host, library

from .activations import silu
from .call import map_into


def _gated(gate: ctm.Scalar, up: ctm.Scalar) -> ctm.Scalar:
    return silu(gate) * up


def _fake(gate: Any, up: object = None) -> object:
    return gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2) if up is None else gate.shape)


@library.function(ops=[library.Op("swiglu(Tensor gate, Tensor? up=None) -> Tensor", _fake)])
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
    gates = host.float_view(gate, "gate")
    if up is None:
        half, odd = divmod(gates.shape[-1], 2)
        if odd:
            raise ctm.LaunchError(f"without `up`, the last axis of `gate` must be even, but its shape is {gates.shape}")
        gates, ups = host.columns(gates, 0, half), host.columns(gates, half, 2 * half)
    else:
        ups = host.float_view(up, "up", gates.shape)
    out, result = host.output(out, "out", gates.shape, gates)
    host.require_one_device(gate=gates, up=ups, out=host.float_view(result, "out"))
    map_into(result, _gated, [gates, ups], options)
    return out
