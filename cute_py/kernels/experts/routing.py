"""`moe_route`: from a router's logits to each token's experts and their weights. A warp takes a token."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, Unpack

import ctm_py as ctm
import cute_py as cute
from cute_py import host, library

from .matrices import as_rows

_THREADS, _WARP = 128, ctm.warp.SIZE


def _own_token(logits: cute.Tensor) -> ctm.Index:
    ctm.launch_with(grid=cute.ceil_div(logits.shape[0], _THREADS // _WARP))
    cute.follow_previous_kernel()
    return ctm.warp.uniform(ctm.thread.index_1d() // _WARP)


def _own_logits(row: cute.Tensor, items: int) -> cute.Fragment:
    own = row.local_tile(items, ctm.warp.lane())
    return own.load(own.in_bounds(), -math.inf).to(ctm.Float32)


@ctm.kernel(block=_THREADS)
def route_kernel(
    logits: cute.Tensor,
    weights: cute.TensorMut,
    indices: cute.TensorMut,
    k: ctm.Const[int],
    items: ctm.Const[int],
    renormalize: ctm.Const[bool],
) -> None:
    """A lane has so many `items` of the logits."""
    ctm.require(k <= logits.shape[1] <= items * _WARP, "a warp must hold the logits, and at least k of them")
    for result in (weights, indices):
        ctm.require_tensor(result, shape=(logits.shape[0], k))
    token, lane = _own_token(logits), ctm.warp.lane()
    if token < logits.shape[0]:
        own = _own_logits(logits[token, :], items)
        logit, expert = cute.warp_topk(own, k, spread=True)
        greatest = ctm.warp.shuffle(logit, 0)
        weight = ctm.where(lane < k, ctm.math.fast.exp(logit - greatest), 0)
        total = cute.warp_reduce(weight if renormalize else ctm.math.fast.exp(own - greatest).sum())
        if lane < k:
            weights[token, lane], indices[token, lane] = weight / total, expert


@ctm.kernel(block=_THREADS)
def route_backward_kernel(
    gradient: cute.Tensor,
    logits: cute.Tensor,
    indices: cute.Tensor,
    out: cute.TensorMut,
    items: ctm.Const[int],
    renormalize: ctm.Const[bool],
) -> None:
    """The backward of a softmax, over all the logits or only the chosen, of which only the chosen have a gradient."""
    ctm.require_tensor(indices, shape=gradient.shape)
    ctm.require_tensor(out, shape=logits.shape)
    token = _own_token(logits)
    if token < logits.shape[0]:
        own, part = _own_logits(logits[token, :], items), out[token, :].local_tile(items, ctm.warp.lane())
        experts = part.coordinates().load()[1]
        incoming, counted = cute.full(own.shape, 0, ctm.Float32), cute.full(own.shape, -math.inf, ctm.Float32)
        for slot in range(indices.shape[1]):
            is_chosen = experts == indices[token, slot]
            incoming = cute.where(is_chosen, ctm.Float32(gradient[token, slot]), incoming)
            counted = cute.where(is_chosen, own, counted)
        own = counted if renormalize else own
        scaled = ctm.math.fast.exp(own - cute.warp_reduce(own.max(), max))
        probabilities = scaled / cute.warp_reduce(scaled.sum())
        part.store(probabilities * (incoming - cute.warp_reduce((probabilities * incoming).sum())), part.in_bounds())


@host.cached
def _items(experts: int) -> int:
    return 1 << (int(cute.ceil_div(experts, _WARP)) - 1).bit_length()


def check_choice(k: int, experts: int) -> None:
    if not 0 < experts <= cute.GroupedTiles.MOST_GROUPS:
        raise ctm.LaunchError(f"there must be 1 to {cute.GroupedTiles.MOST_GROUPS} experts, not {experts}")
    if not isinstance(k, int) or not 0 < k <= min(experts, _WARP):
        raise ctm.LaunchError(f"`k` must be from 1 to {min(experts, _WARP)}, not {k!r}")


_BACKWARD_OP = "moe_route_backward(Tensor gradient, Tensor logits, Tensor indices, bool renormalize=False) -> Tensor"


@library.function(ops=[library.Op(_BACKWARD_OP, lambda gradient, logits, *others: logits.new_empty(logits.shape))])
def moe_route_backward(
    gradient: ctm.Array,
    logits: ctm.ArrayT,
    indices: ctm.Array,
    renormalize: bool = False,
    **options: Unpack[ctm.LaunchOptions],
) -> ctm.ArrayT:
    """The gradient of the logits, from that of the weights."""
    source = host.float_view(logits, "logits")
    made: ctm.ArrayT = ctm.empty(source.shape, source.dtype, like=source)
    views = [as_rows(ctm.as_array_view(array), options) for array in (gradient, source, indices, made)]
    route_backward_kernel.launch(*views, _items(source.shape[-1]), bool(renormalize), **options)
    return made


def _gradients(gradient: Any, arguments: Mapping[str, Any], needed: Collection[str]) -> dict[str, object]:
    given = gradient[0], arguments["logits"], arguments["result1"], arguments["renormalize"]
    return {"logits": moe_route_backward(*given, **library.launch_options(arguments))}


def _fake(logits: Any, k: int, renormalize: bool = False) -> object:
    import torch

    return tuple(logits.new_empty((*logits.shape[:-1], k), dtype=dtype) for dtype in (torch.float32, torch.int32))


@library.function(
    backward=ctm.Backward(_gradients, keeps_result=True, saves=lambda arguments: ["logits", "result1"]),
    ops=[library.Op("moe_route(Tensor logits, SymInt k, bool renormalize=False) -> (Tensor, Tensor)", _fake)],
)
def moe_route(
    logits: ctm.ArrayT, k: int, *, renormalize: bool = False, **options: Unpack[ctm.LaunchOptions]
) -> tuple[ctm.ArrayT, ctm.ArrayT]:
    """The `k` greatest of softmax(logits) along the last axis, in f32, and their experts, in i32.

    With `renormalize`, each token's weights add up to 1. Ties go to the first expert. `options` are those of a launch.
    """
    source = host.float_view(logits, "logits")
    check_choice(k, source.shape[-1])
    weights, indices = (ctm.empty((*source.shape[:-1], k), dtype, like=source) for dtype in (ctm.Float32, ctm.Int32))
    views = [as_rows(ctm.as_array_view(array), options) for array in (source, weights, indices)]
    route_kernel.launch(*views, k, _items(source.shape[-1]), bool(renormalize), **options)
    return weights, indices
