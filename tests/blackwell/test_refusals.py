"""Kernels that misuse tensor memory are refused, at their line."""

import numpy as np
import pytest
import twins

import ctm_py as ctm
import cute_py as cute
from cute_py import Scaling, Tcgen05Atom

ROWS = cute.Layout((128, 32), (65536, 1))
REFUSED = {}


def refused(message, line=""):
    return lambda body: REFUSED.setdefault(body.__name__, (body, message, line))


@ctm.kernel(block=128)
def running(x: cute.TensorMut, body: ctm.Const):
    body(x)


@refused("may end without freeing `tmem`", "ctm.TmemGuard()")
def never_freed(x):
    tmem = ctm.TmemGuard()
    cute.tmem_tensor(tmem, ctm.Float32, ROWS).store(0)


@refused("may end without freeing", "return")
def returns_early(x):
    tmem = ctm.TmemGuard()
    if x[0] > 0:
        return
    tmem.free()


@refused("uses tensor memory that may be freed", "tile.load()")
def used_after_free(x):
    with ctm.TmemGuard() as tmem:
        tile = cute.tmem_tensor(tmem, ctm.Float32, ROWS)
    x[0] = tile.load()[0]


@refused("frees tensor memory that may be freed", "tmem.free()")
def freed_in_a_loop(x):
    tmem = ctm.TmemGuard()
    for _ in range(x.size):
        tmem.free()


@refused("allocates tensor memory only once", "TmemGuard")
def allocated_in_a_loop(x):
    for _ in range(x.size):
        ctm.TmemGuard().free()


@refused("one 16-bit element in each column at a multiple of 2 columns", "halves.store")
def unpacked_at_an_odd_column(x):
    with ctm.TmemGuard() as tmem:
        tile = cute.tmem_tensor(tmem, ctm.Float32, ROWS).local_tile((128, 3), (0, 1))
        halves = cute.tmem_tensor(tile, ctm.Float16, cute.Layout((128, 2), (131072, 2)))
        halves.store(0)


def multiply_into(tile, accumulate):
    a, b = (cute.shared_tensor(ctm.Float16, cute.operand_layout(ctm.Float16, (rows, 16))) for rows in (128, 8))
    cute.Tcgen05Mma(Tcgen05Atom(ctm.Float16, 128, 8)).gemm(tile, a, b, accumulate)


@refused("the accumulator at a multiple of 4 columns of tensor memory, but this part of `acc` starts 2 past", ".gemm(")
def accumulator_at_column_ten(x):
    with ctm.TmemGuard() as tmem:
        tile = cute.tmem_tensor(tmem, ctm.Float32, ROWS).local_tile((128, 10), (0, 1))
        acc = cute.tmem_tensor(tile, ctm.Float32, cute.Layout((128, 8), (65536, 1)))
        multiply_into(acc, accumulate=False)


@refused("this MMA adds to `acc`, which is still unset", ".gemm(")
def accumulator_never_set(x):
    with ctm.TmemGuard() as tmem:
        acc = cute.tmem_tensor(tmem, ctm.Float32, cute.Layout((128, 8), (65536, 1)))
        multiply_into(acc, accumulate=True)
        x[0] = acc.load()[0]


@refused("`second` needs 256 columns of tensor memory, but 288 of its 512 are taken", "second =")
def too_many_columns(x):
    with ctm.TmemGuard() as tmem:
        first = cute.tmem_tensor(tmem, ctm.Float32, ROWS, stages=9)
        second = cute.tmem_tensor(tmem, ctm.Float32, ROWS, stages=8)
        first.store(second.load())


@refused("cannot reach single elements", "tile[0, 0]")
def reads_an_element(x):
    with ctm.TmemGuard() as tmem:
        tile = cute.tmem_tensor(tmem, ctm.Float32, ROWS)
        x[0] = tile[0, 0]


@refused("cannot move a tile laid out as", ".load()")
def loads_some_rows(x):
    with ctm.TmemGuard() as tmem:
        cute.tmem_tensor(tmem, ctm.Float32, ROWS).local_tile((64, 32), (1, 0)).load()


@refused("`wide` needs 64 columns, but this tile of `tile` has 32")
def overlay_too_wide(x):
    with ctm.TmemGuard() as tmem:
        tile = cute.tmem_tensor(tmem, ctm.Float32, ROWS)
        cute.tmem_tensor(tile, ctm.Float32, ROWS, stages=2, name="wide")


