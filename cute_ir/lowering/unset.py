"""Makes the simulator see unset registers, which a compiler would fold into whatever value suits it.

Only tensors that are not proved to be written before they are read get notes, and only values that follow from them:

    r = allocate              declare r
    if c { store r, 1 }       if c { mark r, 0 }
    v = load r                s = query r
    w = select m, v, 0        t = select m, s, 0
    store out, w              check t
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import cute_layout as cl

from ..instructions import notes
from ..ir.core import Block, Builder, Module, Op, walk
from ..ir.memory import Origin, Pointer, Space, Variable
from ..types.arithmetic import select
from ..types.dtypes import Bool, Int32, Scalar, Uint32, storage_bits
from ..unset import LOADS, Access, RegisterAccesses, UnsetRead, carries, stored_values, unset_reads, used_operands
from ..unset.accesses import pointer_of, raw_elements

# Something is unset if one of these run-time states, by id, is not 0.
Doubt: TypeAlias = dict[int, Scalar]
# One for each equal part of a value's bits, lowest first, since a register may pack a set element with an unset one.
Shadow: TypeAlias = Sequence[Doubt]

_SET: Shadow = ({},)
_MOST_STATES = 4
_BITWISE = ("and", "or", "xor", "shl", "shr", "convert")


def _either(doubts: Iterable[Doubt]) -> Doubt:
    return {key: state for doubt in doubts for key, state in doubt.items()}


def _in_parts(shadow: Shadow, count: int) -> list[Doubt]:
    ends = ((part * len(shadow) // count, -(-(part + 1) * len(shadow) // count)) for part in range(count))
    return [_either(shadow[start:end]) for start, end in ends]


def _coarsest(shadow: Shadow) -> Shadow:
    while len(shadow) > 1 and all(a.keys() == b.keys() for a, b in zip(shadow[::2], shadow[1::2], strict=True)):
        shadow = shadow[::2]
    return shadow


def _is_bits(value: Any) -> bool:
    """An integer, or a 4-bit float, which `convert` takes from the low half of a byte."""
    return isinstance(value, Scalar) and not isinstance(value, Bool) and (not value.is_float or value.bits == 4)


def _shifted(op: Op, bits: list[Doubt], places: int) -> list[Doubt]:
    if op.name == "shl":
        return [*[{}] * places, *bits][: len(bits)]
    return [*bits, *[bits[-1] if op.operands[0].is_signed else {}] * places][places:]


def _doubt(state: Scalar) -> Doubt:
    return {} if state.constant == 0 else {state.id: state}


def _state(doubt: Doubt) -> Scalar:
    return functools.reduce(lambda a, b: select(a != 0, a, b), doubt.values()) if doubt else Uint32(0)


def _holders(module: Module, accesses: RegisterAccesses, reads: list[UnsetRead]) -> set[Origin | Variable]:
    """The tensors and variables in which an unset value may be put."""
    users: dict[int, list[Op]] = {}
    readers: dict[Origin | Variable, list[Op]] = {}
    for op in walk(module.body):
        for value in op.operands:
            users.setdefault(value.id, []).append(op)
        if op.name == "get" or (op.name in LOADS and op in accesses.reads):
            readers.setdefault(op.attrs.get("variable") or accesses.reads[op][0].origin, []).append(op)
    holders: set[Origin | Variable] = set()
    pending = [read.op for read in reads if read.op.name in LOADS]
    seen = set(pending)
    while pending:
        for op in {user for result in pending.pop().results for user in users.get(result.id, ())} - seen:
            seen.add(op)
            holder = op.attrs["variable"] if op.name == "set" else op in accesses.writes and accesses.writes[op].origin
            if carries(op):
                pending.append(op)
            elif holder and holder not in holders:
                holders.add(holder)
                pending += readers.get(holder, ())
    return holders


class _Tensor:
    """A tensor in cells as wide as its narrowest access. Cells that are always written together share one query."""

    def __init__(self, number: int, origin: Origin, accesses: list[Access], writes: list[Access] | None) -> None:
        self.number, self.cell_bits = number, min(access.bits for access in accesses)
        self.cells = (origin.size_bytes or 0) * 8 // self.cell_bits
        self.kinds: dict[int, tuple[int, ...]] | None = None
        if writes is not None and all(write.starts is not None for write in writes):
            writers: dict[int, list[int]] = {}
            for index, write in enumerate({write.mask: write for write in writes}.values()):
                for cell in self.cells_of(write.starts or (), write.bits):
                    writers.setdefault(cell, []).append(index)
            self.kinds = {cell: tuple(indices) for cell, indices in writers.items()}
        self.last_query: dict[Any, int] = {}
        self.in_line: dict[int, Doubt] | None = None  # the cells of a temporary, which need no notes

    def cells_of(self, starts: Iterable[Any], bits: int) -> list[Any]:
        return [start // self.cell_bits + part for start in starts for part in range(bits // self.cell_bits)]


class _Watch:
    def __init__(self, module: Module, builder: Builder, accesses: RegisterAccesses, reads: list[UnsetRead]) -> None:
        self.module, self.builder, self.accesses = module, builder, accesses
        self.doubtful = {(read.op, read.access.origin) for read in reads}
        self.holders = _holders(module, accesses, reads)
        self.shadows: dict[int, Shadow] = {}
        self.checked: dict[int, None] = {}  # the states that are surely checked by now, in that order
        self.states = {holder: Variable(Uint32.unknown()) for holder in self.holders if isinstance(holder, Variable)}
        self.tensors = self._tensors({read.access.origin for read in reads})
        self.offsets: dict[Variable, Variable] = {}  # in bits, of the pointers that variables hold
        self.start_of: dict[int, Any] = {}

    def _tensors(self, maybe_unset: set[Origin]) -> dict[Origin, _Tensor]:
        touches: dict[Origin, list[tuple[Op, Access]]] = {}
        stretches: dict[Op, tuple[int, int]] = {}
        for block in (self.module.body, *(region for op in walk(self.module.body) for region in op.regions)):
            labels = itertools.accumulate(op.name == "label" for op in block)
            stretches.update((op, (id(block), count)) for op, count in zip(block, labels, strict=True))
        for op in walk(self.module.body):
            for access in filter(None, (*self.accesses.reads.get(op, ()), self.accesses.writes.get(op))):
                if access.origin in maybe_unset or access.origin in self.holders:
                    touches.setdefault(access.origin, []).append((op, access))
        tensors: dict[Origin, _Tensor] = {}
        for origin, found in touches.items():
            writes = None if origin in self.holders else [a for op, a in found if a is self.accesses.writes.get(op)]
            tensors[origin] = _Tensor(len(tensors), origin, [access for _, access in found], writes)
            home = stretches[self.accesses.allocations[origin]]
            if origin not in maybe_unset and all(stretches[op] == home and a.starts is not None for op, a in found):
                tensors[origin].in_line = {}
        return tensors

    def block(self, block: Block) -> Block:
        before = len(self.checked)
        with self.builder.inside([]):
            for op in block:
                self.builder.source = op.source or self.module.source
                if op.name == "label":
                    self._forget_checks(before)
                self._before(op)
                self.builder.block.append(replace(op, regions=tuple(map(self.block, op.regions))) if op.regions else op)
                self._after(op)
            self._forget_checks(before)
            return self.builder.block

    def _forget_checks(self, kept: int) -> None:
        while len(self.checked) > kept:
            self.checked.popitem()

    def _shadow(self, value: Any) -> Shadow:
        return self.shadows.get(value.id, _SET)

    def _open(self, doubts: Iterable[Doubt]) -> Doubt:
        doubt = {key: state for key, state in _either(doubts).items() if key not in self.checked}
        return _doubt(_state(doubt)) if len(doubt) > _MOST_STATES else doubt

    def _before(self, op: Op) -> None:
        # A tensor that is not followed, such as the arguments of `print`, counts as memory.
        operands = (*used_operands(op), *(() if op in self.accesses.writes else stored_values(op)))
        used = [doubt for value in operands for doubt in self.shadows.get(value.id, ())]
        for read in () if op.name in LOADS else self.accesses.reads.get(op, ()):
            doubt, flag = _either(self._read(op, read)), self.accesses.condition(op, read)
            used.append(_doubt(select(flag, _state(doubt), 0)) if doubt and flag is not None else doubt)
        if doubt := self._open(used):
            notes.require_set(doubt.values())
            self.checked.update(dict.fromkeys(doubt))

    def _after(self, op: Op) -> None:
        if op.name in ("get", "set"):
            self._pass_through_variable(op)
        elif op.name == "allocate":
            tensor = self.tensors.get(op.results[0].origin)
            if tensor and tensor.in_line is None:
                notes.declare_registers(tensor.number, tensor.cells, op.results[0].origin.name)
        elif op.name in LOADS and op in self.accesses.reads:
            if cells := self._read(op, self.accesses.reads[op][0]):
                each = len(cells) // len(op.results)
                self.shadows.update(
                    (value.id, cells[at * each : (at + 1) * each]) for at, value in enumerate(op.results)
                )
        elif (write := self.accesses.writes.get(op)) and write.origin in self.tensors:
            self._write(op, write)
        elif carries(op) and any(value.id in self.shadows for value in op.operands):
            for result, shadow in zip(op.results, self._results(op), strict=True):
                if any(shadow):
                    self.shadows[result.id] = shadow

    def _pass_through_variable(self, op: Op) -> None:
        variable = op.attrs["variable"]
        like = variable.prototype
        if isinstance(like, Pointer) and like.space is Space.REGISTER and like.origin in self.tensors:
            offset = self.offsets.setdefault(variable, Variable(Int32.unknown()))
            if op.name == "set":
                offset.set(self._start(op.operands[0]))
            else:
                self.start_of[op.results[0].id] = offset.get()
        if variable in self.states and op.name == "set":
            self.states[variable].set(_state(self._open(self._shadow(op.operands[0]))))
        elif variable in self.states:
            state: Any = self.states[variable].get()
            self.shadows[op.results[0].id] = (_doubt(state),)

    def _start(self, pointer: Pointer) -> Any:
        """In bits from its allocation."""
        start: Any = 0
        while (op := pointer.op) is not None and op.name in ("advance", "alias"):
            if len(op.operands) > 1:
                start += Int32(op.operands[1]) * storage_bits(pointer.dtype)
            pointer = op.operands[0]
        return start + self.start_of.get(pointer.id, 0)

    def _cells(self, op: Op, access: Access) -> list[Any]:
        tensor, memory = self.tensors[access.origin], access.memory
        if access.starts is not None:
            return tensor.cells_of(access.starts, access.bits)
        elements: Iterable[Any]
        if isinstance(memory, Pointer):
            elements = raw_elements(op)
        else:
            coords = [op.attrs["coord"]] if "coord" in op.attrs else range(cl.size(memory.layout))
            elements = [memory.offset + memory.layout(coord) for coord in coords]
            if memory.swizzle:
                elements = map(memory.swizzle.on_elements(access.bits), elements)
        first = self._start(pointer_of(memory))
        return tensor.cells_of((Int32(first + element * access.bits) for element in elements), access.bits)

    def _read(self, op: Op, access: Access) -> list[Doubt]:
        """For each cell in turn, or nothing if all are surely set."""
        if (op, access.origin) not in self.doubtful and access.origin not in self.holders:
            return []
        tensor, cells = self.tensors[access.origin], self._cells(op, access)
        if tensor.in_line is not None:
            return [tensor.in_line.get(cell, {}) for cell in cells]
        shared = tensor.kinds if access.starts is not None else None
        kinds = list(range(len(cells))) if shared is None else [shared.get(cell, ()) for cell in cells]
        asked = dict(zip(kinds, cells, strict=True))
        answers: dict[Any, Doubt] = {}
        for kind, cell in asked.items():
            if shared is not None and tensor.last_query.get(kind) in self.checked:  # what was set stays set
                answers[kind] = {}
            else:
                state = notes.query_register(tensor.number, cell)
                answers[kind], tensor.last_query[kind] = _doubt(state), state.id
        return [answers[kind] for kind in kinds]

    def _write(self, op: Op, access: Access) -> None:
        tensor, cells = self.tensors[access.origin], self._cells(op, access)
        shadows = list(map(self._shadow, stored_values(op))) or [_SET]
        doubts = [self._open([part]) for shadow in shadows for part in _in_parts(shadow, len(cells) // len(shadows))]
        if tensor.in_line is not None:
            return tensor.in_line.update(zip(cells, doubts, strict=True))
        runs: list[tuple[Any, int, Doubt]] = []
        pairs: Iterable[tuple[Any, Doubt]] = zip(cells, doubts, strict=True)
        for cell, doubt in pairs if access.starts is None else sorted(dict(pairs).items()):
            first, count, previous = runs[-1] if runs and access.starts is not None else (None, 0, {})
            if first is not None and cell == first + count and doubt.keys() == previous.keys():
                runs[-1] = first, count + 1, doubt
            else:
                runs.append((cell, 1, doubt))
        for first, count, doubt in runs:
            notes.mark_registers(tensor.number, first, count, _state(doubt) if doubt else 0)

    def _results(self, op: Op) -> list[Shadow]:
        shadows = list(map(self._shadow, op.operands))
        parts = max(map(len, shadows))
        if op.name == "bitcast":
            return shadows
        if op.name == "pack":
            return [[part for shadow in shadows for part in _in_parts(shadow, parts)]]
        if op.name == "extract":
            count, index = op.operands[0].count, op.attrs["index"]
            each = max(parts // count, 1)
            return [_in_parts(shadows[0], each * count)[index * each : (index + 1) * each]]
        if op.name == "select":
            arms = zip(_in_parts(shadows[1], parts), _in_parts(shadows[2], parts), strict=True)
            return [[self._open([*shadows[0], self._chosen(op.operands[0], *pair)]) for pair in arms]]
        if op.name in ("and", "or") and isinstance(op.results[0], Bool):
            # Either side settles it if it is set, and is false (for `or`, true).
            a, b = (_either(shadow) for shadow in shadows)
            passes = (value if op.name == "and" else ~value for value in op.operands[::-1])
            halves = [self._chosen(test, doubt, {}) for test, doubt in zip(passes, (a, b), strict=True)]
            return [[self._open([*halves, self._chosen(_state(a) != 0, b, {})])]]
        if op.name in _BITWISE and all(map(_is_bits, (*op.operands, *op.results))):
            bits = self._bits(op, *(_in_parts(self._shadow(value), value.bits) for value in op.operands))
            return [[self._open([part]) for part in _coarsest(bits)]]
        if op.name == "instruction" and op.attrs["instruction"].pairwise:
            is_fp4 = op.attrs["instruction"].name == "cvt.e2m1x2"  # one such pair is the low byte of 16 bits
            if op.operands[0].is_float:  # two floats become a pair, the upper one first
                return [[*map(self._open, shadows[::-1]), *([{}, {}] if is_fp4 else [])]]
            if is_fp4 and op.operands[0].bits == 16:
                shadows = [_in_parts(shadows[0], 4)[:2]]
            lanes = list(map(self._open, zip(*(_in_parts(s, 2 * len(op.results)) for s in shadows), strict=True)))
            return [lanes[at : at + 2] for at in range(0, len(lanes), 2)]
        return [[self._open(itertools.chain(*shadows))]] * len(op.results)

    def _bits(self, op: Op, bits: list[Doubt], other: Sequence[Doubt] = ()) -> list[Doubt]:
        """A doubt for each bit of the result, so that masks and shifts can take a word's set elements out of it."""
        if op.name == "convert":
            return [*bits, *[bits[-1] if op.operands[0].is_signed else {}] * op.results[0].bits][: op.results[0].bits]
        if op.name in ("shl", "shr"):
            count = op.operands[1]
            if count.constant is not None:
                return _shifted(op, bits, count.constant)
            if any(other) or len(_coarsest(bits)) == 1:
                return [_either((*bits, *other))]
            for places in (1 << power for power in range(len(bits).bit_length() - 1)):
                taken, pairs = count & places != 0, list(zip(_shifted(op, bits, places), bits, strict=True))
                distinct = {(*a, None, *b): (a, b) for a, b in pairs}
                chosen = {key: self._chosen(taken, *pair) for key, pair in distinct.items()}
                bits = [chosen[*a, None, *b] for a, b in pairs]
            return bits
        known = next((value.constant for value in op.operands if value.constant is not None), None)
        kept = -1 if known is None or op.name == "xor" else known if op.name == "and" else ~known
        return [_either(pair) if kept >> at & 1 else {} for at, pair in enumerate(zip(bits, other, strict=True))]

    def _chosen(self, condition: Scalar, if_true: Doubt, if_false: Doubt) -> Doubt:
        a, b = self._open([if_true]), self._open([if_false])
        return a if a.keys() == b.keys() else _doubt(select(condition, _state(a), _state(b)))


def with_unset_notes(module: Module, builder: Builder) -> Block:
    """The module's body, with notes wherever a register may be read before it is written."""
    accesses = RegisterAccesses(module)
    reads = unset_reads(module, accesses)
    return _Watch(module, builder, accesses, reads).block(module.body) if reads else module.body
