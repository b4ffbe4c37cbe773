"""From an accumulator to the A operand of the next product.

In both, the four lanes of a quad share a row. Lane t of an accumulator has columns 2t and 2t + 1 of every 8. Lane t of
A has one word of every four: the same columns for 16-bit types, but 4t to 4t + 3 of every 16 for 8-bit ones, and t of
every 4 for tf32. Those two take shuffles.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ctm_py as ctm
import cute_layout as cl
from cute_ir.atoms.warps import MmaAtom
from cute_ir.ir.memory import reinterpret
from cute_ir.types.arithmetic import select

from ..tensor.fragment import Fragment

QUAD = 4


def _from_quad(value: Any, member: Any) -> Any:
    return ctm.warp.shuffle(value, (ctm.warp.lane() & -QUAD) + member)


def _row_of_bytes(row: Sequence[Any]) -> list[Any]:
    member, words = ctm.warp.lane() % QUAD, []
    for word in reinterpret(row, ctm.Uint32):
        low, high = (_from_quad(word, member % 2 * 2 + side) for side in (0, 1))
        words.append(select(member < 2, low & 0xFFFF | high << 16, low >> 16 | high & 0xFFFF0000))
    return reinterpret(words, row[0].dtype)


def _row_of_words(row: Sequence[Any]) -> list[Any]:
    member = ctm.warp.lane() % QUAD
    return [
        select(member % 2 == 0, *(_from_quad(value, 2 * half + member // 2) for value in row[at : at + 2]))
        for at in range(0, len(row), 2)
        for half in (0, 1)
    ]


_ROW_EXCHANGES: dict[int, Callable[[Sequence[Any]], list[Any]]] = {8: _row_of_bytes, 16: list, 32: _row_of_words}


def accumulator_as_a(values: Fragment, atom: MmaAtom, permuted: bool = False) -> Fragment:
    shape, depth = values.shape, atom.shape_mnk[2]
    if cl.rank(shape) != 3 or cl.leaves(shape[0])[:2] != (2, 2) or atom.dtype.bits not in _ROW_EXCHANGES:
        raise ctm.KernelError(f"{values} does not have the shape of an accumulator", remedy="Pass sums.load().")
    blocks, steps_m, steps_n = cl.size(shape[0]) // 4, cl.size(shape[1]), cl.size(shape[2])
    if 8 * blocks * steps_n % depth:
        raise ctm.KernelError(f"{8 * blocks * steps_n} columns are no multiple of this MMA's K, which is {depth}")
    by_row = values.to(atom.dtype).reshape((2, 2, blocks, steps_m, steps_n))
    exchange = list if permuted else _ROW_EXCHANGES[atom.dtype.bits]
    rows = {(m, half): exchange(by_row[None, half, None, m, None].values) for m in range(steps_m) for half in (0, 1)}
    word, each, steps_k = 32 // atom.dtype.bits, depth // QUAD, 8 * blocks * steps_n // depth
    ordered = (
        value
        for k in range(steps_k)
        for m in range(steps_m)
        for first in range(k * each, (k + 1) * each, word)
        for half in (0, 1)
        for value in rows[m, half][first : first + word]
    )
    return Fragment(ordered, (atom.a_layout.shape[1], steps_m, steps_k))
