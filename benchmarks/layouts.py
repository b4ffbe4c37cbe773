"""The layout algebra beside pycute, and on 2^40 elements beside 2^4. Every check is on, and nothing is memoised.

pycute is part of NVIDIA's `nvidia-cutlass` wheel: `pip install --no-deps nvidia-cutlass`.
"""

from __future__ import annotations

import importlib
import importlib.util
import time
import timeit
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import cute_layout

ROUNDS = 7
CALLS = 300

# A string is a layout.
CASES: dict[str, list[tuple[Any, Any]]] = {
    "composition": [
        ("128:2", "16:4"),
        ("(6,2):(8,2)", "(4,3):(3,1)"),
        ("(128,64):(64,1)", "((8,16),(8,8)):((1024,1),(128,16))"),
        ("(12,(4,8)):(59,(13,1))", ("3:4", "8:2")),
    ],
    "complement": [("4:2", 24), ("(2,2):(1,6)", 24), ("((4,8),(2,2)):((128,1),(16,512))", 4096)],
    "logical_divide": [
        ("1024:1", "32:1"),
        ("(4,2,3):(2,1,8)", "4:2"),
        ("(4096,4096):(4096,1)", (128, 64)),
        ("(9,(4,8)):(59,(13,1))", ("3:3", "(2,4):(1,8)")),
    ],
}


def square_cases(side: int) -> dict[str, tuple[Any, Any]]:
    """The same three calls on a matrix of side × side."""
    rows = f"({side},{side}):({side},1)"
    return {
        "composition": (rows, rows),
        "complement": (f"({side},{side}):({4 * side},2)", 8 * side * side),
        "logical_divide": (rows, (2, 2)),
    }


def _argument(package: ModuleType, value: Any) -> Any:
    if isinstance(value, str):
        layout = cute_layout.Layout.parse(value)
        return package.Layout(layout.shape, layout.stride)
    return tuple(_argument(package, item) for item in value) if isinstance(value, tuple) else value


def _call(package: ModuleType, operation: str, case: tuple[Any, Any]) -> Callable[[], Any]:
    function, (first, second) = getattr(package, operation), _argument(package, case)
    return lambda: function(first, second)


def microseconds(calls: Sequence[Callable[[], Any]]) -> list[float]:
    """The best of several rounds of each, taken in turn so that a busy machine slows all alike."""
    rounds = [[timeit.timeit(call, timer=time.process_time, number=CALLS) for call in calls] for _ in range(ROUNDS)]
    return [min(times) / CALLS * 1e6 for times in zip(*rounds, strict=True)]


def compare_with(peer: ModuleType) -> None:
    print(f"{'operation':16}{'cute_layout, µs':>17}{'pycute, µs':>12}{'speed-up':>10}{'least':>8}")
    for operation, cases in CASES.items():
        pairs = [[_call(package, operation, case) for package in (cute_layout, peer)] for case in cases]
        for (ours, theirs), case in zip(pairs, cases, strict=True):
            if ours() != cute_layout.Layout(theirs().shape, theirs().stride):
                raise SystemExit(f"{operation}{case} is {ours()} here, but {theirs()} in pycute")
        times = [microseconds(pair) for pair in pairs]
        mine, other = (sum(column) / len(cases) for column in zip(*times, strict=True))
        least = min(slow / fast for fast, slow in times)
        print(f"{operation:16}{mine:17.1f}{other:12.1f}{other / mine:10.2f}{least:8.2f}")


def compare_sizes() -> None:
    print(f"{'operation':16}{'2^4, µs':>17}{'2^40, µs':>12}{'ratio':>10}")
    for operation in CASES:
        small, large = microseconds([_call(cute_layout, operation, square_cases(n)[operation]) for n in (4, 2**20)])
        print(f"{operation:16}{small:17.1f}{large:12.1f}{large / small:10.2f}")


def main() -> None:
    if importlib.util.find_spec("pycute"):
        compare_with(importlib.import_module("pycute"))
    else:
        print("pycute is not installed, so there is no peer. Install it with: pip install --no-deps nvidia-cutlass")
    print()
    compare_sizes()


if __name__ == "__main__":
    main()
