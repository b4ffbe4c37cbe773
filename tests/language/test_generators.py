"""A generator means what Python means when `for` consumes it. Any other use is right, or refused at its line."""

import contextlib
import gc
import itertools

import pytest

from language.helpers import assert_as_python, assert_refused

TABLE = (3, 1, 4, 1, 5, 9, 2, 6)


def odd_ones(stop):
    for k in range(stop):
        if k % 2 == 0:
            continue
        yield k


def triangle(rows, most):
    done = 0
    for row in range(rows):
        column = 0
        while column <= row:
            if done >= most:
                return done
            yield row, column
            column, done = column + 1, done + 1
        if row == 3:
            break
    else:
        yield -1, -1
    return -done


def naturals():
    k = 0
    while True:
        yield k
        k += 1


def counting(stop):
    k = 0
    while k < stop:
        yield k
        k += 1


def constants(stop):
    for k in range(stop):  # noqa: UP028
        yield k


def digest(items):
    total = 0
    for item in items:
        total = (3 * total + item + 1) % 1009
    return total


class Tiles:
    def __init__(self, first, stop):
        self.first, self.stop, self.visits = first, stop, 0

    def __iter__(self):
        for k in range(self.first, self.stop, 2):
            self.visits += 1
            yield k * k


def jumps_in_the_consumer(a, b):
    total = 0
    for row, column in triangle(a, 2 * b):
        if column == 1:
            continue
        if row + column == b:
            break
        if row == 3 and b == 6:
            return -total
        total += 10 * row + column
    else:
        total += 1000
    return total


def unconditional_jumps(a, b):
    first = -1
    for first in odd_ones(a):  # noqa: B007
        break
    for k in odd_ones(b):
        return first, k
    return first, 0


def delegation(a, b):
    def rows():
        for row, column in triangle(a, b):
            yield row + column
        return a

    def everything():
        yield from range(b)
        result = yield from rows()
        yield from (result, 7)
        yield from Tiles(b, a)
        if a > 0:
            yield from odd_ones(a)

    total = 0
    for item in everything():
        if total > 40:
            break
        total += item
    return total, digest(everything())


def adaptors(a, b):
    tiles, total = Tiles(b, a), 0
    for count, item in enumerate(map(lambda k: k if k > 3 else -k, odd_ones(a)), b):  # noqa: C417
        total += count * item
    for count, item in enumerate(tiles):
        if item > 9:
            break
        total += count + item
    return total, tiles.visits, digest(filter(lambda k: k != b, odd_ones(a))), digest(filter(None, range(b, a)))


def expressions(a, b):
    pairs = (i * j for i in range(a) if i != b for j in range(i) if j % 2 if j < 6)
    return digest(pairs), digest(r - c for r, c in triangle(a, b)), digest(k + 1 for k in Tiles(b, a))


def ended_by_its_consumer(a, b):
    for k in naturals():
        if k * k > 200 * a + b:
            return k


def shared_with_its_consumer(a, b):
    step = 1

    def hops():
        k = 0
        while k < 4 * a:
            yield k
            k += step

    total = 0
    for k in hops():
        total, step = total + k, step + (k > b)
    return total, step


def started_on_each_path(a, b):
    items = odd_ones(a + 3)
    return digest(items) if b > 0 else -digest(enumerate_sum(items))


def enumerate_sum(items):
    return map(sum, enumerate(items))


def nested_and_exhausted(a, b):
    total, outer = 0, odd_ones(a)
    for i in outer:
        for j in odd_ones(i + b):
            if j > 5:
                break
            total += i * j
    return total, next(outer, -1)


def recursive(a, b):
    def walk(depth, low):
        if depth:
            for k in range(low % 3):
                yield from walk(depth - 1, k + b)
        yield low

    return digest(walk(3, a))


def compile_time_items(a, b):
    def popping():
        stack = [0, 2, 5]
        while stack:
            yield stack.pop()

    total = sum(TABLE[k] for k in constants(4)) + len(list(counting(2000))) + max(itertools.islice(naturals(), 3))
    for source in (constants(8), counting(8), popping(), (k % 8 for k in counting(9))):
        for k in source:
            if TABLE[k] == a:
                break
            total += TABLE[k]
    for i, k in enumerate(counting(3)):
        total += TABLE[i] * TABLE[k] * b
    return total


