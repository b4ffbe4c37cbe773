"""`cute-sim` and its pytest plugin, run as a user runs them, on the scripts in scripts/."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "scripts"


def needs(*packages):
    missing = [package for package in packages if importlib.util.find_spec(package) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


@pytest.fixture
def python(tmp_path):
    paths = os.pathsep.join(filter(None, [str(SCRIPTS.parents[2]), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "TRITON_CACHE_DIR": str(tmp_path / "triton"), "PYTHONPATH": paths}

    def run(*words, **variables):
        command = [sys.executable, "-m", *map(str, words)]
        return subprocess.run(command, cwd=tmp_path, env=environment | variables, capture_output=True, text=True)

    return run


def line_of(script, comment):
    (number,) = (at for at, line in enumerate(script.read_text().splitlines(), 1) if line.endswith(f"# {comment}"))
    return number


def lines_in(finding):
    return [source["line"] for source in finding["sources"]]


@pytest.mark.slow
@needs("torch", "triton")
@pytest.mark.parametrize("capability", [80, 90, 100])
def test_triton_and_gluon_kernels_give_right_results(python, tmp_path, capability):
    done = python("cute_sim", "--arch", f"sm_{capability}", SCRIPTS / "triton_right.py")
    assert (done.returncode, done.stdout) == (0, f"right on {capability}\n"), done.stderr
    assert "0 errors" in done.stderr and "in 6 launches of 4 kernels" in done.stderr
    assert not list(tmp_path.rglob("*.autotune.json"))


@pytest.mark.slow
@needs("torch", "triton")
def test_each_fault_of_a_triton_script_is_listed_once_at_its_line(python):
    script = SCRIPTS / "triton_wrong.py"
    done = python("cute_sim", "--json", "--keep-going", "--every-config", script)
    overrun, race, configured, early = json.loads(done.stdout)["findings"]
    assert done.returncode == 1
    assert (overrun["kind"], lines_in(overrun)) == ("out-of-bounds", [line_of(script, "overrun")])
    assert "`result`[100]" in overrun["message"]
    assert overrun["launched_at"] == f"triton_wrong.py:{line_of(script, 'first launch')}"
    assert (race["kind"], race["kernel"], race["launches"]) == ("race", "total", 2)
    assert lines_in(race) == [line_of(script, "no atomic")]
    assert lines_in(configured) == [line_of(script, "second configuration")]
    assert (early["kind"], lines_in(early)[0], early["launches"]) == ("race", line_of(script, "too early"), 1)


@pytest.mark.slow
@needs("torch", "cutlass")
def test_a_cutedsl_script_runs_and_its_faults_are_found(python, tmp_path):
    (tmp_path / "tvm_ffi").mkdir()  # as beside NVIDIA's tutorials
    script = SCRIPTS / "cutedsl_kernels.py"
    done = python("cute_sim", "--json", "--keep-going", shutil.copy(script, tmp_path))
    race, hang = json.loads(done.stdout)["findings"]
    assert done.returncode == 1 and "right\n" in done.stderr
    assert (race["kernel"], lines_in(race)) == ("shift", [line_of(script, "write"), line_of(script, "read")])
    assert "`values`[1]" in race["message"]
    assert (hang["kind"], lines_in(hang)) == ("deadlock", [line_of(script, "hang")])
    assert "1024 of 1040 bytes" in hang["message"]


@pytest.mark.slow
@needs("torch")
def test_torch_has_a_gpu(python):
    done = python("cute_sim", "--arch", "9.0", SCRIPTS / "torch_devices.py")
    assert done.returncode == 0 and "1 launch of 1 kernel" in done.stderr, done.stderr
    assert "`torch.compile` was turned off" in done.stderr


OURS = """\
import sys
import numpy as np
import ctm_py as ctm
import cute_py as cute

@ctm.kernel(block=64)
def shift(values: cute.TensorMut):
    value = values[ctm.thread.index_1d() + 1]
    values[ctm.thread.index_1d()] = value{comment}

print(sys.argv[1:], ctm.placement().target)
try:
    shift.launch(np.zeros(65, np.float32), grid=1, device="gpu")
