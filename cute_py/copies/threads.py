"""Copies by one thread, and by many together. As with TMA, what lies outside a global tensor reads as zeros and is
not written, unless `clip=False` vouches that nothing does.

Each takes the widest accesses that are proved legal. With `vector_bytes`, it is refused if any could be narrower.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import ctm_py as ctm
import cute_layout as cl
from cute_ir.instructions import copies
from cute_ir.ir import tensor_ops
from cute_ir.ir.vectors import leading_width, moving_modes
from cute_ir.lowering.accesses import element_offsets
from cute_ir.types import arithmetic
from cute_ir.types.dtypes import storage_bits
from cute_ir.types.hints import Index
from cute_layout import IntTuple, Layout
from cute_layout.hints import Shape

from ..tensor.coordinates import Bounds, is_less
from ..tensor.fragment import Fragment
from ..tensor.hints import Elements
from ..tensor.masks import branch, unified, uniform_width
from ..tensor.tensor import Tensor, TensorMut
from ..tensor.tiling import Tiled, hold_alike, mode_sizes, normalise
from ..tensor.widths import (
    NARROWEST_ASYNC_BYTES,
    Limit,
    elements_in,
    mask_limit,
    memory_limit,
    refuse_narrower,
    warn_of_synchronous_copy,
)

TiledT = TypeVar("TiledT", bound=Tiled)


def check_same_shape(source: Tensor, destination: Tensor) -> None:
    if source._view.static_size != destination._view.static_size or not hold_alike(source.shape, destination.shape):
        shapes = " and ".join(cl.tuple_text(tile.shape) for tile in (source, destination))
        raise ctm.KernelError(f"the two sides of a copy differ in shape: {shapes}")
    destination._check_writable()


def memory_order(lead: Tensor, other: Tensor) -> Layout:
    """The indices of two tiles of one shape, in the order in which they lie in `lead`, as far as that is known."""
    shape = cl.leaves(cl.composition(lead.layout, Layout(other.shape)).shape)
    indices = Layout(shape)
    modes = zip(shape, cl.leaves(indices.stride), cl.leaves(cl.composition(lead.layout, indices).stride), strict=True)
    ordered = sorted(modes, key=lambda mode: abs(mode[2]) or math.inf if type(mode[2]) is int else math.inf)
    return _from_modes([mode[:2] for mode in ordered])


def _from_modes(modes: list[tuple[int, int]]) -> Layout:
    return Layout(*zip(*[mode for mode in modes if mode[0] > 1] or [(1, 0)], strict=True))


def _wanted(tile: Tensor, mask: Any, clip: bool) -> Any:
    if not clip or tile.space != "global":
        return mask
    return tile.in_bounds() if mask is None else tile.in_bounds().reshape(tile.size) & _flat(tile, mask)


def _flat(tile: Tensor, mask: Any) -> Fragment:
    return Fragment(tile._spread(mask))


def copy(
    source: Tensor,
    destination: TensorMut,
    mask: Elements | None = None,
    *,
    clip: bool = True,
    vector_bytes: int | None = None,
) -> None:
    """This thread copies a tile, converting its type, but not where `mask` is false."""
    check_same_shape(source, destination)
    mask = None if mask is None else _flat(source, mask)
    values = source.load(_wanted(source, mask, clip), vector_bytes=vector_bytes)
    destination.store(values, _wanted(destination, mask, clip), vector_bytes=vector_bytes)


def _hold_to_width(limit_at: Callable[[int], Limit | None], vector_bytes: int | None, asynchronous: bool) -> None:
    """Refuses a copy that is narrower than its author demands. With no demand, cp.async has its own, and warns."""
    if vector_bytes is not None:
        refuse_narrower(limit_at(vector_bytes), vector_bytes)
    elif asynchronous and (limit := limit_at(NARROWEST_ASYNC_BYTES)):
        warn_of_synchronous_copy(limit)


def _clipped_width(bounds: Bounds, width: int) -> tuple[int, int]:
    """The axis that a vector runs along, and a width at which only its end can lie outside."""
    extent, step = next(iter(moving_modes(cl.coalesce(bounds.place.layout))), (1, 0))
    if not isinstance(step, cl.ScaledBasis) or type(step.scale) is not int or step.scale != 1:
        return 0, 1
    first = bounds.place.first[step.axis]
    return step.axis, math.gcd(width, extent, 0 if is_less(-1, first) is True else cl.known_divisor(first))


def _elements_inside(bounds: Bounds, axis: int, width: int) -> list[Any]:
    """Of each vector."""
    counts, sizes = {}, []
    for steps in bounds.steps()[::width]:
        key = steps[axis] if type(steps[axis]) is int else ("value", steps[axis].id)
        if key not in counts:
            whole = cl.known_divisor(bounds.room[axis]) % width == 0
            counts[key] = width if whole else arithmetic.minimum(bounds.room[axis] - steps[axis], width)
        sizes.append(arithmetic.select(bounds.contains(steps), counts[key], 0))
    return sizes


def copy_async(
    source: Tensor,
    destination: TensorMut,
    mask: Elements | None = None,
    *,
    clip: bool = True,
    vector_bytes: int | None = None,
) -> None:
    """This thread starts a copy from global to shared memory. Where `mask` is false it writes zeros.

    Elements that are not proved to come in aligned runs of 4 bytes go by ordinary loads and stores instead, with a
    warning unless `vector_bytes` allows it.
    """
    check_same_shape(source, destination)
    if (source.space, destination.space, source.dtype) != ("global", "shared", destination.dtype):
        raise ctm.KernelError(f"cp.async copies one type from global to shared memory, not {source} to {destination}")
    order, bits = memory_order(source, destination), storage_bits(source.dtype)
    given = unified(source._spread(True if mask is None else mask))
    tests = [given[index] for index in element_offsets(order)]
    source, destination = source.compose(order), destination.compose(order)
    width = uniform_width(tests, math.gcd(leading_width(source._view), leading_width(destination._view)))
    bounds = source._bounds() if clip else None
    axis, width = _clipped_width(bounds, width) if bounds else (0, width)

    def limit_at(size: int) -> Limit | None:
        count = elements_in(size, source)
        if width >= count:
            return None
        return memory_limit(source, size, True) or memory_limit(destination, size, True) or mask_limit(source, count)

    _hold_to_width(limit_at, vector_bytes, asynchronous=True)
    if width * bits < 8 * NARROWEST_ASYNC_BYTES:
        return destination.store(source.load(_wanted(source, Fragment(tests), clip), vector_bytes=vector_bytes))
    counts = _elements_inside(bounds, axis, width) if bounds else [width] * (len(tests) // width)
    sizes = [arithmetic.select(test, count, 0) * bits // 8 for test, count in zip(tests[::width], counts, strict=True)]
    if not clip:
        source._accessed(tests)
    vectors = Layout((width, len(sizes)))
    all_whole = all(size.constant == width * bits // 8 for size in sizes)
    tensor_ops.copy_async(
        source.compose(vectors)._view, destination.compose(vectors)._accessed(), () if all_whole else sizes
    )


def cp_async_commit_group() -> None:
    """Makes a group of the copies that this thread has started since the last one."""
    copies.ASYNC_COMMIT()


def cp_async_wait_group(pending: int = 0) -> None:
    """Waits until at most `pending` of this thread's groups are unfinished. A barrier then shows them to others."""
    if type(pending) is not int or pending < 0:
        raise ctm.KernelError(f"the groups left pending are a compile-time count, not {pending!r}")
    copies.async_wait(pending)()


