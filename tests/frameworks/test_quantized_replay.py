"""Products with quantised weights are replayed on new row counts, as the library's other calls are."""

import pytest
from frameworks.test_shape_classes import compare_with_full_path, new, of, torch
from pretend_gpu import PretendGpu

from cute_py import kernels


def int4(*shape, order=None):
    data, by_group = new(*shape, 128, dtype=torch.uint8), (*shape[:-1], 2, shape[-1])
    return kernels.Int4Weights(data, new(*by_group), new(*by_group, dtype=torch.uint8), order=order)


def nvfp4():
    data, scales = new(128, 128, dtype=torch.uint8), new(2048, dtype=torch.uint8)
    return kernels.BlockScaled(data, scales, "nvfp4", new(1, dtype=torch.float32))


CALLS = {
    "activation order": lambda m: of(
        kernels.weight_only_gemm, new(m, 256), int4(512, order=new(256, dtype=torch.int32))
    ),
    "a tensor scale": lambda m: of(kernels.blockscaled_gemm, new(2, m // 48, 256), nvfp4()),
    "experts": lambda m: of(kernels.grouped_gemm, new(m, 256), int4(64, 64), new(64, dtype=torch.int32)),
}


@pytest.mark.slow
@pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)
def test_a_few_recordings_serve_all_row_counts(monkeypatch, make):
    assert compare_with_full_path(PretendGpu(monkeypatch), map(make, range(130, 190, 5))) <= 3