except Exception:
    print("swallowed")
"""


@pytest.mark.slow
def test_a_race_in_a_cute_py_script_fails_the_run_until_it_is_silenced(python, tmp_path):
    (tmp_path / "ours.py").write_text(OURS.format(comment=""))
    done = python("cute_sim", "--arch", "sm_90a", "ours.py", "--seed", "x")
    assert (done.returncode, done.stdout) == (1, "['--seed', 'x'] sm_90a\nswallowed\n")
    assert done.stderr.startswith("race: ours.py:9: ") and "launched at ours.py:13" in done.stderr
    (tmp_path / "ours.py").write_text(OURS.format(comment="  # cute-sim: ignore[race]"))
    done = python("cute_sim", "ours.py")
    assert (done.returncode, done.stdout) == (0, "[] sm_120a\n") and "1 ignored" in done.stderr


def test_a_warning_is_one_line_and_an_error_when_strict(python):
    lenient, strict = (python("cute_sim", *words, SCRIPTS / "by_hand.py") for words in ([], ["--strict"]))
    warning, total = lenient.stderr.splitlines()
    assert lenient.returncode == 0 and total == "cute-sim: 0 errors, 1 warning in 1 launch of 1 kernel."
    assert warning.startswith("warning: PTX line") and warning.endswith("[repeated-tma-store]")
    assert strict.returncode == 1 and strict.stderr.startswith("race: ") and "Traceback" not in strict.stderr


def test_a_rule_is_silenced_and_a_needless_ignore_is_pointed_out(python):
    done = python("cute_sim", "--strict", "--ignore", "repeated-tma-store", "--ignore", "rase", SCRIPTS / "by_hand.py")
    assert done.returncode == 0 and "--ignore rase matched nothing" in done.stderr and "1 ignored" in done.stderr


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["missing.py"], 2, "there is no file 'missing.py'"),
        (["--arch", "gfx942", "exits.py"], 2, "Choose one of sm_75"),
        (["--max-steps", "0", "exits.py"], 2, "not a positive integer"),
        (["kernel.ptx"], 2, "is no Python script"),
        (["exits.py"], 7, "no kernel was launched"),
        (["-m", "exits"], 7, "The script failed, with status 7"),
    ],
)
def test_other_failures_keep_their_cause(python, tmp_path, words, status, said):
    (tmp_path / "exits.py").write_text("raise SystemExit(7)")
    (tmp_path / "kernel.ptx").write_text(".version 8.0")
    done = python("cute_sim", *words)
    assert done.returncode == status and said in done.stderr and "Traceback" not in done.stderr


def test_a_version_that_breaks_its_adapter_is_named(python, tmp_path):
    (tmp_path / "triton.py").write_text("__version__ = '9.1.0'")
    (tmp_path / "script.py").write_text("import triton")
    done = python("cute_sim", "script.py")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "the adapter for Triton failed" in done.stderr and "this is Triton 9.1.0, and" in done.stderr


LAUNCHES = """\
import atexit, contextlib, io, multiprocessing, os, sys, threading
import numpy, cute_sim
PTX = ".entry k(.param .u64 p) { .reg .b32 %r; .reg .b64 %p; "
PTX += "ld.param.u64 %p, [p]; mov.u32 %r, %tid.x; st.u32 [%p], %r; ret; }"
def race(): cute_sim.run(PTX, "k", grid=1, block=2, args=[numpy.zeros(1, "i4")])
def swallow():
    with contextlib.suppress(Exception): race()
