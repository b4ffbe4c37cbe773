"""`@kernel`: a Python function that is traced, verified, compiled and launched."""

from __future__ import annotations

import functools
import math
import re
import threading
from collections.abc import Callable, Hashable, Mapping
from types import FunctionType
from typing import Any, overload

from cute_ir import KernelError, Target
from cute_ir.core import Module, builder
from cute_ir.dead_code import without_dead_code
from cute_ir.source import SourceLine
from cute_ir.targets import MAX_THREADS_PER_BLOCK
from cute_ir.text import module_text
from cute_ir.verifier import verify

from .errors import LaunchError
from .launch import launch_with
from .runtime.backends import DEFAULT_BACKEND, find_backend
from .runtime.cache import build_key, read_build, write_build
from .runtime.compiled import CompiledKernel
from .runtime.constants import constant_key
from .runtime.manifest import Manifest
from .runtime.placement import choose_device, choose_target
from .runtime.plan import dimensions
from .runtime.recording import current_recorder
from .runtime.replay import replayed
from .runtime.watching import Watch
from .signature import Bound, Signature, enclosing_names
from .tracing.entry import trace_function
from .tracing.state import Immutable

_OPTIONS = ("grid", "block", "arch", "backend", "device", "debug", "stream", "simulator")
_TRACING = threading.RLock()  # a trace undoes and redoes changes to Python state, which another trace might share


class Kernel(Immutable):
    """A kernel function. Each new combination of argument types, constants and target compiles it once."""

    __replay_by_identity__ = True

    def __init__(self, function: Callable[..., None], shape: dict[str, Any]) -> None:
        if not isinstance(function, FunctionType):
            raise KernelError(
                f"@ctm.kernel takes a function, not {type(function).__name__}", remedy="Pass options by name."
            )
        self.function = function
        self.name = function.__name__
        functools.update_wrapper(self, function)
        self._shape = shape
        self._enclosing = enclosing_names(function)
        self._compiled: dict[Hashable, CompiledKernel] = {}
        self._lock = threading.RLock()
        self._building: dict[Hashable, threading.Lock] = {}
        self._watch = Watch(None)
        self._versions: dict[Hashable, int] = {}
        self._current_version = -1

    @functools.cached_property
    def signature(self) -> Signature:
        return Signature(self.function, _OPTIONS, self._enclosing)

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise LaunchError(f"a kernel is not called but launched: write {self.name}.launch(..., grid=...)")

    def compile(
        self,
        *args: Any,
        block: Any = None,
        arch: str | Target | None = None,
        backend: str | None = None,
        device: str | None = None,
        debug: bool = False,
        **kwargs: Any,
    ) -> CompiledKernel:
        """Builds the kernel for arguments like these. It needs no GPU."""
        bound = self.signature.bind(args, kwargs)
        gpu = None if arch else choose_device(zip((a.name for a in bound.declared), bound.values, strict=True), device)
        return self._specialise(bound, block, choose_target(gpu, arch), backend or DEFAULT_BACKEND, debug)

    @replayed
    def launch(
        self,
        *args: Any,
        grid: Any = None,
        block: Any = None,
        arch: str | Target | None = None,
        backend: str | None = None,
        device: str | None = None,
        debug: bool = False,
        stream: Any = None,
        simulator: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """Runs on the GPU that holds the tensors. Host arrays run in the simulator, unless `device="gpu"`.

        `simulator` holds options of `cute_sim.run`, such as `seed`.
        """
        bound = self.signature.bind(args, kwargs)
        gpu = choose_device(zip((a.name for a in bound.declared), bound.values, strict=True), device)
        compiled = self._specialise(bound, block, choose_target(gpu, arch), backend or DEFAULT_BACKEND, debug)
        compiled._run(bound.values, grid, gpu, stream, simulator)

    def trace(
        self, *args: Any, block: Any = None, arch: str | Target | None = None, debug: bool = False, **kwargs: Any
    ) -> str:
        """The text of the verified IR, without compiling it."""
        return module_text(self._trace(self.signature.bind(args, kwargs), block, choose_target(None, arch), debug))

    def _version(self) -> int:
        """A number for the present values of all that the function captures."""
        if self._current_version < 0 or not self._watch.is_current():
            with self._lock:
                watch = Watch(self.function)
                self._current_version = self._versions.setdefault(watch.key, len(self._versions))
                self._watch = watch
        return self._current_version

    def _specialise(self, bound: Bound, block: Any, target: Target, backend: str, debug: bool) -> CompiledKernel:
        options = (block if block is None else dimensions(block, "the block"), target, backend, debug, *bound.key)
        key = self._version(), options
        compiled = self._compiled.get(key)
        if compiled is None:
            with self._building.setdefault(key, threading.Lock()):
                compiled = self._compiled.get(key) or self._load_or_build(bound, block, target, backend, debug)
                # Tracing may itself change what the function captures, such as a memo of its own.
                self._compiled[key] = self._compiled[self._version(), options] = compiled
        if recorder := current_recorder.get():
            recorder.watches.append(self._watch)
        return compiled

    def _trace(self, bound: Bound, block: Any, target: Target, debug: bool) -> Module:
        if block is not None and math.prod(dimensions(block, "the block")) > MAX_THREADS_PER_BLOCK:
            raise LaunchError(f"`block={block}` exceeds the limit of {MAX_THREADS_PER_BLOCK} threads")
        code = self.function.__code__
        entry = re.sub(r"\W", "_", self.name, flags=re.ASCII)
        module = Module(
            f"{entry}_kernel".lstrip("_0123456789"),
            target,
            SourceLine(code.co_filename, code.co_firstlineno),
            debug=debug,
        )

        def arguments() -> tuple[list[Any], dict[str, Any]]:
            builder().source = module.source
            launch_with(block=block)
            launch_with(**self._shape)
            traced = self.signature.traced_arguments(bound)
            builder().source = None
            return traced

        verify(trace_function(module, self.function, arguments))
        return without_dead_code(module)

    def _load_or_build(self, bound: Bound, block: Any, target: Target, backend: str, debug: bool) -> CompiledKernel:
        def trace() -> Module:
            with _TRACING:
                return self._trace(bound, block, target, debug)

        version, code = self._version(), self.function.__code__
        options = (self.name, code.co_filename, constant_key((self._shape, block)), target, debug, *bound.key)
        key = build_key(backend, (self._watch.key, options))
        if key and (stored := read_build(key)):
            return CompiledKernel(*stored, lambda: module_text(trace()))
        compiler = find_backend(backend)
        module = trace()
        binary = compiler.compile(module)
        manifest = Manifest.describe(self.name, module, backend, bound.declared, binary.resources, bound.absent)
        # A stored build is not traced, so a trace that warns or has effects of its own must happen each time.
        if key and not module.has_warnings and self._version() == version:
            write_build(key, manifest, binary)
        return CompiledKernel(manifest, binary, lambda: module_text(module))


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(
    *, block: Any = None, cluster: Any = None, min_resident_blocks: int | None = None
) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    function: Any = None, /, *, block: Any = None, cluster: Any = None, min_resident_blocks: int | None = None
) -> Any:
    """Makes a function a kernel. The options are those of `launch_with`, which the kernel may call instead."""
    shape = {"block": block, "cluster": cluster, "min_resident_blocks": min_resident_blocks}
    return functools.partial(Kernel, shape=shape) if function is None else Kernel(function, shape)
