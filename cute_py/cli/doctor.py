"""`cute-build --doctor`: what this machine has, what each missing part is for, and how to get it."""

from __future__ import annotations

import functools
import re
import subprocess
from collections.abc import Callable
from importlib import metadata

import numpy as np

import ctm_py as ctm
from ctm_py.interop import driver
from cute_ir.toolchain import linking
from cute_ir.toolchain import tools as toolchain

from .. import kernels


def _backend(name: str, package: str) -> str:
    values = np.ones(8, np.float32)
    if not np.array_equal(kernels.elementwise(lambda x: x + 1, values, backend=name), values + 1):
        raise ctm.KernelError("a small kernel gave a wrong result in the simulator")
    return f"{package} {metadata.version(package)}; built and simulated a kernel"


def _tool(name: str) -> str:
    path = toolchain.require_tool(name)
    version = re.search(r"release ([\d.]+)", subprocess.run([path, "--version"], capture_output=True, text=True).stdout)
    return f"{version[1] if version else 'of unknown version'} at {path}"


def _libdevice() -> str:
    return f"{len(toolchain.libdevice())} bytes"


def _linker() -> str:
    return "{}.{}".format(*linking.nvjitlink().version())


def _driver() -> str:
    version = toolchain.driver_version() or driver.call("cuDriverGetVersion")
    name = f"for CUDA {version // 1000}.{version % 1000 // 10}"
    if version < 12000:
        raise ctm.LaunchError(f"it is {name}, and the oldest that works is 12.0. Upgrade the driver.")
    if version < 13000:
        found = {"ptxas": _tool("ptxas"), "cuda-bindings": metadata.version("cuda-bindings")}
        if newer := [part for part, its in found.items() if not its.startswith("12.")]:
            raise ctm.LaunchError(
                f"it is {name}, and needs version 12 of {' and '.join(newer)}. {toolchain.CUDA_12_REMEDY}"
            )
    return name


def _gpu() -> str:
    gpu, values = driver.default_device(), np.ones(8, np.float32)
    if not np.array_equal(kernels.elementwise(lambda x: x + 1, values, device="gpu"), values + 1):
        raise ctm.LaunchError("a small kernel gave a wrong result")
    return f"{gpu.name}, {gpu.target}, {gpu.multiprocessors} multiprocessors; ran a kernel"


_CHECKS: list[tuple[str, str, Callable[[], str]]] = [
    ("llvm backend", "every default build", functools.partial(_backend, "llvm", "llvmlite")),
    ("ptxas", "cubins", functools.partial(_tool, "ptxas")),
    ("libdevice", "accurate math functions", _libdevice),
    ("nvdisasm", "--emit sass", functools.partial(_tool, "nvdisasm")),
    ("nvJitLink", "ctm.external_function", _linker),
    (
        "cutlass-mlir backend",
        "--backend cutlass-mlir",
        functools.partial(_backend, "cutlass-mlir", "nvidia-cutlass-dsl"),
    ),
    ("driver", "running on a GPU", _driver),
    ("GPU", "running on a GPU", _gpu),
]


def _one_line(error: Exception) -> str:
    text = f"{error.cause}. {error.remedy}" if isinstance(error, ctm.KernelError) and error.remedy else str(error)
    return " ".join(text.split())


def doctor() -> bool:
    """Whether kernels can be built and simulated. The other parts are optional."""
    found = []
    for name, purpose, check in _CHECKS:
        try:
            print(f"ok       {name}: {check()}")
            found.append(name)
        except (ctm.KernelError, ctm.LaunchError, OSError) as error:
            print(f"missing  {name}, needed for {purpose}: {_one_line(error)}")
    return _CHECKS[0][0] in found
