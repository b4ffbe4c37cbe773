"""4-bit operands in an MMA's thread-value layout, loaded a word or more at a time.

Of each 32 values along K, which are 16 bytes, mma.sync and wgmma give the lane t of a quad the pairs at 2t, 2t + 8,
2t + 16 and 2t + 24. In plain order that is one byte of each word, so every lane loads all four and picks its own. In
interleaved order the lane's eight values are the word t, with the two of a pair 16 bits apart:

    nibble    0  1  2  3  4  5  6  7    8  9 10 11 12 13 14 15   16 ...
    value     0  8 16 24  1  9 17 25    2 10 18 26  3 11 19 27    4 ...

Then one ldmatrix brings 32 values to each lane, and a pair becomes floats with no `prmt`.
"""

from __future__ import annotations

from typing import NamedTuple

import ctm_py as ctm
import cute_layout as cl
from cute_ir.lowering.accesses import element_offsets
from cute_ir.types.dtypes import DType, Scalar
from cute_layout import Layout

from ..copies.matrices import load_held
from ..tensor.allocation import register_tensor
from ..tensor.fragment import Fragment
from ..tensor.tensor import Tensor
from .interface import Subtile
from .relayout import QUAD

RUN = 32  # values in 16 bytes
_PER_WORD = 8


class Packing(NamedTuple):
    """How a tensor of bytes holds values of 4 bits along K: in plain order from the low half up, or `interleaved`."""

    dtype: DType
    interleaved: bool = False

    @property
    def order(self) -> Layout:
        """From a value's place in a run of 32 to its nibble's."""
        return Layout((2, QUAD, 4), (4, _PER_WORD, 1)) if self.interleaved else Layout(RUN)

    def pack(self, values: Fragment) -> Fragment:
        """Whole runs of 32 values, converted to `dtype`, as their bytes."""
        codes, nibbles = values.to(self.dtype), self._nibbles(len(values))
        return Fragment(codes[at] for at in sorted(range(len(values)), key=nibbles.__getitem__)).recast(ctm.Uint8)

    def unpack(self, stored: Fragment) -> Fragment:
        """The inverse of `pack`."""
        codes = stored.recast(ctm.Uint32).recast(self.dtype)
        return Fragment(codes[at] for at in self._nibbles(len(codes)))

    def _nibbles(self, count: int) -> list[int]:
        if count % RUN or self.dtype.bits != 4:
            raise ctm.KernelError(f"a packing holds whole runs of {RUN} values of 4 bits, not {count} of {self.dtype}")
        return element_offsets(cl.make_layout(self.order, Layout(count // RUN, RUN)))


def _leaves(layout: Layout) -> list[tuple[int, int]]:
    return [leaf for leaf in zip(cl.leaves(layout.shape), cl.leaves(layout.stride), strict=True) if leaf[0] > 1]


def _layout_of(leaves: list[tuple[int, int]]) -> Layout:
    return Layout(*zip(*leaves, strict=True))


def _own_bytes(words: list[Scalar], lane: ctm.Index) -> Scalar:
    """The byte `lane` of each of four words."""
    selector = ctm.Uint32(lane) * 0x11 + 0x40
    return ctm.prmt(ctm.prmt(words[0], words[1], selector), ctm.prmt(words[2], words[3], selector), (0, 1, 4, 5))


def load_packed(subtile: Subtile, tile: Tensor, packing: Packing) -> Fragment:
    """This thread's values of a subtile of an operand. `tile` is its (rows, K / 2) bytes in shared memory."""
    (rows, depth), (threads, values) = subtile.shape, subtile.holders
    if packing.dtype.bits != 4 or tile.dtype is not ctm.Uint8 or tile.space != "shared":
        raise ctm.KernelError(f"load_packed reads 4-bit values from Uint8 in shared memory, not {packing} from {tile}")
    by_thread = _leaves(cl.coalesce(threads))
    by_quads = by_thread[0] == (QUAD, 2 * rows)
    places = [divmod(offset, rows)[::-1] for offset in element_offsets(values)]
    span = max(column for _, column in places) + 1 + by_quads * 2 * (QUAD - 1)
    if span % RUN or any(stride >= rows and stride % (rows * RUN) for _, stride in by_thread[by_quads:]):
        raise ctm.KernelError(
            f"a thread or a quad must hold whole runs of {RUN} packed values, but does not in {subtile.shape}",
            remedy=f"Take a tile whose K is a multiple of {2 * RUN}.",
        )

    # The same threads and rows, with words for columns.
    whole_runs = not (by_quads and packing.interleaved)
    lanes = [(QUAD, 0 if whole_runs else rows)] if by_quads else []
    others = [(n, stride if stride < rows else stride // _PER_WORD) for n, stride in by_thread[by_quads:]]
    own_rows = [leaf for leaf in _leaves(values) if leaf[1] < rows]
    each, runs = 4 if whole_runs else 1, span // RUN
    held = _layout_of([(each, rows), *own_rows[:1], (runs, 4 * rows), *own_rows[1:]])
    registers = register_tensor(ctm.Uint32, held.shape, name=tile.name)
    rectangle = tile.recast(ctm.Uint32).local_tile((rows, depth // _PER_WORD), subtile.index)
    load_held(rectangle, cl.make_layout(_layout_of(lanes + others), held), subtile.thread, registers)

    words, codes = list(registers.load()), {}
    for at, offset in list(enumerate(element_offsets(held)))[::each]:
        run = words[at : at + each]
        run = [_own_bytes(run, subtile.thread % QUAD)] if by_quads and whole_runs else run
        codes[offset % rows, offset // (4 * rows)] = Fragment(run).recast(packing.dtype)

    def nibble(column: int) -> int:
        return column // _PER_WORD * 2 + column % 2 if by_quads and whole_runs else int(packing.order(column))

    own = (codes[row, column // RUN].values[nibble(column % RUN)] for row, column in places)
    return Fragment(own, subtile.value_shape)
