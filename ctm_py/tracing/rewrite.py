"""Rewrites a function so that its control flow asks the tracer which way to go.

The statements stay where they are, so scoping and line numbers stay Python's:

    if x > 0:                   _ctm_1 = _ctm.branch(x > 0)
        return x                if _ctm_1.takes(True):
    y = f(x)                        with _ctm_1:
                                        return _ctm_frame.returning(x)
                                _ctm_1.finish_without_else()
                                y = _ctm.callee(f)(x)

On a compile-time condition one arm runs, and on a run-time one both do.
"""

from __future__ import annotations
import __future__

import ast
import itertools
from types import CodeType
from typing import Any, cast

from cute_ir.errors import KernelError
from cute_ir.source import SourceLine, is_user_module

from .source import Definition
from .state import can_change
from .syntax import (
    cannot_be_deferred,
    case_test,
    copied,
    load,
    located,
    mentions,
    method_call,
    own_nodes,
    replace_children,
    tests_parts,
    thunk,
    with_block,
    yields,
)

RUNTIME = "_ctm"
_FRAME = "_ctm_frame"
_ITEM = "_ctm_item"
_UNCHANGED = {ast.Name, ast.Constant, ast.Load, ast.Store}
_OPERATORS = {
    **{name: name.lower() for name in ("Add", "Sub", "Mod", "Pow", "LShift", "RShift", "FloorDiv", "Invert")},
    **{"Mult": "mul", "MatMult": "matmul", "Div": "truediv", "USub": "neg", "UAdd": "pos"},
    **{"BitAnd": "and", "BitOr": "or", "BitXor": "xor"},
}


def _tried(body: list[ast.stmt], handled: list[ast.expr]) -> ast.stmt:
    return with_block(method_call(RUNTIME, "Try", thunk(ast.Tuple(handled, ast.Load()))), body)


