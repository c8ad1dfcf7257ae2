"""Works out arithmetic and literals from their syntax tree. None of it is run."""

import ast
import contextlib
import operator
from collections.abc import Callable, Mapping
from typing import Any

_LARGEST = 2**63
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def size_of(expression: str, axes: Mapping[str, int]) -> int:
    """Raises ValueError."""
    try:
        size = _number(ast.parse(expression.strip(), mode="eval").body, axes)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"{expression!r:.80} is not an arithmetic expression") from None
    if size != int(size):
        raise ValueError(f"{expression} comes to {size:g}, which is not a whole number")
    return int(size)


def constants(tree: ast.Module) -> dict[str, Any]:
    """The names that a module sets to literals, or to arithmetic on earlier ones."""
    known: dict[str, Any] = {}
    for node in tree.body:
        if (found := assignment(node)) is not None:
            with contextlib.suppress(ValueError, TypeError):
                known[found[0]] = _value(found[1], known)
    return known


def assignment(node: ast.stmt) -> tuple[str, ast.expr] | None:
    match node:
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            return name, value
        case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
            return name, value
    return None


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.Name(id=name) if name in names:
            return names[name]
        case ast.Name(id=name):
            raise ValueError(f"{name} is not defined before it")
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item, names) for item in items]
        case ast.Dict(keys=keys, values=values) if all(keys):
            pairs = zip(filter(None, keys), values, strict=True)
            return {_value(key, names): _value(item, names) for key, item in pairs}
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=pairs_) if all(pair.arg for pair in pairs_):
            return {pair.arg: _value(pair.value, names) for pair in pairs_}
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _apply(op, _number(operand, names))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _apply(op, _number(left, names), _number(right, names))
    raise ValueError(f"only names, numbers and + - * / // % ** are allowed, not {ast.unparse(node):.80}")


def _number(node: ast.expr, names: Mapping[str, Any]) -> float:
    value = _value(node, names)
    if not isinstance(value, int | float) or not abs(value) < _LARGEST:
        raise ValueError(f"{ast.unparse(node):.80} is not a number that a size could be")
    return value


def _apply(op: ast.AST, *operands: float) -> float:
    if isinstance(op, ast.Pow) and abs(operands[1]) > 63:
        raise ValueError(f"a power of {operands[1]} is too large")
    try:
        return _OPERATORS[type(op)](*operands)
    except ArithmeticError as error:
        raise ValueError(str(error)) from None
