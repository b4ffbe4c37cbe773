"""Whether threads can move their elements in vectors, and whether together they move a whole tile."""

from __future__ import annotations

import math

from ..arrays import Array, require_static
from ..integers import as_static, is_constant, known_divisor, power_of_two
from ..inverses import contiguous_run, placed_modes
from ..layout import Layout, is_empty, leaf_modes
from ..structure import is_static, size
from ..swizzle import AnyLayout, ComposedLayout, Swizzle, plain
from .mappings import first_repeat, is_injective
from .verdict import Counterexample, Verdict, address_table, every_offset

MATRIX_ROW_BITS = 128
MATRIX_ROWS = 8


def _bytes_text(bits: int) -> str:
    return f"{bits} bits" if bits % 8 else f"{bits // 8} bytes"


def _broken_vector(thread: int, value: int, address: int, vector: int) -> Verdict:
    fault = "does not follow the value before it" if value % vector else f"is no multiple of {vector}"
    reason = f"in a vector of {vector}, the offset {address} of thread {thread}'s value {value} {fault}"
    return Verdict(False, reason, Counterexample(thread, value, address))


def _whole_vectors(vector: int) -> Verdict:
    return Verdict(True, f"every vector of {vector} is contiguous and aligned")


def _ragged(count: int, vector: int, last_address: int) -> Verdict:
    reason = f"a thread's {count} values do not make whole vectors of {vector}"
    return Verdict(False, reason, Counterexample(0, count - 1, last_address))


def table_vectors(table: Array, vector: int) -> Verdict:
    """Whether each row of addresses is made of contiguous, aligned runs."""
    if table.size and table.shape[1] % vector:
        return _ragged(table.shape[1], vector, int(table[0, -1]))
    if table.size:
        runs = table.reshape(len(table), -1, vector)
        broken = runs % vector != 0
        broken[..., 1:] = runs[..., 1:] != runs[..., :-1] + 1
        if broken.any():
            thread, value = divmod(int(broken.argmax()), table.shape[1])
            return _broken_vector(thread, value, int(table[thread, value]), vector)
    return _whole_vectors(vector)


def _structural_vectors(layout: Layout, vector: int) -> Verdict:
    """For one thread. Only the first index of each mode can break a vector."""
    if vector == 1 or is_empty(leaf_modes(layout)):
        return _whole_vectors(vector)
    modes = placed_modes(layout)
    proved = (
        modes
        and is_constant(modes[0][1], 1)
        and all(known_divisor(number) % vector == 0 for number in (modes[0][0], *(mode[1] for mode in modes[1:])))
    )
    if proved:
        return _whole_vectors(vector)
    if not is_static(layout):
        return Verdict(False, f"{layout} is not proved to be made of contiguous, aligned vectors of {vector}")
    if size(layout) % vector:
        return _ragged(size(layout), vector, layout(size(layout) - 1))
    index = next(p for _, stride, p in modes if (stride != p if p % vector else stride % vector))
    return _broken_vector(0, index, layout(index), vector)


def _one_thread_vectors(layout: AnyLayout, vector: int) -> Verdict:
    if not isinstance(layout, ComposedLayout):
        return _structural_vectors(plain(layout, "check_vectors"), vector)
    swizzle = layout.inner
    if isinstance(swizzle, Swizzle) and (not swizzle.bits or (1 << swizzle.base) % vector == 0):
        # The swizzle moves whole vectors, so it keeps what holds before it.
        if known_divisor(layout.offset) % vector == 0 and (before := _one_thread_vectors(layout.outer, vector)):
            return before
    if vector > 1 and not is_static(layout):
        return Verdict(False, f"{layout} is not proved to be made of contiguous, aligned vectors of {vector}")
    return table_vectors(every_offset(layout)[None, :], vector) if vector > 1 else _whole_vectors(vector)


def check_vectors(
    layout: AnyLayout, vector: int, *, bits: int, tv: AnyLayout | None = None, alignment: int = 16
) -> Verdict:
    """Each run of `vector` values of a thread is contiguous and aligned to its own width, after any swizzle.

    Thread t holds the elements `tv(t, v)` of `layout`; without `tv`, one thread holds them all, in order. `bits` is
    the width of an element, and `alignment` that of offset 0, in bytes.
    """
    vector = power_of_two(vector, "a vector's length")
    width = vector * power_of_two(bits, "the width of an element")
    verdict = _one_thread_vectors(layout, vector) if tv is None else table_vectors(address_table(layout, tv), vector)
    if verdict and 8 * power_of_two(alignment, "an alignment") % width:
        reason = f"a vector has {_bytes_text(width)}, but the base is aligned to only {alignment}"
        first = layout(0 if tv is None else tv(0)) if is_static(layout) else 0
        return Verdict(False, reason, Counterexample(0, 0, first))
    return verdict


