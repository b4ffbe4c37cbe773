"""Runs a script in this process, as `python script.py` would, to the very end."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import runpy
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from . import adapters
from .errors import SimulationError
from .session import Session


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # the script may have closed or replaced it
            stream.flush()  # type: ignore[union-attr]
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)  # compiled host code prints too


def _is_reported(error: BaseException, session: Session) -> bool:
    found = session.findings.found.values()
    is_listed = isinstance(error, SimulationError) and any(each.error is error for each in found)
    return is_listed or isinstance(error, adapters.AdapterError)


def _print_traceback(error: BaseException) -> None:
    """From the script's first frame on, as Python prints it."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames, file=sys.__stderr__)


def _run_main(session: Session, script: str, is_module: bool) -> int:
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(script), run_name="__main__")
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return int(request.code or 0)
        print(request.code, file=sys.__stderr__)
        return 1
    except KeyboardInterrupt:
        session.note("the script was interrupted")
        return 130
    except BaseException as error:
        if not _is_reported(error, session):
            _print_traceback(error)
            if type(error).__name__ == "DynamicLibNotFoundError":
                session.note("the script calls a CUDA library itself, and cute-sim has no adapter for that")
            for doubt in adapters.untested():
                session.note(f"{doubt}, which may be why the script failed")
        return 1
    return 0


def run_script(session: Session, command: Sequence[str], is_module: bool, conclude: Callable[[int], int]) -> int:
    """However the script ends, `conclude` gets the status that Python would exit with, and returns the one to use."""
    sys.argv, own, real_exit = list(command), os.getpid(), os._exit
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(command[0]))

    def end(status: int) -> int:
        _flush()
        os._exit = real_exit
        return conclude(status) if os.getpid() == own else status

    def exit_at_once(status: int) -> NoReturn:
        real_exit(end(status))

    os._exit = exit_at_once
    status = _run_main(session, command[0], is_module)
    # Python's own last steps, in which kernels can still be launched.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    return end(status)
