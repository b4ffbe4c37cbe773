"""Wherever the guards of a run on symbols hold, its formulas give what the program gives on plain integers."""

import itertools
import operator
import random

import pytest

from ctm_py.symbolic.expressions import operate_on_symbols
from ctm_py.symbolic.guards import Formula, Guards
from ctm_py.symbolic.source import Source
from ctm_py.symbolic.symbols import both_positive, is_not_zero, is_positive, polynomial_of, select, unknown
from cute_ir.ir import host
from cute_layout import ceil_div

PLAIN = [
    *(getattr(operator, name) for name in "add add sub mul mul and_ or_ xor lt le gt ge eq ne".split()),
    *(min, max, both_positive),
    lambda a, b: a // b if b else 0,
    lambda a, b: a % b if b else 0,
    lambda a, b: ceil_div(a + 0, b) if b > 0 and type(b) is not bool else 0,
    lambda a, b: abs(a) + (b + 0).bit_length(),
    lambda a, b: (a << b % 3) - (a >> b % 2),
    lambda a, b: select(is_positive(a), b, -a) + is_not_zero(b),
]
OF_MANIFESTS = [
    lambda a, b, name=name, dtype=dtype: operate_on_symbols(
        name, dtype, *(a + 0, b + 0, 5)[: host.operand_count([name])]
    )
    for name in host._OPERATIONS
    for dtype in ("i8", "u8", "i32")
]
INPUTS = list(itertools.product(range(-3, 10), range(-2, 9), (0, 1, 4, 16)))


def run(steps, inputs):
    values = [*inputs, 0, 1, 2, 3, 7, 8, -4]
    for operation, left, right in steps:
        values.append(operation(values[left], values[right]))
    return values[-len(steps) :]


@pytest.mark.parametrize("operations", [PLAIN, PLAIN + OF_MANIFESTS], ids=["operators", "manifests"])
def test_formulas_are_right_wherever_their_guards_hold(operations):
    rng, served = random.Random(0), 0
    for _ in range(400):
        places = [[0, 1, 2] * 2 + [*range(3, 10)] + [*range(10, 10 + done)] * 3 for done in range(6)]
        steps = [(rng.choice(operations), *rng.choices(known, k=2)) for known in places]
        guards, example = Guards(), rng.choice(INPUTS)
        symbols = [unknown(guards, Formula(name), n, (-3, 16)) for name, n in zip("xyz", example, strict=True)]
        results, source = run(steps, symbols), Source(guards)
        source.check_guards()
        names = [source.name(polynomial_of(result)) for result in results]
        body = "\n    ".join([*source.lines, f"return [{', '.join(names)}]"])
        exec(f"def replay(x, y, z):\n    {body}", source.namespace)
        assert source.namespace["replay"](*example) == run(steps, example)
        for inputs in rng.sample(INPUTS, 40):
            if type(replayed := source.namespace["replay"](*inputs)) is list:
                assert replayed == run(steps, inputs), (body, inputs)
                served += 1
    assert served > 3000


def test_a_symbol_that_outlives_its_run_is_refused():
    guards = Guards()
    size = unknown(guards, Formula("x"), 5, (0, 9))
    guards.is_open = False
    with pytest.raises(RuntimeError, match="kept from an earlier call"):
        size + 1
