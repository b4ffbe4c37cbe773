"""A GEMM on the tensor cores of any GPU from sm_80 on: cp.async brings tiles in, and mma.sync multiplies them.

It takes any sizes, any alignment and either major for each operand, because every copy is derived from the layouts.
"""

import numpy as np

import ctm_py as ctm
import cute_py as cute

M, N, K, STAGES = 64, 64, 32, 3


@ctm.kernel(block=128)
def gemm(a: cute.Tensor, b: cute.Tensor, c: cute.TensorMut) -> None:
    fits = a.shape[1] == b.shape[0] and c.shape[0] == a.shape[0] and c.shape[1] == b.shape[1]
    ctm.require(fits, "the shapes do not fit c = a @ b")
    ctm.launch_with(grid=(cute.ceil_div(c.shape[0], M), cute.ceil_div(c.shape[1], N)))
    b = b.T  # the tensor cores take (M, K) and (N, K)
    m, n, steps = ctm.block.index(0), ctm.block.index(1), cute.ceil_div(a.shape[1], K)

    mma = cute.TiledMma(cute.MmaSyncAtom(a.dtype), groups=(2, 2))  # four warps
    loads = cute.CpAsyncPipeline(
        STAGES,
        mma,
        a=(a.dtype, cute.operand_layout(a.dtype, (M, K), cute.contiguous_mode(a))),
        b=(b.dtype, cute.operand_layout(b.dtype, (N, K), cute.contiguous_mode(b))),
    )
    ctm.block.sync()

    def fetch(step):
        if step < steps:
            with loads.fill() as stage:
                loads.load(a.local_tile((M, K), (m, step)), stage.a)  # zeros beyond the edge
                loads.load(b.local_tile((N, K), (n, step)), stage.b)

    for step in range(STAGES - 1):
        fetch(step)
    sums = mma.accumulator((M, N), initial=0)
    for step in range(steps):
        fetch(step + STAGES - 1)
        stage = loads.wait()
        mma.multiply(sums, stage.a, stage.b)
        loads.release()
    mma.store_c(sums.load(), c.local_tile((M, N), (m, n)))


def main(**launch_options):
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(np.float16) for shape in ((70, 136), (136, 56)))
    c = np.zeros((70, 56), np.float32)
    gemm.launch(a, b, c, **launch_options)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64), atol=1e-3)
    print(f"multiplied {a.shape} by {b.shape}")


if __name__ == "__main__":
    main()
