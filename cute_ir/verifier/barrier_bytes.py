"""The copies on an mbarrier bring the bytes that it was promised.

Visits under the same choices happen equally often, so each such set has one balance of bytes. A kernel may well
promise in one set what it brings in another. But if no balance is positive, or none negative, the totals differ.
"""

from __future__ import annotations

from collections.abc import Hashable

from ..errors import KernelError
from ..instructions import Action
from .barrier_uses import Barriers
from .facts import WARP, inputs_of
from .paths import Visit
from .signals import BULK_LOADS


def _bytes(barriers: Barriers, visit: Visit) -> int | None:
    """What the whole cluster promises or brings on this visit."""
    amounts = barriers.amount(visit).among(visit.threads)
    if amounts is None or not visit.exact:
        return None
    if visit.op.name in BULK_LOADS:
        return int(amounts[0]) * int(visit.threads.reshape(-1, WARP).any(axis=1).sum())
    return int(amounts.sum())


def check_bytes(barriers: Barriers) -> None:
    visits = [v for v in barriers.visits(Action.ARRIVE, Action.BRING) if barriers.uses[v].amount is not None]
    sizes = {visit: size for visit in visits if (size := _bytes(barriers, visit)) is not None}
    if len(sizes) < len(visits) or not all(visit in sizes for visit in barriers.visits(Action.BRING)):
        return
    told_apart = all(barriers.offset(visit).number is not None for visit in visits)
    sets: dict[int | None, dict[Hashable, list[Visit]]] = {}
    for visit in visits:
        offset = barriers.offset(visit).number if told_apart else None
        sets.setdefault(offset, {}).setdefault(visit.choices, []).append(visit)

    def balance(together: list[Visit]) -> int:
        return sum(sizes[visit] if barriers.uses[visit].action is Action.BRING else -sizes[visit] for visit in together)

    for offset, of_barrier in sets.items():
        uneven = [together for together in of_barrier.values() if balance(together)]
        if len({balance(together) > 0 for together in uneven}) == 1:
            phase = next((phase for phase in _phases(barriers, uneven[0]) if balance(phase)), uneven[0])
            raise _refusal(barriers, offset, {visit: sizes[visit] for visit in phase})


def _phases(barriers: Barriers, visits: list[Visit]) -> list[list[Visit]]:
    """For the message: the visits, cut wherever the first one's kind comes again after the other kind."""
    phases: list[list[Visit]] = []
    for visit in visits:
        kinds = [barriers.uses[v].action for v in (phases[-1][0], phases[-1][-1], visit)] if phases else []
        if not kinds or kinds[0] is kinds[2] is not kinds[1] or (barriers.pipeline and kinds[2] is Action.ARRIVE):
            phases.append([])
        phases[-1].append(visit)
    return phases


def _refusal(barriers: Barriers, offset: int | None, sizes: dict[Visit, int]) -> KernelError:
    blocks = max(int(visit.threads.any(axis=1).sum()) for visit in sizes)
    copies = {visit: size // blocks for visit, size in sizes.items() if barriers.uses[visit].action is Action.BRING}
    brought = sum(copies.values())
    promised = sum(size for visit, size in sizes.items() if visit not in copies) // blocks
    parts = " and ".join(
        f"`{inputs_of(visit.op)[1].origin}` brings {size}" if visit.op.name in BULK_LOADS else f"stores bring {size}"
        for visit, size in copies.items()
    )
    outcome = "wait for ever" if brought < promised else "read before the data is there"
    per = "stage" if barriers.pipeline else "phase"
    return KernelError(
        f"{barriers.name(offset)} expects {promised} bytes per {per}, but its copies bring {brought}",
        list(copies or sizes)[-1].op.source,
        f"{parts or 'Nothing is loaded'}. Consumers would {outcome}.",
    )
