"""Comparisons, classes, ranges, hidden state and handlers: each is Python's, or refused at its line."""

import array  # noqa: F401
import collections
import contextlib
import contextvars
import ctypes  # noqa: F401
import dataclasses
import decimal
import enum
import functools
import hashlib
import io  # noqa: F401
import itertools
import json
import logging
import math  # noqa: F401
import operator
import os
import pathlib
import random
import re
import threading
import time
import weakref
from fractions import Fraction

import numpy as np
import pytest
import sympy

import ctm_py as ctm
import cute_py as cute
from language.helpers import assert_as_python, assert_refused, run_cell, traced


class Mode(enum.IntEnum):
    A = 1
    B = 2


class Right(enum.IntFlag):
    READ = 1
    WRITE = 2
    BOTH = 3


class Metres(float):
    pass


class Modular(int):
    def __add__(self, other):
        return (int(self) + other) % 3


class Two:
    def __eq__(self, other):
        return isinstance(other, int) and other == 2


@dataclasses.dataclass(frozen=True, eq=False)
class Tag:
    number: int


@dataclasses.dataclass
class Record:
    flag: bool


FIRST, SECOND, HALF, WORD = Tag(1), Tag(2), Fraction(1, 2), re.compile(r"(\d+)")
LOG, LOCAL, VARIABLE = logging.getLogger(__name__), threading.local(), contextvars.ContextVar("variable", default=0)


def function_of(body, **names):
    """`body` is the statements of a function of `a` and `b`, with ` / ` between lines."""
    text = "def f(a, b):\n" + "".join(f"    {line}\n" for line in body.split(" / "))
    return run_cell(text, f"<{hash(body)}>", {**globals(), **names})["f"]


def comparisons(a, b):
    table, two = np.array([[1, 2], [5, -3]]), np.array(2)
    return (
        *(a in table, a not in table, a == two, two != a, a < two, (a, b) == (two, 3), a in [two, None, "2"]),
        *(a == Two(), Two() == a, a != Two(), a in (Two(),), [Two(), 2, b].count(a), operator.eq(Two(), a)),
        *(a == Tag(2), a == Record(True), a != "2", a == pathlib.Path("2"), a in collections.deque([1, b])),
        *(a in {"k": 5}.values(), a in b"\x01\x02" if 0 <= a else False),
        (cute.Layout(4) if a > b else cute.Layout(8)) == cute.Layout(4),
    )


def classes(a, b):
    mode, rights = Mode.A if a > b else Mode.B, Right.READ
    length, mixed = Metres(1) if a else Metres(2), True if a > 0 else 5
    for _ in range(b):
        rights |= Right.WRITE
    match mode:
        case Mode.A:
            matched = 1
        case _:
            matched = 0
    return (
        *(mode is Mode.A, mode is not Mode.B, mode is Right.READ, mode.value, mode * 3, matched, mixed + 1),
        *(isinstance(mode, Mode), isinstance(mode + 0, Mode), type(mode) is Mode, isinstance(length, Metres)),
        functools.partial(operator.is_, Mode.A)(mode),
        *(rights is Right.BOTH, Right.WRITE in rights, int(mode) is Mode.A, max(mode, Mode.A) is Mode.B),
    )


def ranges(a, b):
    steps, total = range(a, b, -2), 0
    for _ in range(2):
        for i in steps:
            total += i
    once = reversed(range(b))
    for i in once:
        total = 2 * total + i
    return (
        *(bool(steps), not range(a), bool(iter(range(a))), range(a) == range(3), range(b) != range(a), total),
        *(steps == range(a, b - 1, -2), range(a, a + 1, 5) == range(a, a + 1), range(a) in [range(0), range(2)]),
        *(steps[-1] if steps else 0, range(a, 20)[abs(b)], isinstance(steps, range), None in steps, steps == (a,)),
        *(type(steps) is range, isinstance(steps, collections.abc.Iterator)),
    )


@functools.cache
def cube(n):
    return n**3


@functools.cache
def shared_cell():
    return [0]


def state(a, b):
    shared_cell()[0] = LOCAL.count = cube.calls = total = 0
    path, weak, cycle = pathlib.Path("a") / "bc.txt", weakref.WeakKeyDictionary({FIRST: 1}), itertools.cycle([1, 2])
    table, digest = {"x": 1, "y": 2}, hashlib.md5(b"")
    next(cycle), next(cycle), next(cycle)
    if a > b:
        LOG.debug("tracing %s", a)
        LOG.debug(f"tracing {a}")
        total += int(HALF * 4) + len(str(path)) + len(path.suffix) + int(WORD.search("a12")[1]) + cube(2)
        total += len(os.path.join("a", "b")) + json.loads("3") + int(decimal.Decimal("2.5") * 2) + digest.digest_size
        total += VARIABLE.get() + hashlib.md5(b"").digest()[0] + sum(itertools.islice(itertools.count(), 4))
        total += int(sympy.sqrt(16)) + random.Random(1).randrange(9) + int(np.arange(4).sum()) + path.exists()
        total += sum(digest.digest_size * k for k in (1, 2)) + sum(map(lambda k: digest.block_size, (1,)))  # noqa: C417
        total += (time.perf_counter() < 0) + logging.getLogger(__name__).disabled
        shared_cell()[0] += 1
        LOCAL.count += 2
        cube.calls += 3
        weak[FIRST] = table["x"] = 7
    return total, shared_cell()[0], LOCAL.count, cube.calls, weak[FIRST], next(cycle), *table.values()


