import importlib
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="GPUs need Linux")
def test_a_step_that_fails_or_hangs_does_not_stop_the_rest(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    report = importlib.import_module("benchmarks.card_report")
    commands = {"hang": ["sleep", "60"], "trap": ["false"], "fine": ["echo", "measured"]}
    outcomes = [line.partition(",")[0] for line in report.run_steps(commands, tmp_path, 1).splitlines()]
    assert outcomes == ["hang: timed out", "trap: failed with status 1", "fine: passed"]
    assert (tmp_path / "fine.txt").read_text() == "measured\n"
    assert list(report.steps(tmp_path, ["tests", "gemm"])) == ["commit", "doctor", "tests", "gemm"]
