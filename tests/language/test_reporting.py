"""`print`, `assert` and traps. On a GPU each runs in a process of its own, since a trap ends the context."""

import collections
import enum
import subprocess
import sys

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute
import cute_sim
from language.helpers import SMALL, apply, assert_refused, run_cell, traced

_SCRIPT = """
import sys
import numpy as np
import ctm_py as ctm
import cute_py as cute

@ctm.kernel(block=4)
def report(x: cute.Tensor, limit: ctm.Int32):
    t = ctm.thread.index()
    if t == 2:
        value = x[t]
        print("thread", t, value, value * 2, t > 1, (t, "a"), [ctm.Uint64(2**64 - 3) + t.to("u8")], sep="|")
        label = f"{value:8.3f}|{t:<3}|{t + 250:#06x}|100%|" + "{:+.1e}".format(value) + str(-t)
        print(label, x.zipped_divide(2).slice(0).load(), end="!\\n")
    assert t < limit, f"thread {t} is past the limit"

report.launch(np.float32([0.1, 3, -2.5, 0]), int(sys.argv[1]), grid=1, backend=sys.argv[2], device=sys.argv[3])
"""


def test_print_and_a_failing_assert(run, tmp_path):
    (tmp_path / "report.py").write_text(_SCRIPT)
    passing, failing = (
        subprocess.run(
            [sys.executable, tmp_path / "report.py", limit, run.backend, run.device], capture_output=True, text=True
        )
        for limit in ("4", "3")
    )
    assert passing.stdout.splitlines() == [
        "thread|2|-2.5|-5.0|True|(2, 'a')|[18446744073709551615]",
        "  -2.500|2  |0x00fc|100%|-2.5e+00-2 [0.1, 3.0]!",
    ], passing.stderr
    assert (passing.returncode, failing.returncode) == (0, 1)
    assert "report.py:15: thread 3 is past the limit" in failing.stdout + failing.stderr


def checked(a, b):
    assert a < 9, "a is too large"
    return a


def bare(a, b):
    assert a < 9
    return a


@pytest.mark.parametrize(
    ("function", "shown"),
    [
        (checked, "a is too large"),
        (bare, "assert a < 9"),
        (lambda a, b: a // b, "a // b"),
        (lambda a, b: a << b, "a << b"),
        (lambda a, b: a**b, r"a\*\*b"),
        (lambda a, b: len(range(0, a, b)), r"range\(0, a, b\)"),
    ],
)
def test_simulator_stops_where_python_would_raise(backend, function, shown):
    with pytest.raises(cute_sim.SimulationError, match=shown) as caught:
        apply.launch(function, np.zeros((1, 64)), *SMALL, grid=1, backend=backend)
    assert caught.value.kind == "trap"


def test_checks_cost_no_stack_frame():
    @ctm.kernel(block=32)
    def divide(x: cute.TensorMut, by: ctm.Int32):
        assert by > 0
        assert by < 100, "a fixed message"
        x[ctm.thread.index()] //= by

    assert divide.compile(np.zeros(32, np.int32), 1).resources.stack_bytes == 0


def test_static_print_shows_types_while_tracing(capsys):
    traced(lambda a, b: ctm.static_print(f"{a}", b / 2, cute.Layout((4, 8))) or 0)
    assert capsys.readouterr().out == "Int32(?) Float32(?) (4,8):(1,4)\n"


@ctm.kernel(block=1)
def never(a: ctm.Int32):
    assert a.dtype is ctm.Float16, f"{a} is no half"


def test_refusals():
    with pytest.raises(ctm.KernelError, match=r"AssertionError: Int32\(\?\) is no half\n +assert a.dtype"):
        never.trace(1)
    assert_refused(lambda a, b: print(f"{a:^9}"), r"cannot format a Int32 as '\^9'", "print(")


Point = collections.namedtuple("Point", "x y")


class Mode(enum.IntEnum):
    A = 1
    B = 2


def texts(i):
    zero, half = i % 2, i / 4
    return (
        *("%s" % i, "%5d|%-5d|%+.2f|%%|%r|%s" % (i, i, half, i, "a"), "%(k)03d" % {"k": i}, "%d" % half),  # noqa: UP031
        *({"a": i}, Point(i, [i > 0]), [f"{i}", "b"], f"{[i]} {i!r} {i=}", ascii(i), range(i), range(1, i, -2)),
        *(", ".join(map(str, (i, 1))), "-".join(f"{x}." for x in (i, i)), "<" + str(i) * 2, format(i, "+5d")),
        *(f"{zero:#x} {zero:#06x} {i % 99:+#7x} {i % 99:<#7x}|", Mode.A if i else Mode.B),
    )


def test_text_is_pythons(backend, capsys):
    @ctm.kernel(block=1)
    def show(i: ctm.Int32):
        print(*texts(i), sep="\n")

    show.launch(-42, grid=1, backend=backend)
    assert capsys.readouterr().out.splitlines() == list(map(str, texts(-42)))


@pytest.mark.parametrize(
    "use",
    [
        *("f'{a}' == '3'", "'3' != str(a)", "len(f'{a}.')", "f'{a}'.rjust(8)", "f'{a!s:>8}'", "'%8s' % [a]"),
        *("f'{[a]!s:>8}'", "'{!s:>8}'.format(a)", "{'3': 1}[str(a)]", "'3' in repr(a)", "str(a) in '123'"),
        *("'3'.startswith(str(a))", "re.match('3', '%d' % a)", "str(a)[0]", "sorted([str(a), '3'])", "float(f'{a}')"),
        *("pprint.pformat([a])", "[*str(a)]", "str((a, b)).split()"),
    ],
)
def test_reading_the_text_of_a_value_is_refused(use):
    cell = run_cell(f"import pprint, re\ndef f(a, b):\n    return {use}\n", f"<{use}>")
    assert_refused(cell["f"], "needs the characters of a text", use)


@pytest.mark.parametrize("spec", ["{a / 2:8}", "{a / 2:.3}", "{a:<05}"])
def test_a_format_that_printf_means_otherwise_is_refused(spec):
    assert_refused(run_cell(f"def f(a, b):\n    print(f'{spec}')\n", f"<{spec}>")["f"], "cannot format", "print(")
