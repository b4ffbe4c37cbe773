"""Spills by line. They exist only in machine code, so this assembles the PTX and reads the result."""

from __future__ import annotations

import re

from cute_ir import KernelError, Target
from cute_ir.toolchain.tools import assemble, disassemble
from cute_sim.parser import parse
from cute_sim.profiling.counts import KernelProfile, Line, Spills

_FILE = re.compile(r'(?m)^\s*\.file\s+(\d+)\s+".*')
_ITEM = re.compile(
    r'//## File "(?P<file>\d+)", line (?P<line>\d+)'
    r"|\.section\s+\.text\.(?P<function>[^,\s]+)"
    r"|\b(?P<opcode>STL|LDL)(?P<modifiers>[.\w]*) (?P<rest>.*)"
)
_MARK = "SpillRefill"


def _by_line(sass: str, entry: str, files: dict[int, str]) -> dict[Line, Spills]:
    """Where ptxas does not mark its spills, every access to the stack counts as one."""
    spills: dict[Line, Spills] = {}
    line, function, is_marked = Line("", 1), "", _MARK in sass
    for item in _ITEM.finditer(sass):
        if item["function"]:
            function = item["function"]
        elif item["file"]:
            line = Line(files[int(item["file"])], int(item["line"]))
        elif function == entry and (_MARK in item["rest"] or not is_marked):
            bits = re.search(r"\d+", item["modifiers"])
            size, (stored, loaded) = int(bits[0]) // 8 if bits else 4, spills.get(line, Spills())
            spills[line] = Spills(stored + size, loaded) if item["opcode"] == "STL" else Spills(stored, loaded + size)
    return spills


def add_spills(kernel: KernelProfile) -> None:
    if kernel.spills is not None:
        return
    numbered = _FILE.sub(r'.file \1 "\1"', kernel.ptx)  # so that no path has to survive two tools
    target = re.search(r"\.target\s+(\w+)", numbered)
    unknown = "Spills are not counted"
    try:
        binary = assemble(numbered, Target.parse(target[1] if target else ""), {})
        if binary.cubin is None or binary.resources is None:
            kernel.advice[f"{unknown}: {binary.why_no_cubin}"] = ()
        elif binary.resources.spill_bytes:
            unknown = f"{binary.resources.spill_bytes} bytes are spilled, but their lines are not known"
            sass = disassemble(binary.cubin, with_lines=True)
            kernel.spills = _by_line(sass, kernel.entry, parse(kernel.ptx, kernel.entry).files)
        else:
            kernel.spills = {}
    except KernelError as error:
        kernel.advice[f"{unknown}: {error.cause}"] = ()
