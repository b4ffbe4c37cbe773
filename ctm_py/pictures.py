"""A kernel's picture: which warps have which role, and what each stage of its pipelines holds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import cute_layout as cl
from cute_ir.atoms.descriptors import swizzle_bytes
from cute_ir.ir.core import Module, walk
from cute_ir.ir.memory import Origin, Space
from cute_ir.ir.views import View
from cute_ir.types.dtypes import storage_bits
from cute_layout.pictures.drawing import PALETTE
from cute_layout.pictures.panels import Cell, Panel

_WARP = 32


def _roles(module: Module) -> Iterator[Panel]:
    if module.roles:
        warps, roles = range(cl.size(module.block_shape) // _WARP), module.roles.items()
        cells = [
            [Cell(colour=PALETTE[at % len(PALETTE)], lines=("●",)) if warp in own else Cell() for warp in warps]
            for at, (_, (own, _)) in enumerate(roles)
        ]
        yield Panel("Warps", cells, [f"{name}, {registers} registers" for name, (_, registers) in roles])


def _tile(ring: View, stages: int, colour: str) -> Cell:
    shape = cl.product_each(ring.layout.shape)[:-1]
    size = f"{ring.static_size // stages * storage_bits(ring.dtype) / 8192:g} KiB"
    return Cell(("×".join(map(str, shape)), "TMEM" if ring.space is Space.TMEM else size), colour)


def _pipelines(module: Module) -> Iterator[Panel]:
    """A pipeline names its rings after itself, and the first view of each is all its stages."""
    views: dict[Origin, View] = {}
    for op in walk(module.body):
        for result in op.results:
            if isinstance(result, View):
                views.setdefault(result.pointer.origin, result)
    for pipeline in dict.fromkeys(op.attrs["pipeline"] for op in walk(module.body) if op.name == "pipeline"):
        names: list[str] = []
        cells: list[list[Cell]] = []
        for origin, ring in views.items():
            if f"{origin.name}.".startswith(f"{pipeline.name}.") and origin not in pipeline.barriers:
                swizzle = f", {swizzle_bytes(ring.swizzle)}B swizzle" if ring.swizzle else ""
                names.append(f"{origin.name.removeprefix(f'{pipeline.name}.')}: {ring.dtype.short_name}{swizzle}")
                cells.append([_tile(ring, pipeline.stages, PALETTE[len(cells) % len(PALETTE)])] * pipeline.stages)
        yield Panel(f"The pipeline `{pipeline.name}`, of {pipeline.stages} stages", cells, names)


def draw_kernel(module: Module) -> cl.Picture:
    panels = [replace(panel, place=(row, 0)) for row, panel in enumerate([*_roles(module), *_pipelines(module)])]
    cluster = f", in clusters of {cl.size(module.cluster)}" if cl.size(module.cluster) > 1 else ""
    return cl.Picture(f"{module.name} for {module.target}", panels, [f"{cl.size(module.block_shape)} threads{cluster}"])
