"""Symbols and run-time integers. Each answer is checked by putting numbers in their place."""

import functools
import operator

import pytest
import sympy
from hypothesis import given, settings
from layout.strategies import at, attempt, generators, quick, values

import cute_layout as cl
from cute_ir import Target
from cute_ir.ir.core import Builder, Module
from cute_ir.types.dtypes import Int32
from cute_layout import Layout, LayoutError, RuntimeInt

m, n = sympy.symbols("m n")
L = Layout.parse
IR_OPERATIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "udiv": operator.floordiv,
    "urem": operator.mod,
    "shr": operator.rshift,
}


def tracing():
    return Builder(Module("layouts", Target.parse("sm_90a"))).active()


def number(leaf, pairs):
    """The value of a symbolic or run-time integer, given (unknown, its value) pairs."""
    if not isinstance(leaf, RuntimeInt):
        return leaf if type(leaf) is int else leaf.xreplace({x: sympy.Integer(value) for x, value in pairs})
    if leaf.constant is not None:
        return leaf.constant
    if leaf.op is None:
        return next(value for unknown, value in pairs if unknown is leaf)
    return IR_OPERATIONS[leaf.op.name](*(number(operand, pairs) for operand in leaf.op.operands))


def substituted(pairs, layout):
    return Layout(*cl.map_leaves(functools.partial(number, pairs=pairs), (layout.shape, layout.stride)))


def dynamic_layout(rng, x, y, most):
    extents = [rng.choice([2, 3, 4, x, y, 4 * x]) for _ in range(rng.randint(1, most))]
    if rng.random() < 0.5:
        return cl.make_ordered_layout(extents, rng.sample(range(len(extents)), len(extents)))
    return Layout(extents, [rng.choice([0, 1, 1, 2, 4, 8, x, 2 * y, 4 * x, x * y]) for _ in extents])


def never_overlaps(a, _, rest):
    return len({offset + start for offset in values(a) for start in values(rest)}) == len(set(values(a))) * rest.size()


# An operation on a and b, and its law on a, b and the result.
LAWS = [
    (cl.composition, lambda a, b, r: values(r) == [at(a, i) for i in values(b)]),
    (lambda a, _: a.coalesce(), lambda a, _, r: values(r) == values(a)),
    (lambda a, _: a.complement(50), never_overlaps),
    (lambda a, _: a.right_inverse(), lambda a, _, r: [at(a, i) for i in values(r)] == list(range(r.size()))),
    (lambda a, _: a.left_inverse(), lambda a, _, r: [at(r, v) for v in values(a)] == list(range(a.size()))),
    (cl.logical_divide, lambda a, b, r: set(values(a)) <= set(values(r)) and r[0].size() == b.size()),
    (cl.logical_product, lambda a, b, r: len(set(values(r))) == len(set(values(a))) * len(set(values(b)))),
    (lambda a, _: a.upcast(4), lambda a, _, r: set(values(r)) == {v // 4 for v in values(a)}),
    (lambda a, _: a.recast(8, 32), lambda a, _, r: {4 * v + i for v in values(r) for i in range(4)} == set(values(a))),
    (cl.max_common_layout, lambda a, b, r: all(at(a, v) == at(b, v) == i for i, v in enumerate(values(r)))),
]


def check_laws(rng, x, y, y_unit):
    a, b = dynamic_layout(rng, x, y, 3), dynamic_layout(rng, x, y, 2)
    for operation, law in LAWS:
        if result := attempt(operation, a, b):
            for pairs in ([(x, rng.randint(1, 3)), (y, y_unit * rng.randint(1, 3))] for _ in range(2)):
                concrete = [substituted(pairs, layout) for layout in (a, b, result)]
                assert concrete[2].size() > 4000 or law(*concrete), (a, b, result, concrete)


@settings(quick, max_examples=100)
@given(generators)
def test_symbolic_answers_hold_for_any_numbers(rng):
    check_laws(rng, m, n, 1)


@settings(quick, max_examples=300)
@given(generators)
def test_run_time_answers_hold_for_any_numbers(rng):
    with tracing():
        check_laws(rng, Int32.unknown(1, 1, 20), Int32.unknown(2, 2, 20), 2)


def test_inputs_that_trip_other_implementations():
    tiler = L("(32,n,8,128):(1@0,8@1,1@1,32@0)", n=n)
    assert L("(4096,8192):(1,4096)").compose(tiler) == L("(32,n,8,128):(1,32768,4096,32)", n=n)
    assert Layout((16, n), (1, 16)).right_inverse() == Layout(16 * n, 1)
    assert Layout((m, n), (n, 1)).right_inverse() == Layout((n, m), (m, 1))
    assert Layout((4, n), (1, 8)).right_inverse() == Layout(4, 1)


def test_symbolic_tiling():
    assert Layout((m, n)).zipped_divide((4, 8)).shape == ((4, 8), (sympy.ceiling(m / 4), sympy.ceiling(n / 8)))
    assert Layout((8 * m, n), (n, 1)).compose(L("(4,2):(2,1)")) == Layout((4, 2), (2 * n, n))
    assert L("(8,8):(8,1)").tile_to_shape((8 * m, 16)) == Layout(((8, m), (8, 2)), ((8, 64), (1, 64 * m)))
    assert Layout((m, n))(2, 3) == 2 + 3 * m and Layout((m, n)).cosize().expand() == m * n


@pytest.mark.parametrize(
    ("operation", "assumption"),
    [
        (lambda: Layout((m, n), (n, 1)).compose(4), "m is a multiple of 4"),
        (lambda: Layout((4, 8), (8, 1)).compose(n), "n is a multiple of 4"),
        (lambda: Layout((4, 8), (8, 1)).compose(Layout(2, n)), "n is a multiple of 4"),
        (lambda: Layout((n, 4), (1, 8)).right_inverse(), "the stride 8 equals n, or that it does not"),
        (lambda: Layout((4, 2), (1, n + 4)).complement(), "n + 4 is a multiple of 4"),
        (lambda: Layout(8).tile_to_shape(n), "n is a multiple of 8"),
        (lambda: Layout(n).recast(8, 32), "n is a multiple of 4"),
        (lambda: L("(?{div=4},8):(8,1)").compose(8), "?{div=4} is a multiple of 8"),
    ],
)
def test_a_refusal_gives_the_assumption_that_would_allow_it(operation, assumption):
    with pytest.raises(LayoutError) as caught:
        operation()
    assert caught.value.assumption == assumption and assumption in str(caught.value)


def test_run_time_extents_round_up_and_keep_their_divisibility():
    with tracing():
        rows, columns = Int32.unknown(1, 0, 1000), Int32.unknown(8, 0, 1000)
        matrix = Layout((rows, columns), (columns, 1))
        tiles = matrix.zipped_divide((4, 2))
        assert str(tiles) == "((4,2),(?,?{div=4})):((?{div=8},1),(?{div=32},2))"
        assert substituted([(rows, 9), (columns, 16)], tiles) == L("((4,2),(3,8)):((16,1),(64,2))")
        assert matrix.select((1, 0)).coalesce().stride == 1
        assert str(matrix.recast(8, 32)) == "(?,?{div=2}):(?{div=2},1)"
        assert Layout((Int32(8), 4), (1, 100)).compose(16).stride == (1, 100)
        with pytest.raises(LayoutError, match="multiple of 4"):
            matrix.compose(4)
