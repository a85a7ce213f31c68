"""One caller's memory for an executable. Its runs hold no lock, and release the GIL."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.capture.ir.tape import Node, Value, Window
from pyro_devguide.capture.loops.statements import CPU
from pyro_devguide.capture.runtime.base import BAD_VALUE, Backend
from pyro_devguide.capture.runtime.executable import Executable, Stage
from pyro_devguide.capture.runtime.symbols import torch_function
from pyro_devguide.errors import raise_if_machine_fault

_data_ptr = Tensor.data_ptr
_OUT_OF_RANGE = "an index is out of range"


class _Frame(ctypes.Structure):
    """What one run of an executable needs besides its table.

    As in ``runtime.c``.
    """

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("entry", "parallel", "threads", "columns", "outputs", "end"),
            *("data", "data_end", "is_stale"),
        )
    )


class Workspace(Backend):
    """Runs an executable on any tensors that are laid out like its inputs."""

    name = "native"
    description = "run as native code"

    def __init__(self, executable: Executable) -> None:
        self.executable = code = executable
        self._arena = torch.empty(code.arena_bytes, dtype=torch.uint8, device=CPU)
        self._table = code.table.entries.copy()
        self._table[code.arena_places] += self._arena.data_ptr()
        self._memory: dict[Value, Tensor] = dict(code.constants)
        self._addresses = [0] * len(code.inputs)
        self.outputs = [self._view(value.whole()) for value in code.outputs]

        self._copies = [torch.empty(v.shape, dtype=v.dtype, device=CPU) for v in code.data]
        self._data = np.array([(0, c.nbytes, c.data_ptr(), 0) for c in self._copies], np.int64)
        self.frame = frame = _Frame(
            self._entry(code.parts[0]), torch_function("GOMP_parallel") or 0
        )
        frame.data, frame.data_end = _ends(self._data)
        frame.is_stale = bool(code.table.entries[0]) or len(code.prologue) > 1
        self._prologue, self._parts = map(self._calls, (code.prologue, code.parts))
        guarded = partial(code.library.dg_run_if_current, ctypes.c_void_p(frame.entry))
        self._first = partial(guarded, ctypes.byref(frame))
        self._is_current = partial(code.library.dg_run_if_current, self._end(), ctypes.byref(frame))
        self._callees = [self._callee(v, callee) for v, (callee, _) in code.callees.items()]

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        code = self.executable
        if code.threaded or code.aten_calls or list(map(_data_ptr, tensors)) != self._addresses:
            self.bind(tensors)
        if self._callees:
            self.refresh()
        self.run()
        return self.outputs

    def run(self) -> None:
        """On the tensors that were bound last."""
        if not self._first():
            if not self.frame.is_stale:
                raise IndexError(_OUT_OF_RANGE)
            self.refresh()
            _run_all(self._parts[:1])
        _run_all(self._parts[1:])

    def repeat(
        self,
        tensors: Sequence[Tensor],
        rows: Mapping[int, Tensor],
        results: Sequence[Tensor],
        start: int,
    ) -> int:
        if self.executable.aten_calls:
            return super().repeat(tensors, rows, results, start)
        self.bind(tensors)
        try:
            self.refresh()
        except BAD_VALUE as error:
            raise_if_machine_fault(error)
            return start
        fixed, count = [tensors[slot] for slot in rows], len(results[0])
        columns = [*(each.contiguous() for each in rows.values()), *results]
        for one, column in zip((*fixed, *self.outputs), columns, strict=True):
            if (column.dtype, column.nbytes) != (one.dtype, count * one.nbytes):
                raise TypeError(f"{count} rows of {one.shape} were expected, not {column.shape}")
        self.take_rows(fixed, self.outputs)
        starts = np.array(list(map(_data_ptr, columns)), np.int64)
        repeat = partial(
            self.executable.library.dg_repeat, ctypes.byref(self.frame), starts.ctypes.data
        )
        while start < count:
            end = min(count, start + self.executable.runs_in_a_call)
            if (start := repeat(start, end)) < end:
                break
        return start

    def take_rows(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Have ``dg_repeat`` fill some inputs before each run, and copy some outputs after it."""
        columns = [(tensor.data_ptr(), tensor.nbytes) for tensor in (*inputs, *outputs)]
        self._columns, frame = np.array(columns, np.int64), self.frame
        frame.columns, frame.end = _ends(self._columns)
        frame.outputs = frame.columns + 16 * len(inputs)

    def bind(self, tensors: Sequence[Tensor]) -> None:
        """Point the table at ``tensors``, if they are not where they were."""
        code, addresses = self.executable, list(map(_data_ptr, tensors))
        self.frame.threads = torch.get_num_threads()
        for slot, (value, tensor) in enumerate(zip(code.inputs, tensors, strict=True)):
            if move := addresses[slot] - self._addresses[slot]:
                layout = tensor.dtype, tensor.numel(), tensor.is_cpu, tensor.is_contiguous()
                if layout != (value.dtype, value.size, True, True) or tensor.is_neg():
                    raise RuntimeError("an input is not laid out as it was recorded")
                if value in code.table.places:
                    self._table[code.table.places[value]] += move
                if value in code.data:
                    self._data[code.data.index(value), 0] = addresses[slot]
                self._addresses[slot] = addresses[slot]
        self._memory.update(zip(code.inputs, tensors, strict=True))

    def refresh(self) -> None:
        """Compute again what follows from the data alone, if they have changed."""
        for workspace in self._callees:
            workspace.refresh()
        if not self._is_current():
            with torch.no_grad():
                _run_all(self._prologue)
            for copy, value in zip(self._copies, self.executable.data, strict=True):
                ctypes.memmove(copy.data_ptr(), self._memory[value].data_ptr(), copy.nbytes)
            self.frame.is_stale = False

    def _callee(self, value: Value, callee: Any) -> Workspace:
        workspace, (first, *_) = Workspace(callee.executable), callee.executable.inputs
        point = torch.empty(first.shape, dtype=first.dtype, device=CPU)
        workspace.take_rows([point], workspace.outputs[:1])
        self._table[self.executable.table.places[value]] += ctypes.addressof(workspace.frame)
        workspace.bind([point, *callee.other_inputs()])
        return workspace

    def _entry(self, place: Any) -> int:
        return self._table.ctypes.data + 8 * place

    def _end(self) -> ctypes.c_void_p:
        """A stretch with no kernels."""
        return ctypes.c_void_p(self._entry(len(self._table) - 1))

    def _calls(self, parts: Sequence[Stage]) -> list[Callable[[], Any]]:
        run, frame = self.executable.library.dg_run, ctypes.byref(self.frame)
        return [
            self._aten_call(part)
            if isinstance(part, Node)
            else partial(run, ctypes.c_void_p(self._entry(part)), frame)
            for index, part in enumerate(parts)
            if isinstance(part, Node) or self._table[part] or not index
        ]

    def _aten_call(self, node: Node) -> Callable[[], bool]:
        memory, inputs = self._memory, self.executable.inputs  # Not self, which would be a cycle.
        operands = [None if w.value in inputs else self._view(w) for w in node.operands]
        moving = [(i, w) for i, w in enumerate(node.operands) if operands[i] is None]
        outputs = [self._view(value.whole()) for value in node.outputs if value is not None]

        def call() -> bool:
            for i, window in moving:
                operands[i] = _strided(memory[window.value], window)
            for output, result in zip(outputs, node.call(iter(operands)), strict=True):
                output.copy_(result)
            return True

        return call

    def _view(self, window: Window) -> Tensor:
        value = window.value
        if value in self._memory:
            return _strided(self._memory[value], window)
        start = self.executable.offsets[value]
        block = self._arena[start : start + value.size * value.dtype.itemsize]
        return _strided(block.view(value.dtype), window)


def _run_all(calls: Sequence[Callable[[], Any]]) -> None:
    for call in calls:
        if not call():
            raise IndexError(_OUT_OF_RANGE)


def _ends(array: np.ndarray) -> tuple[int, int]:
    return array.ctypes.data, array.ctypes.data + array.nbytes


def _strided(memory: Tensor, window: Window) -> Tensor:
    shape, strides = window.shape, list(window.strides) or [0] * len(window.shape)
    for d in reversed(range(len(shape))):
        if shape[d] == 1:  # BLAS would copy a matrix that has a stride of zero.
            strides[d] = max(1, shape[d + 1] * strides[d + 1]) if shape[d + 1 :] else 1
    return memory.as_strided(shape, strides, memory.storage_offset() + window.offset)
