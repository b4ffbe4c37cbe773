"""Runs CuTeDSL's launches in the simulator.

Its compiled host code runs natively and unchanged, with the CUDA runtime's symbols bound to `cuda_runtime`.
"""

from __future__ import annotations

import ctypes
import importlib.util
import math
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cutlass.testing
from cuda.bindings import driver
from cutlass import cute, utils
from cutlass.base_dsl import compiler, dsl, env_manager, jit_executor
from cutlass.cute import runtime
from cutlass.cutlass_dsl import cuda_jit_executor

from ..session import Session, arch_of, is_ours
from . import cuda_runtime
from .allocations import expose
from .patching import NO_TIMES, answers, replace, wraps

_DEVICE_TYPE_OFFSET, _CUDA = 8, 2  # in DLPack's DLTensor
_HOLDS_ADDRESS = re.compile(r"!cute\.(memref|ptr)<[^,]*, (gmem|generic)|!llvm\.ptr|!cute_nvgpu\.atom\.non_exec")
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_callbacks: list[object] = []  # compiled code may call them for as long as the process lives


def _mark_as_cuda(capsule: object) -> None:
    """So that the PTX is what a GPU's tensor would get."""
    ctypes.c_int.from_address(_capsule_pointer(capsule, b"dltensor") + _DEVICE_TYPE_OFFSET).value = _CUDA