class _Rewriter(ast.NodeTransformer):
    """The library's own operators and properties do not branch, so only in user code are they rewritten too.

    The library's kernels are written as user code is, but their calls need no checks: see `foreign`.
    """

    def __init__(self, module: str) -> None:
        self._is_users, self._checks = is_user_module(module), can_change(module)
        self._numbers = itertools.count()
        self._first_argument: str | None = None
        self._loops: list[str] = []

    def _temporary(self) -> str:
        return f"{RUNTIME}_{next(self._numbers)}"

    def visit(self, node: ast.AST) -> Any:
        """New nodes get the line of the one they stand for, and its first line only: `with` reports its whole span."""
        if type(node) in _UNCHANGED:
            return node
        result = super().visit(node)
        if result is not node and hasattr(old := cast(ast.stmt, node), "lineno"):
            for new in result if isinstance(result, list) else [result]:
                if new is not node:
                    new.lineno = new.end_lineno = old.lineno
                    new.col_offset = new.end_col_offset = old.col_offset
        return result

    def generic_visit(self, node: ast.AST) -> ast.AST:
        replace_children(node, self.visit)
        return node

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        visited = (self.visit(statement) for statement in statements)
        return [new for result in visited for new in (result if isinstance(result, list) else [result])]

    def _test(self, node: ast.expr) -> ast.expr:
        """A condition: only its truth matters, so the operands of `and` and `or` need no common type."""
        if isinstance(node, ast.BoolOp):
            node.values = [ast.copy_location(ast.Call(load("_ctm_truth"), [value], []), value) for value in node.values]
        return self.visit(node)  # type: ignore[no-any-return]

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        parts = own_nodes(node)
        if yields(parts):
            node.decorator_list.append(ast.Attribute(load(RUNTIME), "generator_function", ast.Load()))
        captured = thunk(mentions(parts, with_attributes=self._checks))
        parameters = node.args.posonlyargs + node.args.args
        outer, self._first_argument = self._first_argument, parameters[0].arg if parameters else None
        declarations: list[ast.stmt] = [part for part in parts if isinstance(part, ast.Global | ast.Nonlocal)]
        ending = [] if isinstance(node.body[-1], ast.Return) else [ast.copy_location(ast.Return(), node.body[-1])]
        body = self._block([*node.body, *ending])
        self._first_argument = outer
        result = ast.Return(ast.Attribute(load(_FRAME), "result", ast.Load()))
        node.body = [*declarations, with_block(method_call(RUNTIME, "Frame", captured), body, _FRAME), result]
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        return node if yields(own_nodes(node)) else self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        is_delegation = isinstance(node.value, ast.YieldFrom)
        node.value = (
            self.visit_YieldFrom(cast(ast.YieldFrom, node.value), False) if is_delegation else self.visit(node.value)
        )
        return node

    def visit_YieldFrom(self, node: ast.YieldFrom, reads_result: bool = True) -> ast.expr:
        node.value = method_call(RUNTIME, "delegated", self.visit(node.value), ast.Constant(reads_result))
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
        return ast.Return(
            method_call(_FRAME, "returning", self.visit(node.value) if node.value else ast.Constant(None))
        )

    def visit_Break(self, node: ast.Break) -> list[ast.stmt]:
        return [ast.Expr(method_call(_FRAME, "breaking", load(self._loops[-1]))), node]

    def visit_Continue(self, node: ast.Continue) -> list[ast.stmt]:
        return [ast.Expr(method_call(_FRAME, "continuing", load(self._loops[-1]))), node]

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        branch = self._temporary()
        start = ast.Assign([ast.Name(branch, ast.Store())], method_call(RUNTIME, "branch", self._test(node.test)))
        arms = [
            ast.If(
                method_call(branch, "takes", ast.Constant(side)),
                [with_block(load(branch), self._block(body))],
                [],
            )
            for side, body in ((True, node.body), (False, node.orelse))
            if body
        ]
        return [start, *arms, ast.Expr(method_call(branch, "finish" if node.orelse else "finish_without_else"))]

    def _loop(self, node: ast.For | ast.While, start: ast.expr, loop: str, header: ast.stmt) -> ast.stmt:
        self._loops.append(loop)
        iteration = with_block(method_call(loop, "iteration"), [header, *self._block(node.body)])
        self._loops.pop()
        return with_block(start, [ast.While(method_call(loop, "advance"), [iteration], self._block(node.orelse))], loop)

    def visit_For(self, node: ast.For) -> ast.stmt:
        loop = self._temporary()
        header = ast.Assign([self.visit(node.target)], ast.Attribute(load(loop), "item", ast.Load()))
        return self._loop(node, method_call(RUNTIME, "for_loop", self.visit(node.iter)), loop, header)

    def visit_While(self, node: ast.While) -> ast.stmt:
        loop = self._temporary()
        is_endless = ast.Constant(isinstance(node.test, ast.Constant))
        header = ast.Expr(method_call(loop, "require", self._test(node.test)))
        return self._loop(node, method_call(RUNTIME, "WhileLoop", is_endless), loop, header)

    def visit_With(self, node: ast.With) -> ast.stmt:
        self.generic_visit(node)
        for item in node.items:
            managed = method_call(RUNTIME, "Managed", item.context_expr)
            managed.lineno = managed.end_lineno = node.lineno
            managed.col_offset = managed.end_col_offset = node.col_offset
            item.context_expr = managed
        return node

    def visit_Try(self, node: ast.Try | ast.TryStar) -> ast.stmt:
        self.generic_visit(node)
        handled = [handler.type or load("BaseException") for handler in node.handlers]
        node.body = [_tried(node.body, handled)]
        if isinstance(node, ast.Try):
            path_ended = ast.Attribute(load(RUNTIME), "PathEnded", ast.Load())
            node.handlers.insert(0, ast.ExceptHandler(path_ended, None, [ast.Raise()]))
        if not node.finalbody:
            return node
        # A jump in the `finally` drops whatever the handlers and the `else` raise, too.
        final, node.finalbody = node.finalbody, []
        return with_block(method_call(RUNTIME, "Finally"), [ast.Try([_tried([node], [])], [], [], final)])

    visit_TryStar = visit_Try

    def visit_Match(self, node: ast.Match) -> list[ast.stmt]:
        subject = self._temporary()
        chain: list[ast.stmt] = []
        for case in reversed(node.cases):
            test = case_test(subject, case.pattern)
            if test is None:
                return self._static_match(node)
            test = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test
            chain = [located(ast.copy_location(ast.If(test, case.body, chain), case.pattern))]
        return [ast.Assign([ast.Name(subject, ast.Store())], self.visit(node.subject)), *self._block(chain)]

    def _static_match(self, node: ast.Match) -> list[ast.stmt]:
        deep = ast.Constant(any(tests_parts(case.pattern) for case in node.cases))
        checked = method_call(RUNTIME, "static_subject", self.visit(node.subject), deep)
        node.subject = ast.copy_location(checked, node.subject)
        for case in node.cases:
            case.guard, case.body = case.guard and self.visit(case.guard), self._block(case.body)
        return [node]

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        message = thunk(self.visit(node.msg)) if node.msg else ast.Constant(None)
        return ast.Expr(method_call(RUNTIME, "assertion", self._test(node.test), message))

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if isinstance(node.func, ast.Name) and node.func.id == "_ctm_truth":
            return method_call(RUNTIME, "truth", self._test(node.args[0]))
        if isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args and self._first_argument:
            node.args = [load("__class__"), load(self._first_argument)]
        self.generic_visit(node)
        node.func = self._through("checked_callee" if self._checks else "callee", node.func)
        return node

    def _through(self, name: str, node: ast.expr) -> ast.expr:
        return ast.copy_location(method_call(RUNTIME, name, node), node)

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        if self._checks:
            node.iter = self._through("consumed", node.iter)
        return node

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.AST:
        """It is written twice, since only its first iterable tells which is wanted: see `generator_expression`."""
        if not self._checks or cannot_be_deferred(node) or any(clause.is_async for clause in node.generators):
            return self.generic_visit(node)
        source, node.generators[0].iter = self.visit(node.generators[0].iter), load(_ITEM)
        twin = copied(node)
        rest = self.visit(twin.elt)
        for clause in reversed(twin.generators):
            passes = ast.copy_location(ast.BoolOp(ast.And(), [*clause.ifs, ast.Constant(True)]), node)
            pair = ast.Tuple([thunk(self._test(passes)), thunk(rest)], ast.Load())
            binding = ast.comprehension(self.visit(clause.target), ast.Tuple([load(_ITEM)], ast.Load()), [], 0)
            bind = thunk(ast.Subscript(ast.ListComp(pair, [binding]), ast.Constant(0), ast.Load()), _ITEM)
            rest = ast.Tuple([self.visit(clause.iter), bind], ast.Load())
        plain, later = thunk(cast(ast.expr, self.generic_visit(node)), _ITEM), ast.Constant(len(twin.generators) - 1)
        return method_call(RUNTIME, "generator_expression", source, plain, bind, later)

    def visit_Starred(self, node: ast.Starred) -> ast.AST:
        self.generic_visit(node)
        if self._checks and isinstance(node.ctx, ast.Load):
            node.value = self._through("consumed", node.value)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        if self._checks and all(isinstance(target, ast.Tuple | ast.List) for target in node.targets):
            node.value = self._through("consumed", node.value)
        return node

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> list[ast.stmt]:
        names = (load(alias.asname or alias.name.partition(".")[0]) for alias in node.names)
        return [node, ast.Expr(method_call(RUNTIME, "imported", *names))]

    visit_ImportFrom = visit_Import

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        if not self._checks:
            return self.generic_visit(node)
        return method_call(RUNTIME, "joined", *map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        if not self._checks:
            return self.generic_visit(node)
        conversion = ast.Constant(chr(node.conversion) if node.conversion > 0 else "")
        spec = self.visit(node.format_spec) if node.format_spec else ast.Constant("")
        return method_call(RUNTIME, "formatted", self.visit(node.value), conversion, spec)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if cannot_be_deferred(node.body) or cannot_be_deferred(node.orelse):
            return self.generic_visit(node)
        return method_call(
            RUNTIME, "choose", self._test(node.test), thunk(self.visit(node.body)), thunk(self.visit(node.orelse))
        )

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if any(map(cannot_be_deferred, node.values[1:])):
            return self.generic_visit(node)
        first, *rest = map(self.visit, node.values)
        return method_call(RUNTIME, "all_of" if isinstance(node.op, ast.And) else "any_of", first, *map(thunk, rest))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return method_call(RUNTIME, "negation", self._test(node.operand))
        return self._operate(node.op, node.operand) if self._is_users else self.generic_visit(node)

    def _operate(self, operator: ast.AST, *operands: ast.expr, prefix: str = "") -> ast.expr:
        name = ast.Constant(prefix + _OPERATORS[type(operator).__name__])
        return method_call(RUNTIME, "operate", name, *map(self.visit, operands))

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        return self._operate(node.op, node.left, node.right) if self._is_users else self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if not self._is_users or not isinstance(node.target, ast.Name):
            return self.generic_visit(node)
        return ast.Assign([node.target], self._operate(node.op, load(node.target.id), node.value, prefix="i"))

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if self._is_users:
            node.value = ast.copy_location(method_call(RUNTIME, "receiver", node.value), node.value)
        return node

    visit_Subscript = visit_Attribute

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1 and (self._is_users or isinstance(node.ops[0], ast.In | ast.NotIn)):
            name = ast.Constant(type(node.ops[0]).__name__)
            return method_call(RUNTIME, "compare", name, self.visit(node.left), self.visit(node.comparators[0]))
        if len(node.ops) == 1 or any(map(cannot_be_deferred, node.comparators)):
            return self.generic_visit(node)
        links = [
            ast.Tuple([ast.Constant(type(operator).__name__), thunk(self.visit(right))], ast.Load())
            for operator, right in zip(node.ops, node.comparators, strict=True)
        ]
        return method_call(RUNTIME, "compare_chain", self.visit(node.left), *links)


def _only_code(code: CodeType) -> CodeType:
    """The code of the one definition in `code`. Lambdas among its defaults would come first."""
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]


