"""Device functions written in CUDA C++."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from cute_ir import KernelError
from cute_ir.ir.core import emit
from cute_ir.ir.memory import Pointer, Space
from cute_ir.toolchain.linking import is_ptx
from cute_ir.types.dtypes import DType, Scalar, as_dtype
from cute_ir.types.hints import DTypeLike, NumberLike

from ..hints import Memory


@dataclass(frozen=True)
class ExternalFunction:
    name: str
    code: bytes
    parameters: tuple[DType | type[Pointer], ...]
    returns: DType | None

    def __call__(self, *arguments: NumberLike | Memory) -> Scalar:
        if len(arguments) != len(self.parameters):
            raise KernelError(f"{self.name} takes {len(self.parameters)} arguments, not {len(arguments)}")
        results = [self.returns.unknown()] if self.returns else []
        operands = list(map(self._operand, self.parameters, arguments))
        emit("call", operands, results, symbol=self.name, library=self.code)
        return results[0] if results else None  # type: ignore[return-value]  # then nothing uses it

    def _operand(self, declared: Any, argument: Any) -> Any:
        if declared is not Pointer:
            return declared(argument)
        pointer = getattr(argument, "pointer", argument)
        if not isinstance(pointer, Pointer) or pointer.space is not Space.GLOBAL:
            raise KernelError(f"{self.name} takes a tensor or a pointer in global memory here, not {argument!r}")
        return pointer.address()


def external_function(
    name: str,
    code: str | bytes | os.PathLike[str],
    parameters: Sequence[DTypeLike | type[Pointer]] = (),
    returns: DTypeLike | None = None,
) -> ExternalFunction:
    """An `extern "C" __device__` function that kernels can call. `code` is its PTX or LTO-IR, or a file that holds it.

    A parameter is a scalar type of 32 or 64 bits, or `ctm.Pointer`. Its caller cannot reallocate registers.
    """
    if isinstance(code, str) and is_ptx(code.encode()):
        code = code.encode()
    elif not isinstance(code, bytes):
        try:
            code = Path(code).read_bytes()
        except OSError as error:
            raise KernelError(f"the code of {name} is neither PTX text nor a readable file: {error.strerror}") from None
    types = [Pointer if declared is Pointer else as_dtype(cast(DTypeLike, declared)) for declared in parameters]
    result = None if returns is None else as_dtype(returns)
    if any(getattr(declared, "bits", 64) < 32 for declared in (*types, result)):
        raise KernelError(f"the parameters and the result of {name} must have 32 or 64 bits")
    return ExternalFunction(name, code, tuple(types), result)
