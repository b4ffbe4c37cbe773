"""Kernels from notebooks, from a bare REPL, and from files that have changed."""

import ast
import dataclasses
import functools
import gc
import importlib.util
import inspect
import itertools
import math
import runpy
import subprocess
import sys

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute
import cute_py.kernels
from ctm_py.tracing import source
from ctm_py.tracing.calls import undecorated
from language.helpers import SMALL, assert_as_python, in_kernel, run_cell, traced


def without_source(text, **names):
    namespace = {"__name__": "__main__", **names}
    exec(compile(text, "<stdin>", "exec"), namespace)
    return namespace["f"]


def test_notebook_cell_sees_a_helper_that_a_later_cell_redefines(run):
    notebook = run_cell("def helper(x):\n    return x if x > 0 else 0\n", "<cell 1>")
    run_cell("def f(a, b):\n    for i in range(b):\n        a += helper(i - 2)\n    return a\n", "<cell 2>", notebook)
    assert_as_python(run, notebook["f"])
    run_cell("def helper(x):\n    return 7 if x > 0 else -1\n", "<cell 3>", notebook)
    assert_as_python(run, notebook["f"])


def magnitude(x):
    return x if x > 0 else -x


def test_function_without_source_calls_builtins_math_and_helpers(run):
    text = "f = lambda a, b: (max(a, b), round(math.sqrt(float(magnitude(a)))), np.minimum(a, 2), isinstance(3, int))"
    assert_as_python(run, without_source(text, math=math, np=np, magnitude=magnitude))


def test_function_without_source_calls_library_methods_that_branch(run):
    text = """
@ctm.kernel(block=32)
def f(x: cute.Tensor, out: cute.TensorMut):
    loads = cute.TmaPipeline(2, 32, x=(x.dtype, cute.operand_layout(x.dtype, (8, 32))))
    ctm.block.sync()
    with loads.fill() as stage:
        loads.load(x.local_tile((8, 32), (0, 0)), stage.x)
    out[ctm.thread.index()] = loads.wait().x[5, ctm.thread.index()]
    loads.release()
"""
    x, out = np.arange(256, dtype=np.float32).reshape(8, 32), np.zeros(32, np.float32)
    run(without_source(text, ctm=ctm, cute=cute), x, out, grid=1)
    np.testing.assert_array_equal(out, x[5])


def test_branch_without_source_is_refused_with_the_remedy():
    with pytest.raises(ctm.KernelError, match=r"(?s)<stdin>:2.*source is in a file or a notebook.*ctm\.where"):
        traced(without_source("def f(a, b):\n    if a > b:\n        return a\n    return b"))


def test_kernel_typed_into_the_interpreter():
    session = """
import numpy as np, ctm_py as ctm, cute_py as cute
@ctm.kernel(block=32)
def double(a: cute.Tensor, out: ctm.DisjointSlice):
    i = ctm.thread.index_1d()
    out[i] = 2 * a[min(i, a.size - 1)]

out = np.zeros(3, np.int32)
double.launch(np.arange(3, dtype=np.int32), out, grid=1)
print(out)
"""
    done = subprocess.run([sys.executable, "-i"], input=session, capture_output=True, text=True, check=True)
    assert "[0 2 4]" in done.stdout, done.stderr


