"""`attention`: checks the operands, brings them into a form that the kernels take, and launches the target's."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal, Unpack, overload

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library

from .arguments import HEAD_DIMS, Window, checked_scoring, results_of, tile_head_dim
from .mma_sync import mma_sync_attention
from .problem import MOST_TOKENS, AttentionConfig
from .softmax import MOST_SLACK, ScoreMod
from .tcgen05 import blackwell_attention
from .wgmma import hopper_attention

_HEAD_DIM_UNIT = cute.vector_size(ctm.Float16)

_KERNELS: dict[cute.MmaKind, tuple[ctm.Kernel, tuple[AttentionConfig, AttentionConfig]]] = {
    # With the default configuration for each of `HEAD_DIMS`.
    "wgmma": (hopper_attention, (AttentionConfig((128, 128), stages=4), AttentionConfig((128, 96)))),
    "tcgen05": (blackwell_attention, (AttentionConfig((256, 64), stages=4),) * 2),
    "mma.sync": (mma_sync_attention, (AttentionConfig((64, 64)),) * 2),
}


def choose_attention(target: ctm.Target, head_dim: int, mma: str | None = None) -> tuple[ctm.Kernel, AttentionConfig]:
    """The kernel and its default configuration."""
    try:
        kernel, configs = _KERNELS[cute.mma_kind(target, mma)]
    except ctm.KernelError as error:
        raise ctm.LaunchError(error.cause) from None
    return kernel, configs[head_dim > HEAD_DIMS[0]]


def _check_operands(q: ctm.ArrayView, k: ctm.ArrayView, v: ctm.ArrayView) -> None:
    for name, view in zip("qkv", (q, k, v), strict=True):
        if len(view.shape) != 4:
            raise ctm.LaunchError(f"`{name}` must be (batch, heads, tokens, head size), but it is {view.shape}")
        if view.dtype not in (ctm.Float16, ctm.BFloat16):
            raise ctm.LaunchError(f"`{name}` must hold f16 or bf16, not {view.dtype.short_name}")
        if view.dtype is not q.dtype:
            raise ctm.LaunchError(f"`{name}` holds {view.dtype.short_name}, but `q` holds {q.dtype.short_name}")
        if view.shape[2] > MOST_TOKENS:
            raise ctm.LaunchError(f"`{name}` has {view.shape[2]} tokens, and attention takes up to {MOST_TOKENS}")
    batches, heads, _, head_dim = q.shape
    if v.shape != k.shape:
        raise ctm.LaunchError(f"`v` must have the shape of `k`, {k.shape}, not {v.shape}")
    if (k.shape[0], k.shape[3]) != (batches, head_dim):
        raise ctm.LaunchError(f"the batches and the head sizes must agree, but `q` is {q.shape} and `k` is {k.shape}")
    if heads and (not k.shape[1] or heads % k.shape[1]):
        raise ctm.LaunchError(f"the heads of `k` must divide those of `q`, but `q` is {q.shape} and `k` is {k.shape}")
    if head_dim % _HEAD_DIM_UNIT or not 0 < head_dim <= HEAD_DIMS[-1]:
        raise ctm.LaunchError(f"the head size of `q` must be a multiple of {_HEAD_DIM_UNIT} up to 128, not {head_dim}")


class AttentionOptions(ctm.LaunchOptions, total=False):
    """The keywords of `attention` that have no bearing on the type of its result."""

    scale: float | None
    window: Window
    score_mod: ScoreMod | None
    score_inputs: tuple[ctm.Array, ...]
    batch_invariant: bool
    mma: str | None
    config: AttentionConfig | None


@overload
def attention(
    q: ctm.ArrayT,
    k: ctm.Array,
    v: ctm.Array,
    causal: bool = ...,
    *,
    out: ctm.ArrayT | None = ...,
    return_lse: Literal[False] = ...,
    lse: None = ...,
    **options: Unpack[AttentionOptions],
) -> ctm.ArrayT: ...
@overload
def attention(
    q: ctm.ArrayT,
    k: ctm.Array,
    v: ctm.Array,
    causal: bool = ...,
    *,
    out: ctm.ArrayT | None = ...,
    return_lse: Literal[True],
    lse: None = ...,
    **options: Unpack[AttentionOptions],
) -> tuple[ctm.ArrayT, ctm.ArrayT]: ...
@overload
def attention(
    q: ctm.ArrayT,
    k: ctm.Array,
    v: ctm.Array,
    causal: bool = ...,
    *,
    out: ctm.ArrayT | None = ...,
    return_lse: bool = ...,
    lse: ctm.ArrayT,
    **options: Unpack[AttentionOptions],
) -> tuple[ctm.ArrayT, ctm.ArrayT]: ...
@overload
def attention(
    q: ctm.ArrayT,
    k: ctm.Array,
    v: ctm.Array,
    causal: bool = ...,
    *,
    out: ctm.ArrayT | None = ...,
    return_lse: bool = ...,
    lse: ctm.ArrayT | None = ...,
    **options: Unpack[AttentionOptions],
) -> ctm.ArrayT | tuple[ctm.ArrayT, ctm.ArrayT]: ...
@library.function(
    writes=["out", "lse"],
    needs=["mma.sync"],
    ops=[
        library.Op(
            "attention(Tensor q, Tensor k, Tensor v, bool causal=False, "
            "float? scale=None, SymInt? window=None, bool batch_invariant=False) -> Tensor"
        )
    ],
)
def attention(
    q: ctm.Array,
    k: ctm.Array,
    v: ctm.Array,
    causal: bool = False,
    *,
    scale: float | None = None,
    window: Window = None,
    score_mod: ScoreMod | None = None,
    score_inputs: tuple[ctm.Array, ...] = (),
    return_lse: bool = False,
    out: ctm.Array | None = None,
    lse: ctm.Array | None = None,
    batch_invariant: bool = False,
    mma: str | None = None,
    config: AttentionConfig | None = None,
    **options: Unpack[ctm.LaunchOptions],
) -> ctm.Array | tuple[ctm.Array, ctm.Array]:
    """`softmax(scale * q @ kᵀ) @ v` on (batch, heads, tokens, head size), where k and v may have fewer heads.

    The last query has the position of the last key. `causal` hides later keys, and `window` those that are so many
    positions away or more. A query that sees no key gives zeros. Each scaled score goes through
    `score_mod(score, batch, head, query, key, *score_inputs)`. With `return_lse`, or an `lse` to write to, the result
    is (out, each query's log-sum-exp). `mma` picks the kernel: "wgmma", "tcgen05" or "mma.sync". With
    `batch_invariant`, a query's bits do not depend on the other queries. `options` are those of a launch: `arch`,
    `backend`, `device`, `stream` and `debug`.
    """
    operands = [ctm.as_array_view(tensor, name) for name, tensor in zip("qkv", (q, k, v), strict=True)]
    _check_operands(*operands)
    head_dim = operands[0].shape[3]
    scoring, inputs = checked_scoring(head_dim, causal, scale, window, score_mod, score_inputs)
    returned, result, log_sums = results_of(operands[0], out, lse, return_lse)
    target, _ = ctm.placement(*operands, result, log_sums or result, *inputs, **options)
    library.require_target(attention, target)
    kernel, default = choose_attention(target, head_dim, mma)
    config = replace(config or default, slack=MOST_SLACK) if batch_invariant else config or default

    if not result.size or not operands[1].size:
        host.fill(result, 0.0, options)
        if log_sums:
            host.fill(log_sums, -math.inf, options)
        return returned
    operands = [host.loadable(view, options, rows_only=True) for view in operands]
    with (
        host.written_safely(result, options, apart=[*operands, *inputs], tma=True) as written,
        host.written_safely(log_sums, options, apart=[*operands, *inputs]) as written_lse,
    ):
        kernel.launch(*operands, written, scoring, written_lse, tile_head_dim(head_dim), config, **options)
    return returned