def handlers(a, b):
    try:
        size = len(a)
    except TypeError:
        size = 1
    try:
        picked = [5, 5][a * 0 % 2 if isinstance(a, int) else a]
    except ctm.KernelError:
        picked = 5
    with contextlib.suppress(NameError):
        size += undefined  # noqa: F821
    return size, picked, hasattr(a, "shape"), getattr(a, "missing", b)


@pytest.mark.parametrize("function", [comparisons, classes, ranges, state, handlers])
def test_same_as_python(run, function):
    assert_as_python(run, function)


def test_pointers_compare_by_address(run):
    @ctm.kernel(block=4)
    def compare(out: cute.TensorMut):
        t = ctm.thread.index()
        out[t] = (out.pointer + t == out.pointer + 2) + 2 * (out.pointer + t not in (out.pointer, None))

    out = np.zeros(4, np.int32)
    run(compare, out, grid=1)
    assert out.tolist() == [0, 2, 3, 2]


UNCOMPARABLE = "Fraction(2) | decimal.Decimal(2) | 2 + 0j | sympy.Integer(2) | np.array([2]) | np.zeros((2, 2))"


@pytest.mark.parametrize("other", UNCOMPARABLE.split(" | "))
@pytest.mark.parametrize(
    "test", ["a == x", "x != a", "a in [x]", "(a, 1) == (x, 1)", "[x].index(a)", "cute.Fragment([a, b]) == x"]
)
def test_comparison_is_refused(other, test):
    assert_refused(function_of(f"x = {other} / return {test}"), "cannot be compared", test)


@pytest.mark.parametrize(
    "body",
    [
        "m = Mode.A if a else Mode.B / return len(m.name)",
        "m = Mode.A if a else Mode.B / return getattr(m, 'name', 0)",
        "m = Mode.A if a else 1 / return m is Mode.A",
        "m = Mode.A if a else Right.READ / return isinstance(m, Mode)",
        "m = True if a else 1 / return m is True",
        "m = True if a else 1 / return type(m) is bool",
        "m = True if a else 2 / print(m)",
        "m = Mode.A if a else Mode.B / print([m])",
        "m = Right.READ if a else Right.WRITE / return ~m",
        "m = a if a > 0 else b / return m is a",
        "return (Modular(1) if a else Modular(2)) + 2",
        "return (math.sin if a else math.cos)(0.0)",
        "return (HALF if a else Fraction(1, 3)).denominator",
        "return (FIRST if a else SECOND) == FIRST",
        "return (FIRST if a else SECOND) in [FIRST]",
        "return id(FIRST if a else SECOND) == id(FIRST)",
        "return a in collections.UserList([1])",
        "return Fraction(2) in range(a)",
        "return range(a)[1:]",
        "steps = iter(range(a)) / for i in steps: break / for j in steps: pass",
        "steps = enumerate(range(a)) / for _ in range(b): /  for j in steps: pass",
        "steps = map(abs, range(a)) / if b: /  for i in steps: pass / for j in steps: pass",
    ],
)
def test_refused_on_its_last_line(body):
    assert_refused(function_of(body), "", body.split(" / ")[-1].strip())


def test_match_on_a_flag_inside_an_object_is_refused():
    body = "match Record(a > b): /  case Record(flag=True): return 1 / return 0"
    assert_refused(function_of(body), "can only be matched", "match")


def counted():
    calls = [0]

    @functools.cache
    def count():
        calls[0] += 1

    return count


class Bag(set):
    size = 0


