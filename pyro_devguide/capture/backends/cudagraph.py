"""Replays a compiled step as one CUDA graph, so that its kernels cost a single launch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_devguide.capture.backends.program import Program, Runner
from pyro_devguide.capture.batch.inputs import Inputs


def applies(program: Program, tensors: Sequence[Tensor]) -> bool:
    """A CUDA graph holds work on one device, and nothing that waits for the host."""
    devices = {tensor.device for tensor in (*tensors, *program.graph.constants.values())}
    operators = {node.op for node in program.tape.nodes}
    return (
        len(devices) == 1
        and devices.pop().type == "cuda"
        and not any(torch.Tag.cudagraph_unsafe in op.tags for op in operators)
        and not any("linalg" in str(op) for op in operators)  # Several solvers read a status.
    )


def graphed(runner: Runner, inputs: Inputs, written: Sequence[int]) -> Runner:
    """A graph reads fixed addresses, so each call's arguments are copied into buffers of ours."""
    fixed = list(inputs.tensors)
    moving = [slot for slot, _ in inputs.fetches]
    for slot in moving:
        fixed[slot] = fixed[slot].clone()
    originals = [fixed[slot].clone() for slot in written]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(fixed[0].device):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                runner(fixed)  # Libraries set up their workspaces on the first call in a stream.
        finally:
            torch.cuda.current_stream().wait_stream(stream)
            for slot, original in zip(written, originals, strict=True):
                fixed[slot].copy_(original)
        with torch.cuda.graph(graph, stream=stream):
            outputs = runner(fixed)

    def replay(tensors: list[Tensor]) -> Sequence[Tensor]:
        for slot in moving:
            fixed[slot].copy_(tensors[slot])
        graph.replay()
        for slot in moving:
            if slot in written:
                tensors[slot].copy_(fixed[slot])
        return [outputs[0].clone(), *outputs[1:]]  # The next replay overwrites the loss.

    return replay
