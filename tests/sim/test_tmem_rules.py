"""PTX that the manual forbids, or that faults on a Blackwell, is reported; its near twin runs."""

import pytest
from sim.harness import Kernel

from cute_sim import SimulationError

SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"


def alloc(columns, blocks=1):
    allocate = f"tcgen05.alloc.cta_group::{blocks}.sync.aligned.shared::cta.b32 [%s], {columns};"
    return f"{allocate} bar.sync 0; ld.shared.b32 %r1, [%s]; bar.sync 0;"


def free(columns, blocks=1):
    return f"tcgen05.dealloc.cta_group::{blocks}.sync.aligned.b32 %r1, {columns};"


def simulate(body, blocks=1):
    Kernel(body, [], grid=blocks, cluster=blocks, target="sm_100a").simulate()


def kind_of_report(body, blocks=1):
    with pytest.raises(SimulationError) as caught:
        simulate(body, blocks)
    return caught.value.kind


def test_an_allocation_may_not_grow_even_after_a_free():
    simulate(alloc(64) + free(64) + alloc(32) + free(32))
    assert kind_of_report(alloc(32) + free(32) + alloc(64) + free(64)) == "tmem"


def test_a_pair_frees_together():
    start = f"{SYNC} {alloc(32, 2)} {SYNC} mov.u32 %r2, %cluster_ctarank; setp.eq.u32 %p1, %r2, 0;"
    simulate(f"{start} @%p1 {free(32, 2)} @!%p1 {free(32, 2)} {SYNC}", 2)
    assert kind_of_report(f"{start} @%p1 {free(32, 2)} {SYNC} @!%p1 {free(32, 2)}", 2) == "deadlock"


@pytest.mark.parametrize("store", ["32x32b.x1.unpack::16b.b32 [%r1+{}]", "16x32bx2.x1.unpack::16b.b32 [%r1], {}"])
def test_unpacked_stores_take_even_columns(store):
    def body(column):
        stored = f"tcgen05.st.sync.aligned.{store.format(column)}, {{%t}}; tcgen05.wait::st.sync.aligned;"
        return alloc(32) + stored + free(32)

    simulate(body(2))
    assert kind_of_report(body(3)) == "misaligned"


@pytest.mark.parametrize(
    ("accumulator", "a", "kind"), [(4, 16, "uninitialized"), (2, 16, "misaligned"), (4, 18, "misaligned")]
)
def test_mma_operands_take_every_fourth_column(accumulator, a, kind):
    """Nothing has written A, which is all that is wrong with the first before it stops."""
    fill = "".join(f"st.shared.b32 [%r0+{1024 + 128 * row}], 0;" for row in range(4))
    shape = 1 << 4 | 1 << 17 | 8 << 24  # f32, N = 8, M = 128
    body = f"""{alloc(32)} mad.lo.u32 %r0, %t, 4, %s; {fill} fence.proxy.async; bar.sync 0;
        add.u32 %r2, %s, 1024; shr.u32 %r2, %r2, 4; or.b32 %r2, %r2, {8 << 16}; mov.b64 %d0, {{%r2, {16 | 1 << 14}}};
        setp.eq.u32 %p0, %t, 0; setp.ne.u32 %p1, %t, %t;
        @%p0 tcgen05.mma.cta_group::1.kind::f16 [%r1+{accumulator}], [%r1+{a}], %d0, {shape}, %p1;
        bar.sync 0; trap;"""
    assert kind_of_report(body) == kind
