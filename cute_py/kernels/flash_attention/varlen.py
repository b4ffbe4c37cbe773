"""`attention_varlen` and its backward: the kernels of `attention`, on one batch of packed sequences."""

from __future__ import annotations

from typing import Any, Unpack

import ctm_py as ctm
from cute_py import host, library

from .arguments import (
    Window,
    check_operands,
    checked_learned,
    checked_scoring,
    chosen_mma,
    fill_for_no_keys,
    new_gradients,
    tile_head_dims,
    view_like,
)
from .autograd import backward_by, backward_ops, forward_ops
from .backward_launches import BackwardCall, launch_backward
from .call import choose_attention
from .packing import Offsets, Packing, list_tiles
from .problem import AttentionConfig, check_config
from .softmax import ScoreMod

WAVES = 2  # the heads of a sequence that go together have so many tiles for each SM, and their keys fit the L2 cache

_OPERANDS = "Tensor q, Tensor k, Tensor v"
_OFFSETS = "Tensor cu_seqlens_q, Tensor cu_seqlens_k"
_MASK = "bool causal=False, float? scale=None, SymInt? window=None"


def as_batch(view: ctm.ArrayView) -> ctm.ArrayView:
    """(heads, tokens, ...) as a batch of one."""
    return view.with_layout((1, *view.shape), (view.strides[0], *view.strides))


def by_head(view: ctm.ArrayView) -> ctm.ArrayView:
    return as_batch(view.permute(1, 0, 2))


def _checked(q: ctm.Array, k: ctm.Array, v: ctm.Array) -> list[ctm.ArrayView]:
    views = [ctm.as_array_view(tensor, name) for name, tensor in zip("qkv", (q, k, v), strict=True)]
    for name, view in zip("qkv", views, strict=True):
        if len(view.shape) != 3:
            raise ctm.LaunchError(f"`{name}` must be (tokens, heads, head size), but it is {view.shape}")
    check_operands(*map(by_head, views), shown=[view.shape for view in views])
    return views


def _checked_offsets(cu_seqlens_q: ctm.Array, cu_seqlens_k: ctm.Array) -> tuple[Any, Any]:
    views = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    queries, keys = offsets = [ctm.as_array_view(array, name) for name, array in views.items()]
    for name, view in zip(views, offsets, strict=True):
        if len(view.shape) != 1 or not view.size or view.dtype not in (ctm.Int32, ctm.Int64):
            raise ctm.LaunchError(
                f"`{name}` must be (sequences + 1,) of i32 or i64, not {view.shape} of {view.dtype.short_name}"
            )
    if queries.shape != keys.shape:
        raise ctm.LaunchError(f"`cu_seqlens_q` has {queries.size} offsets, but `cu_seqlens_k` has {keys.size}")
    return queries, keys


@library.function(
    needs=["mma.sync"],
    writes=[],
    ops=backward_ops(
        "attention_varlen_backward",
        f"Tensor d_out, {_OPERANDS}, Tensor out, Tensor lse, {_OFFSETS}",
        f"{_MASK}, Tensor? d_lse=None, bool deterministic=True",
    ),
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
    score_mod: ScoreMod | None = None,
    score_inputs: tuple[ctm.Array, ...] = (),
    sinks: ctm.Array | None = None,
    learned: tuple[int, ...] = (),
    deterministic: bool = True,
    mma: str | None = None,
    **options: Unpack[ctm.LaunchOptions],
) -> tuple[ctm.ArrayT, ...]:
    """As `attention_backward`, of `out, lse = attention_varlen(...)`."""
    operands, starts = _checked(q, k, v), _checked_offsets(cu_seqlens_q, cu_seqlens_k)
    lead, (tokens, heads, head_dim), (keys, _, value_dim) = operands[0], operands[0].shape, operands[2].shape
    for name, array in (("out", out), ("d_out", d_out)):
        operands.append(view_like(array, name, (tokens, heads, value_dim), lead.dtype))
    log_sums = as_batch(view_like(lse, "lse", (heads, tokens), ctm.Float32))
    d_log_sums = None if d_lse is None else as_batch(view_like(d_lse, "d_lse", (heads, tokens), ctm.Float32))
    scoring, inputs = checked_scoring(head_dim, causal, scale, window, score_mod, score_inputs, sinks, heads)
    target, sms = ctm.placement(*operands, *starts, log_sums, d_log_sums or log_sums, *inputs, **options)
    library.require_target(attention_varlen_backward, target)
    learned = checked_learned(learned, scoring, deterministic)
    returned, gradients = new_gradients(operands[:3], scoring, learned)
    offsets = Offsets.on_host(*starts, tokens, keys)
    call = BackwardCall._make((*map(by_head, operands), log_sums, d_log_sums, scoring, learned, offsets, options))
    launch_backward(call, [*map(by_head, gradients[:3]), *gradients[3:]], chosen_mma(target, mma), deterministic, sms)
    return returned


