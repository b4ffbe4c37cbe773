"""Lets `device="cuda"` work on the CPU.

Every tensor stays a CPU tensor. Those that would be on the GPU are remembered by their storage, and say `cuda:0` to the
script. To torch itself and to cute-py they say `cpu`, so that each takes its path for the host.
"""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from traceback import walk_stack
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves

from ..checks.footprints import synchronize
from ..session import Session, is_ours
from .allocations import expose
from .patching import NO_TIMES, AdapterError, answers, replace, wraps
from .scaled_mm import scaled_mm

_ALIGNMENT = 512  # of CUDA's caching allocator. The CPU's gives 64 bytes
_MARGIN = 4096  # unused bytes around an allocation, so that an overrun does not end in the next
_MEMORY = 1 << 33
_GPU, _CPU = torch.device("cuda", 0), torch.device("cpu")
_SAYS = {"device": _GPU, "is_cuda": True, "is_cpu": False, "get_device": 0}
_GIVES_ADDRESS = ("data_ptr", "const_data_ptr", "untyped_storage", "__dlpack__")
_ALLOCATES = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_DISPATCH = "__torch_function__"
_READS_OR_WRITES = ("item", "tolist", "equal", "allclose", "__bool__", "__float__", "__repr__", "__setitem__")
_on_gpu: weakref.WeakSet[Any] = weakref.WeakSet()


def _names_gpu(device: object) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


def _plain_tensors(values: object) -> Iterator[Any]:
    for value in tree_leaves(values):
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu and torch._C._has_storage(value):
            yield value


def _is_on_gpu(values: object) -> bool:
    return any(tensor.untyped_storage() in _on_gpu for tensor in _plain_tensors(values))


def _move_to_gpu(results: object, arguments: object, is_empty: bool = False) -> None:
    """Gives each new storage among the results a place as CUDA would."""
    old = [tensor.untyped_storage() for tensor in _plain_tensors(arguments)]
    for tensor in _plain_tensors(results):
        storage = tensor.untyped_storage()
        if storage in _on_gpu or any(storage is each for each in old):
            continue
        if storage.nbytes() and tensor._base is None and not (tensor.is_quantized or tensor.is_conj()):
            room = torch.UntypedStorage(storage.nbytes() + 2 * _MARGIN)
            start = _MARGIN - room.data_ptr() % _ALIGNMENT
            placed = room[start : start + storage.nbytes()]
            storage = placed if is_empty else placed.copy_(storage)
            tensor.data = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        _on_gpu.add(tensor.untyped_storage())


def _does_work(name: str, result: object, arguments: object) -> bool:
    """Whether an operation would launch or copy, and so keep the launches on its two sides from overlapping."""
    if name in _READS_OR_WRITES or (name.endswith("_") and not name.endswith("__")) or name.startswith("__i"):
        return True
    given = [tensor.untyped_storage() for tensor in _plain_tensors(arguments)]
    is_new = any(all(tensor.untyped_storage() is not each for each in given) for tensor in _plain_tensors(result))
    return is_new and name not in _ALLOCATES


