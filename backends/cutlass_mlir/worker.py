"""The process that holds NVIDIA's compiler, which may abort. It runs as a script and imports nothing of ours.

Each line of its input is a JSON list of a service's name and arguments. Each answer is a line too: `{"result": ...}`
or `{"error": text}`. The first line that it writes answers whether the compiler loaded.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any


def die_with_parent(lifeline: int) -> None:
    """When the parent's end of this pipe closes, the kernel sends SIGIO, which ends even a compilation that hangs."""
    import fcntl
    import resource
    import signal

    signal.signal(signal.SIGIO, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGIO])
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


class Services:
    ir: Any
    passes: Any
    type_context: Any

    def load(self) -> None:
        # The package's own __init__ loads all of CuTeDSL, which takes six times as long and wraps every IR value.
        spec = importlib.util.find_spec("cutlass")
        if spec is None:
            raise ImportError("no module named 'cutlass'")
        sys.modules["cutlass"] = importlib.util.module_from_spec(spec)
        self.ir = importlib.import_module("cutlass._mlir.ir")
        self.passes = importlib.import_module("cutlass._mlir.passmanager")
        self.type_context = self.ir.Context()

    def infer(self, name: str, operand_types: list[str], attributes: dict[str, str]) -> str:
        ir = self.ir
        with self.type_context, ir.Location.unknown():
            module = ir.Module.create()
            with ir.InsertionPoint(module.body):
                types = [ir.Type.parse(text) for text in operand_types]
                operands = ir.Operation.create("builtin.unrealized_conversion_cast", results=types).results
                parsed = {key: ir.Attribute.parse(text) for key, text in attributes.items()}
                op = ir.Operation.create(name, operands=list(operands), attributes=parsed, infer_type=True)
            op.verify()
            return str(op.result.type)

    def compile(self, text: str, options: str) -> str:
        with self.ir.Context(), self.ir.Location.unknown(), tempfile.TemporaryFile("r", encoding="utf-8") as ptx:
            module = self.ir.Module.parse(text)
            # A file with no name leaves nothing behind after an abort.
            pipeline = f"builtin.module(cute-to-nvvm{{{options} dump-ptx-path='/proc/self/fd/{ptx.fileno()}'}})"
            self.passes.PassManager.parse(pipeline).run(module.operation)
            return ptx.read().rstrip("\0")


def main() -> None:
    die_with_parent(int(sys.argv[1]))
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the compiler prints too

    def answer(service: Callable[..., Any], *arguments: Any) -> None:
        try:
            reply = {"result": service(*arguments)}
        except Exception as error:
            reply = {"error": str(error)}
        print(json.dumps(reply), file=answers, flush=True)

    services = Services()
    answer(services.load)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        answer(getattr(services, name), *arguments)


if __name__ == "__main__":
    main()
