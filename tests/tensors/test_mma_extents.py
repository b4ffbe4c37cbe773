"""Operands that do not fit each other are refused with the mode and all their extents, on every MMA."""

import pytest

import ctm_py as ctm
import cute_py as cute

F16 = ctm.Float16


def tile(shape):
    return cute.shared_tensor(F16, cute.operand_layout(F16, shape))


def multiply(mma, a, b, c):
    mma.multiply(mma.accumulator(c, initial=0), tile(a), tile(b))


def from_registers(mma, a, b, c):
    mma.multiply(mma.accumulator(c, initial=0), mma.load_a(tile(a)), tile(b))


def gemm_in_registers(mma, a, b, c):
    cute.gemm(mma, mma.accumulator(c, initial=0), mma.load_a(tile(a)), mma.load_b(tile(b)))


def gemm_in_shared(mma, a, b, c):
    cute.gemm(mma, mma.accumulator(c, initial=0), mma.partition_a(tile(a)), mma.partition_b(tile(b)))


def tcgen05(mma, a, b, c):
    with mma:
        mma.gemm(mma.accumulator(c), tile(a), tile(b))


@ctm.kernel(block=128)
def product(make: ctm.Const, call: ctm.Const, shapes: ctm.Const):
    call(make(), *shapes)


@pytest.mark.parametrize(
    ("arch", "make", "call"),
    [
        ("sm_80", lambda: cute.TiledMma(cute.MmaSyncAtom(F16), (2, 2)), multiply),
        ("sm_80", lambda: cute.TiledMma(cute.MmaSyncAtom(F16), (2, 2)), gemm_in_registers),
        ("sm_90a", lambda: cute.TiledMma(cute.WgmmaAtom(F16, 32)), multiply),
        ("sm_90a", lambda: cute.TiledMma(cute.WgmmaAtom(F16, 32)), gemm_in_shared),
        ("sm_90a", lambda: cute.TiledMma(cute.WgmmaAtom(F16, 32, a_in_registers=True)), from_registers),
        ("sm_100a", lambda: cute.Tcgen05Mma(cute.Tcgen05Atom(F16, 128, 32), 128), tcgen05),
    ],
)
@pytest.mark.parametrize(
    ("a", "b", "c", "fault"),
    [
        ((128, 64), (32, 32), (128, 32), "A and B differ along K, 64 against 32"),
        ((256, 32), (32, 32), (128, 32), "A and the accumulator differ along M, 256 against 128"),
        ((128, 32), (64, 32), (128, 32), "B and the accumulator differ along N, 64 against 32"),
        ((128, 64), (64, 32), (128, 32), "pass b.T"),
    ],
)
def test_a_mismatch_names_its_mode_and_the_extents(arch, make, call, a, b, c, fault):
    with pytest.raises(ctm.KernelError, match=fault) as caught:
        product.trace(make, call, (a, b, c), arch=arch)
    assert f"A is (M, K) = {a}, B is (N, K) = {b} and the accumulator is (M, N) = {c}" in caught.value.cause
