"""The part of a kernel that decides which threads reach the watched ops, and with what operands."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from ..ir.core import Block, Label, Module, Op, walk
from ..ir.views import View, runtime_leaves
from ..types.dtypes import Bool, Scalar
from .facts import inputs_of, reads_constant_memory

# The values that a rule wants to know at an op, or None if it has no interest in the op.
Watcher: TypeAlias = Callable[[Op], Sequence[Any] | None]

INLINE = "inline PTX"
_OPPOSITES = {"ge": "lt", "le": "gt", "ne": "eq"}


class Outline:
    """`body` has the control flow that matters, and the ops that follow variables. All others are in `invariant`."""

    def __init__(self, module: Module, watchers: Sequence[Watcher]) -> None:
        self.module = module
        self.watched: dict[Op, list[Any]] = {}
        self._assignments: dict[Any, list[Op]] = {}
        self._jumps: dict[Label, list[Op]] = {}
        self._parent: dict[Op, Op] = {}
        ops = list(walk(module.body))
        for op in ops:
            wanted = [values for watcher in watchers if (values := watcher(op)) is not None]
            if wanted:
                self.watched[op] = [value for values in wanted for value in values]
            if op.name == "set":
                self._assignments.setdefault(op.attrs["variable"], []).append(op)
            elif op.name == "goto":
                self._jumps.setdefault(op.attrs["label"], []).append(op)
            for region in op.regions:
                self._parent.update(dict.fromkeys(region, op))
        instructions = (op.attrs["instruction"] for op in ops if op.name == "instruction")
        self.inline_ptx = "\n".join(instruction.ptx for instruction in instructions if instruction.name == INLINE)
        self._needed: set[Op] = set()
        self._computed: set[Op] = set()
        self._need(list(self.watched), [value for values in self.watched.values() for value in values])
        while jumps := self._jumps_over_needed(ops):
            self._need(jumps, [])
        self.invariant: list[Op] = []
        self._variant: set[int] = set()
        self.body = self._kept(module.body)
        self.exits: set[Label] = set()
        self._find_exits(module.body)

    def _need(self, ops: list[Op], values: list[Any]) -> None:
        while ops or values:
            if values:
                op = getattr(values.pop(), "op", None)
                if op is not None and op not in self._computed:
                    self._computed.add(op)
                    values += _dependencies(op)
                    if op.name == "get":
                        ops += self._assignments.pop(op.attrs["variable"], ())
                        ops.append(op)
            elif (op := ops.pop()) not in self._needed:
                self._needed.add(op)
                if op.name in ("if", "set"):
                    values += op.operands
                if op in self._parent:
                    ops.append(self._parent[op])

    def _jumps_over_needed(self, ops: list[Op]) -> list[Op]:
        """The jumps, not yet needed, that skip a needed op or leave a needed loop."""
        passed, at_jump, found = 0, {}, []
        for op in ops:
            passed += op in self._needed
            if op.name == "goto":
                at_jump[op] = passed
            elif op.name == "label":
                jumps = self._jumps.get(op.attrs["label"], [])
                if any(at_jump[j] < passed or j in self._needed or self._leaves_needed_loop(j, op) for j in jumps):
                    found += [needed for needed in (*jumps, op) if needed not in self._needed]
        return found

    def _leaves_needed_loop(self, jump: Op, label: Op) -> bool:
        around = self._parent.get(jump)
        while around is not None and around is not self._parent.get(label):
            if around.name == "loop" and around in self._needed:
                return True
            around = self._parent.get(around)
        return False

    def _kept(self, block: Block) -> Block:
        kept = []
        for op in block:
            variant = False
            if op in self._computed:
                variant = op.name == "get" or any(value.id in self._variant for value in _dependencies(op))
                if variant:
                    self._variant.update(result.id for result in op.results)
                else:
                    self.invariant.append(op)
            regions = tuple(map(self._kept, op.regions))
            if variant or op in self._needed or any(regions):
                if regions and op not in self._needed:  # nothing in it matters, but what follows may read its values
                    continue
                kept.append(replace(op, regions=regions) if regions else op)
        return kept

    def computes(self, op: Op) -> bool:
        return bool(op.results) and op.results[0].id in self._variant

    def name_of(self, argument: Any) -> str:
        return next(parameter.name for parameter in self.module.parameters if parameter.value is argument)

    def _find_exits(self, block: Block) -> None:
        """The labels after which a thread does nothing more."""
        for op in reversed(block):
            if op.name == "label":
                self.exits.add(op.attrs["label"])
            elif op.name == "if":
                for region in op.regions:
                    self._find_exits(region)
                return
            elif op.name not in ("get", "set") and not (op.name == "goto" and op.attrs["label"] in self.exits):
                return

    def free_conditions(self) -> list[list[tuple[Scalar, bool]]]:
        """Conditions on arguments that no other condition depends on, so that either outcome is possible.

        Each comes as its occurrences, with whether they are negated.
        """
        conditions: dict[Hashable, list[tuple[Scalar, bool]]] = {}
        users: dict[Any, set[Hashable]] = {}
        described: dict[int, tuple[Hashable, frozenset[Any]]] = {}
        for op in self.invariant:
            keys, roots = zip(*(described.get(v.id) or _leaf(v) for v in inputs_of(op)), ((), frozenset()), strict=True)
            predicate = op.attrs.get("predicate")
            key: Hashable = hash((op.name, _OPPOSITES.get(predicate or "", predicate), op.attrs.get("offset"), keys))
            root = frozenset().union(*roots)
            if op.name not in ("cmp", "alias", "convert") and not reads_constant_memory(op):
                root |= {None}  # arithmetic may hide that an outcome is impossible
            described.update((result.id, (key, root)) for result in op.results)
            if op.name == "cmp":
                for argument in root:
                    users.setdefault(argument, set()).add(key)
                if root and None not in root and len(op.results) == 1:
                    conditions.setdefault(key, []).append((op.results[0], predicate in _OPPOSITES))
        for op in walk(self.body):
            if op.name == "set" or self.computes(op):
                for value in inputs_of(op):
                    if not isinstance(value, Bool):
                        for argument in (described.get(value.id) or _leaf(value))[1]:
                            users.setdefault(argument, set()).add(None)
        free = [
            occurrences
            for key, occurrences in conditions.items()
            if all(users[argument] == {key} for argument in described[occurrences[0][0].id][1])
        ]
        flags = {value.id: value for op in (*walk(self.body), *self.invariant) for value in op.operands}
        return free + [
            [(parameter.value, False)]
            for parameter in self.module.parameters
            if isinstance(parameter.value, Bool) and parameter.value.id in flags and parameter.value.id not in users
        ]


def _leaf(value: Any) -> tuple[Hashable, frozenset[Any]]:
    """A constant or an argument: what tells it from others, and the arguments that it depends on."""
    if isinstance(value, Scalar) and value.constant is not None:
        return ("constant", str(value.constant)), frozenset()
    return value.id, frozenset([value.id])


def _dependencies(op: Op) -> list[Any]:
    """The values that the facts about an op's results are made from."""
    if op.name == "instruction":
        return list(op.operands[:2]) if op.attrs["instruction"].name == "shfl.sync" else []
    if op.name in ("read", "load", "load_element", "pack", "extract") and not reads_constant_memory(op):
        return []
    views = [value for value in op.operands if isinstance(value, View)]
    return inputs_of(op) + [leaf for view in views for leaf in runtime_leaves((view.offset, view.layout))]
