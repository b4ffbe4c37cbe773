"""What the row kernels share: how a row is spread over threads, kept on chip and reduced.

A team of `threads` threads in each of `blocks` blocks takes one row, tile by tile. In a tile, neighbouring threads
hold neighbouring vectors. With 4 threads, vectors of 2 elements and 2 vectors each:

    column    0 1 2 3 4 5 6 7 8 9 ... 15 | 16 17 ...
    thread    0 0 1 1 2 2 3 3 0 0 ...  3 |  0  0 ...
              tile 0                     | tile 1

A thread only ever touches its own columns, so an output may be one of the inputs.

A row that does not start and end on a whole vector can be peeled: the tiles cover its body, and one more tile
gives each column of its head and its tail to a thread.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import ctm_py as ctm
import cute_py as cute

TensorT = TypeVar("TensorT", bound=cute.Tensor)
ValueT = TypeVar("ValueT", bound=ctm.Scalar | cute.Fragment | tuple[ctm.Scalar | cute.Fragment, ...])
StateT = TypeVar("StateT")

SMALLEST_BLOCK = 128
_MOST_UNROLLED = 2  # tiles; more would cost registers, and so resident rows


@dataclass(frozen=True)
class RowConfig:
    """`kept` tiles stay on chip between passes: one in registers, or more in shared memory.

    With `kept=0` each pass reads the row again, and so it may have any length. `peeled` needs tensors of
    one element size whose rows are contiguous and start equally far from a whole vector.
    """

    width: int
    vectors: int
    threads: int
    blocks: int = 1
    kept: int = 0
    peeled: bool = False

    @property
    def block(self) -> int:
        return max(self.threads, SMALLEST_BLOCK)

    @property
    def step(self) -> int:
        """The columns from one of a thread's vectors to its next."""
        return self.width * self.threads * self.blocks

    @property
    def tile_columns(self) -> int:
        return self.step * self.vectors

    piece = tile_columns  # its name in the first release


@dataclass(frozen=True)
class RowTile:
    """A thread's share of one tile, as (width, vectors). `inside` says which vectors lie within the row."""

    number: ctm.Index | None
    first: ctm.Index
    columns: cute.Layout
    inside: cute.Fragment
    lead: cute.Tensor | None = None  # a peeled row, from whose body `first` then counts

    def of(self, line: TensorT) -> TensorT:
        """Of a line that is aligned as the row is."""
        if self.lead is not None:
            line = cute.peel(line, like=self.lead, width=self.columns.shape[0]).body
        return line.domain_offset(self.first).compose(self.columns)

    tile = of  # its name in the first release

    def load(self, line: cute.Tensor, outside: ctm.Number = 0) -> cute.Fragment:
        """Of any line, such as a weight for each column."""
        if self.lead is None:
            return self.of(line).load(self.inside, outside)
        head = cute.peel(self.lead, width=self.columns.shape[0]).head.size
        return cute.load_unaligned(line, self.first + head, self.columns, self.inside, outside)

    def store(self, line: cute.TensorMut, values: cute.Fragment) -> None:
        self.of(line).store(values, self.inside)

    def doubled(self) -> RowTile:
        """For a line with two neighbouring elements in each column."""
        (width, vectors), (_, step) = self.columns.shape, self.columns.stride
        return replace(self, first=2 * self.first, columns=cute.Layout((2 * width, vectors), (1, 2 * step)))


Piece = RowTile  # its name in the first release


def require_same_shape(lead: cute.Tensor, *others: cute.Tensor | None) -> None:
    for other in others:
        if other is not None:
            same = other.rank == lead.rank and all(a == b for a, b in zip(other.shape, lead.shape, strict=True))
            ctm.require(same, f"`{other.name}` must have the shape of `{lead.name}`")


