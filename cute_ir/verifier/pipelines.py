"""Each thread takes a pipeline's steps in order: acquire then commit, and wait then release."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import KernelError
from ..instructions import Action
from ..ir.core import Op
from .barrier_uses import barriers_of
from .paths import Tally, Visit, proven
from .walker import Run

# Each tally counts a thread's first step, less its second.
_OPEN, _HELD = ("acquire", "commit"), ("wait", "release")
_READY, _TAKEN = ("commit", "wait"), ("acquire", "release")


class _Rule(NamedTuple):
    """`step` is wrong if `is_wrong(tally, stages)`, and no other threads take the `partner` step."""

    step: str
    tally: tuple[str, str]
    is_wrong: Callable[[Tally, int], Any]
    cause: str
    remedy: str
    partner: str | None = None


_RULES = (
    _Rule(
        "commit",
        _OPEN,
        lambda tally, _: tally.most <= 0,
        "commits a stage of {} that it has not acquired",
        "Call acquire() first, or write `with pipeline.fill() as stage:`.",
    ),
    _Rule(
        "acquire",
        _OPEN,
        lambda tally, _: tally.least > 0,
        "acquires a stage of {}, but the last one is not committed",
        "Call commit() after its loads, or write `with pipeline.fill() as stage:`.",
    ),
    _Rule(
        "release",
        _HELD,
        lambda tally, _: tally.most <= 0,
        "releases a stage of {} that it has not waited for",
        "Release each stage once, after its wait().",
    ),
    _Rule(
        "wait",
        _HELD,
        lambda tally, stages: tally.least >= stages,
        "waits for ever: no stage of {} has been released, so none is refilled",
        "Call release() when a stage has been read.",
        "release",
    ),
    _Rule(
        "wait",
        _READY,
        lambda tally, _: tally.most <= 0,
        "waits for ever: these threads fill {} themselves, and have no stage under way",
        "Fill a stage first.",
        "commit",
    ),
    _Rule(
        "acquire",
        _TAKEN,
        lambda tally, stages: tally.least >= stages,
        "waits for ever: every stage of {} is taken, and no other thread releases one",
        "Release a stage first, or give the pipeline more stages.",
        "release",
    ),
)


def watch(op: Op) -> Sequence[Any] | None:
    return () if op.name == "pipeline" else None


def counts(op: Op) -> Iterator[tuple[Any, int]]:
    if op.name == "pipeline":
        for tally in (_OPEN, _HELD, _READY, _TAKEN):
            if op.attrs["step"] in tally:
                yield (op.attrs["pipeline"], tally), 1 if op.attrs["step"] == tally[0] else -1


def _check_rule(pipeline: Any, steps: dict[str, list[Visit]], rule: _Rule) -> None:
    def fails(visit: Visit) -> bool:
        if not visit.fails(rule.is_wrong(visit.tallies.get((pipeline, rule.tally), Tally()), pipeline.stages)):
            return False
        return all((visit.threads == partner.threads).all() for partner in steps.get(rule.partner or "", ()))

    for visit in proven(steps.get(rule.step, ()), fails):
        raise KernelError(f"this {rule.cause.format(f'the pipeline `{pipeline}`')}", visit.op.source, rule.remedy)


def _check_loads(run: Run, pipeline: Any, steps: dict[str, list[Visit]]) -> None:
    def is_outside(visit: Visit) -> bool:
        return visit.fails(visit.tallies.get((pipeline, _OPEN), Tally()).most <= 0)

    loads = (v for b in barriers_of(run) if b.pipeline is pipeline for v in b.visits(Action.BRING))
    for visit in proven(loads, is_outside):
        raise KernelError(
            f"this loads into the pipeline `{pipeline}` with no stage acquired",
            visit.op.source,
            "Put it between acquire() and commit().",
        )


def check_pipelines(run: Run) -> None:
    pipelines: dict[Any, dict[str, list[Visit]]] = {}
    for visit in run.visits:
        if visit.op.name == "pipeline":
            pipelines.setdefault(visit.op.attrs["pipeline"], {}).setdefault(visit.op.attrs["step"], []).append(visit)
    for pipeline, steps in pipelines.items():
        if "wait" in steps and "commit" not in steps:
            raise KernelError(
                f"this waits for ever: no thread commits a stage of the pipeline `{pipeline}`",
                steps["wait"][0].op.source,
                "Have a producer fill it, and check that some thread takes the producer's branch.",
            )
        for rule in _RULES:
            _check_rule(pipeline, steps, rule)
        _check_loads(run, pipeline, steps)
