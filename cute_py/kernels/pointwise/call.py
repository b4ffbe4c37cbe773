"""`elementwise`: any function of scalars, over tensors of any rank and strides."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Unpack

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library

ScalarFunction = Callable[..., ctm.Number]

THREADS = 256


@ctm.kernel(block=THREADS)
def elementwise_kernel(fn: ctm.Const[ScalarFunction], *inputs: cute.Tensor, out: cute.TensorMut) -> None:
    """Each thread takes one vector along the last axis."""
    for tensor in inputs:
        same = tensor.rank == out.rank and all(a == b for a, b in zip(tensor.shape, out.shape, strict=True))
        ctm.require(same, f"`{tensor.name}` must have the shape of `out`")
    width = max(cute.vector_size(tensor.dtype) for tensor in (*inputs, out))
    vectors = [tensor.T.zipped_divide((width,)) for tensor in inputs]
    results = out.T.zipped_divide((width,))
    count = results[0, None].size
    ctm.launch_with(grid=cute.ceil_div(count, THREADS))

    cute.follow_previous_kernel()
    index = ctm.thread.index_1d()
    if index < count:
        which = cute.idx2crd(index.to(count.dtype), results.shape[1])  # type: ignore[attr-defined]
        sources = [tensor.slice(((None,), which)) for tensor in vectors]
        destination = results.slice(((None,), which))
        left = out.shape[-1] - which[0] * width
        if left >= width:
            destination.store(cute.apply(fn, *(source.load() for source in sources)))
        else:
            for k in ctm.runtime_range(left, unroll=1):
                destination[k] = fn(*(source[k] for source in sources))


def identity(value: ctm.Number) -> ctm.Number:
    return value


def map_into(
    result: ctm.ArrayView, fn: ScalarFunction, inputs: Sequence[ctm.ArrayView], options: ctm.LaunchOptions
) -> None:
    """For views of one shape. In place is safe, but a shifted or reordered view would be overwritten unread."""
    with host.written_safely(result, options, in_place=inputs) as written:
        out, *sources = host.with_fewest_axes(written, *inputs, whole=0)
        elementwise_kernel.launch(fn, *sources, out=out, **options)


def _fake_backward(fn: object, gradient: object, tensors: Sequence[Any], wanted: Sequence[int]) -> object:
    return [tensors[position].new_empty(tensors[position].shape) for position in wanted]


_BACKWARD = "elementwise_backward(Function fn, Tensor gradient, Tensor[] tensors, SymInt[] wanted) -> Tensor[]"


@library.function(ops=[library.Op(_BACKWARD, _fake_backward)])
def elementwise_backward(
    fn: ScalarFunction,
    gradient: ctm.ArrayT,
    *tensors: ctm.Array,
    wanted: Sequence[int],
    **options: Unpack[ctm.LaunchOptions],
) -> tuple[ctm.ArrayT, ...]:
    """The gradients of the tensors at the `wanted` positions, from that of `elementwise(fn, *tensors)`."""
    incoming = ctm.as_array_view(gradient, "gradient")
    own = [ctm.as_array_view(tensor, f"tensors[{index}]") for index, tensor in enumerate(tensors)]
    inputs = [host.broadcast_view(view, f"tensors[{index}]", incoming.shape) for index, view in enumerate(own)]
    made = {position: ctm.empty(own[position].shape, own[position].dtype, like=incoming) for position in wanted}
    results = {position: ctm.as_array_view(new) for position, new in made.items()}
    host.store_gradients(results, fn, incoming, inputs, options)
    return tuple(made.values())


def _gradients(gradient: Any, arguments: Mapping[str, Any], needed: Collection[str]) -> dict[str, object]:
    fn, tensors, options = arguments["fn"], arguments["tensors"], library.launch_options(arguments)
    wanted = [position for position in range(len(tensors)) if f"tensors[{position}]" in needed]
    found = elementwise_backward(fn, gradient, *tensors, wanted=wanted, **options) if wanted else ()
    return {f"tensors[{position}]": own for position, own in zip(wanted, found, strict=True)}


def _fake(fn: ScalarFunction, tensors: Sequence[Any]) -> object:
    import torch

    dtype = ctm.result_type(fn, *(tensor.dtype for tensor in tensors))
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
    return tensors[0].new_empty(shape, dtype=getattr(torch, dtype.numpy.name))


@library.function(
    backward=ctm.Backward(_gradients),
    ops=[library.Op("elementwise(Function fn, Tensor[] tensors) -> Tensor", _fake, variant=ctm.result_type)],
)
def elementwise(
    fn: ScalarFunction, *tensors: ctm.ArrayT, out: ctm.ArrayT | None = None, **options: Unpack[ctm.LaunchOptions]
) -> ctm.ArrayT:
    """`fn` of the tensors' elements, broadcast as in NumPy. The result has the type that `fn` returns, or `out`'s.

    `options` are those of a launch: `arch`, `backend`, `device`, `stream` and `debug`.
    """
    if not callable(fn) or not tensors:
        raise ctm.LaunchError("elementwise takes a function and then at least one tensor")
    inputs = [ctm.as_array_view(tensor, f"tensors[{index}]") for index, tensor in enumerate(tensors)]
    try:
        shape = ctm.broadcast_shapes(*(view.shape for view in inputs))
    except ValueError as error:
        raise ctm.LaunchError(str(error)) from None
    if out is None:
        out = ctm.empty(shape, ctm.result_type(fn, *(view.dtype for view in inputs)), like=inputs[0])
    result = ctm.as_array_view(out, "out")
    try:
        inputs = [view.broadcast_to(result.shape) for view in inputs]
    except ValueError:
        raise ctm.LaunchError(f"`out` has the shape {result.shape}, but the result has {shape}") from None
    map_into(result, fn, inputs, options)
    return out
