"""Kernels that go along rows, and `Row` for one of your own."""

from .gradients import layernorm_backward, rmsnorm_backward, softmax_backward
from .normalization import layernorm, rmsnorm, softmax
from .persistent import ColumnSums, PersistentRows, add_partials
from .reduction import reduce
from .rotary import rope
from .row import Row, RowConfig

__all__ = [
    "ColumnSums",
    "PersistentRows",
    "Row",
    "RowConfig",
    "add_partials",
    "layernorm",
    "layernorm_backward",
    "reduce",
    "rmsnorm",
    "rmsnorm_backward",
    "rope",
    "softmax",
    "softmax_backward",
]