def _raise_failure(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """Calls compiled code, and raises what a function of `cuda_runtime` could not."""
    try:
        return original(*args, **kwargs)
    finally:
        if cuda_runtime.failures:
            first = cuda_runtime.failures[0]
            cuda_runtime.failures.clear()
            raise first from None


def _addresses_in(argument: object) -> int:
    try:
        return sum(bool(_HOLDS_ADDRESS.match(str(operand.type))) for operand in dsl.extract_mlir_values(argument))
    except TypeError:  # a constant, such as a class
        return 0


def _capture_kernels(session: Session) -> None:
    """Has each compilation leave its PTX, with source lines, and binds its host code to the simulator."""
    folder = tempfile.TemporaryDirectory(prefix="cute-sim-")
    described: dict[str, tuple[str, tuple[str, ...]]] = {}
    dumps: list[Path] = []

    @wraps(compiler.CompileOptions, "apply_envar_settings")
    def keep_ptx(original: Callable[..., None], self: Any, settings: Any, *args: object) -> None:
        settings.lineinfo = settings.disable_file_caching = True  # a cached build has no PTX
        self.options[compiler.KeepPTX].value = True
        original(self, settings, *args)
        dumps[:] = [Path(tempfile.mkdtemp(dir=folder.name))]
        option = self.options[compiler.KeepPTX]
        option.dump_path = str(dumps[0] / "kernel")
        option.full_ptx_path = ".".join([option.dump_path, *option.full_ptx_path.split(".")[-2:]])

    @wraps(dsl.BaseDSL, "generate_kernel_operands_and_types")
    def name_pointers(
        original: Callable[..., Any], self: Any, function: Any, entry: str, signature: Any, args: Any, kwargs: Any
    ) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments.items()
        pointers = [name for name, value in arguments for _ in range(_addresses_in(value))]
        described[entry] = function.__qualname__.rpartition("<locals>.")[2], tuple(pointers)
        return original(self, function, entry, signature, args, kwargs)

    @wraps(compiler.Compiler, "jit")
    def bind(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        engine, kernels = original(*args, **kwargs), {}
        for path in (path for dump in dumps for path in dump.glob("*.ptx")):
            ptx = path.read_text(errors="surrogateescape").rstrip("\0")
            for entry in re.findall(r"\.entry\s+([\w$]+)", ptx):
                kernels[entry] = cuda_runtime.Kernel(ptx, entry, *described.get(entry, (entry, ())))
        _callbacks.append(functions := cuda_runtime.functions(session, kernels))
        for symbol, function in functions.items():
            engine.raw_register_runtime(symbol, ctypes.cast(function, ctypes.c_void_p))
        return engine

    wraps(jit_executor.JitExecutor, "run_compiled_program")(_raise_failure)


def _pretend_gpu(session: Session) -> None:
    @wraps(runtime._Tensor, "__init__")
    def on_gpu(original: Callable[..., None], self: Any, tensor: object, *args: object, **kwargs: object) -> None:
        expose(tensor)
        original(self, _as_tvm_tensor(tensor) if kwargs.get("enable_tvm_ffi") else tensor, *args, **kwargs)
        _mark_as_cuda(self._dlpack_data)

    replace(cutlass.cuda, "initialize_cuda_context", answers(None))
    replace(env_manager, "detect_gpu_arch", lambda prefix: arch_of(session.capability))
    replace(cuda_jit_executor.CudaDialectJitCompiledFunction, "num_devices", 1)
    replace(cuda_jit_executor.CudaDialectJitModule, "unload", answers(None))
    for name, function in {
        "__init__": answers(None),
        "get_max_active_clusters": lambda self, cluster_size, stream=None: max(
            1, session.multiprocessors // cluster_size
        ),
        "get_device_multiprocessor_count": answers(session.multiprocessors),
        "get_l2_cache_size_in_bytes": answers(1 << 20),
    }.items():
        replace(utils.HardwareInfo, name, function)

    # Scripts ask the driver whether there is a GPU. cute-py must still learn the truth.
    success = driver.CUresult.CUDA_SUCCESS
    for name, answer in {"cuInit": (success,), "cuDeviceGetCount": (success, 1)}.items():
        real = getattr(driver, name)
        replace(
            driver, name, lambda *args, real=real, answer=answer: real(*args) if is_ours(sys._getframe(1)) else answer
        )


def _stop_timing(session: Session) -> None:
    def once(function: Callable[..., object], **options: Any) -> float:
        arguments = options.get("kernel_arguments") or options["workspace_generator"]()
        function(*arguments.args, **arguments.kwargs)
        session.note(NO_TIMES)
        return math.nan

    def tie(function: Callable[..., object], *args: object, **kwargs: object) -> float:
        """Each configuration runs once, which scripts rely on. All tie, so the first wins."""
        timing = ("warmup_iterations", "iterations", "use_cold_l2", "print_verbose", "current_stream")
        function(*args, **{name: value for name, value in kwargs.items() if name not in timing})
        return 0.0

    for module in (cutlass.testing, cute.testing):
        replace(module, "benchmark", once)
    replace(cutlass.testing, "_benchmark_for_autotune", tie)


def _as_tvm_tensor(value: Any) -> Any:
    if not hasattr(value, "untyped_storage"):
        return value
    _mark_as_cuda(capsule := value.detach().__dlpack__())
    return sys.modules["tvm_ffi"].from_dlpack(capsule)


def _adapt_tvm_ffi() -> None:
    """`--enable-tvm-ffi` calls the host code by another route."""
    from cutlass.cutlass_dsl import tvm_ffi_provider as provider

    def adapted(value: Any) -> Any:
        return type(value)(map(adapted, value)) if type(value) in (list, tuple) else _as_tvm_tensor(value)

    def call(original: Callable[..., Any], self: object, *args: object, **kwargs: object) -> Any:
        return _raise_failure(original, self, *adapted(args), **{name: adapted(each) for name, each in kwargs.items()})

    def create_function(self: Any) -> Any:
        """The original builds a second engine, whose symbols cannot be bound. The first has only packed entries."""
        if self.engine is None:
            return None
        packed = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.engine.raw_lookup("__tvm_ffi_" + self.function_name))

        def unpacked(*args: int | None) -> int:
            cells = (ctypes.c_int64 * 5)(*(arg or 0 for arg in args))  # four arguments, and the result
            packed((ctypes.c_void_p * 5)(*(ctypes.addressof(cells) + 8 * index for index in range(5))))
            return ctypes.c_int(cells[4]).value

        pointer = ctypes.c_void_p
        _callbacks.append(entry := ctypes.CFUNCTYPE(ctypes.c_int, pointer, pointer, ctypes.c_int, pointer)(unpacked))
        address = ctypes.cast(entry, pointer).value
        return provider.tvm_ffi.Function.__from_extern_c__(address, keep_alive_object=self.engine)

    for kind in (provider.TVMFFIJitCompiledFunction, provider.TVMFFIJitCompiledFunctionWithKwargs):
        wraps(kind, "__call__")(call)
    replace(provider.TVMFFIJitCompiledFunctionBase, "_create_tvm_ffi_function", create_function)
    replace(provider.TVMFFICuteCallProvider, "append_unload_to_global_dtors", lambda self, block, *args: block)


def install(session: Session) -> None:
    _capture_kernels(session)
    _pretend_gpu(session)
    _stop_timing(session)
    if (spec := importlib.util.find_spec("tvm_ffi")) and spec.origin:  # a mere folder of that name has none
        _adapt_tvm_ffi()
