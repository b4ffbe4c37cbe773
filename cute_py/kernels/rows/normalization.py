"""`softmax`, `rmsnorm` and `layernorm`: a reduction of each row, then a pass that scales it. They compute in f32."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, Unpack, overload

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library

from .gradients import layernorm_backward, rmsnorm_backward, softmax_backward
from .launch import checked_eps, choose_kept, float_output, per_column, with_axis_last
from .online_softmax import max_and_sum
from .row import Row, RowConfig, RowTile, require_one_per_column, require_same_shape

Arguments = Mapping[str, Any]


@ctm.kernel
def softmax_kernel(x: cute.Tensor, out: cute.TensorMut, config: ctm.Const[RowConfig]) -> None:
    require_same_shape(x, out)
    row = Row(config, x.shape, lead=x)
    values = row.keep(x, outside=-math.inf)
    row_max, row_sum = max_and_sum(row, values)
    scale = ctm.math.fast.reciprocal(row_sum)
    row.each(lambda tile: tile.store(row.of(out), ctm.math.fast.exp(values(tile) - row_max) * scale))


def _own_squares(row: Row, values: Callable[[RowTile], cute.Fragment]) -> ctm.Scalar:
    """Their sum over this thread's columns."""

    def add(total: ctm.Scalar, tile: RowTile) -> ctm.Scalar:
        for value in values(tile):
            total = ctm.math.fma(value, value, total)
        return total

    nothing: ctm.Scalar = ctm.Float32(0)
    return row.fold(add, nothing)


def _inverse_deviation(squares: ctm.Scalar, length: ctm.Index, eps: ctm.Scalar) -> ctm.Scalar:
    return ctm.math.fast.rsqrt(ctm.math.fast.divide(squares, ctm.Float32(length)) + eps)


def _affine(
    values: cute.Fragment, tile: RowTile, weight: cute.Tensor | None, bias: cute.Tensor | None
) -> cute.Fragment:
    values = values if weight is None else values * tile.load(weight)
    return values if bias is None else values + tile.load(bias)


@ctm.kernel
def rmsnorm_kernel(
    x: cute.Tensor,
    weight: cute.Tensor | None,
    out: cute.TensorMut,
    eps: ctm.Float32,
    residual: cute.Tensor | None,
    residual_out: cute.TensorMut | None,
    config: ctm.Const[RowConfig],
) -> None:
    require_same_shape(x, out, residual, residual_out)
    require_one_per_column(x, weight)
    row = Row(config, x.shape, lead=x)
    own, added = row.keep(x), None if residual is None else row.keep(residual)

    def values(tile: RowTile) -> cute.Fragment:
        """The sum is rounded as it is stored, so the result is that of an addition followed by the norm."""
        if added is None:
            return own(tile)
        hidden: cute.Fragment = own(tile) + added(tile)
        return hidden if residual_out is None else hidden.to(residual_out.dtype).to(ctm.Float32)

    squares = _own_squares(row, values)
    weights = None if weight is None else row.fetch(weight)
    scale = _inverse_deviation(row.reduce(squares), row.length, eps)

    def write(tile: RowTile) -> None:
        hidden = values(tile)
        tile.store(row.of(out), hidden * scale if weights is None else hidden * scale * weights(tile))
        if residual_out is not None:
            tile.store(row.of(residual_out), hidden)

    row.each(write)


@ctm.kernel
def layernorm_kernel(
    x: cute.Tensor,
    weight: cute.Tensor | None,
    bias: cute.Tensor | None,
    out: cute.TensorMut,
    eps: ctm.Float32,
    config: ctm.Const[RowConfig],
) -> None:
    require_same_shape(x, out)
    require_one_per_column(x, weight, bias)
    row = Row(config, x.shape, lead=x)
    values = row.keep(x)

    mean = row.sum(values) / ctm.Float32(row.length)
    # About the mean, since E[x²] - mean² cancels when the mean is large.
    squares = _own_squares(row, lambda tile: cute.where(tile.inside, values(tile) - mean, 0))
    scale = _inverse_deviation(row.reduce(squares), row.length, eps)
    row.each(lambda tile: tile.store(row.of(out), _affine((values(tile) - mean) * scale, tile, weight, bias)))


