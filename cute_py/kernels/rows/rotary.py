"""`rope`: rotary position embedding."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, Unpack

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library

from .launch import choose_streamed, float_output
from .row import Row, RowConfig, require_same_shape


@ctm.kernel
def rope_kernel(
    x: cute.Tensor,
    cos: cute.Tensor,
    sin: cute.Tensor,
    positions: cute.Tensor | None,
    out: cute.TensorMut,
    interleaved: ctm.Const[bool],
    config: ctm.Const[RowConfig],
    inverse: ctm.Const[bool] = False,
) -> None:
    """A row's columns are its pairs. `positions` has one column, with the row of the tables for each row of `x`."""
    require_same_shape(x, out)
    require_same_shape(cos, sin)
    ctm.require(x.shape[-1] == 2 * cos.shape[-1], "a row of `x` must be twice as long as one of `cos`")
    by_row = cos if positions is None else positions
    same = by_row.rank == x.rank and all(a == b for a, b in zip(by_row.shape[:-1], x.shape[:-1], strict=True))
    ctm.require(same, f"`{by_row.name}` must have a row for each row of `x`")
    if positions is not None:
        ctm.require(cos.rank == 2 and positions.shape[-1] == 1, "`cos` must be a matrix, and `positions` one column")
    row = Row(config, (*x.shape[:-1], x.shape[-1] // 2))

    if positions is None:
        cosines, sines = row.of(cos), row.of(sin)
    else:
        position = row.of(positions)[0]
        assert 0 <= position < cos.shape[0], "a position lies outside the tables `cos` and `sin`"
        cosines, sines = cos[position, None], sin[position, None]
    source, destination = row.of(x), row.of(out)

    for tile in row:
        c, s = tile.load(cosines).to(ctm.Float32), tile.load(sines).to(ctm.Float32)
        if interleaved:
            pairs = tile.doubled().load(source).reshape((2, c.shape))
            a, b = pairs[0, None].reshape(c.shape), pairs[1, None].reshape(c.shape)
        else:
            a, b = tile.load(source), tile.load(source.domain_offset(row.length))
        a, b = (a * c + b * s, b * c - a * s) if inverse else (a * c - b * s, b * c + a * s)
        if interleaved:
            tile.doubled().store(destination, cute.Fragment([v for pair in zip(a, b, strict=True) for v in pair]))
        else:
            tile.store(destination, a)
            tile.store(destination.domain_offset(row.length), b)


def _for_each_row(view: ctm.ArrayView, name: str, x: ctm.ArrayView, own_axes: int) -> ctm.ArrayView:
    """With `x`'s leading axes, and one last axis."""
    lined = view if own_axes else view.with_layout((*view.shape, 1), (*view.strides, 1))
    try:
        return lined.broadcast_to((*x.shape[:-1], lined.shape[-1]))
    except ValueError:
        raise ctm.LaunchError(
            f"`{name}` has the shape {view.shape}, which does not broadcast over the rows of `x`, {x.shape[:-1]}"
        ) from None


def _gradients(gradient: ctm.Array, arguments: Mapping[str, Any], needed: Collection[str]) -> dict[str, object]:
    """A rotation's transpose is its inverse."""
    cos, sin, positions, interleaved = (arguments[name] for name in ("cos", "sin", "positions", "interleaved"))
    options, inverse = library.launch_options(arguments), not arguments["inverse"]
    return {"x": rope(gradient, cos, sin, positions, interleaved=interleaved, inverse=inverse, **options)}


def _has_fixed_tables(arguments: Mapping[str, Any]) -> bool:
    return not any(getattr(arguments[name], "requires_grad", False) for name in ("cos", "sin"))


@library.function(
    backward=ctm.Backward(_gradients, covers=_has_fixed_tables, saves=lambda arguments: ["cos", "sin", "positions"]),
    ops=[
        library.Op(
            "rope(Tensor x, Tensor cos, Tensor sin, Tensor? positions=None, bool interleaved=False, "
            "bool inverse=False) -> Tensor"
        )
    ],
)
def rope(
    x: ctm.ArrayT,
    cos: ctm.Array,
    sin: ctm.Array,
    positions: ctm.Array | None = None,
    *,
    interleaved: bool = False,
    inverse: bool = False,
    out: ctm.ArrayT | None = None,
    **options: Unpack[ctm.LaunchOptions],
) -> ctm.ArrayT:
    """Turns each pair (a, b) of the last axis into (a cos - b sin, b cos + a sin).

    `cos` and `sin` have a column for each of n pairs. Pair i is the elements (i, n + i), or if `interleaved`
    (2i, 2i + 1), and elements from 2n on are copied. `positions` broadcasts to `x.shape[:-1]` and picks each row's
    row of the tables. Without it the tables themselves broadcast over the rows. With `inverse` it turns the other
    way, which is also its backward. `options` are those of a launch.
    """
    source, cosines = host.float_view(x, "x"), host.float_view(cos, "cos")
    sines, pairs, size = host.float_view(sin, "sin", cosines.shape), cosines.shape[-1], source.shape[-1]
    if 2 * pairs > size:
        raise ctm.LaunchError(
            f"`cos` has {pairs} columns, one for each pair, but a row of `x` holds only {size // 2} pairs. "
            "If the table repeats itself, as in transformers, pass its first half."
        )
    places = None if positions is None else ctm.as_array_view(positions, "positions")
    if places is None:
        cosines, sines = _for_each_row(cosines, "cos", source, 1), _for_each_row(sines, "sin", source, 1)
    elif places.dtype not in (ctm.Int32, ctm.Int64):
        raise ctm.LaunchError(f"`positions` holds {places.dtype.short_name}, but must hold i32 or i64")
    elif len(cosines.shape) != 2:
        raise ctm.LaunchError(f"with `positions`, `cos` must be a table of (positions, pairs), not {cosines.shape}")
    else:
        places = _for_each_row(places, "positions", source, 0)
    out, result = float_output(out, "out", source)
    host.require_one_device(x=source, cos=cosines, sin=sines, positions=places, out=result)

    with host.written_safely(result, options, in_place=[source], apart=[cosines, sines, places]) as written:
        if 2 * pairs < size and not host.is_same_view(written, source):
            host.copy_into(host.columns(written, 2 * pairs, size), host.columns(source, 2 * pairs, size), options)
        turned = host.columns(source, 0, 2 * pairs), host.columns(written, 0, 2 * pairs)
        if places is None:
            source, written, cosines, sines = host.with_fewest_axes(*turned, cosines, sines)
        else:
            source, written, places = host.with_fewest_axes(*turned, places)
        config = choose_streamed(source, pairs)
        rope_kernel.launch(source, cosines, sines, places, written, bool(interleaved), config, bool(inverse), **options)
    return out
