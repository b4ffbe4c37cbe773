"""`attention` and `attention_varlen` behind the attention interface of `transformers`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

import ctm_py as ctm

from .. import kernels
from .masks import Mask, Tensor, refuse_packing

IGNORED_KEYWORDS = {
    *("cache_position", "deterministic", "labels", "logits_to_keep", "max_length_k", "max_length_q"),
    *("num_items_in_batch", "output_hidden_states", "output_router_logits", "position_embeddings", "return_dict"),
    *("seq_idx", "shift_labels", "token_type_ids", "use_cache"),
}
"""Those that models pass on to attention, but that have no bearing on it. Any other with a value is refused."""


def _score_mod(softcap: float | None, hides: bool, adds: int) -> Any:
    """Its inputs are first those to add, and then the booleans that say which keys are seen."""

    def modify(score: ctm.Scalar, batch: int, head: int, query: int, key: int, *inputs: Any) -> ctm.Number:
        if softcap:
            score = softcap * ctm.math.tanh(score / softcap)
        for added in inputs[:adds]:
            score += ctm.Float32(added[batch, head, query, key])
        return score if not hides or inputs[-1][batch, head, query, key] else -math.inf

    return modify if softcap or hides or adds else None


def _refuse_unknown(dropout: float, keywords: Mapping[str, object]) -> None:
    if dropout:
        raise ctm.LaunchError(f"cute_py's attention has no dropout, but the model asks for {dropout}. Set it to 0.")
    if keywords.get("output_attentions"):
        raise ctm.LaunchError('cute_py never stores attention\'s probabilities: `output_attentions` needs "eager"')
    for name, value in keywords.items():
        if value is not None and value is not False and name not in IGNORED_KEYWORDS:
            raise ctm.LaunchError(
                f"the model passes `{name}` to attention, and cute_py does not know what it means. "
                "If it has no bearing on attention, add it to `cute_py.transformers.IGNORED_KEYWORDS`."
            )


def _window_keywords(behind: int | None, ahead: int | None) -> dict[str, Any]:
    """In the forms that an op takes, where there is one, so that `torch.compile` needs no graph break."""
    if ahead == 0 or ahead == behind:
        return {"causal": ahead == 0, "window": None if behind is None else behind + 1}
    return {"window": (behind, ahead)}


def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **keywords: object,
) -> tuple[Tensor, None]:
    """It takes (batch, heads, tokens, head size), and gives (batch, tokens, heads, head size)."""
    _refuse_unknown(dropout, keywords)
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    mask, matrix, offsets = attention_mask, None, None
    scoring: dict[str, Any] = {}
    has_positions = cu_seq_lens_q is None and position_ids is not None and position_ids.ndim == 2
    if mask is None:
        scoring = {"causal": getattr(module, "is_causal", True) if is_causal is None else is_causal}
        scoring["window"] = sliding_window
    elif isinstance(mask, Mask):
        if mask.may_be_packed and has_positions:
            mask.find_packing(position_ids)
        if mask.sizes != (batch, queries, keys) or (mask.offsets and position_bias is not None):
            matrix = mask.matrix()
        else:
            scoring, offsets = _window_keywords(*mask.window), mask.offsets
    elif mask.ndim == 4:
        if getattr(mask, "may_be_packed", False) and has_positions:
            refuse_packing(mask, position_ids)
        matrix = mask
    else:
        raise ctm.LaunchError(f"the model's mask is {tuple(mask.shape)}, but must be (batch, heads, queries, keys)")

    if cu_seq_lens_q is not None:
        if matrix is not None or (mask is not None and mask.is_padded) or position_bias is not None:
            raise ctm.LaunchError("`cu_seq_lens_q` cannot go with padding, a custom mask or `position_bias`")
        offsets = cu_seq_lens_q, cu_seq_lens_k

    # Where a model is spread over GPUs, only tensors follow its layers.
    matrix = None if matrix is None else matrix.to(query.device)
    hides = matrix is not None and matrix.dtype == torch.bool
    inputs = [own[..., :keys].expand(batch, heads, queries, keys) for own in (position_bias, matrix) if own is not None]
    scoring |= {"scale": scaling, "sinks": s_aux}
    if score_mod := _score_mod(softcap, hides, len(inputs) - hides):
        scoring |= {"score_mod": score_mod, "score_inputs": tuple(inputs)}
    if offsets is None:
        return kernels.attention(query, key, value, **scoring).transpose(1, 2).contiguous(), None
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    cuts = (own.to(query.device) for own in offsets)
    return kernels.attention_varlen(q, k, v, *cuts, **scoring).unflatten(0, (batch, queries)), None
