"""`python -m benchmarks.card_report`: tests and times everything on this machine's GPU, and zips what it found.

Each step is a process of its own under a time limit, so a kernel that traps or hangs costs only its own step.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import ctm_py as ctm

from . import SUITES

ROOT = Path(__file__).parents[1]
_TIMED_OUT = 124


def steps(folder: Path, chosen: Sequence[str]) -> dict[str, list[str]]:
    python = sys.executable, "-m"
    tests = [*python, "pytest", "-q", "-m", "gpu", "-n", "auto", "--maxprocesses=12", f"--evidence={folder}/evidence"]
    known = {"tests": tests} | {
        suite: [*python, "benchmarks", suite, f"--json={folder}/{suite}.json"] for suite in SUITES
    }
    about = {"commit": ["git", "describe", "--always", "--dirty"], "doctor": [*python, "cute_py.cli", "--doctor"]}
    return about | {name: known[name] for name in chosen or known}


def run_steps(commands: Mapping[str, Sequence[str]], folder: Path, limit: float) -> str:
    """Leaves each step's output in `folder`, and returns a line on each."""
    lines = []
    for name, command in commands.items():
        start = time.monotonic()
        with (folder / f"{name}.txt").open("w") as log:  # `timeout` also ends the processes that a step started
            status = subprocess.run(
                ["timeout", "-k5", str(limit), *command], cwd=ROOT, stdout=log, stderr=log
            ).returncode
        outcome = {0: "passed", _TIMED_OUT: "timed out"}.get(status, f"failed with status {status}")
        lines.append(f"{name}: {outcome}, in {time.monotonic() - start:.0f} s")
        print(lines[-1], flush=True)
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.card_report", description=__doc__)
    parser.add_argument(
        "steps", nargs="*", metavar="STEP", help=f"tests, or some of {', '.join(SUITES)} (default: all)"
    )
    parser.add_argument("-o", "--output", type=Path, default=Path("build/card-report.zip"), metavar="FILE")
    parser.add_argument("--limit", type=float, default=1200, metavar="SECONDS", help="for each step")
    options = parser.parse_args()
    if unknown := set(options.steps) - {"tests", *SUITES}:
        parser.error(f"unknown step {min(unknown)!r}")
    if ctm.gpu_target() is None:
        raise SystemExit("This machine has no NVIDIA GPU to report on. `cute-build --doctor` says why.")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(options.output, "w", zipfile.ZIP_DEFLATED) as report:
        folder = Path(name)
        try:
            report.writestr("summary.txt", run_steps(steps(folder, options.steps), folder, options.limit))
        finally:  # an interrupted run keeps what it found
            for file in sorted(folder.rglob("*.*")):
                report.write(file, file.relative_to(folder))
    print(f"Wrote {options.output}. Its logs show this machine's paths, so read them before you send it.")


if __name__ == "__main__":
    main()
