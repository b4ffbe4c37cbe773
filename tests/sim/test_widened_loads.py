"""A compiler may widen neighbouring loads into one, and mark the bytes that the program reads."""

import numpy as np
import pytest

import cute_sim

PTX = """
.version 8.8
.target sm_90a
.address_size 64
.visible .entry k(.param .u64 x) {
  .reg .b32 %r<5>;
  .reg .b64 %rd;
  ld.param.u64 %rd, [x];
  .pragma "used_bytes_mask MASK";
  ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%rd];
  add.s32 %r4, %r1, %r2;
  st.global.b32 [%rd], %r4;
  ret;
}
"""


def run(mask):
    values = np.int32([1, 20, 300])
    cute_sim.run(PTX.replace("MASK", mask), "k", grid=1, block=1, args=[values])
    return values[0]


def test_only_the_marked_bytes_must_be_in_bounds():
    assert run("0xfff") == run("4080") == 320
    with pytest.raises(cute_sim.SimulationError, match="out-of-bounds"):
        run("0x1fff")
