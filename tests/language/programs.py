"""Random Python programs on small integers. No value can leave 32 bits, and no divisor is zero."""

import random
import textwrap

_PRELUDE = """
import collections, enum, fractions, io, itertools, random
import numpy as np

class Mode(enum.IntEnum):
    LOW = 1
    HIGH = 2

TABLE, TWO, HALF = np.array([[1, -2], [5, 0]]), np.array(2), fractions.Fraction(1, 2)


class Box:
    def __init__(self, first, second):
        self.first, self.second = first, second
        if first > second:
            self.second = first - second

    @property
    def larger(self):
        return self.first if self.first > self.second else self.second

    def bump(self, amount):
        if amount < 0:
            return self.first
        self.second = (self.second + amount) % 17
        return self.second

    def __enter__(self):
        self.first = (self.first + 1) % 13

    def __exit__(self, *error):
        self.second = (self.second + self.first) % 11


def pair(x, y):
    if x > y:
        return [y, x]
    ordered = [x, y]
    return ordered
"""

_MAIN = """
def main(x, y):
    global shared
    shared = 1
    box, items, table = Box(y, x), [x, 2, y], {{"key": 3}}
    calls = 0

    def count(amount):
        nonlocal calls
        if amount:
            calls = (calls + amount) % 23
        return calls

    result = {last}(x, y, box, items, table, count)
    return result, box.first, box.second, *items, table["key"], calls, shared
"""