"""


@pytest.mark.parametrize(
    "ending",
    [
        "atexit.register(print, 'bye'); atexit.register(race)",
        "threading.Thread(target=lambda: threading.main_thread().join() or race()).start()",
        "race(); print('bye'); os._exit(0)",
        "race(); sys.stdout.close(); sys.stderr = io.StringIO()",
        "race(); sys.stdout = open('log', 'w'); os.dup2(sys.stdout.fileno(), 1)",
        "race(); raise GeneratorExit",
    ],
)
def test_the_report_comes_however_the_script_ends(python, tmp_path, ending):
    (tmp_path / "ends.py").write_text(LAUNCHES + ending)
    done = python("cute_sim", "--json", "--keep-going", "ends.py")
    assert done.returncode == 1 and [each["kind"] for each in json.loads(done.stdout)["findings"]] == ["race"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_an_error_in_a_forked_process_fails_the_run(python, tmp_path):
    (tmp_path / "forks.py").write_text(LAUNCHES + "multiprocessing.get_context('fork').Process(target=swallow).start()")
    done = python("cute_sim", "--json", "--keep-going", "forks.py")
    assert done.returncode == 1 and "in a forked process" in json.loads(done.stdout)["failures"][0]


def test_a_script_saved_on_windows_gets_all_its_arguments(python, tmp_path):
    (tmp_path / "größe 1.py").write_bytes(b"\xef\xbb\xbfimport sys\r\nprint(sys.argv[1:])\r\n")
    assert python("cute_sim", "größe 1.py", "--", "-h", "--json").stdout == "['--', '-h', '--json']\n"


@pytest.mark.slow
@needs("torch")
def test_cuda_graphs_fail_the_run_even_if_the_script_goes_on(python, tmp_path):
    (tmp_path / "graphs.py").write_text("import torch\ntry: torch.cuda.CUDAGraph()\nexcept Exception: pass")
    done = python("cute_sim", "graphs.py")
    assert done.returncode == 1 and "uses CUDA graphs" in done.stderr and "Not everything was checked" in done.stderr


@pytest.mark.slow
@needs("torch", "triton")
def test_tritons_cache_and_settings_do_not_change_a_report(python, tmp_path):
    for name in ("first.py", "second.py"):
        (tmp_path / name).write_text((SCRIPTS / "triton_wrong.py").read_text())
        done = python("cute_sim", name, TRITON_DISABLE_LINE_INFO="1")
        assert f"out-of-bounds: {name}:" in done.stderr
    done = python("cute_sim", name, TRITON_INTERPRET="1")
    assert done.returncode == 1 and "TRITON_INTERPRET is set" in done.stderr


@pytest.mark.parametrize(
    ("tests", "outcome"),
    [
        ("def test_caught(): swallow()\ndef test_next(): pass", "1 failed, 1 passed"),
        ("swallow()\ndef test_nothing(): pass", "1 error"),
    ],
)
def test_the_pytest_plugin_fails_on_an_error_that_was_caught(python, tmp_path, tests, outcome):
    (tmp_path / "test_it.py").write_text(LAUNCHES + tests)
    done = python("pytest", "-p", "cute_sim.pytest_plugin", "--cute-sim", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert outcome in done.stdout and "race: PTX line 1" in done.stdout, done.stdout + done.stderr


TESTS = """\
import runpy, pytest
def test_plain(): runpy.run_path({script!r})
@pytest.mark.cute_sim_ignore("repeated-tma-store")
def test_known(): runpy.run_path({script!r})
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "outcome"),
    [
        ([], "2 passed, 1 warning"),
        (["--cute-sim-strict"], "1 failed, 1 passed"),
        (["--cute-sim-strict", "--cute-sim-keep-going", "-n", "1"], "1 failed, 1 passed"),
    ],
)
def test_the_pytest_plugin_reports_in_the_test_that_launched(python, tmp_path, options, outcome):
    (tmp_path / "test_it.py").write_text(TESTS.format(script=str(SCRIPTS / "by_hand.py")))
    plugins = "-p", "cute_sim.pytest_plugin", "-p", "xdist.plugin"
    done = python("pytest", *plugins, "--cute-sim", *options, "test_it.py", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert outcome in done.stdout and "PTX line" in done.stdout, done.stdout + done.stderr
    assert "scheduler.py" not in done.stdout


@pytest.mark.slow
@needs("torch", "triton")
def test_a_dependent_launch_by_triton_is_checked_against_the_one_before(python):
    script = SCRIPTS / "triton_dependent.py"
    done = python("cute_sim", "--arch", "sm_90a", script)
    assert (done.returncode, done.stdout) == (1, "clean so far\n"), done.stderr
    assert f"triton_dependent.py:{line_of(script, 'early read')}" in done.stderr and "before its wait" in done.stderr