class _PretendGpu(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    default_device: object = None

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(getattr(function, "__self__", None), "__name__", "")
        if name in _SAYS and args and _is_on_gpu(args[0]):
            caller = next(frame for frame, _ in walk_stack(sys._getframe()) if frame.f_code.co_name != _DISPATCH)
            if not is_ours(caller) and caller.f_globals.get("__name__", "").partition(".")[0] != "torch":
                return _SAYS[name]
        if name in _GIVES_ADDRESS:
            expose(args[0])
        if (
            name == "resize_"
            and _is_on_gpu(args[0])
            and torch.empty(*args[1:], device="meta").numel() > args[0].numel()
        ):
            args[0].data = args[0].clone()  # a placed storage cannot grow
            _on_gpu.add(args[0].untyped_storage())
        if name in ("pin_memory", "record_stream"):
            return args[0] if name == "pin_memory" else None
        if name == "type_as" and len(args) == 2:
            function, name = torch.Tensor.to, "to"
        if function in (torch.Tensor.to, torch.Tensor.cuda, torch.Tensor.cpu):
            converted = _converted(name, args, kwargs)
            if converted is not args[0]:
                synchronize()
            return converted
        if name == "_parse_to" or function is torch.device:
            return function(*args, **kwargs)
        if kwargs.get("device") is None and self.default_device and function in _device_constructors():
            kwargs["device"] = self.default_device
        kwargs.pop("pin_memory", None)
        device = kwargs.get("device")
        if _names_gpu(device):
            kwargs["device"] = _CPU
        result = (scaled_mm if function is torch._scaled_mm else function)(*args, **kwargs)
        if _names_gpu(device) or (device is None and _is_on_gpu((args, kwargs))):
            if _does_work(name, result, (args, kwargs)):
                synchronize()
            given = args[0] if name == "__deepcopy__" else (args, kwargs)  # the memo holds the copy
            _move_to_gpu(result, given, name in _ALLOCATES)
        return result


def _converted(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`to`, `cuda` and `cpu`, which copy if the device changes."""
    tensor, rest, is_there = args[0], list(args[1:]), _is_on_gpu(args[0])
    if name != "to":
        goes, rest, kwargs = name == "cuda", [], {"memory_format": kwargs.get("memory_format", torch.preserve_format)}
    elif rest and isinstance(rest[0], torch.Tensor):
        goes = _is_on_gpu(rest[0])
    elif rest and isinstance(rest[0], str | int | torch.device):
        goes = _names_gpu(rest[0])
        rest[0] = _CPU if goes else rest[0]
    elif kwargs.get("device") is not None:
        goes = _names_gpu(kwargs["device"])
        kwargs["device"] = _CPU if goes else kwargs["device"]
    else:
        goes = is_there
    result = tensor.to(*rest, **kwargs)
    if result is tensor and goes != is_there:
        result = tensor.clone()
    if goes:
        _move_to_gpu(result, tensor)
    return result


def _wait_for_launches(*args: object, **kwargs: object) -> None:
    synchronize()


class _Stream:
    """Every launch ends before it returns, so all streams are one."""

    cuda_stream, device, device_index = 0, _GPU, 0

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    synchronize = wait_stream = wait_event = _wait_for_launches
    __exit__ = answers(None)
    query = answers(True)

    def __enter__(self) -> _Stream:
        return self

    def record_event(self, event: object = None) -> object:
        return event or torch.cuda.Event()


def _no_graphs(*args: object, **kwargs: object) -> NoReturn:
    raise AdapterError("the script uses CUDA graphs, which cute-sim cannot capture. Launch the kernels directly")


def _replace_torch_cuda(session: Session) -> None:
    class Event:
        cuda_event = 0
        __init__ = answers(None)
        record = wait = synchronize = _wait_for_launches
        query = answers(True)

        def elapsed_time(self, end: object) -> float:
            session.note(NO_TIMES)
            return math.nan

    def properties(device: object = None) -> SimpleNamespace:
        major, minor = divmod(session.capability, 10)
        return SimpleNamespace(
            name="cute-sim",
            major=major,
            minor=minor,
            multi_processor_count=session.multiprocessors,
            shared_memory_per_block_optin=session.shared_bytes,
            shared_memory_per_multiprocessor=session.shared_bytes + 1024,
            max_threads_per_multi_processor=2048,
            regs_per_multiprocessor=65536,
            warp_size=32,
            L2_cache_size=1 << 20,
            total_memory=_MEMORY,
        )

    stream = _Stream()
    constants = {"device_count": 1, "current_device": 0, "get_device_name": "cute-sim", "is_bf16_supported": True}
    constants |= dict.fromkeys(("current_stream", "default_stream"), stream)
    constants |= dict.fromkeys(("set_device", "set_stream", "empty_cache", "init", "reset_peak_memory_stats"), None)
    constants |= {"stream": contextlib.nullcontext(), "mem_get_info": (_MEMORY, _MEMORY)}
    for name, value in {
        **{name: answers(value) for name, value in constants.items()},
        "is_available": lambda: not sys._getframe(1).f_globals.get("__name__", "").startswith("torch."),
        "synchronize": _wait_for_launches,
        "get_device_properties": properties,
        "get_device_capability": lambda device=None: divmod(session.capability, 10),
        "is_current_stream_capturing": answers(False),
        "device": type("device", (contextlib.nullcontext,), {}),
        "Stream": _Stream,
        "ExternalStream": _Stream,
        "Event": Event,
        "graph": _no_graphs,
    }.items():
        replace(torch.cuda, name, value)
    replace(torch.accelerator, "synchronize", _wait_for_launches)
    replace(torch.cuda, "get_rng_state", lambda device=None: torch.get_rng_state())
    replace(torch.cuda, "set_rng_state", lambda state, device=None: torch.set_rng_state(state))
    replace(torch.cuda.CUDAGraph, "__new__", _no_graphs)
    for name in ("range_push", "range_pop", "mark"):
        replace(torch.cuda.nvtx, name, answers(0))


def install(session: Session) -> None:
    mode = _PretendGpu()
    _replace_torch_cuda(session)

    @wraps(torch, "set_default_device")
    def set_default_device(original: Callable[[object], None], device: object) -> None:
        mode.default_device = device if _names_gpu(device) else None
        original(None if _names_gpu(device) else device)

    # A mode is off while it calls torch, and so during a backward pass.
    @wraps(torch.autograd.function.BackwardCFunction, "apply")
    def backward(original: Callable[..., object], context: object, *gradients: object) -> object:
        _on_gpu.update(tensor.untyped_storage() for tensor in _plain_tensors(gradients))
        with mode:
            return original(context, *gradients)

    @wraps(threading.Thread, "_bootstrap_inner")
    def in_thread(original: Callable[[object], None], thread: object) -> None:
        with mode:  # each thread has its own modes
            original(thread)

    @wraps(torch.autocast, "__init__")
    def autocast(
        original: Callable[..., None], self: object, device_type: str, dtype: object = None, *args: Any, **kwargs: Any
    ) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        original(self, device_type, dtype, *args, **kwargs)

    @wraps(torch, "compile")
    def uncompiled(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        session.note("`torch.compile` was turned off, so only the script's own kernels were checked")
        return original(*args, **kwargs | {"disable": True})

    class GeneratorType(type(torch.Generator)):  # type: ignore[misc]
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, torch._C.Generator)

        def __call__(cls, device: object = "cpu") -> object:
            return torch._C.Generator("cpu" if _names_gpu(device) else device)

    replace(torch, "Generator", GeneratorType("Generator", (torch.Generator,), {}))
    mode.__enter__()
