"""Computes a part of a tape again under autograd, for results that must have a history there."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_devguide.capture import agreement
from pyro_devguide.capture.batch.graph import BatchedGraph
from pyro_devguide.capture.batch.inputs import Inputs
from pyro_devguide.capture.function import gradients_of
from pyro_devguide.capture.ir.passes import upstream
from pyro_devguide.capture.ir.tape import FOR_A_PART, Uncapturable
from pyro_devguide.capture.record.autograd import hooks_set_aside
from pyro_devguide.capture.record.noise import Held
from pyro_devguide.capture.record.recording import Recording

_KEEPS = "it keeps a tensor that may be differentiated later, and"


class Excerpt:
    """The operators that lead to the tensors at some ``places`` among those that a run kept."""

    def __init__(self, recording: Recording, places: Sequence[int]) -> None:
        tape, self.places = recording.tape, places
        windows = [tape.kept[i] for i in places]
        part = upstream(tape, windows)
        if any(node.drawn for node in part.nodes):
            raise Uncapturable(f"{_KEEPS} that depends on a draw which cannot be repeated")
        if not part.inputs.keys().isdisjoint(tape.writes):
            raise Uncapturable(f"{_KEEPS} that depends on one which the step changes in place")
        self.inputs = Inputs(part, recording.arguments)
        self._graph = BatchedGraph(part, self.inputs, windows, FOR_A_PART)
        self._draws = [i for i, value in enumerate(tape.noise) if value in part.noise]
        if recording.joint and not self._has_the_gradients_of(recording):
            raise Uncapturable(f"{_KEEPS} that has a custom gradient")

    def __call__(self, arguments: Sequence[Tensor], noise: Held) -> list[Tensor]:
        """Its results on the ``noise`` of a run, before the parameters are updated."""
        self.inputs.hold({i: noise[draw] for i, draw in enumerate(self._draws)})
        self.inputs.draw(anew=False)
        return self._run(arguments)

    def _run(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        tensors = self.inputs.live(arguments)
        noise = (each.clone() for each in self.inputs.tensors[len(tensors) :])
        return self._graph([*tensors, *noise]).outputs

    def _has_the_gradients_of(self, recording: Recording) -> bool:
        def total(tensors: Sequence[Tensor]) -> Tensor:
            # Unequal weights, since a plain sum of probabilities has no gradient.
            flat = torch.cat([tensor.reshape(-1).to(recording.loss) for tensor in tensors])
            return flat @ torch.arange(1, len(flat) + 1).to(flat).sin()

        leaves, kept = list(recording.leaves.values()), [recording.kept[i] for i in self.places]
        with hooks_set_aside(leaves):
            found = gradients_of(total(self._run(recording.arguments)), leaves)
            expected = gradients_of(total(kept), leaves)
        return agreement.agree(found, expected, agreement.precision_of(recording.tape))
