"""Rewrites the conditions and loops of a file, so that they go through the harness. Lines keep their numbers.

    if step % 100 == 0:        becomes    if __harness__.divide("train.py:7:3", ..., step, 100) == 0:
    while step < total:                   while __harness__.compare("train.py:5:6", ..., step, total):
    for epoch in range(30):               for epoch in __harness__.loop("train.py:4:0", range(30)):

Arithmetic stays as it is, such as the index of a ring buffer, and so does a test that picks a formula, such as
`if step < warmup: return lr * step / warmup`.
"""

import ast
import re
from collections.abc import Iterator
from types import CodeType

from harness.instruments.counters import Form

HANDLER = "__harness__"

_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
_DIVISIONS = {ast.Mod: "mod", ast.FloorDiv: "floordiv"}
_COMPILERS = re.compile(r"jit|script|compile|kernel|vectorize")  # their decorators read a function's bytecode
_LEAVING = re.compile(r"(\w+\.)*_?(exit|quit)")


def compile_rewritten(source: bytes, path: str, shown_as: str) -> CodeType:
    tree = _Rewriter(shown_as).visit(ast.parse(source, path))
    code: CodeType = compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)
    return code


class _Rewriter(ast.NodeTransformer):
    def __init__(self, file: str) -> None:
        self._file = file
        self._forms: dict[ast.AST, Form] = {}

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        is_compiled = any(_COMPILERS.search(ast.unparse(one).partition("(")[0]) for one in node.decorator_list)
        return node if is_compiled or node.name == "forward" else self.generic_visit(node)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        self._mark(node.test, "limit")
        return self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.AST:
        self._mark(node.test, "limit" if any(map(_may_end_training, node.body)) else None)
        for test in _conditions(node.test):
            if isinstance(test, ast.Compare) and _is_moved_on(test, node.body):
                self._forms[test] = "threshold"
        if isinstance(node.test, ast.BoolOp):
            self._mark_guards(node.test)
        return self.generic_visit(node)

    def visit_Return(self, node: ast.Return | ast.Assign) -> ast.AST:
        if isinstance(node.value, ast.Compare | ast.BoolOp):
            self._mark(node.value, "limit")
        return self.generic_visit(node)

    visit_Assign = visit_Return

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        node.iter = self._call("loop", node.iter, [], node.iter)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self._mark(node, None)
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        left, right, name = node.left, node.comparators[0], _COMPARISONS.get(type(node.ops[0]))
        if len(node.ops) > 1 or name is None:
            return self.generic_visit(node)
        for one, other in ((left, right), (right, left)):
            if _is_division(one):
                is_zero = isinstance(other, ast.Constant) and other.value == 0 and name in ("eq", "ne")
                self._forms[one] = "multiple" if is_zero and _is_modulo(one) else "remainder"
                self._forms.pop(node, None)
        self.generic_visit(node)
        form = self._forms.get(node)
        return self._call("compare", node, [form, name], node.left, node.comparators[0]) if form else node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if not (form := self._forms.get(node)):
            return self.generic_visit(node)
        facts = [form, _DIVISIONS[type(node.op)], ast.unparse(node.left)]
        self.generic_visit(node)
        return self._call("divide", node, facts, node.left, node.right)

    def _mark(self, test: ast.expr, of_comparisons: Form | None) -> None:
        for one in _conditions(test):
            if _is_modulo(one):
                self._forms[one] = "multiple"
            elif isinstance(one, ast.Compare) and of_comparisons:
                self._forms[one] = of_comparisons

    def _mark_guards(self, test: ast.BoolOp) -> None:
        """Puts `step > start` behind a `step % every == 0` beside it, so that the interval is seen from the start."""
        parts = test.values
        for inner in (one for one in parts if isinstance(one, ast.BoolOp)):
            self._mark_guards(inner)
        for index in range(len(parts) - 1) if isinstance(test.op, ast.And) else ():
            for guard, other in ((parts[index], parts[index + 1]), (parts[index + 1], parts[index])):
                if _is_guard_of(guard, other):
                    parts[index : index + 2], self._forms[guard] = [other, guard], "guard"

    def _call(self, method: str, node: ast.expr, facts: list[str], *operands: ast.expr) -> ast.expr:
        constants = map(ast.Constant, [f"{self._file}:{node.lineno}:{node.col_offset}", *facts])
        function = ast.Attribute(ast.Name(HANDLER, ast.Load()), method, ast.Load())
        call = ast.copy_location(ast.Call(function, [*constants, *operands], []), node)
        call.end_lineno, call.end_col_offset = (
            node.lineno,
            node.col_offset,
        )  # Python puts a method call on its last line
        return call


def _conditions(test: ast.expr) -> Iterator[ast.expr]:
    """Yields the parts of a test that `and`, `or` and `not` join."""
    if isinstance(test, ast.BoolOp):
        for value in test.values:
            yield from _conditions(value)
    elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _conditions(test.operand)
    else:
        yield test


def _is_division(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and type(node.op) in _DIVISIONS and not isinstance(node.left, ast.Constant)


def _is_modulo(node: ast.expr) -> bool:
    return _is_division(node) and isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)


def _is_guard_of(guard: ast.expr, other: ast.expr) -> bool:
    if not (isinstance(guard, ast.Compare) and len(guard.ops) == 1 and isinstance(guard.ops[0], ast.Gt | ast.GtE)):
        return False
    nodes = list(ast.walk(other))
    dividends = (node.left for node in nodes if isinstance(node, ast.BinOp) and _is_modulo(node))
    names = {ast.unparse(part) for one in dividends for part in ast.walk(one) if isinstance(part, ast.expr)}
    is_from_start = isinstance(guard.comparators[0], ast.Constant) and guard.comparators[0].value in (0, 1)
    return (
        ast.unparse(guard.left) in names and not is_from_start and not any(isinstance(node, ast.Call) for node in nodes)
    )


def _may_end_training(statement: ast.stmt) -> bool:
    """Whether it leaves a loop or the program, or sets or returns a flag, as in `control.should_stop = True`."""
    match statement:
        case ast.Break() | ast.Return(value=None) | ast.Raise(exc=ast.Name(id="StopIteration")):
            return True
        case ast.Return(value=ast.Constant(value=bool())) | ast.Assign(value=ast.Constant(value=bool())):
            return True
        case ast.Expr(value=ast.Call(func=function)):
            return bool(_LEAVING.fullmatch(ast.unparse(function)))
    return False


def _is_moved_on(test: ast.Compare, body: list[ast.stmt]) -> bool:
    """Whether the body sets up the next time that the test holds.

    Examples are `next_save += every` after `tokens >= next_save`, `last = step` after `step - last >= every`, and
    `since = 0` after `since >= every`. A position that is compared with a length only wraps around in its data.
    """
    left, right = test.left, test.comparators[0]
    if isinstance(right, ast.Call) or isinstance(test.ops[0], ast.Eq | ast.NotEq):
        return False
    parts = {ast.unparse(one) for one in (right, left.right if isinstance(left, ast.BinOp) else left)}
    changes = (
        node for statement in body for node in ast.walk(statement) if isinstance(node, ast.Assign | ast.AugAssign)
    )
    targets = (target for one in changes for target in (one.targets if isinstance(one, ast.Assign) else [one.target]))
    return any(ast.unparse(target) in parts for target in targets)
