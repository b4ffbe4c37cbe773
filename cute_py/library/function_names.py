"""An op takes a Python function by a name, since a graph holds only tensors and plain values.

Under `torch.compile` a lambda may exist only as Dynamo's model of it. It is then made real while the graph is traced.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

import ctm_py as ctm

Function = Callable[..., object]
Variant = Callable[..., object] | None

_VARIANT = " -> "
_functions: dict[str, Function] = {}
_names: dict[int, str] = {}  # by id


def _imported(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(sys.modules.get(module), "__dict__", {}).get(attribute)


def _registered(function: Function, variant: Variant, dtypes: Sequence[object]) -> str:
    """Torch's caches on disk know a graph by its text. So the name tells what the function decides of the results."""
    if id(function) not in _names:
        name = f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', type(function).__name__)}"
        if _imported(name) is not function or name in _functions:
            name += f"#{len(_functions)}"
        _names[id(function)], _functions[name] = name, function
    return _names[id(function)] + (f"{_VARIANT}{variant(function, *dtypes)}" if variant else "")


def function_named(name: str) -> Function:
    name = name.partition(_VARIANT)[0]
    found: Function | None = _functions.get(name) or _imported(name)
    if found is None:
        raise ctm.LaunchError(
            f"this graph calls the function {name}, which only the process that traced it knows. "
            "Define the function at the top level of a module, and import that first."
        )
    return found


def _real(variable: Any, frame: Any) -> Any:
    """The object that one of Dynamo's variables stands for, under guards that keep it so."""
    from torch._dynamo import guards, variables

    variable, real = variable.realize(), functools.partial(_real, frame=frame)
    if isinstance(variable, variables.SymNodeVariable):
        return variable.evaluate_expr()
    if isinstance(variable, variables.TensorVariable):
        raise NotImplementedError("a tensor, which could be an input instead")
    if isinstance(variable, variables.NestedUserFunctionVariable):
        cells = map(frame.output.side_effects.load_cell, variable.closure.items if variable.closure else ())
        closure = tuple(types.CellType(real(value)) for value in cells)
        defaults = real(variable.defaults) if variable.defaults else None
        function = types.FunctionType(variable.get_code(), variable.f_globals, None, defaults, closure)
        function.__kwdefaults__ = real(variable.kwdefaults) if variable.kwdefaults else None
        return function
    if isinstance(variable, variables.UserMethodVariable):
        return types.MethodType(variable.fn, real(variable.obj))
    if isinstance(variable, variables.FunctoolsPartialVariable):
        keywords = {name: real(value) for name, value in variable.keywords.items()}
        return functools.partial(real(variable.func), *map(real, variable.args), **keywords)
    if type(variable) in (variables.TupleVariable, variables.ListVariable):
        return variable.python_type()(map(real, variable.items))
    if isinstance(variable, variables.UserFunctionVariable):
        value = variable.fn
    elif isinstance(variable, variables.UserDefinedObjectVariable) and variable.source:
        if frame.output.side_effects.has_pending_mutation(variable):  # which happens only after the graph has run
            raise NotImplementedError("an object that the compiled code has changed")
        value = variable.value
    else:
        return variable.as_python_constant()
    # Dynamo's own guard would pass any object of the class, and any closure of the code.
    holds_values = type(value) is not types.FunctionType or value.__closure__ or value.__defaults__
    if variable.source and (holds_values or value.__kwdefaults__):
        guards.install_guard(variable.source.make_guard(guards.GuardBuilder.ID_MATCH))
    return value


def _name_while_tracing(context: Any) -> None:
    from torch._dynamo.variables import ConstantVariable

    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    local = frame.symbolic_locals
    try:
        given = [_real(local[name], frame) for name in ("function", "variant", "dtypes")]
    except NotImplementedError as error:  # also Dynamo's own, for what is no constant
        context.graph_break(f"a kernel's function holds what a graph cannot keep: {error}")
    else:
        local["name"] = ConstantVariable.create(_registered(*given))


def name_of(function: Function, variant: Variant, dtypes: Sequence[object]) -> str:
    """Dynamo traces this."""
    if not torch.compiler.is_dynamo_compiling():
        return _registered(function, variant, dtypes)
    from torch._dynamo.comptime import comptime

    name = ""
    comptime(_name_while_tracing)
    return name
