"""`python -m benchmarks.experts_sweep [prefill] [decode] [layers]`: times the kernels that the choice is among."""

from __future__ import annotations

import sys

import torch

from cute_py.kernels import GroupedConfig, MoeConfig

from .experts import DECODE, LAYERS, PREFILL, grouped, layer

_LARGE = (
    GroupedConfig((128, 256, 64), (1, 2)),
    GroupedConfig((128, 256, 64), (1, 2), band=32),
    GroupedConfig((128, 256, 64), (1, 1)),
    GroupedConfig((128, 256, 64), (2, 1)),
    GroupedConfig((192, 192, 64), (1, 2)),
)
_SMALL = tuple(
    GroupedConfig(tile, (1, 1), stream_b=streamed)
    for tile, streamed in (((16, 64, 128), True), ((16, 64, 128), False), ((32, 128, 64), True), ((64, 128, 64), True))
)
_GATED = tuple(GroupedConfig((128, 128, 64), cluster) for cluster in ((1, 1), (2, 1)))
_LAYERS = (None, MoeConfig(_GATED[1], _LARGE[3]), *(MoeConfig(up, gather=True) for up in _GATED))


def main() -> None:
    torch.manual_seed(0)
    parts = sys.argv[1:] or ["prefill", "decode", "layers"]
    for part, shapes, configs in (("prefill", PREFILL, _LARGE), ("decode", DECODE, _SMALL)):
        for shape in shapes if part in parts else ():
            print(*grouped(*shape, *configs), sep="\n", flush=True)
    for sizes in LAYERS[:2] if "layers" in parts else ():
        print(*layer(*sizes, *_LAYERS), sep="\n", flush=True)


if __name__ == "__main__":
    main()
