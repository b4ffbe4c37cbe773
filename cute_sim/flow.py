"""Orders a kernel's statements so that diverged threads meet again.

The scheduler always runs the threads at the lowest rank. Ranks follow the control flow, and put a whole loop before
whatever follows it, so threads that skip a branch or leave a loop early wait at the join for the rest.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from .program import Label, Program

Graph = Mapping[int, list[int]]


def _postorder(graph: Graph, start: int, allowed: set[int]) -> list[int]:
    """Removes from `allowed` the nodes that it visits."""
    allowed.discard(start)
    order, stack = [], [(start, iter(graph[start]))]
    while stack:
        following = next((node for node in stack[-1][1] if node in allowed), None)
        if following is None:
            order.append(stack.pop()[0])
        else:
            allowed.remove(following)
            stack.append((following, iter(graph[following])))
    return order


class Flow:
    def __init__(self, program: Program) -> None:
        self.statements = program.statements
        count = len(self.statements)
        self.successors = {pc: self._successors(pc) for pc in range(count)}
        self.predecessors: dict[int, list[int]] = {pc: [] for pc in range(count)}
        for pc, following in self.successors.items():
            for successor in following:
                self.predecessors[successor].append(pc)
        self.is_join = [len(self.predecessors[pc]) > 1 for pc in range(count)]
        self.in_loop = [bool(self.predecessors[0])] * count
        self.rank = [count] * count
        for rank, pc in enumerate(self._order(0, range(count))):
            self.rank[pc] = rank

    def _successors(self, pc: int) -> list[int]:
        statement = self.statements[pc]
        labels = [operand for operand in statement.operands if isinstance(operand, Label)]
        jumps = [target.pc for label in labels for target in label.targets or (label,)]
        ends = statement.guard is None and statement.name in ("bra", "brx", "ret", "exit", "trap")
        return jumps if ends else [*jumps, pc + 1]

    def _order(self, head: int, nodes: Iterable[int]) -> list[int]:
        """`head`, then the strongly connected components of the rest in topological order, each ordered likewise."""
        order = [head]
        forward = _postorder(self.successors, head, set(nodes))[-2::-1]
        left = set(forward)
        for node in forward:
            if node in left:
                component = _postorder(self.predecessors, node, left)
                if len(component) > 1:
                    for member in component:
                        self.in_loop[member] = True
                order += self._order(node, component) if len(component) > 1 else component
        return order

    def leads_to(self, start: int, end: int) -> bool:
        return end in _postorder(self.successors, start, set(self.successors))

    def is_exit(self, pc: int) -> bool:
        """Whether a thread at `pc` has nothing left to do."""
        for _ in range(8):
            statement = self.statements[pc]
            if statement.guard is not None or statement.name != "bra" or not self.successors[pc]:
                break
            pc = self.successors[pc][0]
        return statement.guard is None and statement.name in ("ret", "exit")


flow_of = functools.lru_cache(maxsize=32)(Flow)