def _softmax_gradients(gradient: ctm.Array, arguments: Arguments, needed: Collection[str]) -> Arguments:
    options, invariant = library.launch_options(arguments), arguments["batch_invariant"]
    return {
        "x": softmax_backward(gradient, arguments["result"], arguments["axis"], batch_invariant=invariant, **options)
    }


def _rmsnorm_gradients(gradient: Any, arguments: Arguments, needed: Collection[str]) -> Arguments:
    has_sum, options = arguments.get("residual") is not None, library.launch_options(arguments)
    x, (gradient, of_sum) = (arguments["result1"], gradient) if has_sum else (arguments["x"], (gradient, None))
    weight, eps, frozen = arguments["weight"], arguments["eps"], "weight" not in needed
    d_x, d_weight = rmsnorm_backward(gradient, x, weight, eps, residual_gradient=of_sum, frozen=frozen, **options)
    return {name: d_weight if name == "weight" else d_x for name in needed}


def _saved_by_rmsnorm(arguments: Arguments) -> Collection[str]:
    return "weight", "x" if arguments.get("residual") is None else "result1"


def _layernorm_gradients(gradient: ctm.Array, arguments: Arguments, needed: Collection[str]) -> Arguments:
    names, frozen = ("x", "weight", "bias"), "weight" not in needed and "bias" not in needed
    x, weight, bias = (arguments[name] for name in names)
    options = library.launch_options(arguments)
    found = layernorm_backward(gradient, x, weight, bias, arguments["eps"], frozen=frozen, **options)
    return {name: found[names.index(name)] for name in needed}


@library.function(
    backward=ctm.Backward(_softmax_gradients, keeps_result=True, saves=lambda arguments: ["result"]),
    ops=[library.Op("softmax(Tensor x, SymInt axis=-1, bool batch_invariant=False) -> Tensor")],
)
def softmax(
    x: ctm.ArrayT,
    axis: int = -1,
    *,
    out: ctm.ArrayT | None = None,
    batch_invariant: bool = False,
    **options: Unpack[ctm.LaunchOptions],
) -> ctm.ArrayT:
    """exp(x) / sum(exp(x)) along an axis. As in torch, -inf gives 0, and a row of nothing else gives NaN.

    With `batch_invariant`, a row's bits depend on neither the other rows nor where it lies in memory.
    `options` are those of a launch: `arch`, `backend`, `device`, `stream` and `debug`.
    """
    source = host.float_view(x, "x")
    out, result = float_output(out, "out", source)
    host.require_one_device(x=source, out=result)
    with host.written_safely(result, options, in_place=[source]) as written:
        source, written = host.with_fewest_axes(with_axis_last(source, axis), with_axis_last(written, axis))
        config = choose_kept([source], [written], options, batch_invariant=batch_invariant, compute_bound=True)
        softmax_kernel.launch(source, written, config, **options)
    return out


