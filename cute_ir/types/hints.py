"""For annotations: what may stand where a kernel takes a number or an element type."""

from __future__ import annotations

from typing import Protocol, TypeAlias, TypeVar

import numpy as np

from .dtypes import Scalar


class _TorchDType(Protocol):
    @property
    def is_floating_point(self) -> bool: ...
    @property
    def is_complex(self) -> bool: ...


DTypeLike: TypeAlias = type[Scalar] | str | np.dtype[np.generic] | type[np.generic] | type[bool] | _TorchDType
"""Names an element type: `ctm.BFloat16`, "bf16", or a NumPy or torch dtype."""

Index: TypeAlias = int | Scalar
"""An integer, Python's or a run-time one."""

Number: TypeAlias = int | float | Scalar
"""A number, Python's or a run-time one."""

Condition: TypeAlias = bool | Scalar
"""A truth value, Python's or a run-time one."""

NumberLike: TypeAlias = Number | np.number | np.bool_
"""What converts to a run-time number."""

ScalarT = TypeVar("ScalarT", bound=Scalar)
