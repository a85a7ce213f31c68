"""Typed scalar expressions, written as Python arithmetic. Equal ones are one object."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

REALS = (torch.float32, torch.float64)
VECTOR_TYPES = (*REALS, torch.int32, torch.int64, torch.bool)

VECTOR_FUNCTIONS = {
    "sqrt": 4,
    "exp": 12,
    "expm1": 14,
    "log": 14,
    "log1p": 18,
    "sin": 14,
    "cos": 14,
    "pow": 28,
    "lgamma": 40,
    "digamma": 32,
}
"""Those of ``maths.h``, each with its cost in plain operations."""
SLOW_FUNCTIONS = VECTOR_FUNCTIONS.keys() - {"sqrt"}
SCALAR_FUNCTIONS = {
    **dict.fromkeys(["floor", "ceil", "trunc", "rint"], 8),
    **dict.fromkeys(["erf", "erfc", "tan", "asin", "acos", "atan", "atan2", "fmod"], 160),
    **dict.fromkeys(["sinh", "cosh", "asinh", "acosh", "trigamma"], 160),
}
"""Those that are called for each lane of a vector."""
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")

_COSTS = {"operand": 0, "literal": 0, "/": 4, "gather": 8} | VECTOR_FUNCTIONS | SCALAR_FUNCTIONS


class Expression:
    """A typed formula for one element.

    ``op`` on ``args``: expressions, or else an operand's name or a literal's value.

    Attributes:
        cost: About how many plain operations it takes.
        width: The bytes of its widest number.
        has_vector_form: Whether C's vector types can compute it.
        is_slow: Whether it has one of `SLOW_FUNCTIONS`.
    """

    __slots__ = "args", "cost", "dtype", "has_vector_form", "is_slow", "op", "width"

    def __init__(self, op: str, dtype: torch.dtype, args: tuple[Any, ...]) -> None:
        self.op, self.dtype, self.args = op, dtype, args
        parts = [each for each in args if isinstance(each, Expression)]
        self.cost: int = _COSTS.get(op, 1) + sum(each.cost for each in parts)
        self.width: int = max([dtype.itemsize, *(each.width for each in parts)])
        self.is_slow: bool = op in SLOW_FUNCTIONS or any(each.is_slow for each in parts)
        divides_integers = op in ("/", "%") and dtype not in REALS
        self.has_vector_form: bool = (dtype in VECTOR_TYPES and not divides_integers) and all(
            each.has_vector_form for each in parts
        )

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args))})"

    def __add__(self, other: Term) -> Expression:
        return _binary("+", self, other)

    def __sub__(self, other: Term) -> Expression:
        return _binary("-", self, other)

    def __rsub__(self, other: Term) -> Expression:
        return _binary("-", other, self)

    def __mul__(self, other: Term) -> Expression:
        if _is_literal(other, 1) or _is_literal(self, 1):
            return self if _is_literal(other, 1) else _like(other, self)
        return _binary("*", self, other)

    def __truediv__(self, other: Term) -> Expression:
        """Integers are truncated, as in C."""
        return self if _is_literal(other, 1) else _binary("/", self, other)

    def __rtruediv__(self, other: Term) -> Expression:
        return _binary("/", other, self)

    def __mod__(self, other: Term) -> Expression:
        return _binary("%", self, other)

    def __and__(self, other: Term) -> Expression:
        return _binary("&", self, other)

    def __or__(self, other: Term) -> Expression:
        return _binary("|", self, other)

    def __xor__(self, other: Term) -> Expression:
        return _binary("^", self, other)

    def __lt__(self, other: Term) -> Expression:
        return _binary("<", self, other)

    def __le__(self, other: Term) -> Expression:
        return _binary("<=", self, other)

    def __gt__(self, other: Term) -> Expression:
        return _binary(">", self, other)

    def __ge__(self, other: Term) -> Expression:
        return _binary(">=", self, other)

    def __neg__(self) -> Expression:
        return node("negative", self.dtype, self)

    def __invert__(self) -> Expression:
        return node("not", self.dtype, self)

    def __abs__(self) -> Expression:
        return (
            node("abs", self.dtype, self) if self.dtype in REALS else where(self < 0, -self, self)
        )

    __radd__, __rmul__ = __add__, __mul__


Term = Expression | float
Formula = Callable[..., Expression]
"""It takes its operands by name."""

_nodes: dict[tuple, Expression] = {}


def node(op: str, dtype: torch.dtype, *args: Any) -> Expression:
    key = op, dtype, repr(args) if op == "literal" else args  # repr tells 0.0 from -0.0.
    return _nodes.get(key) or _nodes.setdefault(key, Expression(op, dtype, args))


def literal(number: float, dtype: torch.dtype) -> Expression:
    return node("literal", dtype, float(number) if dtype in REALS else int(number))


def cast(x: Expression, dtype: torch.dtype) -> Expression:
    if x.dtype is dtype:
        return x
    if dtype is torch.bool:
        return unequal(x, 0)
    return where(x, literal(1, dtype), 0) if x.dtype is torch.bool else node("cast", dtype, x)


def where(condition: Expression, chosen: Term, other: Term) -> Expression:
    chosen, other = _alike(chosen, other)
    return node("where", chosen.dtype, cast(condition, torch.bool), chosen, other)


def function(name: str, x: Expression, *others: Term) -> Expression:
    return node(name, x.dtype, x, *(_like(each, x) for each in others))


def _binary(op: str, first: Term, second: Term) -> Expression:
    first, second = _alike(first, second)
    if first.dtype is torch.bool and op not in "&|^":
        result = _binary(op, cast(first, torch.int32), cast(second, torch.int32))
        return cast(result, torch.bool)
    return node(op, torch.bool if op in COMPARISONS else first.dtype, first, second)


def _alike(first: Term, second: Term) -> tuple[Expression, Expression]:
    model: Any = first if isinstance(first, Expression) else second
    return _like(first, model), _like(second, model)


def _like(term: Term, model: Expression) -> Expression:
    return cast(term, model.dtype) if isinstance(term, Expression) else literal(term, model.dtype)


def _is_literal(term: Term, number: float) -> bool:
    if isinstance(term, Expression):
        return term.op == "literal" and term.args[0] == number
    return term == number


equal, unequal = partial(_binary, "=="), partial(_binary, "!=")
exp, expm1, log, log1p, sqrt, copysign = (
    partial(function, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "copysign")
)


def is_nan(x: Expression) -> Expression:
    return unequal(x, x)


def is_infinite(x: Expression) -> Expression:
    return equal(abs(x), math.inf) if x.dtype in REALS else is_nan(x)


def maximum(first: Expression, second: Term) -> Expression:
    """Like `minimum`, it passes a NaN on."""
    return where((first > second) | is_nan(first), first, second)


def minimum(first: Expression, second: Term) -> Expression:
    return where((first < second) | is_nan(first), first, second)


def sigmoid(x: Expression) -> Expression:
    small = exp(-abs(x))  # As in `log_sigmoid`, so that a kernel computes it once.
    return where(x < 0, small, 1) / (1 + small)


def log_sigmoid(x: Expression) -> Expression:
    return where(x < 0, x, 0) - log1p(exp(-abs(x)))
