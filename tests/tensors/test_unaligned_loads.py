import numpy as np
import pytest
from arrays import BF16, aligned, assert_same

import ctm_py as ctm
import cute_py as cute
from cute_layout import Layout

THREADS, VECTORS, OUTSIDE = 64, 2, 111


@ctm.kernel(block=THREADS)
def windows(lines: cute.Tensor, out: cute.TensorMut, width: ctm.Const[int], step: ctm.Const[int]):
    """Thread t of block b takes its vectors from column t of line b."""
    block, first = ctm.block.index(), ctm.thread.index()
    line = lines[block, :]
    inside = cute.Fragment([first + step * vector + width <= line.size for vector in range(VECTORS)])
    values = cute.load_unaligned(line, first, Layout((width, VECTORS), (1, step)), inside, OUTSIDE)
    out[block, first, :, :].local_tile((VECTORS, width), (0, 0)).T.store(values)


def check(run, lines, width, step):
    out = np.zeros((len(lines), THREADS, VECTORS, width), lines.dtype)
    run(windows, lines, out, width, step, grid=len(lines))
    columns = np.arange(THREADS)[:, None, None] + step * np.arange(VECTORS)[:, None] + np.arange(width)
    inside = columns[..., -1:] < lines.shape[1]
    assert_same(out, np.where(inside, lines[:, columns % lines.shape[1]], OUTSIDE).astype(lines.dtype))
    return out


def numbered(dtype):
    """Rows of an odd length start at every alignment, and the simulator refuses a read past the last."""
    return aligned(np.random.default_rng(0).integers(0, 100, (17, 61)), dtype)


@pytest.mark.parametrize(
    ("dtype", "width", "access"),
    [(BF16, 8, 128), (np.float16, 4, 64), (np.uint8, 16, 128), (np.float32, 8, 128), (np.float64, 2, 128)],
)
def test_vectors_from_every_column_of_rows_at_every_alignment(run, dtype, width, access):
    lines = numbered(dtype)
    out = check(run, lines, width, 16)
    assert f"LDG.E.{access}" in windows.compile(lines, out, width, 16, arch="sm_90a", backend=run.backend).sass


@pytest.mark.parametrize(("columns", "width", "step"), [(slice(None, None, 2), 8, 8), (slice(None), 3, 7)])
def test_strided_rows_and_odd_vectors_are_read_by_elements(run_llvm, columns, width, step):
    check(run_llvm, numbered(BF16)[:, columns], width, step)


@pytest.mark.parametrize(
    ("load", "message"),
    [
        (lambda x: cute.load_unaligned(x, 0, Layout((8, 1), (1, 8))), "takes one row"),
        (lambda x: cute.load_unaligned(x[0, :], 0, Layout((8, 2), (2, 16))), r"\(width, vectors\):\(1, step\)"),
        (lambda x: cute.load_unaligned(x[0, :], 0, Layout((8, 2)), cute.full(16, True)), "each of 2 vectors"),
    ],
)
def test_mistakes_are_named(load, message):
    @ctm.kernel(block=1)
    def wrong(x: cute.Tensor):
        load(x)

    with pytest.raises(ctm.KernelError, match=message):
        wrong.trace(numbered(BF16))
