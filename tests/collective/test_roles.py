"""Warp roles, their register budgets, and what a target supports."""

import re

import numpy as np
import pytest

import ctm_py as ctm
import cute_py as cute
from cute_py import Role


@ctm.kernel
def mark(out: cute.TensorMut, roles: ctm.Const):
    split = cute.WarpRoles(**dict(roles))

    def marker(number, name):
        def run():
            split.sync(name)
            out[ctm.thread.index()] = 1000 * number + ctm.thread.index() - split.first_thread(name)

        return run

    split.run(**{name: marker(number, name) for number, (name, _) in enumerate(roles, 1)})


@pytest.mark.parametrize(
    ("roles", "first_warps", "budgets"),
    [
        ({"consumer": 8, "producer": Role(1, 32)}, [0, 8], [232, 40]),
        ({"consumer": 8, "producer": Role(1, 24)}, [0, 8], [240, 24]),
        ({"consumer": 12, "producer": Role(1, 24)}, [0, 12], [160, 32]),
        ({"consumer": 4, "producer": Role(1, 24)}, [0, 4], []),
        ({"load": Role(1, 24), "mma": Role(1, 48), "softmax": 8, "store": Role(4, 80)}, [0, 1, 4, 12], [48, 192, 80]),
        ({"store": 4, "load": 1, "mma": 1}, [0, 4, 5], []),
    ],
)
def test_each_role_gets_its_warps_and_registers(run, roles, first_warps, budgets):
    out, expected = np.zeros((2, 512), np.int32)
    run(mark, out, tuple(roles.items()), grid=1, arch="sm_90a")
    for number, (first, role) in enumerate(zip(first_warps, roles.values(), strict=True), 1):
        threads = np.arange(32 * getattr(role, "warps", role))
        expected[32 * first + threads] = 1000 * number + threads
    np.testing.assert_array_equal(out, expected)
    ptx = mark.compile(out, tuple(roles.items()), **run.options("sm_90a")).ptx
    assert sorted(map(int, re.findall(r"setmaxnreg\S+\s+(\d+)", ptx))) == sorted(budgets)


def test_registers_stay_put_where_the_target_cannot_move_them():
    compiled = mark.compile(np.zeros(512, np.int32), (("consumer", 8), ("producer", Role(1, 32))), arch="sm_80")
    assert "setmaxnreg" not in compiled.ptx and tuple(compiled.manifest.block) == (288, 1, 1)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda: cute.WarpRoles(a=4, b=1).run(a=print), "the role `b` has nothing to run"),
        (lambda: cute.WarpRoles(a=4).run(a=print, b=print), "there is no role `b`"),
        (lambda: cute.WarpRoles(a=Role(8, 256), b=4).registers("b"), "more registers than the 168"),
        (lambda: cute.WarpRoles(a=0), "at least 1"),
        (lambda: Role(1, 33), "multiple of 8"),
    ],
)
def test_impossible_roles_are_refused(body, message):
    @ctm.kernel
    def kernel():
        body()

    with pytest.raises(ctm.KernelError, match=message):
        kernel.trace(arch="sm_90a")


def test_a_target_says_what_it_supports():
    def having(feature):
        return [a for a in ("sm_75", "sm_80", "sm_90", "sm_90a", "sm_100a", "sm_120a") if parse(a).supports(feature)]

    parse = ctm.Target.parse
    assert having("wgmma") == having(cute.WgmmaAtom(ctm.Float16, 64)) == ["sm_90a"]
    assert having("tcgen05") == ["sm_100a"]
    assert having("multicast") == ["sm_90", "sm_90a", "sm_100a"]
    assert having("setmaxnreg") == ["sm_90a", "sm_100a", "sm_120a"]
    with pytest.raises(ctm.KernelError, match="unknown feature 'tmem'"):
        having("tmem")
