"""Which torch tensors a kernel can take: those whose values are simply the bytes of their storage."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from ..errors import LaunchError
from .recorder import NotReplayable

# Torch has a dispatch key for each thing that changes a tensor's meaning. These change nothing.
_PLAIN_KEYS = {
    *(kind + device for kind in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA")),
    *("ADInplaceOrView", "Named", "Python", "PythonTLSSnapshot"),
}
_TRANSFORM = "Kernels do not run under torch.func's transforms: call them outside, on the whole batch."
_CAUSES = {
    "FuncTorchBatched": f"it is batched by vmap. {_TRANSFORM}",
    "Batched": f"it is batched by vmap. {_TRANSFORM}",
    "FuncTorchGradWrapper": f"it is wrapped by torch.func's grad, vjp or jvp. {_TRANSFORM}",
    "Functionalize": f"it is wrapped by functionalize. {_TRANSFORM}",
    "Meta": "it is on the meta device, and has no values",
    "Negative": "it is a negated view. Pass its `.resolve_neg()`.",
    "Conjugate": "it is a conjugated view, and kernels take no complex numbers",
    "ZeroTensor": "it is a zero tensor, which has no memory. Pass its `.clone()`.",
    "NestedTensor": "it is nested. Pass its `.values()`, or a padded tensor.",
    "Sparse": "it is sparse. Pass its `.to_dense()`.",
    "Quantized": "it is quantised. Pass its `.dequantize()` or its `.int_repr()`.",
}
_UNWRAPPING = {
    "DTensor": "Pass its `.to_local()` or its `.full_tensor()`.",
    "AsyncCollectiveTensor": "Pass its `.wait()`.",
    "NestedTensor": "It is nested: pass its `.values()`, or a padded tensor.",
    "FakeTensor": "To be traced, a kernel must be a custom op: see ctm.torch_op.",
    "FunctionalTensor": "To be traced, a kernel must be a custom op: see ctm.torch_op.",
}

_plain_key_sets: set[int | str] = set()


def _check_keys(tensor: Any) -> None:
    keys = sys.modules["torch"]._C._dispatch_keys(tensor)
    bits = keys.raw_repr() if hasattr(keys, "raw_repr") else repr(keys)  # torch 2.4 has only the slow way
    if bits in _plain_key_sets:
        return
    if others := [key for key in repr(keys).partition("(")[2].rstrip(")").split(", ") if key not in _PLAIN_KEYS]:
        cause = next((cause for start, cause in _CAUSES.items() for key in others if key.startswith(start)), None)
        raise LaunchError(
            cause or f"it is not a plain strided tensor on a GPU or the CPU, but {tensor.layout} on {tensor.device}"
        )
    _plain_key_sets.add(bits)


def _has_own_memory(tensor: Any) -> bool:
    """Of a subclass with its own `__torch_dispatch__`. A wrapper of other tensors has a storage at address 0."""
    try:
        storage = tensor.untyped_storage()
        if hasattr(tensor, "__tensor_flatten__") or storage.device.type == "meta":
            return False
        return bool(storage.data_ptr()) or not tensor.numel()
    except RuntimeError:
        return False


def is_being_traced() -> bool:
    """Whether torch records or fakes its operations. It would see a result's allocation, but not the launch."""
    core = sys.modules["torch"]._C
    if core._get_tracing_state():
        return True
    if not core._len_torch_dispatch_stack():
        return False
    modes = core._TorchDispatchModeKey
    return any(core._get_dispatch_mode(mode) is not None for mode in (modes.PROXY, modes.FAKE, modes.FUNCTIONAL))


def check_plain(tensor: Any) -> None:
    """Raises a `LaunchError` that says why, unless the tensor's address and strides reach its values."""
    torch, cls = sys.modules["torch"], type(tensor)
    if cls is not torch.Tensor:
        if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
            raise LaunchError("it belongs to a lazy module that has not run yet")
        if cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not _has_own_memory(tensor):
            remedy = _UNWRAPPING.get(cls.__name__, "Pass the plain tensor that it wraps.")
            raise LaunchError(f"it is a {cls.__name__}, a subclass with no memory of its own. {remedy}")
    _check_keys(tensor)
    if is_being_traced():
        raise LaunchError(
            "torch is tracing, and would leave the launch out. To be traced, a kernel must be a custom op: see "
            "ctm.torch_op."
        )


def check_storage(tensor: Any, end: int) -> None:
    """`end` is one past the last address of the tensor's elements."""
    storage = tensor.untyped_storage()
    start, size = storage.data_ptr(), storage.nbytes()
    if not start or not size:
        raise LaunchError("its storage has been freed, as FSDP does with a parameter that is not gathered")
    if end > start + size:
        raise LaunchError(f"its storage has been shrunk to {size} bytes, but its elements reach to byte {end - start}")


@functools.cache
def _views_only_mode() -> Callable[[], contextlib.AbstractContextManager[object]]:
    from torch.utils._python_dispatch import TorchDispatchMode

    class ViewsOnly(TorchDispatchMode):  # type: ignore[misc]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:  # or its first use would import dynamo, which takes seconds
            return False

        def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if operation.is_view:  # in inference mode so are `to` and `reshape`, which may copy
                result = operation(*args, **kwargs or {})
                views = result if isinstance(result, tuple | list) else [result]
                if all(view.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr() for view in views):
                    return result
            raise NotReplayable(f"it calls torch's {operation.overloadpacket.__name__}")

    return ViewsOnly


def views_only() -> contextlib.AbstractContextManager[object]:
    """Within it, an operation of torch that does more than make a view raises `NotReplayable`, and changes nothing."""
    return _views_only_mode()()


def torch_dtype(name: str) -> Any:
    torch = sys.modules["torch"]
    if hasattr(torch, name):
        return getattr(torch, name)
    if name == "float8_e8m0fnu":
        raise LaunchError(f"the scales of the MX formats need torch 2.7 or later, and this is {torch.__version__}")
    raise LaunchError(f"torch {torch.__version__} has no dtype {name}. Use NumPy arrays, or bytes.")
