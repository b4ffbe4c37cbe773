"""The scales of block-scaled matrices, in the layout that cuBLAS, PyTorch and the tensor cores share.

A matrix of (rows, count) scales is cut into chunks of 128 × 4, each of 512 contiguous bytes. Within a chunk, the scale
(r, c) is byte 16 × (r % 32) + 4 × (r // 32) + c. In global memory, the chunks follow each other row by row.
"""

from __future__ import annotations

from ctm_py import Index, KernelError
from cute_layout import Layout

from ..tensor.allocation import make_tensor
from ..tensor.tensor import Tensor, TensorMut

CHUNK = (128, 4)
CHUNK_BYTES = (2, 256)  # as two axes, since a TMA box spans at most 256 elements of one


def _chunks(shape: tuple[int, int]) -> tuple[int, int]:
    if shape[0] % CHUNK[0] or shape[1] % CHUNK[1]:
        raise KernelError(f"scales come in chunks of {CHUNK[0]} × {CHUNK[1]}, which do not make a tile of {shape}")
    return shape[0] // CHUNK[0], shape[1] // CHUNK[1]


def scale_layout(shape: tuple[int, int]) -> Layout:
    """A (rows, count) tile of scales in shared memory."""
    down, across = _chunks(shape)
    return Layout(((32, 4, down), (4, across)), ((16, 4, 512), (1, 512 * down)))


def _check_chunks(chunks: Tensor) -> None:
    if chunks.rank != 4:
        raise KernelError(f"`{chunks.name}` must be scales in chunks, shaped (rows / 128, count / 4, 2, 256)")


def scale_matrix(chunks: Tensor) -> TensorMut:
    """A global tensor of scales in chunks, indexed by (row, which block of the row)."""
    _check_chunks(chunks)
    (down, across), (row_step, column_step) = chunks.shape[:2], chunks.stride[:2]
    return make_tensor(chunks.pointer, Layout(((32, 4, down), (4, across)), ((16, 4, row_step), (1, column_step))))


def scale_tile(chunks: Tensor, shape: tuple[int, int], index: tuple[Index, Index]) -> Tensor:
    """A (rows, count) tile of a global tensor of scales in chunks, for TMA to load."""
    _check_chunks(chunks)
    whole_chunks = chunks.local_tile((*_chunks(shape), *CHUNK_BYTES), (*index, 0, 0)).select(3, 2, 0, 1)
    return whole_chunks.compose(scale_layout(shape))
