"""Rules out a partial configuration by interval arithmetic, as `X * Y * Z <= 64` does every one with X above 64."""

import ast
import itertools
import math
from collections.abc import Mapping

from arenad.tuning.expressions.scalars import OPERATORS

Span = tuple[float, float]


def may_hold(node: ast.expr, spans: Mapping[str, Span]) -> bool:
    """False only if it is false for all values in the spans. A name that is not a number has none."""
    match node:
        case ast.BoolOp(joint, parts):
            return (any if isinstance(joint, ast.Or) else all)(may_hold(part, spans) for part in parts)
        case ast.Compare(first, ops, others):
            sides = [_span(side, spans) for side in (first, *others)]
            return all(_may_compare(op, a, b) for op, a, b in zip(ops, sides, sides[1:], strict=False) if a and b)
    return True


def _may_compare(op: ast.cmpop, a: Span, b: Span) -> bool:
    match op:
        case ast.Lt():
            return a[0] < b[1]
        case ast.LtE():
            return a[0] <= b[1]
        case ast.Gt():
            return a[1] > b[0]
        case ast.GtE():
            return a[1] >= b[0]
        case ast.Eq():
            return a[0] <= b[1] and b[0] <= a[1]
    return True


def _span(node: ast.expr, spans: Mapping[str, Span]) -> Span | None:
    match node:
        case ast.Constant(int() | float() as value):
            return value, value
        case ast.Name(name):
            return spans.get(name)
        case ast.UnaryOp(ast.USub(), operand) if inner := _span(operand, spans):
            return -inner[1], -inner[0]
        case ast.BinOp(left, op, right) if (a := _span(left, spans)) and (b := _span(right, spans)):
            if isinstance(op, ast.Mod) and b[0] > 0:
                return 0, b[1]
            # These are monotonic in each operand, so their extremes are at the corners.
            if isinstance(op, ast.Add | ast.Sub | ast.Mult) or (isinstance(op, ast.Div | ast.FloorDiv) and b[0] > 0):
                corners = list(itertools.starmap(OPERATORS[type(op)], itertools.product(a, b)))
                if all(abs(corner) < math.ldexp(1, 256) for corner in corners):
                    return min(corners), max(corners)
    return None
