"""`cute-build`: builds a kernel, writes its forms, and can run and check it."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import ctm_py as ctm
from ctm_py.interop.driver import default_device
from ctm_py.runtime.backends import DEFAULT_BACKEND, find_backend
from ctm_py.runtime.compiled import FORMS
from cute_sim import SimulationError

from .doctor import doctor
from .jobs import Job, UsageError, parse_defines
from .library import LIBRARY, describe_library, library_job
from .user_kernel import user_job

__all__ = ["main"]

_BACKEND_OF_FORM = {"ll": "llvm", "mlir": "cutlass-mlir"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `cute-build --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="cute-build", description="Builds a kernel, and can run and check it.", allow_abbrev=False)
    add = parser.add_argument
    add("kernel", nargs="?", metavar="KERNEL", help="a library kernel, or file.py:name")
    add("--arch", help="the target, such as sm_90a (default: this machine's GPU, or sm_120a)")
    add("--backend", default=DEFAULT_BACKEND, help="llvm (default) or cutlass-mlir")
    add("-D", dest="defines", action="append", default=[], metavar="NAME=VALUE", help="an option of the kernel")
    add("--emit", metavar="FORMS", help=f"some of {','.join(FORMS)} (default: ptx,cubin)")
    add("-o", dest="folder", type=Path, default=Path("build"), metavar="DIR", help="where to write (default: build)")
    add("--run", action="store_true", help="also run it on random input, and compare with a reference")
    add("--list", action="store_true", help="list the library kernels and their options")
    add("--doctor", action="store_true", help="check the tools, the driver and the GPU")
    return parser


def _forms(emit: str | None, backend: str) -> list[str] | None:
    if emit is None:
        return None
    forms = [form.strip() for form in emit.split(",")]
    for form in forms:
        if form not in FORMS:
            raise UsageError(f"--emit does not know {form!r}. Choose from {', '.join(FORMS)}.")
        if _BACKEND_OF_FORM.get(form, backend) != backend:
            raise UsageError(
                f"only the {_BACKEND_OF_FORM[form]} backend makes `{form}`. Add --backend {_BACKEND_OF_FORM[form]}."
            )
    return forms


def _report(name: str, kernel: ctm.CompiledKernel, files: list[Path]) -> None:
    manifest, used = kernel.manifest, kernel.resources
    facts = [f"{manifest.shared_bytes} bytes of shared memory"]
    if used:
        facts = [
            f"{used.registers} registers",
            *facts,
            f"{used.spill_bytes} bytes spilled",
            f"{used.stack_bytes} of stack",
        ]
    print(f"{name} for {manifest.arch} by {manifest.backend}: {', '.join(facts)}")
    for warning in kernel.warnings:
        print(f"  warning: {warning}")
    if not kernel.has_cubin:
        print(f"  no cubin: {kernel.why_no_cubin}")
    for file in files:
        print(f"  wrote {file}")


def _run(job: Job, target: ctm.Target, options: dict[str, Any]) -> bool:
    on_gpu = ctm.gpu_target() is not None and target.runs_on(default_device().chip)
    passed, verdict = job.check(job.call(**options, device="gpu" if on_gpu else "sim"))
    print(f"ran {'on the GPU' if on_gpu else 'in the simulator, with its checks on'}: {verdict}")
    return passed


def _default_target() -> ctm.Target:
    return ctm.Target.parse(ctm.gpu_target() or "sm_120a")


def _build(arguments: argparse.Namespace) -> bool:
    if arguments.kernel is None:
        raise UsageError(f"name a kernel: {', '.join(LIBRARY)}, or file.py:name.")
    target = ctm.Target.parse(arguments.arch) if arguments.arch else _default_target()
    find_backend(arguments.backend)
    forms, defines = _forms(arguments.emit, arguments.backend), parse_defines(arguments.defines)
    is_file = ":" in arguments.kernel or arguments.kernel.endswith(".py")
    job = user_job(arguments.kernel, defines) if is_file else library_job(arguments.kernel, target, defines)
    options = {"arch": target, "backend": arguments.backend}
    kernels = list(dict.fromkeys(ctm.kernels_of(job.call, **options)))
    for number, kernel in enumerate(kernels, 1):
        name = job.name if number == 1 else f"{job.name}_{number}"
        _report(name, kernel, kernel.save(arguments.folder, forms, name))
    return not arguments.run or _run(job, target, options)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name or a path need not fit the terminal's encoding
    arguments = None
    try:
        arguments = _parser().parse_args(argv)
        if arguments.list:
            print(describe_library())
            return 0
        return 0 if (doctor() if arguments.doctor else _build(arguments)) else 1
    except (UsageError, ctm.KernelError, ctm.LaunchError, SimulationError) as error:
        print(f"cute-build: {error}", file=sys.stderr)
        is_default = arguments is not None and not arguments.arch and "sm_" in str(error)
        if is_default and str(default := _default_target()) in str(error):
            print(f"  {default} is only the default target: choose another with --arch.", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
