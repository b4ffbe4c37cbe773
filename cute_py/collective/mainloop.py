"""A warp-specialised GEMM mainloop that is the same on every target.

role       with wgmma or mma.sync    with tcgen05
producer   loads                     loads
transform                            takes a transformed operand to tensor memory
scales     loads `k_tile_scales`     the same
mma                                  multiplies
consumer   multiplies, and stores    stores
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, cast

import ctm_py as ctm
import cute_layout as cl
from ctm_py.tracing.iteration import is_traced_source
from cute_ir.types.hints import Condition, NumberLike

from ..copies.gather import GatheredRows, has_tma_gather
from ..copies.tma import Multicast, tma_prefetch
from ..mma.choice import WGMMA_COLUMN_STEP, WGMMA_ROWS, MmaKind, mma_kind
from ..mma.interface import Mma, TileSpec
from ..mma.operands import contiguous_mode, vector_size
from ..mma.packed import RUN, Packing
from ..pipeline.rings import Stage, publish_barriers
from ..tensor.tensor import Tensor, TensorMut
from .accumulator import Accumulator
from .dependent_launch import follow_previous_kernel
from .elastic import check_spacing
from .epilogue import Epilogue
from .k_tile_scales import SCALED_LOOPS, KTileScales
from .launch_control import LaunchControlTiles
from .mma_loop import MmaLoop, Step
from .mma_sync_loop import MmaSyncLoop
from .product import BlockScaling, Index, Operand, Product, Transform, check_hook
from .roles import Role, WarpRoles
from .schedulers import GroupedTiles, PersistentTiles
from .split_k import ClusterSplitK, KSplit
from .stream_k import StreamK
from .tcgen05_loop import Tcgen05Loop
from .wgmma_loop import WgmmaLoop

WorkT = TypeVar("WorkT")
Fetch: TypeAlias = Callable[[WorkT, Index], Sequence[Tensor | Sequence[Tensor] | GatheredRows]]
RowsT = TypeVar("RowsT", bound=Tensor | GatheredRows)

_LOOPS: dict[MmaKind, Callable[[Product], MmaLoop]] = {
    "wgmma": WgmmaLoop,
    "tcgen05": Tcgen05Loop,
    "mma.sync": MmaSyncLoop,
}
_SWIZZLE_BITS = 1024
_ROOMY_SHARED_BYTES = 128 << 10


class _Dependent(NamedTuple):
    next_starts_early: bool | ctm.Bool
    prefetch: Index


def default_tile(target: ctm.Target, bits: int, products: int = 1, mma: MmaKind | None = None) -> tuple[int, int, int]:
    """The (M, N, K) that suits large matrices of such elements. Its K leaves room for four stages."""
    depth = _SWIZZLE_BITS // bits // (1 if target.max_shared_bytes > _ROOMY_SHARED_BYTES else 2)
    widest = 128 if mma_kind(target, mma) == "mma.sync" else 256
    return 128, widest >> (products - 1).bit_length(), depth


def _extents(value: object, count: int, what: str) -> tuple[int, ...]:
    if not isinstance(value, tuple | list) or len(value) != count or not all(type(n) is int and n > 0 for n in value):
        raise ctm.KernelError(f"a mainloop's {what} is {count} positive compile-time integers, not {value!r}")
    return tuple(value)


def _check_operands(a: Tensor, bs: Sequence[Tensor]) -> None:
    if not bs or not all(isinstance(tensor, Tensor) and tensor.rank == 2 for tensor in (a, *bs)):
        raise ctm.KernelError("a mainloop takes a matrix of (M, K), and then one or more of (N, K)")
    if any(b.dtype is not bs[0].dtype for b in bs):
        raise ctm.KernelError(f"a mainloop's Bs hold one type, not {' and '.join(str(b.dtype) for b in bs)}")


def _check_packing(packing: Packing, transformed: Sequence[Tensor], depth: int) -> None:
    if not isinstance(packing, Packing) or not transformed:
        raise ctm.KernelError("`packing` is a cute.Packing, for the operand that the mainloop transforms")
    if any(tensor.dtype is not ctm.Uint8 or contiguous_mode(tensor) != 1 for tensor in transformed):
        raise ctm.KernelError(f"`{transformed[0].name}` is packed, so it must be Uint8 and contiguous along K")
    if depth % RUN:
        raise ctm.KernelError(f"with a `packing`, the tile's K counts values and is a multiple of {RUN}, not {depth}")


@ctm.traced
def _in_steps(extent: Index, most: int) -> ctm.Scalar:
    """Rounded up to an N that a wgmma can have, and at most the tile's."""
    if isinstance(extent, float) or (isinstance(extent, ctm.Scalar) and extent.dtype.is_float):
        raise ctm.KernelError(f"a mainloop's `height` and `width` are integers, not {extent!r}")
    steps = min(cl.ceil_div(min(max(extent, 1), most), WGMMA_COLUMN_STEP), most // WGMMA_COLUMN_STEP)
    return ctm.on_host(ctm.Int32(steps * WGMMA_COLUMN_STEP))


def _is_tile(fetched: object) -> bool:
    strips = fetched if isinstance(fetched, tuple | list) and fetched else [fetched]
    return isinstance(fetched, GatheredRows) or all(isinstance(strip, Tensor) for strip in strips)


class Mainloop:
    """Multiplies tiles of a @ bᵀ, for each of `bs`, with the target's best MMA. It sets the block and the cluster.

    `a` is (M, K) and each B is (N, K). Only their types and their contiguous modes count: `fetch` says what is loaded.
    The manual's page on collectives describes the options.
    """

    def __init__(
        self,
        a: Tensor | GatheredRows,
        *bs: Tensor,
        tile: tuple[int, int, int] | None = None,
        cluster: tuple[int, int] | Literal["auto"] = (1, 1),
        stages: int | None = None,
        mma: MmaKind | None = None,
        transform_a: Transform | None = None,
        transform_b: Transform | None = None,
        packing: Packing | None = None,
        extra_tiles: Mapping[str, TileSpec] | None = None,
        scaling: BlockScaling | None = None,
        promote: bool = False,
        two_cta: bool = True,
        tma: bool | None = None,
        extra_roles: Mapping[str, Role | int] | None = None,
        cluster_k: int = 1,
        ctas_per_sm: int = 1,
        height: Index | None = None,
        width: Index | None = None,
        stream_b: Condition = False,
        k_tile_scales: Sequence[KTileScales] | None = None,
    ) -> None:
        self._indices: Tensor | None = a.indices if isinstance(a, GatheredRows) else None
        a = a.matrix if isinstance(a, GatheredRows) else a
        gathers_a = self._indices is not None
        _check_operands(a, bs)
        if gathers_a and (scaling or k_tile_scales):
            raise ctm.KernelError("a mainloop with scales does not gather its rows", remedy="Copy them first.")
        if gathers_a:
            a.require_multiple(vector_size(a.dtype))
        target, kind = ctm.target(), mma_kind(ctm.target(), mma)
        by_tma = target.supports("tma") if tma is None else tma
        if transform_a and transform_b:
            raise ctm.KernelError("only one operand can be transformed, since the MMA reads the other from a stage")
        if scaling and (transform_a or transform_b):
            raise ctm.KernelError("a mainloop with block scales takes no transform")
        if extra_tiles and not (transform_a or transform_b):
            raise ctm.KernelError("`extra_tiles` are for a transform to read, and this mainloop has none")
        if not by_tma and kind != "mma.sync":
            raise ctm.KernelError(f"a {kind} mainloop loads by TMA", remedy='For cp.async, add mma="mma.sync".')
        if promote and kind == "tcgen05":
            ctm.warn("`promote` is ignored, since tcgen05 keeps its accumulator in tensor memory")

        plain = (bs[0] if transform_a else a).dtype, (a if transform_b else bs[0]).dtype
        dtypes, padded = (scaling.multiplied, scaling.padded_bits) if scaling else (plain, (None, None))
        bits = max(a.dtype.bits, bs[0].dtype.bits)
        if k_tile_scales is not None and tile is None:
            raise ctm.KernelError("a mainloop with `k_tile_scales` needs a `tile`, whose K is what one scale covers")
        m, n, k = _extents(tile or default_tile(target, bits, len(bs) << promote, kind), 3, "tile")
        self.tile: tuple[int, int, int] = m, n, k
        if packing is not None:
            _check_packing(packing, [a] if transform_a else bs if transform_b else [], k)
        if _extents((ctas_per_sm,), 1, "ctas_per_sm") != (1,):
            if kind == "tcgen05":
                raise ctm.KernelError("a tcgen05 mainloop takes all tensor memory, so `ctas_per_sm` must be 1")
            ctm.launch_with(min_resident_blocks=ctas_per_sm)
        self._multicasts = by_tma and target.supports("multicast")
        rows, columns = (1 + self._multicasts, 1) if cluster == "auto" else _extents(cluster, 2, "cluster")
        self.cluster: tuple[int, int] = rows, columns
        (self._cluster_k,) = _extents((cluster_k,), 1, "cluster_k")
        if cluster_k > 1 and (rows * columns > 1 or kind == "tcgen05"):
            raise ctm.KernelError(
                "a cluster can split K only with wgmma or mma.sync, and if its CTAs share no loads",
                remedy="Use cluster=(1, 1), or `mainloop.stream_k`.",
            )
        if rows * columns > 1 and not by_tma:
            raise ctm.KernelError("blocks that load by cp.async share nothing", remedy="Use cluster=(1, 1).")
        if rows * columns > 1 and not self._multicasts:
            ctm.warn(f"the blocks of a cluster of {self.cluster} share no loads, since {target} has no fast multicast")

        # Only an MMA's A can come from registers or tensor memory, and a wgmma's M is 64 while its N is nearly any.
        swapped = kind != "mma.sync" and bool(transform_b or (kind == "wgmma" and m % WGMMA_ROWS and not transform_a))
        height = height if kind == "wgmma" and not (transform_a or gathers_a) else None
        width = width if kind == "wgmma" and not (transform_a or transform_b) else None
        spans = (
            _in_steps(height, m) if height is not None and contiguous_mode(a) == 1 else None,
            _in_steps(width, n) if width is not None and all(contiguous_mode(b) == 1 for b in bs) else None,
        )
        swapped |= spans[0] is not None
        if swapped and m % 8:
            raise ctm.KernelError(f"the tile's M must be a multiple of 8, not {m}")
        self.height: Index = m if spans[0] is None else spans[0]
        self.width: Index = n if spans[1] is None else spans[1]
        a_packing, b_packing = (packing, None) if transform_a else (None, packing)
        self._product = Product(
            Operand("a", 0, (m, k), contiguous_mode(a), a.dtype, dtypes[0], transform_a, a_packing),
            tuple(
                Operand(f"b{at or ''}", 1, (n, k), contiguous_mode(b), b.dtype, dtypes[1], transform_b, b_packing, at)
                for at, b in enumerate(bs)
            ),
            self.cluster,
            swapped,
            scaling.scales if scaling else None,
            scaling.columns if scaling else None,
            padded,
            dict(extra_tiles or {}),
            promote,
            two_cta,
            by_tma,
            spans,
            ctas_per_sm,
            gathers_a,
        )
        self._stages, self._scales_k_tiles = stages, k_tile_scales is not None
        self._loop = (
            _LOOPS[kind](self._product) if k_tile_scales is None else SCALED_LOOPS[kind](self._product, k_tile_scales)
        )
        self._fetched_shapes = {
            name: tuple(map(cl.size, layout.shape)) for name, (_, layout) in self._product.stage_tiles().items()
        }
        for name, bits in self._product.padded_bits.items():
            self._fetched_shapes[name] = self._fetched_shapes[name][0], k * bits // 8
        self._stream_b = stream_b if by_tma else False
        self._epilogues: list[Epilogue] = []
        self._started = False
        self._dependent: _Dependent | None = None
        self.kind: MmaKind = kind
        self.mma: Mma = self._loop.mma
        self.roles = WarpRoles(**self._loop.roles(), **(extra_roles or {}))
        ctm.launch_with(cluster=rows * columns * cluster_k)

    def tiles(
        self, shape: Sequence[Index], band: int = 16, batches: Index | None = None, *, launch_control: bool = False
    ) -> PersistentTiles:
        """A persistent scheduler over a result of (M, N), with this mainloop's tile and cluster. It sets the grid.

        With `launch_control`, Blackwell deals the tiles out as clusters become free.
        """
        tiles = (self._launch_control_tiles if launch_control else self._persistent_tiles)(shape, band, batches)
        ctm.launch_with(grid=tiles.grid())
        return tiles

    def _launch_control_tiles(self, shape: Sequence[Index], band: int, batches: Index | None) -> PersistentTiles:
        roles = self._loop.roles()
        if self._started:
            raise ctm.KernelError("the stages have taken the shared memory", remedy="Make the scheduler first.")
        if roles["producer"].warps > 1:
            raise ctm.KernelError("launch control needs a producer of one warp, and this mainloop loads by cp.async")
        warps = sum(role.warps for role in roles.values())
        return LaunchControlTiles(shape, (self.height, self.width), self.cluster, band, batches, warps=warps)

    def tile_of_a(self, a: RowsT, m: Index, k_tile: Index) -> RowsT:
        """For `fetch`: a k-tile of the m-th tile of rows, where those lie `height` apart."""
        return cast(RowsT, a.domain_offset((m * self.height, 0)).local_tile(self._product.a.stored_shape, (0, k_tile)))

    def tile_of_b(self, b: Tensor, n: Index, k_tile: Index) -> Tensor:
        """Likewise of an (N, K) matrix, whose tiles lie `width` apart."""
        return b.domain_offset((n * self.width, 0)).local_tile(self._product.bs[0].stored_shape, (0, k_tile))

    def grouped_tiles(self, offsets: Tensor, shape: Sequence[Index], band: int = 16) -> GroupedTiles:
        """As `tiles`, over groups of the result's rows that end at `offsets`, in memory."""
        tiles = GroupedTiles(offsets, shape, (self.height, self.width), self.cluster, band)
        ctm.launch_with(grid=tiles.grid())
        return tiles

    def _persistent_tiles(self, shape: Sequence[Index], band: int, batches: Index | None) -> PersistentTiles:
        return PersistentTiles(shape, (self.height, self.width), self.cluster, band, batches)

    def _accumulator_shape(self) -> tuple[int, int, int]:
        """For a split of K, which takes shared memory."""
        if self._started:
            raise ctm.KernelError("the stages have taken the shared memory", remedy="Make the scheduler first.")
        return *self._product.mma_shape, len(self._product.bs)

    def stream_k(
        self,
        shape: Sequence[Index],
        k_tiles: Index,
        workspace: TensorMut,
        band: int = 16,
        batches: Index | None = None,
        *,
        split_tiles: Index | None = None,
        workers: Index | None = None,
    ) -> StreamK:
        """As `tiles`, but the k-tiles of the last `split_tiles` are dealt out evenly to so many `workers`.

        Both count whole clusters. By default all that can be resident share the last two waves, unless those are full.
        """
        tiles = self._persistent_tiles(shape, band, batches)
        threads = self.roles.threads_of("consumer")
        scheduler = StreamK(tiles, k_tiles, self._accumulator_shape(), threads, workspace, split_tiles, workers)
        # Otherwise ptxas spills to leave room for further CTAs, which the stages do not.
        ctm.launch_with(grid=scheduler.grid(), min_resident_blocks=1 if self.kind == "tcgen05" else None)
        return scheduler

    def cluster_split_k(
        self, shape: Sequence[Index], k_tiles: Index, band: int = 16, batches: Index | None = None
    ) -> ClusterSplitK:
        """A scheduler with a cluster for each tile, for a mainloop with `cluster_k`. It sets the grid."""
        if self._cluster_k == 1:
            raise ctm.KernelError("this mainloop's cluster does not split K", remedy="Give it a `cluster_k` above 1.")
        tiles = self._persistent_tiles(shape, band, batches)
        scheduler = ClusterSplitK(tiles, k_tiles, self._accumulator_shape(), self.roles.threads_of("consumer"))
        ctm.launch_with(grid=scheduler.grid())
        return scheduler

    def epilogue(
        self,
        c: TensorMut,
        function: Callable[..., NumberLike] | None = None,
        *inputs: Tensor,
        columns: Index | None = None,
        in_place: bool = False,
    ) -> Epilogue:
        """An `Epilogue` for this mainloop's accumulators."""
        if self._started:
            raise ctm.KernelError("the stages have taken the shared memory", remedy="Make every epilogue first.")
        swapped, by_tma = self._product.swapped, self._product.by_tma
        epilogue = Epilogue(
            self.mma,
            self.tile[:2],
            c,
            function,
            inputs,
            columns=columns,
            in_place=in_place,
            swapped=swapped,
            by_tma=by_tma,
            spans=self._product.spans,
            compact=self._scales_k_tiles,
        )
        self._epilogues.append(epilogue)
        return epilogue

    def start(self) -> None:
        """Gives the shared memory that is left to the stages. All threads call it, or leave that to `run`."""
        if not self._started:
            self._started = True
            self._loop.allocate(self._stages)
            publish_barriers()

    def _sharers(self) -> dict[str, Multicast]:
        modes = {f"{o.name}{part}": o.mode for o in self._product.operands for part in ("", "_scales")}
        shared = self._fetched_shapes if self._multicasts and self._cluster_k == 1 else ()
        return {name: self._loop.sharers(name, modes[name]) for name in shared if name in modes}

    def _copies(self, name: str, source: Tensor | Sequence[Tensor], tile: TensorMut) -> list[tuple[Tensor, TensorMut]]:
        """Each source and destination by which what `fetch` gave gets into a stage's tile."""
        strips, copies = [source] if isinstance(source, Tensor) else source, []
        rows, wanted = cl.size(tile.shape[0]) // len(strips), self._fetched_shapes[name]
        for index, strip in enumerate(strips):
            shape = tuple(map(cl.size, strip.shape))
            if (shape[0] * len(strips), *shape[1:]) != wanted or strip.dtype is not tile.dtype:
                raise ctm.KernelError(
                    f"`fetch` gives {f'{len(strips)} strips of ' if strips[1:] else ''}{cl.tuple_text(shape)} of "
                    f"{strip.dtype} for `{name}`, but the mainloop takes {cl.tuple_text(wanted)} of {tile.dtype}"
                )
            part = self._loop.own_share(name, strip)
            if strips[1:] and part is not strip:
                raise ctm.KernelError("a 2-CTA MMA takes B whole, not in strips", remedy="Pass two_cta=False.")
            copies.append((part, tile.local_tile((rows, cl.size(tile.shape[1])), (index, 0)) if strips[1:] else tile))
        return copies

    @ctm.traced
    def _fetched(self, work: WorkT, k_tile: Index, fetch: Fetch[WorkT]) -> dict[str, Any]:
        check_hook(fetch, "`fetch`", "work", "k_tile")
        names, fetched = list(self._fetched_shapes), fetch(work, k_tile)
        if not isinstance(fetched, tuple | list) or len(fetched) != len(names) or not all(map(_is_tile, fetched)):
            raise ctm.KernelError(f"`fetch` must return a tile for each of {', '.join(names)}")
        tiles = dict(zip(names, fetched, strict=True))
        for name, tile in tiles.items():
            if getattr(tile, "indices", None) is not (self._indices if name == "a" else None):
                raise ctm.KernelError("`fetch` gathers `a` alone, and by the very indices that the mainloop's `a` has")
        for operand in self._product.operands:
            if isinstance(tile := tiles[operand.name], Tensor):
                remedy = f"Cut them with `mainloop.tile_of_{'ab'[operand.mode]}`."
                check_spacing(tile, 0, self._product.spans[operand.mode], "the tiles that `fetch` gives", remedy)
        return tiles

    @ctm.traced
    def load(self, work: WorkT, k_tiles: Index, fetch: Fetch[WorkT], first: Index = 0) -> None:
        """The producer's step: loads `fetch(work, k)` for so many k-tiles, from `first` on."""
        # Two loops, since even the policy `evict_normal` would keep L2 from merging the CTAs' requests for one line.
        if self._stream_b:
            self._load(work, k_tiles, fetch, first, streamed=[b.name for b in self._product.bs])
        else:
            self._load(work, k_tiles, fetch, first, streamed=[])

    @ctm.traced
    def _load(self, work: WorkT, k_tiles: Index, fetch: Fetch[WorkT], first: Index, streamed: list[str]) -> None:
        sharers = self._sharers()
        if self._product.gathers_a:  # the indices are read once for all the k-tiles that have the same rows
            by_threads = not (self._product.by_tma and has_tma_gather(ctm.target()))
            threads, rows = ctm.warpgroup.SIZE if by_threads else None, self._fetched(work, first, fetch)["a"]
            first_row, held = rows.first[0], rows.own_indices(threads)
        for k_tile in ctm.runtime_range(k_tiles, unroll=1):
            fetched = self._fetched(work, first + k_tile, fetch)
            if self._product.gathers_a and fetched["a"].first[0] != first_row:
                first_row, held = fetched["a"].first[0], fetched["a"].own_indices(threads)
            for pipeline in self._loop.pipelines:
                with pipeline.fill() as stage:
                    for name in [name for name in fetched if name in pipeline.rings]:
                        if isinstance(fetched[name], GatheredRows):  # each CTA gathers all its rows itself
                            pipeline.gather(replace(fetched[name], held=held), stage[name])
                            continue
                        options: dict[str, Any] = {"multicast": sharers[name]} if name in sharers else {}
                        options |= {"evict_first": True} if name in streamed else {}
                        for source, destination in self._copies(name, fetched[name], stage[name]):
                            pipeline.load(source, destination, **options)

    @ctm.traced
    def _prefetch(self, work: WorkT, k_tiles: Index, fetch: Fetch[WorkT], first: Index) -> None:
        sharers = self._sharers()
        for k_tile in ctm.runtime_range(k_tiles, unroll=1):
            fetched = self._fetched(work, first + k_tile, fetch)
            for b in self._product.bs:
                (pipeline,) = (pipeline for pipeline in self._loop.pipelines if b.name in pipeline.rings)
                for source, destination in self._copies(b.name, fetched[b.name], Stage(pipeline.rings, 0)[b.name]):
                    bits = self._product.padded_bits.get(b.name)
                    tma_prefetch(source, destination, sharers.get(b.name), padded_bits=bits)

    def multiply(self, work: object, k_tiles: Index, first: Index = 0) -> Accumulator:
        """The consumer's step. The result must be released before the next."""
        return self._loop.multiply(work, k_tiles, first)

    def follow_previous_kernel(self, next_starts_early: bool | ctm.Bool = True, prefetch: Index = 0) -> None:
        """As `cute.follow_previous_kernel`, but each role of `run` waits as late as it can.

        The producer first finds its first item, so the scheduler and `fetch` must not read global memory. It also
        brings the first `prefetch` k-tiles of that item's Bs to L2.
        """
        self._dependent = _Dependent(next_starts_early, prefetch)

    @ctm.traced
    def run(
        self,
        scheduler: Iterable[WorkT] | Callable[[], Iterable[WorkT]],
        k_tiles: Index | Callable[[WorkT], Index],
        fetch: Fetch[WorkT],
        epilogue: Callable[[WorkT, Accumulator], object],
        **roles: Callable[[], object],
    ) -> None:
        """For each work item, multiplies `fetch(work, k)` over its k-tiles, and calls `epilogue(work, acc)`.

        Every role goes through the scheduler, and must find the same items. `roles` gives the functions of
        `extra_roles`, or of a `producer` or a `consumer` that calls `load` or `multiply` itself.
        """
        if isinstance(scheduler, Iterator) and not is_traced_source(scheduler):
            raise ctm.KernelError(
                "each role goes through the scheduler, so it cannot be an iterator that is used up",
                remedy="Pass a new generator, a list, or a function that makes the iterator.",
            )
        if isinstance(scheduler, PersistentTiles):
            for step, span in zip(scheduler.tile, self._product.spans, strict=True):
                if span is not None and isinstance(step, int) and step != span.constant:
                    raise ctm.KernelError(
                        f"the scheduler's tiles lie {step} apart, but the mainloop's `height` or `width` sets that",
                        remedy="Take the scheduler from `mainloop.tiles`.",
                    )
        if isinstance(scheduler, GroupedTiles) and self._dependent:
            raise ctm.KernelError(
                "grouped tiles read their offsets before `mainloop.follow_previous_kernel` would wait",
                remedy="Call `mainloop.start()` and then `cute.follow_previous_kernel()` instead.",
            )
        self.start()

        split = scheduler if isinstance(scheduler, KSplit) else None
        if self._cluster_k > 1 and not isinstance(split, ClusterSplitK):
            raise ctm.KernelError("a mainloop with `cluster_k` takes the scheduler of `mainloop.cluster_split_k`")
        if split and (callable(k_tiles) or {"producer", "consumer"} & set(roles)):
            raise ctm.KernelError("a split of K takes one number of k-tiles, and the mainloop's producer and consumer")
        dealt = scheduler if isinstance(scheduler, LaunchControlTiles) else None
        if dealt and {"producer", "consumer"} & set(roles):
            raise ctm.KernelError("launch control takes the mainloop's own producer and consumer")
        dependent, pending = self._dependent, self._dependent is not None

        def follow() -> None:
            if dependent:
                follow_previous_kernel(dependent.next_starts_early)

        def count_of(work: Any) -> Index:
            return k_tiles(work) if callable(k_tiles) else k_tiles

        def items() -> Iterable[Any]:
            return scheduler() if callable(scheduler) else scheduler

        def parts_of(item: Any) -> tuple[Any, Index, Index]:
            return (item.tile, max(item.k_tiles, 1), item.first) if split else (item, max(count_of(item), 1), 0)

        def load_all() -> None:
            nonlocal pending
            for item in dealt.lead() if dealt else items():
                work, count, first = parts_of(item)
                # Only here: ptxas gives a role no more registers if it shares a trap with one that has fewer.
                assert count_of(work) > 0  # a message would be a call, which serialises the kernel's wgmmas
                if dependent and pending:
                    if self._product.by_tma and ctm.target().supports("pdl") and dependent.prefetch > 0:
                        self._prefetch(work, min(count, dependent.prefetch), fetch, first)
                    follow()
                    pending = False
                self.load(work, count, fetch, first)
            if pending:  # even a kernel with no work must not end before the previous one
                follow()

        def store_all() -> None:
            if split:
                split.begin(follow)
            if self._product.transformed:  # a transform may read global memory
                follow()
            # Finding a group takes some hundred cycles, which the last MMAs hide if only the epilogue needs it.
            is_needed_first = callable(k_tiles) or self._product.transformed or self._scales_k_tiles
            deferred = scheduler.deferred() if isinstance(scheduler, GroupedTiles) and not is_needed_first else None
            for item in items() if deferred is None else deferred:
                work, count, first = parts_of(item)
                acc = self.multiply(work, count, first)
                work = work if deferred is None else work()
                follow()
                check_hook(epilogue, "`run`'s epilogue, such as `mainloop.epilogue` makes,", "work", "acc")
                if not split or split.reduce(item, acc):
                    epilogue(work, acc)
                    acc.release()
                else:
                    acc.release()

        def after_previous(function: Callable[[], object]) -> None:
            follow()
            function()

        own = {name: functools.partial(after_previous, function) for name, function in roles.items()}

        def produce() -> None:
            own.get("producer", load_all)()
            for pipeline in self._loop.pipelines:
                pipeline.drain()

        def consume() -> None:
            self._loop.prepare_consumers()
            own.get("consumer", store_all)()
            for made in self._epilogues:
                made.drain()

        def run_inner(name: str, step: Step) -> None:
            if name != "mma":  # the others may read global memory
                follow()
            if name != "mma" or self.mma.is_leader():
                for item in items():
                    step(*parts_of(item))
            elif dealt:  # every warp of these roles reads each response
                for _ in dealt:
                    pass
            self._loop.finish_role(name)

        inner = {name: functools.partial(run_inner, name, step) for name, step in self._loop.inner_steps().items()}
        self.roles.run(**inner | own | {"producer": produce, "consumer": consume})
        self._loop.finish()
