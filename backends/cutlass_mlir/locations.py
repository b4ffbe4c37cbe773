"""From lines of the MLIR text, which are all that NVIDIA's compiler knows, back to lines of Python."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from cute_ir.source import SourceLine


def source_of(line: int, sources: Sequence[SourceLine | None]) -> SourceLine | None:
    return sources[line - 1] if 0 < line <= len(sources) else None


def _quoted(path: str) -> str:
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in os.fsencode(path))
    return '"' + "".join(plain) + '"'


def with_python_lines(ptx: str, sources: Sequence[SourceLine | None]) -> str:
    files: dict[str, int] = {}

    def translate(match: re.Match[str]) -> str:
        source = source_of(int(match[1]), sources)
        if source is None:
            return ""
        return f"\t.loc\t{files.setdefault(source.file, len(files) + 1)} {source.line} 0\n"

    ptx = re.sub(r"^\s*\.file\s.*\n?", "", ptx, flags=re.MULTILINE)
    ptx = re.sub(r"^[ \t]*\.loc\s+\d+ (\d+).*\n", translate, ptx, flags=re.MULTILINE)
    return ptx + "".join(f"\n\t.file\t{number} {_quoted(path)}" for path, number in files.items()) + "\n"
