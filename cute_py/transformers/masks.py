"""Reads a `transformers` mask as a window over sequences, so that hidden tiles are skipped and no matrix is made.

`transformers` composes a mask from a few closures. One that is made only of those in `_PARTS` is understood. Any other
becomes the matrix that eager attention adds, which is right even for a model that reads the mask itself.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, TypeAlias

import torch
from transformers import masking_utils

import ctm_py as ctm

Tensor: TypeAlias = Any
MaskFunction = Callable[..., object]

_PARTS = {
    "causal_mask_function": "causal",
    "bidirectional_mask_function": "full",
    "and_masks.<locals>.and_mask": "all",
    "sliding_window_overlay.<locals>.inner_mask": "behind",
    "sliding_window_bidirectional_overlay.<locals>.inner_mask": "around",
    "packed_sequence_mask_function.<locals>.inner_mask": "packed",
    "remap_positions_for_packed_sequence.<locals>.inner_mask": "by position",
}
_NO_TENSOR = (
    'this model reads the attention mask itself, but with `attn_implementation="cute_py"` that is no tensor. '
    'Load the model with "sdpa" or "eager".'
)


@dataclass
class Mask:
    """What a model's layers get in place of a tensor. `offsets` cut the flattened batch's queries and keys."""

    matrix: Callable[[], Tensor]
    sizes: tuple[int, int, int]  # batch, queries, keys
    window: tuple[int | None, int | None] = (None, None)
    offsets: tuple[Tensor, Tensor] | None = None
    is_padded: bool = False
    may_be_packed: bool = False
    ndim: ClassVar[int] = 4  # `generate` hands a mask back to `transformers`, which asks

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_NO_TENSOR} It asked for `{name}`.")

    def __getitem__(self, index: object) -> NoReturn:
        raise ctm.LaunchError(_NO_TENSOR)

    @classmethod
    def __torch_function__(cls, *call: object, **keywords: object) -> NoReturn:
        raise ctm.LaunchError(_NO_TENSOR)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def find_packing(self, position_ids: Tensor) -> None:
        """`transformers` looks for it only in a call with no cache, but its FlashAttention always does."""
        self.may_be_packed = False
        sequences = masking_utils.find_packed_sequence_indices(position_ids.expand(self.sizes[0], -1))
        if sequences is not None:
            matrix = self.matrix
            self.offsets = _packed_offsets(sequences)
            self.matrix = functools.cache(lambda: matrix() & (sequences[:, None, :, None] == sequences[:, None, None]))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def refuse_packing(matrix: Tensor, position_ids: Tensor) -> None:
    """Such a mask may count from a sequence's start, as chunks do, so it cannot be cut into sequences afterwards."""
    if masking_utils.find_packed_sequence_indices(position_ids) is not None:
        raise ctm.LaunchError(
            "`position_ids` restart, but this model's mask would let the sequences see each other. "
            "Call it with `use_cache=False`."
        )
    matrix.may_be_packed = False


def _parts(function: MaskFunction) -> Iterator[tuple[str | None, Any]]:
    """The masks that `function` is the intersection of, each with what its closure holds."""
    is_theirs = getattr(function, "__module__", None) == masking_utils.__name__
    kind = _PARTS.get(getattr(function, "__qualname__", "")) if is_theirs else None
    held = inspect.getclosurevars(function).nonlocals if kind else {}
    if kind == "all":
        for part in held["mask_functions"]:
            yield from _parts(part)
    elif kind == "by position":
        yield kind, None
        yield from _parts(held["mask_function"])
    else:
        yield kind, next(iter(held.values()), None)


def _window(parts: dict[str | None, Any]) -> tuple[int | None, int | None]:
    behind = parts["behind"] - 1 if "behind" in parts else parts.get("around")
    return behind, 0 if "causal" in parts else parts.get("around")


def _is_bidirectional_decoder(config: object) -> bool:
    """Its full masks are those of self-attention. Any other model's may be those of cross-attention."""
    return getattr(config, "use_bidirectional_attention", False) is True or getattr(config, "is_causal", True) is False


def _packed_offsets(sequences: Tensor) -> tuple[Tensor, Tensor]:
    """`sequences` is (batch, tokens), and numbers each row's sequences in order."""
    starts = (sequences.diff(prepend=sequences[:, :1] - 1) != 0).flatten().nonzero().flatten()
    offsets = torch.nn.functional.pad(starts, (0, 1), value=sequences.numel()).int()
    return offsets, offsets


def _padded_offsets(kept: Tensor, is_positional: bool) -> tuple[Tensor, Tensor] | None:
    """Padding becomes sequences without queries or without keys, which cost nothing. None if a row has a gap."""
    batch, tokens = kept.shape
    start = torch.arange(batch, device=kept.device) * tokens
    first = start + kept.int().argmax(1)
    last, end = first + kept.sum(1), start + tokens
    index = torch.arange(batch * tokens, device=kept.device).view(batch, tokens)
    if not torch.equal(kept, (first[:, None] <= index) & (index < last[:, None])):
        return None
    # In cross-attention, the keys' padding says nothing of the queries.
    queries = (first, first, last, end, end) if is_positional else (start, start, end, end, end)
    cuts = [torch.stack(own, 1).flatten() for own in (queries, (start, first, last, last, end))]
    return torch.nn.functional.pad(cuts[0], (1, 0)).int(), torch.nn.functional.pad(cuts[1], (1, 0)).int()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def make_mask(**request: Any) -> Mask | Tensor:
    """It takes the keywords of `masking_utils.sdpa_mask`, and waits for the GPU to learn of padding and packing."""
    if isinstance(padding := request.get("attention_mask"), Mask):
        return padding
    request |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    found = list(_parts(request.get("mask_function", masking_utils.causal_mask_function)))
    if (mask := _understood(request, found)) is not None:
        return mask
    matrix = masking_utils.eager_mask(**request)
    if padding is None and "packed" not in dict(found) and matrix.shape[2] == matrix.shape[3]:
        matrix.may_be_packed = True
    return matrix


def _understood(request: dict[str, Any], found: list[tuple[str | None, Any]]) -> Mask | None:
    matrix = functools.cache(lambda: masking_utils.sdpa_mask(**request))
    parts, padding = dict(found), request.get("attention_mask")
    queries, keys, first_key = request.get("q_length"), request["kv_length"], request.get("kv_offset", 0)
    if queries is None or None in parts or len(parts) < len(found) or {"behind", "around"} <= parts.keys():
        return None
    if "by position" in parts and "packed" not in parts:  # only within a sequence do positions differ as indices do
        return None

    window, first_query = _window(parts), request.get("q_offset", 0)
    is_positional = window != (None, None)
    if is_positional and (isinstance(first_query, torch.Tensor) or first_query + queries != first_key + keys):
        return None  # a static cache, whose last key is not the last query's
    kept = masking_utils.prepare_padding_mask(padding, keys, first_key)
    kept = None if kept is None else kept[:, first_key : first_key + keys].bool()
    is_padded = kept is not None and not kept.all()
    sizes = request["batch_size"], queries, keys
    if not is_padded and "packed" not in parts:
        attends_itself = is_positional or _is_bidirectional_decoder(request.get("config"))
        return Mask(matrix, sizes, window, may_be_packed=padding is None and attends_itself and queries == keys)

    offsets = None
    if queries == keys and "packed" not in parts:
        offsets = _padded_offsets(kept, is_positional)
    elif queries == keys and not is_padded and (parts["packed"].diff() >= 0).all():
        offsets = _packed_offsets(parts["packed"])
    return None if offsets is None else Mask(matrix, sizes, window, offsets, is_padded)
