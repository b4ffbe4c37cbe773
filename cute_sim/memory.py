"""The address spaces.

A 64-bit address is a window's number above an offset of 40 bits. Each array has a window of its own, so an access is
checked against the array that its pointer came from. Arrays that overlap on the host share one `Region`, which holds
the bytes and their history. A shared address carries its block's rank in the cluster from bit 24 up, as on hardware.

A launch as the driver sees it has addresses of the host instead. They lie below all the arrays' windows, and each is
checked against the nearest array that the launch names.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from .arguments import Names
from .checks.shadow import Shadow
from .errors import Fault
from .program import Array, Program, Variable, round_up
from .threads import Threads, split_by

WINDOW_BITS = 40
WINDOW_OF = {"shared": 1, "local": 2}
RANK_SHIFT = 24
SHARED_START = 1024  # the hardware reserves what lies below
UNWRITTEN = 0xFF  # NaN in every floating-point format that has one
_FIRST_ARRAY_WINDOW = 256  # above the 48 bits of a host's addresses
_PARAMETER_BITS = 16  # a kernel's parameters have at most 32,764 bytes
_HOST_REACH = 4096  # a stray address is blamed on the nearest array if within this, plus the array's size


class Region:
    """Bytes, and with `tracked` the record of accesses to them."""

    def __init__(self, space: str, data: Array, describe: Callable[[int], str], tracked: bool = True) -> None:
        self.space, self.data, self.describe, self.tracked = space, data, describe, tracked
        # Checks accesses against earlier launches. It takes whether they write, their offsets, size and threads.
        self.guard: Callable[[bool, Array, int, Array], None] | None = None
        self.words = {size: data.view(f"u{size}") for size in (1, 2, 4, 8)}

    @functools.cached_property
    def shadow(self) -> Shadow:
        return Shadow(len(self.data))

    def _items(self, offsets: Array, size: int, count: int) -> tuple[Array, Array]:
        return self.words[size].reshape(-1, count), offsets >> ((size * count).bit_length() - 1)

    def load(self, offsets: Array, size: int, count: int = 1) -> Array:
        """One row of `count` unsigned items for each offset, which is aligned to the row."""
        words, index = self._items(offsets, size, count)
        return words.take(index, axis=0)

    def store(self, offsets: Array, values: Array) -> None:
        words, index = self._items(offsets, values.itemsize, values.shape[1])
        words[index] = values


def _pointer(array: Array) -> int:
    return int(array.ctypes.data)


def _bounds(array: Array) -> tuple[int, int]:
    return byte_bounds(array) if array.size else (_pointer(array), _pointer(array))


class Window:
    """One array's part of a region, from `start` to `end`. Its first element is at `origin`."""

    def __init__(self, name: str, array: Array, region: Region, origin: int, base: int) -> None:
        self.name, self.array, self.region, self.origin, self.base = name, array, region, origin, base
        self.start, self.end = (origin + bound - _pointer(array) for bound in _bounds(array))
        self.address = base + origin
        self.reached: set[int] = set()  # the ranges that accesses have spanned, hashed

    @functools.cached_property
    def owned(self) -> Array | None:
        """Which bytes of the region belong to the array, or None if it has no gaps."""
        array, reach = self.array, self.array.itemsize
        for stride, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
            if extent > 1 and stride > reach:
                owned = np.zeros(len(self.region.data), np.bool_)
                as_strided(owned[self.origin :], (*array.shape, array.itemsize), (*array.strides, 1))[...] = True
                return owned
            reach += stride * (extent - 1)
        return None

    def describe(self, offset: int) -> str:
        array, rest = self.array, offset - self.start
        index = [0] * array.ndim
        for axis in sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])):
            if array.shape[axis] > 1 and array.strides[axis]:
                steps, rest = divmod(rest, abs(array.strides[axis]))
                index[axis] = steps if array.strides[axis] > 0 else array.shape[axis] - 1 - steps
        if rest == 0 and array.size and array.ndim:
            return f"`{self.name}`[{', '.join(map(str, index))}]"
        return f"byte {offset - self.origin} of `{self.name}`"

    def check(self, offsets: Array, size: int, ids: Array, writes: bool) -> None:
        """`ids` holds one thread for each offset, or one for all."""
        verb = "writes" if writes else "reads"
        low, high = int(offsets.min()), int(offsets.max())
        self.reached.add(hash((low, high)))
        if low < self.start or high > self.end - size:
            bad = int(np.argmax((offsets < self.start) | (offsets > self.end - size)))
            raise self._fault(f"{verb} {size} bytes at", int(offsets[bad]), "outside", ids[bad % len(ids)])
        if writes and not self.array.flags.writeable:
            raise Fault("out-of-bounds", f"writes {self.describe(int(offsets[0]))}, which is read-only", int(ids[0]))
        if writes and self.owned is not None:
            inside = self.owned[offsets[:, None] + np.arange(size)]
            if not inside.all():
                bad, byte = divmod(int(np.argmin(inside)), size)
                raise self._fault(verb, int(offsets[bad]) + byte, "between the elements of", ids[bad % len(ids)])

    def _fault(self, does: str, offset: int, where: str, thread: int) -> Fault:
        extent = f"the array of shape {self.array.shape}, which spans {self.end - self.start} bytes"
        return Fault("out-of-bounds", f"{does} {self.describe(offset)}, {where} {extent}", int(thread))


