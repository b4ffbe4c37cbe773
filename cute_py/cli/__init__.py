"""`cute-build`: builds a kernel, writes its forms, and can run and check it.

What needs `cute_py.kernels` is imported at first use, so that a copy of a kernel runs without it.
"""

from __future__ import annotations

import argparse
import ast
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import ctm_py as ctm
from ctm_py.interop.driver import default_device
from ctm_py.runtime.backends import DEFAULT_BACKEND, find_backend
from ctm_py.runtime.compiled import FORMS
from cute_sim import SimulationError

from ..jobs import Job, UsageError
from .user_kernel import user_job

__all__ = ["main", "run_package"]

_BACKEND_OF_FORM = {"ll": "llvm", "mlir": "cutlass-mlir"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `cute-build --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="cute-build", description="Builds a kernel, and can run and check it.", allow_abbrev=False)
    add = parser.add_argument
    add("kernel", nargs="?", metavar="KERNEL", help="a library kernel, file.py:name, or the folder of a copy")
    add("--arch", help="the target, such as sm_90a (default: this machine's GPU, or sm_120a)")
    add("--backend", default=DEFAULT_BACKEND, help="llvm (default) or cutlass-mlir")
    add("-D", dest="defines", action="append", default=[], metavar="NAME=VALUE", help="an option of the kernel")
    add("--emit", metavar="FORMS", help=f"some of {','.join(FORMS)} (default: ptx,cubin)")
    add("-o", dest="folder", type=Path, metavar="DIR", help="where to write (default: build)")
    add("--run", action="store_true", help="also run it on random input, and compare with a reference")
    add("--profile", action="store_true", help="also count what each line costs, in the simulator, and write a page")
    add("--copy", metavar="DIR", help="write a library kernel's source there, as a package to change")
    add("--list", action="store_true", help="list the library kernels and their options")
    add("--doctor", action="store_true", help="check the tools, the driver and the GPU")
    return parser


def _defines(texts: Sequence[str]) -> dict[str, Any]:
    """A value is a Python literal, a shape such as 128x64, or else plain text."""
    defines = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not equals or not name.isidentifier():
            raise UsageError(f"-D takes NAME=VALUE, not {text!r}.")
        try:
            defines[name] = tuple(map(int, value.split("x"))) if "x" in value else ast.literal_eval(value)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            defines[name] = {"true": True, "false": False}.get(value, value)
    return defines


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


def _profile(job: Job, options: dict[str, Any], folder: Path) -> None:
    from ..profiling import Profile

    profile, page = Profile(), folder / f"{job.name}.profile.html"
    job.call(**options, device="sim", simulator={"profile": profile})
    print(profile.table())
    try:
        profile.save(page)
    except OSError as error:
        raise UsageError(f"cannot write {page}: {error.strerror}.") from None
    print(f"wrote {page}")


def _default_target() -> ctm.Target:
    return ctm.Target.parse(ctm.gpu_target() or "sm_120a")


def _is_path(kernel: str) -> bool:
    return any(mark in kernel for mark in (":", ".", "/", os.sep))


def _job(kernel: str, target: ctm.Target, defines: dict[str, Any]) -> Job:
    """A library kernel's name comes before a folder's."""
    if not _is_path(kernel):
        from .library import LIBRARY, library_recipe

        if kernel in LIBRARY or not os.path.isfile(os.path.join(kernel, "__init__.py")):
            return library_recipe(kernel).job(target, defines)
    path, _, name = kernel.rpartition(":") if ":" in kernel and not os.path.isdir(kernel) else (kernel, "", "")
    return user_job(Path(path), name, target, defines)


def _copy(arguments: argparse.Namespace) -> None:
    from .copying import write_copy
    from .library import library_recipe

    if _is_path(arguments.kernel) or not arguments.copy:
        raise UsageError("--copy takes a library kernel and a folder, as in `cute-build gemm --copy my_gemm`.")
    options = ["--arch", arguments.arch] if arguments.arch else []
    options += ["--backend", arguments.backend] if arguments.backend != DEFAULT_BACKEND else []
    options += [word for define in arguments.defines for word in ("-D", define)]
    write_copy(library_recipe(arguments.kernel), Path(arguments.copy), options)


def _build(arguments: argparse.Namespace, saves: bool) -> bool:
    if arguments.kernel is None:
        from .library import LIBRARY

        raise UsageError(f"name a kernel: {', '.join(LIBRARY)}, or file.py:name.")
    target = ctm.Target.parse(arguments.arch) if arguments.arch else _default_target()
    find_backend(arguments.backend)
    forms, defines = _forms(arguments.emit, arguments.backend), _defines(arguments.defines)
    if arguments.copy is not None:
        _copy(arguments)
        arguments.kernel, saves = os.path.abspath(arguments.copy), False
    saves = saves or bool(forms or arguments.folder)
    if not (saves or arguments.run or arguments.profile):
        return True
    job, options = _job(arguments.kernel, target, defines), {"arch": target, "backend": arguments.backend}
    kernels = list(dict.fromkeys(ctm.kernels_of(job.call, **options)))
    for number, kernel in enumerate(kernels, 1):
        name = job.name if number == 1 else f"{job.name}_{number}"
        _report(name, kernel, kernel.save(arguments.folder or Path("build"), forms, name) if saves else [])
    passed = not arguments.run or _run(job, target, options)
    if arguments.profile:  # a run may have changed the job's arrays
        job = _job(arguments.kernel, target, defines) if arguments.run else job
        _profile(job, options, arguments.folder or Path("build"))
    return passed


def main(argv: Sequence[str] | None = None) -> int:
    return _main(argv, saves=True)


def run_package(main_file: str) -> int:
    """For a package's `__main__.py`: `cute-build FOLDER --run`, which saves only with `-o` or `--emit`."""
    return _main([os.path.dirname(os.path.abspath(main_file)), "--run", *sys.argv[1:]], saves=False)


def _main(argv: Sequence[str] | None, saves: bool) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name or a path need not fit the terminal's encoding
    arguments = None
    try:
        arguments = _parser().parse_args(argv)
        if arguments.list:
            from .library import LIBRARY

            print(*(recipe.describe() for recipe in LIBRARY.values()), sep="\n")
            return 0
        if arguments.doctor:
            from .doctor import doctor

            return 0 if doctor() else 1
        return 0 if _build(arguments, saves) else 1
    except (UsageError, ctm.KernelError, ctm.LaunchError, SimulationError) as error:
        print(f"cute-build: {error}", file=sys.stderr)
        is_default = arguments is not None and not arguments.arch and "sm_" in str(error)
        if is_default and str(default := _default_target()) in str(error):
            print(f"  {default} is only the default target: choose another with --arch.", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
