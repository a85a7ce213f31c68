"""Moves the scalars that a step keeps on the host to its GPU.

torch lets ``torch.tensor(2.0)`` meet a tensor on any device. A CUDA graph would freeze its value,
and skip whatever the host computes from it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pyro_devguide.capture.ir.tape import Node, Tape, Value
from pyro_devguide.capture.runtime.base import Backend

aten = torch.ops.aten

_LARGEST_UPLOAD = 4096  # Elements.
_TAKE_ANY_DEVICE = {aten._to_copy.default, aten.index.Tensor, aten.index_put.default}


def has_graphs(device: torch.device) -> bool:
    return hasattr(getattr(torch, device.type, None), "CUDAGraph")


def values_of(tape: Tape) -> set[Value]:
    """All that a run reads, makes or returns."""
    windows = [*tape.outputs, *tape.writes.values(), *(w for n in tape.nodes for w in n.operands)]
    return {w.value for w in windows} | {v for n in tape.nodes for v in n.outputs if v is not None}


def move_to_device(tape: Tape) -> dict[int, torch.device]:
    """Put all of ``tape`` on its GPU if that can be. Returns the inputs that moved, by slot."""
    values = values_of(tape)
    hosted = {value for value in values if value.device.type == "cpu"}
    devices = {value.device for value in values - hosted}
    if not hosted or len(devices) != 1 or not has_graphs(device := devices.pop()):
        return {}
    slots = {slot: value for slot, value in enumerate(tape.inputs) if value in hosted}
    ends = {*tape.writes, *(window.value for window in tape.outputs)}
    if (
        any(value.device.type == "cpu" for value in ends)
        or any(value.size > _LARGEST_UPLOAD for value in slots.values())
        or not all(_can_move(node, hosted) for node in tape.nodes)
    ):
        return {}
    for value in hosted:
        value.device = device
        value.constant = None if value.constant is None else value.constant.to(device)
    for node in tape.nodes:
        node.kwargs = tuple((key, device if key == "device" else v) for key, v in node.kwargs)
    return dict.fromkeys(slots, device)


def _can_move(node: Node, hosted: set[Value]) -> bool:
    """A few operators insist on the host for lengths or seeds. Draws would change generators."""
    if node.op in _TAKE_ANY_DEVICE:
        return True
    if hosted.isdisjoint(node.outputs):
        return not any(w.value in hosted and w.shape for w in node.operands)
    return node.drawn is None and all(w.value in hosted for w in node.operands)


def on_device(tensors: Sequence[Tensor], uploaded: Mapping[int, torch.device]) -> list[Tensor]:
    return [t.to(uploaded[i]) if i in uploaded else t for i, t in enumerate(tensors)]


class Uploading(Backend):
    """Copies the inputs that are ``uploaded`` before each run, without waiting."""

    def __init__(
        self, inner: Backend, tensors: Sequence[Tensor], uploaded: Mapping[int, torch.device]
    ) -> None:
        self._inner = inner
        self._copies = {slot: tensors[slot].to(device) for slot, device in uploaded.items()}

    name = property(lambda self: self._inner.name)  # type: ignore[assignment]
    description = property(lambda self: self._inner.description)  # type: ignore[assignment]
    no_cuda_graph = property(lambda self: self._inner.no_cuda_graph)  # type: ignore[assignment]

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        tensors = list(tensors)
        for slot, copy in self._copies.items():
            # CUDA reads pageable memory before it returns, but pinned memory later.
            source = tensors[slot].clone() if tensors[slot].is_pinned() else tensors[slot]
            tensors[slot] = copy.copy_(source.view(copy.shape), non_blocking=True)
        return self._inner(tensors)
