"""Kernels that go along rows, and `Row` for one of your own."""

from .normalization import layernorm, rmsnorm, softmax
from .reduction import reduce
from .rotary import rope
from .row import Row, RowConfig

__all__ = ["Row", "RowConfig", "layernorm", "reduce", "rmsnorm", "rope", "softmax"]
