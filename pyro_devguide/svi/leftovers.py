"""Notices gradients that a backward pass of the user's own has left in ``.grad`` before a step.

Pyro's step adds to them, which an update inside a graph would not.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_devguide.capture.guards.watch import MANY_LEAVES, Gauge, Slot


class Leftovers:
    """The ``.grad`` of the first parameters. Values are read only after they have been touched."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters[:MANY_LEAVES]
        self.watched: list[Slot | Gauge] = []

    def any(self) -> bool:
        if self.watched and not any(each.changed() for each in self.watched):
            return False
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        flags = [each.to_dense().any().to(gradients[0].device) for each in gradients]
        if flags and torch.stack(flags).any():
            return True
        self.watched = [Slot(getattr, p, "grad", p.grad, "", False) for p in self._parameters]
        self.watched += [Slot(getattr, g, "_version", g._version, "", False) for g in gradients]
        return False
