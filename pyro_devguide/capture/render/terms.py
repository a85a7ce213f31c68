"""Prints single operations, on numbers or on vectors of them.

A vector of flags has all bits set where it is true, and lanes as wide as the kernel's widest.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from pyro_devguide.capture.loops.expressions import (
    COMPARISONS,
    REALS,
    SCALAR_FUNCTIONS,
    VECTOR_FUNCTIONS,
    Expression,
)
from pyro_devguide.capture.loops.statements import Combine

C_TYPES = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "u8",
}
_OURS = ("digamma", "trigamma")  # The C library has the others for single numbers.
_BUILT_IN = {"abs": "fabs", "copysign": "copysign"}


class Dialect(NamedTuple):
    """C for one number at a time, or for vectors with so many ``lanes`` of ``width`` bytes."""

    lanes: int = 1
    width: int = 0
    is_hot: bool = False

    def type(self, dtype: torch.dtype) -> str:
        if self.lanes == 1:
            return "int" if dtype is torch.bool else C_TYPES[dtype]
        return (
            self._integers(self.width) if dtype is torch.bool else f"{C_TYPES[dtype]}x{self.lanes}"
        )

    def spread(self, number: str, dtype: torch.dtype) -> str:
        """One number in every lane."""
        if self.lanes == 1:
            return number
        if dtype is torch.bool:
            return f"(({self.type(dtype)}){{}} - (i{8 * self.width})({number}))"
        return f"(({C_TYPES[dtype]})({number}) - ({self.type(dtype)}){{}})"

    def literal(self, number: float, dtype: torch.dtype) -> str:
        text = (
            repr(number)
            if math.isfinite(number)
            else "-" * (number < 0) + f"DG_{abs(number)!r}".upper()
        )
        return self.spread(text, dtype) if self.lanes > 1 else f"(({self.type(dtype)}){text})"

    def assembled(self, numbers: Sequence[str], dtype: torch.dtype) -> str:
        """A vector with one of ``numbers`` in each lane."""
        if self.lanes == 1:
            return numbers[0]
        return f"({'-' * (dtype is torch.bool)}({self.type(dtype)}){{{', '.join(numbers)}}})"

    def load(self, address: str, dtype: torch.dtype) -> str:
        """A vector of adjoining elements."""
        if dtype is torch.bool:
            return f"dg_flags_f{8 * self.width}x{self.lanes}({address})"
        return f"*({self.type(dtype)}u *)({address})"

    def lane(self, vector: str, lane: int | str, dtype: torch.dtype) -> str:
        return vector if self.lanes == 1 else f"{'-' * (dtype is torch.bool)}{vector}[{lane}]"

    def where(self, flags: str, chosen: str, other: str, dtype: torch.dtype) -> str:
        if self.lanes == 1:
            return f"({flags} ? {chosen} : {other})"
        size = self.width if dtype is torch.bool else dtype.itemsize
        flags = self._resized(flags, self.width, size)
        return f"DG_WHERE({self.type(dtype)}, {self._integers(size)}, {flags}, {chosen}, {other})"

    def compare(self, op: str, first: str, second: str, dtype: torch.dtype) -> str:
        if self.lanes == 1:
            return f"({first} {op} {second})"
        flags = f"({self._integers(dtype.itemsize)})({first} {op} {second})"
        return self._resized(flags, dtype.itemsize, self.width)

    def combined(self, combine: Combine, total: str, term: str, dtype: torch.dtype) -> str:
        """Like C's own comparisons, the largest and the least pass over a NaN."""
        if combine not in ("max", "min"):
            return f"({total} {combine} {term})"
        is_better = self.compare(">" if combine == "max" else "<", term, total, dtype)
        return self.where(is_better, term, total, dtype)

    def identity(self, combine: Combine, dtype: torch.dtype) -> str:
        if combine not in ("max", "min"):
            return self.literal(int(combine in "*&"), dtype)
        if dtype in REALS:
            return self.literal(-math.inf if combine == "max" else math.inf, dtype)
        limits = torch.iinfo(dtype)
        return self.spread(
            f"({limits.min + 1} - 1)" if combine == "max" else str(limits.max), dtype
        )

    def operation(self, expression: Expression, args: Sequence[str]) -> str:
        op, dtype = expression.op, expression.dtype
        if op in COMPARISONS:
            return self.compare(op, args[0], args[1], expression.args[0].dtype)
        if op == "where":
            return self.where(args[0], args[1], args[2], dtype)
        if op == "cast":
            convert = "({1}){0}" if self.lanes == 1 else "__builtin_convertvector({0}, {1})"
            return convert.format(args[0], self.type(dtype))
        if op == "negative":
            return f"-{args[0]}"
        if op == "not":
            return f"{'!' if dtype is torch.bool and self.lanes == 1 else '~'}{args[0]}"
        if op in VECTOR_FUNCTIONS or op in SCALAR_FUNCTIONS or op in _BUILT_IN:
            return self._call(op, args, dtype)
        return f"{args[0]} {op} {args[1]}"

    def _call(self, name: str, args: Sequence[str], dtype: torch.dtype) -> str:
        if self.lanes > 1 and name not in SCALAR_FUNCTIONS:
            name = "inline_exp" if name == "exp" and self.is_hot else name
            return f"dg_{name}_{self.type(dtype)}({', '.join(args)})"
        suffix = "f" * (dtype is torch.float32)
        name = f"dg_{name}" if name in _OURS else f"__builtin_{_BUILT_IN.get(name, name)}{suffix}"
        lanes = (", ".join(self.lane(each, i, dtype) for each in args) for i in range(self.lanes))
        return self.assembled([f"{name}({each})" for each in lanes], dtype)

    def _integers(self, size: int) -> str:
        return f"i{8 * size}x{self.lanes}"

    def _resized(self, flags: str, size: int, wanted: int) -> str:
        return (
            flags
            if size == wanted
            else f"__builtin_convertvector({flags}, {self._integers(wanted)})"
        )


SCALAR = Dialect()
