"""From lines of the MLIR text, which are all that NVIDIA's compiler knows, back to lines of Python."""

from __future__ import annotations

import re
from collections.abc import Sequence

from cute_ir.source import SourceFiles, SourceLine, ptx_string


def source_of(line: int, sources: Sequence[SourceLine | None]) -> SourceLine | None:
    return sources[line - 1] if 0 < line <= len(sources) else None


def with_python_lines(ptx: str, sources: Sequence[SourceLine | None], files: SourceFiles) -> str:
    numbers: dict[str, int] = {}

    def translate(match: re.Match[str]) -> str:
        source = source_of(int(match[1]), sources)
        if source is None:
            return ""
        return f"\t.loc\t{numbers.setdefault(files.name(source.file), len(numbers) + 1)} {source.line} 0\n"

    ptx = re.sub(r"^[ \t]*\.file\s.*\n?", "", ptx, flags=re.MULTILINE)
    ptx = re.sub(r"^[ \t]*\.loc\s+\d+ (\d+).*\n", translate, ptx, flags=re.MULTILINE)
    return ptx + "".join(f"\n\t.file\t{number} {ptx_string(name)}" for name, number in numbers.items()) + "\n"