def advanced_by_hand(a, b):
    def running_sum():
        total = 0
        while True:
            given = yield total
            total += given if given > 0 else 0

    def outer():
        yield from running_sum()

    sums, items, total = outer(), counting(9), 0
    next(sums)
    for k in items:
        total = 10 * total + k * next(items)
        if k == 2:
            break
    return sums.send(a), sums.send(b), total, next(items), digest(items), *next(zip(naturals(), (a,), strict=False))


@contextlib.contextmanager
def clamped(box):
    before = box[0]
    if before < 0:
        box[0] = 0
    try:
        yield box
    finally:
        box[1] += before


def managers_and_cleanup(a, b):
    box = [a, 0]

    def guarded():
        try:
            yield from (1, 2)
        finally:
            box[1] += 100

    for _ in range(b):
        with clamped(box):
            box[0] -= 2
    for _ in guarded():
        break
    seen = box[1]
    next(guarded())
    for k in guarded():
        if k == a:
            continue
        box[0] += k
    return *box, seen


@pytest.mark.parametrize(
    "function",
    [
        *(jumps_in_the_consumer, unconditional_jumps, delegation, adaptors, expressions, ended_by_its_consumer),
        *(shared_with_its_consumer, started_on_each_path, nested_and_exhausted, recursive, compile_time_items),
        *(advanced_by_hand, managers_and_cleanup),
    ],
)
def test_generator_means_what_python_means(run, function):
    assert_as_python(run, function)


def resumed_after_break(a, b):
    items = odd_ones(a)
    for k in items:
        if k > b:
            break
    return digest(items)


def resumed_through_another(a, b):
    items = constants(5)
    for _, k in enumerate(items):
        if k > b:
            break
    return next(items, 0)


def advanced_on_one_path(a, b):
    items = naturals()
    if a > b:
        next(items)
    return next(items) + 1


def advanced_in_a_loop(a, b):
    items = naturals()
    for _ in range(a):
        b += next(items)


def advanced_in_its_own_loop(a, b):
    items = odd_ones(a)
    for _ in items:
        b += next(items)


def runtime_after_next(a, b):
    def items():
        k = 0
        while k < 2:
            yield k
            k += a

    rest = items()
    next(rest)
    return digest(rest)


def hides_a_missing_variable(a, b):
    def items():
        if a > b:
            late = 1
        try:
            yield late
        except NameError:
            yield 0

    return digest(items())


def leaves_a_finally(a, b):
    def items():
        try:
            yield 1
        finally:
            print("done")

    for k in items():
        if k > a:
            break


def abandons_a_finally(a, b):
    def items():
        try:
            yield 1
        finally:
            print("done")

    rest = items()
    return a if next(rest) > b else b


def raises_in_the_body(a, b):
    try:
        for _ in odd_ones(a):
            raise ValueError("no")
    except ValueError:
        return 1


@pytest.mark.parametrize(
    ("function", "cause", "line"),
    [
        (lambda a, b: list(odd_ones(a)), "subject of a `for`", "list(odd_ones"),
        (lambda a, b: next(counting(a), 0), "subject of a `for`", "next(counting"),
        (lambda a, b: digest(zip(odd_ones(a), TABLE, strict=False)), "subject of a `for`", "for item in"),
        (resumed_after_break, "cannot resume", "for item in"),
        (resumed_through_another, "cannot resume", "next(items, 0)"),
        (advanced_on_one_path, "cannot resume", "next(items) + 1"),
        (advanced_in_a_loop, "cannot resume", "next(items)"),
        (advanced_in_its_own_loop, "nothing else can advance", "next(items)"),
        (runtime_after_next, "advanced by hand", "while k < 2"),
        (hides_a_missing_variable, "`late` has no value", "yield late"),
        (leaves_a_finally, "cannot leave a generator", "break"),
        (abandons_a_finally, "left unfinished", "yield 1"),
        (raises_in_the_body, "ValueError", "raise"),
    ],
)
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_other_uses_are_refused_at_their_line(function, cause, line):
    assert_refused(function, cause, line)
    gc.collect(1)  # it finds no suspended generator
