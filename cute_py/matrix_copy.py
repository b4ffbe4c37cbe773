"""ldmatrix and stmatrix between a tile in shared memory and the threads that hold it by a thread-value layout."""

from __future__ import annotations

import math
from typing import Any

import cute_layout as cl
from cute_ir import tensor_ops
from cute_ir.atoms import MatrixCopyAtom
from cute_layout import Layout

from .allocation import register_tensor
from .fragment import Fragment
from .tensor import Tensor, TensorMut


def _partition(tile: Tensor, holders: Layout, thread: Any, store: bool) -> tuple[MatrixCopyAtom, Tensor, TensorMut]:
    """The atom, the rows that this thread addresses, and registers for its values."""
    values = cl.size(holders[1])
    neighbours_adjoin = cl.composition(tile.layout, holders)(0, 1) == 1
    atom = MatrixCopyAtom(store, math.gcd(values // 2, 4), transpose=not neighbours_adjoin)
    each = 2 * atom.count
    rows_by_holder = cl.composition(cl.right_inverse(atom.register_layout), atom.memory_layout)
    rows = cl.composition(cl.zipped_divide(holders, (atom.threads, each)), (rows_by_holder, None))
    mine = tile.compose(rows)[(thread % atom.threads, None), (thread // atom.threads, None)]
    return atom, mine, register_tensor(tile.dtype, (each, values // each), name=atom.name)


def store_matrix(tile: Tensor, values: Fragment, holders: Layout, thread: Any) -> None:
    """`holders` maps (thread, value) to an index into the tile. Whole warps call it."""
    atom, rows, registers = _partition(tile, holders, thread, store=True)
    registers.store(values)
    tensor_ops.copy(atom, registers._view, rows._view)


def load_matrix(tile: Tensor, holders: Layout, thread: Any) -> Fragment:
    """This thread's values of the tile. Whole warps call it."""
    atom, rows, registers = _partition(tile, holders, thread, store=False)
    tensor_ops.copy(atom, rows._view, registers._view)
    return Fragment(registers.load(), holders.shape[1])
