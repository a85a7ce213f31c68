"""Replays a compiled step as one CUDA graph, so that its kernels cost a single launch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_devguide.capture.backends.base import Backend
from pyro_devguide.capture.backends.program import Program
from pyro_devguide.rng import borrowed_generators


def applies(program: Program) -> bool:
    """A CUDA graph holds work on one device, and nothing that waits for the host."""
    nodes = program.tape.nodes
    values = [*program.tape.inputs, *(w.value for node in nodes for w in node.operands)]
    devices, operators = {value.device for value in values}, {node.op for node in nodes}
    unsafe = torch.Tag.cudagraph_unsafe
    return (
        len(devices) == 1
        and devices.pop().type == "cuda"
        and not any(unsafe in getattr(op, "tags", ()) for op in operators)
        and not any("linalg" in str(op) for op in operators)  # Several solvers read a status.
    )


class CudaGraph(Backend):
    """A graph reads fixed addresses, so the inputs that are ``moving`` are copied into ours."""

    name = "cuda-graph"

    def __init__(
        self,
        inner: Backend,
        tensors: Sequence[Tensor],
        moving: Sequence[int],
        written: Sequence[int],
    ) -> None:
        self.description = f"{inner.description}, in a CUDA graph"
        self._inner = inner  # The graph keeps the addresses of its constants, not the constants.
        self._moving, self._written = moving, written
        self._fixed = fixed = [t.clone() if i in moving else t for i, t in enumerate(tensors)]
        originals = [fixed[slot].clone() for slot in written]
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(fixed[0].device), borrowed_generators():
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(stream):
                    inner(fixed)  # Libraries set up their workspaces on a stream's first call.
            finally:
                torch.cuda.current_stream().wait_stream(stream)
                for slot, original in zip(written, originals, strict=True):
                    fixed[slot].copy_(original)
            with torch.cuda.graph(self._graph, stream=stream):
                self._outputs = inner(fixed)

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        for slot in self._moving:
            self._fixed[slot].copy_(tensors[slot])
        self._graph.replay()
        for slot in self._moving:
            if slot in self._written:
                tensors[slot].copy_(self._fixed[slot])
        return self._outputs
