"""The options that the `cute-sim` command and the pytest plugin share."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from .accumulation import ACCUMULATIONS
from .findings import Findings
from .session import DEFAULT_ARCH, MULTIPROCESSORS, Session, arch_of, capability_of

_OPTIONS_OF_RUN = ("seed", "multiprocessors", "max_steps", "accumulation")


def _arch(text: str) -> str:
    try:
        return arch_of(capability_of(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _positive(text: str) -> int:
    digits = text.replace(",", "").replace("_", "")
    if not digits.isdecimal() or not int(digits):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(digits)


def add_options(add: Callable[..., object], prefix: str = "") -> None:
    """`add` is a parser's `add_argument`."""
    for name, help_text, how in (
        ("arch", f"the GPU to simulate, such as sm_90a (default: {DEFAULT_ARCH})", {"type": _arch, "metavar": "A"}),
        ("strict", "make errors of the warnings", {"action": "store_true"}),
        ("seed", "shuffle warps and asynchronous work", {"type": int, "metavar": "N"}),
        ("keep-going", "go on after an error, and list every distinct finding", {"action": "store_true"}),
        (
            "ignore",
            "silence a rule, a line (file.py:12), or a rule at a line (race@file.py:12); may be repeated",
            {"action": "append", "default": [], "metavar": "WHAT"},
        ),
        ("every-config", "run every configuration of Triton's autotuner", {"action": "store_true"}),
        ("multiprocessors", f"SMs of the GPU (default: {MULTIPROCESSORS})", {"type": _positive, "metavar": "N"}),
        ("max-steps", "instructions that one thread may execute", {"type": _positive, "metavar": "N"}),
        ("accumulation", "how MMAs add: in f64 (default), or bit for bit as a Hopper", {"choices": ACCUMULATIONS}),
    ):
        add(f"--{prefix}{name}", help=help_text, **how)


def session_from(parsed: argparse.Namespace, prefix: str = "") -> Session:
    given = {name.removeprefix(prefix): value for name, value in vars(parsed).items() if name.startswith(prefix)}
    findings = Findings(strict=given["strict"], keep_going=given["keep_going"], ignore=given["ignore"])
    options = {name: given[name] for name in _OPTIONS_OF_RUN if given[name] is not None}
    arch = given["arch"] or ("sm_90a" if given["accumulation"] == "hopper" else None)
    return Session(arch, findings, options, given["every_config"])
