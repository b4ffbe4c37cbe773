"""`swiglu`: the gate of a transformer's feed-forward layer."""

from __future__ import annotations

from typing import Any

import ctm_py as ctm

from ..rows.launch import columns, float_output, float_view, require_one_device
from .activations import silu
from .call import elementwise


def _gated(gate: Any, up: Any) -> Any:
    return silu(gate) * up


@ctm.replayed
def swiglu(gate: Any, up: Any = None, *, out: Any = None, **options: Any) -> Any:
    """silu(gate) * up, in f32. Without `up`, they are the two halves of `gate`'s last axis.

    `options` are those of a launch.
    """
    gates = float_view(gate, "gate")
    if up is None:
        half, odd = divmod(gates.shape[-1], 2)
        if odd:
            raise ctm.LaunchError(f"without `up`, the last axis of `gate` must be even, but its shape is {gates.shape}")
        gates, ups = columns(gates, 0, half), columns(gates, half, 2 * half)
    else:
        ups = float_view(up, "up", gates.shape)
    out, result = float_output(out, "out", gates)
    require_one_device(gate=gates, up=ups, out=result)
    elementwise(_gated, gates, ups, out=result, **options)
    return out
