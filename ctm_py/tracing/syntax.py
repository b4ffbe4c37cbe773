"""Makes and reads the pieces of syntax that rewriting needs."""

from __future__ import annotations

import ast
import pickle
from typing import Any, TypeVar, cast

NodeT = TypeVar("NodeT", bound=ast.AST | None)

_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef
_LEAVES = {ast.Name, ast.Constant}
_TOKENS = ast.expr_context, ast.boolop, ast.operator, ast.unaryop, ast.cmpop
_BRANCHES = {
    kind
    for kind in vars(ast).values()
    if isinstance(kind, type) and issubclass(kind, ast.AST) and not issubclass(kind, _TOKENS)
}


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
    if type(node) not in _LEAVES:
        for field in node._fields:
            part = getattr(node, field, None)
            if type(part) is list:
                found += [item for item in part if type(item) in _BRANCHES]
            elif type(part) in _BRANCHES:
                found.append(part)
    return found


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


def located(node: NodeT) -> NodeT:
    """Gives each new node its parent's place in the source, as `ast.fix_missing_locations` does."""
    pending: list[tuple[Any, Any]] = [(node, ast.Pass(lineno=1, col_offset=0, end_lineno=1, end_col_offset=0))]
    for part, parent in pending:
        if "lineno" in vars(part):
            parent = part
        elif part._attributes:
            part.lineno, part.end_lineno = parent.lineno, parent.end_lineno
            part.col_offset, part.end_col_offset = parent.col_offset, parent.end_col_offset
        for child in children(part):
            pending.append((child, parent))
    return node


def yields(parts: list[ast.AST]) -> bool:
    return not {ast.Yield, ast.YieldFrom}.isdisjoint(map(type, parts))


def mentions(function: ast.FunctionDef) -> ast.expr:
    """A tuple of every name that the function or one inside it may reach. Capturing it makes each local a cell.

    Attribute names are in it too, since they say which of a module's globals the function may change.
    """
    attributes = sorted({node.attr for node in all_nodes(function) if isinstance(node, ast.Attribute)})
    members = (ast.Attribute(ast.Tuple([], ast.Load()), name, ast.Load()) for name in attributes)
    own, free = _names(function)
    return ast.Tuple([*map(load, sorted(own | free)), *members], ast.Load())


def _names(scope: ast.AST) -> tuple[set[str], set[str]]:
    """The names that a scope binds, and the others that it or a scope inside it uses."""
    bound, used, declared = set[str](), set[str](), set[str]()
    for node in own_nodes(scope):
        if isinstance(node, ast.Name):
            (used if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        elif isinstance(node, ast.arg):
            bound.add(node.arg)
        elif isinstance(node, ast.alias):
            bound.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Global | ast.Nonlocal):
            declared.update(node.names)
        elif isinstance(name := getattr(node, "name", None), str):
            bound.add(name)
        if isinstance(node, _SCOPES):
            inner_bound, inner_free = _names(node)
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