def widest_vector(
    layout: AnyLayout, *, bits: int, tv: AnyLayout | None = None, alignment: int = 16, limit: int = 16
) -> int:
    """The most elements, within `limit` bytes, for which `check_vectors` holds; at least 1."""
    vector = max(8 * power_of_two(limit, "the widest access") // power_of_two(bits, "the width of an element"), 1)
    while not check_vectors(layout, vector, bits=bits, tv=tv, alignment=alignment) and vector > 1:
        vector //= 2
    return vector


def max_alignment(layout: AnyLayout) -> int:
    """The largest n such that the offsets, in whatever order, are proved to form aligned runs of n."""
    if isinstance(layout, ComposedLayout):
        if not isinstance(layout.inner, Swizzle):
            return 1
        kept = 1 << layout.inner.base if layout.inner.bits else 0
        return math.gcd(max_alignment(layout.outer), known_divisor(layout.offset), kept)
    if is_empty(leaf_modes(plain(layout, "max_alignment"))):
        return 1
    _, reach, others = contiguous_run(layout)
    return math.gcd(known_divisor(reach), *(known_divisor(stride) for _, stride, _ in others))


def check_ownership(tv: AnyLayout, cells: int) -> Verdict:
    """Each of a tile's cells, numbered from 0, belongs to exactly one (thread, value)."""
    import numpy as np

    cells = as_static(cells, "the number of cells", least=0)
    table = address_table(tv)
    flat, threads = table.ravel(order="F"), len(table)
    if (outside := (flat < 0) | (flat >= cells)).any():
        value, thread = divmod(int(outside.argmax()), threads)
        cell = int(table[thread, value])
        reason = f"thread {thread}'s value {value} is cell {cell}, outside the tile of {cells}"
        return Verdict(False, reason, Counterexample(thread, value, cell))
    if repeat := first_repeat(flat):
        (value, thread), (other_value, other) = (divmod(index, threads) for index in repeat)
        cell = int(table[thread, value])
        reason = (
            f"cell {cell} belongs both to thread {other}'s value {other_value} and to thread {thread}'s value {value}"
        )
        return Verdict(False, reason, Counterexample(thread, value, cell, (other, other_value)))
    if flat.size < cells:
        cell = int(np.setdiff1d(np.arange(flat.size + 1), flat)[0])
        return Verdict(False, f"no thread owns cell {cell}", Counterexample(None, None, cell))
    return Verdict(True, "each cell has exactly one owner")


def _overwritten(destination: AnyLayout, tv: AnyLayout) -> Verdict:
    table = address_table(destination, tv)
    repeat = first_repeat(table.ravel(order="F"))
    assert repeat is not None
    (value, thread), (other_value, other) = (divmod(index, len(table)) for index in repeat)
    address = int(table[thread, value])
    reason = f"thread {other}'s value {other_value} and thread {thread}'s value {value} both write offset {address}"
    return Verdict(False, reason, Counterexample(thread, value, address, (other, other_value)))


def check_copy(
    source: AnyLayout,
    destination: AnyLayout,
    tv: AnyLayout,
    *,
    bits: int,
    vector: int = 1,
    source_alignment: int = 16,
    destination_alignment: int = 16,
) -> Verdict:
    """A cooperative copy of a tile, in atoms of `vector` elements, where thread t moves the cells `tv(t, v)`.

    Each cell has one owner, no two are written to one place, and each atom is contiguous and aligned on both sides.
    """
    sides = (("source", source, source_alignment), ("destination", destination, destination_alignment))
    for _, layout, _ in sides:
        require_static(layout, "check_copy")
    if size(source) != size(destination):
        return Verdict(False, f"the source has {size(source)} elements, but the destination has {size(destination)}")
    if not (owned := check_ownership(tv, size(source))):
        return owned
    if not is_injective(destination):
        return _overwritten(destination, tv)
    for side, layout, alignment in sides:
        if not (atoms := check_vectors(layout, vector, bits=bits, tv=tv, alignment=alignment)):
            return Verdict(False, f"in the {side}, {atoms.reason}", atoms.counterexample)
    return Verdict(True, f"each cell has one owner, and each atom of {vector} is contiguous and aligned on both sides")


def check_matrix_rows(
    layout: AnyLayout, *, bits: int = 16, tv: AnyLayout | None = None, alignment: int = 16
) -> Verdict:
    """For ldmatrix and stmatrix: each lane names rows of 16 contiguous, aligned bytes, after any swizzle.

    Lane t names the elements `tv(t, v)` of `layout`; without `tv`, the layout's own first mode is the lanes.
    """
    table = address_table(layout, tv)
    row = max(MATRIX_ROW_BITS // power_of_two(bits, "the width of an element"), 1)
    if len(table) % MATRIX_ROWS:
        return Verdict(False, f"a matrix has {MATRIX_ROWS} rows, but {len(table)} lanes name one")
    if not (rows := table_vectors(table, row)):
        return Verdict(False, f"each row must be 16 contiguous, aligned bytes, but {rows.reason}", rows.counterexample)
    if table.size and 8 * power_of_two(alignment, "an alignment") % MATRIX_ROW_BITS:
        reason = f"each row must be aligned to 16 bytes, but the base is aligned to only {alignment}"
        return Verdict(False, reason, Counterexample(0, 0, int(table[0, 0])))
    return Verdict(True, "each row is 16 contiguous, aligned bytes")
