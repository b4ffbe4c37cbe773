"""Everything that launching a compiled kernel takes, as plain data."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cute_ir import Resources
from cute_ir.ir.core import Module
from cute_ir.ir.host import DEVICE_FACTS, Expression, terms_of
from cute_ir.ir.memory import Pointer, shared_bytes, shared_offsets
from cute_ir.types.dtypes import Scalar

from ..errors import LaunchError
from .contract import TensorType

FORMAT = "cute-py bundle"
VERSION = 1


@dataclass(frozen=True)
class Argument:
    """One run-time argument of the caller: a tensor, or a scalar of the named type."""

    name: str
    type: TensorType | str

    @property
    def root(self) -> str:
        """The parameter's own name: `p` for the part `p.scales[1]` of a dataclass or a tuple."""
        return re.split(r"[.[]", self.name)[0]

    def part_of(self, value: Any) -> Any:
        try:
            for field, index in re.findall(r"\.([^.[]+)|\[(\d+)\]", self.name):
                value = getattr(value, field) if field else value[int(index)]
        except (AttributeError, LookupError, TypeError):
            raise LaunchError(f"`{self.root}` has no part `{self.name}`") from None
        return value


@dataclass(frozen=True)
class Manifest:
    """`parameters` are the PTX entry's, each with the recipe that computes it from the `arguments`."""

    name: str
    entry: str
    arch: str
    backend: str
    block: list[int]
    cluster: list[int]
    grid: list[Any] | None
    shared_bytes: int
    shared: list[dict[str, Any]]
    arguments: list[Argument]
    parameters: list[dict[str, Any]]
    requirements: list[dict[str, Any]]
    resources: Resources | None
    dependent: bool
    absent: list[str]  # the parameters and their parts that were None, which is built in

    @staticmethod
    def describe(
        name: str,
        module: Module,
        backend: str,
        arguments: list[Argument],
        resources: Resources | None,
        absent: list[str],
    ) -> Manifest:
        def type_name(value: Any) -> str:
            return (
                value.short_name
                if isinstance(value, Scalar)
                else "pointer"
                if isinstance(value, Pointer)
                else "tensor_map"
            )

        return Manifest(
            name=name,
            entry=module.name,
            arch=module.target.name,
            backend=backend,
            block=list(module.block_shape),
            cluster=list(module.cluster),
            grid=None if module.grid is None else list(module.grid),
            shared_bytes=shared_bytes(module),
            shared=[
                {"name": o.name, "start": start, "bytes": o.size_bytes} for o, start in shared_offsets(module).items()
            ],
            arguments=arguments,
            parameters=[{"name": p.name, "type": type_name(p.value), "value": p.recipe} for p in module.parameters],
            requirements=[{"holds": r.condition, "message": r.message} for r in module.requirements],
            resources=resources,
            dependent=module.dependent,
            absent=absent,
        )

    def expressions(self) -> Iterator[Expression]:
        yield from self.grid or ()
        yield from (requirement["holds"] for requirement in self.requirements)
        for parameter in self.parameters:
            recipe = parameter["value"]
            is_map = parameter["type"] == "tensor_map"
            yield from [*recipe["address"], *recipe["extents"], *recipe["strides"]] if is_map else [recipe]

    @functools.cached_property
    def device_facts(self) -> list[str]:
        """Those that its launch depends on."""
        terms = [term for expression in self.expressions() for term, _ in terms_of(expression)]
        return [fact for fact in DEVICE_FACTS if [fact] in terms]

    def to_json(self) -> dict[str, Any]:
        arguments = [
            {"name": a.name, **({"scalar": a.type} if isinstance(a.type, str) else {"tensor": a.type._asdict()})}
            for a in self.arguments
        ]
        return {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self), "arguments": arguments}

    @staticmethod
    def from_json(data: dict[str, Any]) -> Manifest:
        def argument(item: dict[str, Any]) -> Argument:
            if "scalar" in item:
                return Argument(item["name"], item["scalar"])
            return Argument(item["name"], TensorType(**{**item["tensor"], "strides": tuple(item["tensor"]["strides"])}))

        fields = {field.name: data[field.name] for field in dataclasses.fields(Manifest)}
        fields["arguments"] = list(map(argument, data["arguments"]))
        fields["resources"] = data["resources"] and Resources(**data["resources"])
        return Manifest(**fields)
