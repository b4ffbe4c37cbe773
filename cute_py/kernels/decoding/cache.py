"""The paged cache of keys and values, and `append_to_cache`.

K and V are each (pages, page size, KV heads, head size). A sequence's row of the page table lists its pages in order.
With pages of 4 and the row [7, 2]:

    position    0 1 2 3 4 5
    page        7 7 7 7 2 2
    slot        0 1 2 3 0 1
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar, Unpack

import numpy as np

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library

TensorT = TypeVar("TensorT", bound=cute.Tensor)
KeyRange: TypeAlias = tuple[ctm.Index, ctm.Index]  # the first, and one past the last
ScaleLike: TypeAlias = float | ctm.Array | None

VECTOR = cute.vector_size(ctm.Float16)
MOST_HEAD_DIM = 256
BAD_LENGTH = "a length is negative, or more than its row of `page_table` holds"
_BAD_PAGE = "an entry of `page_table` is not a page of the cache"
_THREADS = 128


@dataclass(frozen=True)
class Scale:
    """A kernel's argument: what the stored values of an fp8 cache are multiplied by."""

    factor: ctm.Float32
    per_head: cute.Tensor | None

    def of(self, head: ctm.Index) -> ctm.Scalar:
        return self.factor if self.per_head is None else self.per_head[head].to(ctm.Float32)


@dataclass(frozen=True)
class CacheScales:
    keys: Scale
    values: Scale


class PagedCache(Generic[TensorT]):
    """Within a kernel. `capacity` is the number of keys that one row of the table holds."""

    checks_pages = True

    def __init__(self, keys: TensorT, values: TensorT, table: cute.Tensor, scales: CacheScales | None = None) -> None:
        ctm.require_tensor(values, dtype=keys.dtype, shape=keys.shape)
        for scale in () if scales is None else (scales.keys, scales.values):
            if scale.per_head is not None:
                ctm.require_tensor(scale.per_head, shape=(keys.shape[2],))
        self.keys, self.values, self.table, self.scales = keys, values, table, scales
        self.capacity = ctm.on_host(ctm.Int64(table.shape[1]) * keys.shape[1])

    def scales_of(self, head: ctm.Index) -> tuple[ctm.Number, ctm.Number]:
        """Of its keys and of its values."""
        return (1.0, 1.0) if self.scales is None else (self.scales.keys.of(head), self.scales.values.of(head))

    def stored(self, pages: TensorT, head: ctm.Index, new: cute.Fragment) -> cute.Fragment:
        """What to write to `keys` or `values` for these numbers."""
        if self.scales is None:
            return new
        return new.to(ctm.Float32) / (self.scales.keys if pages is self.keys else self.scales.values).of(head)

    def locate(
        self, batch: ctm.Index, position: ctm.Index, wanted: ctm.Condition = True
    ) -> tuple[ctm.Index, ctm.Index]:
        """The page and the slot. Unless it is `wanted`, the table is not read and the page is 0."""
        entry, slot = divmod(max(position, 0), max(self.keys.shape[1], 1))
        page = self.table.dtype(0)
        if wanted:
            page = self.table[batch, entry]
            if self.checks_pages:
                assert 0 <= page < self.keys.shape[0], _BAD_PAGE
        return page, slot


