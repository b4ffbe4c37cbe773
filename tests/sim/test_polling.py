"""Loops that poll memory. One that ends is no deadlock."""

import numpy as np
import pytest

import cute_sim

KERNEL = """
.entry k(.param .u64 flag) {{
  .reg .b32 %b, %i, %v;
  .reg .b64 %a;
  .reg .pred %p;
  .shared .b32 word;
  ld.param.u64 %a, [flag];
  mov.u32 %b, %ctaid.x;
  mov.u32 %i, 0;
  {body}
  ret;
}}
"""
# Block 0 waits for the last of 8. Triton hands an atomic's result to the block through shared memory, as here.
WAIT_FOR_THE_LAST = """
  setp.eq.u32 %p, %b, 7;
  @%p st.release.gpu.global.u32 [%a], 1;
  setp.ge.u32 %p, %b, {waiters};
  @%p ret;
again:
  atom.acquire.gpu.global.add.u32 %v, [%a], 0;
  st.shared.u32 [word], %v;
  setp.eq.u32 %p, %v, 0;
  @%p bra again;
"""


def run(body, grid=1, **options):
    flag = np.zeros(1, np.int32)
    cute_sim.run(KERNEL.format(body=body), "k", grid=grid, block=1, args=[flag], **options)
    return flag[0]


@pytest.mark.parametrize("poll", ["ld.volatile.global.u32 %v, [%a];", "atom.global.max.u32 %v, [%a], 0;"])
def test_a_poll_may_give_up(poll):
    loop = f"again: {poll} add.u32 %i, %i, {{}}; setp.lt.u32 %p, %i, 300; @%p bra again; st.global.u32 [%a], %i;"
    assert run(loop.format(1)) == 300
    with pytest.raises(cute_sim.SimulationError, match="no thread can go on"):
        run(loop.format(0))


def test_blocks_start_while_another_spins_and_stores():
    assert run(WAIT_FOR_THE_LAST.format(waiters=1), grid=8, max_steps=20_000) == 1


def test_a_wait_for_blocks_that_cannot_start_says_so():
    with pytest.raises(cute_sim.SimulationError, match="4 more blocks cannot start"):
        run(WAIT_FOR_THE_LAST.format(waiters=7), grid=8, max_steps=2_000)
    assert run(WAIT_FOR_THE_LAST.format(waiters=7), grid=8, multiprocessors=8) == 1
