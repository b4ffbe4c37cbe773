"""Scales that the tensor cores cannot apply, such as the f32 of blockwise fp8.

Each k-tile is multiplied on its own, and its product joins the accumulator in registers:

    acc[m, n] += a_scales[m, k] × b_scales[n, k] × (a[m, k-tile] · b[n, k-tile])

Two warps bring the scales to a ring of their own by cp.async, which unlike TMA takes any strides, alignment and rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ctm_py as ctm
import cute_layout as cl

from ..copies.threads import copy_async
from ..mma.choice import MmaKind, wgmma_for
from ..pipeline.rings import CpAsyncPipeline, Stage
from ..tensor.allocation import make_tensor
from ..tensor.fragment import Fragment, apply, full
from ..tensor.tensor import Tensor, TensorMut
from .accumulator import Accumulator
from .mma_loop import PRODUCER_REGISTERS, MmaLoop, RegisterLoop, Step
from .mma_sync_loop import MmaSyncLoop
from .product import Index, Operand, Product, check_hook
from .roles import Role
from .tcgen05_loop import Tcgen05Loop
from .wgmma_loop import WgmmaLoop

_LOADERS, _STAGES = 64, 8
_WIDEST_PARTIAL = 192  # of a wgmma whose accumulator fits the registers twice
_TMEM_COLUMNS = 32  # that a thread reads at a time


class KTileScales(NamedTuple):
    """One operand's `scales`, of ([batch,] rows / block_rows, k-tiles).

    `row_of(work, i)` is the operand's row that a work item's tile has as its i-th, or (batch, row). A row past the edge
    takes the nearest scale. With `block_rows`, a tile is neighbouring rows from a multiple of gcd(its rows, that).
    """

    scales: Tensor
    row_of: Callable[[Any, Index], Index | tuple[Index, Index]]
    block_rows: int = 1


def _check(given: Sequence[KTileScales], product: Product) -> None:
    if len(given) != len(product.operands) or not all(isinstance(one, KTileScales) for one in given):
        raise ctm.KernelError("`k_tile_scales` is a list with a cute.KTileScales for A and for each B")
    if product.transformed or product.scaling:
        raise ctm.KernelError("a mainloop with `k_tile_scales` takes no transform, and no `scaling`")
    for (scales, row_of, block_rows), operand in zip(given, product.operands, strict=True):
        is_matrix = isinstance(scales, Tensor) and scales.rank in (2, 3) and scales.space == "global"
        if not is_matrix or scales.dtype is not ctm.Float32:
            raise ctm.KernelError(f"the scales of k-tiles are global matrices of f32, not {scales!r}")
        if type(block_rows) is not int or block_rows < 1 or block_rows & block_rows - 1:
            raise ctm.KernelError(f"`block_rows` is a compile-time power of two, not {block_rows!r}")
        if block_rows > 1 and product.spans[operand.mode] is not None:
            side = ("height", "width")[operand.mode]
            raise ctm.KernelError(f"tiles with a `{side}` would start inside the blocks of `{scales.name}`")
        check_hook(row_of, "`row_of`", "work", "i")


def _distinct(part: Tensor) -> Fragment:
    """As `part.load()`, but reads each element that repeats once."""
    return make_tensor(part.pointer, cl.filter_zeros(part.layout)).load().broadcast_to(part.shape)


def _factors(left: Tensor, right: Tensor) -> Fragment:
    """The products of two partitions of scales. A thread has few that differ."""
    known: dict[tuple[int, int], ctm.Scalar] = {}
    pairs = [*zip(_distinct(left), _distinct(right), strict=True)]
    for a, b in pairs:
        if (id(a), id(b)) not in known:
            known[id(a), id(b)] = a * b
    return Fragment(known[id(a), id(b)] for a, b in pairs)


def _added(total: Fragment, partial: Fragment, factors: Fragment) -> Fragment:
    return apply(ctm.math.fma, Fragment(partial), factors, Fragment(total)).reshape(total.shape)


@ctm.traced
class ScaleRing:
    """A stage has a vector for each operand, with a scale for each run of the tile's rows that share one."""

    def __init__(self, product: Product, given: Sequence[KTileScales]) -> None:
        _check(given, product)
        self.product = product
        self.given = {operand.name: one for operand, one in zip(product.operands, given, strict=True)}
        self.runs = {o.name: math.gcd(o.shape[0], self.given[o.name].block_rows) for o in product.operands}
        self.counts = {o.name: o.shape[0] // self.runs[o.name] for o in product.operands}
        for scales, *_ in given:
            ctm.require(scales.shape[-1] > 0 and scales.shape[-2] > 0, f"`{scales.name}` must hold some scales")

    def allocate(self, consumers: int) -> None:
        tiles = {f"{name}_scales": (ctm.Float32, cl.Layout((count,))) for name, count in self.counts.items()}
        self.scales = CpAsyncPipeline(_STAGES, consumers, _LOADERS, **tiles)

    def _along_k(self, name: str, work: object, place: Index) -> Tensor:
        scales, row_of, block_rows = self.given[name]
        found = row_of(work, place * self.runs[name])
        if isinstance(found, tuple) != (scales.rank == 3):
            wanted = "(batch, row)" if scales.rank == 3 else "a row"
            raise ctm.KernelError(f"`row_of` must return {wanted}, since `{scales.name}` has {scales.rank} axes")
        *batch, row = found if isinstance(found, tuple) else (found,)
        assert row % self.runs[name] == 0
        return scales.slice((*batch, min(max(row // block_rows, 0), scales.shape[-2] - 1), None))

    def load(self, work: object, k_tiles: Index, first: Index) -> None:
        """The step of the role `scales`."""
        thread, copies = ctm.thread.index() % _LOADERS, []
        for name, count in self.counts.items():
            for start in ctm.static_range(0, count, _LOADERS):
                place = min(start + thread, count - 1)
                copies.append((name, place, start + thread < count, self._along_k(name, work, place)))
        for k_tile in ctm.runtime_range(first, first + k_tiles, unroll=1):
            with self.scales.fill() as stage:
                for name, place, is_own, row in copies:
                    if is_own:  # a split of K may end with a k-tile of zeros, which takes the last scale
                        source = row.local_tile(1, min(k_tile, row.size - 1))
                        copy_async(source, stage[f"{name}_scales"].local_tile(1, place), clip=False)

    def tiles(self, stage: Stage, pair: tuple[Operand, Operand]) -> list[Tensor]:
        """The scales of the MMA's A and of its B, each spread over the MMA's (M, N)."""
        left, right = (cl.coalesce(cl.Layout((self.runs[o.name], self.counts[o.name]), (0, 1))) for o in pair)
        rows, columns = (cl.Layout(extent, 0) for extent in self.product.mma_shape)
        layouts = cl.make_layout(left, columns), cl.make_layout(rows, right)
        return [make_tensor(stage[f"{o.name}_scales"].pointer, layout) for o, layout in zip(pair, layouts, strict=True)]


@ctm.traced
class _ScaledLoop(MmaLoop):
    """What a loop of any kind gains: the ring, and the role that fills it."""

    def __init__(self, product: Product, scales: Sequence[KTileScales]) -> None:
        self.ring = ScaleRing(product, scales)
        super().__init__(product)

    def roles(self) -> dict[str, Role]:
        roles: dict[str, Role] = super().roles()  # type: ignore[safe-super]
        return roles | {"scales": Role(_LOADERS // ctm.warp.SIZE, roles["producer"].registers and PRODUCER_REGISTERS)}

    def allocate(self, stages: int | None) -> None:
        self.ring.allocate(self.roles()["consumer"].warps * ctm.warp.SIZE)
        super().allocate(stages)  # type: ignore[safe-super]

    def inner_steps(self) -> dict[str, Step]:
        return super().inner_steps() | {"scales": self.ring.load}

    def finish_role(self, name: str) -> None:
        if name == "scales":  # its threads must outlive their copies
            self.ring.scales.drain()


@ctm.traced
class _ScaledRegisterLoop(_ScaledLoop, RegisterLoop):
    """One partial accumulator of `part_shape` serves all parts of the products in turn.

    A warpgroup has no MMA in flight while it adds, so the tensor cores are kept busy by the other.
    """

    part_shape: tuple[int, int]

    def _part_of(self, acc: TensorMut, index: tuple[int, int]) -> TensorMut:
        return acc if self.part_shape == self.product.mma_shape else acc.slice((None, *index))

    def _all_factors(self, parts: Sequence[tuple[int, tuple[int, int]]]) -> list[Fragment]:
        stage, pairs = self.ring.scales.wait(), self.product.pairs
        factors = [
            _factors(
                *(self.mma.partition_c(t.local_tile(self.part_shape, index)) for t in self.ring.tiles(stage, pairs[i]))
            )
            for i, index in parts
        ]
        self.ring.scales.release()
        return factors

    def multiply(self, work: object, k_tiles: Index, first: Index) -> Accumulator:
        product, mma, span = self.product, self.mma, self.product.mma_span
        (rows, columns), depth = self.part_shape, product.a.shape[1]
        down, across = product.mma_shape[0] // rows, product.mma_shape[1] // columns
        parts = [
            (i, (m, n))
            for i, _ in enumerate(product.bs)
            for m in ctm.static_range(down)
            for n in ctm.static_range(across)
        ]
        accs = [mma.accumulator(product.mma_shape, "acc", initial=0) for _ in product.bs]
        partial = mma.accumulator(self.part_shape, "partial", initial=None if span is None else 0)
        for _ in ctm.runtime_range(k_tiles, unroll=1):
            stage = self.loads.wait()
            factors: list[Fragment] = []
            for number, (i, (m, n)) in enumerate(parts):
                left, right = (stage[operand.name] for operand in product.pairs[i])
                a, b = left.local_tile((rows, depth), (m, 0)), right.local_tile((columns, depth), (n, 0))
                mma.multiply(partial, a, b, accumulate=False, columns=span)
                factors = factors or self._all_factors(parts)  # while the first MMA runs
                mma.wait()
                if number == len(parts) - 1:
                    self.loads.release()
                acc = self._part_of(accs[i], (m, n))
                acc.store(_added(acc.load(), partial.load(), factors[number]))
        return Accumulator(mma, accs, product.swapped, span=span)


@ctm.traced
class _ScaledWgmmaLoop(_ScaledRegisterLoop, WgmmaLoop):
    def __init__(self, product: Product, scales: Sequence[KTileScales]) -> None:
        super().__init__(product, scales)
        (left, right), (rows, columns) = product.pairs[0], product.mma_shape
        if columns > _WIDEST_PARTIAL and product.mma_span is None:
            columns //= 2
        self.mma = wgmma_for(left.multiplied, right.multiplied, (rows, columns))
        self.part_shape = self.mma.atom.shape_mnk[0] * self.mma.groups[0], columns


@ctm.traced
class _ScaledMmaSyncLoop(_ScaledRegisterLoop, MmaSyncLoop):
    def __init__(self, product: Product, scales: Sequence[KTileScales]) -> None:
        super().__init__(product, scales)
        self.part_shape = product.mma_shape


@ctm.traced
class _ScaledTcgen05Loop(_ScaledLoop, Tcgen05Loop):
    """Each k-tile fills an accumulator in tensor memory. The total goes back to the last, for the epilogue."""

    def _issue(self, work: object, k_tiles: Index, first: Index) -> None:
        for k_tile in ctm.runtime_range(k_tiles, unroll=1):
            with self.accs.fill() as side_by_side:
                self._issue_k_tile(self._products(side_by_side), first + k_tile, accumulate=False)

    def _add_k_tile(self, side_by_side: TensorMut, totals: list[Fragment]) -> list[Fragment]:
        stage = self.ring.scales.wait()
        added: list[Fragment] = []
        for acc, pair in zip(self._products(side_by_side), self.product.pairs, strict=True):
            for subtile in self.mma.subtiles(acc, math.gcd(self.product.mma_shape[1], _TMEM_COLUMNS)):
                factors = _factors(*(subtile.partition(subtile.of(tile)) for tile in self.ring.tiles(stage, pair)))
                total = totals[len(added)] if totals else full(len(factors), 0, ctm.Float32)
                added.append(_added(total, subtile.values(), factors))
        self.ring.scales.release()
        return added

    def multiply(self, work: object, k_tiles: Index, first: Index) -> Accumulator:
        side_by_side = self.accs.wait()
        totals = self._add_k_tile(side_by_side, [])
        for _ in ctm.runtime_range(k_tiles - 1, unroll=1):
            self.accs.release()
            side_by_side = self.accs.wait()
            totals = self._add_k_tile(side_by_side, totals)
        products, width = self._products(side_by_side), math.gcd(self.product.mma_shape[1], _TMEM_COLUMNS)
        subtiles = [subtile for acc in products for subtile in self.mma.subtiles(acc, width)]
        for subtile, total in zip(subtiles, totals, strict=True):
            subtile.registers.store(total)
        return Accumulator(self.mma, products, on_release=self.accs.release)


SCALED_LOOPS: dict[MmaKind, Callable[[Product, Sequence[KTileScales]], MmaLoop]] = {
    "wgmma": _ScaledWgmmaLoop,
    "tcgen05": _ScaledTcgen05Loop,
    "mma.sync": _ScaledMmaSyncLoop,
}
