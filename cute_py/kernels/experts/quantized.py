"""16-bit rows by quantised experts, which are dequantised on their way to the MMA as in `weight_only_gemm`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ctm_py as ctm
import cute_py as cute
from cute_py import host
from cute_py.host import BlockScaled, Int4Weights

from ..pointwise.call import ScalarFunction
from ..weight_only.dequantizer import Dequantizer
from ..weight_only.formats import (
    SCALE_CHUNK,
    WeightFormat,
    Weights,
    checked_operands,
    weight_views,
    with_tensor_scales,
)
from .config import GroupedConfig, GroupedShape
from .formats import Plain, part_of_rows
from .kernel import GroupedOperands

_FEW_ROWS = 16
_CTAS_PER_SM = {64: 3, 128: 2}  # for few rows, by the tile's N: more warps hide more of the unpacking's latency


@dataclass(frozen=True, kw_only=True)
class QuantizedOperands(GroupedOperands):
    """`bs` hold the codes, and `extras` the scales of each and then the zero points of those that have any."""

    has_zeros: tuple[bool, ...]
    form: WeightFormat

    def _dequantizer(self, tile: tuple[int, int, int]) -> Dequantizer:
        given = list(self.extras[len(self.bs) :])
        zeros = [given.pop(0) if has else None for has in self.has_zeros]
        return Dequantizer([*map(Weights, self.bs, self.extras, zeros)], self.form, self.a.dtype, tile[1:])

    def require_shapes(self, rows: ctm.Index, groups: ctm.Index) -> None:
        ctm.require_tensor(self.a, shape=(rows, self.bs[0].shape[2] * (8 // self.form.bits)))
        for b in self.bs:
            ctm.require_tensor(b, shape=(groups, *self.bs[0].shape[1:]))

    def mainloop(self, **options: Any) -> cute.Mainloop:
        rows, width, _ = tile = options["tile"]
        ctas = _CTAS_PER_SM.get(width, 1) if rows <= _FEW_ROWS and ctm.target().supports("wgmma") else 1
        return super().mainloop(**self._dequantizer(tile).options, ctas_per_sm=ctas, **options)

    def fetch(self, mainloop: cute.Mainloop, tile: cute.GroupTile, k: ctm.Index) -> Sequence[cute.Tensor]:
        return [self.tile_of_a(mainloop, tile, k), *self._dequantizer(mainloop.tile).tiles(tile.n, k, tile.group)]


@host.cached
def choose_quantized(target: ctm.Target, multiprocessors: int, shape: GroupedShape, bits: int) -> GroupedConfig:
    """A tile of about twice the mean rows holds most groups whole, so their weights are unpacked once."""
    heights: tuple[int, ...]
    if target.supports("wgmma"):
        heights = (8, 16, 64, 128, 256) if shape.products == 1 and shape.mean_rows >= 256 else (8, 16, 64, 128)
    else:
        heights = (16, 64, 128) if target.supports("tcgen05") or shape.products == 1 else (16, 64)
    rows = next((rows for rows in heights if rows >= 2 * shape.mean_rows + 4), heights[-1])
    if not target.supports("wgmma"):
        return GroupedConfig((rows, 128, 128 if target.supports("tcgen05") else 64), (1, 1))
    if rows > _FEW_ROWS:
        depth = 64 if rows * shape.products > 128 else 128
        return GroupedConfig((rows, 128, depth), (1, 2 if rows > 128 else 1), stream_b=rows < 128)
    width = 128 if shape.tiles(rows, 128) >= 2 * multiprocessors else 64
    return GroupedConfig((rows, width, max(1024 // bits // shape.products, 128)), (1, 1), stream_b=True)


class WeightOnly(Plain):
    """`a` is (rows, K) of f16 or bf16, and `b` and any gate are quantised weights of (groups, N, K)."""

    @classmethod
    def accepts(cls, a: object, b: object) -> bool:
        return isinstance(b, Int4Weights | BlockScaled)

    @classmethod
    def of_experts(cls, weights: Any, name: str, parts: int = 1) -> Sequence[object]:
        whole = weight_views(weights, name)
        unit = 1 if parts == 1 else parts * (SCALE_CHUNK if whole.form.is_chunked else whole.form.block)[0]
        if len(whole.shape) != 3 or whole.shape[1] % unit:
            rows = "rows" if unit == 1 else f"a multiple of {unit} rows"
            raise ctm.LaunchError(f"in {whole.format}, `{name}` must be (experts, {rows}, columns), not {whole.shape}")
        return [whole.map(functools.partial(part_of_rows, index=index, parts=parts)) for index in range(parts)]

    def __init__(self, a: Any, bs: Sequence[Any]) -> None:
        self._a = ctm.as_array_view(a, "a")
        self._matrices = checked_operands(self._a, bs)
        left, right = self._a.shape, self._matrices[0].shape
        if len(left) != 2 or len(right) != 3 or left[1] != right[2]:
            raise ctm.LaunchError(
                "with quantised weights, grouped_gemm multiplies (rows, K) by (groups, N, K), "
                f"but `a` is {left} and `b` is {right}"
            )
        self.views = [self._a, *(view for own in self._matrices for view in own[:3] if view is not None)]
        self.shape, self.result_type = GroupedShape(*left, right[1], right[0], len(bs)), self._a.dtype

    def choose(self, target: ctm.Target, multiprocessors: int) -> GroupedConfig:
        return choose_quantized(target, multiprocessors, self.shape, self._matrices[0].form.bits)

    def operands(self, offsets: ctm.ArrayView, options: ctm.LaunchOptions) -> GroupedOperands:
        a: Any = host.loadable(self._a, options, rows_only=True)
        data, scales, zeros = zip(*(own.loadable(options).argument() for own in self._matrices), strict=True)
        extras, has_zeros = (*scales, *filter(None, zeros)), tuple(own is not None for own in zeros)
        return QuantizedOperands(a, data, extras, has_zeros=has_zeros, form=self._matrices[0].form)

    def fused(
        self, function: ScalarFunction | None, inputs: list[ctm.ArrayView]
    ) -> tuple[ScalarFunction | None, list[ctm.ArrayView]]:
        scaled, factors = with_tensor_scales(self._matrices, function)
        return scaled, [*factors, *inputs]
