"""Evaluate a Pyro program for many draws at once, whether or not it broadcasts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyro_devguide import capture

Function = Callable[..., tuple[Tensor, ...]]

CHUNK_ELEMENTS = 2**23
"""How many numbers a batch of draws may hold."""

"""What a model raises at a point where it has no density."""


class Vectorized:
    """``fn(*own, *shared)`` for one draw, recorded once per shape and mapped over the draws.

    What cannot be recorded runs in a Python loop.

    Args:
        independent: true for a sampler, whose draws each have their own random numbers. False for a
            density, whose points share them and have gradients.
        recordable: false if ``fn`` is known to depend on Python state that changes.
    """

    def __init__(self, fn: Function, *, independent: bool, recordable: bool = True) -> None:
        self.fn, self.independent, self.recordable = fn, independent, recordable
        self._recordings: dict[Any, Function] = {}

    def __call__(
        self, count: int, own: Sequence[Tensor] = (), shared: Sequence[Tensor] = ()
    ) -> tuple[Tensor, ...]:
        """Stack ``count`` results. Each of ``own`` has one row for every draw."""
        recording = self.prepare([rows[0] for rows in own], shared)
        if recording is None:
            return self._loop(count, own, shared)
        if count == 1:
            return tuple(out[None] for out in recording(*(rows[0] for rows in own), *shared))
        return torch.vmap(
            lambda _, *rows: recording(*rows, *shared),
            randomness="different" if self.independent else "same",
        )(torch.empty(count, 0), *own)

    def prepare(self, own: Sequence[Tensor], shared: Sequence[Tensor] = ()) -> Function | None:
        """Record for arguments like these, unless that is done already or cannot be."""
        key = tuple((tensor.shape, tensor.dtype) for tensor in (*own, *shared))
        if self.recordable and key not in self._recordings:
            try:
                with torch.set_grad_enabled(not self.independent):
                    self._recordings[key] = capture.batched(self._quietly, *own, *shared)
            except capture.Uncapturable:
                self.recordable = False
        return self._recordings[key] if self.recordable else None

    def _quietly(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with poutine.block(), pyro.validation_enabled(False):
            return self.fn(*tensors)

    def _loop(
        self, count: int, own: Sequence[Tensor], shared: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        results = [self._quietly(*(rows[draw] for rows in own), *shared) for draw in range(count)]
        return tuple(torch.stack(column) for column in zip(*results, strict=True))


def elements_saved(call: Callable[[], object]) -> int:
    """How many numbers ``call`` keeps for its backward pass: a measure of its time and memory."""
    total = 0

    def count(tensor: Tensor) -> Tensor:
        nonlocal total
        total += tensor.numel() if tensor.layout == torch.strided else tensor.shape[0]
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda kept: kept):
        call()
    return max(total, 1)


def chunks(count: int, elements: int) -> list[int]:
    """Split ``count`` draws of ``elements`` numbers each into batches of bounded memory."""
    size = max(1, CHUNK_ELEMENTS // elements)
    return [min(size, count - start) for start in range(0, count, size)]