def _forward(*given: Any, **named: Any) -> Any:
    return attention_varlen(*given, **named)


@library.function(
    needs=["mma.sync"],
    autocasts=["q", "k", "v"],
    backward=backward_by(
        attention_varlen_backward,
        _forward,
        offsets=("cu_seqlens_q", "cu_seqlens_k"),
    ),
    ops=forward_ops("attention_varlen", f"{_OPERANDS}, {_OFFSETS}", _MASK, later="bool deterministic=True, "),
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
    score_mod: ScoreMod | None = None,
    score_inputs: tuple[ctm.Array, ...] = (),
    sinks: ctm.Array | None = None,
    return_lse: bool = False,
    out: ctm.Array | None = None,
    deterministic: bool = True,
    mma: str | None = None,
    config: AttentionConfig | None = None,
    **options: Unpack[ctm.LaunchOptions],
) -> Any:
    """`attention` of each of the sequences that are packed in (tokens, heads, head size).

    Sequence s has the queries from `cu_seqlens_q[s]` to `cu_seqlens_q[s + 1]`, and its keys likewise. Queries after the
    last offset give zeros. `score_mod` gets s as its batch, and indices within that sequence. With `return_lse` the
    result is (out, lse), and `lse` is (heads, tokens).
    """
    operands, starts = _checked(q, k, v), _checked_offsets(cu_seqlens_q, cu_seqlens_k)
    (tokens, heads, head_dim), (keys, _, value_dim) = operands[0].shape, operands[2].shape
    scoring, inputs = checked_scoring(head_dim, causal, scale, window, score_mod, score_inputs, sinks, heads)
    check_config(config)
    out, result = host.output(out, "out", (tokens, heads, value_dim), operands[0], operands[0].dtype)
    lse: Any = host.output(None, "lse", (heads, tokens), operands[0], ctm.Float32) if return_lse else (None, None)
    log_sums = as_batch(lse[1]) if return_lse else None
    target, sms = ctm.placement(*operands, *starts, result, *inputs, **options)
    library.require_target(attention_varlen, target)
    kernel, default = choose_attention(target, head_dim, mma, value_dim)
    config, (tile_dim, tile_value_dim) = config or default, tile_head_dims(head_dim, value_dim)

    offsets = Offsets.on_host(*starts, tokens, keys)
    packing = Packing.empty(tokens, offsets, config.tile[0])
    list_tiles.launch(offsets, packing, None, config.tile[0], WAVES * sms, **options)
    if not result.size or not keys:
        fill_for_no_keys(result, log_sums, scoring, options)
    else:
        operands = [by_head(host.loadable(view, options, rows_only=True)) for view in operands]
        with host.written_safely(result, options, apart=[*operands, *inputs], tma=True) as written:
            given = by_head(written), scoring, log_sums, tile_dim, config, tile_value_dim, packing
            kernel.launch(*operands, *given, **options)
    return (out, lse[0]) if return_lse else out
