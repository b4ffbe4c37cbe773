"""A Triton driver whose launches run in the simulator. Triton's compiler is unchanged, and Gluon shares both."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import ml_dtypes
import numpy as np
import triton
import triton.testing
from triton._C.libtriton import nvidia as native
from triton.backends.nvidia import driver as nvidia
from triton.runtime import _allocation, interpreter

from ..arguments import Names
from ..launch import run
from ..parser import parse
from ..session import Session
from ..tensor_maps import from_driver
from .allocations import expose, reachable
from .patching import NO_TIMES, AdapterError, answers, replace, wraps

_FLOATS = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "f32": np.float32, "fp64": np.float64}
_REGISTERS, _MOST_THREADS = 65536, 1024
_compiles_only = ContextVar("compiles_only", default=False)  # while an autotuner seeks a configuration that fits


def _encode(
    address: int,
    swizzle: int,
    itemsize: int,
    data_type: int,
    box: Sequence[int],
    shape: Sequence[int],
    strides: Sequence[int],
    fill: int = 0,
    lower: Sequence[int] | None = None,
    upper: Sequence[int] = (),
    steps: Sequence[int] = (),
) -> bytes:
    """Triton gives the slowest axis first, and strides in elements."""
    corners = None if lower is None else (tuple(lower[::-1]), tuple(upper[::-1]))
    in_bytes = [stride * itemsize for stride in strides[-2::-1]]
    fields = from_driver(address, data_type, shape[::-1], in_bytes, box[::-1], steps[::-1], 0, swizzle, fill, corners)
    return fields.encode()


class _Utils:
    """Stands for the C module through which Triton calls CUDA."""

    fill_tma_descriptor = fill_tma_descriptor_tiled = fill_tma_descriptor_im2col = staticmethod(_encode)
    unload_module = set_printf_fifo_size = answers(None)

    def __init__(self, session: Session) -> None:
        self.session = session

    def get_device_properties(self, device: int) -> dict[str, int]:
        shared, count = self.session.shared_bytes, self.session.multiprocessors
        return {"max_shared_mem": shared, "multiprocessor_count": count, "max_num_regs": _REGISTERS, "warpSize": 32}

    def load_binary(self, name: str, *rest: object) -> tuple[str, str, int, int, int]:
        """The module, the function, registers (as many as let the largest block run), spills, and most threads."""
        return name, name, _REGISTERS // _MOST_THREADS, 0, _MOST_THREADS


class _Blas:
    """Stands for the cuBLAS that Triton's scripts take their reference from."""

    def __init__(self, workspace: object) -> None:
        pass

    def matmul(self, a: Any, b: Any, out: Any) -> None:
        out.copy_(a.float() @ b.float().t())

    def __getattr__(self, name: str) -> NoReturn:
        raise AdapterError(f"the script calls cuBLAS's `{name}`, and cute-sim has only `matmul`")


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self.metadata = metadata
        names = getattr(getattr(source, "fn", None), "arg_names", ())
        self.signature = {
            names[key] if isinstance(key, int) and names else str(key): kind for key, kind in source.signature.items()
        }

    def _flat(self, name: str, kind: Any, value: Any, descriptors: Iterator[Any]) -> Iterator[tuple[str, Any]]:
        """The parameters that one argument becomes."""
        if isinstance(kind, tuple):
            for index, (each, item) in enumerate(zip(kind, value, strict=True)):
                yield from self._flat(f"{name}[{index}]", each, item, descriptors)
        elif kind.startswith("tensordesc"):
            expose(getattr(value.base, "base", value.base))
            unused = [None] * (len(inspect.signature(nvidia.make_tensordesc_arg).parameters) - 2)
            for part in nvidia.make_tensordesc_arg(value, next(descriptors, None), *unused):
                yield name, part
        elif kind in _FLOATS:
            yield name, np.array(value, _FLOATS[kind]).tobytes()
        elif kind != "constexpr":
            yield name, value

    def _scratch(self, blocks: int, stream: object) -> object:
        if getattr(self.metadata, "profile_scratch_size", 0):
            raise AdapterError("the kernel is instrumented by a profiler, which cute-sim cannot run")
        size, allocator = blocks * self.metadata.global_scratch_size, _allocation._allocator.get()
        return allocator(size, self.metadata.global_scratch_align, stream) if size else 0

    def __call__(self, x: int, y: int, z: int, stream: object, ptx: str, *rest: Any) -> None:
        metadata, (_, about, enter, leave, *arguments) = self.metadata, rest
        if _compiles_only.get() or not x * y * z:
            return
        cluster, descriptors = metadata.num_ctas, iter(getattr(metadata, "tensordesc_meta", None) or ())
        named = [
            parameter
            for (name, kind), value in zip(self.signature.items(), arguments, strict=True)
            for parameter in self._flat(name, kind, value, descriptors)
        ]
        named += [("Triton's scratch memory", self._scratch(x * y * z * cluster, stream)), ("profile", 0)]
        del named[len(parse(ptx, metadata.name).parameters) :]
        args, pointers = [], []
        for name, value in named:
            if hasattr(value, "data_ptr"):
                expose(getattr(value, "base", value))  # `triton.reinterpret` wraps a tensor
                pointers.append((name, value := value.data_ptr()))
            elif isinstance(value, bytes) and len(value) > 8:
                pointers.append((name, int.from_bytes(value[:8], "little")))
            args.append(0 if value is None else value)
        options: dict[str, Any] = {"multiprocessors": x * y * z * cluster} if metadata.launch_cooperative_grid else {}
        if enter is not None:
            enter(about)
        run(
            ptx,
            metadata.name,
            grid=(x * cluster, y, z),
            block=32 * metadata.num_warps,
            cluster=cluster,
            dependent=bool(getattr(metadata, "launch_pdl", False)),
            args=args,
            shared_bytes=metadata.shared,
            memory=reachable(pointers),
            names=Names(tuple(name for name, _ in named)),
            **options,
        )
        if leave is not None:
            leave(about)


