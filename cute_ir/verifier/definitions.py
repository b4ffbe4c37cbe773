"""Every value is used only where its definition has surely run."""

from __future__ import annotations

from ..errors import KernelError
from ..ir.core import Block, Label, Module
from ..types.dtypes import Scalar

_UNREACHABLE = -1  # all bits set: the identity of `&`


def check_definitions(module: Module) -> None:
    # Each straight run of ops has one bit, and a mask holds the runs that have surely been executed.
    run_of = dict.fromkeys((parameter.value.id for parameter in module.parameters), 1)
    at_label: dict[Label, int] = {}
    last_run = 1

    def visit(block: Block, executed: int) -> int:
        nonlocal last_run
        run = 0
        for op in block:
            if not run:
                run = last_run = last_run << 1
                executed |= run
            for value in op.operands:
                if not run_of.get(value.id, 0) & executed and not (
                    isinstance(value, Scalar) and value.constant is not None
                ):
                    made = f" at {value.op.source}" if value.op and value.op.source else ""
                    raise KernelError(
                        f"this uses a run-time value made{made}, in a branch, a loop or a kernel that it has left",
                        op.source,
                        "Pass it out through a variable, an attribute or a list item that exists beforehand.",
                    )
            run_of.update((result.id, run) for result in op.results)
            if op.name == "goto":
                at_label[op.attrs["label"]] = at_label.get(op.attrs["label"], _UNREACHABLE) & executed
                executed = _UNREACHABLE
            elif op.name == "label":
                executed &= at_label.get(op.attrs["label"], _UNREACHABLE)
            elif op.name == "if":
                executed = visit(op.regions[0], executed) & visit(op.regions[1], executed)
            elif op.name == "loop":
                visit(op.regions[0], executed)
                executed = _UNREACHABLE
            else:
                continue
            run = 0
        return executed

    visit(module.body, 1)
