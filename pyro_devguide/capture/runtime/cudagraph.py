"""Launches all the kernels of a run, replayed or compiled, as one CUDA graph."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pyro_devguide.capture.collector import collector_paused
from pyro_devguide.capture.runtime.base import Backend, Unavailable
from pyro_devguide.capture.runtime.flat_graph import FlatGraph
from pyro_devguide.capture.runtime.uploads import has_graphs
from pyro_devguide.errors import first_line
from pyro_devguide.rng import borrowed_generators

_data_ptr = Tensor.data_ptr

_streams: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # That of each live graph.

_STREAMS = 32  # In torch's pool, which hands them out in turn.
_SETTLED = 32  # Runs at one address, after which an input that had moved is read in place again.
# Most solvers read a status on the host, or may go through MAGMA, which a graph cannot hold.
_PLAIN_LINALG = {"linalg_cholesky_ex", "linalg_solve_triangular", "linalg_vector_norm"}
_PLAIN_LINALG |= {"linalg_cross"}
_WAITING = {"cholesky", "cholesky_solve", "cholesky_inverse", "histc", "mode", "_ctc_loss"}
_WAITING |= {"masked_fill.Tensor", "index_fill.int_Tensor"}  # They read their value with item().


def obstacle(program: FlatGraph) -> str | None:
    """A CUDA graph holds work on one device, and nothing that waits for the host."""
    if len(program.devices) > 1:
        return f"the work is spread over {' and '.join(sorted(map(str, program.devices)))}"
    (device,) = program.devices
    if not has_graphs(device):
        return f"the device {device.type} has none"
    if not program.size:
        return "there is nothing to launch"
    waiting = sorted({str(op) for op in {node.op for node in program.tape.nodes} if _waits(op)})
    return f"the operator {waiting[0]} may wait for the host" if waiting else None


def _waits(op: Any) -> bool:
    if not isinstance(op, torch._ops.OpOverload):
        return False
    name = op._opname
    return (
        torch.Tag.cudagraph_unsafe in op.tags
        or ("linalg" in name and name not in _PLAIN_LINALG)
        or not _WAITING.isdisjoint((name, op.__name__))
    )


class CudaGraph(Backend):
    """A graph reads fixed addresses, which at first are those of the inputs themselves.

    If an input turns up elsewhere, as minibatches do, the graph is captured again on a copy of it.
    If a capture fails, ``inner`` runs by itself from then on.
    """

    def __init__(self, inner: Backend, program: FlatGraph) -> None:
        if reason := obstacle(program):
            raise Unavailable(reason)
        self.name, self.description = "cuda-graph", f"{inner.description}, in a CUDA graph"
        self._inner = inner  # The graph keeps the addresses of its constants, not the constants.
        self._written, (self._device,) = program.written, program.devices
        self._cuda = torch.get_device_module(self._device)
        self._graph: Any = None
        self._outputs: Sequence[Tensor] = ()
        self._fixed: list[Tensor] = []  # What the graph reads.
        self._addresses: list[int] = []  # Of the last run's inputs.
        self._copied: dict[int, int] = {}  # By slot, the run at which the input last moved.
        self._runs, self._patience = 0, _SETTLED

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self.no_cuda_graph:
            self._follow(tensors)
        if self.no_cuda_graph:
            return self._inner(tensors)
        for slot in self._copied:
            self._fixed[slot].copy_(tensors[slot])
        self._graph.replay()
        for slot in self._copied.keys() & self._written:
            tensors[slot].copy_(self._fixed[slot])
        return self._outputs

    def _follow(self, tensors: Sequence[Tensor]) -> None:
        before, self._addresses = self._addresses, list(map(_data_ptr, tensors))
        self._runs += 1
        if self._addresses == before and not self._copied:
            return
        pairs = enumerate(zip(before, self._addresses, strict=False))
        moves = self._copied | {slot: self._runs for slot, (old, new) in pairs if old != new}
        copied = {slot: run for slot, run in moves.items() if self._runs - run < self._patience}
        if len(copied) < len(moves):
            self._patience *= 4  # So that inputs which move now and then cost few captures.
        is_stale, self._copied = not before or copied.keys() != self._copied.keys(), copied
        if is_stale:
            self._capture(tensors)

    def _capture(self, tensors: Sequence[Tensor]) -> None:
        self._graph, self._outputs, self._fixed, copied = None, (), [], self._copied
        try:
            self._fixed = [t.clone() if i in copied else t for i, t in enumerate(tensors)]
            with self._cuda.device(self._device), borrowed_generators(), self._on_a_side_stream():
                self._warm_up()
                self._graph, self._outputs = self._recorded(lambda: self._inner(self._fixed))
                _streams[self._graph] = self._cuda.current_stream()
        except RuntimeError as error:  # If it is not the capture's own, a plain run raises it too.
            self.name, self.description = self._inner.name, self._inner.description
            self.no_cuda_graph, self._fixed = f"capturing it failed with: {first_line(error)}", []

    @contextmanager
    def _on_a_side_stream(self) -> Iterator[None]:
        """Destroying a graph frees its stream's cuBLAS workspace, so no two may share one."""
        main, taken = self._cuda.current_stream(), list(_streams.values())
        pool = (self._cuda.Stream() for _ in range(_STREAMS))
        if (side := next((each for each in pool if each not in (main, *taken)), None)) is None:
            raise RuntimeError("other graphs have all the streams")
        side.wait_stream(main)
        try:
            with self._cuda.stream(side):
                yield
        finally:
            main.wait_stream(side)

    def _warm_up(self) -> None:
        """Libraries set up their workspaces at a stream's first call, which a graph cannot hold."""
        tensors = [t.clone() if i in self._written else t for i, t in enumerate(self._fixed)]
        self._inner(tensors)
        # A capture that fails can leave the allocator broken, so none is begun that would wait.
        before = self._cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                self._cuda.set_sync_debug_mode("warn")  # An error would reach other threads too.
                self._inner(tensors)
            finally:
                self._cuda.set_sync_debug_mode(before)
        if any("called a synchronizing" in str(each.message) for each in caught):
            raise RuntimeError("an operator waits for the host")
        del tensors
        self._cuda.synchronize()
        self._cuda.empty_cache()  # Blocks are cached by stream, and a capture cannot free them.

    def _recorded(self, run: Callable[[], Any]) -> tuple[Any, Any]:
        try:
            return self._record(run)
        except RuntimeError:
            # Until a capture ends well, the device's generator refuses to draw outside one.
            with suppress(RuntimeError):
                self._record(lambda: torch.zeros(1, device=self._device))
            raise

    @collector_paused()  # Freeing an older graph would spoil the capture.
    def _record(self, run: Callable[[], Any]) -> tuple[Any, Any]:
        """Not by ``torch.cuda.graph``, which stays on its stream if the capture fails to end."""
        graph = self._cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")  # A loader's threads may go on.
        try:
            outputs = run()
        except BaseException:
            with suppress(RuntimeError):  # The first error names the cause.
                graph.capture_end()
            raise
        graph.capture_end()
        return graph, outputs
