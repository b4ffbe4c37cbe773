"""Making layouts, reading them and printing them."""

import copy
import inspect
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st
from layout.strategies import any_layouts, attempt, plain_layouts, quick

import cute_layout as cl
from cute_layout import ComposedLayout, Layout, LayoutError, ScaledBasis, Swizzle

ROOT = Path(__file__).parents[2]
TILE = Layout((8, 64), (64, 1))


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        ("(_4,_8):(_8,_1)", Layout((4, 8), (8, 1))),
        (" ( 4 ,\n\t8, ) :\r\n (8, _-1,) ,\n", Layout((4, 8), (8, -1))),
        ("(4):(1)", Layout((4,), (1,))),
        ("(4,8)", Layout((4, 8), (1, 4))),
        ("():()", Layout((), ())),
        ('!cute.layout<"(8,64):(64,1)">', TILE),
        ("Sw<3,4,3> o _0 o (_8,_64):(_64,_1)", ComposedLayout(Swizzle(3, 4, 3), 0, TILE)),
        ("S<3,4,-3> o 16 o (8,64):(64,1)", ComposedLayout(Swizzle(3, 4, -3), 16, TILE)),
        ("Sw<3,4,3> o smem_ptr[16b](unset) o (_8,_64):(_64,_1)", ComposedLayout(Swizzle(3, 3, 3), 0, TILE)),
        ("(_2,3):(_1@0,4@1@0)", Layout((2, 3), (ScaledBasis(1, 0), ScaledBasis(ScaledBasis(4, 1), 0)))),
    ],
)
def test_parse_reads_what_users_paste(text, layout):
    assert Layout.parse(text) == layout


def test_unknown_values_keep_their_divisibility():
    text = "(?,?{div=4}):(?{div=8},1)"
    layout = Layout.parse(text)
    assert str(layout) == str(Layout.parse("(?{i64},?{i64 div=4}):(?{div=8},1)")) == text
    assert str(eval(repr(layout))) == text and pickle.loads(pickle.dumps(layout)) == layout
    assert layout != Layout.parse(text)


@quick
@given(any_layouts)
def test_a_layout_survives_text_and_pickles(layout):
    for each in (layout, cl.make_identity_layout(layout.shape, nested=True), TILE.compose(Swizzle(1, 0, 1))):
        copies = [Layout.parse(str(each)), Layout.parse(repr(each)), eval(repr(each), vars(cl))]
        assert {each, *copies, pickle.loads(pickle.dumps(each)), copy.deepcopy(each)} == {each}


FRAGMENTS = [*"(),:_-?@*o<>[]0148 \n", "Sw<1,0,1>", "?{div=2}", "Layout(", "ScaledBasis(", "Swizzle(", "4:1", " o "]
FRAGMENTS += ["ComposedLayout(", "smem_ptr[8b](unset)", "(2,3)", "9" * 5000]


@settings(quick, max_examples=600)
@given(st.text(max_size=20) | st.lists(st.sampled_from(FRAGMENTS), max_size=9).map("".join))
def test_any_text_is_read_or_refused(text):
    if (layout := attempt(Layout.parse, text)) is not None:
        assert str(Layout.parse(str(layout))) == str(layout)


def nested(levels):
    return 2 if levels == 0 else [nested(levels - 1)]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Layout((4.0, 8)), "not the float 4.0"),
        (lambda: Layout(4, np.float32(1)), "not the float32"),
        (lambda: Layout((True, 8)), "not the bool"),
        (lambda: Layout(4, np.True_), "not the bool"),
        (lambda: Layout("4:1"), "not the str"),
        (lambda: Layout((4, None)), "not the NoneType"),
        (lambda: Layout((4, -8)), "negative"),
        (lambda: Layout(sympy.Symbol("n") / 2), "not known to be an integer"),
        (lambda: Layout((4, (2, 2)), (1, 4)), "not nested alike"),
        (lambda: Layout(nested(cl.MAX_DEPTH + 1)), "at most 32 deep"),
        (lambda: Layout.parse("(" * 5000), "at most 32 deep"),
        (lambda: Layout.parse("[" * 5000), "at most 32 deep"),
        (lambda: Layout.parse("(4,8):(8,1.5)"), "at character 10"),
        (lambda: Layout.parse("(4,8):(8,1"), "found the end"),
        (lambda: Layout.parse(b"4:1"), "takes text"),
        (lambda: TILE(1.0), "not the float"),
        (lambda: TILE(1, 2, 3), "does not fit"),
        (lambda: TILE[2], "no mode 2"),
        (lambda: TILE.compose(2.0), "not the float"),
        (lambda: TILE.logical_divide((True, 2)), "not the bool"),
        (lambda: TILE.logical_divide(0), "empty"),
        (lambda: TILE.complement(-1), "negative"),
        (lambda: TILE.upcast(0), "at least 1"),
        (lambda: cl.coalesce("4:1"), "Layout.parse reads text"),
        (lambda: Swizzle(3, 3, 3).compose(TILE).complement(), "plain layout"),
    ],
)
def test_bad_input_gets_a_clear_error(make, words):
    with pytest.raises(LayoutError, match=words):
        make()


