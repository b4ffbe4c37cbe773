"""Tensor maps that a kernel writes itself, for tensors whose address, extents or strides only the device knows."""

from __future__ import annotations

from typing import TypeVar

import ctm_py as ctm
from cute_ir.instructions.tensor_maps import TENSOR_MAP_BYTES
from cute_ir.ir import tensor_maps
from cute_ir.types.dtypes import storage_bits

from ..tensor.tensor import Tensor, TensorMut
from ..tensor.tiling import mode_sizes

TensorT = TypeVar("TensorT", bound=Tensor)


@ctm.traced
class TensorMapSlot:
    """Room for one warp's tensor map: the slot at `index` of a `workspace` of bytes, which needs no clearing.

    No other warp of the grid may have that index. It also takes 128 bytes of shared memory, for that warp alone.
    """

    @staticmethod
    def workspace_size(slots: int) -> int:
        """In bytes, at any alignment."""
        return (slots + 1) * TENSOR_MAP_BYTES

    def __init__(self, workspace: TensorMut, index: ctm.Index) -> None:
        is_vector = isinstance(workspace, TensorMut) and workspace.rank == 1 and workspace.space == "global"
        if not is_vector or storage_bits(workspace.dtype) != 8 or type(workspace.stride[0]) is not int:
            raise ctm.KernelError(f"tensor maps need a contiguous cute.TensorMut of bytes, not {workspace!r}")
        self._workspace, self._index = workspace, index
        self._staging = ctm.allocate_shared(ctm.Uint32, ctm.warp.SIZE, TENSOR_MAP_BYTES, "tensor_map")

    def describe(self, tensor: TensorT, buffer: Tensor) -> TensorT:
        """Writes the map by which this warp copies between tiles of `tensor` and ones like `buffer`, in shared memory.

        The result is `tensor`, and its tiles go by that map until the next call. The modes of `buffer` run along the
        last axes of `tensor`. The whole warp calls it. It waits until the warp's TMA stores have read their buffers.
        """
        if not isinstance(tensor, Tensor) or tensor._view is not tensor._whole or tensor.rank < buffer.rank:
            raise ctm.KernelError(
                f"`describe` takes a whole tensor with at least the modes of its buffer, not {tensor!r}",
                remedy="Make it with cute.make_tensor, or with a slice such as x[start:stop].",
            )
        start = self._workspace.pointer
        offset = ctm.Int64(-start.address() % TENSOR_MAP_BYTES) + ctm.Int64(self._index) * TENSOR_MAP_BYTES
        assert 0 <= offset <= self._workspace.size - TENSOR_MAP_BYTES
        matrix = tensor.slice((*[0] * (tensor.rank - buffer.rank), *[None] * buffer.rank))
        tile = matrix.local_tile(mode_sizes(buffer.shape), (0,) * buffer.rank).coordinates().layout
        return tensor.__from_view__(
            tensor_maps.describe(tensor._view, tile, buffer._view, start + offset, self._staging)
        )