@overload
def rmsnorm(
    x: ctm.ArrayT,
    weight: ctm.Array | None = ...,
    eps: float = ...,
    *,
    residual: None = ...,
    out: ctm.ArrayT | None = ...,
    residual_out: None = ...,
    batch_invariant: bool = ...,
    **options: Unpack[ctm.LaunchOptions],
) -> ctm.ArrayT: ...
@overload
def rmsnorm(
    x: ctm.ArrayT,
    weight: ctm.Array | None = ...,
    eps: float = ...,
    *,
    residual: ctm.Array,
    out: ctm.ArrayT | None = ...,
    residual_out: ctm.ArrayT | None = ...,
    batch_invariant: bool = ...,
    **options: Unpack[ctm.LaunchOptions],
) -> tuple[ctm.ArrayT, ctm.ArrayT]: ...
@library.function(
    writes=["out", "residual_out"],
    backward=ctm.Backward(_rmsnorm_gradients, keeps_result=True, saves=_saved_by_rmsnorm),
    ops=[
        library.Op("rmsnorm(Tensor x, Tensor? weight=None, float eps=1e-6, bool batch_invariant=False) -> Tensor"),
        library.Op(
            "add_rmsnorm(Tensor x, Tensor residual, Tensor? weight=None, float eps=1e-6, "
            "bool batch_invariant=False) -> (Tensor, Tensor)",
            lambda x, residual, *rest: (x.new_empty(x.shape), residual.new_empty(residual.shape)),
        ),
    ],
)
def rmsnorm(
    x: ctm.ArrayT,
    weight: ctm.Array | None = None,
    eps: float = 1e-6,
    *,
    residual: ctm.Array | None = None,
    out: ctm.ArrayT | None = None,
    residual_out: ctm.ArrayT | None = None,
    batch_invariant: bool = False,
    **options: Unpack[ctm.LaunchOptions],
) -> ctm.ArrayT | tuple[ctm.ArrayT, ctm.ArrayT]:
    """x / sqrt(mean(x²) + eps) * weight, along the last axis.

    With `residual`, it normalises x + residual and returns (result, that sum). The sum has the type of `residual`, or
    goes to `residual_out`, which may be `residual` itself. `batch_invariant` and `options` are as in `softmax`.
    """
    source, eps = host.float_view(x, "x"), checked_eps(eps)
    scales = per_column(weight, "weight", source)
    out, result = float_output(out, "out", source)
    if residual is None:
        if residual_out is not None:
            raise ctm.LaunchError("`residual_out` takes the sum of `x` and `residual`, but there is no `residual`")
        host.require_one_device(x=source, weight=scales, out=result)
        with host.written_safely(result, options, in_place=[source], apart=[scales]) as written:
            source, written = host.with_fewest_axes(source, written)
            config = choose_kept([source], [written], options, batch_invariant=batch_invariant)
            rmsnorm_kernel.launch(source, scales, written, eps, None, None, config, **options)
        return out

    added = host.float_view(residual, "residual", source.shape)
    residual_out, hidden = float_output(residual_out, "residual_out", added)
    host.require_one_device(x=source, weight=scales, residual=added, out=result, residual_out=hidden)
    if hidden.address == result.address and hidden.size:
        raise ctm.LaunchError("`out` and `residual_out` are the same memory")
    with (
        host.written_safely(result, options, in_place=[source, added], apart=[scales, hidden]) as written,
        host.written_safely(hidden, options, in_place=[source, added], apart=[scales]) as summed,
    ):
        source, added, written, summed = host.with_fewest_axes(source, added, written, summed)
        config = choose_kept([source, added], [written, summed], options, batch_invariant=batch_invariant)
        rmsnorm_kernel.launch(source, scales, written, eps, added, summed, config, **options)
    return out, residual_out


@library.function(
    backward=ctm.Backward(_layernorm_gradients),
    ops=[
        library.Op(
            "layernorm(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1e-5, "
            "bool batch_invariant=False) -> Tensor"
        )
    ],
)
def layernorm(
    x: ctm.ArrayT,
    weight: ctm.Array | None = None,
    bias: ctm.Array | None = None,
    eps: float = 1e-5,
    *,
    out: ctm.ArrayT | None = None,
    batch_invariant: bool = False,
    **options: Unpack[ctm.LaunchOptions],
) -> ctm.ArrayT:
    """(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias, along the last axis.

    `batch_invariant` and `options` are as in `softmax`.
    """
    source, eps = host.float_view(x, "x"), checked_eps(eps)
    scales, shifts = per_column(weight, "weight", source), per_column(bias, "bias", source)
    out, result = float_output(out, "out", source)
    host.require_one_device(x=source, weight=scales, bias=shifts, out=result)
    with host.written_safely(result, options, in_place=[source], apart=[scales, shifts]) as written:
        source, written = host.with_fewest_axes(source, written)
        config = choose_kept([source], [written], options, reductions=2, batch_invariant=batch_invariant)
        layernorm_kernel.launch(source, scales, shifts, written, eps, config, **options)
    return out
