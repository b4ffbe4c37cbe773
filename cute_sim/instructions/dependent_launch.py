"""Programmatic dependent launch (PDL).

Launches run one after the other, but a dependent one is checked as if the one before were still running: an access that
is not ordered after a `griddepcontrol.wait` must keep off that launch's footprint.
"""

from __future__ import annotations

import functools

import numpy as np

from ..checks.clocks import ORDER
from ..checks.footprints import Footprint
from ..decoding import Decoder, do_nothing, instruction
from ..errors import Fault
from ..machine import Machine, Step, Unit
from ..memory import Region
from ..program import Array
from ..reports import located
from ..threads import Group


class EarlierLaunches(Unit):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.running: list[Footprint] = []
        self.column = machine.clocks.stream("earlier launches")
        self.waited = np.zeros(machine.threads.slots, np.bool_)
        self.released_early = np.zeros(machine.threads.slots, np.bool_)

    def overlap(self, running: list[Footprint]) -> None:
        """Takes the launches that may still run when this one starts."""
        alive = [footprint for footprint in running if footprint.owner() is not None]
        regions = {window.region for window in self.machine.memory.windows.values()}
        near = {region: found for region in regions if (found := [each for each in alive if each.overlaps(region)])}
        if not any(footprint.is_changed(region) for region, found in near.items() for footprint in found):
            self.running = alive
            for region, found in near.items():
                region.guard = functools.partial(self._require_wait, region, found)

    def have_waited(self, ids: Array) -> Array:
        clocks = self.machine.clocks
        return np.asarray(clocks.table[clocks.view[ids], ORDER, self.column] > 0)

    def block_exited(self, slot: int) -> None:
        if self.waited[slot] and not self.released_early[slot]:
            self.running = []  # the next launch needs this block's leave, which came after the earlier ones ended
        self.waited[slot] = self.released_early[slot] = False

    def _require_wait(
        self, region: Region, found: list[Footprint], writes: bool, offsets: Array, size: int, ids: Array
    ) -> None:
        waited = self.have_waited(ids)
        if waited.all():
            return
        early = np.flatnonzero(~np.broadcast_to(waited, offsets.shape))
        for footprint in found if writes else [each for each in found if each.left is not None]:
            places = offsets[early, None] + np.arange(size)
            statements = footprint.statements_at(region.data.ctypes.data + places)
            for row, byte in np.argwhere(statements >= 0)[:1]:
                what = f"{'writes' if writes else 'reads'} {region.describe(int(places[row, byte]))} before its wait"
                does = "reading" if footprint.left is None else "writing"
                sentence = f"`{footprint.kernel}`, which was launched before, may still be {does} it"
                remedy = (
                    f"{located(footprint.program, int(statements[row, byte]), sentence)}\n  "
                    "Wait for that kernel first (griddepcontrol.wait), in this thread or in one that it follows."
                )
                thread = int(ids[early[row] % len(ids)])
                self.machine.report(Fault("race", what, thread, None, remedy, "dependent-launch"))


@instruction("griddepcontrol")
def _control(decoder: Decoder) -> Step:
    machine, clocks, waits = (
        decoder.machine,
        decoder.machine.clocks,
        decoder.need("wait", "launch_dependents") == "wait",
    )
    unit = machine.units.get(EarlierLaunches)
    if unit is None:
        return do_nothing

    def wait(group: Group) -> None:
        unit.waited[machine.threads.slot[group.at]] = True
        clocks.learn(group.ids, clocks.completion(unit.column, 1, (ORDER,)))

    def launch_dependents(group: Group) -> None:
        unit.released_early[machine.threads.slot[group.ids[~unit.have_waited(group.ids)]]] = True

    return wait if waits else launch_dependents
