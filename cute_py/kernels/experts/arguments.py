"""The arguments of a mixture-of-experts layer, checked against each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ctm_py as ctm
from cute_py import host, vector_size

from .config import GroupedConfig
from .formats import HALVES, Plain
from .matrices import as_rows
from .registry import format_of
from .routing import check_choice
from .scaled import Scaled


@dataclass(frozen=True)
class MoeConfig:
    """The kernels of the two grouped GEMMs, in place of those that are chosen.

    With `gather`, the first reads each token's row where it lies, so no copy of it is made for each choice.
    """

    up: GroupedConfig | None = None
    down: GroupedConfig | None = None
    gather: bool = False


class Layer(NamedTuple):
    """`x`, `indices` and `weights` are matrices, and the experts' weights are as their formats take a `b`."""

    x: ctm.ArrayView
    indices: ctm.ArrayView
    weights: ctm.ArrayView
    gate_and_up: Sequence[object]
    down: object
    up_format: type[Plain]
    down_format: type[Plain]
    experts: int
    width: int
    activation_format: str | None  # to which each GEMM's rows are quantised


def checked_layer(
    x: ctm.ArrayView,
    indices: ctm.Array,
    weights: ctm.Array,
    gate_up: object,
    down: object,
    options: ctm.LaunchOptions,
    activation_format: str | None = None,
) -> Layer:
    if x.dtype not in HALVES or not x.shape:
        raise ctm.LaunchError(f"`x` must be (..., hidden) of f16 or bf16, not {x.shape} of {x.dtype.short_name}")
    chosen = ctm.as_array_view(indices, "indices")
    if chosen.dtype not in (ctm.Int32, ctm.Int64) or not chosen.shape or chosen.shape[:-1] != x.shape[:-1]:
        raise ctm.LaunchError(
            f"`indices` must be {(*x.shape[:-1], 'k')} of i32 or i64, not {chosen.shape} of {chosen.dtype.short_name}"
        )
    if not chosen.shape[-1]:
        raise ctm.LaunchError("`indices` must name at least one expert for each token")
    shares = host.float_view(weights, "weights", chosen.shape)
    host.require_one_device(x=x, indices=chosen, weights=shares)

    if activation_format is not None:
        host.block_format(activation_format)
    kinds = (Scaled, Scaled) if activation_format else (format_of(x, gate_up), format_of(x, down))
    gate_and_up, (lower,) = kinds[0].of_experts(gate_up, "gate_up", 2), kinds[1].of_experts(down, "down")
    first, second = (
        tuple(getattr(array, "shape", None) or ctm.as_array_view(array).shape) for array in (gate_up, down)
    )
    experts, width, hidden = first[0], first[1] // 2, x.shape[-1]
    if first[2] != hidden or second != (experts, hidden, width):
        raise ctm.LaunchError(
            f"with a hidden size of {hidden}, `gate_up` must be (experts, 2 · width, {hidden}) and `down` "
            f"(experts, {hidden}, width), not {first} and {second}"
        )
    for name, array, kind in zip(("gate_up", "down"), (gate_up, down), kinds, strict=True):
        if kind is Plain and (dtype := ctm.as_array_view(array).dtype) is not x.dtype:
            raise ctm.LaunchError(f"`{name}` must hold {x.dtype.short_name}, as `x` does, not {dtype.short_name}")
    if not hidden or not width or hidden % vector_size(x.dtype) or width % vector_size(x.dtype):
        raise ctm.LaunchError(
            f"the hidden size and the width must be positive multiples of 8, not {hidden} and {width}"
        )
    check_choice(1, experts)
    rows = [as_rows(view, options) for view in (x, chosen, shares)]
    return Layer(rows[0], rows[1], rows[2], gate_and_up, lower, *kinds, experts, width, activation_format)
