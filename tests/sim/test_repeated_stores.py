"""Threads may store one value to one place. No other race may hide behind that."""

import numpy as np
import pytest

import cute_sim

KERNEL = """
.file 1 "kernel.py"
.entry k(.param .u64 out) {{
  .reg .b32 %t, %i, %v;
  .reg .b64 %a;
  .reg .pred %first, %last, %mine, %more;
  ld.param.u64 %a, [out];
  mov.u32 %t, %tid.x;
  setp.eq.u32 %first, %t, 0;
  setp.eq.u32 %last, %t, 63;
  .loc 1 5 0
  {body}
  ret;
}}
"""
TOGETHER = "st.global.u32 [%a], 7;"
IN_TURN = """
  mov.u32 %i, 0;
again:
  setp.eq.u32 %mine, %t, %i;
  @%mine st.global.u32 [%a], 7;
  add.u32 %i, %i, 21;
  setp.lt.u32 %more, %i, 64;
  @%more bra again;
"""


def errors(body, strict=True, seed=0):
    findings = cute_sim.Findings(strict=strict, keep_going=True)
    ptx = KERNEL.format(body=body)
    cute_sim.run(ptx, "k", grid=1, block=64, args=[np.zeros(1, np.int32)], findings=findings, seed=seed)
    return {finding.error.kind for finding in findings.at_level("error")}


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("stores", [TOGETHER, IN_TURN], ids=["together", "in turn"])
@pytest.mark.parametrize("change", ["@%last st.global.u32 [%a], 8;", "@%last red.global.add.u32 [%a], 1;"])
def test_a_change_must_follow_every_repeat(stores, change, seed):
    assert errors(stores, seed=seed) == errors(f"{stores} bar.sync 0; {change}", seed=seed) == set()
    assert errors(stores + change, seed=seed) == {"race"}


def test_a_repeat_is_not_forgotten_when_the_last_thread_stores_its_value_again():
    again = TOGETHER + "@%last st.global.u32 [%a], 7;"
    assert errors(again) == set()
    assert errors(again + "@%last st.global.u32 [%a], 8;") == {"race"}


def test_copies_of_one_line_count_as_one_store_unless_the_run_is_strict():
    first, second = "@%first st.global.u32 [%a], 7;", "@%last st.global.u32 [%a], {};"
    assert errors(first + second.format(7), strict=False) == set()
    assert errors(first + second.format(7)) == errors(first + second.format(8), strict=False) == {"race"}
    assert errors(f"{first}\n.loc 1 6 0\n{second.format(7)}", strict=False) == {"race"}
