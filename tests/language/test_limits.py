"""Nesting costs no more than a polynomial, and endless unrolling is refused."""

import itertools

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute
from ctm_py.tracing import limits
from language.helpers import assert_as_python, assert_refused, traced


def nested_for(depth, turns, total, visit):
    if not depth:
        visit()
        total[0] += 0.5
        return
    count = 0
    for _ in range(turns):
        nested_for(depth - 1, turns, total, visit)
        count += 1
    total[0] += count


def nested_while(depth, turns, total, visit):
    if not depth:
        visit()
        total[0] += 0.5
        return
    count = 0
    while True:
        nested_while(depth - 1, turns, total, visit)
        count += 1
        if count >= turns:
            break
    total[0] += count


def nested_doubling(depth, turns, total, visit):
    if not depth:
        visit()
        total[0] += 0.5
        return
    count = 1
    while count < 3:
        nested_doubling(depth - 1, turns, total, visit)
        count += turns + 1


def upto(stop):
    count = 0
    while True:
        yield count
        count += 1
        if count >= stop:
            break


def nested_generator(depth, turns, total, visit):
    if not depth:
        visit()
        total[0] += 0.5
        return
    for count in upto(turns):
        nested_generator(depth - 1, turns, total, visit)
        total[0] += count


def nested_late(depth, turns, total, visit):
    count = 0
    while depth:
        nested_late(depth - 1, turns, total, visit)
        count += 1
        if count > 1 and count >= turns:
            break
    total[0] += count


def nest(loops, depth, visit=lambda: None):
    def function(a, b):
        total = [0]
        loops(depth, a % 3, total, visit)
        return 2 * total[0]

    return function


@pytest.mark.parametrize("loops", [nested_for, nested_while, nested_doubling, nested_generator, nested_late])
def test_deep_loops_mean_what_python_means(run, loops):
    assert_as_python(run, nest(loops, 4))


@pytest.mark.parametrize(
    ("loops", "depth", "most"),
    [(nested_for, 10, 2**10 // 10), *((loops, 7, 200) for loops in (nested_while, nested_doubling, nested_generator))],
)
def test_tracing_does_not_multiply_with_each_loop(capsys, loops, depth, most):
    traced(nest(loops, depth, lambda: ctm.static_print("body")))
    assert capsys.readouterr().out.count("body") < most


@pytest.mark.slow
def test_nesting_has_a_limit():
    assert_refused(nest(nested_for, 40), "nest more than 32 deep", "for _ in")
    assert_refused(nest(nested_late, 20), "after their first turn nest more than 5 deep", "while depth")


def bit_length(n):
    bits = 0
    while n > 0:
        n, bits = n >> 1, bits + 1
    return bits


def test_one_while_is_unrolled_in_some_calls_and_not_in_others(run):
    def function(a, b):
        total = 0
        for _ in range(b):
            first, known, last = [bit_length(n) for n in (a, 5, total)]
            total += first + last + (1, 2, 4, 8)[known]
        return total

    assert_as_python(run, function)


def endless():
    while True:
        yield 1


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def search(a, b):
    for i in itertools.count():
        if a == i:
            return i


def extend(a, b):
    items = []
    items += endless()


def idle(a, b):
    for _ in endless():
        pass


@pytest.mark.parametrize(
    ("function", "limit"),
    [
        (search, limits.BRANCHES),
        (idle, limits.TURNS),
        (lambda a, b: ctm.static_range(10**30), limits.TURNS),
        (lambda a, b: fibonacci(99), limits.CALLS),
        (lambda a, b: sum(a * b for _ in range(9000)), limits.OPS),
        (lambda a, b: [0 for _ in endless()], limits.ITEMS),
        (lambda a, b: [0 for _ in range(999) for _ in range(999)], limits.ITEMS),
        (lambda a, b: [0 for _ in iter(range(99)) for _ in itertools.repeat(0, 99)], limits.ITEMS),
        (lambda a, b: [max(itertools.repeat(0, 99)) for _ in range(99)], limits.ITEMS),
        (lambda a, b: sum(range(10**12)), limits.ITEMS),
        (lambda a, b: list(zip(itertools.count(), endless(), strict=False)), limits.ITEMS),
        (lambda a, b: max(itertools.count()), limits.ITEMS),
        (lambda a, b: all(endless()), limits.ITEMS),
        (lambda a, b: [*itertools.cycle("ab")], limits.ITEMS),
        (lambda a, b: 0 in endless(), limits.ITEMS),
        (lambda a, b: next(filter(lambda i: i < 0, itertools.count())), limits.ITEMS),
        (lambda a, b: next(itertools.dropwhile(bool, endless())), limits.ITEMS),
        (extend, limits.ITEMS),
    ],
)
def test_endless_unrolling_is_refused(monkeypatch, function, limit):
    monkeypatch.setitem(limits.LIMITS, limit, 200)
    assert_refused(function, f"more than 200 {limit}", "")


@pytest.mark.parametrize(
    "body",
    [
        lambda x: cute.full(2**30, 1.0),
        lambda x: cute.identity_tensor(2**30).load(),
        lambda x: cute.register_tensor(ctm.Float32, 2**30),
        lambda x: x.local_tile(2**30, 0).load(),
        lambda x: x.local_tile(2**30, 0).fill(0),
        lambda x: x.local_tile(2**30, 0).in_bounds(),
        lambda x: cute.copy(x.local_tile(2**29, 0), x.local_tile(2**29, 1)),
    ],
)
def test_a_huge_tile_in_one_thread_is_refused(body):
    @ctm.kernel(block=1)
    def kernel(x: cute.TensorMut):
        body(x)

    with pytest.raises(ctm.KernelError, match=r"the limit is 524,288|at most 512 KiB"):
        kernel.trace(np.zeros(4, np.float32))
