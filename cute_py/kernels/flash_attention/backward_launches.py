"""The launches that make up a backward pass on each target, for batches and for packed sequences alike."""

from __future__ import annotations

from typing import Any, NamedTuple

import ctm_py as ctm
import cute_py as cute
from cute_py import host

from .arguments import tile_head_dims
from .gradients import PASS_ROWS, STATISTICS, Operands, padded_queries
from .mma_sync_backward import mma_sync_attention_backward
from .packing import Offsets, Packing, list_tiles
from .softmax import Scoring
from .statistics import prepare_backward, sum_sink_terms
from .tcgen05_backward import blackwell_attention_backward
from .wgmma_backward import KEYS, WARPGROUPS, finish_dq, hopper_attention_backward
from .wgmma_wide_backward import hopper_wide_attention_backward


class HopperPlan(NamedTuple):
    queries: int  # of a step
    stages: int


HOPPER_PLANS = {64: HopperPlan(128, 2), 128: HopperPlan(64, 3)}


class BackwardCall(NamedTuple):
    """Checked views, as (batch, heads, tokens, ...). With `offsets`, there is one batch of packed sequences."""

    q: ctm.ArrayView
    k: ctm.ArrayView
    v: ctm.ArrayView
    out: ctm.ArrayView
    d_out: ctm.ArrayView
    lse: ctm.ArrayView
    d_lse: ctm.ArrayView | None
    scoring: Scoring
    learned: tuple[int, ...]  # the positions of the score function's inputs that get gradients
    offsets: Offsets | None
    options: ctm.LaunchOptions

    @property
    def head_dim(self) -> int:
        return tile_head_dims(*[max(self.q.shape[3], self.v.shape[3])] * 2)[0]

    @property
    def padded_queries(self) -> int:
        return padded_queries(self.q.shape[2], None if self.offsets is None else self.offsets.queries.size)

    def waves(self) -> int:
        """So many times the SMs' worth of key tiles go together: a CTA starts well after the one before it in turn.

        Twice as many small heads take the same room in L2, and a causal mask halves the time between starts.
        """
        return max(max(HOPPER_PLANS) // self.head_dim, 1) * (1 if self.scoring.ahead is None else 2)


class _Prepared(NamedTuple):
    """`given` are the first arguments of every kernel."""

    given: tuple[Operands, ctm.ArrayView, Scoring]
    by_query: Packing | None
    by_key: Packing | None


def _lists(call: BackwardCall, sms: int) -> tuple[Packing | None, Packing | None]:
    if call.offsets is None:
        return None, None
    queries, keys = (Packing.empty(view.shape[2], call.offsets, PASS_ROWS) for view in (call.q, call.k))
    list_tiles.launch(call.offsets, queries, keys, PASS_ROWS, call.waves() * sms, **call.options)
    return queries, keys


def _prepare(
    call: BackwardCall,
    lists: tuple[Packing | None, Packing | None],
    d_sinks: ctm.ArrayView | None,
    counters: ctm.ArrayView | None = None,
    sums: ctm.ArrayView | None = None,
) -> _Prepared:
    loadable: Any = [host.loadable(view, call.options, rows_only=True) for view in call[:5]]
    q, k, v, out, d_out = loadable
    statistics = host.scratch((*q.shape[:2], STATISTICS, call.padded_queries), ctm.Float32, q)
    terms = None if d_sinks is None else host.scratch(call.lse.shape, ctm.Float32, q)
    given = Operands(q, k, v, d_out), statistics, call.scoring
    results = out, call.lse, call.d_lse
    prepare_backward.launch(*given, *results, terms, counters, sums, call.head_dim, lists[0], **call.options)
    if d_sinks is not None:
        sum_sink_terms.launch(terms, d_sinks, **call.options)
    return _Prepared(given, *lists)


def _learn_inputs(call: BackwardCall, prepared: _Prepared, gradients: list[ctm.ArrayView]) -> None:
    """In a pass of its own, by mma.sync on every target."""
    sums = [own if own.dtype is ctm.Float32 else host.scratch(own.shape, ctm.Float32, own) for own in gradients]
    for own in sums:
        host.fill(own, 0.0, call.options)
    by_position = dict(zip(call.learned, sums, strict=True))
    input_sums = tuple(by_position.get(at) for at in range(len(call.scoring.inputs)))
    given = *prepared.given, None, None, call.head_dim, prepared.by_query, input_sums
    mma_sync_attention_backward.launch(*given, **call.options)
    for gradient, own in zip(gradients, sums, strict=True):
        if gradient.dtype is not ctm.Float32:
            host.copy_into(gradient, own, call.options)


def launch_backward(
    call: BackwardCall, gradients: list[ctm.ArrayView], kind: cute.MmaKind, deterministic: bool, sms: int
) -> None:
    """`gradients` are new arrays for those of q, k and v, of any sinks, and of the learned inputs."""
    (dq, dk, dv), d_sinks = gradients[:3], None if call.scoring.sinks is None else gradients[3]
    lists, head_dim, options = _lists(call, sms), call.head_dim, call.options
    if not dq.size or not dk.size:
        for gradient in gradients:
            host.fill(gradient, 0.0, options)
        if d_sinks is not None and call.d_lse is not None and dq.size:  # each `lse` is its sink
            sum_sink_terms.launch(call.d_lse, d_sinks, **options)
        return
    if kind == "wgmma" and head_dim in HOPPER_PLANS:
        (batches, heads), plan = dq.shape[:2], HOPPER_PLANS[head_dim]
        sums = host.scratch((batches, heads, call.padded_queries * head_dim), ctm.Float32, dq)
        turns = batches * heads * (call.padded_queries // plan.queries) * WARPGROUPS if deterministic else 0
        counters = host.scratch((1 + turns,), ctm.Int32, dq)
        given, by_query, by_key = _prepare(call, lists, d_sinks, counters, None if deterministic else sums)
        together = call.waves() * max(sms // cute.ceil_div(dk.shape[2], KEYS), 1)
        hopper_attention_backward.launch(
            *given, sums, dk, dv, counters, together, head_dim, *plan, bool(deterministic), by_key, **options
        )
        finish_dq.launch(*given, sums, dq, head_dim, plan.queries, by_query, **options)
    elif kind == "wgmma":
        given, by_query, by_key = _prepare(call, lists, d_sinks)
        for name, gradient, packing in (("q", dq, by_query), ("k", dk, by_key), ("v", dv, by_key)):
            hopper_wide_attention_backward.launch(*given, gradient, name, head_dim, packing, **options)
    else:
        kernel = blackwell_attention_backward if kind == "tcgen05" else mma_sync_attention_backward
        given, by_query, by_key = _prepare(call, lists, d_sinks)
        kernel.launch(*given, dk, dv, head_dim, by_key, **options)
        kernel.launch(*given, dq, None, head_dim, by_query, **options)
    if call.learned:
        _learn_inputs(call, _Prepared(given, by_query, by_key), gradients[-len(call.learned) :])
