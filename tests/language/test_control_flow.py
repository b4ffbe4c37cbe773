"""Each function here means in a kernel what it means in Python."""

import collections
import dataclasses
import functools
import sys
import types

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute
from language.helpers import SMALL, assert_as_python, in_kernel

CASES = []


def case(function):
    CASES.append(function)
    return function


@case
def division_rounds_down(a, b):
    return a // 3, a % 3, a // -3, a % -3, a // 4, a % 4, *divmod(a, b or 7)


@case
def ranges_with_any_step(a, b):
    down = either = 0
    for i in range(a, b, -2):
        down = down * 3 + i
    for i in range(a, -a, b or -5):
        either = either * 2 + i
    for count, i in enumerate(range(b, a, 3), 1):
        either += count * i
    return down, either, len(range(a, b, -3)), a in range(b, 9, 2), b not in range(a, -5, -3)


@case
def ranges_that_end_at_the_limit_of_their_type(a, b):
    up = down = 0
    for _ in range(2**31 - 20 + a, 2**31 - 1, 7):
        up += 1
    for _ in range(-(2**31) + 20 + b, -(2**31), -7):
        down += 1
    return up, down


@case
def index_reuses_an_outer_name(a, b):
    i, total = 100, 0
    for i in range(a):
        total += i
        for i in range(b):
            total += 2 * i
        i += 10
        total += i
    return i, total


@case
def variables_outlive_a_loop_that_surely_runs(a, b):
    for k in range(3):
        last = a * k + b
    return k, last


def first_multiple(start, factor):
    for candidate in range(start, start + 4):
        for twice in range(2):
            if candidate % factor == twice - 1:
                return candidate
    return -99


@case
def return_inside_loops_of_a_helper(a, b):
    return first_multiple(a, 5), first_multiple(b, 7)


def sum_after_a_guard(a, b):
    terms, stream = [a], iter((b, 2))
    if a < 0:
        return 0
    terms += [next(stream), next(stream)]
    return sum(terms)


def add_if_positive(cell, amount):
    cell, unused = [cell], cell
    if amount <= 0:
        return unused
    cell[0][0] += amount
    return unused


@case
def early_return_leaves_locals_behind_but_not_arguments(a, b):
    return sum_after_a_guard(a, b), (lambda cell: add_if_positive(cell, b) and cell[0])([a])


@case
def short_circuits_guard_what_would_trap(a, b):
    return b != 0 and a // b, b == 0 or a % b, 0 < b <= a // b, all(d != 0 and a % d == 0 for d in (b, b + 1))


