"""The `cute-sim` command: runs a script with its kernels in the simulator, and says what was found."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from . import adapters
from .options import add_options, session_from
from .profiling.profile import Profile, installed_profile
from .script import run_script
from .session import Session
from .summary import as_json, as_text


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cute-sim",
        description="Runs a Triton, Gluon, CuTeDSL or cute-py script with no GPU, and checks its kernels for races, "
        "hangs and bad accesses. The exit status is 1 if there is an error.",
        allow_abbrev=False,
    )
    add_options(parser.add_argument)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON, and all else to stderr")
    parser.add_argument("--profile", action="store_true", help="count what each line costs, and write a page of it")
    parser.add_argument("--page", metavar="FILE", help="where --profile writes (default: SCRIPT's name.profile.html)")
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as for `python -m`")
    parser.add_argument("script", metavar="SCRIPT", help="a Python file")
    parser.add_argument("args", metavar="ARGS", nargs=argparse.REMAINDER, help="the script's own").required = False
    return parser


def _own_copy(descriptor: int) -> TextIO:
    """A standard stream that the script can neither close nor redirect."""
    return open(os.dup(descriptor), "w", encoding=sys.stderr.encoding, errors="backslashreplace")


def _save_page(profile: Profile, page: Path, session: Session) -> bool:
    try:
        profile.save(page)
    except OSError as error:
        session.note(f"cannot write {page}: {error.strerror}. Choose another file with --page")
        return False
    session.note(f"wrote {page}")
    return True


def main(argv: Sequence[str] | None = None) -> int:
    parser, words = make_parser(), list(sys.argv[1:] if argv is None else argv)
    parsed = parser.parse_args(words)
    if words[-len(parsed.args) - 1] == "--":  # argparse drops one that follows the script
        parsed.args.insert(0, "--")
    if not parsed.is_module and not os.path.isfile(parsed.script):
        parser.error(f"there is no file {parsed.script!r}")
    if not parsed.is_module and parsed.script.lower().endswith((".ptx", ".cu", ".cubin", ".ipynb")):
        parser.error(f"{parsed.script!r} is no Python script. A script can launch PTX with `cute_sim.run`")
    session = session_from(parsed)
    profile = session.options["profile"] = installed_profile() if parsed.profile or parsed.page else None
    name = parsed.script if parsed.is_module else Path(parsed.script).stem
    page = Path(parsed.page or f"{name}.profile.html").expanduser().absolute()  # the script may change folder
    if parsed.page and page.suffix.lower() not in (".html", ".htm"):
        parser.error(f"--page takes the name of an .html file, not {parsed.page!r}")
    output = _own_copy(1 if parsed.json else 2)
    if parsed.json:
        os.dup2(2, 1)

    def conclude(status: int) -> int:
        is_saved = not (profile and profile.kernels) or _save_page(profile, page, session)
        with output:
            if parsed.json:
                counts = {"profile": profile.to_json()} if profile else {}
                print(json.dumps(as_json(session, status) | counts, indent=2), file=output)
            else:
                if profile and profile.kernels:
                    print(profile.table(), end="\n\n", file=output)
                print(as_text(session, status), file=output)
        return 1 if session.findings.at_level("error") or session.failures() else status or int(not is_saved)

    adapters.install(session)
    return run_script(session, [parsed.script, *parsed.args], parsed.is_module, conclude)
