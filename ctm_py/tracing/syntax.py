"""Makes and reads the pieces of syntax that rewriting needs."""

from __future__ import annotations

import ast
import pickle
from collections.abc import Callable
from typing import Any, TypeVar, cast

NodeT = TypeVar("NodeT", bound=ast.AST | None)

_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef
_TOKENS = ast.expr_context, ast.boolop, ast.operator, ast.unaryop, ast.cmpop
_PLAIN_FIELDS = {"ctx", "op", "ops", "id", "attr", "arg", "type_comment"}
# For each kind of node but operators and contexts, the fields that may hold others.
_FIELDS: dict[type, tuple[str, ...]] = {
    kind: () if kind is ast.Constant else tuple(field for field in kind._fields if field not in _PLAIN_FIELDS)
    for kind in vars(ast).values()
    if isinstance(kind, type) and issubclass(kind, ast.AST) and not issubclass(kind, _TOKENS)
}
_START = ast.Pass(lineno=1, col_offset=0, end_lineno=1, end_col_offset=0)


def load(identifier: str) -> ast.expr:
    return ast.Name(identifier, ast.Load())


def method_call(owner: str, method: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(load(owner), method, ast.Load()), list(arguments), [])


def _arguments(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def thunk(body: ast.expr, *parameters: str) -> ast.expr:
    return ast.Lambda(_arguments(*parameters), body)


def copied(node: NodeT) -> NodeT:
    """A deep copy, at a fraction of copy.deepcopy's cost."""
    return cast(NodeT, pickle.loads(pickle.dumps(node)))


def with_block(manager: ast.expr, body: list[ast.stmt], alias: str | None = None) -> ast.stmt:
    return ast.With([ast.withitem(manager, ast.Name(alias, ast.Store()) if alias else None)], body)


def children(node: ast.AST) -> list[ast.AST]:
    """As `ast.iter_child_nodes` gives them, less operators and contexts, but quicker."""
    found: list[Any] = []
    for field in _FIELDS[type(node)]:
        if type(part := getattr(node, field, None)) is list:
            found += [item for item in part if type(item) in _FIELDS]
        elif type(part) in _FIELDS:
            found.append(part)
    return found


def replace_children(node: ast.AST, visit: Callable[[ast.AST], Any]) -> None:
    """With what `visit` makes of each. In a list, that may be several nodes."""
    for field in _FIELDS[type(node)]:
        if type(part := getattr(node, field, None)) is list:
            made = [visit(item) if type(item) in _FIELDS else item for item in part]
            part[:] = [new for result in made for new in (result if type(result) is list else (result,))]
        elif type(part) in _FIELDS:
            setattr(node, field, visit(cast(ast.AST, part)))


def all_nodes(node: ast.AST) -> list[ast.AST]:
    found = [node]
    for part in found:  # which grows meanwhile
        found += children(part)
    return found


def own_nodes(node: ast.AST) -> list[ast.AST]:
    """The nodes below a function that are in its own scope, or in a comprehension's."""
    found = children(node)
    for part in found:
        if not isinstance(part, _SCOPES):
            found += children(part)
    return found


def located(node: NodeT, parent: Any = _START) -> NodeT:
    """Gives each new node its parent's place in the source, as `ast.fix_missing_locations` does, but quicker."""
    new: Any = node
    if "lineno" in new.__dict__:
        parent = new
    elif new._attributes:
        new.lineno, new.end_lineno = parent.lineno, parent.end_lineno
        new.col_offset, new.end_col_offset = parent.col_offset, parent.end_col_offset
    for field in _FIELDS[type(new)]:
        if type(part := getattr(new, field, None)) is list:
            for item in part:
                if type(item) in _FIELDS:
                    located(item, parent)
        elif type(part) in _FIELDS:
            located(part, parent)
    return node


def yields(parts: list[ast.AST]) -> bool:
    return not {ast.Yield, ast.YieldFrom}.isdisjoint(map(type, parts))


def mentions(parts: list[ast.AST], with_attributes: bool) -> ast.expr:
    """A tuple of every name that a function of these own nodes may reach. Capturing it makes each local a cell.

    The names of attributes say which of a module's globals the function may change.
    """
    inner = (node for part in parts if isinstance(part, _SCOPES) for node in all_nodes(part))
    nodes = (*parts, *inner) if with_attributes else ()
    attributes = sorted({node.attr for node in nodes if isinstance(node, ast.Attribute)})
    members = (ast.Attribute(ast.Tuple([], ast.Load()), name, ast.Load()) for name in attributes)
    own, free = _names(parts)
    return ast.Tuple([*map(load, sorted(own | free)), *members], ast.Load())


def _names(parts: list[ast.AST]) -> tuple[set[str], set[str]]:
    """Of a scope's own nodes: the names that it binds, and the others that it or a scope inside it uses."""
    bound, used, declared = set[str](), set[str](), set[str]()
    for node in parts:
        if isinstance(node, ast.Name):
            (used if isinstance(node.ctx, ast.Load) else bound).add(node.id)
            continue
        if isinstance(node, ast.arg):
            bound.add(node.arg)
        elif isinstance(node, ast.alias):
            bound.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Global | ast.Nonlocal):
            declared.update(node.names)
        elif isinstance(name := getattr(node, "name", None), str):
            bound.add(name)
        if isinstance(node, _SCOPES):
            inner_bound, inner_free = _names(own_nodes(node))
            # A class, a comprehension or a default may bind a name and yet also use the outer one.
            is_plain = isinstance(node, ast.FunctionDef | ast.Lambda) and not any(
                node.args.defaults + node.args.kw_defaults
            )
            shadows = not is_plain or any(isinstance(part, ast.comprehension) for part in all_nodes(node))
            used |= inner_free | (inner_bound if shadows else set())
    return bound - declared, used - bound | declared


def case_test(subject: str, pattern: ast.pattern) -> ast.expr | None:
    """The condition that stands for a pattern made of values alone; None for any other."""
    if isinstance(pattern, ast.MatchValue):
        return ast.Compare(load(subject), [ast.Eq()], [pattern.value])
    if isinstance(pattern, ast.MatchSingleton):
        return ast.Compare(load(subject), [ast.Is()], [ast.Constant(pattern.value)])
    if isinstance(pattern, ast.MatchOr):
        tests = [test for option in pattern.patterns if (test := case_test(subject, option))]
        return ast.BoolOp(ast.Or(), tests) if len(tests) == len(pattern.patterns) else None
    return ast.Constant(True) if isinstance(pattern, ast.MatchAs) and not (pattern.pattern or pattern.name) else None


def tests_parts(pattern: ast.pattern) -> bool:
    """Whether it asks if a part of the subject is True, False or of a class, which `==` would not be asked."""
    return any(
        (isinstance(part, ast.MatchSingleton) and part.value is not None)
        or (isinstance(part, ast.MatchClass) and getattr(part.cls, "id", "") in ("int", "float", "bool"))
        for part in all_nodes(pattern)
        if part is not pattern
    )


def cannot_be_deferred(node: ast.expr) -> bool:
    """Inside a lambda, `:=` would bind another variable, and `yield` would suspend another function."""
    return any(isinstance(part, ast.NamedExpr | ast.Yield | ast.YieldFrom) for part in all_nodes(node))
