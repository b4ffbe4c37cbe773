"""`attention_backward` beside cuDNN's. Both count five products, whatever they compute.

Then the forward pass of wide heads, and packed sequences both ways beside torch's flash attention.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch

from cute_py.kernels import attention, attention_backward, attention_varlen
from cute_py.kernels.flash_attention import attention_varlen_backward

from .attention import compare as compare_forward
from .attention import operands
from .timing import Result, check, gpu_seconds

_ROUNDS = 4  # a call takes up to 10 ms
_LENGTHS = (2048, 4096, 8192, 16384)
SHAPES = (  # batch, heads, heads of K and V, tokens, head size
    *((16384 // tokens, 2048 // size, 2048 // size, tokens, size) for size in (128, 64) for tokens in _LENGTHS),
    (1, 32, 8, 4096, 128),
)
WIDE_SHAPE = (4, 8, 8, 4096, 256)
PACKED = (  # sequences, the longest, heads, heads of K and V, head size, causal
    (12, 6000, 16, 16, 128, True),
    (12, 6000, 16, 16, 128, False),
    (12, 6000, 32, 8, 64, True),
    (128, 512, 16, 16, 128, True),
)

Gradients = Callable[[], Sequence[torch.Tensor]]


def cudnn_backward(d_out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> Gradients:
    """The op itself, since autograd would run it on the stream of the forward pass and not on that of a graph."""
    aten = torch.ops.aten
    out, lse, *sizes, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal)
    given = d_out, q, k, v, out, lse, seed, offset, None, *sizes, 0.0, causal
    return lambda: aten._scaled_dot_product_cudnn_attention_backward(*given)


def flash_backward(d_out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> Gradients:
    aten = torch.ops.aten
    out, lse, *sizes, seed, offset, _ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal)
    given = d_out, q, k, v, out, lse, *sizes, 0.0, causal, seed, offset
    return lambda: aten._scaled_dot_product_flash_attention_backward(*given)


def _timed(name: str, peer: str, ours: Gradients, theirs: Gradients, work: float) -> Result:
    for got, wanted in zip(ours(), theirs(), strict=True):
        check(name, got, wanted.float())
    return Result(name, peer, *gpu_seconds(ours, theirs, rounds=_ROUNDS), work / 1e12, "TFLOP/s")


def compare(shape: tuple[int, int, int, int, int], causal: bool, deterministic: bool = True) -> Result:
    batch, heads, kv_heads, tokens, size = shape
    q, k, v = operands(*shape)
    d_out, (out, lse) = torch.randn_like(q), attention(q, k, v, causal, return_lse=True)
    name = f"attention backward {batch}×{heads}{f'/{kv_heads}' * (kv_heads != heads)}×{tokens}×{size}"
    name += ", causal" * causal + ", any order" * (not deterministic)

    def ours() -> Sequence[torch.Tensor]:
        return attention_backward(d_out, q, k, v, out, lse, causal, deterministic=deterministic)

    # Not every cuDNN has a backward for wide heads.
    peer, backward = ("cuDNN", cudnn_backward) if size <= 128 else ("torch flash", flash_backward)
    work = 10 * batch * heads * tokens**2 * size / (2 if causal else 1)
    return _timed(name, peer, ours, backward(d_out, q, k, v, causal), work)


def compare_packed(count: int, most: int, heads: int, kv_heads: int, size: int, causal: bool) -> Iterator[Result]:
    lengths = torch.randint(1, most + 1, (count,), generator=torch.Generator().manual_seed(0))
    offsets, longest = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int().cuda(), int(lengths.max())
    d_out, q, k, v = (
        torch.randn(int(lengths.sum()), own, size, device="cuda").bfloat16()
        for own in (heads, heads, kv_heads, kv_heads)
    )
    aten, flash_options = torch.ops.aten, (offsets, offsets, longest, longest, 0.0, causal)
    about = (
        f"{count} sequences of up to {most}, {heads}{f'/{kv_heads}' * (kv_heads != heads)}×{size}" + ", causal" * causal
    )
    product = 2 * heads * size * float(lengths.square().sum()) / (2 if causal else 1)

    yield _timed(
        f"attention_varlen, {about}",
        "torch flash",
        lambda: [attention_varlen(q, k, v, offsets, offsets, causal)],
        lambda: aten._flash_attention_forward(q, k, v, *flash_options, False)[:1],
        2 * product,
    )
    out, lse = attention_varlen(q, k, v, offsets, offsets, causal, return_lse=True)
    flash_out, flash_lse, *random_state, _ = aten._flash_attention_forward(q, k, v, *flash_options, False)
    yield _timed(
        f"attention_varlen backward, {about}",
        "torch flash",
        lambda: attention_varlen_backward(d_out, q, k, v, out, lse, offsets, offsets, causal),
        lambda: aten._flash_attention_backward(d_out, q, k, v, flash_out, flash_lse, *flash_options, *random_state),
        5 * product,
    )


def run() -> Iterator[Result]:
    for shape in SHAPES:
        for causal in (False, True):
            yield compare(shape, causal)
    for causal in (False, True):
        yield compare(SHAPES[0], causal, deterministic=False)
    for packed in PACKED:
        yield from compare_packed(*packed)
    for causal in (False, True):
        yield compare_forward(WIDE_SHAPE, causal)
    yield compare(WIDE_SHAPE, causal=True)
