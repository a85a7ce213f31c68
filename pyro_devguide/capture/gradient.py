"""A captured function's value and gradient at many points."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_devguide.capture.batch.graph import Evaluation
from pyro_devguide.capture.batch.inputs import Inputs
from pyro_devguide.capture.function import CapturedFunction, Result

# Rough costs in microseconds. Only counts decide, so that a seed reproduces a run.
_MAPPED_OPERATOR = 80
_COMPILING, _COMPILED_OPERATOR = 3e5, 1200
_FEW_ELEMENTS = 1 << 17  # Past this, vmap's overhead is small, and its larger products win.
_FLOAT32_EPS = torch.finfo(torch.float32).eps


class Gradient(CapturedFunction):
    """The first output of ``function``, and its gradient with respect to the first argument.

    Points are mapped with vmap until that has cost as much as compiling would; then they loop in
    native code. ``elements`` is about how many numbers the function holds for one point.
    """

    def __init__(self, function: CapturedFunction, elements: int) -> None:
        super().__init__(function.graph, function.eps)
        size = self.graph.size
        self._calls_left = (_COMPILING + size * _COMPILED_OPERATOR) // (size * _MAPPED_OPERATOR + 1)
        quick = all(v.device.type == "cpu" for v in self.inputs.values) and self.eps <= _FLOAT32_EPS
        self._may_compile = quick and elements <= _FEW_ELEMENTS

    def at(self, points: Tensor, shared: Sequence[Tensor] = ()) -> Result:
        """The values and gradients at the rows of ``points``, which all get the same noise."""
        self._calls_left -= 1
        if self._may_compile and self._calls_left < 0 and self.obstacle is None:
            _load(self.inputs, [points[0].detach().clone(), *shared])
            if not self.compiled:
                self.compile()
        if self.compiled:
            self.inputs.draw()
            results = self._room_for(len(points))
            self._fill(results, {0: points.detach()})
            return results[:-1], results[-1]
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            (values, *_), valid = self.map(len(points), [points], shared, independent=False)
            return [values.detach(), _gradient(values.sum(), points)], valid

    @torch.enable_grad()
    def _evaluate(self, tensors: Sequence[Tensor]) -> Evaluation:
        point = tensors[0].detach().requires_grad_()
        (value, *_), valid, changes = self.graph([point, *tensors[1:]])
        return Evaluation([value.detach(), _gradient(value, point)], valid, changes)

    def _sensitive(self) -> list[Tensor]:
        return self.inputs.tensors[:1]


def _load(inputs: Inputs, arguments: Sequence[Tensor]) -> None:
    """No guards watch the tensors from outside, so find their memory anew."""
    live = [tensor.detach().contiguous() for tensor in inputs.live(arguments)]
    inputs.tensors[: len(live)] = live


def _gradient(value: Tensor, point: Tensor) -> Tensor:
    if not value.requires_grad:
        return torch.zeros_like(point)
    return torch.autograd.grad(value, point, materialize_grads=True)[0]
