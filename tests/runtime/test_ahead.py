"""A program that has built ahead of time never compiles."""

import threading
import types

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute
from ctm_py.runtime.backends import find_backend


@pytest.fixture
def fill(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_PY_CACHE_DIR", str(tmp_path))

    @ctm.kernel(block=1)
    def fill(out: cute.TensorMut, value: ctm.Const[int]):
        out[0] = value

    return fill


def test_each_kernel_is_built_once_and_none_runs(fill):
    out = np.zeros(40, np.int32)
    built = ctm.prebuild(lambda size: fill.launch(out[:size], 1 + size % 3, grid=1), range(2, 40))
    assert len(built) == 3 and not out.any()
    with ctm.forbid_builds():
        fill.launch(out, 3, grid=1)
        assert out[0] == 3
        with pytest.raises(ctm.KernelError, match="would have to be built"):
            fill.launch(out, 4, grid=1)
    fill.launch(out, 4, grid=1)
    assert out[0] == 4


def test_the_cases_run_on_request(fill):
    out = np.zeros(3, np.int32)
    ctm.prebuild(lambda place: fill.launch(out[place:], 7, grid=1), iter(range(3)), run=True)
    assert out.tolist() == [7] * 3 and ctm.prebuild(print, []) == []


def test_builds_overlap_in_time(fill, monkeypatch):
    backend, both = type(find_backend("llvm")), threading.Barrier(2, timeout=60)
    compile_alone = backend.compile
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr(backend, "compile", lambda *given: (both.wait(), compile_alone(*given))[1])
    assert len(ctm.prebuild(lambda value: fill.launch(np.zeros(1, np.int32), value, grid=1), (5, 6))) == 2


def test_a_kernel_that_is_refused_stops_it(fill):
    with pytest.raises(ctm.KernelError):
        ctm.prebuild(lambda value: fill.launch(np.zeros(1, np.int32), value, grid=1), [1, "one"])


def test_a_case_may_change_what_the_kernel_reads(fill):
    settings, out = types.SimpleNamespace(), np.zeros(1, np.int32)

    @ctm.kernel(block=1)
    def configured(out: cute.TensorMut):
        out[0] = settings.value

    def case(value):
        settings.value = value
        configured.launch(out, grid=1)
        return out[0]

    assert len(ctm.prebuild(case, [1, 2, 1, 3])) == 3
    with ctm.forbid_builds():
        assert [*map(case, [1, 2, 3])] == [1, 2, 3]


def test_no_winner_is_chosen_among_those_that_happen_to_be_built(fill):
    out, tuned = np.zeros(1, np.int32), ctm.autotune(value=[1, 2])(fill)
    fill.launch(out, 2, grid=1)
    with ctm.forbid_builds(), pytest.raises(ctm.KernelError, match="would have to be built"):
        tuned.launch(out, grid=1)
    assert tuned.tune(out, grid=1).best == {"value": 1}