def track_copies(barrier: ctm.Mbarrier) -> None:
    """Keeps the barrier's phase open until the copies that this thread has started are in."""
    copies.ASYNC_TRACK(barrier.pointer)


def _mark(team: tensor_ops.Team, destination: Tensor, clip: bool) -> None:
    """For the verifier. What overhangs a row is not written, so it does not race with the next row."""
    layout = destination.layout
    if clip and destination.space == "global" and cl.is_static(layout) and destination.is_full() is not True:
        destination = destination._regrouped(lambda _: cl.make_layout_like(layout))
    tensor_ops.team_copy(team, destination._view)


def _thread_among(threads: int) -> Any:
    if type(threads) is not int or not 0 < threads <= ctm.block.size():
        raise ctm.KernelError(f"a block of {ctm.block.size()} threads cannot make a copy with {threads!r}")
    return ctm.thread.index() % threads


class TiledCopy:
    """Threads arranged as `threads`, each with a rectangle of `values`. Any run of so many threads can make it.

    A plain shape is column-major. `TiledCopy(Layout((16, 8), (8, 1)), (1, 4))` covers 16 × 32 elements row by row.
    """

    def __init__(self, threads: Layout | Shape, values: Layout | Shape) -> None:
        layouts = [part if isinstance(part, Layout) else Layout(normalise(part)) for part in (threads, values)]
        self.tile, self.holders = cl.make_layout_tv(*layouts)
        self.threads: int = cl.size(layouts[0])

    def _repr_svg_(self) -> str:
        return cl.draw_tv(self.holders, self.tile).svg()

    def partition(self, tile: TiledT, thread: Index | None = None) -> TiledT:
        """A thread's elements, by default this one's, as (values, repeats along each mode)."""
        extents = mode_sizes(self.tile)
        if any(type(n) is int and n % step for n, step in zip(mode_sizes(tile.shape), extents, strict=False)):
            raise ctm.KernelError(
                f"the tile {cl.tuple_text(tile.shape)} is not a multiple of this copy's {cl.tuple_text(extents)}",
                remedy="Choose other threads or values, or use cute.cooperative_copy.",
            )
        tiles = tile.zipped_divide(extents).compose((self.holders, None))
        return tiles.slice(((_thread_among(self.threads) if thread is None else thread, None), tiles._keep_all(1)))

    def copy(
        self,
        source: Tensor,
        destination: TensorMut,
        *,
        asynchronous: bool = False,
        clip: bool = True,
        vector_bytes: int | None = None,
    ) -> None:
        check_same_shape(source, destination)
        _mark(tensor_ops.Team(self.threads, self.holders, cl.size(self.tile)), destination, clip)
        parts = self.partition(source), self.partition(destination)
        (copy_async if asynchronous else copy)(*parts, clip=clip, vector_bytes=vector_bytes)