class Row:
    """This thread's row, out of a tensor of `shape` whose last axis runs along the rows. A loop gives its tiles.

    It sets the kernel's block, cluster and grid, and waits for the kernel before. A peeled row is aligned as `lead`'s.
    """

    def __init__(self, config: RowConfig, shape: tuple[ctm.Index, ...], lead: cute.Tensor | None = None) -> None:
        *leading, self.length = shape
        self.config, count, teams = config, math.prod(leading), config.block // config.threads
        ctm.launch_with(block=config.block, cluster=config.blocks, grid=cute.ceil_div(count, teams) * config.blocks)
        if not config.peeled:
            ctm.require(self.length % config.width == 0, f"a row's length must be a multiple of {config.width}")
        if config.kept:
            longest = config.kept * config.tile_columns + (config.width - 1) * config.peeled
            ctm.require(self.length <= longest, f"the kernel was built for rows of at most {longest} elements")

        index_type = self.length.dtype  # type: ignore[union-attr]  # an argument's extents are run-time values
        team, member = divmod(ctm.thread.index(), config.threads)
        index = ctm.cluster.index().to(index_type) * teams + team
        # A team past the last row still joins the block's barriers, with that row's place and none of its columns.
        self._end = self.length if teams == 1 else cute.where(index < count, self.length, 0)
        self._place = cute.idx2crd(index if teams == 1 else min(index, count - 1), tuple(leading[::-1]))[::-1]
        self._first = (ctm.cluster.block_index() * config.threads + member).to(index_type) * config.width
        self._lead: cute.Tensor | None = None
        self._ends: RowTile | None = None
        if config.peeled:
            self._peel(lead)
        cute.follow_previous_kernel()

    def _peel(self, lead: cute.Tensor | None) -> None:
        width, config = self.config.width, self.config
        if lead is None or config.threads < 2 * width:
            raise ctm.KernelError(f"a peeled row needs `lead` and at least {2 * width} threads")
        ctm.require(self.length >= width, f"a peeled row has at least {width} elements")
        self._lead = self.of(lead)
        (head, body, _), member = cute.peel(self._lead, width=width), self._first // width
        column = cute.where(member < head.size, member, member + body.size)
        self._ends = RowTile(None, column, cute.Layout((1, 1)), cute.Fragment([column < self._end], (1, 1)))
        self._end = min(self._end, body.size)

    @property
    def is_leader(self) -> ctm.Condition:
        """True in one thread of each row that is not empty."""
        return (self._first == 0) & (self._end > 0)

    def of(self, tensor: TensorT) -> TensorT:
        """This row of a tensor, as a line."""
        return tensor[(*self._place, None)]

    def _tile(self, number: ctm.Index) -> RowTile:
        config = self.config
        first = self._first + number * config.tile_columns
        inside = [first + vector * config.step < self._end for vector in ctm.static_range(config.vectors)]
        columns = cute.Layout((config.width, config.vectors), (1, config.step))
        return RowTile(number, first, columns, cute.Fragment(inside, (1, config.vectors)), self._lead)

    def __iter__(self) -> Iterator[RowTile]:
        if self.config.kept > 1:
            cute.cp_async_wait_group()
        if self._ends is None:
            return self._tiles()
        if not self.config.kept:
            raise ctm.KernelError("a peeled row with no kept tiles needs two loops", remedy="Use `each` or `fold`.")
        return iter([*map(self._tile, ctm.static_range(self.config.kept)), self._ends])

    def fold(self, step: Callable[[StateT, RowTile], StateT], state: StateT) -> StateT:
        """`state = step(state, tile)` for each tile. Unlike a `for`, it does not unroll a long peeled row."""
        if self.config.kept > 1:
            cute.cp_async_wait_group()
        for tile in self._tiles():
            state = step(state, tile)
        return state if self._ends is None else step(state, self._ends)

    def each(self, action: Callable[[RowTile], None]) -> None:
        """As `fold`, for a pass that only writes."""
        self.fold(lambda _, tile: action(tile), None)

    def sum(self, terms: Callable[[RowTile], cute.Fragment]) -> ctm.Scalar:
        """Over the whole row, in all of its threads."""
        return self.reduce(self.fold(lambda total, tile: total + terms(tile).reduce(operator.add), ctm.Float32(0)))

    def _tiles(self) -> Iterator[RowTile]:
        if 0 < self.config.kept <= _MOST_UNROLLED:
            return iter([self._tile(number) for number in ctm.static_range(self.config.kept)])
        whole_vectors = self.length // self.config.width * self.config.width if self.config.peeled else self.length
        return ctm.runtime_range(cute.ceil_div(whole_vectors, self.config.tile_columns), unroll=1).map(self._tile)

    def keep(self, tensor: cute.Tensor, outside: ctm.Number = 0) -> Callable[[RowTile], cute.Fragment]:
        """For a tensor that several passes read: a function that gives a tile's values in f32."""
        line = self.of(tensor)
        values = self._keep_vectors(line, outside)
        ends: Any = self._ends.load(line, outside) if self._ends else None
        return lambda tile: (ends if tile.number is None else values(tile)).to(ctm.Float32)

    def _keep_vectors(self, line: cute.Tensor, outside: ctm.Number) -> Callable[[RowTile], cute.Fragment]:
        config = self.config
        if not config.kept:
            return lambda tile: tile.of(line).load(tile.inside, outside)
        if config.kept == 1:
            only = self._tile(0)
            values = only.of(line).load(only.inside, outside)
            return lambda tile: values
        kept = cute.shared_tensor(line.dtype, (config.width, config.block, config.vectors, config.kept))
        mine = kept[None, ctm.thread.index(), None, None]
        for tile in self._tiles():
            cute.copy_async(tile.of(line), mine[None, None, tile.number], tile.inside, clip=False)
        cute.cp_async_commit_group()
        return lambda tile: mine[None, None, tile.number].load(tile.inside, outside)

    def fetch(self, line: cute.Tensor) -> Callable[[RowTile], cute.Fragment]:
        """For a line that a later pass reads. If registers allow, it is loaded now, to arrive during a reduction."""
        if self.config.peeled or self.config.width == 1 or not 0 < self.config.kept <= _MOST_UNROLLED:
            return lambda tile: tile.load(line)
        values = [tile.load(line) for tile in self._tiles()]
        return lambda tile: values[cast(int, tile.number)]

    def reduce(self, value: ValueT, function: cute.Combine = operator.add) -> ValueT:
        """Combines one value from each of the row's threads. All of them get the result."""
        return cute.cluster_reduce(value, function, self.config.threads)
