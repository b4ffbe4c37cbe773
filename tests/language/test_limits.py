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


def nest(loops, depth, visit=lambda: None):
    def function(a, b):
        total = [0]
        loops(depth, a % 3, total, visit)
        return 2 * total[0]

    return function


@pytest.mark.parametrize("loops", [nested_for, nested_while])
def test_deep_loops_mean_what_python_means(run, loops):
    assert_as_python(run, nest(loops, 4))


@pytest.mark.parametrize(("loops", "depth", "most"), [(nested_for, 10, 2**10 // 10), (nested_while, 7, 3**7 // 5)])
def test_tracing_does_not_multiply_with_each_loop(capsys, loops, depth, most):
    traced(nest(loops, depth, lambda: ctm.static_print("body")))
    assert capsys.readouterr().out.count("body") < most


def test_nesting_has_a_limit():
    assert_refused(nest(nested_for, 40), "nest more than 32 deep", "for _ in")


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