class Place(NamedTuple):
    """Where the threads at positions `part` of a group land."""

    region: Region
    offsets: Array
    part: Any


def _pack(variables: Sequence[Variable], start: int) -> int:
    for variable in variables:
        variable.offset = round_up(start, variable.align)
        start = variable.offset + variable.size
    return start


def require_aligned(addresses: Array, size: int, ids: Array, describe: Callable[[int], str]) -> None:
    if size > 1 and (addresses & (size - 1)).any():
        bad = int(np.argmax(addresses & (size - 1) != 0))
        what = f"accesses {describe(int(addresses[bad]))}, which is not aligned to {size} bytes"
        raise Fault("misaligned", what, int(ids[bad % len(ids)]))


def lay_out_shared(program: Program, dynamic_bytes: int) -> tuple[int, int]:
    """Places the static variables, and returns where dynamic shared memory starts and ends."""
    shared = [variable for variable in program.variables if variable.space == "shared"]
    dynamic = [variable for variable in shared if not variable.size]
    end = _pack([variable for variable in shared if variable.size], SHARED_START)
    start = round_up(end, max([16, *(variable.align for variable in dynamic)]))
    for variable in dynamic:
        variable.offset = start
    return start, start + dynamic_bytes if dynamic_bytes else end


class Memory:
    def __init__(
        self, program: Program, threads: Threads, shared_bytes: int, names: Names, report: Callable[[Fault], None]
    ) -> None:
        self.report = report
        self.threads, self.parameters = threads, program.parameters
        self.windows: dict[int, Window] = {}
        self.reached_in_cluster: set[int] = set()  # the first offset of each access to a cluster's shared memory
        self.host_windows: list[Window] = []
        self.host_borders = np.zeros(0, np.int64)  # between each of them and the next
        self.addresses: dict[Variable, int] = {}
        dynamic_start, self.shared_end = lay_out_shared(program, shared_bytes)
        self.shared_stride = round_up(self.shared_end, 1024)
        self.shared_names = [(name, dynamic_start + start, size) for name, start, size in names.shared]
        self.shared_names += [
            (variable.name, variable.offset, variable.size or shared_bytes)
            for variable in program.variables
            if variable.space == "shared"
        ]
        self.dynamic_start = dynamic_start
        self.scoped_names: list[list[tuple[str, int, int]]] = [[] for _ in range(threads.slots)]  # the latest first
        self.shared = Region("shared", np.empty(threads.slots * self.shared_stride, np.uint8), self.describe_shared)
        self.local_end = _pack([variable for variable in program.variables if variable.space == "local"], 0)
        self.local_stride = round_up(self.local_end, 32)
        local = np.full(threads.count * self.local_stride, UNWRITTEN, np.uint8)
        self.local = Region("local", local, lambda offset: f"byte {offset} of local memory", tracked=False)

    def map_arrays(self, arrays: Sequence[tuple[str, Array]]) -> list[Window]:
        """Gives each array a window. Those that overlap must be mapped in one call."""
        bounds = [_bounds(array) for _, array in arrays]
        spans: list[tuple[int, int, list[int]]] = []
        for position in sorted(range(len(arrays)), key=bounds.__getitem__):
            low, high = bounds[position]
            if spans and low < spans[-1][1]:
                low, end, members = spans.pop()
                spans.append((low, max(high, end), [*members, position]))
            else:
                spans.append((low, high, [position]))
        first = _FIRST_ARRAY_WINDOW + len(self.windows)
        for low, high, members in spans:
            start = low - low % 256
            data = np.ctypeslib.as_array((ctypes.c_uint8 * round_up(high - start, 64)).from_address(start))
            numbers = [first + position for position in members]
            writable = any(arrays[position][1].flags.writeable for position in members)
            region = Region("global", data, functools.partial(self._describe_global, numbers), writable)
            for number, position in zip(numbers, members, strict=True):
                name, array = arrays[position]
                base = (2 * number + 1) << (WINDOW_BITS - 1)  # mid-window, so that a negative index stays within it
                self.windows[number] = Window(name, array, region, _pointer(array) - start, base)
        return [self.windows[first + position] for position in range(len(arrays))]

    def admit_host_addresses(self, windows: Sequence[Window]) -> None:
        """These arrays are reached by their addresses on the host. One that lies within another is reached as that."""
        borders, end = [], 0
        for window in sorted(windows, key=lambda window: (_bounds(window.array)[0], -window.end)):
            low, high = _bounds(window.array)
            window.address = _pointer(window.array)
            window.base = window.address - window.origin
            if high > max(low, end):
                self.host_windows.append(window)
                borders.append(min(low, (end + low + 1) // 2))
                end = high
        self.host_borders = np.array(borders[1:], np.int64)

    def short_parameter_address(self, parameter: Variable) -> int:
        """Its address in 32 bits: its number above an offset."""
        return self.parameters.index(parameter) + 1 << _PARAMETER_BITS

    def widen_parameter_addresses(self, addresses: Array) -> Array:
        """Generic addresses, from those of either width in the parameters' space."""
        starts = np.array([0, *(self.addresses[parameter] for parameter in self.parameters), 0], addresses.dtype)
        numbers = (addresses >> _PARAMETER_BITS).astype(np.int64)
        widened = starts.take(numbers, mode="clip") + addresses % (1 << _PARAMETER_BITS)
        return np.where(addresses >> 32, addresses, widened)

    def _describe_global(self, numbers: list[int], offset: int) -> str:
        windows = [self.windows[number] for number in sorted(numbers)]
        holders = [window for window in windows if window.start <= offset < window.end] or windows[:1]
        return " = ".join(dict.fromkeys(window.describe(offset) for window in holders))

    def shared_name(self, offset: int, item_bytes: int = 1) -> str:
        slot, offset = divmod(offset, self.shared_stride)
        for name, start, size in (*self.scoped_names[slot % self.threads.slots], *self.shared_names):
            if start <= offset < start + size:
                if item_bytes == 1:
                    return f"byte {offset - start} of `{name}`"
                return f"`{name}`" if size == item_bytes else f"`{name}`[{(offset - start) // item_bytes}]"
        return f"byte {offset - SHARED_START} of shared memory"

    def rename_shared(self, slot: int, name: str, start: int, size: int) -> int:
        """Gives a range of a block's dynamic shared memory to a new allocation, and returns its offset."""
        named = name, self.dynamic_start + start, size
        self.scoped_names[slot] = [named, *(other for other in self.scoped_names[slot] if other != named)]
        return slot * self.shared_stride + named[1]

    def describe_shared(self, offset: int, item_bytes: int = 1) -> str:
        where = f" in {self.threads.block_name(offset // self.shared_stride * self.threads.stride)}"
        return self.shared_name(offset, item_bytes) + where * (self.threads.cluster_size > 1)

    def clear_shared(self, slot: int) -> None:
        start, end = slot * self.shared_stride, (slot + 1) * self.shared_stride
        self.scoped_names[slot] = []
        if self.shared_end > SHARED_START:
            self.shared.data[start:end] = UNWRITTEN
            self.shared.shadow.forget(start, end)

    def shared_offsets(self, addresses: Array, ids: Array, size: int, align: int, cluster: bool) -> Array:
        """Offsets in the shared region. `ids` holds one thread for each address, or one for all."""
        threads = self.threads
        ranks, within = addresses >> RANK_SHIFT, addresses & ((1 << RANK_SHIFT) - 1)
        stray = (ranks >= threads.cluster_size) | (ranks < 0) if cluster else ranks != threads.rank[ids]
        outside = (within < SHARED_START) | (within > self.shared_end - size)
        if (stray | outside).any():
            bad = int(np.argmax(stray | outside))
            if outside[bad]:
                byte = (int(within[bad]) + (1 << 23)) % (1 << 24) - (1 << 23) - SHARED_START
                what = f"{size} bytes at byte {byte} of shared memory, which has {self.shared_end - SHARED_START}"
            else:
                what = f"the shared memory of rank {ranks[bad]}"
                what += f" in a cluster of {threads.cluster_size}" if cluster else " as if it were its own block's"
            raise Fault("out-of-bounds", f"accesses {what}", int(ids[bad % len(ids)]))
        offsets: Array = (threads.slot[ids] - threads.rank[ids] + ranks) * self.shared_stride + within
        require_aligned(offsets, align, ids, self.shared_name)
        if cluster:
            self.reached_in_cluster.update(offsets.flat[:1].tolist())
        return offsets

    def _local_offsets(self, addresses: Array, ids: Array, size: int) -> Array:
        outside = (addresses < 0) | (addresses > self.local_end - size)
        if outside.any():
            bad = int(np.argmax(outside))
            what = f"accesses {size} bytes at byte {addresses[bad]} of local memory, which has {self.local_end}"
            raise Fault("out-of-bounds", what, int(ids[bad]), remedy="Check the index into the register tensor.")
        require_aligned(addresses, size, ids, self.local.describe)
        offsets: Array = ids * self.local_stride + addresses
        return offsets

    def window_at(self, address: int, thread: int) -> Window:
        if address >> WINDOW_BITS in self.windows:
            return self.windows[address >> WINDOW_BITS]
        if self.host_windows:
            window = self.host_windows[int(np.searchsorted(self.host_borders, address, "right"))]
            reach = _HOST_REACH + window.end - window.start
            if window.start - reach <= address - window.base < window.end + reach:
                return window
        what = f"accesses the address {address % 2**64:#x}, which is in no array"
        raise Fault("out-of-bounds", what, thread, remedy="Was its array freed?" if self.host_windows else "")

    def _windows_of(self, addresses: Array) -> Array:
        """A number for each address: its window's, or for the arrays of the host a negative one, in their order."""
        numbers: Array = addresses >> WINDOW_BITS
        if not self.host_windows:
            return numbers
        on_host = (numbers < _FIRST_ARRAY_WINDOW) & (numbers != WINDOW_OF["shared"]) & (numbers != WINDOW_OF["local"])
        return np.where(
            on_host, np.searchsorted(self.host_borders, addresses, "right") - len(self.host_windows), numbers
        )

    def locate(self, space: str, addresses: Array, ids: Array, size: int, writes: bool) -> Iterator[Place]:
        """Checks bounds and alignment. `space` is a PTX state space, or empty for generic addresses."""
        if space.startswith("shared"):
            offsets = self.shared_offsets(addresses, ids, size, size, space == "shared::cluster")
            yield Place(self.shared, offsets, slice(None))
            return
        if space == "local":
            yield Place(self.local, self._local_offsets(addresses, ids, size), slice(None))
            return
        if space == "param":
            addresses = self.widen_parameter_addresses(addresses)
        for number, part in split_by(self._windows_of(addresses)):
            some, within = ids[part], addresses[part] - (number << WINDOW_BITS)
            if not space and number == WINDOW_OF["shared"]:
                yield Place(self.shared, self.shared_offsets(within, some, size, size, True), part)
            elif not space and number == WINDOW_OF["local"]:
                yield Place(self.local, self._local_offsets(within, some, size), part)
            else:
                window = self.window_at(int(addresses[part][0]), int(some[0]))
                offsets = addresses[part] - window.base
                require_aligned(offsets, size, some, window.describe)
                try:
                    window.check(offsets, size, some, writes)
                except Fault as fault:
                    stray = (offsets < window.start) | (offsets > window.end - size)
                    if not stray.any():
                        raise
                    self.report(fault)  # if the run goes on, stray reads give zeros and stray writes are lost
                    positions = np.arange(len(addresses))[part]
                    nowhere = Region("global", np.zeros(256, np.uint8), window.describe, tracked=False)
                    yield Place(nowhere, np.zeros_like(offsets[stray]), positions[stray])
                    if stray.all():
                        continue
                    offsets, part = offsets[~stray], positions[~stray]
                    window.check(offsets, size, ids[part], writes)
                yield Place(window.region, offsets, part)
