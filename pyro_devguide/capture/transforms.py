"""New functions from a captured one: its `Grad`, a `Map` over points, and a `Repeat`ed update."""

from __future__ import annotations

import copy
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from pyro_devguide.capture import tiering
from pyro_devguide.capture.batch.graph import Evaluation
from pyro_devguide.capture.function import CapturedFunction, Result, gradients_of
from pyro_devguide.capture.ir.calls import CALL, CALLEES
from pyro_devguide.capture.runtime.executable import Executable
from pyro_devguide.capture.runtime.workspace import Workspace

Iteration = Callable[
    [Callable[[Tensor], tuple[Tensor, Tensor]], Sequence[Tensor]], Sequence[Tensor]
]
"""Takes ``value_and_grad`` and a state, and returns new contents for the state's first tensors."""

_FLOAT32_EPS = torch.finfo(torch.float32).eps
_keys = itertools.count()


def is_watched() -> bool:
    """Whether a mode, such as a recording's, has to see each operator."""
    return torch._C._len_torch_dispatch_stack() > 0


class Grad(CapturedFunction):
    """Like a log density ``function``, but its first output also has the gradient.

    That is a vector: the value, and then its slopes in the first argument. Where the function is
    not valid or is NaN, those are ``-inf`` and zero.
    """

    def __init__(self, function: CapturedFunction) -> None:
        super().__init__(function.graph, function.eps)

    @torch.enable_grad()
    def map(
        self, count: int, own: Sequence[Tensor], shared: Sequence[Tensor], independent: bool
    ) -> Result:
        points = own[0].detach().requires_grad_()
        (values, *others), valid = super().map(count, [points], shared, independent)
        return [_with_slopes(values, points, valid), *others], valid

    @torch.enable_grad()
    def _evaluate(self, tensors: Sequence[Tensor]) -> Evaluation:
        point = tensors[0].detach().requires_grad_()
        (value, *others), valid, changes = self.graph([point, *tensors[1:]])
        return Evaluation([_with_slopes(value, point, valid), *others], valid, changes)


def _with_slopes(values: Tensor, points: Tensor, valid: Tensor) -> Tensor:
    (slopes,) = gradients_of(values.sum(), [points])
    values = values.detach().to(points.device)[..., None]
    possible = valid.to(points.device)[..., None] & (values > -math.inf)
    return torch.cat([values.where(possible, -math.inf), slopes.where(possible, 0.0)], -1)