@case
def any_and_all_stop_early(a, b):
    tests = (lambda: b != 0, lambda: a // b > 0)
    return all(test() for test in tests), any(not test() for test in tests)


@case
def divisor_is_zero_only_before_the_first_turn(a, b):
    previous, total = 0, 0
    for i in range(1, b):
        if i > 1:
            total += a // previous
        previous = i
    return total


@case
def flags_compare_by_identity(a, b):
    seen = False
    if a > b:
        seen = True
    return seen is True, seen is not False, seen is None


@case
def tuples_compare_as_wholes(a, b):
    return (a, b) == (1, 3), (a, b) != (1, 3), (a, b) < (1, 3), [a, 1] >= [b, 1, 0], (a, b) in [(0, 0), (2, 4)]


@case
def match_on_numbers(a, b):
    match a:
        case 0 | 1:
            return 10
        case -3 if b > 0:
            return 20
        case _:
            return 30


@case
def integer_powers_and_bits(a, b):
    return 2 ** abs(b), a ** abs(b), a**3, a.bit_length(), a.bit_count(), a << abs(b), a >> abs(b), round(a / 2)


def clipped(value):
    return value if value > 0 else 0


@case
def helpers_handed_to_builtins(a, b):
    total = functools.reduce(lambda x, y: x if x > y else y + 1, map(clipped, (a, b, 3)))
    return total, *min([(a, 0), (b, 1), (2, 2)]), max(a, b, key=clipped)


@case
def two_lambdas_on_one_line(a, b):
    return LOWER(a, b), HIGHER(a, b)


LOWER, HIGHER = (lambda a, b: a if a < b else b), (lambda a, b: a if a > b else b)


class Saturating:
    def __init__(self, value):
        self.value = value

    @property
    def value(self):
        return self.__value if self.__value != 3 else 33

    @value.setter
    def value(self, value):
        self.__value = value if value < 5 else 5

    def __add__(self, other):
        return Saturating(self.value + (other if other > 0 else 0))

    __radd__ = __add__

    def __getitem__(self, key):
        return self.value if key else -1

    def __bool__(self):
        return self.value > 0


@case
def properties_and_operators_may_branch(a, b):
    number = Saturating(a)
    for _ in range(b):
        number += 1
    return (b + number).value, number[b], 1 if number else 2


@dataclasses.dataclass(frozen=True)
class Span:
    low: int
    high: int


Point = collections.namedtuple("Point", "x y")


@case
def records_live_across_loops(a, b):
    span, point, row = Span(0, 1), Point(a, b), [0, 0]
    for i in range(b):
        span = dataclasses.replace(span, high=span.high + span.low + i) if i % 2 else Span(span.high, a)
        point = point._replace(x=point.y, y=point.x + 1)
        row = [row[1], row[0] + i]
    return span.low, span.high, *point, *row


class Stack(list):
    pushes = 0


SETTINGS = sys.modules["settings_of_a_user"] = types.ModuleType("settings_of_a_user")
SETTINGS.count = TALLY = 0


@case
def state_in_unusual_places(a, b):
    def reset():
        global TALLY
        TALLY = SETTINGS.count = Stack.pushes = 0

    reset()
    stack = Stack()
    stack.depth = 0
    if a > b:
        SETTINGS.count += 1
        Stack.pushes += 2
        stack.depth += 3

        def bump():
            global TALLY
            TALLY += 4

        bump()
    return SETTINGS.count, Stack.pushes, stack.depth, (lambda: TALLY)()


@case
def long_compile_time_loops_stay_in_python(a, b):
    k = total = 0
    while k < 5000:
        k += 1
        total += k**3
    return total + ctm.Int64(a) if isinstance(a, ctm.Scalar) else total + a


@case
def handlers_see_compile_time_exceptions(a, b):
    try:
        scale = {}["scale"]
    except KeyError:
        scale = 3 if a > 0 else 4
    finally:
        b += 1
    return scale * b


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_same_as_python(run, function):
    assert_as_python(run, function)


def test_python_floats_that_differ_by_path_keep_their_digits(run):
    def scaled(x):
        scale, drift = 0.1 if x > 0 else 0.3, 0.0
        for _ in range(int(x)):
            drift += 0.1
        return x * scale, x + drift

    assert_as_python(run, scaled, SMALL[0].astype(np.float64), dtype=np.float64)


def test_carried_python_integer_has_at_least_32_bits(run):
    def total(byte):
        small, wide = 0, 0
        for _ in range(4):
            small += byte
            wide += ctm.Int64(byte) << 32
        return small, wide

    out = in_kernel(run, total, np.array([200], np.uint8), results=2)
    assert out.ravel().tolist() == [800, 800 << 32]


def test_captured_state_is_as_it_was_after_tracing(run):
    counts = [(0,), 5]

    @ctm.kernel(block=64)
    def count(a: cute.Tensor, out: cute.TensorMut):
        t = ctm.thread.index()
        counts[1] += a[t]
        if a[t] > 0:
            counts[0] = (counts[0][0] + 1,)
        out[t] = counts[0][0] + counts[1]

    out = np.zeros(64, np.int32)
    run(count, SMALL[0], out, grid=1)
    np.testing.assert_array_equal(out, (SMALL[0] > 0) + SMALL[0] + 5)
    assert counts == [(0,), 5]