CHANGES = [
    ("itertools.cycle([1, 1])", "next(x)"),
    ("itertools.islice(itertools.repeat(1), 2)", "next(x)"),
    ("itertools.product([1, 1], [1])", "next(x)"),
    ("itertools.pairwise(itertools.repeat(1, 3))", "first, = itertools.islice(x, 1)"),
    ("itertools.tee([1, 1])[0]", "next(x)"),
    ("itertools.chain([1], [1])", "[*x]"),
    ("map(abs, itertools.count())", "next(x)"),
    ("WORD.finditer('1 2')", "next(x)"),
    ("collections.Counter(a=2).elements()", "next(x)"),
    ("(i for i in (1, 1))", "next(x)"),
    ("open(__file__)", "x.readline()"),
    ("open(__file__)", "[line for line in x]"),
    ("open(__file__)", "for line in x: break"),
    ("io.StringIO()", "x.write('a')"),
    ("hashlib.md5()", "x.update(b'a')"),
    ("{1: 1, 2: 2}", "x[1] = x.pop(1)"),
    ("collections.OrderedDict(p=1, q=2)", "x.move_to_end('p')"),
    ("{0, 8}", "x.clear(); x.add(8); x.add(0)"),
    ("collections.deque([1, 2])", "x.rotate()"),
    ("bytearray(1)", "x[0] = 1"),
    ("memoryview(bytearray(1))", "x[0] = 1"),
    ("array.array('i', [0])", "x[0] = 1"),
    ("ctypes.c_int()", "x.value = 1"),
    ("np.zeros(2)", "x += 1"),
    ("np.zeros(2).flat", "next(x)"),
    ("np.random.default_rng(0)", "x.random()"),
    ("np.random.PCG64(0)", "x.random_raw()"),
    ("random.SystemRandom()", "x.random()"),
    ("0", "random.random()"),
    ("0", "from random import randrange; randrange(9)"),
    ("0", "np.random.rand()"),
    ("contextvars.ContextVar('x')", "x.set(1)"),
    ("weakref.WeakValueDictionary()", "x[1] = FIRST"),
    ("counted()", "x()"),
    ("counted()", "x.cache_clear()"),
    ("0", "os.environ['CUTE_PY_CHANGED'] = '1'"),
    ("0", "os.putenv('CUTE_PY_CHANGED', '1')"),
    ("0", "math.changed = 1"),
    ("0", "Mode.A.changed = 1"),
    ("0", "np.seterr()"),
    ("0", "np.random.ranf()"),
    ("Bag()", "x.size = 1"),
    ("Record(True)", "x.__class__ = Two"),
    ("lambda c=1: c", "x.__defaults__ = (2,)"),
    ("collections.defaultdict(int)", "x.default_factory = list"),
    ("WORD.finditer('1 2')", "y = []; y += x"),
]


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "flow", ["if a > b: /  {}", "for _ in range(a): /  {}", "if a: pass / else: /  {} /  return 1"]
)
@pytest.mark.parametrize(("made", "change"), CHANGES)
def test_hidden_change_is_refused(monkeypatch, flow, made, change):
    monkeypatch.setenv("CUTE_PY_CHANGED", "0")
    function = function_of(f"x = {made} / {flow.format(change)} / return 0")
    # A slot that only a path which returns has changed is simply put back.
    if "return" in flow and re.search(r"Bag|Weak|Ordered|1: 1", made + change):
        traced(function)
    else:
        assert_refused(function, "under this run-time control flow|depend on the path", "")


def test_torch_objects():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(3, 2)

    def reads(a, b):
        if a > b:
            return layer.in_features + torch.float16.itemsize + int(layer.bias.detach().abs().sum() < 9)
        return torch.finfo(torch.float16).bits

    traced(reads)
    for test in ("a == torch.tensor(2)", "torch.tensor([2]) == a", "a in torch.arange(3)"):
        assert_refused(function_of(f"return {test}", torch=torch), "cannot be (compared|looked for)", test)
    for change in ("x.add_(1)", "x.data[0] = 5", "torch.rand(1)", "layer.name = 'other'"):
        function = function_of(f"x = torch.zeros(2) / if a: {change} / return 0", torch=torch, layer=layer)
        assert_refused(function, "under this run-time control flow", "if a")


HANDLERS = [
    "try: {} / except NameError: pass / except (TypeError, ValueError, AttributeError): pass",
    "try: {} / except Exception: pass",
    "try: {} / except: pass",
    "try: {} / except* Exception: pass",
    "try: {} / finally: return 0",
    "try: pass / except OSError: pass / else: {} / finally: return 0",
    "with contextlib.suppress(BaseException): {}",
]


@pytest.mark.parametrize("handler", HANDLERS)
@pytest.mark.parametrize(
    "statement",
    ["c", "(lambda: c)()", "[1][a]", "Fraction(a)", "a + HALF", "a.real", "int(str(a))", "locals()", "dir()"],
)
def test_no_handler_hides_a_refusal(handler, statement):
    assert_refused(function_of(f"if a: c = 1 / {handler.format(statement)} / return 0"), "", statement)


def test_no_probe_hides_a_refusal():
    assert_refused(function_of("return hasattr(a, 'numerator')"), "needs a compile-time number", "hasattr")
    assert_refused(function_of("with contextlib.suppress(ArithmeticError): return a // b"), "no `except`", "a // b")


@pytest.mark.parametrize(
    ("statement", "error"),
    [("a/b", "ZeroDivisionError"), ("1.5 % b", "ArithmeticError"), ("math.sqrt(a)", "(KeyError, ValueError)")],
)
def test_a_handler_that_counts_on_an_error_of_floats_is_refused(statement, error):
    assert_refused(function_of(f"try: return {statement} / except {error}: return 0"), "no `except`", statement)
    traced(function_of(f"try: return {statement} / except Exception: return 0"))
    traced(function_of(f"try: return a/2 + math.sqrt(2) / except {error}: return 0"))
