"""`attention_varlen` and its backward: the kernels of `attention`, on one batch of packed sequences."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Unpack

import ctm_py as ctm
from cute_py import host, library

from .arguments import Window, check_operands, checked_scoring, chosen_mma, tile_head_dims
from .backward import BackwardCall, fake_gradients, in_two_passes, view_like
from .call import choose_attention
from .mma_sync_backward import mma_sync_attention_backward
from .packing import Packing, check_offsets


def _as_batch(view: ctm.ArrayView) -> ctm.ArrayView:
    """(heads, tokens, ...) as a batch of one."""
    return view.with_layout((1, *view.shape), (view.strides[0], *view.strides))


def _by_head(view: ctm.ArrayView) -> ctm.ArrayView:
    return _as_batch(view.permute(1, 0, 2))


def _checked(q: ctm.Array, k: ctm.Array, v: ctm.Array) -> list[ctm.ArrayView]:
    views = [ctm.as_array_view(tensor, name) for name, tensor in zip("qkv", (q, k, v), strict=True)]
    for name, view in zip("qkv", views, strict=True):
        if len(view.shape) != 3:
            raise ctm.LaunchError(f"`{name}` must be (tokens, heads, head size), but it is {view.shape}")
    check_operands(*map(_by_head, views), shown=[view.shape for view in views])
    return views


def _checked_offsets(cu_seqlens_q: ctm.Array, cu_seqlens_k: ctm.Array) -> list[Any]:
    views = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    queries, keys = offsets = [ctm.as_array_view(array, name) for name, array in views.items()]
    for name, view in zip(views, offsets, strict=True):
        if len(view.shape) != 1 or not view.size or view.dtype not in (ctm.Int32, ctm.Int64):
            raise ctm.LaunchError(
                f"`{name}` must be (sequences + 1,) of i32 or i64, not {view.shape} of {view.dtype.short_name}"
            )
    if queries.shape != keys.shape:
        raise ctm.LaunchError(f"`cu_seqlens_q` has {queries.size} offsets, but `cu_seqlens_k` has {keys.size}")
    return offsets


def _gradients(gradient: Any, arguments: Mapping[str, Any], needed: Collection[str]) -> dict[str, object]:
    given: Any = [arguments[name] for name in ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k")]
    shared: dict[str, Any] = {name: arguments[name] for name in ("causal", "scale", "window")}
    shared |= library.launch_options(arguments)
    if isinstance(gradient, tuple):
        (d_out, shared["d_lse"]), results = gradient, (arguments["result0"], arguments["result1"])
    else:  # the op that has one result was called by name
        d_out, results = gradient, attention_varlen(*given, **{**shared, "return_lse": True})
    d_out = results[0].new_zeros(results[0].shape) if d_out is None else d_out
    given = d_out, *given[:3], *results, *given[3:]
    found: Any = attention_varlen_backward(*given, **shared)
    return {name: own for name, own in zip("qkv", found, strict=True) if name in needed}


def _fake(q: Any, k: Any, v: Any, *rest: object, **named: object) -> object:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def _fake_with_lse(q: Any, k: Any, v: Any, *rest: object, **named: object) -> object:
    import torch

    return _fake(q, k, v), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


_OPERANDS = "Tensor q, Tensor k, Tensor v"
_MASK = "Tensor cu_seqlens_q, Tensor cu_seqlens_k, bool causal=False, float? scale=None, SymInt? window=None"


@library.function(
    needs=["mma.sync"],
    autocasts=["q", "k", "v"],
    backward=ctm.Backward(
        _gradients,
        covers=lambda arguments: all(hasattr(arguments[name], "requires_grad") for name in "qkv"),
        keeps_result=True,
        extra_keywords=lambda keywords: {} if keywords.get("return_lse") else {"return_lse": True},
    ),
    ops=[
        library.Op(f"attention_varlen({_OPERANDS}, {_MASK}) -> Tensor", _fake),
        library.Op(
            f"attention_varlen_with_lse({_OPERANDS}, {_MASK}, bool return_lse=True) -> (Tensor, Tensor)", _fake_with_lse
        ),
    ],
)
def attention_varlen(
    q: ctm.Array,
    k: ctm.Array,
    v: ctm.Array,
    cu_seqlens_q: ctm.Array,
    cu_seqlens_k: ctm.Array,
    causal: bool = False,
    *,
    scale: float | None = None,
    window: Window = None,
    return_lse: bool = False,
    out: ctm.Array | None = None,
    **options: Unpack[ctm.LaunchOptions],
) -> Any:
    """`attention` of each of the sequences that are packed in (tokens, heads, head size).

    Sequence s has the queries from `cu_seqlens_q[s]` to `cu_seqlens_q[s + 1]`, and its keys likewise. Queries after the
    last offset give zeros. With `return_lse` the result is (out, lse), and `lse` is (heads, tokens).
    """
    operands, offsets = _checked(q, k, v), _checked_offsets(cu_seqlens_q, cu_seqlens_k)
    (tokens, heads, head_dim), (keys, _, value_dim) = operands[0].shape, operands[2].shape
    scoring, _ = checked_scoring(head_dim, causal, scale, window, None, ())
    out, result = host.output(out, "out", (tokens, heads, value_dim), operands[0])
    lse: Any = host.output(None, "lse", (heads, tokens), operands[0], ctm.Float32) if return_lse else (None, None)
    target, _ = ctm.placement(*operands, *offsets, result, **options)
    library.require_target(attention_varlen, target)
    mma = "wgmma" if chosen_mma(target, None) == "wgmma" else "mma.sync"
    kernel, config = choose_attention(target, head_dim, mma, value_dim)
    tile_dim, tile_value_dim = tile_head_dims(head_dim, value_dim)

    packing = Packing(*offsets)
    check_offsets.launch(packing, tokens, keys, **options)
    if not result.size or not keys:
        host.fill(result, 0.0, options)
        if return_lse:
            host.fill(lse[1], -math.inf, options)
    else:
        operands = [_by_head(host.loadable(view, options, rows_only=True)) for view in operands]
        with host.written_safely(result, options, apart=[*operands, *offsets], tma=True) as written:
            log_sums = _as_batch(lse[1]) if return_lse else None
            given = _by_head(written), scoring, log_sums, tile_dim, config, tile_value_dim, packing
            kernel.launch(*operands, *given, **options)
    return (out, lse[0]) if return_lse else out


@library.function(
    needs=["mma.sync"],
    writes=[],
    ops=[
        library.Op(
            f"attention_varlen_backward(Tensor d_out, {_OPERANDS}, Tensor out, Tensor lse, {_MASK}, "
            "Tensor? d_lse=None) -> (Tensor, Tensor, Tensor)",
            fake_gradients,
        )
    ],
)
def attention_varlen_backward(
    d_out: ctm.Array,
    q: ctm.ArrayT,
    k: ctm.Array,
    v: ctm.Array,
    out: ctm.Array,
    lse: ctm.Array,
    cu_seqlens_q: ctm.Array,
    cu_seqlens_k: ctm.Array,
    causal: bool = False,
    *,
    d_lse: ctm.Array | None = None,
    scale: float | None = None,
    window: Window = None,
    **options: Unpack[ctm.LaunchOptions],
) -> tuple[ctm.ArrayT, ctm.ArrayT, ctm.ArrayT]:
    """(dq, dk, dv) of `out, lse = attention_varlen(...)`, from the gradients of those results."""
    operands, offsets = _checked(q, k, v), _checked_offsets(cu_seqlens_q, cu_seqlens_k)
    lead, (tokens, heads, head_dim), (keys, _, value_dim) = operands[0], operands[0].shape, operands[2].shape
    for name, array in (("out", out), ("d_out", d_out)):
        operands.append(view_like(array, name, (tokens, heads, value_dim), lead.dtype))
    log_sums = _as_batch(view_like(lse, "lse", (heads, tokens), ctm.Float32))
    d_log_sums = None if d_lse is None else _as_batch(view_like(d_lse, "d_lse", (heads, tokens), ctm.Float32))
    scoring = replace(checked_scoring(head_dim, causal, scale, window, None, ())[0], modify=None)
    target, _ = ctm.placement(*operands, *offsets, log_sums, d_log_sums or log_sums, **options)
    library.require_target(attention_varlen_backward, target)
    made: list[tuple[Any, ctm.ArrayView]] = [host.output(None, "", view.shape, lead) for view in operands[:3]]

    packing = Packing(*offsets)
    check_offsets.launch(packing, tokens, keys, **options)
    if not lead.size or not keys:
        for _, gradient in made:
            host.fill(gradient, 0.0, options)
    else:
        loadable = [_by_head(host.loadable(view, options, rows_only=True)) for view in operands]
        tile_dim = tile_head_dims(*[max(head_dim, value_dim)] * 2)[0]
        call = BackwardCall._make((*loadable, log_sums, d_log_sums, scoring, tile_dim, options))
        kernel, gradients = mma_sync_attention_backward, [_by_head(view) for _, view in made]
        in_two_passes(call, gradients, kernel, packing)
    return made[0][0], made[1][0], made[2][0]