def _requalified(code: CodeType, old: str, new: str) -> CodeType:
    """Python's errors quote the qualified names of the functions inside it too."""
    constants = tuple(_requalified(c, old, new) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_consts=constants, co_qualname=code.co_qualname.replace(old, new, 1))


def rewritten_code(definition: Definition, original: CodeType, module_name: str) -> CodeType:
    """Its free variables are the original's and `RUNTIME`. It uses up the definition."""
    node: Any = definition
    if isinstance(node, ast.FunctionDef):
        node.decorator_list, node.name, node.type_params = [], "_ctm_function", []  # type: ignore[attr-defined,unused-ignore]
    node = _Rewriter(module_name).visit(node)
    # Inside a class of the same name, private attributes are mangled as they were.
    scopes = original.co_qualname.split(".")
    classes = [
        name for name, inner in itertools.pairwise(scopes) if "<locals>" not in (name, inner) and name.isidentifier()
    ]
    free = ", ".join((RUNTIME, *original.co_freevars))
    module: Any = ast.parse(f"class {classes[-1] if classes else '_'}:\n def factory({free}): pass")
    module.body[0].body[0].body = [node if isinstance(node, ast.FunctionDef) else ast.Expr(node)]
    try:
        flags = __future__.annotations.compiler_flag
        code = compile(located(module), original.co_filename, "exec", flags)
    except SyntaxError as error:  # rewritten, a loop takes three of the blocks that Python lets a function nest
        raise KernelError(
            f"`{original.co_name}` cannot be traced: {error.msg}",
            SourceLine(original.co_filename, error.lineno or original.co_firstlineno),
            "Move its innermost loops or branches into a helper.",
        ) from None
    code = _only_code(_only_code(_only_code(code)))
    return _requalified(code, code.co_qualname, original.co_qualname).replace(co_name=original.co_name)
