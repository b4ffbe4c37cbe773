"""TMA copies, with the tensor map and the boxes derived from the layouts of both sides.

A 128 × 64 tile of a row-major matrix has the coordinate layout (128,64):(1@0,1@1). If shared memory holds it as
(128,64):(64,1), then walking shared memory in order walks axis 1 for 64 steps and axis 0 for 128: that is the box.
Whatever does not fit one box becomes further instructions.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cute_layout as cl
from cute_layout import Layout

from ..atoms.descriptors import swizzle_bytes
from ..errors import KernelError
from ..source import current_source
from ..targets import SINCE_SM90, SINCE_SM100, SPECIFIC_SINCE_SM100, TCGEN05, Availability
from ..types.arithmetic import check, convert, natural_divmod, select
from ..types.dtypes import Bool, DType, Float32, Int32, Int64, Scalar, Uint16, storage_bits
from .core import Requirement, Value, builder, define, emit
from .host import hidden_parameter, to_expression
from .memory import Origin, Pointer, Space
from .ragged import MOST_ROWS, Ragged, as_ragged
from .views import View, make_view, swizzle_period

MAX_BOX_EXTENT = 256
GATHERED_ROWS = 4  # by one instruction
_MOST_AXES = 5
_PADDED_ROW, _PADDED_ALIGNMENT = 128, 32  # the values in a row of a box that TMA pads, and its global bytes
_CORE_ROWS = 8  # of a swizzle's pattern
REDUCTIONS = {
    "add": ("f16", "bf16", "f32", "i32", "u32", "u64"),
    **dict.fromkeys(("min", "max"), ("f16", "bf16", "i32", "u32", "i64", "u64")),
    **dict.fromkeys(("and", "or", "xor"), ("i32", "u32", "u64")),
}


class TensorMap(Value):
    """What describes a global tensor to TMA: a kernel parameter, or the result of a `write_map` op.

    `box` lists the innermost axis first. Where the launcher works out its rows, it has the most that there can be.
    """

    __slots__ = ("box", "dtype", "origin", "swizzle_bytes")

    origin: Origin
    dtype: DType
    box: tuple[int, ...]
    swizzle_bytes: int

    @classmethod
    def of(cls, whole: View, box: tuple[int, ...], shared: View) -> TensorMap:
        value = cls.fresh()
        value.origin, value.dtype, value.box = whole.pointer.origin, whole.dtype, box
        value.swizzle_bytes = swizzle_bytes(shared.swizzle)
        return value


class _Run(NamedTuple):
    """`count` steps, each of `offset` elements in shared memory and `step` along `axis`."""

    extent: int
    offset: int
    axis: int
    step: int


@dataclass(frozen=True)
class TmaAtom:
    """One instruction per entry of `boxes`: its offset in shared memory and from the first coordinate."""

    boxes: tuple[tuple[int, tuple[int, ...]], ...]
    total_bytes: int | None  # None where the rows are a run-time number
    multicast: bool = False
    reduce: str | None = None
    pair: bool = False
    evict_first: bool = False
    padded_bits: int | None = None
    gathered_rows: int | None = None  # of the tile. Each lane has four of each 128 for operands

    name = "TMA"

    @property
    def targets(self) -> Availability:
        if self.gathered_rows and not self.pair:
            return SINCE_SM100
        return TCGEN05 if self.pair else SPECIFIC_SINCE_SM100 if self.padded_bits else SINCE_SM90

    def __str__(self) -> str:
        flags = ", multicast" * self.multicast + ", pair" * self.pair + ", evict first" * self.evict_first
        flags += f", {self.reduce}" if self.reduce else ""
        flags += f", padded from {self.padded_bits} bits" if self.padded_bits else ""
        flags += f", {self.gathered_rows} rows gathered" if self.gathered_rows else ""
        return f"tma<{len(self.boxes)} boxes, {self.total_bytes or '?'} bytes{flags}>"


def _runs(coordinates: Layout, shared: Layout) -> list[_Run]:
    """The tile's modes in the order of shared memory, merged where both sides continue."""
    coordinates = cl.composition(coordinates, Layout(shared.shape))
    offsets = cl.leaves(cl.composition(shared, Layout(coordinates.shape)).stride)
    modes = zip(cl.leaves(coordinates.shape), offsets, cl.leaves(coordinates.stride), strict=True)
    runs: list[_Run] = []
    for extent, offset, step in sorted((mode for mode in modes if mode[0] > 1), key=lambda mode: mode[1]):
        if not isinstance(step, cl.ScaledBasis) or type(step.scale) is not int:
            raise KernelError(f"TMA cannot walk a tile whose coordinates are {coordinates}")
        last = runs[-1] if runs else None
        if last and (offset, step.axis, step.scale) == (last.extent * last.offset, last.axis, last.extent * last.step):
            runs[-1] = last._replace(extent=last.extent * extent)
        else:
            runs.append(_Run(extent, offset, step.axis, step.scale))
    return runs


