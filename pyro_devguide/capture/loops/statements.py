"""Array statements: one expression, evaluated at every point of a box."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch

from pyro_devguide.capture.ir.tape import Shape, Value, Window, row_major
from pyro_devguide.capture.loops.expressions import VECTOR_TYPES, Expression

CPU = torch.device("cpu")
NATIVE_TYPES = (*VECTOR_TYPES, torch.int16, torch.int8, torch.uint8)

POSITION = Value((), torch.int64, CPU)
"""Needs no memory: each of its elements is its own offset."""

Combine = Literal["+", "*", "&", "|", "max", "min"]
Effect = Literal["fill", "overwrite", "update", "require"]


@dataclass(eq=False, slots=True)
class Statement:
    """An ``expression`` of some ``reads``, and what becomes of it. All windows have one shape.

    Its first ``inner`` dimensions are short, and the others make up its `rows`. An expression may
    read anywhere in the operands that are ``addressed``. The ``kind`` is one of:

    - fill: gives ``target`` its values. With ``combine``, those for one element are reduced.
    - overwrite: the same, after the statements that have filled it.
    - update: point after point, assigns or combines into ``target``, at the offset that the read
      ``position`` gives, if there is one.
    - require: ends the run at a point where the expression is false. That may be a routine.
    """

    expression: Expression
    target: Window
    reads: Mapping[str, Window]
    addressed: Mapping[str, Window] = field(default_factory=dict)
    combine: Combine | None = None
    kind: Effect = "fill"
    inner: int = 0

    @property
    def rows(self) -> Shape:
        return self.target.shape[self.inner :]

    @property
    def is_sequential(self) -> bool:
        return self.kind in ("update", "require")

    @property
    def operands(self) -> list[Window]:
        return [*self.reads.values(), *self.addressed.values()]

    @property
    def outputs(self) -> tuple[Value]:
        return (self.target.value,)

    def stays_in_row(self, window: Window) -> bool:
        """Whether each row sees only its own part of a value that has its rows last."""
        rows = window.shape[self.inner :]
        if not rows:
            return True
        count = math.prod(rows)
        return window.strides[self.inner :] == row_major(rows) and not any(
            step % count
            for step in (window.offset, window.value.size, *window.strides[: self.inner])
        )


def fresh(shape: Shape, dtype: torch.dtype, order: Shape = ()) -> Window:
    """New memory, with the dimensions in ``order`` last, the slowest first."""
    if len(shape) < 2 or not order:
        return Value(shape, dtype, CPU).whole()
    order = *(d for d in range(len(shape)) if d not in order), *order
    memory = Value(tuple(shape[d] for d in order), dtype, CPU).whole()
    return memory.permute(tuple(map(order.index, range(len(shape)))))


def positions(shape: Shape, dim: int) -> Window:
    """Each element's index along ``dim``."""
    strides = tuple(int(d == dim and n > 1) for d, n in enumerate(shape))
    return Window(POSITION, shape, strides, 0, False)


def _runs(window: Window) -> tuple[tuple[int, int], ...]:
    """Sizes and strides, with adjoining dimensions merged."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(window.shape, window.strides, strict=True):
        if size > 1:
            outer = merged.pop()[0] if merged and merged[-1][1] == size * stride else 1
            merged.append((outer * size, stride))
    return tuple(merged)


def seen_through(window: Window, contents: Window) -> Window | None:
    """``window`` as a view of what its value is a copy of; None if strides cannot express it."""
    blocks = _runs(contents)
    if not blocks or (len(blocks) == 1 and blocks[0][1] == 1):
        return Window(contents.value, *window[1:3], contents.offset + window.offset, False)
    sizes = tuple(size for size, _ in blocks)
    strides, offset, left = [0] * len(window.shape), contents.offset, window.offset
    placed = [not stride for stride in window.strides]
    for (size, step), unit in zip(blocks, row_major(sizes), strict=True):
        last, left = divmod(left, unit)
        offset += last * step
        for d, (n, stride) in enumerate(zip(window.shape, window.strides, strict=True)):
            if not placed[d] and stride % unit == 0:
                placed[d], strides[d] = True, stride // unit * step
                last += (n - 1) * (stride // unit)
        if last >= size:
            return None
    return Window(contents.value, window.shape, tuple(strides), offset, False)
