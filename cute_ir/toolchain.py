"""NVIDIA's tools on this machine: the assembler, the disassembler and libdevice."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import linking
from .backend import Binary, Resources
from .core import Module, walk
from .errors import KernelError
from .source import SourceLine
from .targets import Target

_PACKAGES = {"ptxas": "nvidia-cuda-nvcc", "nvdisasm": "nvidia-cuda-nvdisasm"}


@functools.cache
def find_tool(name: str) -> str | None:
    try:
        from cuda.pathfinder import SUPPORTED_BINARY_UTILITIES, find_nvidia_binary_utility
    except ImportError:
        return shutil.which(name)
    found: str | None = find_nvidia_binary_utility(name) if name in SUPPORTED_BINARY_UTILITIES else None
    # An older pathfinder knows neither ptxas nor the folder of CUDA 13's wheels.
    wheels = os.pathsep.join(os.path.join(entry, "nvidia", "cu13", "bin") for entry in sys.path if entry)
    return found or shutil.which(name, path=wheels) or shutil.which(name)


def _missing(name: str) -> str:
    return f"{name} is not installed. Run `pip install {_PACKAGES[name]}` (Linux only)."


def require_tool(name: str) -> str:
    path = find_tool(name)
    if path is None:
        raise KernelError(_missing(name))
    return path


@functools.cache
def libdevice() -> bytes:
    try:
        from cuda.pathfinder import find_bitcode_lib

        return Path(find_bitcode_lib("device")).read_bytes()
    except (ImportError, RuntimeError):
        raise KernelError(
            "accurate math functions come from NVIDIA's libdevice, which is not installed",
            remedy="Run `pip install cuda-pathfinder nvidia-nvvm` (Linux only).",
        ) from None


def assemble(ptx: str, target: Target, stages: dict[str, str], libraries: Sequence[bytes] = ()) -> Binary:
    if libraries:
        cubin, log = linking.link(ptx, libraries, target)
        return _binary(linking.with_definitions(ptx, libraries), cubin, log, stages)
    ptxas = find_tool("ptxas")
    if ptxas is None:
        return Binary(ptx, None, stages=stages, why_no_cubin=_missing("ptxas"))
    if target.number < 75:
        return Binary(ptx, None, stages=stages, why_no_cubin=f"CUDA 13's ptxas has dropped {target}; only PTX is made.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx, encoding="utf-8")
        command = [ptxas, f"-arch={target}", "-v", "-lineinfo", "kernel.ptx", "-o", "kernel.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise _refusal(ptx, done.stderr)
        return _binary(ptx, Path(folder, "kernel.cubin").read_bytes(), done.stderr, stages)


def external_code(module: Module) -> list[bytes]:
    """The external code that the kernel calls."""
    ops = list(walk(module.body))
    libraries = list(dict.fromkeys(op.attrs["library"] for op in ops if "library" in op.attrs))
    for op in ops if libraries else ():
        if op.name == "instruction" and op.attrs["instruction"].name == "setmaxnreg":
            raise KernelError(
                "a kernel that calls external code cannot reallocate registers, since nvJitLink drops setmaxnreg",
                op.source,
                "Remove shrink_registers and grow_registers, or write the function in Python.",
            )
    return libraries


def _binary(ptx: str, cubin: bytes, log: str, stages: dict[str, str]) -> Binary:
    def total(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)), default=0)

    resources = Resources(
        total(r"[Uu]sed (\d+) registers"), total(r"(\d+) bytes stack frame"), total(r"(\d+) bytes spill stores")
    )
    warnings = re.findall(r"(?:warning\s*: |info\s*: (?=\(C\d+\)))(.*)", log)
    return Binary(ptx, cubin, resources, tuple(warnings), stages)


def _refusal(ptx: str, log: str) -> KernelError:
    """ptxas's first error, at the Python line that its PTX line came from."""
    match = re.search(r"(?:line (\d+); )?(?:error|fatal)\s*: (.*)", log)
    if short := re.search(r"Insufficient registers \((\d+)\).* at line (\d+).* target of (\d+)", log):
        return KernelError(
            f"this instruction needs {short[3]} registers per thread, but the kernel has {short[1]}",
            _source_of(ptx, int(short[2])),
            "Use a narrower atom, fewer threads or resident blocks, or ctm.warpgroup.grow_registers.",
        )
    if match is None or match[1] is None:
        return KernelError(f"ptxas refused the kernel: {match[2] if match else log.strip()}")
    return KernelError(f"ptxas refused this line: {match[2]}", _source_of(ptx, int(match[1])))


def _source_of(ptx: str, line: int) -> SourceLine | None:
    places = re.findall(r"\.loc\s+(\d+) ([1-9]\d*)", "\n".join(ptx.splitlines()[:line]))
    files = dict(re.findall(r'\.file\s+(\d+) "(.*?)"', ptx))
    return SourceLine(files[places[-1][0]], int(places[-1][1])) if places and places[-1][0] in files else None


def disassemble(cubin: bytes) -> str:
    nvdisasm = require_tool("nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(cubin)
        done = subprocess.run([nvdisasm, "-c", "kernel.cubin"], cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise KernelError(f"nvdisasm cannot read the cubin: {done.stderr.strip()}", remedy="Install a newer nvdisasm.")
    return done.stdout