class Map:
    """A captured function over a batch of points.

    ``function`` at many values of its first argument, which all get the same noise.

    Points are mapped with vmap until compiling pays, and then loop in native code. For that, each
    thread has a workspace of its own.
    """

    def __init__(self, function: CapturedFunction) -> None:
        self.function, self._calls = function, 0
        self.executable: Executable | None = None
        self._threads, self._key = threading.local(), next(_keys)
        on_cpu = all(value.device.type == "cpu" for value in function.inputs.values)
        self._may_compile = on_cpu and function.eps <= _FLOAT32_EPS
        CALLEES[self._key] = self

    def __call__(
        self, points: Tensor, shared: Sequence[Tensor] = (), calls_to_come: float = 0
    ) -> Result:
        """A caller that knows of ``calls_to_come`` has it compiled as soon as those would pay."""
        function, self._calls = self.function, self._calls + 1
        if is_watched():
            return function.map(len(points), [points], shared, independent=False)
        if self._may_compile and tiering.mapping_is_slower(
            function.graph, self._calls + calls_to_come
        ):
            self.compile(points[0], shared)
        if self.executable is None:
            return function.map(len(points), [points], shared, independent=False)
        workspace, point = self.workspace()
        if function.inputs.noise_size:
            function.inputs.draw()
        results = function.room_for(len(points))
        tensors = [point, *self.other_inputs(shared)]
        function.fill(results, {0: points.detach()}, workspace, tensors)
        return results[:-1], results[-1]

    def compile(self, point: Tensor, shared: Sequence[Tensor] = ()) -> None:
        """Try native code out at ``point``. That proves nothing, and waits, if it is not valid."""
        function = self.function
        if self._may_compile:
            function.inputs.tensors[:] = [point.detach().clone(), *self.other_inputs(shared)]
            function.compile()
            self._may_compile = not function.compiled and function.obstacle is None
            if function.compiled:
                self.executable = getattr(function.backend, "executable", None)

    def confirm(self, point: Tensor) -> None:
        """Try native code out again. Near a mode, where terms cancel, a small error shows."""
        if self.executable is not None:
            self.function.inputs.tensors[:] = [point.detach().clone(), *self.other_inputs()]
            self.function.confirm()
            self.executable = self.executable if self.function.compiled else None

    @property
    def can_be_called(self) -> bool:
        """Whether `call` may stand for it, in a graph or with no lock."""
        return self.executable is not None and not self.function.inputs.noise_size

    def call(self, points: Tensor) -> Tensor:
        """The first output, as one operator that a recording can keep."""
        return CALL(points.detach(), self._key)

    def workspace(self) -> tuple[Workspace, Tensor]:
        """This thread's, and the tensor that holds its point."""
        if not hasattr(self._threads, "own"):
            self._threads.own = self.new_workspace()
        return self._threads.own

    def new_workspace(self) -> tuple[Workspace, Tensor]:
        point = torch.empty_like(self.function.inputs.tensors[0])
        return Workspace(self.executable), point  # type: ignore[arg-type]

    def other_inputs(self, shared: Sequence[Tensor] = ()) -> list[Tensor]:
        """No guards watch the tensors from outside, so their memory is found anew."""
        inputs = self.function.inputs
        live = inputs.live([inputs.tensors[0], *shared])
        return [*(each.detach().contiguous() for each in live[1:]), *inputs.tensors[len(live) :]]


class Repeat(CapturedFunction):
    """Applies ``update`` to ``state`` in place, as one graph with the gradients that it asks for.

    ``slopes`` maps a `Grad` that draws no noise. Its native code is called, if it has any.
    """

    def __init__(self, slopes: Map, update: Iteration, state: Sequence[Tensor]) -> None:
        function = slopes.function
        super().__init__(function.graph, function.eps)
        self._slopes, self._update, self._first = slopes, update, len(function.inputs.values)
        self.inputs = copy.copy(function.inputs)
        self.inputs.tensors = [state[0][0].clone(), *slopes.other_inputs(), *state]
        self._runs = 0

    def advance(self, count: int) -> Tensor:
        """Iterate ``count`` times. False if an operator refused a value, and so held all rows."""
        self._runs += count
        if not self.compiled and self.obstacle is None:
            way = self.compilation
            if way.is_quick or tiering.replaying_is_slower(self._runs, self.program.size, way):
                self.compile()
        return self.repeat(count)[1].all()

    def _run_batched(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        def one(point: Tensor) -> tuple[Tensor, Tensor]:
            (value, *_), valid, _changes = self.graph([point, *tensors[1 : self._first]])
            return value, valid

        def looped(points: Tensor) -> Iterator[Tensor]:
            return map(torch.stack, zip(*map(one, points), strict=True))

        @torch.enable_grad()
        def value_and_grad(points: Tensor) -> tuple[Tensor, Tensor]:
            if self._slopes.can_be_called:
                both = self._slopes.call(points)
            else:
                mapped = torch.vmap(one) if self.graph.can_be_mapped else looped
                values, valid = mapped(points := points.detach().requires_grad_())
                both = _with_slopes(values, points, valid)
            return both[:, 0].to(points.dtype), both[:, 1:].to(points.dtype)

        state = tensors[self._first :]
        for old, new in zip(state, self._update(value_and_grad, state), strict=False):
            old.copy_(new)
        return [state[0].new_ones((), dtype=torch.bool)]
