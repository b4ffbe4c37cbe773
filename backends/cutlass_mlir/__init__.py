"""The CUTLASS backend: NVIDIA's CuTe compiler makes PTX from `cute` ops, and ptxas makes the cubin."""

from __future__ import annotations

from dataclasses import replace

from cute_ir import Binary, KernelError
from cute_ir.ir.core import Module
from cute_ir.source import SourceFiles
from cute_ir.toolchain import tools as toolchain

from . import compiler
from .atoms import AtomPrinter
from .locations import source_of, with_python_lines

__all__ = ["CutlassBackend"]

_OLDEST_TARGET = 75


def _build(printer: AtomPrinter) -> Binary:
    text, module = printer.text(), printer.module
    try:
        ptx = compiler.to_ptx(text, module.target.baseline)
    except compiler.Refusal as refusal:
        raise KernelError(
            f"NVIDIA's compiler {refusal.cause}",
            source_of(refusal.line, printer.sources) or module.source,
            'Check any inline PTX, or build with backend="llvm".',
        ) from refusal
    files = SourceFiles()
    ptx = with_python_lines(ptx, printer.sources, files)
    return toolchain.assemble(ptx, module.target, {"mlir": text}, toolchain.external_code(module), files.paths)


class CutlassBackend:
    def compile(self, module: Module) -> Binary:
        if module.target.number < _OLDEST_TARGET:
            raise KernelError(
                f"the cutlass-mlir backend cannot build for {module.target}: NVIDIA's compiler has dropped it",
                remedy=f"Use the llvm backend, or a target from sm_{_OLDEST_TARGET} on.",
            )
        try:
            return _build(AtomPrinter(module))
        except KernelError as error:
            if not isinstance(error.__cause__, compiler.Refusal):
                raise
            warning = f"{error.source}: {error.cause}; the kernel was built without `cute` ops"
        binary = _build(AtomPrinter(module, cute_ops=False))
        return replace(binary, warnings=(*binary.warnings, warning))
