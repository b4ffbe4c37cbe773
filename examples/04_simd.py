"""Simd: a warp as one vector unit. The function that a kernel calls also runs on NumPy arrays, in a debugger."""

import numpy as np

import ctm_py as ctm
import cute_py as cute

LENGTH = 48  # any length will do: lanes take a second element, or sit idle


def keep_positive(values, kept):
    """Packs the positive values at the front of `kept`, in order, and returns how many there are."""
    count = 0
    for strip in ctm.strips(values.size, LENGTH):
        vector = strip.load(values, fill=0)
        positive = vector > 0
        if positive.any():
            places = positive.cumsum() + (count - 1)
            vector.scatter(kept, places, mask=positive)
            count += positive.sum()
    return count


@ctm.kernel(block=ctm.warp.SIZE)
def compact_rows(values: cute.Tensor, kept: cute.TensorMut, counts: cute.TensorMut):
    """One warp to a row."""
    row = ctm.block.index()
    count = keep_positive(values[row, :], kept[row, :])
    if ctm.warp.lane() == 0:
        counts[row] = count


def main(**launch_options):
    values = np.random.default_rng(0).normal(size=(3, 200)).astype(np.float32)
    kept, counts = np.zeros_like(values), np.zeros(len(values), np.int32)
    compact_rows.launch(values, kept, counts, grid=len(values), **launch_options)

    for row, packed, count in zip(values, kept, counts, strict=True):
        on_host = np.zeros_like(row)
        assert keep_positive(row, on_host) == count
        np.testing.assert_array_equal(packed, on_host)
        np.testing.assert_array_equal(packed[:count], row[row > 0])
    print(f"The rows keep {counts.tolist()} values, in the kernel and on the host alike.")


if __name__ == "__main__":
    main()
