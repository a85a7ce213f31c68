"""Stand-ins for CUDA's streams and graphs, on the simulated device.

As on a GPU, a graph keeps addresses and the values of CPU scalars, but no tensor from outside.
Capturing computes nothing, and a wait for the host spoils it. What would silently read freed
memory on a GPU raises here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch.multiprocessing.reductions import StorageWeakRef


class Stream:
    workspace = 0  # Counts how often that of cuBLAS has been freed.

    def wait_stream(self, other: Stream) -> None:
        """Simulated kernels have ended by the time that they return."""


DEFAULT_STREAM = Stream()
POOL = [Stream() for _ in range(32)]


def pooled_stream() -> Stream:
    """What ``torch.cuda.Stream()`` gives: the next of a few."""
    POOL.append(POOL.pop(0))
    return POOL[-1]


class State:
    stream = DEFAULT_STREAM
    capturing: Graph | None = None
    sync_debug_mode: int | str = 0
    generator_is_held = False  # From the start of a capture until one ends well.


@contextmanager
def stream(chosen: Stream) -> Iterator[None]:
    before, State.stream = State.stream, chosen
    try:
        yield
    finally:
        State.stream = before


def forbid(action: str) -> None:
    """Spoil the capture, if one is under way."""
    if State.capturing is not None:
        State.capturing.is_spoilt = True
        raise torch.AcceleratorError(f"operation not permitted when stream is capturing: {action}")


class Graph:
    """It has the methods of ``torch.cuda.CUDAGraph``."""

    def __init__(self) -> None:
        self.is_spoilt = False
        self._kernels: list[Callable[[], object]] = []
        self._pool: dict[int, torch.Tensor] = {}  # Host tensors that own memory, by address.
        self._outside: dict[int, StorageWeakRef] = {}
        self._originals: list[tuple[torch.Tensor, torch.Tensor]] = []

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        if State.stream is DEFAULT_STREAM:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self.mode, self._draws = capture_error_mode, torch.get_rng_state()
        State.capturing, State.generator_is_held = self, True
        self._stream, self._workspace = State.stream, State.stream.workspace

    def __del__(self) -> None:
        if stream := getattr(self, "_stream", None):
            stream.workspace += 1

    def capture_end(self) -> None:
        State.capturing = None
        torch.set_rng_state(self._draws)
        for memory, original in reversed(self._originals):
            memory.copy_(original)
        for memory in self._pool.values():
            memory.fill_(torch.nan if memory.is_floating_point() else 0)
        if self.is_spoilt:
            raise torch.AcceleratorError("operation failed due to a previous error during capture")
        State.generator_is_held = False

    def replay(self) -> None:
        if self._stream.workspace != self._workspace:
            raise AssertionError("Another graph has freed the workspace of this one's stream.")
        if any(storage.expired() for storage in self._outside.values()):
            raise AssertionError("The graph reads memory that has been freed.")
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
            for kernel in self._kernels:
                kernel()

    def own(self, memory: torch.Tensor) -> None:
        """Memory that was allocated during the capture lasts as long as the graph."""
        self._pool[memory.untyped_storage().data_ptr()] = memory

    def will_write(self, memory: torch.Tensor) -> None:
        self._originals.append((memory, memory.clone()))

    def add(self, kernel: Callable[[], object], operands: Iterable[torch.Tensor]) -> None:
        self._kernels.append(kernel)
        for storage in (tensor.untyped_storage() for tensor in operands if not tensor.is_cpu):
            if storage.nbytes() and storage.data_ptr() not in self._pool:
                self._outside[storage.data_ptr()] = StorageWeakRef(storage)