_VARIABLES = ("x", "y", "z", "i")
_PLACES = (*_VARIABLES, *_VARIABLES, "box.first", "box.second", "items[0]", "items[-1]", 'table["key"]', "shared")


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.helpers = []
        self.generators = []
        self.calls_left = self.counters = 0
        self.yields = False

    def fill(self, templates, **makers):
        """One of the templates, with a new piece of text for each `{name}` in it."""
        template = self.random.choice(templates)

        class Pieces(dict):
            def __missing__(self, name):
                return makers[name]()

        return template.format_map(Pieces())

    def atom(self):
        return self.random.choice((*_PLACES, "box.larger", str(self.random.randint(-5, 5))))

    def value(self, depth=2):
        if depth == 0:
            return self.atom()
        if self.helpers and self.calls_left and self.random.random() < 0.15:
            self.calls_left -= 1
            return f"{self.random.choice(self.helpers)}({self.atom()}, {self.atom()}, box, items, table, count)"
        templates = (
            *("{a}", "({v} + {v})", "({v} - {v})", "({a} * {a})", "({v} // ({v} or -3))", "({v} % ({v} or 3))"),
            *("({v} // 3)", "({v} % -4)", "({v} // 4)", "({v} >> ({a} & 3))", "({v} ^ {v})", "({v} & {v})", "(-{v})"),
            *("({v} if {c} else {v})", "({v} and {v})", "({v} or {v})", "min({v}, {v})", "max({v}, 1, {v})"),
            *("abs({v})", "count({v})", "box.bump({v})", "(lambda t: t if t > 0 else {a})({v})", "({c})"),
            *("pair({a}, {a})[0]", "sum(t * 2 for t in items)", "max(items, key=abs)"),
            *("range({a}, 99, 3)[{a} % 4]", "(Mode.HIGH if {c} else Mode.LOW).value", "int(HALF * 6)"),
        )
        return self.fill(templates, a=self.atom, v=lambda: self.value(depth - 1), c=lambda: self.condition(depth - 1))

    def condition(self, depth=1):
        templates = ["{v} < {v}", "{v} >= {v}", "{v} != {v}", "{v} % 2 == 0", "{a} < {v} <= {v}", "{v} in (1, -2, {a})"]
        templates += ["{v} not in range(-3, 6, 2)", "({a}, {a}) < ({a}, 2)", "any(t // (x or 1) > 1 for t in items)"]
        templates += ["{v} in TABLE", "TWO == {v}", "range({a}, {a})", "range({a} % 4) == range({a} % 3)"]
        templates += ["(Mode.LOW if {v} > 0 else Mode.HIGH) is Mode.LOW", "[{a}, TWO].count({a})"]
        if depth:
            templates += ["({c} and {c})", "({c} or {c})", "(not {c})", "{v}", "True", "False"]
        return self.fill(templates, a=self.atom, v=lambda: self.value(depth), c=lambda: self.condition(depth - 1))

    def bounded(self):
        return f"({self.value()} + 20) % 41 - 20"

    def block(self, depth, in_loop):
        statements = [self.statement(depth, in_loop) for _ in range(self.random.randint(1, 3))]
        return textwrap.indent("\n".join(statements), "    ")

    def statement(self, depth, in_loop):
        self.counters += 1
        turns = f"turns{self.counters}"
        jumps = ("return {v}", *("break", "continue") * 2 * in_loop)
        templates = ["{p} = {v}", "{p} = {v}", "{p}, {p} = {v}, {a}", "z += {a}\nz %= 19", "x, y = pair(y, z)"]
        templates += [f"if {{c}}:\n    {self.random.choice(jumps)}", self.random.choice((jumps[-1], *["y = z"] * 4))]
        if self.yields:
            templates += ["yield {v}"] * 4 + ["yield from range({a} % 3)", "yield from ({a}, {a})"]
            templates += ["yield from {g}"] * bool(self.generators)
        if depth and self.generators:
            templates += ["for {i} in {g}:\n{l}", "for {i} in {g}:\n{l}\nelse:\n{b}"] * 4
            templates += ["for {i}, {i} in enumerate({g}):\n{l}", "for {i} in map(count, {g}):\n{l}"] * 2
            templates += ["for {i} in (t - {a} % 3 for t in {g} if t != {a}):\n{l}"] * 2
        if depth:
            templates += [
                "if {c}:\n{b}",
                "if {c}:\n{b}\nelse:\n{b}",
                "if (z := {v}) > 0:\n{b}\nelif {c}:\n{b}",
                "for {i} in range({a} % 4):\n{l}",
                "for {i} in range({a} % 5, -2, -2):\n{l}\nelse:\n{b}",
                "for {i} in range({a} % 3, {a} % 5, {a} % 3 - 1 or 2):\n{l}",
                "for {i} in range(3):\n{l}",
                "for {i} in reversed(range(1, {a} % 6, 2)):\n{l}",
                "for {i} in ctm.static_range(2):\n{l}",
                "for {i} in ({a}, {a}):\n{l}\nelse:\n{b}",
                f"{turns} = 0\nwhile {turns} < 2 and {{c}}:\n    {turns} += 1\n{{l}}\nelse:\n{{b}}",
                f"{turns} = 0\nwhile True:\n    {turns} += 1\n    if {turns} > 2:\n        break\n{{l}}",
                "with box:\n{b}",
            ]
        return self.fill(
            templates,
            a=self.atom,
            v=self.bounded,
            c=self.condition,
            g=lambda: f"{self.random.choice(self.generators)}(x, y, box, items, table, count)",
            p=lambda: self.random.choice(_PLACES),
            i=lambda: self.random.choice(_VARIABLES),
            b=lambda: self.block(depth - 1, in_loop),
            l=lambda: self.block(depth - 1, True),
        )

    def function(self, name, depth):
        self.calls_left = 1
        head = f"def {name}(x, y, box, items, table, count):\n    global shared\n    z, i = 1, 0\n"
        body = "\n".join(self.block(depth, False) for _ in range(2))
        self.helpers.append(name)
        return f"{head}{body}\n    return (x + 2 * y + 3 * z + 5 * i) % 31\n"

    def generator(self, name, depth):
        self.yields = True
        *lines, result = self.function(name, depth).splitlines()
        self.yields = False
        self.generators.append(self.helpers.pop())
        return "\n".join([*lines, result.replace("return", "yield"), ""])


def program_with_generators(seed):
    writer = _Writer(seed)
    parts = [writer.generator("first", 1 + seed % 2), *([] if seed % 2 else [writer.generator("second", 1)])]
    return "\n".join([_PRELUDE, *parts, writer.function("outer", 1), _MAIN.format(last="outer")])


_LOOPS = (
    "for {i} in range({a} % 3):\n{l}",
    "for {i} in upto({a} % 3):\n{l}",
    "for {i} in ({a},):\n{l}",
    "{t} = 0\nwhile {t} < {a} % 3:\n    {t} += 1\n{l}",
    "{t} = 0\nwhile {t} < 1:\n    {t} += {a} % 2 + 1\n{l}",
    "{t} = 0\nwhile {t} < 1:\n    {t} += 1\n{l}",
    "{t} = 0\nwhile True:\n    {t} += 1\n    if {t} > {a} % 3:\n        break\n{l}",
)
_UPTO = """
def upto(stop):
    k = 0
    while True:
        yield k
        k += 1
        if k >= stop:
            break
"""


