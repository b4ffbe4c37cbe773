"""One module for each family of instructions. Importing one registers its builders."""

from . import (  # noqa: F401
    accesses,
    atomics,
    barriers,
    bulk_copies,
    calls,
    comparisons,
    control,
    conversions,
    fences,
    floats,
    integers,
    matrix_moves,
    mbarriers,
    mma,
    moves,
    tensor_copies,
    thread_copies,
    warps,
    wgmma,
)
