"""The record of one run: a flat, purely functional list of operators.

Three ideas keep it small enough to rewrite at a hundred thousand sites:

- A `Value` is a block of memory that an operator, an input or a constant filled.
- Operators read values through a `Window`, so views are index arithmetic and never nodes.
- Writing in place makes a new value, so order matters only through operands.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

Shape = tuple[int, ...]

OPERAND = object()  # Marks the place of a tensor in a node's arguments.
CONCAT = "concat"  # Our one operator: the elements of all operands, end to end.


class Uncapturable(Exception):
    """A graph cannot stand in for this function. The message says why."""


class Passes(NamedTuple):
    """A switch for each rewrite, so that each can be tested against its absence."""

    fold: bool = True
    merge: bool = True
    flatten: bool = True
    batch: bool = True


ALL_PASSES = Passes()
FOR_A_PART = Passes(flatten=False)  # Flattening edits nodes, which a part shares with its tape.


@dataclass(eq=False, slots=True)
class Value:
    """A row-major block of memory."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    node: Node | None = None
    constant: Tensor | None = None
    differentiable: bool = False
    varies: bool = False  # It follows noise or parameters, so it differs at every step.
    _whole: Window | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def whole(self) -> Window:
        if self._whole is None:
            self._whole = Window(self, self.shape, row_major(self.shape), 0, False)
        return self._whole


class Window(NamedTuple):
    """A strided view of a value. Dimensions of size one have stride zero."""

    value: Value
    shape: Shape
    strides: Shape
    offset: int
    detached: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def carries_gradient(self) -> bool:
        return self.value.differentiable and not self.detached

    def permute(self, order: Shape) -> Window:
        shape, strides = (tuple(sizes[d] for d in order) for sizes in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def expand(self, shape: Shape) -> Window:
        return self._replace(
            shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + self.strides
        )

    def narrow(self, dim: int, start: int, size: int, step: int = 1) -> Window:
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = size, strides[dim] * step * (size > 1)
        offset = self.offset + start * self.strides[dim]
        return Window(self.value, tuple(shape), tuple(strides), offset, self.detached)

    def unsqueeze(self, dim: int) -> Window:
        dim %= len(self.shape) + 1
        shape = (*self.shape[:dim], 1, *self.shape[dim:])
        return self._replace(shape=shape, strides=(*self.strides[:dim], 0, *self.strides[dim:]))

    def without(self, dims: Container[int]) -> Window:
        """The first element along each of ``dims``."""
        return self.permute(tuple(d for d in range(len(self.shape)) if d not in dims))

    def diagonal(self, offset: int, rows: int, columns: int) -> Window:
        rows, columns = rows % len(self.shape), columns % len(self.shape)
        down, across = max(-offset, 0), max(offset, 0)
        size = min(self.shape[rows] - down, self.shape[columns] - across)
        square = self.narrow(rows, down, size).narrow(columns, across, size)
        rest, stride = (
            square.without((rows, columns)),
            square.strides[rows] + square.strides[columns],
        )
        return rest._replace(shape=(*rest.shape, size), strides=(*rest.strides, stride))


@dataclass(eq=False, slots=True)
class Node:
    """One call of an operator. ``args`` and ``kwargs`` hold `OPERAND` where tensors go."""

    op: Any
    args: tuple
    kwargs: tuple[tuple[str, Any], ...]
    operands: tuple[Window, ...]
    outputs: tuple[Value | None, ...] = ()
    orders: tuple[Shape | None, ...] = ()  # Permutes each result into the order of its memory.
    drawn: tuple[Tensor, ...] | None = None  # What a random operator returned when recorded.
    several: bool = False  # Whether the operator returns a sequence.

    @property
    def result(self) -> Value:
        """The output of an operator that has just one."""
        return cast(Value, self.outputs[0])

    def call(self, operands: Iterator[Any], invoke: Callable = operator.call) -> list[Any]:
        """Run the operator, and return each output in the order of its memory."""
        args = _filled(self.args, operands)
        result = invoke(self.op, *args, **{k: _filled(v, operands) for k, v in self.kwargs})
        results = [result[i] for i in range(len(self.outputs))] if self.several else [result]
        return [
            r if order is None else r.permute(order)
            for r, order, value in zip(results, self.orders, self.outputs, strict=True)
            if value is not None
        ]


def _filled(template: Any, operands: Iterator[Any]) -> Any:
    if type(template) is tuple:
        return [_filled(item, operands) for item in template]
    return next(operands) if template is OPERAND else template


class Input(NamedTuple):
    """A tensor from outside the run. ``part`` names the component of a sparse one."""

    tensor: Tensor
    part: Any = None


class Noise(NamedTuple):
    """Random numbers whose law depends on no tensor. Equal ``law``s can be drawn at once."""

    law: tuple
    drawn: Tensor
    stream: Any = None  # See `streams`.


class Read(NamedTuple):
    """What Python saw of a tensor, where, and after how many draws of noise."""

    value: Tensor
    line: str
    draws: int
    followable: bool  # Whether it may have been by a call that can return a stand-in.
    scope: dict | None = None  # The globals of the user's code there.

    @property
    def is_mask(self) -> bool:
        return self.value.dtype is torch.bool and not self.is_flag

    @property
    def is_flag(self) -> bool:
        return self.value.dtype is torch.bool and self.value.numel() == 1

    @property
    def is_integer(self) -> bool:
        """Whether it is one whole number, of any dtype, and so may well come up again."""
        if self.value.numel() != 1 or self.is_flag or self.value.is_complex():
            return False
        return float(self.value).is_integer()


@dataclass
class Tape:
    """Nodes in an order that can be run, with all that enters and leaves them."""

    nodes: list[Node] = field(default_factory=list)
    inputs: dict[Value, Input] = field(default_factory=dict)
    noise: dict[Value, Noise] = field(default_factory=dict)
    outputs: list[Window] = field(default_factory=list)
    kept: list[Window] = field(default_factory=list)  # Other results, which the code holds on to.
    writes: dict[Value, Window] = field(default_factory=dict)  # Inputs changed in place.
    assumptions: dict[Window, None] = field(default_factory=dict)  # Booleans that must hold.
    reads: dict[Window, Read] = field(default_factory=dict)  # It holds only for these values.
    calls: int = 0  # Operators run, views included.


@lru_cache(maxsize=4096)
def row_major(shape: Shape) -> Shape:
    """The strides of contiguous memory."""
    return tuple(math.prod(shape[d + 1 :]) if n > 1 else 0 for d, n in enumerate(shape))
