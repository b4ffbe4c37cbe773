"""Cuts a library function out of `cute_py.kernels`, as the source of one flat package.

It follows names from the function and its recipe, through definitions and relative imports, and keeps the statements
that it meets. So the copy of `softmax` has no `rmsnorm`. The library must import names, not its own modules.
"""

from __future__ import annotations

import ast
import importlib
import importlib.util
import inspect
from collections import defaultdict
from collections.abc import Iterator

from .. import kernels
from .recipes import Recipe

_MAIN = '''"""Runs the kernel on random input, against its reference. It takes cute-build's options."""

from cute_py import cli

if __name__ == "__main__":
    raise SystemExit(cli.run_package(__file__))
'''


def _defined_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        return [n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    return []


def _bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _read_by(node: ast.AST, local: frozenset[str] = frozenset()) -> Iterator[str]:
    """The global names. Within a function's body, those that it takes or assigns are its own."""
    if isinstance(node, ast.Name) and node.id not in local:
        yield node.id
    body, inner = [], local
    if isinstance(node, ast.FunctionDef):
        body = node.body
        stored = (name for part in body if isinstance(part, ast.Assign) for name in _plain_targets(part))
        inner = local | {*stored, *(arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg))}
    for child in ast.iter_child_nodes(node):
        yield from _read_by(child, inner if child in body else local)


def _plain_targets(assignment: ast.Assign) -> list[str]:
    names = (node for target in assignment.targets for node in ast.walk(target) if isinstance(node, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


class _Module:
    def __init__(self, name: str) -> None:
        module = importlib.import_module(name)
        self.name, source = name, inspect.getsource(module)
        self.lines, self.statements = source.split("\n"), ast.parse(source).body
        self.used: set[str] = {"annotations"}
        self.imported = {
            _bound_by(alias): (
                importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__),
                alias.name,
            )
            for node in self.statements
            if isinstance(node, ast.ImportFrom) and node.level
            for alias in node.names
        }

    def keeps(self, statement: ast.stmt) -> bool:
        names = _defined_by(statement)
        return not names or not self.used.isdisjoint(names)


class _Extraction:
    def __init__(self, family: str) -> None:
        self.family = family
        self.modules: dict[str, _Module] = {}
        self.kept: list[_Module] = []

    def home(self, module_name: str, name: str) -> tuple[_Module, str]:
        """Where a name is defined, past any package that passes it on."""
        if module_name not in self.modules:
            self.modules[module_name] = _Module(module_name)
        module = self.modules[module_name]
        return self.home(*module.imported[name]) if name in module.imported else (module, name)

    def need(self, module_name: str, name: str) -> None:
        module, name = self.home(module_name, name)
        if name in module.used:
            return
        module.used.add(name)
        statements = [statement for statement in module.statements if name in _defined_by(statement)]
        if module not in self.kept:
            self.kept.append(module)
            statements += [statement for statement in module.statements if not _defined_by(statement)]
        for read in [read for statement in statements for read in _read_by(statement)]:
            self.need(module.name, read)
            module.used.add(read)

    def flat_name(self, module: _Module) -> str:
        return module.name.removeprefix(f"{self.family}.").removeprefix(f"{kernels.__name__}.").replace(".", "_")

    def imports(self, wanted: dict[str, tuple[str, str]]) -> list[str]:
        """Of each name, from its module and its name there."""
        by_file = defaultdict(list)
        for bound, origin in sorted(wanted.items()):
            module, name = self.home(*origin)
            by_file[self.flat_name(module)].append(name if name == bound else f"{name} as {bound}")
        return [f"from .{file} import {', '.join(names)}" for file, names in sorted(by_file.items())]

    def source(self, module: _Module) -> str:
        """Each statement takes the comments above it along, and the widest gap since the last that was kept."""
        lines: list[str] = []
        relative = self.imports({bound: origin for bound, origin in module.imported.items() if bound in module.used})
        end = gap = 0
        for statement in module.statements:
            own, end = module.lines[end : statement.end_lineno], statement.end_lineno or 0
            blank = next(index for index, line in enumerate([*own, "."]) if line)
            own, gap = own[blank:], max(gap, blank)
            if isinstance(statement, ast.ImportFrom) and statement.level:
                own, relative = relative, []
            elif isinstance(statement, ast.Import | ast.ImportFrom):
                statement.names = [alias for alias in statement.names if _bound_by(alias) in module.used]
                own = [ast.unparse(statement)] if statement.names else []
            if own and module.keeps(statement):
                lines += [""] * gap + own
                gap = 0
        return "\n".join([*lines, ""])


def extracted(recipe: Recipe) -> dict[str, str]:
    """The text of each file."""
    function, name = recipe.function, recipe.function.__name__
    extraction = _Extraction(function.__module__.rpartition(".")[0])
    for root in (function, recipe.make):
        extraction.need(root.__module__, root.__name__)
    files = {f"{extraction.flat_name(module)}.py": extraction.source(module) for module in extraction.kept}
    kept = {(module.name, used) for module in extraction.kept for used in module.used}
    classes = (value for value in map(vars(kernels).get, kernels.__all__) if isinstance(value, type))
    origins = [(function.__module__, name), *((cls.__module__, cls.__name__) for cls in classes)]
    public = {origin[1]: origin for origin in origins if origin in kept}
    exported = ", ".join(f'"{own}"' for own in sorted(public))
    parts = (
        f'"""A copy of cute-py\'s `{name}`, to change."""',
        "\n".join(extraction.imports(public)),
        f"__all__ = [{exported}]\n",
    )
    return {"__init__.py": "\n\n".join(parts), "__main__.py": _MAIN, **dict(sorted(files.items()))}
