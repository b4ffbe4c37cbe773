"""Each operation as a method of Layout and ComposedLayout. The function of the same name has the whole story.

A method has its function's parameters, so the first keeps the function's name for it in place of `self`.
"""

# That parameter's type says which of the two classes has a method, and mypy expects a base class there.
# mypy: disable-error-code="misc"

from __future__ import annotations

from typing import TYPE_CHECKING, cast, overload

# The package's one import circle: the algebra makes layouts, and a layout offers the algebra as methods that an editor
# can see. Without this file's imports the rest is layered. The functions are looked up when they are called.
import cute_layout as cl

if TYPE_CHECKING:
    from collections.abc import Sequence

    import numpy as np
    from numpy.typing import NDArray

    from .hints import Coord, IntLike, IntOrTuple, Shape
    from .layout import Layout, Tiler
    from .pictures.picture import Picture
    from .proofs.traffic import Access, SwizzleChoice, Traffic
    from .proofs.verdict import Verdict
    from .swizzle import AnyLayout, ComposedLayout, LayoutT, Swizzle


class Operations:
    """What Layout and ComposedLayout share."""

    __slots__ = ()

    @staticmethod
    def parse(text: str, **symbols: IntLike) -> AnyLayout:
        """The layout or swizzled layout that C++ CuTe, CuTeDSL, `str` or `repr` printed. Names take `symbols`."""
        from .parser import parse

        return parse(text, symbols)

    # Measures

    def size(value: AnyLayout, mode: int | Sequence[int] = ()) -> int:
        """The number of coordinates, of the whole or of the mode at the path `mode`."""
        return cl.size(value, mode)

    def rank(value: AnyLayout, mode: int | Sequence[int] = ()) -> int:
        """The number of modes."""
        return cl.rank(value, mode)

    def depth(value: AnyLayout) -> int:
        """How deep the shape is nested; 0 for an integer."""
        return cl.depth(value)

    def cosize(layout: AnyLayout) -> int:
        """The length of memory that holds every offset. Strides count by their absolute value."""
        return cl.cosize(layout)

    def is_static(value: AnyLayout) -> bool:
        """Whether it holds no symbol and no run-time integer."""
        return cl.is_static(value)

    def values(layout: AnyLayout) -> list[int]:
        """The value at each index of a layout of static shape."""
        return cl.values(layout)

    def offsets(layout: AnyLayout) -> NDArray[np.int64]:
        """Every offset, in an array with an axis for each mode: `offsets(layout)[i, j] == layout(i, j)`."""
        return cl.offsets(layout)

    def to_numpy_strides(layout: Layout, itemsize: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """A shape and strides in bytes."""
        return cl.to_numpy_strides(layout, itemsize)

    # Coordinates

    def get_hier_coord(layout: AnyLayout, idx: IntLike) -> IntOrTuple:
        """A coordinate c with layout(c) = idx, nested like the shape. An offset that the layout lacks is refused."""
        return cl.get_hier_coord(layout, idx)

    def get_flat_coord(layout: AnyLayout, idx: IntLike) -> tuple[int, ...]:
        """Like `get_hier_coord`, with one integer for each mode."""
        return cl.get_flat_coord(layout, idx)

    def get_1d_coord(layout: AnyLayout, idx: IntLike) -> int:
        """Like `get_hier_coord`, as one index."""
        return cl.get_1d_coord(layout, idx)

    def idx2crd(layout: AnyLayout, index: Coord) -> IntOrTuple:
        """The coordinate of an index, nested like the shape."""
        return cast("IntOrTuple", cl.idx2crd(index, layout.shape))

    def crd2idx(layout: AnyLayout, coord: Coord) -> IntOrTuple:
        """The offset of a coordinate."""
        return cast("IntOrTuple", layout(coord))

    # Modes

    def slice_(layout: LayoutT, coord: Coord) -> LayoutT:
        """The modes that `coord` marks with None."""
        return cl.slice_(layout, coord)

    def dice(layout: LayoutT, coord: Coord) -> LayoutT:
        """The modes that `coord` does not mark with None."""
        return cl.dice(layout, coord)

    def coalesce(layout: LayoutT, profile: Coord = None) -> LayoutT:
        """The layout with the same values and the fewest modes; with a profile, within each of its modes."""
        return cl.coalesce(layout, profile)

    def filter(layout: LayoutT, profile: Coord = None) -> LayoutT:
        """Coalesced, and without the modes of stride 0; with a profile, within each of its modes."""
        return cl.filter(layout, profile)

    def filter_zeros(layout: LayoutT) -> LayoutT:
        """With extent 1 wherever the stride is 0. An empty layout stays empty."""
        return cl.filter_zeros(layout)

    def flatten(value: LayoutT) -> LayoutT:
        """A layout or a tuple without its inner nesting."""
        return cl.flatten(value)

    def select(layout: LayoutT, modes: Sequence[int]) -> LayoutT:
        """The given modes, in that order."""
        return cl.select(layout, modes)

    def group(layout: LayoutT, begin: int, end: int | None = None) -> LayoutT:
        """With the modes from `begin` up to `end` as one."""
        return cl.group(layout, begin, end)

    def append(layout: LayoutT, mode: Layout | None = None, up_to_rank: int | None = None) -> LayoutT:
        """With one more mode at the end, or with as many as bring it to the given rank."""
        return cl.append(layout, cl.Layout(1, 0) if mode is None else mode, up_to_rank)

    def prepend(layout: LayoutT, mode: Layout | None = None, up_to_rank: int | None = None) -> LayoutT:
        """With one more mode at the front, or with as many as bring it to the given rank."""
        return cl.prepend(layout, cl.Layout(1, 0) if mode is None else mode, up_to_rank)

    def replace(layout: LayoutT, number: int, mode: Layout) -> LayoutT:
        """With `mode` in place of the mode of that number."""
        return cl.replace(layout, number, mode)

    def with_shape(layout: LayoutT, shape: Shape) -> LayoutT:
        """The same values in the same order, under another shape."""
        return cl.with_shape(layout, shape)

    def make_layout_like(layout: Layout) -> Layout:
        """A compact layout with the same shape and order of strides. Zero strides stay, and dynamic ones come last."""
        return cl.make_layout_like(layout)

    slice = slice_

    def slice_and_offset(layout: LayoutT, coord: Coord) -> tuple[LayoutT, int]:
        """The modes that `coord` marks with None, and the offset of the rest."""
        return cl.slice_and_offset(coord, layout)

    # The algebra

    def complement(layout: Layout, within: Layout | Shape | None = None) -> Layout:
        """The increasing layout of the offsets at which copies of `layout` tile memory without overlap."""
        return cl.complement(layout, within)

    def right_inverse(layout: LayoutT) -> LayoutT:
        """R with layout(R(i)) = i, over the run of offsets 0, 1, 2 and on that the layout's modes chain into."""
        return cl.right_inverse(layout)

    def left_inverse(layout: LayoutT) -> LayoutT:
        """R with R(layout(i)) = i. The layout must be injective, and each stride must divide the next larger."""
        return cl.left_inverse(layout)

    def nullspace(layout: Layout) -> Layout:
        """The indices that the modes of stride 0 run through, all of which have offset 0."""
        return cl.nullspace(layout)

    def max_common_layout(a: AnyLayout, b: Layout | ComposedLayout) -> Layout:
        """The longest R proved to have a(R(i)) = b(R(i)) = i."""
        return cl.max_common_layout(a, b)

    def max_common_vector(a: AnyLayout, b: Layout | ComposedLayout) -> int:
        """How many elements."""
        return cl.max_common_vector(a, b)

    def upcast(layout: LayoutT, factor: int) -> LayoutT:
        """The elements, `factor` times as wide, that the layout touches: {offset // factor}. See also `recast`."""
        return cl.upcast(layout, factor)

    def downcast(layout: LayoutT, factor: int) -> LayoutT:
        """Each element as `factor` narrower ones: {offset × factor + i}."""
        return cl.downcast(layout, factor)

    def recast(layout: LayoutT, old_bits: int, new_bits: int) -> LayoutT:
        """Exactly the same bits of memory, as elements of `new_bits` in place of `old_bits`."""
        return cl.recast(layout, old_bits, new_bits)

    def logical_divide(layout: LayoutT, tiler: Tiler) -> LayoutT:
        """(tile, which tile): the layout composed with the tiler and its complement. Every element is in some tile."""
        return cl.logical_divide(layout, tiler)

    def zipped_divide(layout: LayoutT, tiler: Tiler) -> LayoutT:
        """((tile m, tile n), (rest m, rest n, further modes))."""
        return cl.zipped_divide(layout, tiler)

    def tiled_divide(layout: LayoutT, tiler: Tiler) -> LayoutT:
        """((tile m, tile n), rest m, rest n, further modes)."""
        return cl.tiled_divide(layout, tiler)

    def flat_divide(layout: LayoutT, tiler: Tiler) -> LayoutT:
        """(tile m, tile n, rest m, rest n, further modes)."""
        return cl.flat_divide(layout, tiler)

    def logical_product(block: LayoutT, tiler: Tiler) -> LayoutT:
        """(block, which copy): copies of the block that do not overlap, arranged as the tiler says."""
        return cl.logical_product(block, tiler)

    def zipped_product(block: LayoutT, tiler: Tiler) -> LayoutT:
        """((block m, block n), (copies m, copies n, further modes))."""
        return cl.zipped_product(block, tiler)

    def tiled_product(block: LayoutT, tiler: Tiler) -> LayoutT:
        """((block m, block n), copies m, copies n, further modes)."""
        return cl.tiled_product(block, tiler)

    def flat_product(block: LayoutT, tiler: Tiler) -> LayoutT:
        """(block m, block n, copies m, copies n, further modes)."""
        return cl.flat_product(block, tiler)

    def blocked_product(block: LayoutT, tiler: Layout | Shape) -> LayoutT:
        """((block m, copies m), (block n, copies n)): each copy of the block stays together."""
        return cl.blocked_product(block, tiler)

    def raked_product(block: LayoutT, tiler: Layout | Shape) -> LayoutT:
        """((copies m, block m), (copies n, block n)): the copies of the block interleave."""
        return cl.raked_product(block, tiler)

    def tile_to_shape(block: LayoutT, shape: Shape, order: Shape | None = None) -> LayoutT:
        """Copies of `block` that fill `shape` exactly, laid out along the modes in `order`, lowest first."""
        return cl.tile_to_shape(block, shape, order)

    def make_layout_tv(threads: Layout, values: Layout) -> tuple[tuple[int, ...], Layout]:
        """The shape of a tile, and the layout from (thread, value) to an index into it."""
        return cl.make_layout_tv(threads, values)

    @overload
    def compose(a: LayoutT, b: Tiler) -> LayoutT: ...
    @overload
    def compose(a, b: ComposedLayout | Swizzle) -> ComposedLayout: ...
    def compose(a: AnyLayout, b: Tiler | ComposedLayout | Swizzle) -> AnyLayout:
        """R with R(i) = a(b(i)), whose shape refines b's."""
        return cl.composition(a, b)

    composition = compose

    # Proofs

    def is_injective(layout: AnyLayout) -> Verdict:
        """No two indices have one offset."""
        return cl.is_injective(layout)

    def is_bijective(layout: AnyLayout) -> Verdict:
        """Each offset from 0 up to the layout's size occurs exactly once."""
        return cl.is_bijective(layout)

    def is_contiguous(layout: AnyLayout) -> Verdict:
        """Each offset is one more than the one before it. `is_bijective` asks the same in any order."""
        return cl.is_contiguous(layout)

    def max_alignment(layout: AnyLayout) -> int:
        """The largest n such that the offsets, in whatever order, are proved to form aligned runs of n."""
        return cl.max_alignment(layout)

    def widest_vector(
        layout: AnyLayout, *, bits: int, tv: AnyLayout | None = None, alignment: int = 16, limit: int = 16
    ) -> int:
        """The most elements, within `limit` bytes, for which `check_vectors` holds; at least 1."""
        return cl.widest_vector(layout, bits=bits, tv=tv, alignment=alignment, limit=limit)

    def check_vectors(
        layout: AnyLayout, vector: int, *, bits: int, tv: AnyLayout | None = None, alignment: int = 16
    ) -> Verdict:
        """Each run of `vector` values of a thread is contiguous and aligned to its own width, after any swizzle."""
        return cl.check_vectors(layout, vector, bits=bits, tv=tv, alignment=alignment)

    def check_ownership(tv: AnyLayout, cells: int) -> Verdict:
        """Each of a tile's cells, numbered from 0, belongs to exactly one (thread, value)."""
        return cl.check_ownership(tv, cells)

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
        """A cooperative copy of a tile, in atoms of `vector` elements, where thread t moves the cells `tv(t, v)`."""
        return cl.check_copy(
            source,
            destination,
            tv,
            bits=bits,
            vector=vector,
            source_alignment=source_alignment,
            destination_alignment=destination_alignment,
        )

    def check_matrix_rows(
        layout: AnyLayout, *, bits: int = 16, tv: AnyLayout | None = None, alignment: int = 16
    ) -> Verdict:
        """For ldmatrix and stmatrix: each lane names rows of 16 contiguous, aligned bytes, after any swizzle."""
        return cl.check_matrix_rows(layout, bits=bits, tv=tv, alignment=alignment)

    def check_tma(
        tensor: Layout,
        tile: AnyLayout,
        *,
        bits: int,
        box: Sequence[int] | None = None,
        global_alignment: int = 16,
        shared_alignment: int | None = None,
    ) -> Verdict:
        """TMA can copy between `tensor` and `tile`."""
        return cl.check_tma(
            tensor, tile, bits=bits, box=box, global_alignment=global_alignment, shared_alignment=shared_alignment
        )

    def tma_alignment(tile: AnyLayout, *, bits: int) -> int:
        """The bytes to which a box must be aligned to keep the swizzle's phase."""
        return cl.tma_alignment(tile, bits=bits)

    def bank_conflicts(layout: AnyLayout, *, bits: int, tv: AnyLayout | None = None, vector: int = 1) -> Traffic:
        """True if no warp's access to shared memory has a bank conflict."""
        return cl.bank_conflicts(layout, bits=bits, tv=tv, vector=vector)

    def global_sectors(layout: AnyLayout, *, bits: int, tv: AnyLayout | None = None, vector: int = 1) -> Traffic:
        """True if each warp's access touches no more 32-byte sectors than its bytes need. Offset 0 starts a sector."""
        return cl.global_sectors(layout, bits=bits, tv=tv, vector=vector)

    def find_swizzle(layout: Layout, accesses: Sequence[Access], *, bits: int) -> SwizzleChoice:
        """A swizzle of `layout` under which none of the accesses."""
        return cl.find_swizzle(layout, accesses, bits=bits)

    # Pictures

    def draw(layout: AnyLayout) -> Picture:
        """The offset of each element, with the first mode down and the second across. A huge layout is summarised."""
        return cl.draw(layout)

    def draw_tv(tv: AnyLayout, shape: Shape) -> Picture:
        """Which thread (T) holds each element of a tile of `shape`, and as which of its values (V)."""
        return cl.draw_tv(tv, shape)

    def draw_banks(layout: AnyLayout, *, bits: int, tv: AnyLayout | None = None, vector: int = 1) -> Picture:
        """The bank of each element of a tile in shared memory."""
        return cl.draw_banks(layout, bits=bits, tv=tv, vector=vector)

    def print_layout(layout: AnyLayout) -> None:
        """Prints `draw(layout)` in the terminal, in colour."""
        cl.print_layout(layout)

    def _repr_svg_(layout: AnyLayout) -> str:
        return cl.draw(layout).svg()
