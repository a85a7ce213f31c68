"""Measures how far rounding can move a computation, by repeating it with random rounding errors.

This is stochastic arithmetic. It sees cancellation wherever it happens, needs no wider dtype, and
works for any code that is made of torch's operators.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from pyro_devguide.calls import tensors_among
from pyro_devguide.capture.record.noise import Interceptor
from pyro_devguide.rng import borrowed_generators

Computation = Callable[[], Sequence[Tensor]]

# These subtract a mean of their own. The bias of a layer before one has a gradient of zero.
_CENTRING = {f"native_{kind}_norm_backward" for kind in ("batch", "layer", "group")}
_SPARE_NOISE = 1 << 16
_is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]


def rounding_errors(compute: Computation, ulps: float, eps: float = 0.0) -> Iterator[list[Tensor]]:
    """For one trial after another, how far each entry of the results has moved, on the CPU.

    Each operator is off by up to ``ulps`` times ``eps``, or its own dtype's if that is larger.
    """

    def results(rounding: _Rounding) -> list[Tensor]:
        with borrowed_generators(), rounding:
            found = compute()
        return [each.detach().cpu().to(torch.float64, copy=True) for each in found]

    exact: list[Tensor] = []
    first = results(_Rounding(0.0, eps, exact, 0))
    for seed in count():
        pairs = zip(results(_Rounding(ulps, eps, exact, seed)), first, strict=True)
        yield [(new - old).abs().nan_to_num(0.0, 0.0) for new, old in pairs]


class _Rounding(Interceptor):
    """Gives each operator's results a random error.

    A run with no error leaves its flags and indices in ``exact``. Later runs take them from there,
    so that they pass the same validation and take the same branches.
    """

    def __init__(self, ulps: float, eps: float, exact: list[Tensor], seed: int) -> None:
        super().__init__()
        self.ulps, self.eps, self.exact, self._earlier = ulps, eps, exact, iter(exact)
        self._generator = torch.Generator().manual_seed(seed)
        self._pool, self._starts = torch.empty(0, device="cpu"), random.Random(seed)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        operands = [each for each in tensors_among(args) if each.is_floating_point()]
        if op.is_view or op._schema.is_mutable or not operands:
            return result
        for tensor in tensors_among([result]):
            is_dense = tensor.layout is torch.strided and tensor.numel() and not tensor.is_complex()
            if not is_dense or any(_is_alias(tensor, each) for each in operands):
                continue
            if not tensor.is_floating_point():
                self._repeat(tensor)
            elif self.ulps:
                self._disturb(tensor, max(map(Tensor.numel, operands)) / tensor.numel())
                if op._opname in _CENTRING:
                    self._shift(tensor)
        return result

    def _repeat(self, tensor: Tensor) -> None:
        if not self.ulps:
            self.exact.append(tensor.clone())
        elif (earlier := next(self._earlier, tensor)).shape == tensor.shape:
            tensor.copy_(earlier)

    def _disturb(self, tensor: Tensor, terms: float) -> None:
        """The error of a long sum depends on the order of its ``terms``."""
        size = self.ulps * max(1.0, terms**0.5 / 16) * max(self.eps, torch.finfo(tensor.dtype).eps)
        tensor.mul_(self._noise(tensor.numel()).view(tensor.shape).to(tensor).mul(size).add_(1))

    def _noise(self, count: int) -> Tensor:
        """Numbers between -1 and 1, cut from one pool, since drawing would take most of a trial."""
        if len(self._pool) < count + _SPARE_NOISE:
            self._pool = torch.empty(2 * count + _SPARE_NOISE, device="cpu")
            self._pool.uniform_(-1, 1, generator=self._generator)
        start = self._starts.randrange(len(self._pool) - count)
        return self._pool[start : start + count]

    def _shift(self, tensor: Tensor) -> None:
        """An error that all entries share, and that therefore does not average out in their sum."""
        size = self.ulps * max(self.eps, torch.finfo(tensor.dtype).eps)
        tensor.add_(
            size * self._starts.uniform(-1, 1) * tensor.nan_to_num(0.0, 0.0, 0.0).abs().max()
        )
