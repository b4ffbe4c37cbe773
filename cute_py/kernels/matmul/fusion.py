"""The host's side of a fused epilogue, which dense and block-scaled products share."""

from __future__ import annotations

from collections.abc import Sequence

import ctm_py as ctm
from cute_py import host

from ..pointwise.call import ScalarFunction, identity, map_into
from .config import Fusion


def epilogue_inputs(
    epilogue: ScalarFunction | None, inputs: Sequence[ctm.Array], shape: tuple[int, ...], gated: bool = False
) -> list[ctm.ArrayView]:
    """Broadcast to the result."""
    if not callable(epilogue) and (epilogue is not None or inputs or gated):
        taken = "the product, the gate's product" if gated else "the product"
        raise ctm.LaunchError(f"`epilogue` must be a function of {taken} and then the inputs, if any")
    return [host.broadcast_view(array, f"inputs[{index}]", shape) for index, array in enumerate(inputs)]


def fusion_of(function: ScalarFunction | None, inputs: Sequence[ctm.ArrayView], c: ctm.ArrayView) -> Fusion:
    """A thread reads an input's element before its warpgroup stores that place, so c itself may be an input."""
    varies = tuple(tuple(map(bool, view.strides)) for view in inputs)
    return Fusion(function, varies, in_place=any(host.is_same_view(view, c) for view in inputs))


def store_empty_products(
    c: ctm.ArrayView,
    function: ScalarFunction | None,
    count: int,
    inputs: Sequence[ctm.ArrayView],
    options: ctm.LaunchOptions,
) -> None:
    """Where K is 0, so are the `count` accumulators."""
    then = function or identity
    map_into(c, lambda _, *rest: then(*[ctm.Float32(0)] * count, *rest), [c, *inputs], options)
