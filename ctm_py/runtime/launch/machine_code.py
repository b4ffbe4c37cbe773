"""Makes builtin functions of Python from LLVM IR. llvmlite compiles them, so no C compiler is needed."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Callable
from typing import Any


@functools.cache
def builtin_maker(source: str) -> Callable[[object], Callable[..., Any]] | None:
    """What makes a builtin of `@method`, the source's PyMethodDef, given its `self`. It may call Python's C API.

    None where this is not CPython, or a process may not run code that it has made.
    """
    try:
        import llvmlite.binding as llvm

        llvm.check_jit_execution()
        for name in set(re.findall(r"@(_?Py\w+)", source)):
            llvm.add_symbol(name, ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, name)))
    except (ImportError, OSError, AttributeError, ValueError):
        return None
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    context = llvm.create_context()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=0, jit=True)
    module = llvm.parse_assembly(f'target datalayout = "{machine.target_data}"\n{source}', context=context)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    method = engine.get_global_value_address("method")
    for kept in (engine, context):  # never freed, since a builtin reads `method` even as Python shuts down
        kept.detach()
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new_builtin = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return lambda owner: new_builtin(method, owner, None)
