"""A recorded loss, its gradients and an update, as one graph that has proved itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from pyro_devguide.capture import agreement
from pyro_devguide.capture.backends import cudagraph, inductor
from pyro_devguide.capture.backends.program import Program, Runner
from pyro_devguide.capture.batch.inputs import Bundle, Inputs
from pyro_devguide.capture.batch.plan import Plan
from pyro_devguide.capture.ir.builder import Builder
from pyro_devguide.capture.ir.passes import fingerprint
from pyro_devguide.capture.ir.tape import Uncapturable, Value, Window
from pyro_devguide.capture.record.memory import memory_order
from pyro_devguide.capture.record.recording import Recording, collector_paused
from pyro_devguide.errors import first_line
from pyro_devguide.placement.rng import borrowed_generators

aten = torch.ops.aten


class Disagreement(Uncapturable):
    """A graph did not reproduce the step that it was made from."""


class Update(Protocol):
    """An optimiser that can run inside the graph."""

    @property
    def bundles(self) -> Sequence[Bundle]: ...

    @property
    def state(self) -> Sequence[Tensor]: ...

    def changes(self, gradients: Sequence[Tensor]) -> Sequence[tuple[Tensor, Tensor]]:
        """Given a gradient for each bundle, return tensors to overwrite and their new values."""


class Step:
    """Runs in place of the recorded function.

    A run returns the loss, or NaN if an assumption failed or a gradient is not finite. In that
    case it has changed nothing. Gradients that ``update`` does not consume follow the loss.
    """

    @collector_paused()
    def __init__(self, recording: Recording, update: Update | None = None) -> None:
        tape = recording.tape
        self.recorded_operators = tape.calls
        self.branch, self.branch_varies = tape.branch, tape.branch_varies
        self.fingerprint, self.joint = fingerprint(tape), recording.joint
        if tape.branch_varies and any(node.drawn for node in tape.nodes):
            raise Uncapturable(f"it branches on a draw that cannot be repeated ({tape.branch})")
        self._failed = recording.loss.new_full((), math.nan)
        self._update, self._updated = update, len(update.bundles) if update else 0
        self.inputs = inputs = Inputs(tape, recording.arguments, update.bundles if update else ())
        self._members = [inputs.pools.get(value, [value]) for value in inputs.values]
        self._trained = [
            i
            for i, members in enumerate(self._members)
            if i < self._updated or any(value in recording.gradients for value in members)
        ]
        self._written = [i for i, members in enumerate(self._members) if members[0] in tape.writes]
        self._leaves = [
            [(tape.inputs[v].tensor, v in recording.gradients) for v in self._members[i]]
            for i in self._trained[self._updated :]
        ]
        results = (value for node in tape.nodes for value in node.outputs if value is not None)
        self._eps = agreement.precision({value.dtype for value in results})

        plan = self._plan(recording)
        self.batched_operators = plan.size
        self._check_against_eager(plan, recording)
        inputs.tensors.extend(update.state if update else ())
        with borrowed_generators():
            self.program = Program(lambda tensors: self._step(plan, tensors), inputs.tensors)
        self._check(self.program.replay, self.program.first_results, "replaying it")
        del self.program.first_results, self._members
        self._runner: Runner = self.program.replay
        self.backend = "replay"
        self.compilation = inductor.Compilation(self.program, inputs.tensors)
        self.obstacle = self.compilation.obstacle

    @property
    def consumes_gradients(self) -> bool:
        return not self._leaves

    def run(self) -> Sequence[Tensor]:
        """Take a step on the loaded arguments, with new noise."""
        self.inputs.draw()
        try:
            results = self._runner(self.inputs.tensors)
        except RuntimeError:  # An operator met a bad value before validation could. Writes go last.
            return [self._failed]
        self.inputs.store()
        return results

    def gradients(self, results: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Pair each leaf that the update left alone with its gradient from a run."""
        pairs = []
        for leaves, flat in zip(self._leaves, results[1:], strict=True):
            pieces = flat.clone().reshape(-1).split([leaf.numel() for leaf, _ in leaves])
            for (leaf, used), piece in zip(leaves, pieces, strict=True):
                if used:
                    pairs.append((leaf, piece.as_strided(leaf.shape, leaf.stride())))
        return pairs

    def compile(self) -> None:
        """Move up to Inductor, and on a GPU to a CUDA graph. On a fault, stay and note why."""
        tensors = self.inputs.tensors
        try:
            expected = self._trial(self.program.replay)
            runner = self.compilation.run(tensors)
            self._check(runner, expected, "compiling it")
            self._runner, self.backend = runner, "Inductor"
            if self.compilation.loops:
                self.backend += ", one stretch of a recurrence at a time"
            if cudagraph.applies(self.program, tensors):
                with borrowed_generators():
                    runner = cudagraph.graphed(runner, self.inputs, self.program.written)
                self._check(runner, expected, "making a CUDA graph of it")
                self._runner, self.backend = runner, f"{self.backend}, in a CUDA graph"
        except Exception as error:
            self.obstacle = f"{type(error).__name__}: {first_line(error)}"

    def _plan(self, recording: Recording) -> Plan:
        """Outputs: the loss, whether assumptions hold, writes, and gradients if recorded."""
        tape = recording.tape
        builder = Builder(tape, recording.passes)
        loss = tape.outputs[0]._replace(shape=(), strides=())
        outputs = [loss._replace(detached=True) if self.joint else loss]
        outputs.append(_all_true(builder, loss.value.device))
        for i in self._written:
            pieces = [tape.writes[value] for value in self._members[i]]
            outputs.append(builder.concat(pieces, self.inputs.values[i].shape))
        if self.joint:
            found = dict(zip(recording.gradients, tape.outputs[1:], strict=True))
            for i in self._trained:
                pieces = [
                    _in_memory_order(found[v], tape.inputs[v].tensor)
                    if v in found
                    else builder.number(0, v.dtype, v.device).whole().expand(v.shape)
                    for v in self._members[i]
                ]
                outputs.append(builder.concat(pieces, self.inputs.values[i].shape))
        outputs[1:] = [window._replace(detached=True) for window in outputs[1:]]
        return Plan(tape.nodes, outputs, self.inputs.pools, recording.passes)

    def _evaluate(
        self, plan: Plan, tensors: Sequence[Tensor], recorded_draws: bool = False
    ) -> tuple[Tensor, Tensor, list[Tensor], list[Tensor]]:
        live = list(tensors[: len(self.inputs.values)])
        for i in () if self.joint else self._trained:
            live[i] = live[i].detach().requires_grad_()
        feed = dict(zip(self.inputs.values, live, strict=True))
        loss, valid, *rest = plan.run(feed, recorded_draws)
        writes, gradients = rest[: len(self._written)], rest[len(self._written) :]
        if not self.joint:
            leaves = [live[i] for i in self._trained]
            gradients = (
                list(torch.autograd.grad(loss, leaves, materialize_grads=True))
                if loss.requires_grad
                else list(map(torch.zeros_like, leaves))
            )
        return loss.detach(), valid, writes, gradients

    def _step(self, plan: Plan, tensors: Sequence[Tensor]) -> list[Tensor]:
        loss, valid, writes, gradients = self._evaluate(plan, tensors)
        with torch.no_grad():
            sums = (g.sum(dtype=torch.promote_types(g.dtype, torch.float32)) for g in gradients)
            # A sum is finite only if all its terms are.
            total = sum((each.to(loss.device) for each in sums), loss)
            good = valid & (total.abs() < math.inf)
            changes = [(tensors[i], new) for i, new in zip(self._written, writes, strict=True)]
            if self._update is not None:
                changes += self._update.changes(gradients[: self._updated])
            kept = [torch.where(good.to(old.device), new, old) for old, new in changes]
            for (old, _), new in zip(changes, kept, strict=True):
                old.copy_(new)
            return [torch.where(good, loss, math.nan), *gradients[self._updated :]]

    def _check_against_eager(self, plan: Plan, recording: Recording) -> None:
        def run() -> list[Tensor]:
            loss, valid, _, gradients = self._evaluate(plan, self.inputs.tensors, True)
            return [loss, valid, *gradients]

        def eager_gradient(value: Value) -> Tensor:
            if value not in recording.gradients:
                return torch.zeros(value.size, dtype=value.dtype, device=value.device)
            order = memory_order(recording.tape.inputs[value].tensor)
            gradient = recording.gradients[value]
            return (gradient if order is None else gradient.permute(order)).reshape(-1)

        expected = [recording.loss, torch.tensor(True)]
        expected += [torch.cat(list(map(eager_gradient, self._members[i]))) for i in self._trained]
        if not agreement.agree(run, expected, self._parameters(), self._eps):
            raise Disagreement("the batched graph did not reproduce the eager loss and gradients")

    def _check(self, runner: Runner, expected: Sequence[Tensor], doing: str) -> None:
        if not agreement.agree(
            lambda: self._trial(runner), expected, self._parameters(), self._eps
        ):
            raise Disagreement(f"the graph gave another result after {doing}")

    def _parameters(self) -> list[Tensor]:
        return [self.inputs.tensors[i] for i in self._trained]

    def _trial(self, runner: Runner) -> list[Tensor]:
        """All that a run returns and writes. The run is then taken back."""
        written = [self.inputs.tensors[i] for i in self.program.written]
        originals = [tensor.clone() for tensor in written]
        try:
            with borrowed_generators():
                return [tensor.clone() for tensor in (*runner(self.inputs.tensors), *written)]
        finally:
            for tensor, original in zip(written, originals, strict=True):
                tensor.copy_(original)


def _all_true(builder: Builder, device: torch.device) -> Window:
    by_device: dict[torch.device, list[Window]] = {}
    for flag in builder.tape.assumptions:
        by_device.setdefault(flag.value.device, []).append(flag)
    verdict = builder.number(True, torch.bool, device).whole()
    for place, flags in by_device.items():
        held = builder.call(aten.all.default, builder.concat(flags, (len(flags),)), shape=())
        held = held if place == device else builder.converted(held, torch.bool, device).whole()
        verdict = builder.call(aten.logical_and.default, verdict, held, shape=())
    return verdict


def _in_memory_order(gradient: Window, leaf: Tensor) -> Window:
    order = memory_order(leaf)
    return (gradient if order is None else gradient.permute(order))._replace(detached=True)
