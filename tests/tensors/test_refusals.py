"""Mistakes at the tensor level end in a message with the user's line."""

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute
from cute_py import Layout

F16 = ctm.Float16


@ctm.kernel(block=128)
def attempt(x: cute.Tensor, y: cute.TensorMut, mistake: ctm.Const):
    mistake(x, y)


def tile(tensor, rows=16, columns=16):
    return tensor.local_tile((rows, columns), (0, 0))


def shared(rows=16, columns=16, dtype=F16, contiguous=1):
    return cute.shared_tensor(dtype, cute.operand_layout(dtype, (rows, columns), contiguous))


def warp_mma(groups=(1, 1)):
    return cute.TiledMma(cute.MmaSyncAtom(F16), groups)


def multiplied(atom, a, b):
    mma = cute.TiledMma(atom)
    mma.multiply(mma.accumulator((a[:, 0].size, b[:, 0].size), initial=0), a, b)


def zeros(shape):
    return cute.full(shape, 0.0)


BYTES_BY_COLUMN = {"dtype": ctm.Int8, "contiguous": 0}
ODD_PITCH = Layout((16, 16), (17, 1))
MISTAKES = {
    "`x` is read-only": [
        lambda x, y: x.__setitem__((0, 0), 1),
        lambda x, y: tile(x).fill(0),
        lambda x, y: tile(x).recast(ctm.Uint32).store(0, mask=True),
        lambda x, y: cute.make_tensor(x.pointer, 4).store(0),
        lambda x, y: cute.cooperative_copy(tile(y), tile(x)),
        lambda x, y: cute.tma_store(shared(), tile(x)),
        lambda x, y: cute.bulk_store(shared(8, 8), tile(x, 8, 8)),
        lambda x, y: warp_mma().store_c(zeros(8), tile(x)),
    ],
    "compile-time shape": [lambda x, y: x.load(), lambda x, y: cute.copy(x, y)],
    "outside the extent 16": [lambda x, y: tile(x)[16, 0], lambda x, y: zeros((2, 16))[0, 16]],
    "do not broadcast": [lambda x, y: zeros((2, 3)) + zeros((3, 2)), lambda x, y: zeros(4) * zeros(2)],
    "cannot broadcast": [lambda x, y: tile(y).store(zeros(5)), lambda x, y: tile(x).broadcast_to((8, 16))],
    "do not fit a tensor": [lambda x, y: tile(y).store(zeros((8, 32))), lambda x, y: tile(y).store([1, 2])],
    "takes a whole tensor": [lambda x, y: tile(x).narrow(0, 1, 2), lambda x, y: x.T.require_multiple(2)],
    "not a tensor": [lambda x, y: tile(y).store(tile(x))],
    "cannot reshape": [lambda x, y: tile(x).reshape((3, 5))],
    "without gaps or repeats": [lambda x, y: tile(x).local_partition(Layout((2, 2), (1, 4)), 0)],
    "run across the rows": [lambda x, y: cute.shared_tensor(F16, (5, 2)).zipped_divide(3).slice(2).is_full()],
    "was recast": [lambda x, y: tile(x).recast(ctm.Uint8).is_full()],
    "not known to be aligned for Uint32": [lambda x, y: tile(x.domain_offset((0, 1))).recast(ctm.Uint32)],
    "differ in shape": [lambda x, y: cute.cooperative_copy(tile(x, 8, 32), shared())],
    "one element of .* twice": [
        lambda x, y: cute.cooperative_copy(tile(x), cute.shared_tensor(F16, Layout((16, 16), (8, 1))))
    ],
    "not a multiple of this copy's": [lambda x, y: cute.TiledCopy((4, 8), (1, 4)).partition(tile(x))],
    "cannot make a copy with 256": [lambda x, y: cute.cooperative_copy(tile(x), shared(), 256)],
    "from global to shared": [lambda x, y: cute.copy_async(tile(x), tile(y))],
    "ldmatrix cannot move": [
        lambda x, y: cute.load_matrix(cute.shared_tensor(F16, ODD_PITCH), warp_mma().atom.a_layout, ctm.warp.lane())
    ],
    "TMA cannot transpose": [lambda x, y: cute.tma_store(shared(contiguous=0), tile(y))],
    "TMA has no reduction 'mul'": [lambda x, y: cute.tma_store(shared(), tile(y), "mul")],
    "TMA's xor takes": [lambda x, y: cute.tma_store(shared(), tile(y), "xor")],
    "must start at a multiple of 16 bytes": [lambda x, y: cute.tma_store(shared(), tile(y.domain_offset((0, 3))))],
    "cannot start before": [lambda x, y: cute.tma_store(shared(), tile(y.domain_offset((-1, 0))))],
    "unswizzled runs": [lambda x, y: cute.bulk_store(shared(), tile(y))],
    "cannot multiply Float16 by BFloat16": [lambda x, y: cute.MmaSyncAtom(F16, b_dtype=ctm.BFloat16)],
    "sums BFloat16 in Float32": [lambda x, y: cute.WgmmaAtom(ctm.BFloat16, 8, F16)],
    "multiple of 16, not 40": [lambda x, y: cute.WgmmaAtom(ctm.Int8, 40)],
    "not a multiple of this MMA's": [lambda x, y: warp_mma((2, 1)).load_a(shared())],
    "but the block has 128": [lambda x, y: warp_mma((4, 2)).load_a(shared(64))],
    "differ along K": [lambda x, y: multiplied(cute.MmaSyncAtom(F16), shared(), shared(8, 32))],
    "only if it is contiguous along K": [
        lambda x, y: multiplied(
            cute.WgmmaAtom(ctm.Int8, 16), shared(64, 32, ctm.Int8), shared(16, 32, **BYTES_BY_COLUMN)
        )
    ],
    "holds whole rows": [lambda x, y: warp_mma((1, 2)).as_a(zeros(((2, 2), 1, 2)))],
    "shape of .* accumulator": [lambda x, y: warp_mma().reduce_rows(zeros(8)), lambda x, y: warp_mma().as_a(zeros(8))],
    "not 3": [lambda x, y: cute.warp_reduce(1, width=3)],
    "runs of 48": [lambda x, y: cute.block_reduce(1, threads=48)],
    "whole warps, not 48": [lambda x, y: cute.CpAsyncPipeline(2, 48, x=(F16, 8))],
    "at least 1, not 0": [lambda x, y: cute.TmaPipeline(0, 128, x=(F16, 8))],
}


@pytest.mark.parametrize(("message", "mistake"), [(text, each) for text, kind in MISTAKES.items() for each in kind])
def test_a_mistake_is_refused_at_its_line(message, mistake):
    x = np.zeros((64, 64), np.float16)
    with pytest.raises(ctm.KernelError, match=message) as caught:
        attempt.trace(x, x.copy(), mistake, arch="sm_90a")
    assert caught.value.source.file == __file__


@pytest.mark.parametrize(
    ("arch", "atom"), [("sm_75", cute.MmaSyncAtom(F16)), ("sm_86", cute.MmaSyncAtom(ctm.Float8E4M3))]
)
def test_an_older_target_lacks_an_atom(arch, atom):
    def mistake(x, y):
        multiplied(atom, shared(16, 32, atom.dtype), shared(8, 32, atom.dtype))

    with pytest.raises(ctm.KernelError, match=f"{arch} has no mma.sync"):
        attempt.trace(np.zeros(1), np.zeros(1), mistake, arch=arch)