@refused("cluster of even size")
def pair_without_a_cluster(x):
    ctm.TmemGuard(blocks=2).free()


def multiply(atom, a_dtype=None, a_contiguous=1, depth=64, sums=None):
    mma = cute.Tcgen05Mma(atom)
    with ctm.TmemGuard() as tmem:
        c = cute.tmem_tensor(tmem, *(sums or mma.accumulator_tile((128, 32))))
        dtype = a_dtype or atom.stored_types[0]
        a = cute.shared_tensor(dtype, cute.operand_layout(dtype, (128, depth), a_contiguous))
        mma.gemm(c, a, cute.shared_tensor(*mma.b_tile((32, 64))))


@refused("has blocks=2, but `tmem` has blocks=1", "mma.gemm")
def pair_mma_in_single_memory(x):
    multiply(Tcgen05Atom(ctm.Float16, 256, 32, blocks=2))


@refused("needs A as Float16 in shared memory, not BFloat16")
def wrong_operand_type(x):
    multiply(Tcgen05Atom(ctm.Float16, 128, 32), ctm.BFloat16)


@refused(r"A and B differ along K, 32 against 64")
def depths_differ(x):
    multiply(Tcgen05Atom(ctm.Float16, 128, 32), depth=32)


@refused("needs the accumulator laid out as")
def packed_half_sums(x):
    multiply(Tcgen05Atom(ctm.Float16, 128, 32, ctm.Float16), sums=(ctm.Float16, cute.Layout((128, 32), (131072, 1))))


@refused("contiguous along K")
def transposed_fp4(x):
    multiply(Tcgen05Atom(ctm.Float4E2M1, 128, 32), a_contiguous=0)


@refused("contiguous along K")
def transposed_tf32(x):
    multiply(Tcgen05Atom(ctm.Float32, 128, 32), a_contiguous=0)


@refused("takes the scales of A and B")
def scales_left_out(x):
    multiply(Tcgen05Atom(ctm.Float8E4M3, 128, 32, scaling=Scaling(ctm.Float8E8M0, 32)))


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    body, message, line = REFUSED[name]
    with pytest.raises(ctm.KernelError, match=message) as refusal:
        running.trace(np.zeros(4, np.float32), body, arch="sm_100a")
    assert line in refusal.value.source.text


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100", "sm_120a"])
def test_other_targets_have_no_tensor_memory(arch):
    with pytest.raises(ctm.KernelError, match=f"{arch} has no tensor memory"):
        running.trace(np.zeros(4, np.float32), lambda x: ctm.TmemGuard().free(), arch=arch)


def test_a_return_before_the_guard_or_through_it_is_sound():
    def body(x):
        if ctm.block.index() >= x.size:
            return
        with ctm.TmemGuard():
            if x[0] > 0:
                return
            x[1] = 1

    assert "tmem_free" in running.trace(np.zeros(4, np.float32), body, arch="sm_100a")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((ctm.Float16, 256, 32), {}, "M of 64 or 128"),
        ((ctm.Float16, 256, 24), {"blocks": 2}, "multiple of 16"),
        ((ctm.Int8, 128, 40, ctm.Int32), {}, "multiple of 16"),
        ((ctm.BFloat16, 128, 32, ctm.Float16), {}, "cannot multiply BFloat16 by BFloat16 into Float16"),
        ((ctm.Float16, 128, 32), {"b_dtype": ctm.BFloat16}, "cannot multiply Float16 by BFloat16"),
        ((ctm.Float64, 128, 32), {}, "cannot multiply Float64"),
        ((ctm.Float8E4M3, 128, 32), {"scaling": Scaling(ctm.Float8E4M3, 16)}, "cannot scale each 16"),
    ],
)
def test_atoms_that_the_hardware_lacks(arguments, options, message):
    with pytest.raises(ctm.KernelError, match=message):
        Tcgen05Atom(*arguments, **options)


def test_a_pair_that_frees_on_either_side_of_a_barrier():
    @ctm.kernel(block=128, cluster=2)
    def kernel(wrong: ctm.Const):
        tmem = ctm.TmemGuard(blocks=2)
        if ctm.cluster.rank() == 0:
            tmem.free()  # refused
            ctm.cluster.sync()
        elif wrong:
            ctm.cluster.sync()
            tmem.free()
        else:
            tmem.free()
            ctm.cluster.sync()

    twins.refused(kernel, saying="block 0 frees tensor memory before a cluster barrier", arch="sm_100a")
