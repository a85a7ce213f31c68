"""Elementwise operators as C expressions, in the argument names of ATen's schemas.

Functions that begin with ``dg_`` are in ``functions.h``.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

from pyro_devguide.capture.ir.tape import Window
from pyro_devguide.capture.loops.statements import CPU, REALS, Writer

Arguments = Mapping[str, Any]
Formula = str | Callable[[Arguments], str | None]  # None leaves this call to ATen.

SCALAR_ONLY = re.compile(r"\b(erfc?|tan|a?sinh|a?cosh|asin|acos|atan2?|fmod|dg_remainder|dg_trig)")
"""Functions with no vector form. ATen's own are faster on long arrays."""
_LONGEST_SCALAR_LOOP = 4096

_POWERS: dict[Any, str] = {
    -2: "1 / ({self} * {self})",
    -1: "1 / {self}",
    -0.5: "1 / sqrt$({self})",
    0: "((void){self}, 1)",
    0.5: "sqrt$({self})",
    1: "{self}",
    2: "{self} * {self}",
    3: "{self} * {self} * {self}",
}


def _number(operand: Any) -> Any:
    """The one number that ``operand`` always holds, or None."""
    if not isinstance(operand, Window):
        return operand
    constant = operand.value.constant
    return None if constant is None or constant.numel() != 1 else constant.item()


def _power(a: Arguments) -> str:
    exponent = a["exponent"]
    return _POWERS.get(
        None if isinstance(exponent, Window) else exponent, "pow$({self}, {exponent})"
    )


def _clamp(a: Arguments) -> str:
    low = "{self}" if a.get("min") is None else "DG_MAX({self}, {min})"
    return low if a.get("max") is None else f"DG_MIN({low}, {{max}})"


def _by_positive_number(formula: str) -> Formula:
    """Another divisor could trap, where ATen raises an error."""
    return lambda a: formula if (_number(a["other"]) or 0) > 0 else None


_ANY_TYPE: dict[str, Formula] = {
    "add": lambda a: "{self} + {other}" if a["alpha"] == 1 else "{self} + {alpha} * {other}",
    "sub": lambda a: "{self} - {other}" if a["alpha"] == 1 else "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "{self} * {other}",
    "neg": "-{self}",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "where": "{condition} ? {self} : {other}",
    "masked_fill": "{mask} ? {value} : {self}",
    "maximum": "DG_MAX({self}, {other})",
    "minimum": "DG_MIN({self}, {other})",
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": _clamp,
    "relu": "{self} < 0 ? 0 : {self}",
    "sign": "({self} > 0) - ({self} < 0)",
    "sgn": "({self} > 0) - ({self} < 0)",
}
_INTEGER: dict[str, Formula] = _ANY_TYPE | {
    "abs": "{self} < 0 ? -{self} : {self}",
    "bitwise_and": "{self} & {other}",
    "bitwise_or": "{self} | {other}",
    "bitwise_xor": "{self} ^ {other}",
    "bitwise_not": "~{self}",
    "remainder": _by_positive_number("{self} % {other} + ({self} % {other} < 0 ? {other} : 0)"),
    "floor_divide": _by_positive_number("{self} / {other} - ({self} % {other} < 0)"),
}
_BOOLEAN: dict[str, Formula] = _INTEGER | {
    "bitwise_not": "!{self}",
    "logical_not": "!{self}",
    "logical_and": "{self} & {other}",
    "logical_or": "{self} | {other}",
    "logical_xor": "{self} ^ {other}",
}
_REAL: dict[str, Formula] = _ANY_TYPE | {
    **{
        name: f"{name}$({{self}})"
        for name in (
            *("sqrt", "exp", "log", "floor", "ceil", "trunc", "erf", "erfc"),
            *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh"),
        )
    },
    **{
        name: f"dg_{name}$({{self}})"
        for name in ("log1p", "expm1", "tanh", "atanh", "sigmoid", "lgamma", "digamma")
    },
    "div": lambda a: None if a.get("rounding_mode") else "{self} / {other}",
    "addcdiv": "{self} + {value} * {tensor1} / {tensor2}",
    "reciprocal": "1 / {self}",
    "rsqrt": "1 / sqrt$({self})",
    "pow": _power,
    "abs": "fabs$({self})",
    "round": lambda a: None if a.get("decimals") else "rint$({self})",
    "remainder": lambda a: (
        "{self} - floor$({self})" if _number(a["other"]) == 1 else "dg_remainder$({self}, {other})"
    ),
    "fmod": "fmod$({self}, {other})",
    "atan2": "atan2$({self}, {other})",
    "polygamma": lambda a: "dg_trigamma$({self})" if a["n"] == 1 else None,
    "lerp": "dg_lerp$({self}, {end}, {weight})",
    "xlogy": "dg_times_log$({self}, {other}, log$({other}))",
    "special_xlog1py": "dg_times_log$({self}, {other}, dg_log1p$({other}))",
    "logaddexp": "dg_logaddexp$({self}, {other})",
    "logit": lambda a: "log$({self} / (1 - {self}))" if a["eps"] is None else None,
    "softplus": "dg_softplus$({self}, {beta}, {threshold})",
    "softplus_backward": "{grad_output} * dg_softplus_slope$({self} * {beta}, {threshold})",
    "sigmoid_backward": "{grad_output} * (1 - {output}) * {output}",
    "tanh_backward": "{grad_output} * (1 - {output} * {output})",
    "log_sigmoid_backward": "{grad_output} * dg_sigmoid$(-{self})",
    "threshold_backward": "{self} <= {threshold} ? 0 : {grad_output}",
    "leaky_relu": "{self} > 0 ? {self} : {self} * {negative_slope}",
    "leaky_relu_backward": "{self} > 0 ? {grad_output} : {grad_output} * {negative_slope}",
    "silu": "{self} * dg_sigmoid$({self})",
    "silu_backward": "{grad_output} * dg_silu_slope$({self})",
}
_TESTS = {
    "eq": "{self} == {other}",
    "ne": "{self} != {other}",
    "lt": "{self} < {other}",
    "le": "{self} <= {other}",
    "gt": "{self} > {other}",
    "ge": "{self} >= {other}",
    "isnan": "{self} != {self}",
    "isinf": "({self} == DG_INF) | ({self} == -DG_INF)",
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
    if callable(formula):
        formula = formula(arguments)
    if formula is None:
        return None
    operands = {key: arguments[key] for key in _operand_names(formula)}
    sizes = (x.size for x in operands.values() if isinstance(x, Window))
    if "$" in formula and SCALAR_ONLY.search(formula) and max(sizes) > _LONGEST_SCALAR_LOOP:
        return None
    window = out.map(formula, dtype, result, **operands)
    limits: Any = arguments.get("min"), arguments.get("max")
    if name == "clamp" and all(type(limit) is int for limit in limits):
        out.bounds[window.value] = min(limits), limits[1]
    return window


def _formulas(dtype: torch.dtype) -> dict[str, Formula]:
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


@cache
def _operand_names(formula: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"{(\w+)}", formula)))