def _split(run: _Run, inner: int) -> tuple[_Run, _Run]:
    return run._replace(extent=inner), _Run(run.extent // inner, run.offset * inner, run.axis, run.step * inner)


def _box_extent(run: _Run, unit: int) -> int:
    """All of the run if one box holds it. Else the most that leaves each further box at a multiple of `unit`."""
    parts = [n for n in range(1, min(run.extent, MAX_BOX_EXTENT) + 1) if run.extent % n == 0]
    return max(parts, key=lambda n: (n == run.extent or n * run.offset % unit == 0, n))


def _take_box(runs: list[_Run], unit: int) -> tuple[list[_Run], list[_Run]]:
    box: list[_Run] = []
    rest = list(runs)
    while rest and rest[0].step == 1 and rest[0].offset == math.prod(run.extent for run in box):
        if any(run.axis == rest[0].axis for run in box):
            break
        inner, outer = _split(rest[0], _box_extent(rest.pop(0), unit))
        box.append(inner)
        if outer.extent > 1:
            rest.insert(0, outer)
    return box, rest


def _take_shares(runs: list[_Run], shares: int) -> tuple[list[_Run], list[_Run]]:
    """Cuts the outermost runs that divide, so that what remains is one of `shares` equal parts."""
    rest, taken = list(runs), []
    while shares > 1:
        divisible = [index for index, run in enumerate(rest) if math.gcd(run.extent, shares) > 1]
        if not divisible:
            raise KernelError(f"this tile cannot be cut into equal parts for {shares} blocks to load")
        at = divisible[-1]
        common = math.gcd(rest[at].extent, shares)
        inner, outer = _split(rest[at], rest[at].extent // common)
        rest[at : at + 1] = [inner] if inner.extent > 1 else []
        taken.append(outer)
        shares //= common
    return rest, taken


def _base_recipe(pointer: Pointer) -> list[Any]:
    """The launcher's sum for an address: a tensor argument, and offsets in bytes."""
    module, op = builder().module, pointer.op
    if op is None:
        return [next(parameter.recipe for parameter in module.parameters if parameter.value is pointer)]
    if op.name not in ("advance", "alias"):
        raise KernelError("TMA needs to know before the launch which tensor it copies")
    steps = [to_expression(step, "a tensor map's address", module) for step in op.operands[1:]]
    return _base_recipe(op.operands[0]) + [["mul", "i64", step, storage_bits(pointer.dtype) // 8] for step in steps]


def _require(condition: Any, message: str) -> None:
    module = builder().module
    if all(requirement.condition != condition for requirement in module.requirements):
        module.requirements.append(Requirement(condition, message, current_source()))


def _ragged_axes(ragged: Ragged, axes: list[int], box: list[_Run]) -> list[int]:
    """Those that the map needs: its two further ones leave room for three."""
    name, extents = ragged.outer.pointer.origin.name, cl.leaves(ragged.outer.layout.shape)
    if ragged.axis == axes[0]:
        raise KernelError(
            f"TMA cannot take bounds that only the device knows along the contiguous axis of `{name}`",
            remedy="Use domain_offset, which does not clip, or ordinary loads and stores.",
        )
    if len(axes) > _MOST_AXES - 2:
        needed = {ragged.axis, *(run.axis for run in box)}
        axes = [axis for axis in axes if axis in needed or type(extents[axis]) is not int or extents[axis] != 1]
    if len(axes) > _MOST_AXES - 2:
        raise KernelError(f"with bounds that only the device knows, TMA takes 3 axes, but `{name}` has {len(axes)}")
    rows = to_expression(extents[ragged.axis], "a tensor map", builder().module)
    _require(["le", "bool", rows, MOST_ROWS], f"TMA takes a slice of at most 2^30 rows of `{name}`")
    return axes


def _in_values(first: tuple[Any, ...], coordinates: Layout, bits: int) -> tuple[tuple[Any, ...], Layout]:
    """A (rows, bytes) tile of packed values, as the (rows, values) that a tensor map of them counts."""
    rows, along = coordinates if cl.rank(coordinates) == 2 else (None, None)
    step, unit = along and cl.coalesce(along).stride, _PADDED_ROW * bits // 8
    if bits not in (4, 6) or not isinstance(step, cl.ScaledBasis) or step.scale != 1 or cl.size(along) % unit:
        raise KernelError(f"TMA pads a tile of bytes whose rows are runs of {_PADDED_ROW} values of 4 or 6 bits")
    runs, rest = natural_divmod(first[step.axis], unit)
    if cl.known_divisor(first[step.axis]) % unit:
        check(convert(rest == 0, Bool), f"a tile that TMA pads must start at a multiple of {_PADDED_ROW} values")
    start = tuple(runs * _PADDED_ROW if axis == step.axis else at for axis, at in enumerate(first))
    return start, cl.make_layout(rows, Layout(cl.size(along) * 8 // bits, step))


def _padded_recipe(name: str, recipe: dict[str, Any], bits: int) -> dict[str, Any]:
    """The strides still count bytes, but the first extent counts values."""
    if recipe["dtype"] != "u8" or recipe["box"][0] != _PADDED_ROW or recipe["swizzle"] not in (0, _PADDED_ROW):
        raise KernelError(f"TMA pads Uint8 to rows of {_PADDED_ROW} bytes in shared memory, and `{name}` does not fit")
    row, unit = recipe["extents"][0], _PADDED_ROW * bits // 8
    for number, multiple in ((row, unit), *((stride, _PADDED_ALIGNMENT) for stride in recipe["strides"])):
        message = f"TMA pads `{name}` only if its rows are whole runs of {unit} bytes, a multiple of 32 bytes apart"
        _require(["eq", "bool", ["urem", "i64", number, multiple], 0], message)
    values = ["mul", "i64", ["udiv", "i64", row, unit], _PADDED_ROW]
    return recipe | {"extents": [values, *recipe["extents"][1:]], "padded_bits": bits}


def _map_axes(whole: View, box: list[_Run], shared: View, ragged: Ragged | None = None) -> list[int]:
    """The tensor's axes in the order of its map, if TMA can copy such a box."""
    name, bits = whole.pointer.origin.name, storage_bits(whole.dtype)
    extents, strides = cl.leaves(whole.layout.shape), cl.leaves(whole.layout.stride)
    if len(extents) > _MOST_AXES:
        raise KernelError(f"TMA takes up to 5 axes, but `{name}` has {len(extents)}")
    if not box or type(strides[box[0].axis]) is not int or strides[box[0].axis] != 1:
        raise KernelError(
            f"TMA cannot transpose: the tile in shared memory is not contiguous along the axis on which `{name}` is",
            remedy=f"`{name}` is laid out as {whole.layout}, and the tile as {shared.layout}.",
        )
    axes = [run.axis for run in box]
    axes += [axis for axis in range(len(extents)) if axis not in axes]
    axes = _ragged_axes(ragged, axes, box) if ragged else axes
    if whole.alignment % 16 or any(cl.known_divisor(strides[axis]) * bits % 128 for axis in axes[1:]):
        raise KernelError(
            f"TMA needs the address and the strides of `{name}` to be multiples of 16 bytes",
            remedy="Pad its rows, or copy it with ordinary loads.",
        )
    width, row = swizzle_bytes(shared.swizzle), box[0].extent * bits // 8
    if row % 16 or (width > 16 and row != width):
        wanted = f"{width} bytes, the swizzle's width" if width > 16 else "a multiple of 16 bytes"
        raise KernelError(f"a row of this TMA box has {row} bytes, but must have {wanted}")
    return axes


def _box_extents(box: list[_Run], axes: list[int]) -> tuple[int, ...]:
    return *(run.extent for run in box), *[1] * (len(axes) - len(box))


def _tensor_map(
    whole: View, box: list[_Run], shared: View, rows: Any, ragged: Ragged | None, padded_bits: int | None, tf32: bool
) -> tuple[TensorMap, list[int]]:
    """The map, and the tensor's axes in its order. `rows`, unless None, replaces the box's second extent."""
    name, axes = whole.pointer.origin.name, _map_axes(whole, box, shared, ragged)
    extents, strides, width = (
        cl.leaves(whole.layout.shape),
        cl.leaves(whole.layout.stride),
        swizzle_bytes(shared.swizzle),
    )
    if whole.described:
        written, its_axes = whole.described
        if (written.box, written.swizzle_bytes, its_axes) != (_box_extents(box, axes), width, axes):
            raise KernelError(
                f"the map of `{name}` was written for a box of {written.box[::-1]}, which this copy does not have",
                remedy="Give `describe` a buffer with the layout of this one, or with multicast that of one share.",
            )
        if rows is not None or padded_bits or tf32:
            raise KernelError("a map that the kernel writes neither shortens, gathers, pads nor rounds its tiles")
        return written, axes

    def host(number: Any) -> Any:
        return to_expression(number, "a tensor map", builder().module)

    most = list(_box_extents(box, axes))
    recipe: dict[str, Any] = {
        "dtype": whole.dtype.short_name,
        "address": _base_recipe(whole.pointer),
        "extents": [host(extents[axis]) for axis in axes],
        "strides": [host(strides[axis]) for axis in axes[1:]],
        "box": most if rows is None else [most[0], host(rows), *most[2:]],
        "swizzle": width if width > 16 else 0,
    }
    if padded_bits:
        recipe = _padded_recipe(name, recipe, padded_bits)
    if tf32:
        recipe["tf32"] = True
    if ragged:
        recipe, most = ragged.widen(recipe, axes.index(ragged.axis)), [*most, 1, 1]

    return hidden_parameter(f"{name}.map", recipe, lambda: TensorMap.of(whole, tuple(most), shared)), axes


def _boxes_of(runs: list[_Run], shared: View) -> tuple[list[_Run], list[_Run], int]:
    """One box, its repeats, and the bytes to which each must be aligned."""
    needed = swizzle_period(shared.swizzle) if shared.swizzle else 128
    return *_take_box(runs, needed * 8 // storage_bits(shared.dtype)), needed


def describe(whole: View, coordinates: Layout, shared: View, slot: Pointer, staging: Pointer) -> View:
    """Writes the map for such tiles of `whole` to `slot`. The result is a view whose copies go by it."""
    _check_sides(whole, shared)
    box = _boxes_of(_runs(coordinates, shared.layout), shared)[0]
    axes, name = _map_axes(whole, box, shared), whole.pointer.origin.name
    if storage_bits(whole.dtype) < 8:
        raise KernelError(f"a map that the kernel writes takes whole bytes, not {whole.dtype}", remedy="Recast it.")
    extents, strides = (
        [convert(cl.leaves(part)[axis], Int64) for axis in axes] for part in (whole.layout.shape, whole.layout.stride)
    )
    for extent in extents:
        check((extent > 0) & (extent < 1 << 31), f"TMA needs each extent of `{name}` to be from 1 to 2^31 - 1")
    for stride in strides[1:]:
        is_valid = (stride >= 0) & (stride < (8 << 40) // storage_bits(whole.dtype))
        check(is_valid, f"TMA needs each stride of `{name}` to be from 0 to 2^40 bytes")
    written = TensorMap.of(whole, _box_extents(box, axes), shared)
    define(written, "write_map", slot, staging, whole.pointer, *extents, *strides[1:], has_effects=True)
    view = make_view(whole.pointer, whole.layout)
    view.described = written, axes
    return view


def _check_sides(whole: View, shared: View) -> None:
    if (whole.space, shared.space) != (Space.GLOBAL, Space.SHARED):
        raise KernelError(f"TMA copies between global and shared memory, not {whole.space} and {shared.space}")
    if whole.dtype is not shared.dtype:
        raise KernelError(f"TMA cannot convert between {whole.dtype} and {shared.dtype}")


def _first_rows(rows: Any, coordinates: Layout, box: list[_Run], cuts: list[_Run]) -> tuple[Any, list[_Run]]:
    """The rows of each box, and the cuts into shares, for a load of only the first `rows` of a tile."""
    most, axes = cl.size(coordinates.shape[0]), {step.axis for step in cl.leaves(coordinates.stride[0]) if step}
    shares = math.prod(cut.extent for cut in cuts if cut.axis in axes)
    if len(box) != 2 or {box[1].axis} != axes or box[1].extent * shares != most:
        raise KernelError(f"`rows` takes a tile of at most {MAX_BOX_EXTENT} rows, each of which is contiguous")
    rows, unit = convert(rows, Int32), _CORE_ROWS * shares
    if rows.divisor % unit or rows.low < unit or rows.high > most:
        raise KernelError(
            f"`rows` must be known to be a multiple of {unit}, from {unit} to the tile's {most}",
            remedy=f"Round and clamp it, as in min(max(cute.ceil_div(rows, {unit}), 1), {most // unit}) * {unit}.",
        )
    each = rows // shares
    return each, [cut._replace(step=each, offset=each * box[1].offset) if cut.axis in axes else cut for cut in cuts]


def _place_in_ragged(ragged: Ragged, start: list[Any], axes: list[int], repeats: list[_Run], stores: bool) -> list[Any]:
    """Moves `start` to the map's coordinates, and gives those along its further axes."""
    name, row = ragged.outer.pointer.origin.name, convert(start[ragged.axis], Int32)
    if any(run.step < 0 for run in repeats if run.axis == ragged.axis):
        raise KernelError(f"TMA cannot walk backwards through a slice of `{name}` whose bounds only the device knows")
    left_out = [axis for axis in range(len(start)) if axis not in axes]
    if any(convert(start[axis], Int32).constant != 0 or axis in {run.axis for run in repeats} for axis in left_out):
        raise KernelError(
            f"index the axes of extent 1 of this slice of `{name}` with 0, so that TMA can do without them"
        )
    start[ragged.axis] = ragged.coordinate(row)
    if row.low < 0 and stores:  # TMA itself stops at a negative row, and a trap would cost the writers registers
        start[ragged.axis] = select(row < 0, row, start[ragged.axis])
    elif row.low < 0:
        check(row >= 0, f"a TMA tile cannot start before a slice of `{name}` whose bounds only the device knows")
    return ragged.further_coordinates()


def _each_box(repeats: list[_Run], axes: list[int]) -> tuple[tuple[int, tuple[int, ...]], ...]:
    """Its offset in shared memory, and its steps along the axes."""
    boxes = []
    for digits in itertools.product(*(range(run.extent) for run in repeats)):
        steps = list(zip(digits, repeats, strict=True))
        moved = tuple(sum(digit * run.step for digit, run in steps if run.axis == axis) for axis in axes)
        boxes.append((sum(digit * run.offset for digit, run in steps), moved))
    return tuple(boxes)


def _is_rounded(whole: View) -> bool:
    return whole.dtype is Float32 and whole.pointer.origin in builder().module.loaded_as_tf32


def _plan(
    whole: View,
    first: tuple[Any, ...],
    coordinates: Layout,
    shared: View,
    share: Any = 0,
    shares: int = 1,
    rows: Any = None,
    stores: bool = False,
    padded_bits: int | None = None,
) -> tuple[TmaAtom, View, TensorMap, list[Scalar]]:
    _check_sides(whole, shared)
    if padded_bits is not None:
        first, coordinates = _in_values(first, coordinates, padded_bits)
    if type(cl.size(coordinates)) is not int or cl.size(coordinates) != shared.static_size:
        shapes = " and ".join(cl.tuple_text(layout.shape) for layout in (coordinates, shared.layout))
        raise KernelError(f"the tiles of a TMA copy differ in shape: {shapes}")
    runs, cuts = _take_shares(_runs(coordinates, shared.layout), shares)
    bits = storage_bits(shared.dtype)
    box, repeats, needed = _boxes_of(runs, shared)
    if rows is not None:
        rows, cuts = _first_rows(rows, coordinates, box, cuts)
    ragged = as_ragged(whole)
    tf32 = not stores and _is_rounded(whole)
    tensor_map, axes = _tensor_map(ragged.outer if ragged else whole, box, shared, rows, ragged, padded_bits, tf32)

    start, offset = list(first), shared.offset
    for cut in cuts:
        share, digit = natural_divmod(share, cut.extent)
        start[cut.axis] += digit * cut.step
        offset += digit * cut.offset
    if cl.known_divisor(start[axes[0]]) * bits % 128:
        aligned = convert(start[axes[0]] % (128 // bits) == 0, Bool)
        check(aligned, f"a TMA tile must start at a multiple of 16 bytes along the rows of `{tensor_map.origin}`")
    pointer = shared.pointer + offset
    if pointer.alignment_at(math.gcd(*(run.offset for run in repeats))) % needed:
        raise KernelError(f"each TMA box must start at a multiple of {needed} bytes in `{pointer.origin}`")

    further = _place_in_ragged(ragged, start, axes, repeats, stores) if ragged else []

    boxes = [(at, steps + (0,) * len(further)) for at, steps in _each_box(repeats, axes)]
    total = shared.static_size * (padded_bits or bits) // 8  # padding is not counted
    atom = TmaAtom(tuple(boxes), total if rows is None else None, padded_bits=padded_bits)
    first_box = make_view(pointer, Layout(math.prod(tensor_map.box), 1), shared.swizzle)
    return atom, first_box, tensor_map, [convert(at, Int32) for at in (*(start[axis] for axis in axes), *further)]


def tma_load(
    shared: View,
    whole: View,
    first: tuple[Any, ...],
    coordinates: Layout,
    barrier: Pointer,
    multicast: tuple[Any, int, Any] | None = None,
    pair: bool = False,
    rows: Any = None,
    evict_first: bool = False,
    padded_bits: int | None = None,
) -> None:
    """Loads the tile of `whole` at `first + coordinates(i)`; elements outside `whole` are zeros.

    With `multicast` = (share, shares, mask), this block loads one share of the tile for all blocks in the mask.
    With `rows`, which the launcher works out, only so many of the tile's rows are loaded.
    """
    share, shares = multicast[:2] if multicast else (0, 1)
    atom, box, tensor_map, start = _plan(
        whole, first, coordinates, shared, share, shares, rows, padded_bits=padded_bits
    )
    mask = [convert(multicast[2], Uint16)] if multicast else []
    atom = replace(atom, multicast=bool(multicast), pair=pair, evict_first=bool(evict_first))
    emit("tma_load", (box, tensor_map, barrier, *start, *mask), atom=atom)


def tma_gather(shared: View, whole: View, column: Any, rows: list[Any], barrier: Pointer, pair: bool = False) -> None:
    """Loads rows of the matrix `whole` from `column` on. Each lane names four of them for each 128 of the tile."""
    _check_sides(whole, shared)
    (height, width), bits = map(cl.size, shared.layout.shape), storage_bits(shared.dtype)
    tile = Layout((height, width), cl.make_identity_layout((2, 2)).stride)
    box, repeats, _ = _boxes_of(_runs(tile, shared.layout), shared)
    is_whole = [run.axis for run in box] == [1, 0] and box[1].extent == height and not height % GATHERED_ROWS
    if not is_whole or GATHERED_ROWS * box[0].extent * bits % 1024 or shared.alignment % 128:
        raise KernelError(
            f"TMA gathers up to {MAX_BOX_EXTENT} contiguous rows, four at a time to a multiple of 128 bytes, "
            f"and the tile {shared.layout} does not allow that"
        )
    tensor_map, _ = _tensor_map(whole, box[:1], shared, None, None, None, _is_rounded(whole))
    if cl.known_divisor(column) * bits % 128:
        aligned = convert(column % (128 // bits) == 0, Bool)
        check(aligned, f"a TMA tile must start at a multiple of 16 bytes along the rows of `{tensor_map.origin}`")
    atom = TmaAtom(_each_box(repeats, [1]), shared.static_size * bits // 8, pair=pair, gathered_rows=height)
    first_row = make_view(shared.pointer + shared.offset, Layout(box[0].extent, 1), shared.swizzle)
    emit("tma_load", (first_row, tensor_map, barrier, *(convert(at, Int32) for at in (column, *rows))), atom=atom)


def tma_prefetch(
    shared: View,
    whole: View,
    first: tuple[Any, ...],
    coordinates: Layout,
    share: Any = 0,
    shares: int = 1,
    padded_bits: int | None = None,
) -> None:
    """Brings to L2 what `tma_load` would load, through the same tensor map. `shared` is not touched."""
    atom, _, tensor_map, start = _plan(whole, first, coordinates, shared, share, shares, padded_bits=padded_bits)
    emit("tma_prefetch", (tensor_map, *start), steps=tuple(steps for _, steps in atom.boxes))


def check_reduction(reduce: str | None, dtype: DType) -> None:
    if reduce is not None and reduce not in REDUCTIONS:
        raise KernelError(f"TMA has no reduction {reduce!r}", remedy=f"Choose one of {', '.join(REDUCTIONS)}.")
    if reduce is not None and dtype.short_name not in REDUCTIONS[reduce]:
        raise KernelError(f"TMA's {reduce} takes {', '.join(REDUCTIONS[reduce])}, not {dtype.short_name}")


def tma_store(
    shared: View, whole: View, first: tuple[Any, ...], coordinates: Layout, reduce: str | None = None
) -> None:
    """Stores the tile, less the elements outside `whole`."""
    check_reduction(reduce, whole.dtype)
    atom, box, tensor_map, start = _plan(whole, first, coordinates, shared, stores=True)
    if any(value.high < 0 for value in start):
        raise KernelError(f"a TMA store cannot start before `{tensor_map.origin}`, though a load can")
    # The hardware clips a row only at a multiple of 16 bytes, so any other length would overwrite its neighbours.
    message = f"a TMA store needs the rows of `{tensor_map.origin}` to be a multiple of 16 bytes long"
    unit = 128 // storage_bits(whole.dtype)
    if whole.described:
        check(convert(cl.leaves(whole.layout.shape)[whole.described[1][0]] % unit == 0, Bool), message)
    else:
        recipe = next(parameter.recipe for parameter in builder().module.parameters if parameter.value is tensor_map)
        _require(["eq", "bool", ["urem", "i64", recipe["extents"][0], unit], 0], message)
    emit("tma_store", (box, tensor_map, *start), atom=replace(atom, reduce=reduce))