def _take(indices: Layout, count: int) -> tuple[Layout, Layout]:
    """Up to `count` of the nearest indices, as far as that divides the modes, and the repeats of those."""
    taken, repeats = [], []
    for extent, step in moving_modes(indices):
        share = math.gcd(extent, count)
        count //= share
        taken.append((share, step))
        repeats.append((extent // share, step * share))
    return _from_modes(taken), _from_modes(repeats)


def cooperative_copy(
    source: Tensor,
    destination: TensorMut,
    threads: int | None = None,
    *,
    asynchronous: bool = False,
    clip: bool = True,
    vector_bytes: int | None = None,
) -> None:
    """A run of `threads` threads, by default the block, copies a tile. Neighbours take neighbouring global vectors."""
    check_same_shape(source, destination)
    threads = ctm.block.size() if threads is None else threads
    thread = _thread_among(threads)
    lead, other = (destination, source) if destination.space == "global" != source.space else (source, destination)
    if "register" in (source.space, destination.space):
        raise ctm.KernelError("threads cannot share a tensor in registers", remedy="Use TiledCopy.partition and load.")
    order = memory_order(lead, other)
    ordered = lead.compose(order)
    # A thread's share is cut to fit the tile's limit, and so no longer shows its cause.
    _hold_to_width(lambda size: memory_limit(ordered, size, True), vector_bytes, asynchronous)
    width = leading_width(ordered._view)
    vectors = cl.make_layout(*_take(order, width))

    def move(layout: Layout, coord: IntTuple) -> None:
        parts = source.compose(layout).slice(coord), destination.compose(layout).slice(coord)
        (copy_async if asynchronous else copy)(*parts, clip=clip, vector_bytes=vector_bytes)

    dealt, repeats = _take(vectors[1], threads)
    holders = cl.make_layout(dealt, cl.make_layout(vectors[0], repeats))
    _mark(tensor_ops.Team(threads, holders, lead.size), destination, clip)
    if cl.size(dealt) == threads:
        return move(holders, (thread, None))
    for first in range(0, lead.size // width, threads):
        index = first + thread
        branch(is_less(index, lead.size // width), functools.partial(move, vectors, (None, index)))
