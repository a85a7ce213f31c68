"""Elementwise operators as formulas, in the argument names of ATen's schemas."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from pyro_devguide.capture.ir.tape import Window
from pyro_devguide.capture.loops.expressions import (
    REALS,
    SCALAR_FUNCTIONS,
    Expression,
    Formula,
    cast,
    copysign,
    equal,
    exp,
    expm1,
    function,
    is_infinite,
    is_nan,
    literal,
    log,
    log1p,
    maximum,
    minimum,
    sigmoid,
    sqrt,
    unequal,
    where,
)
from pyro_devguide.capture.loops.statements import CPU
from pyro_devguide.capture.loops.writer import Writer

NamedArguments = Mapping[str, Any]

_LONGEST_SCALAR_LOOP = 4096  # Past this, ATen's vector functions beat a call for each lane.
_SLOW = {name for name, cost in SCALAR_FUNCTIONS.items() if cost > 100} | {"polygamma"}


class Choice(NamedTuple):
    """Picks a formula by a call's arguments. None leaves that call to ATen."""

    of: Callable[[NamedArguments], Formula | None]


def _number(operand: Any) -> Any:
    """The one number that ``operand`` always holds, or None."""
    if not isinstance(operand, Window):
        return operand
    constant = operand.value.constant
    return None if constant is None or constant.numel() != 1 else constant.item()


def _named(name: str) -> Formula:
    return lambda self: function(name, self)


_POWERS: dict[Any, Formula] = {
    -2: lambda self: 1 / (self * self),
    -1: lambda self: 1 / self,
    -0.5: lambda self: 1 / sqrt(self),
    0: lambda self: literal(1, self.dtype),
    0.5: _named("sqrt"),
    1: lambda self: self,
    2: lambda self: self * self,
    3: lambda self: self * self * self,
}


def _power(a: NamedArguments) -> Formula:
    known = None if isinstance(a["exponent"], Window) else _POWERS.get(a["exponent"])
    return known or (lambda self, exponent: function("pow", self, exponent))


def _clamp(a: NamedArguments) -> Formula:
    if a.get("max") is None:
        return lambda self, min: maximum(self, min)
    if a.get("min") is None:
        return lambda self, max: minimum(self, max)
    return lambda self, min, max: minimum(maximum(self, min), max)


def _by_positive_number(formula: Formula) -> Choice:
    """Another divisor could trap, where ATen raises an error."""
    return Choice(lambda a: formula if (_number(a["other"]) or 0) > 0 else None)


def _remainder(a: NamedArguments) -> Formula | None:
    def general(self: Expression, other: Expression) -> Expression:
        rest = function("fmod", self, other)
        return where(unequal(rest, 0) & ((rest < 0) ^ (other < 0)), rest + other, rest)

    return (lambda self: self - function("floor", self)) if _number(a["other"]) == 1 else general


def _sign(self: Expression) -> Expression:
    return cast(self > 0, self.dtype) - cast(self < 0, self.dtype)


def _tanh(self: Expression) -> Expression:
    less_one = expm1(-2 * abs(self))
    return copysign(less_one / (less_one + 2), self)


def _lerp(self: Expression, end: Expression, weight: Expression) -> Expression:
    is_near = abs(weight) < 0.5
    return where(is_near, self, end) + where(is_near, weight, weight - 1) * (end - self)


def _logaddexp(self: Expression, other: Expression) -> Expression:
    result = maximum(self, other) + log1p(exp(-abs(self - other)))
    return where(equal(self, other) & is_infinite(self), self, result)


def _times(x: Expression, y: Expression, logarithm: Expression) -> Expression:
    return where(equal(x, 0) & ~is_nan(y), 0, x * logarithm)


def _softplus(self: Expression, beta: Expression, threshold: Expression) -> Expression:
    x = self * beta
    return where(x > threshold, self, (where(x < 0, 0, x) + log1p(exp(-abs(x)))) / beta)


