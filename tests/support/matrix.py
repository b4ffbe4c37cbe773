"""Writes support_matrix.md from the notes of a whole test run: `matrix.py NOTES [--check]`.

What ran on a GPU is kept in on_gpu.json, since most machines have none. Notes from a GPU replace those of its target,
and gpu_commits.json then gets the checkout's commit.
"""

import argparse
import collections
import difflib
import json
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
MATRIX, ON_GPU = HERE.parent.parent / "support_matrix.md", HERE / "on_gpu.json"
COMMITS = HERE / "gpu_commits.json"
COLUMNS = [(arch, backend) for arch in ("sm_90a", "sm_100a", "sm_120a") for backend in ("llvm", "cutlass-mlir")]
LEVELS = ["not tested", "compiled only", "simulated", "ran on a GPU"]
SECTIONS = ["Library kernels", "Atoms", "Instructions"]


def keep_gpu_runs(notes):
    """[section, name, target, backend] of all that has run on a GPU."""
    fresh = {(section, name, arch, backend) for section, name, _, arch, backend, level in notes if level == LEVELS[-1]}
    kept = {tuple(run) for run in json.loads(ON_GPU.read_text()) if run[2] not in {arch for *_, arch, _ in fresh}}
    return sorted(kept | fresh)


def gpu_commits(notes):
    """By target: the code that its GPU ran."""
    commits = json.loads(COMMITS.read_text())
    for arch in {arch for *_, arch, _, level in notes if level == LEVELS[-1]} & dict(COLUMNS).keys():
        described = subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=HERE, text=True)
        commits[arch] = f"at commit {described.strip()}"
    return commits


def tables(notes, gpu_runs):
    best, available = collections.defaultdict(int), collections.defaultdict(set)
    for section, name, targets, arch, backend, level in notes:
        best[section, name, arch, backend] = max(best[section, name, arch, backend], LEVELS.index(level))
        available[section, name].update(targets)
    best.update(dict.fromkeys(gpu_runs, len(LEVELS) - 1))
    lines = []
    for section in SECTIONS:
        lines += [
            f"## {section}",
            "",
            "| | " + " | ".join(map(" ".join, COLUMNS)) + " |",
            "|---" * (len(COLUMNS) + 1) + "|",
        ]
        for (own, name), targets in sorted(available.items()):
            cells = [LEVELS[best[own, name, *column]] if column[0] in targets else "missing" for column in COLUMNS]
            if own == section and set(cells) != {"missing"}:
                lines.append(f"| `{name}` | " + " | ".join(cells) + " |")
        lines.append("")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notes", type=Path)
    parser.add_argument("--check", action="store_true", help="fail if the matrix is stale, and write nothing")
    options = parser.parse_args()
    notes = [note for file in options.notes.glob("*.json") for note in json.loads(file.read_text())]
    gpu_runs = keep_gpu_runs(notes)
    text = (HERE / "template.md").read_text().replace("TABLES\n", tables(notes, gpu_runs))
    commits = json.loads(COMMITS.read_text()) if options.check else gpu_commits(notes)
    text = text.replace("COMMITS", ", ".join(f"{arch} {when}" for arch, when in sorted(commits.items())))
    if not options.check:
        COMMITS.write_text(json.dumps(commits, indent=1) + "\n")
        ON_GPU.write_text("[\n" + ",\n".join(map(json.dumps, gpu_runs)) + "\n]\n")
        MATRIX.write_text(text)
    elif text != MATRIX.read_text():
        changes = difflib.unified_diff(MATRIX.read_text().splitlines(), text.splitlines(), n=0, lineterm="")
        sys.exit("\n".join([*changes, "support_matrix.md is stale. Run `make matrix`."]))


if __name__ == "__main__":
    main()
