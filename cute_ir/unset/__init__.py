"""Reads of registers that nothing has written: where they may happen, for the verifier and for the lowering."""

from .accesses import LOADS, Access, RegisterAccesses
from .flow import UnsetRead, unset_reads
from .uses import carries, stored_values, used_operands

__all__ = [
    "LOADS",
    "Access",
    "RegisterAccesses",
    "UnsetRead",
    "carries",
    "stored_values",
    "unset_reads",
    "used_operands",
]
