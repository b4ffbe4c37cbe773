"""Kernels as PyTorch custom ops."""

from __future__ import annotations

import itertools
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

from cute_ir import KernelError
from cute_ir.types.dtypes import Bool, Scalar

from .interop.autograd import follow_op_writes
from .interop.backward import Backward
from .kernel import Kernel
from .tuning import TunedKernel

_PLAIN_CONSTANTS = {int: "int", float: "float", bool: "bool", str: "str"}


def _schema_type(kernel: Kernel, name: str) -> str:
    declared = kernel.signature.declared[name]
    if name != kernel.signature.variadic:
        if hasattr(declared.type, "__from_view__"):
            return "Tensor?" if declared.optional else "Tensor"
        if isinstance(declared.type, type) and issubclass(declared.type, Scalar):
            return "float" if declared.type.is_float else "bool" if declared.type is Bool else "SymInt"
        if declared.type is None and (plain := _PLAIN_CONSTANTS.get(typing.get_type_hints(kernel.function)[name])):
            return plain
    raise KernelError(
        f"a PyTorch op cannot take `{name}` of {kernel.name}",
        remedy=f"Annotate it as a tensor, a scalar or a ctm.Const of int, float, bool or str, or fix it: {name}=...",
    )


def torch_op(
    name: str,
    kernel: Kernel | TunedKernel,
    /,
    *,
    outputs: Callable[..., Any] | None = None,
    backward: Callable[..., Any] | None = None,
    grid: Any = None,
    **fixed: Any,
) -> Any:
    """Registers the kernel as the op `name`, such as "mine::scale", and returns the op.

    With `outputs`, a function from the op's arguments to new tensors for the kernel's writable parameters, the op takes
    the other parameters and returns those tensors. Without it, the op writes to its arguments.

    `backward(gradient, arguments, result)` returns a gradient or None for each argument. `grid` may be a function of
    the op's arguments. `fixed` gives parameters, and options of the launch, that the op does not take.
    """
    import torch

    from .interop.torch_nodes import register_backward

    plain = kernel.kernel if isinstance(kernel, TunedKernel) else kernel
    tuned = {key for config in getattr(kernel, "configs", ()) for key in config}
    names = [key for key in plain.signature.declared if key not in fixed and key not in tuned]
    written = [key for key in names if getattr(plain.signature.declared[key].type, "writable", False)]
    if not written or (backward and not outputs):
        raise KernelError(
            f"an op needs a kernel that writes a tensor, and `backward` needs `outputs`; see {plain.name}"
        )
    taken = [key for key in names if not outputs or key not in written]
    # By position as far as possible, since a parameter may share its name with an option of the launch.
    leading = list(itertools.takewhile(names.__contains__, (declared.name for declared in plain.signature.positional)))

    def declare(index: int, key: str) -> str:
        kind = _schema_type(plain, key)
        return f"{kind.replace('Tensor', f'Tensor(a{index}!)') if key in written else kind} {key}"

    returned = ", ".join(["Tensor"] * len(written) if outputs else [])
    parameters = ", ".join(declare(*item) for item in enumerate(taken))
    schema = f"({parameters}) -> {returned if returned == 'Tensor' else f'({returned})'}"

    def run(*arguments: Any) -> Any:
        result = outputs(*arguments) if outputs else None
        made = () if result is None else result if isinstance(result, tuple) else (result,)
        given = {**dict(zip(taken, arguments, strict=True)), **dict(zip(written, made, strict=bool(outputs))), **fixed}
        by_position = [given.pop(key) for key in leading]
        kernel.launch(*by_position, grid=grid(*arguments) if callable(grid) else grid, **given)
        return result

    op = torch.library.custom_op(name, run, mutates_args=() if outputs else written, schema=schema)
    op.register_fake(outputs or (lambda *arguments: None))
    if outputs:
        places = [f"argument{index}" for index in range(len(taken))]
        register_backward(op, name, places, _by_name(backward, places) if backward else None)
    else:
        _follow_writes(op, name, [taken.index(key) for key in written])
    return op


def _follow_writes(op: Any, name: str, written: list[int]) -> None:
    import torch

    def with_autograd(keys: Any, *arguments: Any) -> None:
        def call() -> None:
            with torch._C._AutoDispatchBelowAutograd():
                op._opoverload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

        follow_op_writes(name, call, [arguments[index] for index in written], arguments)

    # `register_autograd` refuses an op that writes, but a device's own key comes before torch's "Autograd".
    for device in ("CPU", "CUDA"):
        op._lib.impl(op._name, with_autograd, f"Autograd{device}", with_keyset=True)


def _by_name(backward: Callable[..., Any], parameters: list[str]) -> Backward:
    def gradients(gradient: Any, arguments: Mapping[str, Any], needed: Collection[str]) -> dict[str, Any]:
        several = isinstance(gradient, tuple)
        result = tuple(arguments[f"result{i}"] for i in range(len(gradient))) if several else arguments["result"]
        found = backward(gradient, tuple(arguments[key] for key in parameters), result)
        return dict(zip(parameters, found if isinstance(found, tuple | list) else (found,), strict=True))

    return Backward(gradients, keeps_result=True)
