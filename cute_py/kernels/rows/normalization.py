"""`softmax`, `rmsnorm` and `layernorm`: a reduction of each row, then a pass that scales it. They compute in f32."""

from __future__ import annotations

import math
import numbers
import operator
from typing import Unpack, overload

import numpy as np

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library

from .launch import choose_kept, float_output, with_axis_last
from .row import Row, RowConfig, RowTile, require_same_shape

_LOWEST = float(np.finfo(np.float32).min)  # as a row's maximum it stands in for -inf, which would give exp(-inf + inf)
Pair = tuple[ctm.Scalar, ctm.Scalar]
exp, fmax = ctm.math.fast.exp, ctm.math.fmax


def _merge_exponentials(a: Pair, b: Pair) -> Pair:
    """Each is a maximum, and the sum of exp(x - maximum)."""
    row_max = fmax(a[0], b[0])
    return row_max, a[1] * exp(a[0] - row_max) + b[1] * exp(b[0] - row_max)


@ctm.kernel
def softmax_kernel(x: cute.Tensor, out: cute.TensorMut, config: ctm.Const[RowConfig]) -> None:
    require_same_shape(x, out)
    row = Row(config, x.shape, lead=x)
    values = row.keep(x, outside=-math.inf)

    def add(so_far: Pair, tile: RowTile) -> Pair:
        (row_max, row_sum), scores = so_far, values(tile)
        new_max = fmax(row_max, scores.reduce(fmax))
        return new_max, row_sum * exp(row_max - new_max) + exp(scores - new_max).reduce(operator.add)

    nothing: Pair = ctm.Float32(_LOWEST), ctm.Float32(0)
    row_max, row_sum = row.reduce(row.fold(add, nothing), _merge_exponentials)
    scale = ctm.math.fast.reciprocal(row_sum)
    row.each(lambda tile: tile.store(row.of(out), exp(values(tile) - row_max) * scale))


def _require_one_per_column(x: cute.Tensor, *lines: cute.Tensor | None) -> None:
    for line in lines:
        if line is not None:
            ctm.require(line.rank == 1 and line.size == x.shape[-1], f"`{line.name}` must be as long as a row of `x`")


def _sum_of_squares(values: cute.Fragment) -> ctm.Scalar:
    return (values * values).reduce(operator.add)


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
    _require_one_per_column(x, weight)
    row = Row(config, x.shape, lead=x)
    own, added = row.keep(x), None if residual is None else row.keep(residual)

    def values(tile: RowTile) -> cute.Fragment:
        """The sum is rounded as it is stored, so the result is that of an addition followed by the norm."""
        if added is None:
            return own(tile)
        hidden: cute.Fragment = own(tile) + added(tile)
        return hidden if residual_out is None else hidden.to(residual_out.dtype).to(ctm.Float32)

    squares = row.fold(lambda total, tile: total + _sum_of_squares(values(tile)), ctm.Float32(0))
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
    _require_one_per_column(x, weight, bias)
    row = Row(config, x.shape, lead=x)
    values = row.keep(x)

    mean = row.sum(values) / ctm.Float32(row.length)
    # About the mean, since E[x²] - mean² cancels when the mean is large.
    squares = row.sum(lambda tile: cute.where(tile.inside, values(tile) - mean, 0) ** 2)
    scale = _inverse_deviation(squares, row.length, eps)
    row.each(lambda tile: tile.store(row.of(out), _affine((values(tile) - mean) * scale, tile, weight, bias)))


def _per_column(array: ctm.Array | None, name: str, x: ctm.ArrayView) -> ctm.ArrayView | None:
    return None if array is None else host.float_view(array, name, x.shape[-1:])


def _checked_eps(eps: float) -> float:
    if not isinstance(eps, numbers.Real) or not float(eps) >= 0:
        raise ctm.LaunchError(f"`eps` must be a number that is not negative, not {eps!r}")
    return float(eps)


@library.function(ops=[library.Op("softmax(Tensor x, SymInt axis=-1, bool batch_invariant=False) -> Tensor")])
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
    source, eps = host.float_view(x, "x"), _checked_eps(eps)
    scales = _per_column(weight, "weight", source)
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
    ops=[
        library.Op(
            "layernorm(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1e-5, "
            "bool batch_invariant=False) -> Tensor"
        )
    ]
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
    source, eps = host.float_view(x, "x"), _checked_eps(eps)
    scales, shifts = _per_column(weight, "weight", source), _per_column(bias, "bias", source)
    out, result = float_output(out, "out", source)
    host.require_one_device(x=source, weight=scales, bias=shifts, out=result)
    with host.written_safely(result, options, in_place=[source], apart=[scales, shifts]) as written:
        source, written = host.with_fewest_axes(source, written)
        config = choose_kept([source], [written], options, reductions=2, batch_invariant=batch_invariant)
        layernorm_kernel.launch(source, scales, shifts, written, eps, config, **options)
    return out