_ANY_TYPE: dict[str, Formula | Choice] = {
    "add": lambda self, other, alpha: self + alpha * other,
    "sub": lambda self, other, alpha: self - alpha * other,
    "rsub": lambda self, other, alpha: other - alpha * self,
    "mul": lambda self, other: self * other,
    "neg": lambda self: -self,
    "addcmul": lambda self, value, tensor1, tensor2: self + value * tensor1 * tensor2,
    "where": lambda condition, self, other: where(condition, self, other),
    "masked_fill": lambda mask, value, self: where(mask, value, self),
    "maximum": lambda self, other: maximum(self, other),
    "minimum": lambda self, other: minimum(self, other),
    **dict.fromkeys(["clamp", "clamp_min", "clamp_max"], Choice(_clamp)),
    "relu": lambda self: where(self < 0, 0, self),
    "abs": lambda self: abs(self),
    "sign": _sign,
    "sgn": _sign,
}
_INTEGER: dict[str, Formula | Choice] = _ANY_TYPE | {
    "bitwise_and": lambda self, other: self & other,
    "bitwise_or": lambda self, other: self | other,
    "bitwise_xor": lambda self, other: self ^ other,
    "bitwise_not": lambda self: ~self,
    "remainder": _by_positive_number(
        lambda self, other: self % other + where(self % other < 0, other, 0)
    ),
    "floor_divide": _by_positive_number(lambda self, other: self / other - (self % other < 0)),
}
_BOOLEAN = _INTEGER | {
    f"logical_{n}": _INTEGER[f"bitwise_{n}"] for n in ("not", "and", "or", "xor")
}
_REAL: dict[str, Formula | Choice] = _ANY_TYPE | {
    **{
        name: _named(name)
        for name in (
            *("sqrt", "exp", "expm1", "log", "log1p", "lgamma", "digamma", "erf", "erfc"),
            *("floor", "ceil", "trunc", "sin", "cos", "tan", "asin", "acos", "atan"),
            *("sinh", "cosh", "asinh", "acosh"),
        )
    },
    "tanh": _tanh,
    "atanh": lambda self: copysign(log1p(2 * abs(self) / (1 - abs(self))) / 2, self),
    "sigmoid": lambda self: sigmoid(self),
    "div": Choice(lambda a: None if a.get("rounding_mode") else lambda self, other: self / other),
    "addcdiv": lambda self, value, tensor1, tensor2: self + value * tensor1 / tensor2,
    "reciprocal": _POWERS[-1],
    "rsqrt": _POWERS[-0.5],
    "pow": Choice(_power),
    "round": Choice(lambda a: None if a.get("decimals") else _named("rint")),
    "remainder": Choice(_remainder),
    "fmod": lambda self, other: function("fmod", self, other),
    "atan2": lambda self, other: function("atan2", self, other),
    "polygamma": Choice(lambda a: _named("trigamma") if a["n"] == 1 else None),
    "lerp": _lerp,
    "xlogy": lambda self, other: _times(self, other, log(other)),
    "special_xlog1py": lambda self, other: _times(self, other, log1p(other)),
    "logaddexp": _logaddexp,
    "logit": Choice(lambda a: (lambda self: log(self / (1 - self))) if a["eps"] is None else None),
    "softplus": _softplus,
    "softplus_backward": lambda grad_output, self, beta, threshold: (
        grad_output * where(self * beta > threshold, 1, sigmoid(self * beta))
    ),
    "sigmoid_backward": lambda grad_output, output: grad_output * (1 - output) * output,
    "tanh_backward": lambda grad_output, output: grad_output * (1 - output * output),
    "log_sigmoid_backward": lambda grad_output, self: (
        grad_output * where(self < 0, 1, exp(-abs(self))) / (1 + exp(-abs(self)))
    ),
    "threshold_backward": lambda grad_output, self, threshold: where(
        self <= threshold, 0, grad_output
    ),
    "leaky_relu": lambda self, negative_slope: where(self > 0, self, self * negative_slope),
    "leaky_relu_backward": lambda grad_output, self, negative_slope: where(
        self > 0, grad_output, grad_output * negative_slope
    ),
    "silu": lambda self: self * sigmoid(self),
    "silu_backward": lambda grad_output, self: (
        grad_output * (sigmoid(self) * (1 + self * (1 - sigmoid(self))))
    ),
}
_TESTS: dict[str, Formula] = {
    "eq": lambda self, other: equal(self, other),
    "ne": lambda self, other: unequal(self, other),
    "lt": lambda self, other: self < other,
    "le": lambda self, other: self <= other,
    "gt": lambda self, other: self > other,
    "ge": lambda self, other: self >= other,
    "isnan": lambda self: is_nan(self),
    "isinf": lambda self: is_infinite(self),
}
NAMES = {*_REAL, *_BOOLEAN, *_TESTS}


def lower(out: Writer, op: Any, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Window | None:
    """The result of a call that returns ``dtype``; None if ATen should make it."""
    name, (names, defaults) = op._opname, _signature(op)
    arguments = defaults | dict(zip(names, args, strict=False)) | kwargs
    result, formula = dtype, _formulas(dtype).get(name)
    if name in _TESTS:
        result, formula = torch.bool, _TESTS[name]
        dtype = torch.result_type(*map(_stand_in, (args[0], args[-1])))
    if isinstance(formula, Choice):
        formula = formula.of(arguments)
    if formula is None:
        return None
    code = formula.__code__
    operands = {key: arguments[key] for key in code.co_varnames[: code.co_argcount]}
    sizes = (x.size for x in operands.values() if isinstance(x, Window))
    if name in _SLOW and max(sizes) > _LONGEST_SCALAR_LOOP:
        return None
    window = out.map(formula, dtype, result, **operands)
    limits: Any = arguments.get("min"), arguments.get("max")
    if name == "clamp" and all(type(limit) is int for limit in limits):
        out.bounds[window.value] = min(limits), limits[1]
    return window


def _formulas(dtype: torch.dtype) -> dict[str, Formula | Choice]:
    return _REAL if dtype in REALS else _BOOLEAN if dtype is torch.bool else _INTEGER


def _stand_in(operand: Any) -> Any:
    """Something that takes the same part in type promotion."""
    if not isinstance(operand, Window):
        return operand
    return torch.empty((0,) * bool(operand.shape), dtype=operand.value.dtype, device=CPU)


@cache
def _signature(op: Any) -> tuple[list[str], dict[str, Any]]:
    arguments = op._schema.arguments
    return [a.name for a in arguments], {a.name: a.default_value for a in arguments}