class _Driver(nvidia.CudaDriver):  # type: ignore[misc]
    get_current_device = get_current_stream = answers(0)
    set_current_device = answers(None)

    def __init__(self, session: Session) -> None:
        self.session, self.utils, self.launcher_cls = session, _Utils(session), _Launcher

    def get_device_capability(self, device: object = None) -> tuple[int, int]:
        return divmod(self.session.capability, 10)


def _stop_timing(session: Session) -> None:
    def once(
        function: Callable[[], object], *args: object, quantiles: Sequence[float] | None = None, **_: object
    ) -> Any:
        function()
        if not tuning:
            session.note(NO_TIMES)
        return [math.nan] * len(quantiles) if quantiles and len(quantiles) > 1 else math.nan

    for name in [name for name in vars(triton.testing) if name.startswith("do_bench")]:
        replace(triton.testing, name, once)
    skipped = "a `triton.testing.perf_report` was skipped, since the simulator says nothing about speed"
    replace(triton.testing.Mark, "run", lambda *args, **kwargs: session.note(skipped))
    # Made-up times must not reach the cache that real runs read.
    replace(triton.runtime.Autotuner, "check_disk_cache", lambda self, key, configs, bench: bool(bench()))
    tuning: list[object] = []

    @wraps(triton.runtime.Autotuner, "_bench")
    def first_that_fits(original: Callable[..., Any], self: Any, *args: object, **kwargs: object) -> list[float]:
        if getattr(self, "settled_for", None) is self.nargs and not session.every_config:
            session.note("an autotuner ran its first configuration only: --every-config runs each")
            return [math.inf] * 3
        tuning.append(self)
        before = _compiles_only.set(not session.every_config)
        try:
            fits = not np.isinf(original(self, *args, **kwargs)).any()
        finally:
            _compiles_only.reset(before)
            tuning.pop()
        if fits:
            self.settled_for = self.nargs
        return [0.0 if fits else math.inf] * 3


def _no_interpreter(*args: object, **kwargs: object) -> NoReturn:
    raise AdapterError("TRITON_INTERPRET is set, so Triton makes no PTX to check. Unset it")


def install(session: Session) -> None:
    @wraps(triton.compiler.CompiledKernel, "_init_handles")
    def load_ptx(original: Callable[[Any], None], self: Any) -> None:
        original(self)
        self.function = self.asm["ptx"]

    # Triton's cache knows a kernel by its text, so a stored build may name the lines of another file.
    replace(triton.knobs.compilation, "always_compile", True)
    replace(triton.knobs.compilation, "disable_line_info", False)
    replace(interpreter.GridExecutor, "__call__", _no_interpreter)
    _stop_timing(session)
    replace(native.cublas, "CublasLt", _Blas)
    triton.runtime.driver.set_active(_Driver(session))
    replace(triton.runtime.driver, "_default", triton.runtime.driver.active)
