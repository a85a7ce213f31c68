"""Builds a graph's kernels, and runs them from a table, with calls to ATen in between."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.capture.ir.tape import Node, Tape, Value, Window
from pyro_devguide.capture.loops.fusion import Kernel, fuse
from pyro_devguide.capture.loops.lowering import lower
from pyro_devguide.capture.loops.statements import C_TYPES, CPU
from pyro_devguide.capture.render import kernels as codegen
from pyro_devguide.capture.runtime import arena, compiler
from pyro_devguide.capture.runtime.base import Backend, Compilation, Unavailable
from pyro_devguide.capture.runtime.program import Program
from pyro_devguide.capture.runtime.symbols import address, torch_function

aten = torch.ops.aten
_data_ptr = Tensor.data_ptr

_LONGEST_SOURCE = 30_000  # Lines. The compiler takes some ten seconds over so many.
_POINTS_IN_A_CALL = 1 << 24  # Python sees Ctrl-C only between calls, so each is kept this short.
_WRITE_IN_PLACE = {aten.mm.default, aten.bmm.default, aten.addmm.default, aten.mv.default}


class _Pool(ctypes.Structure):
    _fields_ = (("parallel", ctypes.c_void_p), ("threads", ctypes.c_int64))


def covers(tape: Tape) -> bool:
    """Whether all is on the CPU, and C has types for what a run returns and writes."""
    results = (value for node in tape.nodes for value in node.outputs if value is not None)
    operands = (w.value for node in tape.nodes for w in node.operands)
    ends = [w.value for w in (*tape.outputs, *tape.writes.values())]
    return all(value.device == CPU for each in (results, operands, ends) for value in each) and all(
        value.dtype in C_TYPES for value in ends
    )


class NativeCompilation(Compilation):
    is_quick = True

    def __init__(self, program: Program) -> None:
        self._tape = program.tape
        self.cost = self.cold_cost = 2e5 + 200 * program.size

    def backends(self, tensors: Sequence[Tensor]) -> Iterable[Backend]:
        yield Native(self._tape, tensors)


class Native(Backend):
    """A run has so many ``kernels``, and the ``aten_calls`` listed. ``source`` is its C text."""

    name = "native"
    description = "run as native code"

    def __init__(self, tape: Tape, tensors: Sequence[Tensor]) -> None:
        toolchain, lowered = compiler.find(), lower(tape)
        units = fuse(lowered)
        steps = codegen.write(units, [*tape.inputs, *lowered.outputs])
        functions = [step for step in steps if not isinstance(step, Node)]
        self.source, names = codegen.source(functions)
        if (lines := self.source.count("\n")) > _LONGEST_SOURCE:
            raise Unavailable(f"{lines:,} lines of C would take too long to compile")
        self._library = library = toolchain.load(self.source)
        library.dg_repeat.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 4
        library.dg_repeat.restype = ctypes.c_int64
        self.aten_calls = [step.op for step in steps if isinstance(step, Node)]
        self.kernels = len(functions)
        points = sum(max(u.spans) * len(u.statements) for u in units if isinstance(u, Kernel))
        self._runs_in_a_call = max(1, _POINTS_IN_A_CALL // (points + 16 * self.kernels))

        self._inputs, self._addresses = list(tape.inputs), [0] * len(tensors)
        self._outputs = [torch.zeros(v.shape, dtype=v.dtype, device=CPU) for v in lowered.outputs]
        self._memory = dict(zip(lowered.outputs, self._outputs, strict=True))
        self._memory.update(zip(self._inputs, tensors, strict=True))
        self._allocate(steps)
        self._pool = _Pool(torch_function("GOMP_parallel"), 1)
        self._threaded = any(function.threaded for function in functions)
        self._link(steps, {t: address(library[name]) for t, name in names.items()})

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._threaded or list(map(_data_ptr, tensors)) != self._addresses:
            self._bind(tensors)
        if self.aten_calls:
            self._memory.update(zip(self._inputs, tensors, strict=True))
        for part in self._parts:
            if not part():
                raise IndexError("an index is out of range")
        return self._outputs

    def repeat(
        self,
        tensors: Sequence[Tensor],
        rows: Mapping[int, Tensor],
        results: Sequence[Tensor],
        start: int,
    ) -> int:
        if self.aten_calls:
            return super().repeat(tensors, rows, results, start)
        self._bind(tensors)
        pairs = [(tensors[slot], each.contiguous()) for slot, each in rows.items()]
        pairs += zip(self._outputs, results, strict=True)
        count = len(results[0])
        for one, all_rows in pairs:
            if (all_rows.dtype, all_rows.nbytes) != (one.dtype, count * one.nbytes):
                raise TypeError(f"{count} rows of {one.shape} were expected, not {all_rows.shape}")
        columns = np.array([(a.data_ptr(), b.data_ptr(), a.nbytes) for a, b in pairs], np.int64)
        fixed = self._table.ctypes.data, ctypes.addressof(self._pool), columns.ctypes.data
        while start < count:
            end = min(count, start + self._runs_in_a_call)
            if (start := self._library.dg_repeat(*fixed, len(rows), len(pairs), start, end)) < end:
                break
        return start

    def _allocate(self, steps: Sequence[codegen.Function | Node]) -> None:
        def values(step: codegen.Function | Node) -> list[Value]:
            if isinstance(step, Node):
                return [*(w.value for w in step.operands), *filter(None, step.outputs)]
            return [value for value, _ in step.operands]

        uses = list(map(values, steps))
        self._memory.update(
            {v: v.constant for each in uses for v in each if v.constant is not None}
        )
        inner = [[value for value in each if value not in self._memory] for each in uses]
        self._offsets, size = arena.lay_out(inner)
        self._arena = torch.empty(size, dtype=torch.uint8, device=CPU)

    def _link(self, steps: Sequence[codegen.Function | Node], functions: Mapping[str, int]) -> None:
        """Write the table, in which a null ends each stretch between calls to ATen."""
        base, slots = self._arena.data_ptr(), {value: i for i, value in enumerate(self._inputs)}
        table: list[int] = []
        parts: list[int | Callable[[], bool]] = []
        places = defaultdict(list)
        for step in steps:
            if isinstance(step, Node):
                table.append(0)
                parts.append(self._aten_call(step))
                continue
            if not parts or callable(parts[-1]):
                parts.append(len(table))
            table.append(functions[step.text])
            for value, offset in step.operands:
                if value in slots:  # Each input starts at address zero, until it is bound.
                    places[slots[value]].append(len(table))
                    start = 0
                elif value in self._offsets:
                    start = base + self._offsets[value]
                else:
                    start = self._memory[value].data_ptr()
                table.append(start + offset * value.dtype.itemsize)
        self._table = np.array([*table, 0], dtype=np.int64)
        self._places = {slot: np.array(each) for slot, each in places.items()}
        pool, run = ctypes.byref(self._pool), self._library.dg_run
        self._parts = [
            part
            if callable(part)
            else partial(run, ctypes.c_void_p(self._table.ctypes.data + 8 * part), pool)
            for part in parts
        ]

    def _bind(self, tensors: Sequence[Tensor]) -> None:
        """Point the table at ``tensors``, if they are not where they were."""
        self._pool.threads = torch.get_num_threads()
        addresses = list(map(_data_ptr, tensors))
        if addresses == self._addresses:
            return
        for slot, (value, tensor) in enumerate(zip(self._inputs, tensors, strict=True)):
            if move := addresses[slot] - self._addresses[slot]:
                layout = tensor.dtype, tensor.numel(), tensor.is_cpu, tensor.is_contiguous()
                if layout != (value.dtype, value.size, True, True) or tensor.is_neg():
                    raise RuntimeError("an input is not laid out as it was recorded")
                if slot in self._places:
                    self._table[self._places[slot]] += move
                self._addresses[slot] = addresses[slot]

    def _aten_call(self, node: Node) -> Callable[[], bool]:
        memory = self._memory  # Not self, so that no cycle keeps the arena alive.
        operands = [None if w.value in self._inputs else self._view(w) for w in node.operands]
        moving = [(i, w) for i, w in enumerate(node.operands) if operands[i] is None]
        outputs = [self._view(value.whole()) for value in node.outputs if value is not None]
        in_place = node.op in _WRITE_IN_PLACE and node.orders == (None,)

        def into_output(op: Any, /, *args: Any, **kwargs: Any) -> Tensor:
            return getattr(torch, op._opname)(*args, **kwargs, out=outputs[0])

        def call() -> bool:
            for i, window in moving:
                operands[i] = _strided(memory[window.value], window)
            if in_place:
                node.call(iter(operands), into_output)
            else:
                for output, result in zip(outputs, node.call(iter(operands)), strict=True):
                    output.copy_(result)
            return True

        return call

    def _view(self, window: Window) -> Tensor:
        value = window.value
        if value not in self._offsets:
            return _strided(self._memory[value], window)
        start = self._offsets[value]
        block = self._arena[start : start + value.size * value.dtype.itemsize]
        return _strided(block.view(value.dtype), window)


def _strided(memory: Tensor, window: Window) -> Tensor:
    shape, strides = window.shape, list(window.strides) or [0] * len(window.shape)
    for d in reversed(range(len(shape))):
        if shape[d] == 1:  # BLAS would copy a matrix that has a stride of zero.
            strides[d] = max(1, shape[d + 1] * strides[d + 1]) if shape[d + 1 :] else 1
    return memory.as_strided(shape, strides, memory.storage_offset() + window.offset)
