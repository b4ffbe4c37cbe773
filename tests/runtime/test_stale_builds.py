"""A launch computes with today's value of a constant, however the kernel reaches it."""

import dataclasses
import math
import os
import subprocess
import sys
import warnings

import constant_ways
import numpy as np
import pytest
from constant_ways import COMPARED, TRACED_AGAIN, program

import ctm_py as ctm
import cute_py as cute
from ctm_py.runtime.cache import builds, retraces
from ctm_py.runtime.cache.ir_digest import ir_digest
from ctm_py.runtime.cache.reads import Reads
from cute_ir import Target
from cute_ir.ir.core import walk
from cute_py import kernels

WAYS = COMPARED | TRACED_AGAIN


@pytest.fixture
def traces(monkeypatch):
    modules, trace = [], ctm.Kernel._trace
    monkeypatch.setattr(ctm.Kernel, "_trace", lambda *arguments: modules.append(trace(*arguments)) or modules[-1])
    return modules


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One for all, so that all share two builds."""
    return tmp_path_factory.mktemp("ways")


def result(kernel, *arguments):
    out = np.zeros(1, np.float32)
    kernel.launch(out, *arguments, grid=1)
    return out[0]


@pytest.mark.parametrize("name", WAYS)
def test_a_change_between_launches_is_seen(name, folder, traces, monkeypatch):
    module = program(WAYS[name], folder, lambda *given: monkeypatch.setattr(*given, raising=False))
    assert [result(module.fill), result(module.fill)] == [2, 2]
    assert len(traces) == (1 if name in COMPARED else 2), module.fill.__reads__().unknown
    exec(WAYS[name].change, vars(module))
    assert result(module.fill) == 3


EVERY_WAY = """
import pathlib, sys
import numpy as np
from constant_ways import COMPARED, TRACED_AGAIN, program
for way in (COMPARED | TRACED_AGAIN).values():
    module, out = program(way, pathlib.Path(sys.argv[1]), setattr), np.zeros(1, np.float32)
    exec(way.change if sys.argv[2] == "changed" else "", vars(module))
    module.fill.launch(out, grid=1)
    print(int(out[0]))
