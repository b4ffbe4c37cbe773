"""A tensor map that the kernel writes: built in shared memory, copied to its slot, and acquired for TMA."""

from __future__ import annotations

from ..instructions import barriers, copies, tensor_maps, threads
from ..ir.core import Op, when
from ..ir.tma import TensorMap
from ..types.dtypes import Uint64, storage_bits


def _wait_for_copies() -> None:
    copies.BULK_COMMIT()
    copies.bulk_wait(0, reads_only=True)()


def lower_write_map(op: Op) -> None:
    """The operands are the slot, the staging words, the tensor's address, its extents and its strides in elements."""
    tensor_map: TensorMap = op.results[0]
    (slot, staging, start, *sizes), rank, bits = op.operands, len(tensor_map.box), storage_bits(tensor_map.dtype)
    element = tensor_maps.ELEMENT_TYPES.get(tensor_map.dtype.short_name, tensor_maps.UNSIGNED_TYPES[bits])
    staging[threads.special_register("laneid")()] = 0
    barriers.SYNC_WARP()
    with when(threads.ELECT()):
        tensor_maps.replace("global_address")(staging, start.address())
        tensor_maps.replace("rank", constant=rank - 1)(staging)
        tensor_maps.replace("elemtype", constant=element)(staging)
        swizzle = tensor_maps.SWIZZLE_MODES.get(tensor_map.swizzle_bytes, 0)
        tensor_maps.replace("swizzle_mode", constant=swizzle)(staging)
        for axis, (box, extent) in enumerate(zip(tensor_map.box, sizes, strict=False)):
            tensor_maps.replace("box_dim", axis, box)(staging)
            tensor_maps.replace("element_stride", axis, 1)(staging)
            tensor_maps.replace("global_dim", axis)(staging, extent)
        for axis, stride in enumerate(sizes[rank:]):
            tensor_maps.replace("global_stride", axis)(staging, Uint64(stride) * (bits // 8))
    _wait_for_copies()  # which may not have read the old map yet
    barriers.SYNC_WARP()
    tensor_maps.COPY_AND_RELEASE(slot, staging)
    tensor_maps.ACQUIRE(slot.address())
    _wait_for_copies()  # ptxas leaves out a wait for the acquire, as Triton found
    barriers.SYNC_WARP()
