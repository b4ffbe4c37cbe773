"""`attention_backward`: checks the operands, and launches the target's kernels."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library

from .arguments import Window, check_operands, checked_scoring, chosen_mma, tile_head_dims
from .gradients import PASS_ROWS, Operands, prepare_backward
from .mma_sync_backward import mma_sync_attention_backward
from .softmax import ScoreMod, Scoring
from .tcgen05_backward import blackwell_attention_backward
from .wgmma_backward import KEYS, WARPGROUPS, finish_dq, hopper_attention_backward


class HopperPlan(NamedTuple):
    queries: int  # of a step
    stages: int


HOPPER_PLANS = {64: HopperPlan(128, 2), 128: HopperPlan(64, 3)}


class BackwardCall(NamedTuple):
    """Views that the kernels can take."""

    q: Any
    k: Any
    v: Any
    out: ctm.ArrayView
    d_out: Any
    lse: ctm.ArrayView
    d_lse: ctm.ArrayView | None
    scoring: Scoring
    head_dim: int
    options: ctm.LaunchOptions

    def prepared(self, rows: int, counters: ctm.ArrayView | None = None, sums: ctm.ArrayView | None = None) -> Operands:
        batches, heads, queries, _ = self.q.shape
        statistics: Any = host.scratch((batches, heads, 2, cute.ceil_div(queries, rows) * rows), ctm.Float32, self.q)
        given = self.out, self.d_out, self.lse, self.d_lse
        in_base_two = self.scoring.modify is None
        prepare_backward.launch(*given, statistics, counters, sums, self.head_dim, rows, in_base_two, **self.options)
        return Operands(self.q, self.k, self.v, self.d_out, statistics)


def _heads_together(call: BackwardCall, sms: int) -> int:
    """Enough to fill the GPU, so that a CTA starts well after the one whose turn comes before its own.

    Twice as many small heads take the same room in L2, and a causal mask halves the time between starts.
    """
    waves = max(HOPPER_PLANS) // call.head_dim * (1 if call.scoring.ahead is None else 2)
    return waves * max(sms // cute.ceil_div(call.k.shape[2], KEYS), 1)


def _in_one_pass(call: BackwardCall, gradients: list[ctm.ArrayView], deterministic: bool, sms: int) -> None:
    (dq, dk, dv), plan, head_dim = gradients, HOPPER_PLANS[call.head_dim], call.head_dim
    batches, heads, queries, _ = dq.shape
    tiles = cute.ceil_div(queries, plan.queries)
    sums = host.scratch((batches, heads, tiles * plan.queries * head_dim), ctm.Float32, dq)
    shares = batches * heads * tiles * WARPGROUPS
    turns = host.scratch((shares + 1,), ctm.Int32, dq) if deterministic else None
    operands, together = call.prepared(plan.queries, turns, sums), _heads_together(call, sms)
    hopper_attention_backward.launch(
        operands, call.scoring, sums, dk, dv, turns, together, head_dim, *plan, **call.options
    )
    finish_dq.launch(sums, dq, call.scoring.scale, head_dim, plan.queries, **call.options)


def in_two_passes(call: BackwardCall, gradients: list[ctm.ArrayView], kernel: ctm.Kernel, *more: object) -> None:
    (dq, dk, dv), operands = gradients, call.prepared(PASS_ROWS)
    kernel.launch(operands, call.scoring, dk, dv, call.head_dim, *more, **call.options)
    kernel.launch(operands, call.scoring, dq, None, call.head_dim, *more, **call.options)


def view_like(array: ctm.Array, name: str, shape: tuple[int, ...], dtype: ctm.DTypeLike) -> ctm.ArrayView:
    view, wanted = ctm.as_array_view(array, name), ctm.as_dtype(dtype)
    if view.shape != shape or view.dtype is not wanted:
        raise ctm.LaunchError(
            f"`{name}` must be {shape} of {wanted.short_name}, not {view.shape} of {view.dtype.short_name}"
        )
    return view


def fake_gradients(d_out: Any, q: Any, k: Any, v: Any, *rest: object, **named: object) -> object:
    return tuple(operand.new_empty(operand.shape) for operand in (q, k, v))


_TENSORS = "Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse"
_KEYWORDS = "bool causal=False, Tensor? d_lse=None, float? scale=None, SymInt? window=None, bool deterministic=True"


@library.function(
    needs=["mma.sync"],
    ops=[
        library.Op(f"attention_backward({_TENSORS}, {_KEYWORDS}) -> (Tensor, Tensor, Tensor)", fake_gradients),
        library.Op(
            f"modified_attention_backward({_TENSORS}, Function score_mod, Tensor[] score_inputs, {_KEYWORDS}) "
            "-> (Tensor, Tensor, Tensor)",
            fake_gradients,
        ),
    ],
    writes=[],
)
def attention_backward(
    d_out: ctm.Array,
    q: ctm.ArrayT,
    k: ctm.Array,
    v: ctm.Array,
    out: ctm.Array,
    lse: ctm.Array,
    causal: bool = False,
    *,
    d_lse: ctm.Array | None = None,
    scale: float | None = None,
    window: Window = None,
    score_mod: ScoreMod | None = None,
    score_inputs: tuple[ctm.Array, ...] = (),
    deterministic: bool = True,
    mma: str | None = None,
    **options: Unpack[ctm.LaunchOptions],
) -> tuple[ctm.ArrayT, ctm.ArrayT, ctm.ArrayT]:
    """(dq, dk, dv) of `out, lse = attention(q, k, v, causal, ...)`, from the gradients of those results.

    The mask, the scale and the score function must be that call's. Without `deterministic`, the last bits of dq may
    differ from run to run. `mma` picks the kernel, and `options` are those of a launch.
    """
    operands = [ctm.as_array_view(tensor, name) for name, tensor in zip("qkv", (q, k, v), strict=True)]
    check_operands(*operands)
    lead = operands[0]
    shape = *lead.shape[:3], operands[2].shape[3]
    operands += [view_like(array, name, shape, lead.dtype) for name, array in (("out", out), ("d_out", d_out))]
    log_sums = view_like(lse, "lse", lead.shape[:3], ctm.Float32)
    d_log_sums = None if d_lse is None else view_like(d_lse, "d_lse", lead.shape[:3], ctm.Float32)
    scoring, inputs = checked_scoring(lead.shape[3], causal, scale, window, score_mod, score_inputs)
    scoring = replace(scoring, modify=score_mod)  # no maximum is taken, so any scale will do
    target, sms = ctm.placement(*operands, log_sums, d_log_sums or log_sums, *inputs, **options)
    library.require_target(attention_backward, target)
    kind = chosen_mma(target, mma)
    made: list[tuple[Any, ctm.ArrayView]] = [host.output(None, "", view.shape, lead) for view in operands[:3]]
    gradients = [view for _, view in made]

    if not lead.size or not operands[1].size:
        for gradient in gradients:
            host.fill(gradient, 0.0, options)
    else:
        loadable: Any = [host.loadable(view, options, rows_only=True) for view in operands]
        head_dim = tile_head_dims(*[max(lead.shape[3], shape[3])] * 2)[0]
        call = BackwardCall._make((*loadable, log_sums, d_log_sums, scoring, head_dim, options))
        if kind == "wgmma" and head_dim in HOPPER_PLANS:
            _in_one_pass(call, gradients, deterministic, sms)
        elif kind == "tcgen05":
            in_two_passes(call, gradients, blackwell_attention_backward)
        else:
            in_two_passes(call, gradients, mma_sync_attention_backward)
    return made[0][0], made[1][0], made[2][0]
