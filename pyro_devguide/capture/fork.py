"""Tells, before a graph runs, which way the recorded code would go."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from pyro_devguide.capture import agreement
from pyro_devguide.capture.batch.graph import BatchedGraph
from pyro_devguide.capture.batch.inputs import Inputs
from pyro_devguide.capture.function import CapturedFunction
from pyro_devguide.capture.ir.passes import upstream
from pyro_devguide.capture.ir.tape import FOR_A_PART, Tape
from pyro_devguide.capture.record.noise import Held


def outcomes(values: Sequence[Tensor]) -> list[str]:
    """What Python saw, in a form that can be hashed and in which NaN equals itself."""
    return [repr(value.tolist()) for value in values]


class Prelude:
    """The part of a tape that computes the values which its code read into Python.

    Up to the first that differs from the recorded one, these are what the code would read now.
    """

    def __init__(self, tape: Tape, arguments: Sequence[Tensor]) -> None:
        reads = [window._replace(detached=True) for window in tape.reads]
        part = upstream(tape, reads)
        self.inputs = Inputs(part, arguments)
        graph = BatchedGraph(part, self.inputs, reads, FOR_A_PART)
        self._function = CapturedFunction(graph, agreement.precision_of(tape))
        self._draws = [i for i, value in enumerate(tape.noise) if value in part.noise]
        self._drawn_by = [read.draws for read in tape.reads.values()]
        _ = self._function.backend  # Made now, while a fault can still be met by an eager step.

    def __call__(self, arguments: Sequence[Tensor], held: Held) -> list[str] | None:
        """The outcomes on the ``held`` noise and new noise. None if an operator failed."""
        self.inputs.hold({i: held[draw] for i, draw in enumerate(self._draws) if draw in held})
        values, valid = self._function(*arguments)
        return outcomes(values) if valid else None

    def noise(self, reads: int) -> dict:
        """What the last call drew for so many reads. Whatever runs next must draw the same."""
        pairs = zip(self._draws, self.inputs.drawn().values(), strict=True)
        return {draw: noise for draw, noise in pairs if draw < self._drawn_by[reads - 1]}