"""


def test_a_change_between_processes_is_seen(tmp_path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([os.path.dirname(constant_ways.__file__), *sys.path])}
    for state, wanted in (("first", "2"), ("changed", "3")):
        command = [sys.executable, "-B", "-c", EVERY_WAY, tmp_path, state]
        printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
        assert dict(zip(WAYS, printed.split(), strict=True)) == dict.fromkeys(WAYS, wanted)


@ctm.kernel(block=1)
def first_item(out: cute.TensorMut, items: ctm.Const):
    out[0] = items[0] + (items is DEFAULT_ITEMS)


DEFAULT_ITEMS = [5]


def test_a_constant_argument_is_compared_by_value_and_by_what_it_aliases(traces):
    items = [2]
    assert [result(first_item, items), result(first_item, [2]), len(traces)] == [2, 2, 1]
    items[0] = 3
    assert [result(first_item, given) for given in (items, [5], DEFAULT_ITEMS, [5])] == [3, 5, 6, 5]


def test_a_trace_that_counts_runs_each_time_and_one_that_memoises_settles(traces):
    count, memo = [0], {}

    @ctm.kernel(block=1)
    def counts(out: cute.TensorMut):
        count[0] += 1
        out[0] = count[0]

    @ctm.kernel(block=1)
    def memoises(out: cute.TensorMut):
        out[0] = memo.setdefault("a", 7)

    assert [result(counts) for _ in range(3)] == [1, 2, 3]
    traces.clear()
    assert [result(memoises) for _ in range(4)] == [7] * 4 and len(traces) == 2


def test_a_kernels_own_defaults_shape_and_parameter_classes_are_watched():
    block = [1]

    class Scaled:
        writable, scale = True, 1

        @classmethod
        def __from_view__(cls, view):
            return cute.TensorMut.__from_view__(view), cls.scale

    @ctm.kernel(block=block)
    def fill(out: Scaled, value: ctm.Const = 2):
        if ctm.thread.index_1d() == 0:
            out[0][0] = value * out[1] * ctm.block.size()

    results = [result(fill)]
    fill.function.__defaults__ = (3,)
    results.append(result(fill))
    block[0] = 2
    results.append(result(fill))
    Scaled.scale = 5
    assert [*results, result(fill)] == [2, 3, 6, 30]


def test_the_type_of_a_result_follows_what_the_function_reads(monkeypatch):
    def function(x):
        return x.to(ctm.Float16 if os.getenv("NARROW") else ctm.Float64)

    assert ctm.result_type(function, ctm.Float32) is ctm.Float64
    monkeypatch.setenv("NARROW", "1")
    assert ctm.result_type(function, ctm.Float32) is ctm.Float16


def reading_the_environment():
    @ctm.kernel(block=1)
    def fill(out: cute.TensorMut):
        out[0] = len(os.getenv("UNSET_VARIABLE", "ab"))

    return fill


def test_a_second_trace_of_the_same_ir_gives_the_same_compiled_kernel(traces):
    fill, out = reading_the_environment(), np.zeros(1, np.float32)
    assert fill.compile(out) is fill.compile(out) and len(traces) == 2


def test_one_warning_names_the_cause_once_tracing_has_taken_long(monkeypatch):
    fill = reading_the_environment()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for seconds in (math.inf, 0):
            assert not caught
            monkeypatch.setattr(retraces, "_MOST_SIMULATED_SECONDS", seconds)
            monkeypatch.setattr(retraces, "_MOST_SIMULATED_SHARE", 0)
            assert [result(fill) for _ in range(3)] == [2] * 3
    (warning,) = caught
    assert "fill is traced again" in str(warning.message) and "`os.getenv`" in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.parametrize("package", [ctm, cute, kernels, ctm.math, ctm.warp, ctm.thread], ids=lambda p: p.__name__)
def test_naming_the_library_never_costs_a_trace(package):
    members = {name: item for name, item in vars(package).items() if name[0] != "_" and callable(item)}
    public = {name: members[name] for name in getattr(package, "__all__", members) if name in members}
    unknown = {name for name, item in public.items() if Reads([item]).unknown and "typing" not in repr(type(item))}
    assert unknown <= {"external_function", "load"}


def test_a_library_call_is_loaded_without_a_trace_unless_it_holds_a_users_function(traces, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_PY_CACHE_DIR", str(tmp_path))
    a = np.ones((128, 128), np.float16)

    def built():
        for kernel in ctm.kernels_of(kernels.gemm, a, a, kernels.gelu), ctm.kernels_of(kernels.softmax, a):
            yield kernel[0].manifest, kernel[0].ptx
        yield ctm.kernels_of(kernels.elementwise, lambda x: -x, a)[0].ptx

    # A kernel that remembers nothing is as in a new process.
    specialise = ctm.Kernel._specialise
    monkeypatch.setattr(ctm.Kernel, "_specialise", lambda k, *rest: specialise(ctm.Kernel(k.function, k._shape), *rest))
    first = list(built())
    assert len(traces) == 3 and list(built()) == first and len(traces) == 4


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (ctm.math.fast, "exp", lambda x: x),
        (kernels.pointwise.call, "THREADS", 128),
        (ctm.Scalar, "__neg__", lambda x: x),
    ],
)
def test_a_patched_library_shares_no_call_with_an_unpatched_one(owner, name, value, monkeypatch):
    unpatched = builds.call_key("llvm", "a call")
    with monkeypatch.context() as patches:
        patches.setattr(owner, name, value)
        assert builds.call_key("llvm", "a call") != unpatched
    assert unpatched and builds.call_key("llvm", "a call") == unpatched


def test_no_call_is_shared_once_a_file_of_the_library_is_edited(tmp_path, monkeypatch):
    (file := tmp_path / "kernel.py").write_text("2")
    monkeypatch.setattr(builds, "_STAMPS", [builds._stamp(str(file))])
    assert builds.call_key("llvm", "a call")
    file.write_text("33")
    assert builds.call_key("llvm", "a call") is None


def test_values_with_more_paths_than_can_be_compared_are_given_up_on():
    pair = 0
    for _ in range(60):
        pair = pair, pair
    assert "too many" in Reads([pair]).unknown


EXTERNAL = ".version 8.0\n.visible .func (.param .b32 r) f() { st.param.b32 [r], %d; ret; }"
NEIGHBOURS = {
    "zeros": (lambda: ctm.Float32(0.0), lambda: ctm.Float32(-0.0)),
    "NaNs": (lambda: ctm.Float32(math.nan), lambda: ctm.Float32(-math.nan)),
    "inline PTX": [lambda n=n: ctm.inline_ptx(f"mov.b32 $0, {n};", returns=ctm.Float32) for n in (1, 2)],
    "purity": [lambda p=p: ctm.inline_ptx("mov.b32 $0, 1;", returns=ctm.Float32, pure=p) for p in (True, False)],
    "external code": [ctm.external_function("f", EXTERNAL % n, returns=ctm.Float32) for n in (1, 2)],
    "grid": [lambda n=n: ctm.launch_with(grid=n) or 0 for n in (1, 2)],
    "resident blocks": [lambda n=n: ctm.launch_with(min_resident_blocks=n) or 0 for n in (1, 2)],
    "requirement": [lambda n=n: ctm.require(ctm.multiprocessors() > n, "") or 0 for n in (1, 2)],
    "shared memory": [lambda n=n: cute.shared_tensor(ctm.Float32, n)[0] for n in (4, 8)],
}


@ctm.kernel(block=1)
def stores(out: cute.TensorMut, value: ctm.Const):
    out[0] = value()


def module_of(value):
    return stores._trace(stores.signature.bind((np.zeros(1, np.float32), value), {}), None, Target(90, "a"), False)


@pytest.mark.parametrize("pair", NEIGHBOURS.values(), ids=NEIGHBOURS)
def test_the_digest_is_repeatable_and_misses_nothing(pair):
    first, second, again = (ir_digest(module_of(value)) for value in (*pair, pair[0]))
    assert first and second and first == again != second


def test_an_attribute_of_an_unknown_kind_has_no_digest():
    module = module_of(lambda: 1)
    next(walk(module.body)).attrs["note"] = dataclasses.make_dataclass("Note", [])()
    assert ir_digest(module) is None
