"""Block-scaled matrices: narrow floats, with one scale for each run of 16 or 32 along a row."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import ctm_py as ctm
from ctm_py.interop.dynamo import opaque_to_dynamo
from cute_ir.atoms.tcgen05 import Scaling
from cute_layout import ceil_div

from ..mma.scales import CHUNK, CHUNK_BYTES


class BlockFormat(NamedTuple):
    element: ctm.DType
    scaling: Scaling
    largest: float

    @property
    def per_byte(self) -> int:
        return int(8 // self.element.bits)

    @property
    def stored(self) -> ctm.DType:
        return ctm.Uint8 if self.per_byte == 2 else self.element


BLOCK_FORMATS = {
    "mxfp8": BlockFormat(ctm.Float8E4M3, Scaling(ctm.Float8E8M0, 32), 448.0),
    "mxfp8_e5m2": BlockFormat(ctm.Float8E5M2, Scaling(ctm.Float8E8M0, 32), 57344.0),
    "mxfp4": BlockFormat(ctm.Float4E2M1, Scaling(ctm.Float8E8M0, 32), 6.0),
    "nvfp4": BlockFormat(ctm.Float4E2M1, Scaling(ctm.Float8E4M3, 16), 6.0),
}


def block_format(name: str) -> BlockFormat:
    if name not in BLOCK_FORMATS:
        raise ctm.LaunchError(f"the block-scaled formats are {', '.join(BLOCK_FORMATS)}, not {name!r}")
    return BLOCK_FORMATS[name]


def byte_view(array: Any, name: str, dtype: ctm.DType) -> ctm.ArrayView:
    """An array of `dtype`, or of its bytes, as one of `dtype`."""
    if str(getattr(array, "dtype", "")) == "torch.float4_e2m1fn_x2":
        array = array.view(sys.modules["torch"].uint8)
    view = ctm.as_array_view(array, name)
    if view.dtype not in (dtype, ctm.Uint8):
        wanted = "Uint8, with two values in each" if dtype is ctm.Uint8 else f"{dtype} or Uint8"
        raise ctm.LaunchError(f"`{name}` holds {view.dtype}, but this format needs {wanted}")
    return view._replace(dtype=dtype)


def _chunk_counts(shape: tuple[int, int], form: BlockFormat) -> tuple[int, int]:
    """How many chunks the scales of a (rows, K) matrix take, down and across."""
    if shape[1] % form.scaling.block:
        raise ctm.LaunchError(f"a row of {shape[1]} elements is not made of whole blocks of {form.scaling.block}")
    return ceil_div(shape[0], CHUNK[0]), ceil_div(shape[1] // form.scaling.block, CHUNK[1])


def scale_bytes(shape: tuple[int, int], form: BlockFormat) -> int:
    down, across = _chunk_counts(shape, form)
    return down * across * CHUNK[0] * CHUNK[1]


@dataclass(frozen=True, eq=False)
class BlockScaled:
    """A (rows, K) matrix whose element (r, k) is `data[r, k] × scale[r, k // block] × tensor_scale`.

    `data` holds fp8 values, or bytes of two fp4 values with the first in the low half. `scales` is contiguous, in the
    chunks of 128 × 4 that cuBLAS and `torch._scaled_mm` take, whose padding may hold anything; `from_row_scales`
    takes a plain matrix of them. `tensor_scale` is None, or an array of one f32 beside the others.
    """

    data: Any
    scales: Any
    format: str
    tensor_scale: Any = None

    @opaque_to_dynamo
    def __post_init__(self) -> None:
        self.scale_chunks()
        self.tensor_scale_view()

    @property
    def form(self) -> BlockFormat:
        return block_format(self.format)

    @property
    def shape(self) -> tuple[int, int]:
        rows, stored = self.data_view().shape
        return rows, stored * self.form.per_byte

    @opaque_to_dynamo
    def data_view(self) -> ctm.ArrayView:
        view = byte_view(self.data, "data", self.form.stored)
        if len(view.shape) != 2:
            raise ctm.LaunchError(f"`data` must be a matrix, but has the shape {view.shape}")
        return view

    @opaque_to_dynamo
    def scale_chunks(self) -> ctm.ArrayView:
        """The scales as kernels take them: (chunks down, chunks across, 2, 256). See `cute.scale_tile`."""
        view, needed = byte_view(self.scales, "scales", self.form.scaling.dtype), scale_bytes(self.shape, self.form)
        step, contiguous = 1, True
        for extent, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
            step, contiguous = step * extent, contiguous and (extent == 1 or stride == step)
        if view.size != needed or (needed and not contiguous):
            raise ctm.LaunchError(
                f"a {self.shape} matrix in {self.format} needs {needed} contiguous scales, but `scales` has the shape "
                f"{view.shape} and the strides {view.strides}. For a plain matrix of scales, call `from_row_scales`."
            )
        down, across = _chunk_counts(self.shape, self.form)
        chunk = CHUNK_BYTES[0] * CHUNK_BYTES[1]
        return view.with_layout((down, across, *CHUNK_BYTES), (max(across, 1) * chunk, chunk, CHUNK_BYTES[1], 1))

    @opaque_to_dynamo
    def tensor_scale_view(self) -> ctm.ArrayView | None:
        if self.tensor_scale is None:
            return None
        view = ctm.as_array_view(self.tensor_scale, "tensor_scale")
        if view.size != 1 or view.dtype is not ctm.Float32:
            raise ctm.LaunchError(f"`tensor_scale` must be an array of one f32, not {view.shape} of {view.dtype}")
        return view.with_layout((1,), (1,))
