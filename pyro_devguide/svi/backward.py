"""Makes a ``loss_and_grads``, which calls ``backward`` and returns numbers, a loss to record."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_devguide.capture.record.numbers import FollowedNumber

_SEE_GRADIENTS = {
    *(Tensor.grad.__get__, Tensor.grad.__set__),  # type: ignore[union-attr]
    *(Tensor.backward, torch.autograd.backward, torch.autograd.grad),
}
_RARE_OPTIONS = "create_graph", "inputs"


class OwnBackward:
    """A tensor with the value that ``loss_and_grads`` returns, and the gradient that it leaves.

    A result that is no finite number, such as a pair of losses, is kept for `result` to give.
    """

    def __init__(self, loss_and_grads: Callable) -> None:
        self.loss_and_grads = loss_and_grads
        self._parts = _Parts()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        with _Postponed() as postponed:
            result = self.loss_and_grads(*args, **kwargs)
        surrogates = [loss for loss, _ in postponed.calls]
        like = surrogates[0] if surrogates else torch.zeros(())
        if type(result) is tuple or (type(result) is float and math.isinf(result)):
            result = self._parts.keep(result, like)
        zeros = (each.reshape(()) - each.detach().reshape(()) for each in surrogates)
        return sum(zeros, _as_tensor(result, like))

    def result(self, loss: float) -> Any:
        """What ``loss_and_grads`` would have returned for the last run, whose value is ``loss``."""
        parts = self._parts
        if parts.values is None:
            return loss
        return tuple(parts.values.tolist()) if parts.is_tuple else parts.values.item()


class _Parts:
    """A tensor that each run writes, and so each graph too."""

    def __init__(self) -> None:
        self.values: Tensor | None = None
        self.is_tuple = False

    def keep(self, result: Any, like: Tensor) -> Tensor:
        """Returns the sum of what is finite."""
        self.is_tuple = type(result) is tuple
        values = torch.stack([_as_tensor(x, like) for x in (result if self.is_tuple else [result])])
        if self.values is None:
            self.values = torch.zeros_like(values)
        self.values.copy_(values)
        return values.masked_fill(values.isinf(), 0).sum()


def _as_tensor(number: Any, like: Tensor) -> Tensor:
    value = number.tensor if type(number) is FollowedNumber else number
    return torch.as_tensor(value, dtype=like.dtype, device=like.device).detach().reshape(())


class _Postponed(TorchFunctionMode):
    """Collects calls of ``backward``. If the code then looks at gradients, they are all made."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, dict]] = []
        self._postponing = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SEE_GRADIENTS and self._postponing:
            plain = kwargs.get("gradient") is None and not any(map(kwargs.get, _RARE_OPTIONS))
            if func is Tensor.backward and plain and args[0].numel() == 1 and args[0].requires_grad:
                self.calls.append((args[0], kwargs))
                return None
            if self.calls or func is Tensor.backward:
                self._postponing = False
                while self.calls:
                    loss, options = self.calls.pop(0)
                    loss.backward(**options)
        return func(*args, **kwargs)