def test_file_edited_after_import_is_not_traced_in_place_of_the_code(run, tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("def f(a, b):\n    return a + b\n")
    spec = importlib.util.spec_from_file_location("edited", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    path.write_text("def f(a, b):\n    return a - b - 1\n")
    np.testing.assert_array_equal(in_kernel(run, module.f, *SMALL)[0], SMALL.sum(0))


def test_reloaded_helper_whose_parameters_were_only_reordered_is_traced_anew(run, tmp_path, monkeypatch):
    path = tmp_path / "reordered.py"
    body = "    return a - b if a > b else 2 * b\n"
    path.write_text(f"def f(a, b):\n{body}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delitem(sys.modules, "reordered", raising=False)
    module = importlib.import_module("reordered")
    assert_as_python(run, module.f)
    path.write_text(f"def f(b, a):\n{body}\n")
    assert_as_python(run, importlib.reload(module).f)


@ctm.traced
@dataclasses.dataclass
class Interval:
    low: int
    high: int

    def __post_init__(self):
        if self.low > self.high:
            self.low, self.high = self.high, self.low

    @property
    def nearest_to_zero(self):
        return self.low if self.low > 0 else min(self.high, 0)

    @classmethod
    def around(cls, x):
        return cls(x, -x) if x else cls(0, 1)


def test_traced_code_branches_whoever_calls_it(run):
    traced_magnitude = ctm.traced(magnitude)
    text = "f = lambda a, b: (Interval(a, b).nearest_to_zero, Interval.around(a).high, *itertools.starmap(g, [(b,)]))"
    assert_as_python(run, without_source(text, Interval=Interval, itertools=itertools, g=traced_magnitude))
    assert_as_python(run, lambda a, b: (Interval(a, b).low, *itertools.starmap(traced_magnitude, [(a,), (b,)])))
    with pytest.raises(TypeError, match="a function or a class"):
        ctm.traced(functools.cache(magnitude))


def test_tracing_a_function_without_source_leaves_the_library_as_it_is():
    before = dict(vars(cute.TmaPipeline))
    traced(without_source("f = lambda a, b: max(a, b)"))
    assert dict(vars(cute.TmaPipeline)) == before


def test_what_a_traced_function_reads_is_never_stale(run, monkeypatch):
    cell = run_cell("K = 1\n@ctm.traced\ndef f(a, b):\n    return a * K + f.extra\nf.extra = 0\n", "<traced cell>")
    monkeypatch.setattr(cute.PingPong, "of_the_user", staticmethod(cell["f"]), raising=False)
    for change in ("", "K = 2", "f.extra = 5"):
        exec(change, cell)
        assert_as_python(run, cell["f"])
        assert_as_python(run, lambda a, b: cute.PingPong.of_the_user(a, b))


def library_functions():
    for name, module in [*sys.modules.items()]:
        if name.startswith(("cute_py.collective", "cute_py.pipeline", "cute_py.kernels.matmul")):
            classes = [item for item in vars(module).values() if isinstance(item, type)]
            for owner in (module, *classes):
                functions = (undecorated(item) for item in vars(owner).values() if inspect.isfunction(item))
                yield from (item for item in functions if item.__code__.co_filename == module.__file__)


def test_parsing_a_library_functions_own_lines_gives_the_tree_of_the_whole_file(monkeypatch):
    def trees():
        return [ast.dump(source.find_definition(function), include_attributes=True) for function in functions]

    functions = [function for function in library_functions() if function.__code__.co_name != "<lambda>"]
    assert sum(source._library_definition(function) is not None for function in functions) > 100
    quick = trees()
    monkeypatch.setattr(source, "LIBRARY_FILES", {})
    assert quick == trees()


def test_a_library_file_that_was_edited_after_import_is_not_trusted(tmp_path, monkeypatch):
    path = tmp_path / "edited.py"
    path.write_text("def f(a):\n    return a\n")
    function = runpy.run_path(str(path))["f"]
    function.__globals__["__file__"] = str(path)
    monkeypatch.setitem(source.LIBRARY_FILES, str(path), (path.stat().st_size, path.stat().st_mtime_ns))
    path.write_text("def f(a):\n    return -a\n")
    assert source.find_definition(function) is None


def test_a_build_leaves_the_garbage_collector_as_it_was(run_llvm):
    before = gc.get_threshold()
    assert_as_python(run_llvm, lambda a, b: a - 3 * b)
    with pytest.raises(ctm.KernelError):
        in_kernel(run_llvm, lambda a, b: [0][a], *SMALL)
    assert gc.get_threshold() == before
