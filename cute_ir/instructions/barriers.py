"""Barriers, mbarriers and fences."""

from __future__ import annotations

from ..ir.memory import Space
from ..targets import EVERYWHERE, SINCE_SM80, SINCE_SM90
from ..types.dtypes import Bool, Int32, Uint32
from .declaration import Collective, Instruction
from .roles import Action, Signal, Sync

_SHARED = Space.SHARED
_ARRIVE, _WAIT = Signal(Action.ARRIVE), Signal(Action.WAIT, amount=1)

SYNC_WARP = Instruction("bar.warp.sync", "bar.warp.sync -1;", collective=Collective.WARP, sync=Sync.WARP)
SYNC_BLOCK = Instruction("bar.sync", "bar.sync 0;", collective=Collective.BLOCK, sync=Sync.BLOCK)
SYNC_NAMED = Instruction(
    "bar.sync", "bar.sync $0, $1;", (), (Int32, Int32), collective=Collective.WARP, sync=Sync.NAMED
)
ARRIVE_NAMED = Instruction(
    "bar.arrive", "bar.arrive $0, $1;", (), (Int32, Int32), collective=Collective.WARP, sync=Sync.NAMED
)
SYNC_LANES = Instruction("bar.warp.sync", "bar.warp.sync $0;", (), (Int32,), sync=Sync.WARP)
SYNC_AND_COUNT = Instruction(
    "bar.red", "bar.red.popc.u32 $0, 0, $1;", (Int32,), (Bool,), collective=Collective.BLOCK, sync=Sync.BLOCK
)
CLUSTER_ARRIVE_RELAXED = Instruction(
    "barrier.cluster", "barrier.cluster.arrive.relaxed;", targets=SINCE_SM90, collective=Collective.CLUSTER
)
CLUSTER_ARRIVE = Instruction(
    "barrier.cluster", "barrier.cluster.arrive;", targets=SINCE_SM90, collective=Collective.CLUSTER
)
CLUSTER_WAIT = Instruction(
    "barrier.cluster", "barrier.cluster.wait;", targets=SINCE_SM90, collective=Collective.CLUSTER, sync=Sync.CLUSTER
)
# It adds its operand to the counter that the driver gives a cooperative launch, and waits for the top bit to flip.
MEET_GRID = Instruction(
    "grid barrier",
    "{ .reg .b32 high, low, before, now; .reg .b64 workspace; .reg .pred holds; "
    "mov.u32 high, %envreg1; mov.u32 low, %envreg2; mov.b64 workspace, {low, high}; "
    "setp.eq.u64 holds, workspace, 0; @holds trap; atom.release.gpu.add.u32 before, [workspace+4], $0; "
    "again: ld.acquire.gpu.u32 now, [workspace+4]; xor.b32 now, now, before; setp.ge.s32 holds, now, 0; "
    "@holds bra again; }",
    (),
    (Uint32,),
    sync=Sync.OTHER,
)

FENCE_ASYNC_SHARED = Instruction("fence.proxy.async", "fence.proxy.async.shared::cta;", targets=SINCE_SM90)
FENCE_ASYNC_GLOBAL = Instruction("fence.proxy.async", "fence.proxy.async.global;", targets=SINCE_SM90)
FENCE_ASYNC = Instruction("fence.proxy.async", "fence.proxy.async;", targets=SINCE_SM90)
FENCE_MBARRIER_INIT = Instruction("fence.mbarrier_init", "fence.mbarrier_init.release.cluster;", targets=SINCE_SM90)

MBARRIER_INIT = Instruction(
    "mbarrier.init",
    "mbarrier.init.shared.b64 [$0], $1;",
    (),
    (_SHARED, Int32),
    SINCE_SM80,
    signal=Signal(Action.INIT, amount=1),
)
MBARRIER_INVALIDATE = Instruction(
    "mbarrier.inval", "mbarrier.inval.shared.b64 [$0];", (), (_SHARED,), SINCE_SM80, signal=Signal(Action.TOUCH)
)
MBARRIER_ARRIVE = Instruction(
    "mbarrier.arrive", "mbarrier.arrive.shared.b64 _, [$0];", (), (_SHARED,), SINCE_SM80, signal=_ARRIVE
)
MBARRIER_ARRIVE_EXPECT = Instruction(
    "mbarrier.arrive.expect_tx",
    "mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;",
    (),
    (_SHARED, Int32),
    SINCE_SM90,
    signal=Signal(Action.ARRIVE, amount=1),
)
MBARRIER_ARRIVE_REMOTE = Instruction(
    "mbarrier.arrive.shared::cluster",
    "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, $0, $1; mbarrier.arrive.shared::cluster.b64 _, [remote]; }",
    (),
    (_SHARED, Int32),
    SINCE_SM90,
    signal=_ARRIVE,
    rank=1,
)
MBARRIER_WAIT = Instruction(
    "mbarrier.try_wait",
    "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [$0], $1; @!done bra again; }",
    (),
    (_SHARED, Int32),
    SINCE_SM90,
    signal=_WAIT,
)
MBARRIER_PUBLISH_REMOTE = Instruction(
    "mbarrier.arrive.shared::cluster",
    "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, $0, $1; "
    "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [remote]; }",
    (),
    (_SHARED, Int32),
    SINCE_SM90,
    signal=_ARRIVE,
    rank=1,
)
MBARRIER_WAIT_CLUSTER = Instruction(
    "mbarrier.try_wait",
    "{ .reg .pred done; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [$0], $1; "
    "@!done bra again; }",
    (),
    (_SHARED, Int32),
    SINCE_SM90,
    signal=_WAIT,
)
MBARRIER_TEST = Instruction(
    "mbarrier.test_wait",
    "mbarrier.test_wait.parity.shared.b64 $0, [$1], $2;",
    (Bool,),
    (_SHARED, Int32),
    SINCE_SM80,
    signal=Signal(Action.TOUCH, amount=1),
)
MBARRIER_POLL = Instruction(
    "mbarrier.test_wait",
    "{ .reg .pred done; again: mbarrier.test_wait.parity.shared.b64 done, [$0], $1; @!done bra again; }",
    (),
    (_SHARED, Int32),
    SINCE_SM80,
    signal=_WAIT,
)


def fence(order: str, scope: str) -> Instruction:
    """`order` is acq_rel or sc, and `scope` is cta, cluster, gpu or sys."""
    return Instruction(
        f"fence.{scope}", f"fence.{order}.{scope};", targets=SINCE_SM90 if scope == "cluster" else EVERYWHERE
    )
