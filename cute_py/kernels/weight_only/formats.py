"""Quantised weights as kernels take them, whichever class holds them on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, cast

import ctm_py as ctm
import cute_py as cute
from cute_py import host
from cute_py.host import BlockScaled, Int4Weights

from ..pointwise.call import ScalarFunction, identity

Quantized: TypeAlias = Int4Weights | BlockScaled

WHOLE_ROW = 1 << 30  # a block's length, for weights with one scale to a row
SCALE_CHUNK = (128, 4)


class WeightFormat(NamedTuple):
    """`block` is the rows and the run of K that share a scale. `is_ragged` chunks of scales end in padding."""

    packing: cute.Packing | None
    block: tuple[int, int]
    is_chunked: bool = False
    is_ragged: bool = False
    exponent: int = 0  # the dequantised weights are the true ones times 2 to this power


class Weights(NamedTuple):
    """Each may have a first axis of batches. Scales that are not in chunks, and zero points, are (down, across)."""

    data: cute.Tensor
    scales: cute.Tensor
    zeros: cute.Tensor | None


class WeightViews(NamedTuple):
    """The same on the host."""

    data: ctm.ArrayView
    scales: ctm.ArrayView
    zeros: ctm.ArrayView | None

    def argument(self) -> Weights:
        return Weights(*cast("tuple[cute.Tensor, cute.Tensor, cute.Tensor | None]", self))

    def at(self, batch: int) -> WeightViews:
        return WeightViews(self.data.at(batch), self.scales.at(batch), self.zeros and self.zeros.at(batch))


def group_length(group_size: int) -> int:
    return group_size if 0 < group_size < WHOLE_ROW else WHOLE_ROW


def weight_format(weights: Quantized, name: str) -> WeightFormat:
    if isinstance(weights, Int4Weights):
        return WeightFormat(weights.PACKING, (1, group_length(weights.group_size)))
    if not isinstance(weights, BlockScaled):
        raise ctm.LaunchError(
            f"`{name}` must be quantised weights, such as `quantize` or `from_gptq` makes, not {type(weights).__name__}"
        )
    form = weights.form
    if form.bits not in (4, 8):
        raise ctm.LaunchError(f"weights for 16-bit activations have 4 or 8 bits, and `{name}` is in {weights.format}")
    block, packing = form.scaling.block, cute.Packing(form.element) if form.bits == 4 else None
    is_ragged = bool(form.is_chunked and weights.shape[-1] % (block * SCALE_CHUNK[1]) != 0)
    exponent = -8 if form.scaling.dtype is ctm.Float8E4M3 else 0  # which spares `cute.dequantize` a product
    return WeightFormat(packing, (form.block_rows, block), form.is_chunked, is_ragged, exponent)


def weight_views(weights: Quantized, options: ctm.LaunchOptions) -> WeightViews:
    """As TMA can load them. What it cannot is copied."""
    data, scales = host.loadable(weights.data_view(), options, rows_only=True), weights.scale_view()
    if isinstance(weights, Int4Weights):
        zeros = weights.zero_view()
        scales = host.transposed(host.loadable(scales, options, rows_only=True))
        return WeightViews(data, scales, zeros and host.transposed(host.loadable(zeros, options, rows_only=True)))
    if not weights.form.is_chunked:
        return WeightViews(data, host.loadable(scales, options), None)
    if not host.has_vectors(scales):
        moved = host.scratch(scales.shape, ctm.Uint8, like=scales)._replace(dtype=scales.dtype)
        host.copy_into(moved, scales, options)
        scales = moved
    return WeightViews(data, scales, None)


def with_tensor_scales(
    matrices: Sequence[Quantized], form: WeightFormat, epilogue: ScalarFunction | None, shape: tuple[int, ...]
) -> tuple[ScalarFunction | None, list[ctm.ArrayView]]:
    """The epilogue after each product's own factor, and the inputs that this takes before the epilogue's."""
    scales = [weights.tensor_scale_view() if isinstance(weights, BlockScaled) else None for weights in matrices]
    has_scale, undo = tuple(view is not None for view in scales), 2.0**-form.exponent
    if not any(has_scale) and not form.exponent:
        return epilogue, []
    count, then = len(matrices), epilogue or identity

    def scaled(*values: ctm.Scalar) -> ctm.Number:
        products, rest = [acc * undo for acc in values[:count]], list(values[count:])
        return then(*[acc * rest.pop(0) if has else acc for acc, has in zip(products, has_scale, strict=True)], *rest)

    def for_each_batch(view: ctm.ArrayView) -> ctm.ArrayView:
        return view.with_layout(shape, (view.strides[0] if view.size > 1 else 0, *[0] * (len(shape) - 1)))

    return scaled, [for_each_batch(view) for view in scales if view is not None]
