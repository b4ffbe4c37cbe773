"""The blocks that run side by side and can reach each other's shared memory."""

from __future__ import annotations

import math

from cute_ir.core import builder
from cute_ir.dtypes import Scalar
from cute_ir.instructions import barriers

from . import block
from .coordinates import read_register

__all__ = ["rank", "size", "sync"]


def size() -> int:
    return math.prod(builder().module.cluster)


def rank() -> Scalar:
    """This block's position in its cluster."""
    return read_register("cluster_ctarank", 0, size() - 1)


def sync() -> None:
    """Waits for every thread of the cluster, and makes their earlier writes visible to each other."""
    if size() == 1:
        return block.sync()
    barriers.CLUSTER_ARRIVE()
    barriers.CLUSTER_WAIT()
