"""Softmax: two reductions over each row, first within a thread's registers and then over the block."""

import math
import operator

import numpy as np

import ctm_py as ctm
import cute_py as cute

THREADS, VECTOR, LONGEST = 96, 4, 768


@ctm.kernel(block=THREADS)
def softmax(x: cute.Tensor, y: cute.TensorMut) -> None:
    ctm.require(x.shape[1] <= LONGEST, f"a row has at most {LONGEST} elements")
    ctm.require(y.shape[0] == x.shape[0] and y.shape[1] == x.shape[1], "`y` must have the shape of `x`")
    ctm.launch_with(grid=x.shape[0])
    threads = cute.TiledCopy(THREADS, VECTOR)
    source = threads.partition(x[ctm.block.index(), :].local_tile(LONGEST, 0))
    destination = threads.partition(y[ctm.block.index(), :].local_tile(LONGEST, 0))

    values = source.load(source.in_bounds(), other=-math.inf)  # what lies past the row's end counts for nothing
    highest = cute.block_reduce(values.reduce(max), max)
    weights = ctm.math.exp(values - highest)
    total = cute.block_reduce(weights.reduce(operator.add))
    destination.store(weights / total, destination.in_bounds())


def main(**launch_options):
    x = np.random.default_rng(0).standard_normal((3, 500), np.float32)
    y = np.zeros_like(x)
    softmax.launch(x, y, **launch_options)
    weights = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(y, weights / weights.sum(1, keepdims=True), rtol=1e-5)
    print("each row sums to", y.sum(1))


if __name__ == "__main__":
    main()
