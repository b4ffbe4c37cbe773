"""Rewrites a function so that its control flow asks the tracer which way to go.

The statements stay where they are, so scoping and line numbers stay Python's:

    if x > 0:                   _ctm_1 = _ctm.branch(x > 0)
        return x                if _ctm_1.takes(True):
    y = f(x)                        with _ctm_1:
                                        return _ctm_frame.returning(x)
                                _ctm_1.finish()
                                y = _ctm.callee(f)(x)

On a compile-time condition one arm runs, and on a run-time one both do.
"""

from __future__ import annotations
import __future__

import ast
import itertools
import pickle
from types import CodeType
from typing import Any

from .source import Definition

RUNTIME = "_ctm"
_FRAME = "_ctm_frame"


def _name(identifier: str) -> ast.expr:
    return ast.Name(identifier, ast.Load())


def _call(owner: str, method: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(_name(owner), method, ast.Load()), list(arguments), [])


def _arguments(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _thunk(body: ast.expr) -> ast.expr:
    return ast.Lambda(_arguments(), body)


def _with(manager: ast.expr, body: list[ast.stmt], alias: str | None = None) -> ast.stmt:
    return ast.With([ast.withitem(manager, ast.Name(alias, ast.Store()) if alias else None)], body)


def _own_nodes(node: ast.AST) -> list[ast.AST]:
    """The nodes below a function that are in its own scope, or in a comprehension's."""
    found = []
    for child in ast.iter_child_nodes(node):
        found.append(child)
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef):
            found += _own_nodes(child)
    return found


def _local_names(function: ast.FunctionDef) -> list[str]:
    """Every name that the function mentions or binds. Those that are its locals become cells when captured."""
    names = set()
    for node in _own_nodes(function):
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(name := getattr(node, "name", None), str):
            names.add(name)
    return sorted(names)


