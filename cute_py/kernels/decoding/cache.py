"""The paged cache of keys and values, and `append_to_cache`.

K and V are each (pages, page size, KV heads, head size). A sequence's row of the page table lists its pages in order.
With pages of 4 and the row [7, 2]:

    position    0 1 2 3 4 5
    page        7 7 7 7 2 2
    slot        0 1 2 3 0 1
"""

from __future__ import annotations

import math
from typing import Generic, TypeVar, Unpack

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library

TensorT = TypeVar("TensorT", bound=cute.Tensor)

VECTOR = cute.vector_size(ctm.Float16)
BAD_LENGTH = "a length is negative, or more than its row of `page_table` holds"
_BAD_PAGE = "an entry of `page_table` is not a page of the cache"
_THREADS = 128


class PagedCache(Generic[TensorT]):
    """Within a kernel. `capacity` is the number of keys that one row of the table holds."""

    def __init__(self, keys: TensorT, values: TensorT, table: cute.Tensor) -> None:
        ctm.require_tensor(values, dtype=keys.dtype, shape=keys.shape)
        self.keys, self.values, self.table = keys, values, table
        self.capacity = ctm.on_host(ctm.Int64(table.shape[1]) * keys.shape[1])

    def locate(
        self, batch: ctm.Index, position: ctm.Index, wanted: ctm.Condition = True
    ) -> tuple[ctm.Index, ctm.Index]:
        """The page and the slot. Unless it is `wanted`, the table is not read and the page is 0."""
        entry, slot = divmod(max(position, 0), max(self.keys.shape[1], 1))
        page = self.table.dtype(0)
        if wanted:
            page = self.table[batch, entry]
            assert 0 <= page < self.keys.shape[0], _BAD_PAGE
        return page, slot


def check_pages(table: cute.Tensor, lengths: cute.Tensor, pages: ctm.Index, page_size: ctm.Index) -> None:
    """The whole grid checks the lengths and the entries that they use, for a kernel that a message would slow."""
    (batches, width), ctas = table.shape, ctm.Int64(ctm.grid.size(0)) * ctm.grid.size(1)
    ctm.require_tensor(lengths, shape=(batches,))
    for batch in ctm.runtime_range(
        ctm.Int64(ctm.block.index(1)) * ctm.grid.size(0) + ctm.block.index(0), batches, ctas
    ):
        length = lengths[batch]
        assert 0 <= length <= ctm.Int64(width) * page_size, BAD_LENGTH
        used = cute.ceil_div(max(ctm.Int32(length), 0), max(ctm.Int32(page_size), 1))
        all_are_pages = ctm.Bool(True)
        for entry in ctm.runtime_range(ctm.thread.index(), used, ctm.block.size(), unroll=4):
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
) -> None:
    """Each thread moves one vector of K and one of V."""
    cache, (batches, tokens, heads, head_dim) = PagedCache(k_cache, v_cache, page_table), k.shape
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
                pages[page, slot, head, :].local_tile(VECTOR, vector).store(values)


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
    if keys.dtype not in (ctm.Float16, ctm.BFloat16):
        raise ctm.LaunchError(f"`k_cache` must hold f16 or bf16, not {keys.dtype.short_name}")
    if (values.shape, values.dtype) != (keys.shape, keys.dtype):
        wanted, found = (f"{view.shape} of {view.dtype.short_name}" for view in (keys, values))
        raise ctm.LaunchError(f"`v_cache` must be {wanted}, as `k_cache` is, but it is {found}")
    if keys.shape[3] % VECTOR:
        raise ctm.LaunchError(f"the head size of `k_cache` must be a multiple of {VECTOR}, not {keys.shape[3]}")
    keys, values = without_idle_strides(keys), without_idle_strides(values)
    require_vectors(keys, "head", "k_cache")
    require_vectors(values, "head", "v_cache")
    return keys, values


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
    **options: Unpack[ctm.LaunchOptions],
) -> tuple[ctm.ArrayT, ctm.ArrayT]:
    """Writes `k` and `v`, which are (batch, tokens, KV heads, head size), into the caches, and returns those.

    `positions` is (batch, tokens), and a token with a negative one is skipped. `options` are those of a launch.
    """
    keys, values = cache_views(k_cache, v_cache)
    new = [ctm.as_array_view(k, "k"), ctm.as_array_view(v, "v")]
    for name, view in zip("kv", new, strict=True):
        if view.shape != (*new[0].shape[:2], *keys.shape[2:]) or view.dtype is not keys.dtype:
            raise ctm.LaunchError(
                f"`k` and `v` must both be (batch, tokens, {keys.shape[2]}, {keys.shape[3]}) of "
                f"{keys.dtype.short_name} to fit the cache, but `{name}` is {view.shape} of {view.dtype.short_name}"
            )
    table = index_view(page_table, "page_table", (new[0].shape[0], None), "batch, pages of a sequence")
    places = index_view(positions, "positions", new[0].shape[:2], "batch, tokens")
    require_apart(keys, values, k=new[0], v=new[1], page_table=table, positions=places)
    append_kernel.launch(*map(without_idle_strides, new), keys, values, table, places, **options)
    return k_cache, v_cache
