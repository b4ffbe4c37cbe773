"""`attention` beside cuDNN, and its error beside that of PyTorch's flash attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from cute_py.kernels import attention

from .timing import Result, check, gpu_seconds, poisoned, relative_error

SHAPES = (  # batch, heads, heads of K and V, tokens, head size
    (4, 16, 16, 4096, 128),
    (4, 16, 16, 4096, 64),
    (16, 16, 16, 1024, 128),
    (1, 32, 8, 8192, 128),
)
SHORT_SHAPES = ((4, 16, 16, 512, 128), (32, 16, 16, 512, 128), (32, 16, 16, 512, 64))
_CHECKED_HEADS = 2


def _scaled_up(q: torch.Tensor, k: torch.Tensor) -> None:
    q *= 64


def _with_bias(bias: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor, torch.Tensor], None]:
    """The first column of q and k adds so much to the score of each key."""

    def change(q: torch.Tensor, k: torch.Tensor) -> None:
        q[..., 0], k[..., 0] = math.sqrt(q.shape[3]), bias(torch.arange(k.shape[2], device=k.device))

    return change


SCORES = {  # other than Gaussian ones: each moves the rows' maxima in its own way
    "scores × 64": _scaled_up,
    "falling scores": _with_bias(lambda key: key / -4),
    "rising scores": _with_bias(lambda key: key / 4),
    "a sink": _with_bias(lambda key: 16 * (key == 0)),
}


def operands(batch: int, heads: int, kv_heads: int, tokens: int, size: int) -> list[torch.Tensor]:
    return [torch.randn(batch, count, tokens, size, device="cuda").bfloat16() for count in (heads, kv_heads, kv_heads)]


def by_torch(backend: SDPBackend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    with sdpa_kernel(backend):
        grouped = k.shape[1] != q.shape[1]
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)


def exact_last_heads(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    """In f64, of the last batch."""
    keys, values = (t[-1].repeat_interleave(q.shape[1] // k.shape[1], 0)[-_CHECKED_HEADS:].double() for t in (k, v))
    scores = q[-1, -_CHECKED_HEADS:].double() @ keys.mT / math.sqrt(q.shape[3])
    if causal:
        scores += torch.full_like(scores[0], -math.inf).triu(1)
    return scores.softmax(-1) @ values


def compare(shape: tuple[int, int, int, int, int], causal: bool, mma: str | None = None, scores: str = "") -> Result:
    batch, heads, kv_heads, tokens, size = shape
    q, k, v = operands(*shape)
    if scores:
        SCORES[scores](q, k)
    out = poisoned(*q.shape, dtype=q.dtype)
    name = f"attention {batch}×{heads}{f'/{kv_heads}' * (kv_heads != heads)}×{tokens}×{size}"
    name += ", causal" * causal + "".join(f", {note}" for note in (mma, scores) if note)

    def ours() -> torch.Tensor:
        return attention(q, k, v, causal, out=out, mma=mma)

    flash, exact = by_torch(SDPBackend.FLASH_ATTENTION, q, k, v, causal), exact_last_heads(q, k, v, causal)
    check(name, ours(), flash.float())
    check(name, out[-1, -_CHECKED_HEADS:], exact, 2 * relative_error(flash[-1, -_CHECKED_HEADS:], exact))
    # PyTorch's flash attention is written with mma.sync too.
    peer, backend = ("torch flash", SDPBackend.FLASH_ATTENTION) if mma else ("cuDNN", SDPBackend.CUDNN_ATTENTION)
    work = 4 * batch * heads * tokens**2 * size / (2 if causal else 1) / 1e12
    return Result(name, peer, *gpu_seconds(ours, lambda: by_torch(backend, q, k, v, causal)), work, "TFLOP/s")


def run() -> Iterator[Result]:
    for shape in SHAPES:
        for causal in (False, True):
            yield compare(shape, causal)
    for shape in SHORT_SHAPES:
        yield compare(shape, causal=True)
    for shape in SHAPES[:2]:
        for scores in SCORES:
            yield compare(shape, causal=True, scores=scores)
        yield compare(shape, causal=False, scores="scores × 64")
    yield compare(SHAPES[0], causal=True, mma="mma.sync")