def _cannot_be_deferred(node: ast.expr) -> bool:
    """Inside a lambda, `:=` would bind another variable."""
    return any(isinstance(part, ast.NamedExpr) for part in ast.walk(node))


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._first_argument: str | None = None

    def _temporary(self) -> str:
        return f"{RUNTIME}_{next(self._numbers)}"

    def visit(self, node: ast.AST) -> Any:
        """New nodes get the line of the one they stand for, and its first line only: `with` reports its whole span."""
        result = super().visit(node)
        for new in result if isinstance(result, list) else [result]:
            if new is not node and hasattr(node, "lineno"):
                ast.copy_location(new, node)
                new.end_lineno, new.end_col_offset = new.lineno, new.col_offset
        return result

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        visited = (self.visit(statement) for statement in statements)
        return [new for result in visited for new in (result if isinstance(result, list) else [result])]

    def _test(self, node: ast.expr) -> ast.expr:
        """A condition: only its truth matters, so the operands of `and` and `or` need no common type."""
        if isinstance(node, ast.BoolOp):
            node.values = [
                ast.copy_location(ast.Call(_name("_ctm_truth"), [value], []), value) for value in node.values
            ]
        return self.visit(node)  # type: ignore[no-any-return]

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        if any(isinstance(part, ast.Yield | ast.YieldFrom) for part in _own_nodes(node)):
            return node
        captured = _thunk(ast.Tuple([_name(name) for name in _local_names(node)], ast.Load()))
        parameters = node.args.posonlyargs + node.args.args
        outer, self._first_argument = self._first_argument, parameters[0].arg if parameters else None
        declarations: list[ast.stmt] = [
            part for part in _own_nodes(node) if isinstance(part, ast.Global | ast.Nonlocal)
        ]
        body = self._block([*node.body, ast.copy_location(ast.Return(), node.body[-1])])
        self._first_argument = outer
        result = ast.Return(ast.Attribute(_name(_FRAME), "result", ast.Load()))
        node.body = [*declarations, _with(_call(RUNTIME, "Frame", captured), body, _FRAME), result]
        return node

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> ast.stmt:
        return ast.Pass()  # moved to the top, ahead of the capture

    visit_Nonlocal = visit_Global

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.stmt:
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.stmt:
        node.body = [self.visit(part) if isinstance(part, ast.FunctionDef) else part for part in node.body]
        return node

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return ast.Return(_call(_FRAME, "returning", self.visit(node.value) if node.value else ast.Constant(None)))

    def visit_Break(self, node: ast.Break) -> list[ast.stmt]:
        return [ast.Expr(_call(_FRAME, "breaking")), node]

    def visit_Continue(self, node: ast.Continue) -> list[ast.stmt]:
        return [ast.Expr(_call(_FRAME, "continuing")), node]

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        branch = self._temporary()
        start = ast.Assign([ast.Name(branch, ast.Store())], _call(RUNTIME, "branch", self._test(node.test)))
        arms = [
            ast.If(
                _call(branch, "takes", ast.Constant(side)),
                [_with(_name(branch), self._block(body) or [ast.Pass()])],
                [],
            )
            for side, body in ((True, node.body), (False, node.orelse))
        ]
        return [start, *arms, ast.Expr(_call(branch, "finish"))]

    def _loop(self, node: ast.For | ast.While, start: ast.expr, loop: str, header: ast.stmt) -> ast.stmt:
        iteration = _with(_call(loop, "iteration"), [header, *self._block(node.body)])
        return _with(start, [ast.While(_call(loop, "advance"), [iteration], self._block(node.orelse))], loop)

    def visit_For(self, node: ast.For) -> ast.stmt:
        loop = self._temporary()
        header = ast.Assign([self.visit(node.target)], ast.Attribute(_name(loop), "item", ast.Load()))
        return self._loop(node, _call(RUNTIME, "for_loop", self.visit(node.iter)), loop, header)

    def visit_While(self, node: ast.While) -> ast.stmt:
        loop = self._temporary()
        header = ast.Expr(_call(loop, "require", self._test(node.test)))
        return self._loop(node, _call(RUNTIME, "WhileLoop"), loop, header)

    def visit_With(self, node: ast.With) -> ast.stmt:
        self.generic_visit(node)
        for item in node.items:
            item.context_expr = _call(RUNTIME, "Managed", item.context_expr)
        return node

    def visit_Try(self, node: ast.Try) -> ast.stmt:
        self.generic_visit(node)
        path_ended = ast.Attribute(_name(RUNTIME), "PathEnded", ast.Load())
        node.handlers.insert(0, ast.ExceptHandler(path_ended, None, [ast.Raise()]))
        return _with(_call(RUNTIME, "Finally"), [node]) if node.finalbody else node

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        message = _thunk(self.visit(node.msg) if node.msg else ast.Constant(""))
        return ast.Expr(_call(RUNTIME, "assertion", self._test(node.test), message))

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if isinstance(node.func, ast.Name) and node.func.id == "_ctm_truth":
            return _call(RUNTIME, "truth", self._test(node.args[0]))
        if isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args and self._first_argument:
            node.args = [_name("__class__"), _name(self._first_argument)]
        self.generic_visit(node)
        node.func = ast.copy_location(_call(RUNTIME, "callee", node.func), node.func)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if _cannot_be_deferred(node.body) or _cannot_be_deferred(node.orelse):
            return self.generic_visit(node)
        return _call(
            RUNTIME, "choose", self._test(node.test), _thunk(self.visit(node.body)), _thunk(self.visit(node.orelse))
        )

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if any(map(_cannot_be_deferred, node.values[1:])):
            return self.generic_visit(node)
        first, *rest = map(self.visit, node.values)
        return _call(RUNTIME, "all_of" if isinstance(node.op, ast.And) else "any_of", first, *map(_thunk, rest))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return (
            _call(RUNTIME, "negation", self._test(node.operand))
            if isinstance(node.op, ast.Not)
            else self.generic_visit(node)
        )

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        simple = len(node.ops) == 1 and not isinstance(node.ops[0], ast.In | ast.NotIn)
        if simple or any(map(_cannot_be_deferred, node.comparators)):
            return self.generic_visit(node)
        links = [
            ast.Tuple([ast.Constant(type(operator).__name__), _thunk(self.visit(right))], ast.Load())
            for operator, right in zip(node.ops, node.comparators, strict=True)
        ]
        return _call(RUNTIME, "compare_chain", self.visit(node.left), *links)


def _only_code(code: CodeType) -> CodeType:
    """The code of the one definition in `code`. Lambdas among its defaults would come first."""
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]


def rewritten_code(definition: Definition, original: CodeType) -> CodeType:
    """Its free variables are the original's and `RUNTIME`."""
    node = pickle.loads(pickle.dumps(definition))  # a deep copy, at a fraction of copy.deepcopy's cost
    if isinstance(node, ast.FunctionDef):
        node.decorator_list, node.name, node.type_params = [], "_ctm_function", []  # type: ignore[attr-defined,unused-ignore]
    node = _Rewriter().visit(node)
    # Inside a class of the same name, private attributes are mangled as they were.
    scopes = original.co_qualname.split(".")
    classes = [
        name for name, inner in itertools.pairwise(scopes) if "<locals>" not in (name, inner) and name.isidentifier()
    ]
    free = ", ".join((RUNTIME, *original.co_freevars))
    module: Any = ast.parse(f"class {classes[-1] if classes else '_'}:\n def factory({free}): pass")
    module.body[0].body[0].body = [node if isinstance(node, ast.FunctionDef) else ast.Expr(node)]
    code = compile(
        ast.fix_missing_locations(module), original.co_filename, "exec", __future__.annotations.compiler_flag
    )
    return _only_code(_only_code(_only_code(code))).replace(co_name=original.co_name, co_qualname=original.co_qualname)
