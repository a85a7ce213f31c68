"""A graph as native code, and a plan for its memory. It never changes, so threads can share it."""

from __future__ import annotations

import ctypes
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from pyro_devguide.capture.ir.tape import Node, Tape, Value
from pyro_devguide.capture.loops.fusion import fuse
from pyro_devguide.capture.loops.lowering import lower
from pyro_devguide.capture.loops.schedule import schedules
from pyro_devguide.capture.render import library
from pyro_devguide.capture.render.kernels import Function, render
from pyro_devguide.capture.runtime import arena, compiler
from pyro_devguide.capture.runtime.base import Unavailable
from pyro_devguide.capture.runtime.symbols import address

_LONGEST_SOURCE = 30_000  # Lines. The compiler takes some ten seconds over so many.
_WORK_IN_A_CALL = 1 << 25  # Python sees Ctrl-C only between calls, so each is kept this short.

Stage = int | Node
"""The place in the table at which a stretch of kernels begins, or a call to ATen."""


class CallTable(NamedTuple):
    """Each kernel's address and operands, with a null after each stretch.

    The entries at the ``places`` of a value hold offsets into it, to which a workspace adds where
    it has that value.
    """

    entries: np.ndarray
    places: dict[Value, np.ndarray]


class Executable:
    """A run has so many ``kernels``, and the ``aten_calls`` listed. ``source`` is its C text.

    Args:
        steady: The inputs that seldom change, by their positions.

    Attributes:
        prologue: What depends on ``data`` alone, and is run only when those inputs have changed.
        offsets: Where values lie in a workspace's arena, which has ``arena_bytes``.
    """

    def __init__(self, tape: Tape, steady: Container[int] = ()) -> None:
        toolchain = compiler.find()
        self.inputs = list(tape.inputs)
        lowered = lower(tape, [v for i, v in enumerate(self.inputs) if i not in steady])
        self.outputs, self.callees = lowered.outputs, lowered.callees
        once, always = fuse(lowered.prologue), fuse(lowered.steps, lowered.writes)
        planned = schedules([*once, *always], [*self.inputs, *self.outputs], toolchain.vector_bytes)
        steps = [each if isinstance(each, Node) else render(each) for each in planned]
        self.source, names = library.source(s for s in steps if not isinstance(s, Node))
        if (lines := self.source.count("\n")) > _LONGEST_SOURCE:
            raise Unavailable(f"{lines:,} lines of C would take too long to compile")
        self.library = toolchain.load(self.source)
        self.library.dg_repeat.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int64] * 2
        self.library.dg_repeat.restype = ctypes.c_int64

        each_run = [step for step in steps[len(once) :] if not isinstance(step, Node)]
        self.kernels = len(each_run)
        self.aten_calls = [unit.op for unit in always if isinstance(unit, Node)]
        self.threaded = any(step.threaded for step in steps if not isinstance(step, Node))
        self.work = sum(16 + function.work for function in each_run)
        self.work += sum(count * callee.executable.work for callee, count in self.callees.values())
        self.runs_in_a_call = max(1, _WORK_IN_A_CALL // max(self.work, 1))
        self._plan_memory(list(map(_values, steps)), len(once))
        self._link(steps, len(once), {t: address(self.library[name]) for t, name in names.items()})

    def _plan_memory(self, uses: Sequence[list[Value]], prologue: int) -> None:
        first = {value for values in uses[:prologue] for value in values}
        self.data = [value for value in self.inputs if value in first]
        self.constants = {v: v.constant for each in uses for v in each if v.constant is not None}
        outside = {*self.inputs, *self.constants, *self.callees}
        inner = [[value for value in values if value not in outside] for values in uses]
        kept = [value for values in inner[prologue:] for value in values if value in first]
        self.offsets, self.arena_bytes = arena.lay_out([*inner, [*kept, *self.outputs]])

    def _link(self, steps: Sequence[Function | Node], prologue: int, code: dict[str, int]) -> None:
        entries: list[int] = []
        places: dict[Value, list[int]] = {}
        self.prologue, self.parts = phases = list[Stage](), list[Stage]()
        for parts, some in zip(phases, (steps[:prologue], steps[prologue:]), strict=True):
            parts.append(len(entries))
            for step in some:
                if isinstance(step, Node):
                    entries.append(0)
                    parts += [step, len(entries)]
                    continue
                entries.append(code[step.text])
                for value, offset in step.addresses:
                    start = self.constants[value].data_ptr() if value in self.constants else 0
                    if not start:
                        places.setdefault(value, []).append(len(entries))
                    entries.append(start + offset * value.dtype.itemsize)
                entries += step.integers
            entries.append(0)
        in_arena = [(place, self.offsets[v]) for v in self.offsets for place in places.get(v, ())]
        self.arena_places, offsets = np.array(in_arena, np.int64).reshape(-1, 2).T
        self.table = CallTable(
            np.array(entries, np.int64), {v: np.array(p) for v, p in places.items()}
        )
        self.table.entries[self.arena_places] += offsets


def _values(step: Function | Node) -> list[Value]:
    if isinstance(step, Node):
        return [*(window.value for window in step.operands), *filter(None, step.outputs)]
    return [value for value, _ in step.addresses]
