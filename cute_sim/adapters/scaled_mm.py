"""`torch._scaled_mm` with block scales, which scripts use as their reference and torch has only for CUDA."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import torch

from ..program import round_up

_E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def _scaled(matrix: Any, scales: Any) -> Any:
    """In f32, with K last. The scales come in tiles of 128 rows by 4 columns, each stored as (32, 4, 4)."""
    if matrix.dtype == torch.float4_e2m1fn_x2:
        pairs = matrix.view(torch.uint8).long()
        matrix = torch.from_numpy(_E2M1)[torch.stack((pairs & 15, pairs >> 4), -1).flatten(1)]
    rows, depth = matrix.shape
    tiles = scales.float().reshape(round_up(rows, 128) // 128, -1, 32, 4, 4)
    blocks = tiles.permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)
    return (
        matrix.float() * blocks.repeat_interleave(16 if scales.dtype == torch.float8_e4m3fn else 32, 1)[:rows, :depth]
    )


def scaled_mm(a: Any, b: Any, scale_a: Any, scale_b: Any, *rest: Any, **options: Any) -> Any:
    if scale_a.element_size() != 1:
        return torch._scaled_mm(a, b, scale_a, scale_b, *rest, **options)
    options |= dict(zip(("bias", "scale_result", "out_dtype"), rest, strict=False))
    product = _scaled(a, scale_a) @ _scaled(b.t(), scale_b).t()
    product = product if options.get("bias") is None else product + options["bias"]
    return (
        product.to(options.get("out_dtype") or a.dtype) if options.get("out") is None else options["out"].copy_(product)
    )
