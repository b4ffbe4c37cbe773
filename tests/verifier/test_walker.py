"""What the rules rest on: random programs, run thread by thread in plain Python, do nothing that the walk rules out."""

import random
import runpy
import sys
from collections import defaultdict
from types import FunctionType, SimpleNamespace

import numpy as np
import pytest

import ctm_py as ctm
from cute_ir import Target
from cute_ir.verifier.outline import Outline
from cute_ir.verifier.walker import run_outline

THREADS = 12
HEADER = """
import ctm_py as ctm
import cute_py as cute

def program(out: cute.TensorMut, n: ctm.Int32):
    t = ctm.thread.index()
    x, y = ctm.Int32(0), ctm.Int32(1)
"""


def expression(rng, names):
    a, b = rng.choice(names), rng.choice([*names, 1, 2, 5])
    return rng.choice([f"{a}", f"{b}", f"({a} + {b}) % 7", f"{a} - {b}", f"{a} // 3", f"({a} ^ {b})", f"min({a}, {b})"])


def condition(rng, names):
    first, second = (
        f"{expression(rng, names)} {rng.choice(['<', '>', '==', '!=', '>='])} {rng.choice([*names, 0, 1, 2, 4])}"
        for _ in range(2)
    )
    return rng.choice([first, first, f"{first} and {second}", f"{first} or {second}", f"({first}) & ({second})"])


def statements(rng, names, depth, in_loop):
    for _ in range(rng.randint(1, 3) + (depth == 0)):
        kind = rng.choice(["probe", "probe", "assign", "assign", *["if", "for", "jump"] * (depth < 3)])
        if kind == "probe":
            yield f"out[0] = ctm.Int32({expression(rng, names)})"
        elif kind == "assign":
            yield f"{rng.choice('xy')} = ctm.Int32({expression(rng, names)})"
        elif kind == "jump":
            yield f"if {condition(rng, names)}:"
            yield "    " + rng.choice(["return", *["break", "break", "continue"] * in_loop])
        elif kind == "if":
            for line in (f"if {condition(rng, names)}:", "else:")[: rng.randint(1, 2)]:
                yield line
                yield from ("    " + inner for inner in statements(rng, names, depth + 1, in_loop))
        else:
            yield f"for i{depth} in range({rng.choice(['1', '3', '20', 'n', 't % 3', 't, 14, 5', 't, n', 'x % 4'])}):"
            yield from ("    " + inner for inner in statements(rng, [*names, f"i{depth}"], depth + 1, True))
    yield f"out[0] = ctm.Int32({rng.choice('xy')})"


class Probe:
    """Stands for `out`, and records the line and the value of each store."""

    def __init__(self):
        self.seen = set()

    def __setitem__(self, index, value):
        self.seen.add((sys._getframe(1).f_lineno, value))


def stores_in_python(program, thread, n):
    plain = SimpleNamespace(Int32=int, thread=SimpleNamespace(index=lambda: thread))
    out = Probe()
    FunctionType(program.__code__, {"ctm": plain})(out, n)
    return out.seen


def visits_by_line(program):
    kernel = ctm.kernel(block=THREADS)(program)
    bound = kernel.signature.bind((np.zeros(1, np.int32), 0), {})
    module = kernel._trace(bound, None, Target.parse("sm_90a"), False)
    outline = Outline(module, [lambda op: op.operands[1:2] if op.name == "store_element" else None])
    by_line = defaultdict(list)
    for visit in run_outline(outline, lambda op: ()).visits:
        fact = visit[visit.op.operands[1]]
        by_line[visit.op.source.line].append((visit, fact))
    return by_line


def may_store(visit, fact, thread, value):
    return (visit.threads & fact.may_equal(value))[0, thread]


@pytest.mark.parametrize("seed", [*range(30), 74, 230, 421, 794])
def test_the_walk_covers_every_run(seed, tmp_path):
    body = statements(random.Random(seed), ["t", "n", "x", "y"], 0, False)
    path = tmp_path / "program.py"
    path.write_text(HEADER + "".join(f"    {line}\n" for line in body))
    program = runpy.run_path(str(path), run_name="program")["program"]
    by_line = visits_by_line(program)
    for n in (0, 1, 2, 6):
        stores = [stores_in_python(program, thread, n) for thread in range(THREADS)]
        for thread, seen in enumerate(stores):
            for line, value in seen:
                assert any(may_store(*visit, thread, value) for visit in by_line[line]), (n, thread, line, value)
        for line, visits in by_line.items():
            if all(visit.exact for visit, _ in visits):
                came = {thread for thread, seen in enumerate(stores) if any(at == line for at, _ in seen)}
                sets = [set(np.flatnonzero(visit.threads[0]).tolist()) for visit, _ in visits]
                assert came == set().union(*(threads for threads in sets if threads <= came)), (n, line)
                if not any(fact.varies for _, fact in visits) and len(visits) == 1:
                    values = {frozenset(value for at, value in stores[thread] if at == line) for thread in came}
                    assert len(values) <= 1, (n, line)
