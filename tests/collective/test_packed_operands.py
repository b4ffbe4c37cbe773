"""A mainloop takes operands of four bits, in plain or interleaved order, through a transform of a few lines."""

import numpy as np
import pytest
from int4_formats import INTERLEAVED

import ctm_py as ctm
import cute_py as cute
from cute_py.jobs import aligned


@ctm.kernel
def int4_product(
    x: cute.Tensor, w: cute.Tensor, y: cute.TensorMut, tile: ctm.Const, interleaved: ctm.Const, first: ctm.Const
):
    transform = {"transform_a" if first else "transform_b": lambda values, place: values.to(x.dtype)}
    a, b = (w, x) if first else (x, w)
    mainloop = cute.Mainloop(a, b, tile=tile, packing=cute.Packing(ctm.Int4, interleaved), **transform)

    def fetch(work, k):
        return mainloop.tile_of_a(a, work[0], k), mainloop.tile_of_b(b, work[1], k)

    mainloop.run(mainloop.tiles(y.shape), cute.ceil_div(x.shape[1], tile[2]), fetch, mainloop.epilogue(y))


def operands(interleaved, depth=160):
    random = np.random.default_rng(0)
    x, w = aligned(random.integers(-2, 3, (24, depth)).astype(np.float16)), random.integers(-8, 8, (72, depth))
    codes = (w.reshape(72, -1, 32)[..., INTERLEAVED].reshape(w.shape) if interleaved else w).astype(np.uint8) & 15
    return x, aligned(codes[:, ::2] | codes[:, 1::2] << 4), x.astype(np.float32) @ w.T


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", "sm_120a"])
@pytest.mark.parametrize(
    ("tile", "interleaved", "first"),
    [((32, 128, 32), True, False), ((32, 64, 64), False, False), ((64, 32, 128), True, True)],
)
def test_packed_weights_reach_the_mma_in_their_places(run_llvm, arch, tile, interleaved, first):
    x, w, expected = operands(interleaved)
    y = np.zeros(expected.T.shape if first else expected.shape, np.float32)
    run_llvm(int4_product, x, w, y, tile, interleaved, first, arch=arch)
    np.testing.assert_array_equal(y.T if first else y, expected)


@pytest.mark.parametrize(("interleaved", "load"), [(True, "ldmatrix.sync.aligned.m8n8.x4"), (False, "ld.shared.v4")])
def test_the_loads_are_wide_and_the_wgmmas_overlap_the_transform(interleaved, load):
    x, w, expected = operands(interleaved)
    built = int4_product.compile(x, w, expected.astype(np.float32), (32, 128, 128), interleaved, False, arch="sm_90a")
    assert load in built.ptx and "ld.shared.b8" not in built.ptx
    assert "wgmma.wait_group.sync.aligned 1" in built.ptx and not built.warnings


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("for the operand that the mainloop transforms", {"transform_b": None}),
        ("multiple of 32, not 48", {"tile": (64, 64, 48)}),
        ("must be Uint8", {"transform_b": None, "transform_a": print}),
        ("`ctas_per_sm` must be 1", {"ctas_per_sm": 2}),
    ],
)
def test_a_mistake_is_refused(message, options):
    @ctm.kernel
    def kernel(x: cute.Tensor, w: cute.Tensor):
        cute.Mainloop(x, w, **{"packing": cute.Packing(ctm.Int4), "transform_b": print} | options)

    with pytest.raises(ctm.KernelError, match=message):
        kernel.trace(*operands(False)[:2], arch="sm_100a")
