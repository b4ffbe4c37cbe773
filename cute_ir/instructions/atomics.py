"""Accesses that other threads may make at the same time, and those to another block's shared memory.

A `remote` access takes the block's rank as its last operand.
"""

from __future__ import annotations

from ..ir.memory import Space
from ..targets import EVERYWHERE, SINCE_SM90
from ..types.dtypes import BFloat16, DType, Int32
from .declaration import Instruction, placeholders, ptx_type
from .roles import Action, Signal, Sync

_SHARED = Space.SHARED


def _access(
    name: str,
    ptx: str,
    results: tuple[DType, ...],
    space: Space,
    values: tuple[DType, ...],
    remote: bool,
    observes: bool = False,
) -> Instruction:
    """In `ptx`, SPACE stands for the state space and ADDRESS for the pointer, which is the first operand.

    If it `observes`, a thread may learn of another's progress through it.
    """
    sync = Sync.OTHER if observes else None
    pointer = f"${len(results)}"
    operands: tuple[DType | Space, ...] = (space, *values)
    if not remote:
        newer = ".cluster" in ptx or (BFloat16 in values and name == "atom.add")
        ptx = ptx.replace("SPACE", str(space)).replace("ADDRESS", pointer)
        return Instruction(name, ptx, results, operands, SINCE_SM90 if newer else EVERYWHERE, sync=sync)
    mapped = f".reg .b32 remote; mapa.shared::cluster.u32 remote, {pointer}, ${len(results) + len(operands)};"
    ptx = f"{{ {mapped} {ptx.replace('SPACE', 'shared::cluster').replace('ADDRESS', 'remote')} }}"
    return Instruction(
        f"{name}.shared::cluster", ptx, results, (*operands, Int32), SINCE_SM90, sync=sync, rank=len(operands)
    )


def _data(dtype: DType, first: int, count: int) -> tuple[str, str]:
    """The type suffix and the operand text of `count` neighbouring elements."""
    bits = f"b{dtype.bits}"
    return (bits, f"${first}") if count == 1 else (f"v{count}.{bits}", placeholders(first, count))


def update(operation: str, dtype: DType, space: Space, ordering: str, remote: bool) -> Instruction:
    """Returns the old value. `ordering` is such as `relaxed.gpu`. ptxas makes it a `red` if that goes unused."""
    if operation == "add":
        form = f"{'noftz.' * (dtype.bits == 16)}{ptx_type(dtype)}" if dtype.is_float else f"u{dtype.bits}"
    else:
        form = ptx_type(dtype) if operation in ("min", "max") else f"b{dtype.bits}"
    values = (dtype,) * (2 if operation == "cas" else 1)
    ptx = f"atom.{ordering}.SPACE.{operation}.{form} $0, [ADDRESS], $2{', $3' * (operation == 'cas')};"
    return _access(f"atom.{operation}", ptx, (dtype,), space, values, remote, observes=True)


def float_extreme(operation: str, bits: DType, space: Space, ordering: str, remote: bool) -> Instruction:
    """A min or a max of floats, on their `bits`. Those order as signed integers, or if negative the other way round."""
    opposite, atom = "min" if operation == "max" else "max", f"atom.{ordering}.SPACE"
    ptx = (
        f"{{ .reg .pred negative; setp.lt.s{bits.bits} negative, $2, 0; "
        f"@negative {atom}.{opposite}.u{bits.bits} $0, [ADDRESS], $2; "
        f"@!negative {atom}.{operation}.s{bits.bits} $0, [ADDRESS], $2; }}"
    )
    return _access(f"atom.{operation} of floats", ptx, (bits,), space, (bits,), remote, observes=True)


def load(dtype: DType, count: int, space: Space, ordering: str, remote: bool) -> Instruction:
    """An empty `ordering` makes an ordinary access."""
    form, data = _data(dtype, 0, count)
    opcode = ".".join(filter(None, ("ld", ordering, "SPACE", form)))
    return _access("ld", f"{opcode} {data}, [ADDRESS];", (dtype,) * count, space, (), remote, bool(ordering))


def store(dtype: DType, count: int, space: Space, ordering: str, remote: bool) -> Instruction:
    form, data = _data(dtype, 1, count)
    opcode = ".".join(filter(None, ("st", ordering, "SPACE", form)))
    return _access("st", f"{opcode} [ADDRESS], {data};", (), space, (dtype,) * count, remote)


def store_async(dtype: DType, count: int) -> Instruction:
    """Operands: the destination, the mbarrier, the block's rank, and the values."""
    form, data = _data(dtype, 3, count)
    ptx = (
        "{ .reg .b32 remote, signal; mapa.shared::cluster.u32 remote, $0, $2; mapa.shared::cluster.u32 signal, $1, $2; "
        f"st.async.shared::cluster.mbarrier::complete_tx::bytes.{form} [remote], {data}, [signal]; }}"
    )
    signal = Signal(Action.BRING, barrier=1, size_bytes=count * dtype.bits // 8)
    return Instruction(
        "st.async", ptx, (), (_SHARED, _SHARED, Int32, *[dtype] * count), SINCE_SM90, signal=signal, rank=2
    )
