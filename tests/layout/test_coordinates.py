import random

import numpy as np
import pytest
import sympy

import ctm_py as ctm
import cute_layout as cl
import cute_py as cute
from cute_layout import Layout, LayoutError, Swizzle


def test_cutes_examples():
    layout = Layout(((2, 2), 3), ((6, 1), 2))
    assert (layout.get_hier_coord(9), layout.get_flat_coord(9), layout.get_1d_coord(9)) == (((1, 1), 1), (3, 1), 7)
    assert cl.idx2crd(6, (2, 4), (4, 1)) == cl.idx2crd((4, 2), (2, 4), (4, 1)) == (1, 2)
    assert cl.idx2crd(15, (2, 4), 3) == (1, 2) and cl.idx2crd(6, 4, 2) == 3


def test_every_offset_is_found_and_every_other_is_refused():
    generator = random.Random(0)
    for _ in range(300):
        a, b, c = (generator.randint(1, 4) for _ in range(3))
        x, y, z = (generator.randint(-6, 12) for _ in range(3))
        layout = Layout(((a, b), c), ((x, y), z))
        layout = cl.ComposedLayout(Swizzle(1, 0, 2), 3, layout) if generator.random() < 0.2 else layout
        present = set(layout.values())
        for offset in range(min(present) - 2, max(present) + 3):
            if offset in present:
                found = layout.get_hier_coord(offset), layout.get_flat_coord(offset), layout.get_1d_coord(offset)
                assert [layout(coord) for coord in found] == [offset] * 3
            else:
                with pytest.raises(LayoutError, match="none of the layout's offsets"):
                    layout.get_hier_coord(offset)


def test_the_search_is_quick_or_gives_up():
    layout = Layout((2**30, 2**30), (2**31 + 1, 2**31 + 3))
    assert layout.get_hier_coord(layout(12345, 2**29)) == (12345, 2**29)
    with pytest.raises(LayoutError, match="limit of 65536"):
        Layout((2,) * 40, (3, *range(10**6, 10**6 + 390, 10))).get_1d_coord(20 * 10**6 + 3905)


def test_a_symbol_needs_a_compact_layout():
    i, n = sympy.symbols("i n")
    row, column = Layout((4, n), (n, 1)).get_hier_coord(i)
    assert (row.subs({i: 7, n: 5}), column.subs({i: 7, n: 5})) == (1, 2)
    with pytest.raises(LayoutError, match="the layout is compact"):
        Layout((4, 8), (1, 5)).get_hier_coord(i)


def test_a_thread_finds_its_place(run):
    threads = Layout(((2, 2), 8), ((16, 1), 2))

    @ctm.kernel(block=32)
    def place(out: cute.TensorMut):
        row, column = threads.get_flat_coord(ctm.thread.index())
        out[row, column] = ctm.thread.index()

    out = np.zeros((4, 8), np.int32)
    run(place, out, grid=1)
    assert (out == threads.offsets()).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda: Layout(2**40).values(),
        lambda: Swizzle(3, 3, 3).compose(Layout(2**40)).values(),
        lambda: cl.make_identity_layout((2**10, 2**10)).values(),
        lambda: Layout(10**5000).values(),
        lambda: Layout(2**31).offsets(),
        lambda: Layout((0, 2**70)).offsets(),
        lambda: Layout(2).append(up_to_rank=2**40),
        lambda: Layout.parse("(" + "2," * 5000 + ")"),
        lambda: Layout.parse("?*" * 5000 + "?"),
        lambda: Layout.parse(" " * 10**6 + "4:1"),
    ],
)
def test_limits_are_stated(call):
    with pytest.raises(LayoutError, match=r"limit is \d+|at most \d+"):
        call()


@pytest.mark.parametrize("start", ["?{", "?", "?{div", "(", '"', "Sw", "smem_ptr[", "!cute.layout<"])
def test_runs_of_spaces_are_read_once(start):
    with pytest.raises(LayoutError, match="expected"):
        Layout.parse(start + " " * 60000 + "x")