class ThreadRuns:
    """A thread's share of a `tile` of (keys, head size): one vector of `width` of neighbouring keys, in `count` runs.

    The run divides `page_multiple`, and so the page size, so that the thread looks up few pages.
    """

    def __init__(self, tile: tuple[int, int], width: int, threads: int, page_multiple: int) -> None:
        share, left = divmod(math.prod(tile) // width, threads)
        if left:
            raise ctm.KernelError(
                f"{threads} threads cannot share a tile of {tile[0]} keys of a paged cache evenly",
                remedy=f"Choose a multiple of {threads * width // tile[1]} keys.",
            )
        self.team, self.column = divmod(ctm.thread.index() % threads, tile[1] // width)
        self.keys, self.shape = tile[0], (math.gcd(share, page_multiple), width)
        self.count = share // self.shape[0]

    def locate(
        self, cache: PagedCache[cute.Tensor], batch: ctm.Index, seen: KeyRange, key_tile: ctm.Index, part: ctm.Index
    ) -> tuple[ctm.Index, ctm.Index, cute.Fragment]:
        """A run's page and slot, and its mask. Keys that are not `seen` are not looked up."""
        (run, width), (start, stop) = self.shape, seen
        stop = cute.where(self.column * width < cache.keys.shape[3], stop, 0)
        key = key_tile * self.keys + (self.team * self.count + part) * run
        page, slot = cache.locate(batch, key, wanted=(key + run > start) & (key < stop))
        mask = cute.Fragment([(key + row >= start) & (key + row < stop) for row in ctm.static_range(run)], (run, 1))
        return page, slot, mask

    def source(self, pages: cute.Tensor, page: ctm.Index, slot: ctm.Index, head: ctm.Index) -> cute.Tensor:
        return pages[page, :, head, :].local_tile(self.shape, (slot // self.shape[0], self.column))

    def destination(self, tile: cute.TensorMut, part: ctm.Index) -> cute.TensorMut:
        return tile.local_tile(self.shape, (self.team * self.count + part, self.column))


def check_pages(
    table: cute.Tensor,
    lengths: cute.Tensor,
    pages: ctm.Index,
    page_size: ctm.Index,
    first_seen: Callable[[ctm.Index, ctm.Index], ctm.Index] = lambda batch, length: 0,
) -> None:
    """The whole grid checks the lengths and the entries that they use, for a kernel that a message would slow."""
    (batches, width), ctas = table.shape, ctm.Int64(ctm.grid.size(0)) * ctm.grid.size(1)
    own, size = ctm.Int64(ctm.block.index(1)) * ctm.grid.size(0) + ctm.block.index(0), max(ctm.Int32(page_size), 1)
    ctm.require_tensor(lengths, shape=(batches,))
    for batch in ctm.runtime_range(own, batches, ctas):
        assert 0 <= lengths[batch] <= ctm.Int64(width) * page_size, BAD_LENGTH
        length, all_are_pages = max(ctm.Int32(lengths[batch]), 0), ctm.Bool(True)
        first = first_seen(batch, length) // size + ctm.thread.index()
        for entry in ctm.runtime_range(first, cute.ceil_div(length, size), ctm.block.size(), unroll=4):
            page = table[batch, entry]
            all_are_pages &= (page >= 0) & (page < pages)
        assert all_are_pages, _BAD_PAGE


@ctm.kernel(block=_THREADS)
def append_kernel(
    k: cute.Tensor,
    v: cute.Tensor,
    k_cache: cute.TensorMut,
    v_cache: cute.TensorMut,
    page_table: cute.Tensor,
    positions: cute.Tensor,
    scales: CacheScales | None = None,
) -> None:
    """Each thread moves one vector of K and one of V."""
    cache, (batches, tokens, heads, head_dim) = PagedCache(k_cache, v_cache, page_table, scales), k.shape
    ctm.require_tensor(v, shape=k.shape)
    ctm.require_tensor(k_cache, shape=(None, None, heads, head_dim))
    ctm.require_tensor(page_table, shape=(batches, None))
    ctm.require_tensor(positions, shape=(batches, tokens))
    ctm.require(head_dim % VECTOR == 0, f"the head size must be a multiple of {VECTOR}")
    work = head_dim // VECTOR, heads, tokens, batches
    count = ctm.on_host(math.prod(map(ctm.Int64, work)))
    ctm.launch_with(grid=cute.ceil_div(count, _THREADS))
    cute.follow_previous_kernel()

    index = ctm.thread.index_1d()
    if index < count:
        vector, head, token, batch = cute.idx2crd(index, work)
        position = positions[batch, token]
        assert position < cache.capacity, "a position lies beyond what its row of `page_table` holds"
        if position >= 0:
            page, slot = cache.locate(batch, position)
            for new, pages in ((k, k_cache), (v, v_cache)):
                values = new[batch, token, head, :].local_tile(VECTOR, vector).load()
                pages[page, slot, head, :].local_tile(VECTOR, vector).store(cache.stored(pages, head, values))


def index_view(array: ctm.Array, name: str, shape: tuple[int | None, ...], meaning: str) -> ctm.ArrayView:
    """None in `shape` is any extent."""
    view = ctm.as_array_view(array, name)
    if view.dtype not in (ctm.Int32, ctm.Int64):
        raise ctm.LaunchError(f"`{name}` holds {view.dtype.short_name}, but must hold i32 or i64")
    if len(view.shape) != len(shape) or any(n not in (None, own) for n, own in zip(shape, view.shape, strict=True)):
        wanted = ", ".join("any" if extent is None else str(extent) for extent in shape)
        raise ctm.LaunchError(f"`{name}` must be ({meaning}), here ({wanted}), but it is {view.shape}")
    return view


def without_idle_strides(view: ctm.ArrayView) -> ctm.ArrayView:
    """An axis of one element may have any stride, which must not hide an alignment."""
    return view.with_layout(view.shape, tuple(s * (n > 1) for n, s in zip(view.shape, view.strides, strict=True)))


def require_vectors(cache: ctm.ArrayView, row: str, name: str) -> None:
    """A cache is too large to copy on each call, so one that cannot be read in vectors is refused."""
    if cache.size and not host.has_vectors(cache):
        raise ctm.LaunchError(
            f"each {row} of `{name}` must be contiguous and start on {cute.vector_size(ctm.Uint8)} bytes, "
            f"but its strides are {cache.strides} and its address is {cache.address:#x}"
        )


def cache_views(k_cache: ctm.Array, v_cache: ctm.Array) -> tuple[ctm.ArrayView, ctm.ArrayView]:
    keys, values = ctm.as_array_view(k_cache, "k_cache"), ctm.as_array_view(v_cache, "v_cache")
    if len(keys.shape) != 4 or not all(keys.shape[1:]):
        raise ctm.LaunchError(f"`k_cache` must be (pages, page size, KV heads, head size), but it is {keys.shape}")
    if keys.dtype not in (ctm.Float16, ctm.BFloat16, ctm.Float8E4M3):
        raise ctm.LaunchError(f"`k_cache` must hold f16, bf16 or e4m3, not {keys.dtype.short_name}")
    if (values.shape, values.dtype) != (keys.shape, keys.dtype):
        wanted, found = (f"{view.shape} of {view.dtype.short_name}" for view in (keys, values))
        raise ctm.LaunchError(f"`v_cache` must be {wanted}, as `k_cache` is, but it is {found}")
    if keys.shape[3] % (unit := cute.vector_size(keys.dtype)):
        raise ctm.LaunchError(f"the head size of `k_cache` must be a multiple of {unit}, not {keys.shape[3]}")
    keys, values = without_idle_strides(keys), without_idle_strides(values)
    require_vectors(keys, "head", "k_cache")
    require_vectors(values, "head", "v_cache")
    return keys, values


def fits_cache(view: ctm.ArrayView, keys: ctm.ArrayView) -> bool:
    """Whether queries, keys or values may have this type."""
    return view.dtype in ((ctm.Float16, ctm.BFloat16) if keys.dtype is ctm.Float8E4M3 else (keys.dtype,))


def fitting_types(keys: ctm.ArrayView) -> str:
    return "f16 or bf16" if keys.dtype is ctm.Float8E4M3 else keys.dtype.short_name


def check_queries(q: ctm.ArrayView, keys: ctm.ArrayView) -> None:
    """Of any shape that ends in (heads, head size)."""

    def shapes() -> str:
        return f"`q` is {q.shape} and `k_cache` is {keys.shape}"

    if not fits_cache(q, keys):
        raise ctm.LaunchError(f"`q` holds {q.dtype.short_name}, but must hold {fitting_types(keys)} to fit `k_cache`")
    if q.shape[-1] != keys.shape[3] or q.shape[-1] > MOST_HEAD_DIM:
        raise ctm.LaunchError(f"the head sizes must agree and be at most {MOST_HEAD_DIM}, but {shapes()}")
    if q.shape[-2] % keys.shape[2]:
        raise ctm.LaunchError(f"the heads of `k_cache`, its axis 2, must divide those of `q`, but {shapes()}")


def _scale(scale: ScaleLike, name: str, heads: int) -> tuple[float, ctm.ArrayView | None]:
    if scale is None or isinstance(scale, numbers.Real):
        factor, limits = 1.0 if scale is None else float(scale), np.finfo(np.float32)
        if not float(limits.tiny) <= factor <= float(limits.max):
            raise ctm.LaunchError(f"`{name}` must be positive and finite in f32, not {scale!r}")
        return factor, None
    view = ctm.as_array_view(scale, name)
    if view.dtype is not ctm.Float32 or view.shape not in ((), (1,), (heads,)):
        raise ctm.LaunchError(
            f"`{name}` must be a number, or an array of one f32 or of one for each of the {heads} KV heads, "
            f"but it is {view.shape} of {view.dtype.short_name}"
        )
    return 1.0, view.broadcast_to((heads,))


def checked_scales(
    keys: ctm.ArrayView, k_scale: ScaleLike, v_scale: ScaleLike
) -> tuple[CacheScales | None, dict[str, ctm.ArrayView | None]]:
    """The kernel's argument, and the arrays in it by their names."""
    if keys.dtype is not ctm.Float8E4M3:
        if k_scale is not None or v_scale is not None:
            raise ctm.LaunchError(f"`k_scale` and `v_scale` are for a cache of e4m3, not of {keys.dtype.short_name}")
        return None, {}
    of_k: Any = _scale(k_scale, "k_scale", keys.shape[2])
    of_v: Any = _scale(v_scale, "v_scale", keys.shape[2])
    return CacheScales(Scale(*of_k), Scale(*of_v)), {"k_scale": of_k[1], "v_scale": of_v[1]}


def with_queries(view: ctm.ArrayView, has_them: bool) -> ctm.ArrayView:
    """With an axis of one query after the batch, unless it has that axis."""
    (batches, *rest), (batch_step, *steps) = view.shape, view.strides
    return without_idle_strides(view if has_them else view.with_layout((batches, 1, *rest), (batch_step, 0, *steps)))


def require_apart(keys: ctm.ArrayView, values: ctm.ArrayView, **others: ctm.ArrayView | None) -> None:
    """The caches are written in place, so they must be on the others' device and share no memory with them."""
    caches = {"k_cache": keys, "v_cache": values}
    host.require_one_device(**others, **caches)
    for name, cache in caches.items():
        for other, view in others.items():
            if view is not None and cache.may_overlap(view):
                raise ctm.LaunchError(f"`{other}` overlaps `{name}`")
    if keys.size and keys.address == values.address:
        raise ctm.LaunchError("`k_cache` and `v_cache` are the same memory")


@library.function(writes=["k_cache", "v_cache"])
def append_to_cache(
    k: ctm.Array,
    v: ctm.Array,
    k_cache: ctm.ArrayT,
    v_cache: ctm.ArrayT,
    page_table: ctm.Array,
    positions: ctm.Array,
    *,
    k_scale: ScaleLike = None,
    v_scale: ScaleLike = None,
    **options: Unpack[ctm.LaunchOptions],
) -> tuple[ctm.ArrayT, ctm.ArrayT]:
    """Writes `k` and `v`, which are (batch, tokens, KV heads, head size), into the caches, and returns those.

    `positions` is (batch, tokens), and a token with a negative one is skipped. An e4m3 cache gets them divided by
    `k_scale` and `v_scale`. `options` are those of a launch.
    """
    keys, values = cache_views(k_cache, v_cache)
    new = [ctm.as_array_view(k, "k"), ctm.as_array_view(v, "v")]
    for name, view in zip("kv", new, strict=True):
        if view.shape != (*new[0].shape[:2], *keys.shape[2:]) or not fits_cache(view, keys):
            raise ctm.LaunchError(
                f"`k` and `v` must both be (batch, tokens, {keys.shape[2]}, {keys.shape[3]}) of "
                f"{fitting_types(keys)} to fit the cache, but `{name}` is {view.shape} of {view.dtype.short_name}"
            )
    table = index_view(page_table, "page_table", (new[0].shape[0], None), "batch, pages of a sequence")
    places = index_view(positions, "positions", new[0].shape[:2], "batch, tokens")
    scales, arrays = checked_scales(keys, k_scale, v_scale)
    require_apart(keys, values, k=new[0], v=new[1], page_table=table, positions=places, **arrays)
    append_kernel.launch(*map(without_idle_strides, new), keys, values, table, places, scales, **options)
    return k_cache, v_cache
