import os
import runpy
import subprocess
import sys

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute
from cute_sim import SimulationError

MESSAGE = 'a "b" \\ ??/ */ %s\nnext 😀 \0 \ud800 end'
PROGRAM = f"""
import ctm_py as ctm, cute_py as cute
@ctm.kernel(block=1)
def größe(x: cute.TensorMut, n: ctm.Int32):
    ctm.launch_with(grid=1)
    assert n != 7, {MESSAGE!a}
    assert n != 8, f"n is {{n}}"
    x[n] = 1
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize("name", ['q"u\\o\nte */ é.py', os.fsdecode(b"caf\xe9.py")])
def test_any_path_builds_and_is_quoted_in_reports(tmp_path, backend, name):
    path = tmp_path / name.replace("/", "") / name.replace("/", "")
    path.parent.mkdir()
    path.write_text(PROGRAM, encoding="utf-8")
    kernel, x = runpy.run_path(str(path))["größe"], np.zeros(4, np.float32)
    with pytest.raises(SimulationError, match=r"\.py:8: .*\n +x\[n\] = 1") as caught:
        kernel.launch(x, 99, backend=backend)
    str(caught.value).encode()
    with pytest.raises(SimulationError, match=r"(?s)😀 \\x00 \\ud800 end` at .*\.py:6.*assert n != 7"):
        kernel.launch(x, 7, backend=backend)
    kernel.compile(x, 1, backend=backend).save(tmp_path / "out", ["ir", "ptx", "cubin", "header"])
    ctm.load(tmp_path / "out").launch(x, 1)
    assert x[1] == 1


def test_namesakes_in_two_folders_are_told_apart(tmp_path, backend):
    helpers = []
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "util.py").write_text(f"def put(x, i):\n    x[i] = 1  # in {folder}\n")
        helpers.append(runpy.run_path(str(tmp_path / folder / "util.py"))["put"])
    first, second = helpers

    @ctm.kernel(block=1)
    def both(x: cute.TensorMut, i: ctm.Int32, j: ctm.Int32):
        first(x, i)
        second(x, j)

    for places, folder in (((99, 0), "a"), ((0, 99), "b")):
        with pytest.raises(SimulationError, match=f"# in {folder}"):
            both.launch(np.zeros(4), *places, grid=1, backend=backend)


def test_bundles_are_reproducible(tmp_path, backend):
    forms = f"ir,ptx,cubin,header,{'ll' if backend == 'llvm' else 'mlir'}"
    options = ["--arch", "sm_90a", "--backend", backend, "--emit", forms]
    jobs = [["mine.py:größe", "-D", "n=1", *options], ["softmax", *options]]
    built = []
    for seed in ("1", "22"):
        folder = tmp_path / seed
        folder.mkdir()
        (folder / "mine.py").write_text(PROGRAM, encoding="utf-8")
        script = f"from cute_py.cli import main; assert not any(map(main, {jobs!a}))"
        environment = {**os.environ, "PYTHONHASHSEED": seed, "CUTE_PY_CACHE_MB": "0", "CUTE_PY_CACHE_DIR": str(folder)}
        subprocess.run([sys.executable, "-c", script], cwd=folder, env=environment, check=True)
        built.append({file.name: file.read_bytes() for file in (folder / "build").iterdir()})
    assert len(built[0]) == 12 and built[0] == built[1]
    for place in (tmp_path, os.path.dirname(os.path.dirname(ctm.__file__)) + "/", sys.prefix + "/"):
        assert not any(os.fsencode(place) in content for content in built[0].values())