def deep_program(seed):
    """Five loops inside one another, whose variables start as constants and become run-time values trace by trace."""
    writer = _Writer(seed)
    choose = writer.random.choice

    def step():
        simple = ("{i} = ({i} + {a}) % 7", "{i} = {a} % 5", "{i} = 2", "items[1] = ({a} + 1) % 9")
        jumps = [f"if {{a}} > {{i}}:\n    {jump}" for jump in ("break", "continue", "return {a}")]
        return writer.fill([*simple * 3, *jumps], **pieces)

    pieces = {"i": lambda: choose("zijk"), "a": lambda: choose((*"xyzijk12", "items[1]"))}
    text = "pass"
    for level in range(5):
        body = textwrap.indent(f"{step()}\n{text}\n{step()}", "    ")
        text = writer.fill([choose(_LOOPS).replace("{t}", f"turns{level}").replace("{l}", "LOOP")], **pieces)
        text = text.replace("LOOP", body)
    body = textwrap.indent(f"z, i, j, k = 1, 2, 1, 2\n{text}\nreturn z + 10 * i + 100 * j + 1000 * k", "    ")
    outer = f"def outer(x, y, box, items, table, count):\n{body}\n"
    return "\n".join([_PRELUDE, _UPTO, outer, _MAIN.format(last="outer")])


def program(seed):
    """The text of a module whose `main(x, y)` returns nine integers."""
    writer = _Writer(seed)
    return "\n".join([_PRELUDE, writer.function("inner", 1), writer.function("outer", 2), _MAIN.format(last="outer")])


# An object that is made, a change to it, and a reading that shows whether the change happened.
_STATE = [
    ("itertools.cycle([1, 2, 3])", "next(it)", "next(it)"),
    ("itertools.islice(itertools.repeat(1), 9)", "next(it, 0)", "sum(it)"),
    ("zip(itertools.count(), itertools.repeat(0))", "next(it)", "next(it)[0]"),
    ("itertools.accumulate(itertools.repeat(2))", "next(it)", "next(it)"),
    ("counting(9)", "next(it)", "next(it)"),
    ("counting(y % 5)", "for _ in it: break", "total(it)"),
    ("counting(9)", "x += total(it)", "x"),
    ("iter(range(y % 5))", "for _ in it: break", "sum(1 for _ in it)"),
    ("dict(a=1, b=2)", "it['a'] = it.pop('a')", "next(iter(it.values()))"),
    ("dict(a=1, b=2)", "it['a'] += 1", "next(iter(it.values()))"),
    ("collections.OrderedDict(a=1, b=2)", "it.move_to_end('a')", "list(it.values())[0]"),
    ("collections.Counter(a=1)", "it.update('a')", "it['a']"),
    ("collections.ChainMap(dict(a=1))", "it['a'] += 2", "it['a']"),
    ("collections.deque([1, 2, 3])", "it.rotate()", "it[0]"),
    ("io.StringIO('123456789')", "it.read(1)", "it.tell()"),
    ("random.Random(1)", "it.random()", "it.randrange(99)"),
    ("np.zeros(2, int)", "it[0] += 1", "it[0]"),
    ("[Mode.LOW]", "it[0] = Mode.HIGH", "it[0] is Mode.HIGH"),
    ("[True]", "it[0] = 1", "it[0] is True"),
    ("['']", "it[0] = it[0][:0]", "len(it[0] + str(x)) + ('%s' % y == '3')"),
    ("[0]", "it[0] += 1", "it[0] == HALF * 2"),
    ("0", "late = 1", "guarded(lambda: late)"),
]
_FLOWS = [
    "if {c}:\n{change}",
    "if {c}:\n    pass\nelse:\n{change}",
    "if {c}:\n    pass\nelse:\n{change}\n    return -1",
    "if {c}:\n{change}\nelse:\n{change}",
    "for _ in range(x % 3):\n{change}",
    "for k in ctm.static_range(3):\n    if x == k:\n        break\n{change}",
    "k = 0\nwhile True:\n{change}\n    k += 1\n    if k > y % 3:\n        break",
    "if True:\n{change}\nif {c}:\n    x += 1",
]
_GUARDED = """
def guarded(read):
    try:
        return read()
    except NameError:
        return -1

def counting(stop):
    for k in range(stop):
        yield k

def total(items):
    result = 0
    for item in items:
        result += item
    return result
"""


def risky_program(seed):
    """The text of a module whose `main(x, y)` a kernel may have to refuse."""
    choices = random.Random(seed)
    made, change, reading = _STATE[seed % len(_STATE)]
    flow = choices.choice(_FLOWS).format(c=choices.choice(("x > y", "x % 2", "range(y)")), change=f"    {change}")
    body = textwrap.indent(f"it = {made}\n{flow}\nreturn {reading}", "    ")
    return f"{_PRELUDE}{_GUARDED}\n\ndef main(x, y):\n{body}\n"
