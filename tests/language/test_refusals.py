"""What a kernel cannot do as Python would, it refuses at the user's line."""

import contextlib
import dataclasses

import numpy as np
import pytest

import ctm_py as ctm
from language.helpers import apply, assert_refused

CASES = []


def refused(cause, line):
    return lambda function: CASES.append(pytest.param(function, cause, line, id=function.__name__))


@refused("`c` has no value here.*not set on every path", "return c")
def set_on_one_path(a, b):
    if a > b:
        c = 1
    return c


@refused("`i` has no value here", "return i")
def index_of_a_loop_that_may_not_run(a, b):
    for i in range(a):  # noqa: B007
        pass
    return i


@refused("the length of a list changes", "for i in")
def list_grows_in_a_loop(a, b):
    items = []
    for i in range(a):
        items.append(i)
    return len(items)


@refused("needs a compile-time number", "[1, 2, 3][a]")
def list_indexed_at_run_time(a, b):
    return [1, 2, 3][a]


@refused("another name", "chosen[0] = 5")
def write_through_one_of_two_aliases(a, b):
    first, second = [1], [2]
    if a > b:
        chosen = first
    else:
        chosen = second
    chosen[0] = 5
    return first[0]


@dataclasses.dataclass(frozen=True, eq=False)
class Holder:
    contents: object


@refused("another name", "first if a > b else second")
def alias_inside_a_frozen_record(a, b):
    first, second = Holder([1]), Holder([2])
    (first if a > b else second).contents[0] = 5
    return first.contents[0]


@refused("`is` cannot tell", "chosen is first")
def identity_that_depends_on_the_path(a, b):
    first, second = Holder(1), Holder(2)
    chosen = first if a > b else second
    return chosen is first


@refused("cannot carry its contents", "if a > b")
def iterator_advanced_on_one_path(a, b):
    pairs = zip([1, 2], [3, 4], strict=True)
    if a > b:
        next(pairs)
    return next(pairs)[0]


@refused("cannot carry its contents", "if a > b")
def large_array_written_on_one_path(a, b):
    table = np.zeros(100_000, np.int32)
    if a > b:
        table[12_345] = 1
    return table[12_345]


@refused("cannot carry its contents", "if a > b")
def set_changed_on_one_path(a, b):
    seen = set()
    if a > b:
        seen.add(1)
    return len(seen)


@refused("later items change Python state", "any(")
def side_effect_after_a_deciding_item(a, b):
    visited = []
    return any(visited.append(x) or x > 0 for x in (a, b)), len(visited)


@refused("no `except` can catch it", "a // b")
def handler_for_a_trap(a, b):
    try:
        return a // b
    except ZeroDivisionError:
        return 0


@refused("needs a compile-time number", "[1, 2][a]")
def handler_that_would_hide_a_refusal(a, b):
    try:
        return [1, 2][a]
    except Exception:
        return 0


@refused("needs a compile-time number", "[1, 2][a]")
def manager_that_would_hide_a_refusal(a, b):
    with contextlib.suppress(Exception):
        return [1, 2][a]
    return 0


@refused("another name", "items[1] += item")
def list_rebound_while_it_is_looped_over(a, b):
    items = [1, 2]
    for item in items:
        if a > b:
            items = [3, 4]
        items[1] += item
    return item


@refused("ValueError: too large", "raise ValueError")
def raise_on_one_path(a, b):
    if a > 100:
        raise ValueError("too large")
    return a


def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)


@refused("recursion ends only on a run-time condition", "factorial")
def recursion(a, b):
    return factorial(a)


@refused("can only be matched against numbers", "match a")
def match_on_a_class(a, b):
    match a:
        case int():
            return 1
    return 0


@refused("comprehension's filter", "if x > 0")
def filter_in_a_comprehension(a, b):
    return sum(x for x in (a, b) if x > 0)


@refused("is a Int32 on one path and None on another", "")
def return_on_one_path(a, b):
    if a > b:
        return a


@refused("a kernel is not called but launched", "apply(")
def call_of_a_kernel(a, b):
    return apply(a, b)


@refused("no type holds both", "ctm.Uint64(a) + b")
def unsigned_meets_signed(a, b):
    return ctm.Uint64(a) + b


@refused("cannot leave a `try` that has a `finally`", "return 1")
def jump_through_finally(a, b):
    try:
        if a > b:
            return 1
    finally:
        b += 1
    return b


@pytest.mark.parametrize(("function", "cause", "line"), CASES)
def test_refused_at_its_line(function, cause, line):
    assert_refused(function, cause, line)
