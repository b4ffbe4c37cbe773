"""The process that holds NVIDIA's compiler, and the errors of the CUTLASS backend."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute
from cute_backends.cutlass_mlir import compiler, spelling, views
from cute_ir.instructions import Instruction

VECTOR = np.zeros(64, np.float32)
needs_extra = pytest.mark.cutlass


def build(value=1, arch="sm_90a"):
    @ctm.kernel(block=1)
    def constant(out: cute.TensorMut):
        out.zipped_divide(4).slice(1).store(ctm.Int32(value))

    return constant.compile(np.zeros(8, np.int32), arch=arch, backend="cutlass-mlir")


def run_python(script):
    prelude = "from cute_backends.cutlass_mlir import compiler\nimport os, sys\n"
    done = subprocess.run([sys.executable, "-c", prelude + script], capture_output=True, text=True, timeout=60)
    return done.stdout


def test_a_missing_extra_names_the_remedy(monkeypatch):
    monkeypatch.setattr(compiler, "connection", compiler.Connection())
    monkeypatch.setitem(sys.modules, "cutlass", None)
    with pytest.raises(ctm.KernelError, match=r"(?s)`cutlass` extra.*pip install 'cute-py\[cutlass\]'"):
        build()


def test_a_dropped_target_names_the_remedy():
    with pytest.raises(ctm.KernelError, match=r"(?s)sm_70.*llvm backend"):
        build(arch="sm_70")


@needs_extra
def test_the_parent_does_not_import_cutlass():
    build()
    assert "cutlass" not in sys.modules


@needs_extra
def test_a_dead_worker_is_replaced():
    build()
    process = compiler.connection.worker.process
    process.kill()
    process.wait()
    assert "4321" in build(4321).ptx


@needs_extra
def test_a_crash_is_a_short_error():
    @ctm.kernel(block=1)
    def broken(out: cute.TensorMut):
        out[0] = Instruction("mov", "mov.b32 $0, $7;", (ctm.Int32,))()

    with pytest.raises(ctm.KernelError, match="NVIDIA's compiler") as caught:
        broken.compile(VECTOR, arch="sm_90a", backend="cutlass-mlir")
    assert len(str(caught.value).splitlines()) == 3 and caught.value.source.file == __file__
    assert "4322" in build(4322).ptx


@needs_extra
def test_an_interrupt_leaves_no_answer_for_the_next_caller(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    build()
    monkeypatch.setattr(compiler.connection.worker, "receive", interrupt)
    with pytest.raises(KeyboardInterrupt):
        build(4323)
    assert "4324" in build(4324).ptx


@needs_extra
def test_threads_get_their_own_answers():
    values = range(5000, 5006)
    with ThreadPoolExecutor(3) as pool:
        assert all(str(value) in built.ptx for value, built in zip(values, pool.map(build, values), strict=True))


@needs_extra
def test_a_forked_child_has_its_own_worker():
    script = """
def ask(extent):
    return compiler.result_type("cute.get_shape", f'!cute.layout<"{extent}:1">'), compiler.connection.worker.process.pid
_, worker = ask(2)
compiler.connection.lock.acquire()  # as if another thread were compiling
if os.fork() == 0:
    kind, pid = ask(3)
    print(kind, pid != worker)
    sys.exit()
compiler.connection.lock.release()
os.wait()
kind, pid = ask(4)
print(kind, pid == worker)
"""
    assert run_python(script).splitlines() == ['!cute.shape<"3"> True', '!cute.shape<"4"> True']


@needs_extra
def test_the_worker_dies_with_its_parent():
    script = f"""
compiler.result_type("cute.get_shape", '!cute.layout<"2:1">')
print(compiler.connection.worker.process.pid, flush=True)
os.kill(os.getpid(), {signal.SIGKILL.value})
"""
    status, deadline = Path(f"/proc/{int(run_python(script))}/stat"), time.monotonic() + 10

    def is_running():
        try:
            return status.read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    while is_running() and time.monotonic() < deadline:
        os.sched_yield()
    assert not is_running()


@needs_extra
@pytest.mark.parametrize("backend", ["cutlass-mlir"])
@pytest.mark.parametrize("device", ["sim"])
@pytest.mark.parametrize(
    "change",
    [
        lambda kind: None,
        lambda kind: kind.replace("(1,4)", "(1,8)"),
        lambda kind: kind.replace("align<16>", "align<8>"),
    ],
)
def test_our_layout_stands_where_the_compiler_infers_another(run, monkeypatch, change):
    monkeypatch.setattr(views, "result_type", lambda *request: change(compiler.result_type(*request)))

    @ctm.kernel(block=1)
    def second(out: cute.TensorMut):
        out.zipped_divide(4).slice(1).store(7)

    out = np.zeros(12, np.int32)
    run(second, out, grid=1)
    compiled = second.compile(out, **run.options())
    assert out.tolist() == [0] * 4 + [7] * 4 + [0] * 4
    assert "cute.zipped_divide" not in compiled.mlir and "st.global.v4" in compiled.ptx and not compiled.warnings


@needs_extra
def test_refused_cute_ops_are_lowered_with_a_warning(monkeypatch):
    monkeypatch.setitem(spelling._SPACES, spelling.Space.GLOBAL, "nowhere")
    built = build(4325)
    assert "4325" in built.ptx and "cute.make_view" not in built.mlir
    assert len(built.warnings) == 1 and "without `cute` ops" in built.warnings[0] and __file__ in built.warnings[0]
