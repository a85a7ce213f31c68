"""A small function of our own that updates tensors in place, replayed or compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from pyro_devguide.capture import agreement
from pyro_devguide.capture.backends import inductor
from pyro_devguide.capture.backends.program import Program, Runner


class Routine:
    """Calling it runs ``function(tensors)``, which must read no other tensor that changes."""

    def __init__(
        self, function: Callable[[Sequence[Tensor]], Sequence[Tensor]], tensors: list[Tensor]
    ) -> None:
        self._program, self._tensors = Program(function, tensors), tensors
        del self._program.first_results
        self._runner: Runner = self._program.replay
        self.may_compile = True

    def __call__(self) -> None:
        self._runner(self._tensors)

    def compile(self) -> None:
        """Move up to Inductor, if that works and gives the same result."""
        self.may_compile = False
        compilation = inductor.Compilation(self._program, self._tensors)
        if compilation.obstacle is None:
            with suppress(Exception):
                runner, expected = compilation.run(self._tensors), self._trial(self._runner)
                eps = agreement.precision(tensor.dtype for tensor in expected)
                if agreement.agree(lambda: self._trial(runner), expected, [], eps):
                    self._runner = runner

    @torch.no_grad()
    def _trial(self, runner: Runner) -> list[Tensor]:
        """What a run writes, on copies."""
        copies = [tensor.clone() for tensor in self._tensors]
        runner(copies)
        return [copies[i] for i in self._program.written]
