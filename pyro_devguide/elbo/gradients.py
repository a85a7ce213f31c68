"""Accumulate gradients so that a bad step can be taken back."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from pyro_devguide.elbo.accumulator import total


class PendingGradients:
    """Holds earlier ``.grad`` values aside while a step's own are computed and checked.

    Leaving the block adds the two together, or after an exception puts the earlier ones back.
    """

    def __init__(self) -> None:
        self._earlier: dict[Tensor, tuple[str, Tensor | None]] = {}

    def __enter__(self) -> PendingGradients:
        return self

    def watch(self, params: Mapping[str, Tensor]) -> None:
        for name, param in params.items():
            if param not in self._earlier:
                self._earlier[param] = name, param.grad
                param.grad = None

    def named(self) -> list[tuple[str, Tensor]]:
        return [(name, p.grad) for p, (name, _) in self._earlier.items() if p.grad is not None]

    def checksum(self) -> Tensor:
        """Zero if all is well, and NaN if some gradient may not be finite."""
        return total(grad for _, grad in self.named()).real * 0

    @torch.no_grad()
    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for param, (_name, earlier) in self._earlier.items():
            if error is not None or param.grad is None:
                param.grad = earlier
            elif earlier is not None:
                in_place = earlier.layout == torch.strided
                param.grad = earlier.add_(param.grad) if in_place else param.grad + earlier
