"""Prints the places that a kernel reads and writes, and lists what it takes from the table."""

from __future__ import annotations

from collections.abc import Iterable

from pyro_devguide.capture.ir.tape import Value, Window
from pyro_devguide.capture.loops.statements import POSITION
from pyro_devguide.capture.render.terms import C_TYPES

_LARGEST_LITERAL = 16


class KernelOperands:
    """The names of one kernel's ``addresses`` and ``integers``, in the order of their first use."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self.addresses: dict[tuple[Value, int], str] = {}
        self.integers: dict[int, str] = {}

    def declarations(self) -> list[str]:
        """A line for each, which reads it from the table."""
        names = [f"{C_TYPES[v.dtype]} *{name} = " for (v, _), name in self.addresses.items()]
        names += [f"i64 {name} = (i64)" for name in self.integers.values()]
        return [f"{name}a[{i}];" for i, name in enumerate(names)]

    def elements(self, window: Window, inner: int, pointer: str | None = None) -> list[str]:
        """One for each lane."""
        if self._lanes == 1:
            return [self.element(window, inner, pointer)]
        step = self.integer(window.strides[-1])
        return [
            self.element(window, inner, pointer, f" + {i} * {step}" * (i > 0))
            for i in range(self._lanes)
        ]

    def element(
        self, window: Window, inner: int, pointer: str | None = None, more: str = ""
    ) -> str:
        steps = [
            (f"k{d}" if d < inner else f"i{d - inner}", s)
            for d, s in enumerate(window.strides)
            if s
        ]
        index = sum_of(f"{counter} * {self.integer(stride)}" for counter, stride in steps) + more
        if window.value is POSITION:
            return f"({index} + {self.integer(window.offset)})"
        return f"{pointer or self.address(window)}[{index}]"

    def address(self, window: Window) -> str:
        return self.addresses.setdefault((window.value, window.offset), f"p{len(self.addresses)}")

    def integer(self, number: int) -> str:
        return str(number) if abs(number) <= _LARGEST_LITERAL else self.parameter(number)

    def parameter(self, number: int) -> str:
        return self.integers.setdefault(number, f"n{len(self.integers)}")


def sum_of(terms: Iterable[str]) -> str:
    return " + ".join(terms) or "0"
