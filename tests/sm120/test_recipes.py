"""`cute-build --run` on the kernels of sm_120a."""

import pytest

from cute_py.cli import main

SIZES = {"gemm": "m=40 n=72 k=40", "blockscaled_gemm": "m=40 n=72 k=96", "gemv": "x=nvfp4 n=40 k=96"}


@pytest.mark.parametrize("kernel", SIZES)
def test_builds_and_runs(kernel, backend, tmp_path, capsys):
    defines = [word for size in SIZES[kernel].split() for word in ("-D", size)]
    assert main([kernel, "--arch", "sm_120a", "--backend", backend, *defines, "--run", "-o", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert "matches the reference" in printed and "0 bytes spilled, 0 of stack" in printed
