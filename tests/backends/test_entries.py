"""What every backend owes the runtime and the simulator: the entry, its directives, and lines of Python."""

import inspect
import re

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute
from cute_ir.instructions import Instruction

pytestmark = pytest.mark.parametrize("backend", ["llvm", pytest.param("cutlass-mlir", marks=pytest.mark.cutlass)])

VECTOR = np.zeros(64, np.float32)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


@ctm.kernel(block=256)
def add(a: cute.Tensor, b: cute.Tensor, c: cute.TensorMut, width: ctm.Const = 4):
    tid = ctm.thread.index_1d()
    t_a = a.zipped_divide(width).slice(tid)
    t_b = b.zipped_divide(width).slice(tid)
    t_c = c.zipped_divide(width).slice(tid)
    if t_a.is_full():
        t_c.store(t_a.load() + t_b.load())
    else:
        for k in range(t_a.base(), a.size):
            c[k] = a[k] + b[k]


@pytest.mark.parametrize(("dtype", "size", "width"), [(np.float32, 1003, 4), (np.float16, 2005, 8)])
def test_add(run, dtype, size, width):
    a, b, c = np.random.default_rng(0).normal(size=(3, 2048)).astype(dtype)[:, :size]
    run(add, a, b, c, width, grid=1)
    assert c.tobytes() == (a + b).tobytes()


@pytest.mark.parametrize("arch", ["sm_75", "sm_90a", "sm_100a", "sm_100f", "sm_110a", "sm_120a"])
def test_targets(backend, arch):
    compiled = add.compile(VECTOR, VECTOR, VECTOR, arch=arch, backend=backend)
    assert f".target {arch}" in compiled.ptx and compiled.cubin.startswith(b"\x7fELF")
    assert compiled.resources.registers > 0 and compiled.resources.stack_bytes == 0
    if backend == "cutlass-mlir":
        assert compiled.mlir.count("cute.zipped_divide") == compiled.mlir.count("cute.slice") == 3


def test_lines_name_the_python_source(backend):
    ptx = add.compile(VECTOR, VECTOR, VECTOR, arch="sm_120a", backend=backend).ptx
    file, line = re.findall(r"\.loc\s+(\d+) (\d+)", ptx[: ptx.index("st.global.v4")])[-1]
    assert int(line) == line_of(add.function, "t_c.store")
    assert re.search(rf'\.file\s+{file} "test_entries\.py"', ptx)


def test_directives(backend):
    @ctm.kernel(block=(64, 2), cluster=2, min_resident_blocks=3)
    def shaped(out: cute.TensorMut):
        out[0] = 1

    ptx = shaped.compile(VECTOR, arch="sm_90a", backend=backend).ptx
    for directive in (".entry shaped_kernel(", ".reqntid 64, 2, 1", ".minnctapersm 3", ".reqnctapercluster 2, 1, 1"):
        assert directive in ptx


def test_scalar_parameters(run):
    @ctm.kernel(block=1)
    def echo(a: ctm.Int8, b: ctm.Float16, out: cute.TensorMut, c: ctm.Bool, d: ctm.Uint64, e: ctm.BFloat16):
        for index, value in enumerate((a, b, c, d, e)):
            out[index] = value

    out = np.zeros(5)
    run(echo, -3, 1.5, out, True, 1 << 40, -2.5, grid=1)
    assert out.tolist() == [-3, 1.5, 1, 1 << 40, -2.5]


def test_shared_memory_is_where_the_manifest_says(run):
    @ctm.kernel(block=1)
    def addresses(out: cute.TensorMut):
        small = ctm.allocate_shared(ctm.Int8, 3, 1, "small")
        large = ctm.allocate_shared(ctm.Float32, 100, 1024, "large")
        out[0], out[1] = large.address(), small.address()

    out = np.zeros(2, np.int64)
    run(addresses, out, grid=1)
    assert out[0] % 1024 == 0 and out[1] - out[0] == 400


@pytest.mark.parametrize("unroll", [1, 3])
def test_unroll(backend, unroll):
    @ctm.kernel(block=1)
    def fill(out: cute.TensorMut):
        for k in ctm.runtime_range(60, unroll=unroll):
            if k % 7 != 2:
                ctm.block.sync()
            out[k] = k

    ptx = fill.compile(VECTOR, arch="sm_90a", backend=backend).ptx
    assert ptx.count("st.global") == unroll and '.pragma "nounroll"' in ptx


def test_checked_indices_leave_no_loop_that_cannot_be_unrolled(backend, capfd):
    @ctm.kernel(block=1)
    def gather(places: cute.Tensor, out: cute.TensorMut):
        for k in ctm.runtime_range(places[0], unroll=4):
            out[places[k]] = places[out[k]]

    ptx = gather.compile(*np.zeros((2, 64), np.int32), arch="sm_90a", backend=backend, debug=True).ptx
    assert '.pragma "nounroll"' in ptx and not capfd.readouterr().err


def test_a_barrier_is_not_copied_into_the_branches_around_it(backend):
    @ctm.kernel(block=64)
    def exchange(out: cute.TensorMut):
        first = ctm.thread.index() == 0
        if first:
            out[0] = 1
        ctm.block.sync()
        if first:
            out[1] = 2
        else:
            ctm.fence.async_shared()
        ctm.block.sync()

    assert exchange.compile(VECTOR, arch="sm_90a", backend=backend).ptx.count("bar.sync") == 2


def test_a_kernel_that_never_ends_compiles(backend):
    @ctm.kernel(block=1)
    def spin(out: cute.TensorMut):
        while True:
            ctm.block.sync()

    assert "bar.sync" in spin.compile(VECTOR, arch="sm_90a", backend=backend).ptx


def test_bad_inline_ptx_is_refused_at_its_line(backend):
    @ctm.kernel(block=1)
    def broken(out: cute.TensorMut):
        out[1] = 2
        out[0] = Instruction("nonsense", "nonsense.b32 $0;", (ctm.Int32,))()

    with pytest.raises(ctm.KernelError, match="nonsense") as caught:
        broken.compile(VECTOR, arch="sm_90a", backend=backend)
    assert caught.value.source == (__file__, line_of(broken.function, "nonsense"))
