"""A recorded loss, its gradients and an update, as one captured function."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from pyro_devguide.capture import agreement
from pyro_devguide.capture.batch.graph import BatchedGraph, Evaluation
from pyro_devguide.capture.batch.inputs import Bundle, Inputs
from pyro_devguide.capture.collector import collector_paused
from pyro_devguide.capture.excerpt import Excerpt
from pyro_devguide.capture.fork import Prelude
from pyro_devguide.capture.function import CapturedFunction, gradients_of
from pyro_devguide.capture.ir.builder import Builder
from pyro_devguide.capture.ir.passes import assume_reads, upstream
from pyro_devguide.capture.ir.tape import Tape, Uncapturable, Value, Window
from pyro_devguide.capture.record.memory import memory_order
from pyro_devguide.capture.record.noise import shorten_permutations
from pyro_devguide.capture.record.recording import Recording
from pyro_devguide.capture.runtime.base import Compilation
from pyro_devguide.capture.tiering import Work

_Gradient = TypeVar("_Gradient", Window, Tensor)


class Disagreement(Exception):
    """The batched graph did not reproduce the step that was recorded."""


class Update(Protocol):
    """An optimiser that can run inside the graph."""

    @property
    def bundles(self) -> Sequence[Bundle]: ...

    @property
    def state(self) -> Sequence[Tensor]: ...

    def changes(self, gradients: Sequence[Tensor]) -> Sequence[tuple[Tensor, Tensor]]:
        """Given a gradient for each bundle, return tensors to overwrite and their new values."""


class Step(CapturedFunction):
    """A recorded loss with its gradients and an optimiser's update, as one function.

    Its outputs are the loss, the gradients that ``update`` does not consume, and what is kept.

    A run is also not valid if a gradient is not finite. The loss is then NaN, so that reading it
    is the only wait for the device. ``at_once`` says whether to compile now, and so spare the
    work of making a replay.

    A step assumes that its code would read into Python what it read when recorded. One that
    ``forks`` leaves that to its caller, who asks the ``prelude``. The ``excerpt`` computes
    those of the kept tensors that are wanted ``with_history`` in autograd.
    """

    _loss = 0

    @collector_paused()
    def __init__(
        self,
        recording: Recording,
        update: Update | None = None,
        at_once: Callable[[Work, Compilation], bool] = lambda work, compilation: False,
        forks: bool = False,
        with_history: Sequence[int] = (),
    ) -> None:
        tape = recording.tape
        self.recorded_operators = tape.calls
        self.joint, self.check_of_draws = recording.joint, recording.check_of_draws
        self.reads = list(tape.reads.values())
        if self.reads and _draws(tape, list(tape.reads)):
            line = next(read.line for w, read in tape.reads.items() if _draws(tape, [w]))
            raise Uncapturable(f"it branches on a draw that cannot be repeated ({line})")
        self.prelude = Prelude(tape, recording.arguments) if forks and self.reads else None
        if self.prelude is None:
            assume_reads(tape, recording.passes)
            shorten_permutations(tape)
        self.excerpt = Excerpt(recording, with_history) if with_history else None
        self._update, self._updated = update, len(update.bundles) if update else 0
        inputs = Inputs(tape, recording.arguments, update.bundles if update else ())
        self._trained = [
            i
            for i, members in enumerate(inputs.members)
            if i < self._updated or any(value in recording.gradients for value in members)
        ]
        self._leaves = [
            [(tape.inputs[v].tensor, v in recording.gradients) for v in inputs.members[i]]
            for i in self._trained[self._updated :]
        ]
        kept = [window._replace(detached=True) for window in tape.kept]
        self._kept = len(kept)
        outputs = [*self._outputs(recording, inputs), *kept]
        graph = BatchedGraph(tape, inputs, outputs, recording.passes)
        super().__init__(graph, agreement.precision_of(tape))
        self.batched_operators = graph.size
        self._check_against_eager(recording)
        inputs.tensors.extend(update.state if update else ())
        self.work = Work(self.recorded_operators, self.program.size, self.program.elements)
        if at_once(self.work, self.compilation):
            self.compile()
        _ = self.backend
        del self.graph  # It holds the whole recording, and there is now a back end to compare with.

    @property
    def consumes_gradients(self) -> bool:
        return not self._leaves

    def gradients(self, outputs: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Pair each leaf that the update left alone with its gradient from a run."""
        pairs = []
        for leaves, flat in zip(self._leaves, outputs[1:], strict=False):
            pieces = flat.clone().reshape(-1).split([leaf.numel() for leaf, _ in leaves])
            for (leaf, used), piece in zip(leaves, pieces, strict=True):
                if used:
                    pairs.append((leaf, piece.as_strided(leaf.shape, leaf.stride())))
        return pairs

    def kept(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return outputs[len(outputs) - self._kept :]

    def _outputs(self, recording: Recording, inputs: Inputs) -> list[Window]:
        """The loss, and the gradients if they were recorded."""
        tape = recording.tape
        outputs = [tape.outputs[0]._replace(shape=(), strides=())]
        if not self.joint:
            return outputs
        builder = Builder(tape, recording.passes)
        found = dict(zip(recording.gradients, tape.outputs[1:], strict=True))
        for i in self._trained:
            pieces = [
                _in_memory_order(found[v], tape.inputs[v].tensor)
                if v in found
                else builder.number(0, v.dtype, v.device).whole().expand(v.shape)
                for v in inputs.members[i]
            ]
            outputs.append(builder.concat(pieces, inputs.values[i].shape))
        return [window._replace(detached=True) for window in outputs]

    def _differentiate(self, tensors: Sequence[Tensor], recorded_draws: bool = False) -> Evaluation:
        if self.joint:
            return self.graph(tensors, recorded_draws)
        live = list(tensors)
        for i in self._trained:
            live[i] = live[i].detach().requires_grad_()
        (loss, *kept), valid, changes = self.graph(live, recorded_draws)
        gradients = gradients_of(loss, [live[i] for i in self._trained])
        return Evaluation([loss.detach(), *gradients, *kept], valid, changes)

    def _evaluate(self, tensors: Sequence[Tensor]) -> Evaluation:
        outputs, valid, changes = self._differentiate(tensors)
        loss, *gradients = outputs[: len(outputs) - self._kept]
        with torch.no_grad():
            sums = (g.sum(dtype=torch.promote_types(g.dtype, torch.float32)) for g in gradients)
            # A sum is finite only if all its terms are.
            total = sum((each.to(loss.device) for each in sums), loss)
            valid = valid & (total.abs() < math.inf)
            if self._update is not None:
                changes += self._update.changes(gradients[: self._updated])
            loss = torch.where(valid, loss, math.nan)
        return Evaluation([loss, *gradients[self._updated :], *self.kept(outputs)], valid, changes)

    def _check_against_eager(self, recording: Recording) -> None:
        def run() -> list[Tensor]:
            outputs, valid, _ = self._differentiate(self.inputs.tensors, True)
            return [valid, *outputs[: len(outputs) - self._kept]]

        def eager_gradient(value: Value) -> Tensor:
            if value not in recording.gradients:
                return torch.zeros(value.size, dtype=value.dtype, device=value.device)
            leaf = recording.tape.inputs[value].tensor
            return _in_memory_order(recording.gradients[value], leaf).reshape(-1)

        members, expected = self.inputs.members, [torch.tensor(True), recording.loss]
        expected += [torch.cat(list(map(eager_gradient, members[i]))) for i in self._trained]
        if not agreement.agree(run(), expected, self.eps, 1, lambda: run):
            raise Disagreement("the batched graph did not reproduce the eager loss and gradients")


def _draws(tape: Tape, windows: Sequence[Window]) -> bool:
    return any(node.drawn for node in upstream(tape, windows).nodes)


def _in_memory_order(gradient: _Gradient, leaf: Tensor) -> _Gradient:
    order = memory_order(leaf)
    return gradient if order is None else gradient.permute(order)
