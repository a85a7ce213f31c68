"""Evaluate a Pyro program for many draws at once, whether or not it broadcasts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, cast

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.capture import Uncapturable
from pyro_devguide.capture.strict import excuse
from pyro_devguide.errors import INVALID
from pyro_devguide.rng import borrowed_generators, generator_states

if TYPE_CHECKING:
    from pyro_devguide.capture.function import CapturedFunction, Result
    from pyro_devguide.capture.transforms import Map

CHUNK_ELEMENTS = 2**23
"""How many numbers a batch of draws may hold."""
_WORTH_A_SECOND_LIBRARY = 2**32  # Operations, of which values alone would spare over half.


class Vectorized:
    """A function of one draw, applied to many.

    ``fn(*own, *shared)`` for one draw, captured once per shape and mapped over the draws.

    What cannot be captured runs in a Python loop.

    Args:
        independent: true for a sampler, whose draws each have their own random numbers. False for a
            density, whose points share them and have gradients.
        recordable: false if ``fn`` is known to depend on Python state that changes.
    """

    def __init__(
        self, fn: Callable[..., Sequence[Tensor]], *, independent: bool, recordable: bool = True
    ) -> None:
        self.fn, self.independent, self.recordable = fn, independent, recordable
        self.obstacle = "the model draws its rows or other random numbers outside torch"
        self._captured: dict[Any, CapturedFunction] = {}
        self._maps: dict[tuple[CapturedFunction, bool], Map] = {}

    def __call__(
        self, count: int, own: Sequence[Tensor] = (), shared: Sequence[Tensor] = ()
    ) -> Result:
        """Stack ``count`` results, with whether each passed its distributions' validation.

        Each of ``own`` has one row for every draw.
        """
        if (function := self.prepare([rows[0] for rows in own], shared)) is not None:
            return function.map(count, own, shared, self.independent)
        runs = [self._eagerly(*(rows[draw] for rows in own), *shared) for draw in range(count)]
        results, valid = zip(*runs, strict=True)
        outputs = [torch.stack(column) for column in zip(*results, strict=True)]
        return outputs, torch.tensor(valid, device=outputs[0].device)

    @torch.no_grad()
    def values(self, points: Tensor, shared: Sequence[Tensor], calls_to_come: int) -> Result:
        """A density's results at each row, in native code if so many calls pay for that."""
        if (slopes := self.mapped(points[0], shared, with_slopes=True)) is None:
            return self(len(points), [points], shared)
        work = slopes.executable and slopes.executable.work * len(points) * (1 + calls_to_come)
        if work and work < _WORTH_A_SECOND_LIBRARY:
            (both, *others), valid = slopes(points, shared)
            return [both[:, 0], *others], valid
        plain = cast("Map", self.mapped(points[0], shared, with_slopes=False))
        return plain(points, shared, math.inf if work else calls_to_come)

    @torch.enable_grad()
    def value_and_grad(self, points: Tensor, shared: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The first result at each row and its gradient; NaN where there is no density."""
        if (slopes := self.mapped(points[0], shared, with_slopes=True)) is not None:
            both = slopes(points, shared)[0][0].detach()
            both = both.where(both[:, :1] > -math.inf, math.nan)
            return both[:, 0], both[:, 1:].to(points.dtype)
        points = points.detach().requires_grad_()
        (values, *_), valid = self(len(points), [points], shared)
        gradients = torch.zeros_like(points)
        if values.requires_grad:
            (gradients,) = torch.autograd.grad(values.sum(), points, materialize_grads=True)
        return voided(values.detach(), valid), voided(gradients, valid)

    def mapped(self, point: Tensor, shared: Sequence[Tensor], with_slopes: bool) -> Map | None:
        """A density or its `Grad` as a `Map` over points like this one, if it can be captured."""
        if (function := self.prepare([point], shared)) is None:
            return None
        if (key := (function, with_slopes)) not in self._maps:
            from pyro_devguide.capture.transforms import Grad, Map

            self._maps[key] = Map(Grad(function) if with_slopes else function)
        return self._maps[key]

    def prepare(
        self, own: Sequence[Tensor], shared: Sequence[Tensor] = ()
    ) -> CapturedFunction | None:
        """Capture for arguments like these, unless that is done already or cannot be."""
        key = tuple((tensor.shape, tensor.dtype) for tensor in (*own, *shared))
        if self.recordable and key not in self._captured:
            try:
                self._captured[key] = self._capture(*own, *shared)
            except Uncapturable as error:
                self.give_up(str(error))
        return self._captured[key] if self.recordable else None

    def fault(self, *tensors: Tensor) -> Exception | None:
        """What validation raises in an ordinary run."""
        try:
            with borrowed_generators():
                self._quietly(*tensors)
        except INVALID as error:
            return error
        return None

    def give_up(self, obstacle: str) -> None:
        """Run in a Python loop from now on."""
        self.recordable, self.obstacle = False, obstacle

    def _capture(self, *examples: Tensor) -> CapturedFunction:
        try:
            # Imported here, so that a torch whose private interfaces have moved costs only speed.
            from pyro_devguide.capture.function import CapturedFunction
        except Exception as error:
            raise Uncapturable(excuse(error)) from error
        with torch.set_grad_enabled(not self.independent), _pyro.plain_safe_log():
            function = CapturedFunction.record(self._quietly, *examples)
        if function.graph.written:
            raise Uncapturable("it changes a tensor from outside in place")
        return function

    def _quietly(self, *tensors: Tensor) -> Sequence[Tensor]:
        """Callers look for numbers that are not finite themselves."""
        with poutine.block(), pyro.settings.context(validate_infer=False, validate_poutine=False):
            return self.fn(*tensors)

    def _eagerly(self, *tensors: Tensor) -> tuple[Sequence[Tensor], bool]:
        rewind = generator_states()
        try:
            return self._quietly(*tensors), True
        except INVALID:
            rewind()
        with pyro.validation_enabled(False):
            return self._quietly(*tensors), False


def voided(values: Tensor, valid: Tensor) -> Tensor:
    """``values`` with NaN in the rows that are not valid.

    It is added, so that a compiled backward pass need not wait for the verdict.
    """
    blanks = torch.where(valid.to(values.device), 0.0, torch.nan).to(values.dtype)
    return values + blanks.view(-1, *[1] * (values.dim() - 1))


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


def rounding_noise(compute: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
    """About how far rounding moves each entry of some results, on the CPU."""
    from pyro_devguide.capture.rounding import rounding_errors

    trials = islice(rounding_errors(compute, ulps=0.5), 2)
    return list(map(torch.maximum, *trials))
