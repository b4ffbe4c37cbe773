"""Writing a tensor map on the device, and the fences that show it to TMA."""

from __future__ import annotations

from ..ir.memory import Space
from ..targets import SINCE_SM90, SPECIFIC_SINCE_SM90
from ..types.dtypes import Uint32, Uint64
from .declaration import Collective, Instruction

TENSOR_MAP_BYTES = 128
ELEMENT_TYPES = {"i32": 3, "i64": 5, "f16": 6, "f32": 7, "f64": 9, "bf16": 10}
UNSIGNED_TYPES = {8: 0, 16: 1, 32: 2, 64: 4}  # by bits, for every other type
SWIZZLE_MODES = {32: 1, 64: 2, 128: 3}  # by bytes

_FENCE = "tensormap::generic"
COPY_AND_RELEASE = Instruction(
    "tensormap.cp_fenceproxy",
    f"tensormap.cp_fenceproxy.global.shared::cta.{_FENCE}.release.gpu.sync.aligned [$0], [$1], {TENSOR_MAP_BYTES};",
    (),
    (Space.GLOBAL, Space.SHARED),
    SINCE_SM90,
    collective=Collective.WARP,
)
ACQUIRE = Instruction(
    "fence.proxy.tensormap", f"fence.proxy.{_FENCE}.acquire.gpu [$0], {TENSOR_MAP_BYTES};", (), (Uint64,), SINCE_SM90
)


def replace(field: str, axis: int | None = None, constant: int | None = None) -> Instruction:
    """Operands: the map, and the new value unless that is a `constant`."""
    kind = Uint64 if field in ("global_address", "global_stride") else Uint32
    operands = ", ".join(map(str, ["[$0]", *[axis] * (axis is not None), "$1" if constant is None else constant]))
    ptx = f"tensormap.replace.tile.{field}.shared::cta.b1024.b{kind.bits} {operands};"
    return Instruction("tensormap.replace", ptx, (), (Space.SHARED, *[kind] * (constant is None)), SPECIFIC_SINCE_SM90)
