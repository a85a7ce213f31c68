"""Chooses a kernel's loops: which one is vectorised, and which one threads divide."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from pyro_devguide.capture.ir.tape import Shape, Window, row_major
from pyro_devguide.capture.loops.fusion import SHORTEST_VECTOR_LOOP, Kernel
from pyro_devguide.capture.loops.statements import Statement, runs

_LANES = 8
# In plain operations: a function such as exp, and adding up the lanes of a vector.
_CALL, _ACROSS_LANES = 12, 64
_CHUNK = 1 << 18  # Operations. Waking a thread for fewer costs more than it saves.
_MOST_CHUNKS = 64
_LONG_ROW = 64  # Points of the vectorised loop. Shorter pieces would be mostly its scalar ends.
_FEW_ROWS = 16


class Loops(NamedTuple):
    """``order`` lists the dimensions of ``shape``, outermost first.

    The dimension ``split`` is run in pieces of ``chunk`` turns. They do not depend on the number
    of threads, so neither does the result.
    """

    shape: Shape
    order: Shape
    work: int = 0  # Operations that vectorising would speed up.
    split: int | None = None
    chunk: int = 0

    @property
    def chunks(self) -> int:
        return 1 if self.split is None else -(-self.shape[self.split] // self.chunk)


def strides_in(shape: Shape, window: Window) -> Shape:
    """The strides of ``window``, whose dimensions are merged or divided to give ``shape``."""
    blocks, strides = list(runs(window)), []
    done = 1  # Points of the innermost block that inner loops cover.
    for size in reversed(shape):
        length, stride = blocks[-1]
        strides.append(stride * done)
        done *= size
        if done == length:
            blocks, done = blocks[:-1], 1
    return tuple(reversed(strides))


def choose(kernel: Kernel, in_memory: Sequence[Window]) -> Loops:
    """``in_memory`` is what the kernel loads and stores."""
    shape, statements = kernel.shape, kernel.statements
    order, size = tuple(range(len(shape))), math.prod(shape)
    if size < SHORTEST_VECTOR_LOOP:
        return Loops(shape, order)
    if statements[0].effect:
        return Loops(shape, _effect_order(shape, statements[0]))
    work = len(in_memory) + sum(1 + _CALL * s.formula.count("$(") for s in statements)
    accesses = [strides_in(shape, window) for window in in_memory]
    totals = [(strides_in(shape, s.target), s.target.value.size) for s in statements if s.combine]

    def cost(d: int) -> float:
        """Of one point, if ``d`` is the innermost loop."""
        vectors, rest = divmod(shape[d], _LANES)
        turns = vectors + rest // 4 + rest % 4
        scattered = sum(2 if abs(s[d]) < 16 else 4 for s in accesses if abs(s[d]) > 1)
        horizontal = sum(_ACROSS_LANES for strides, _ in totals if not strides[d]) if vectors else 0
        return (turns * work + horizontal + 4) / shape[d] + scattered / 2

    inner = min(reversed(order), key=cost)
    order = (*(d for d in order if d != inner), inner)
    split = max(
        order, key=lambda d: min(shape[d] // (_LONG_ROW if d == inner else 1), _MOST_CHUNKS)
    )
    # Each chunk has its own copy of a total that runs across chunks.
    copied = sum(elements for strides, elements in totals if not strides[split])
    chunks = min(_MOST_CHUNKS, size * work // _CHUNK, size // (16 * copied or 1))
    unit = max(1, 64 // (row_major(shape)[split] or 1))  # Whole vectors and cache lines.
    chunk = -(-shape[split] // (max(chunks, 1) * unit)) * unit
    return Loops(shape, order, size * work, *((split, chunk) if chunk < shape[split] else ()))


def _effect_order(shape: Shape, statement: Statement) -> Shape:
    """A scatter takes a few rows in turns: within one, each sum would wait for the last."""
    order = tuple(range(len(shape)))
    if len(shape) == 2 and shape[0] <= _FEW_ROWS and "position" in statement.reads:
        shared = not strides_in(shape, statement.reads["position"])[0]
        if shared and strides_in(shape, statement.target)[0]:
            return order[::-1]
    return order
