"""The functions that the driver provides: vprintf and __assertfail. The parser has inlined all others."""

from __future__ import annotations

import re
import struct

import numpy as np

from ..decoding import Decoder, instruction
from ..errors import Fault, unsupported
from ..machine import Machine, Step
from ..memory import WINDOW_BITS, WINDOW_OF
from ..program import round_up
from ..threads import Group

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(hh|h|ll|l|z|)([diuoxXcpsfFeEgGaA%])")
_INTEGER_CODES = {"hh": "b", "h": "h", "": "i"}


def _read(machine: Machine, thread: int, address: int, code: str) -> int:
    size = struct.calcsize(code)
    [(region, offsets, _)] = machine.memory.locate("", np.array([address]), np.array([thread]), size, False)
    value: int = struct.unpack(code, region.load(offsets, size).tobytes())[0]
    return value


def _string(machine: Machine, thread: int, address: int) -> str:
    window = machine.memory.window_at(address, thread)
    return window.region.data[address - window.base : window.end].tobytes().partition(b"\0")[0].decode(errors="replace")


def _format(machine: Machine, thread: int, template: int, cursor: int) -> tuple[str, int]:
    """The text, and the number of arguments."""
    count = 0

    def convert(found: re.Match[str]) -> str:
        nonlocal cursor, count
        flags, length, letter = found.groups()
        if letter == "%":
            return "%"
        code = "d" if letter in "fFeEgGaA" else "q" if letter in "ps" else _INTEGER_CODES.get(length, "q")
        size = max(4, struct.calcsize(code))
        cursor, count = round_up(cursor, size) + size, count + 1
        value = _read(machine, thread, cursor - size, code.upper() if letter in "uoxX" else code)
        if letter in "aA":
            return re.sub(r"\.?0*p", "p", float(value).hex())
        if letter == "s":
            return f"%{flags}s" % _string(machine, thread, value)
        return f"%{flags}{'d' if letter == 'u' else letter}" % value if letter != "p" else hex(value)

    return _CONVERSION.sub(convert, _string(machine, thread, template)), count


@instruction("call")
def _call(decoder: Decoder) -> Step:
    decoder.flag("uni")
    machine, (results, callee, arguments) = decoder.machine, decoder.operands
    if callee not in ("vprintf", "__assertfail"):
        raise unsupported("a call that is recursive, indirect, or to a function with no body")

    def argument(thread: int, position: int, code: str = "q") -> int:
        return _read(machine, thread, (WINDOW_OF["local"] << WINDOW_BITS) + arguments[position].offset, code)

    def step(group: Group) -> None:
        for thread in group.ids.tolist():
            if callee == "__assertfail":
                message, path = (_string(machine, thread, argument(thread, position)) for position in (0, 1))
                raise Fault("trap", f"fails the assertion `{message}` at {path}:{argument(thread, 2, 'i')}", thread)
            text, count = _format(machine, thread, argument(thread, 0), argument(thread, 1))
            print(text, end="")
            for result in results:
                offset = thread * machine.memory.local_stride + result.offset
                machine.memory.local.store(np.array([offset]), np.array([[count]], np.uint32))

    return step
