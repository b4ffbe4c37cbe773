"""`attention_backward` beside cuDNN's. Both count five products, whatever they compute. Then other forward passes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch

from cute_py.kernels import attention, attention_backward, attention_varlen

from .attention import compare as compare_forward
from .attention import operands
from .timing import Result, check, gpu_seconds

SHAPES = (  # batch, heads, heads of K and V, tokens, head size
    *((16384 // tokens, 2048 // size, 2048 // size, tokens, size) for size in (128, 64) for tokens in (2048, 16384)),
    (1, 32, 8, 4096, 128),
)


def cudnn_backward(
    d_out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool
) -> Callable[[], Sequence[torch.Tensor]]:
    """The op itself, since autograd would run it on the stream of the forward pass and not on that of a graph."""
    aten = torch.ops.aten
    out, lse, *sizes, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal)
    given = d_out, q, k, v, out, lse, seed, offset, None, *sizes, 0.0, causal
    return lambda: aten._scaled_dot_product_cudnn_attention_backward(*given)


def compare(shape: tuple[int, int, int, int, int], causal: bool, deterministic: bool = True) -> Result:
    batch, heads, kv_heads, tokens, size = shape
    q, k, v = operands(*shape)
    d_out, (out, lse) = torch.randn_like(q), attention(q, k, v, causal, return_lse=True)
    name = f"attention backward {batch}×{heads}{f'/{kv_heads}' * (kv_heads != heads)}×{tokens}×{size}"
    name += ", causal" * causal + ", any order" * (not deterministic)

    def ours() -> Sequence[torch.Tensor]:
        return attention_backward(d_out, q, k, v, out, lse, causal, deterministic=deterministic)

    theirs = cudnn_backward(d_out, q, k, v, causal)
    for got, wanted in zip(ours(), theirs(), strict=True):
        check(name, got, wanted.float())
    work = 10 * batch * heads * tokens**2 * size / (2 if causal else 1) / 1e12
    return Result(name, "cuDNN", *gpu_seconds(ours, theirs), work, "TFLOP/s")


def compare_varlen() -> Result:
    lengths = torch.randint(1, 6001, (12,), generator=torch.Generator().manual_seed(0))
    offsets, longest = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int().cuda(), int(lengths.max())
    q, k, v = torch.randn(3, int(lengths.sum()), 16, 128, device="cuda").bfloat16()

    def ours() -> torch.Tensor:
        return attention_varlen(q, k, v, offsets, offsets, causal=True)

    def theirs() -> torch.Tensor:
        return torch.ops.aten._flash_attention_forward(q, k, v, offsets, offsets, longest, longest, 0.0, True, False)[0]

    check(name := "attention_varlen, 12 causal sequences of up to 6,000", ours(), theirs().float())
    work = 2 * 16 * 128 * float(lengths.square().sum()) / 1e12
    return Result(name, "torch flash", *gpu_seconds(ours, theirs), work, "TFLOP/s")


def run() -> Iterator[Result]:
    for shape in SHAPES:
        for causal in (False, True):
            yield compare(shape, causal)
    yield compare(SHAPES[0], causal=False, deterministic=False)
    for causal in (False, True):
        yield compare_forward((4, 8, 8, 4096, 256), causal)
    yield compare_varlen()
