"""Cluster launch control: a running cluster cancels the launch of one that has not started, and does its work."""

from __future__ import annotations

from ..ir.spaces import Space
from ..targets import SPECIFIC_SINCE_SM100
from ..types.dtypes import Int32
from .declaration import Instruction
from .roles import Action, Signal

RESPONSE_BYTES = 16


def try_cancel(blocks: int) -> Instruction:
    """Operands: the response and the mbarrier, which it reaches in each of the cluster's blocks."""
    opcode = "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes"
    return Instruction(
        "clusterlaunchcontrol.try_cancel",
        f"{opcode}{'.multicast::cluster::all' * (blocks > 1)}.b128 [$0], [$1];",
        (),
        (Space.SHARED, Space.SHARED),
        SPECIFIC_SINCE_SM100,
        signal=Signal(Action.BRING, barrier=1, size_bytes=blocks * RESPONSE_BYTES),
    )


def cancelled_block(axis: str) -> Instruction:
    """The result is -1 for a request that failed, of which nothing else may be asked."""
    ptx = (
        "{ .reg .b128 response; .reg .pred cancelled; ld.shared.b128 response, [$1]; mov.s32 $0, -1; "
        "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 cancelled, response; "
        f"@cancelled clusterlaunchcontrol.query_cancel.get_first_ctaid::{axis}.b32.b128 $0, response; }}"
    )
    return Instruction("clusterlaunchcontrol.query_cancel", ptx, (Int32,), (Space.SHARED,), SPECIFIC_SINCE_SM100)
