"""A captured function's value and gradient at many points, and iterations that use them."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence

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
_REPLAYED_OPERATOR = 5

Update = Callable[[Callable[[Tensor], tuple[Tensor, Tensor]], Sequence[Tensor]], Sequence[Tensor]]
"""Takes ``value_and_grad`` and a state, and returns new contents for the state's first tensors."""


class Pointwise(CapturedFunction):
    """The outputs of ``function`` at many values of its first argument.

    Points are mapped with vmap until that has cost as much as compiling would; then they loop in
    native code. ``elements`` is about how many numbers the function holds for one point.
    """

    def __init__(self, function: CapturedFunction, elements: int) -> None:
        super().__init__(function.graph, function.eps)
        size = self.graph.size
        self._calls_left = (_COMPILING + size * _COMPILED_OPERATOR) // (size * _MAPPED_OPERATOR + 1)
        quick = all(v.device.type == "cpu" for v in self.inputs.values) and self.eps <= _FLOAT32_EPS
        self._may_compile = quick and elements <= _FEW_ELEMENTS

    def at(self, points: Tensor, shared: Sequence[Tensor] = (), calls_to_come: int = 0) -> Result:
        """The results at the rows of ``points``, which all get the same noise.

        A caller that knows of ``calls_to_come`` has it compiled as soon as those would pay.
        """
        self._calls_left -= 1
        pays = self._may_compile and self._calls_left < calls_to_come and self.obstacle is None
        if self.compiled or pays:
            _load(self.inputs, [points[0].detach().clone(), *shared])
            if not self.compiled:
                self.compile()
        if self.compiled:
            self.inputs.draw()
            results = self._room_for(len(points))
            self._fill(results, {0: points.detach()})
            return results[:-1], results[-1]
        return self._mapped(points, shared)

    def _mapped(self, points: Tensor, shared: Sequence[Tensor]) -> Result:
        return self.map(len(points), [points], shared, independent=False)


class Gradient(Pointwise):
    """The first output of ``function``, and its gradient with respect to the first argument."""

    @torch.enable_grad()
    def _mapped(self, points: Tensor, shared: Sequence[Tensor]) -> Result:
        points = points.detach().requires_grad_()
        (values, *_), valid = super()._mapped(points, shared)
        return [values.detach(), _gradient(values.sum(), points)], valid

    @torch.enable_grad()
    def _evaluate(self, tensors: Sequence[Tensor]) -> Evaluation:
        point = tensors[0].detach().requires_grad_()
        (value, *_), valid, changes = self.graph([point, *tensors[1:]])
        return Evaluation([value.detach(), _gradient(value, point)], valid, changes)


class Iteration(CapturedFunction):
    """Applies ``update`` to ``state`` in place, as one graph with the gradients that it asks for.

    ``function`` takes one point and draws no noise. Its value is NaN at a row that is not valid.
    """

    def __init__(self, function: CapturedFunction, update: Update, state: Sequence[Tensor]) -> None:
        super().__init__(function.graph, function.eps)
        self._update, self._first = update, len(function.inputs.values)
        self.inputs = copy.copy(function.inputs)
        self.inputs.tensors = [*function.inputs.tensors, *state]
        _load(self.inputs, [state[0][0].clone()])
        self._spent = 0.0

    def advance(self, count: int) -> Tensor:
        """Iterate ``count`` times. False if an operator refused a value, and so held all rows."""
        if not self.compiled and self.obstacle is None:
            self._spent += count * self.program.size * _REPLAYED_OPERATOR
            if self.compilation.is_quick or self._spent > self.compilation.cold_cost:
                self.compile()
        return self.repeat(count)[1].all()

    def _run_batched(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        def one(point: Tensor) -> tuple[Tensor, Tensor]:
            (value, *_), valid, _changes = self.graph([point, *tensors[1 : self._first]])
            return value, valid

        @torch.enable_grad()
        def value_and_grad(points: Tensor) -> tuple[Tensor, Tensor]:
            points = points.detach().requires_grad_()
            values, valid = torch.vmap(one)(points)
            gradients = _gradient(values.sum(), points)
            return values.detach().to(points).where(valid.to(points.device), math.nan), gradients

        state = tensors[self._first :]
        for old, new in zip(state, self._update(value_and_grad, state), strict=False):
            old.copy_(new)
        return [state[0].new_ones((), dtype=torch.bool)]


def _load(inputs: Inputs, arguments: Sequence[Tensor]) -> None:
    """No guards watch the tensors from outside, so find their memory anew."""
    live = [tensor.detach().contiguous() for tensor in inputs.live(arguments)]
    inputs.tensors[: len(live)] = live


def _gradient(value: Tensor, point: Tensor) -> Tensor:
    if not value.requires_grad:
        return torch.zeros_like(point)
    return torch.autograd.grad(value, point, materialize_grads=True)[0]