def test_numpy_integers_and_lists_become_plain_tuples():
    layout = Layout([np.int64(4), [2, sympy.Integer(2)]], [np.uint8(200), np.array([1, 2])])
    assert repr(layout) == "Layout((4, (2, 2)), (200, (1, 2)))"
    assert layout(np.int8(3)) == layout([3, 0]) == 600
    assert Layout.parse(str(Layout(nested(cl.MAX_DEPTH)))).depth() == cl.MAX_DEPTH
    with pytest.raises(AttributeError):
        layout.shape = 4


def test_int_tuples():
    assert cl.ceil_div((5, 4), 2) == (3, 4) and cl.ceil_div((5, 9, 2), (2, 4)) == (3, 3, 2)
    assert cl.shape_div((4, 6), 8) == (1, 3) and attempt(cl.shape_div, 4, 6) is None
    assert cl.compatible((6, 4), ((2, 3), 4)) and not cl.compatible(((2, 3), 4), (6, 4))
    assert cl.flatten([1, [2, (3,)]]) == (1, 2, 3) and cl.unflatten((1, 2, 3), (0, (0, 0))) == (1, (2, 3))
    assert (cl.size(((2, 3), 4), [0, 1]), cl.rank([1, 2]), cl.depth((1, (2,))), cl.round_up(9, 4)) == (3, 2, 2, 12)
    assert TILE.dice((None, 0)) == TILE[1:] and TILE.replace(0, Layout(2, 9)) == Layout((2, 64), (9, 1))
    assert TILE.with_shape((2, 4)) == Layout((2, 4), (64, 128))


def test_every_operation_on_a_layout_is_a_method():
    functions = [name for name in cl.__all__ if inspect.isfunction(getattr(cl, name))]
    first_parameters = {name: next(iter(inspect.signature(getattr(cl, name)).parameters)) for name in functions}
    operations = [name for name, first in first_parameters.items() if first in ("layout", "block")]
    assert len(operations) > 40
    for name in operations:
        assert getattr(Layout, name) is getattr(ComposedLayout, name)
        method, function = (list(inspect.signature(getattr(owner, name)).parameters.values()) for owner in (Layout, cl))
        assert [(p.name, p.kind) for p in method] == [(p.name, p.kind) for p in function]
        assert all(
            mine.default == its.default or mine.name == "mode" for mine, its in zip(method, function, strict=True)
        )


@quick
@given(any_layouts)
def test_offsets_have_an_axis_for_each_mode(layout):
    table = layout.offsets()
    assert table.shape == cl.product_each(layout.shape) and table.ravel(order="F").tolist() == layout.values()


@quick
@given(plain_layouts)
def test_numpy_strides_round_trip(layout):
    memory = np.arange(-1000, 100_000, dtype=np.int32)[1000:]
    view = np.lib.stride_tricks.as_strided(memory, *layout.to_numpy_strides(4))
    assert view.ravel(order="F").tolist() == layout.values() == cl.from_numpy(view).values()


def test_numpy_refusals():
    with pytest.raises(LayoutError, match="no whole number"):
        cl.from_numpy(np.zeros(4, "i1,i4")["f1"])
    with pytest.raises(LayoutError, match="too large"):
        Layout(4, 2**62).offsets()


def test_importing_loads_no_heavy_package():
    script = "import sys, cute_layout as cl; cl.Layout.parse('(4,8):(8,1)').logical_divide(2).draw().svg(); "
    script += "print(*{'numpy', 'sympy', 'rich'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"


def test_every_layout_that_cute_printed_for_its_atoms_is_read():
    path = ROOT.parent / "shared/layout-cases/atoms.json"
    if not path.exists():
        pytest.skip("the shared cases are absent")
    rows = [row for group in json.loads(path.read_text()).values() for row in group]
    texts = [
        text for row in rows for text in row.values() if isinstance(text, str) and ":" in text and "::" not in text
    ]
    assert texts and all(str(Layout.parse(text)).endswith(text.split(" o ")[-1]) for text in texts)
