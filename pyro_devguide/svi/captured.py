"""Pairs a captured SVI step with its guards, its audits and its optimiser."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from operator import is_
from typing import Any

import torch
from pyro.optim import PyroOptim
from torch import Tensor

from pyro_devguide.capture import Uncapturable, agreement
from pyro_devguide.capture.backends.base import BAD_VALUE, Compilation
from pyro_devguide.capture.guards.snapshot import snapshot
from pyro_devguide.capture.guards.watch import Guards, hook_gauges
from pyro_devguide.capture.ir.passes import fingerprint
from pyro_devguide.capture.step import Disagreement, Step
from pyro_devguide.capture.strict import excuse
from pyro_devguide.errors import INVALID
from pyro_devguide.rng import borrowed_generators
from pyro_devguide.svi import tiering
from pyro_devguide.svi.arguments import Arguments
from pyro_devguide.svi.objective import Objective, parameters_of
from pyro_devguide.svi.observing import Observation
from pyro_devguide.svi.optim.flat import FlatOptim, flattened

_FIRST_SNAPSHOT = 100  # Runs. Its C is compiled only for a run that lasts,
_MANY_TENSORS = 64  # or at once where guarding so many from Python would take most of a step.


class Captured:
    """Made from ``seen``, a run that has been undone.

    ``lifted`` are the places, among the call's floats, of those that become inputs. ``others``
    are the same ``optim`` as earlier graphs have it; sharing one spares moving its state.
    """

    def __init__(
        self,
        objective: Objective,
        call: Arguments,
        seen: Observation,
        lifted: Collection[int],
        optim: PyroOptim | None,
        others: Iterable[FlatOptim],
        at_once: Callable[[Compilation], bool],
    ) -> None:
        self.objective, self.form, self.floats = objective, call.form, call.floats
        self._objects = call.objects  # Kept alive, since the form holds their ids.
        loss = seen.recording.loss.detach()
        self.lifted = {i: loss.new_full((), call.floats[i]) for i in sorted(lifted)}
        if lifted:
            seen = self._with_floats_lifted(call, loss)
        self.sites, self.hooked = seen.sites, seen.recording.hooked
        self.flat = None if optim is None or self.hooked else self._flat(seen, optim, others)
        try:
            self.step = Step(seen.recording, self.flat, at_once)
        except Disagreement:
            if seen.recording.joint:
                raise
            seen = self._observe(call, joint=True)
            self.step = Step(seen.recording, self.flat, at_once)
        hooks = hook_gauges(list(seen.recording.leaves.values()))
        self._guards = Guards(seen.watched() + hooks, self.step.inputs.watched)
        self.runs = self.audits = 0
        self.next_audit = tiering.next_audit(0, self.step.recorded_operators, self.step.compiled)
        self._unchanged: Callable[[], bool] = bool
        self._next_snapshot = (
            0
            if len(self.step.inputs.watched) + len(self.sites) > _MANY_TENSORS
            else _FIRST_SNAPSHOT
        )
        self._loaded: Arguments | None = None

    @cached_property
    def parameters(self) -> list[Tensor]:
        return parameters_of(self.sites)

    @property
    def runs_unattended(self) -> bool:
        """Whether a step needs nothing from Python but to be called."""
        return self.flat is not None and self.step.branch is None and self.step.consumes_gradients

    def mismatch(self, call: Arguments) -> str | None:
        """What differs from the recorded call and state, if anything."""
        if call.form != self.form:
            return "the arguments' shapes, types or values"
        if call.floats != self.floats and not call.floats_unlike(self.floats) <= self.lifted.keys():
            return "a float argument"
        if self._unchanged():
            return None
        if broken := self._guards.broken():
            return broken
        if self.flat is not None and not self.flat.ready():
            return "a parameter or its optimiser"
        if self.runs >= self._next_snapshot and self.step.compiled:
            self._take_snapshot()
        return None

    def load(self, call: Arguments) -> None:
        arguments: Sequence[Tensor] = call.tensors
        if self.lifted:
            arguments = [*arguments, *(t.fill_(call.floats[i]) for i, t in self.lifted.items())]
        inputs, last, self._loaded = self.step.inputs, self._loaded, call
        inputs.load(arguments)
        if last and all(map(is_, call.tensors, last.tensors)) and inputs.reads_in_place(arguments):
            call.expect_repeats()

    def serves_again(self, args: Sequence[Any], kwargs: Mapping[str, Any], context: tuple) -> bool:
        """Whether all is as it was for the last run, so that there is nothing to do but run."""
        return (
            self._loaded is not None
            and self.runs < self.next_audit
            and self.form[-1] == context
            and self._loaded.is_repeated(args, kwargs)
            and self._unchanged()
        )

    def explain(self) -> str:
        step = self.step
        path, why = step.backend.description, step.obstacle
        if not step.compiled:
            why = why or "compiling waits until the run is long enough to pay"
        return (
            f"Steps are captured and {path}{f': {why}' if why else ''}.\n"
            f"Operators: {step.recorded_operators:,} recorded, {step.batched_operators:,} after "
            f"batching, {step.program.size:,} with gradients and the update.\n"
            f"The optimiser runs {'inside' if self.flat else 'outside'} the graph."
        )

    def accumulate(self, results: Sequence[Tensor]) -> None:
        """Add the gradients that a run returned to their tensors' ``.grad``."""
        pairs = self.step.gradients(results)
        if self.hooked:
            torch.autograd.backward([leaf for leaf, _ in pairs], [g for _, g in pairs])
            return
        for leaf, gradient in pairs:
            leaf.grad = gradient if leaf.grad is None else leaf.grad.add_(gradient)

    def passes_audit(self, call: Arguments) -> bool:
        """Record again and compare, to catch a change that guards cannot see."""
        self.audits += 1
        self.next_audit = tiering.next_audit(
            self.runs, self.step.recorded_operators, self.step.compiled
        )
        try:
            seen = self._observe(call, joint=self.step.joint, only_tape=True)
        except Uncapturable:
            return False
        except (*INVALID, *BAD_VALUE):
            return True  # A bad batch, which the step itself is about to report.
        except Exception as error:
            excuse(error)
            return False
        newly_hooked = seen.recording.hooked and not self.hooked
        return not newly_hooked and fingerprint(seen.recording.tape) == self.step.fingerprint

    def _take_snapshot(self) -> None:
        """Snapshots that keep going stale are taken ever more seldom."""
        watched, tensors = self._guards.watched, list(self._guards.memory.tensors)
        if self.flat is not None:
            watched, tensors = [*watched, *self.flat.watched], [*tensors, *self.flat.parameters]
        self._unchanged = snapshot(watched, tensors)
        self._next_snapshot = self.runs + max(_FIRST_SNAPSHOT, self.runs // 8)

    def _observe(self, call: Arguments, **options: bool) -> Observation:
        with warnings.catch_warnings(), borrowed_generators():
            warnings.simplefilter("ignore")  # The first recording has shown the model's own.
            seen = Observation(self.objective, call, self.lifted, **options)
        seen.recording.undo()
        if seen.failure is not None:
            raise seen.failure
        return seen

    def _with_floats_lifted(self, call: Arguments, expected: Tensor) -> Observation:
        cause = "a float argument keeps changing, and a tensor cannot stand in for it"
        try:
            seen = self._observe(call)
        except Exception as error:
            raise Uncapturable(f"{cause}: {error}") from error
        eps = agreement.precision([expected.dtype, torch.get_default_dtype()])
        if not agreement.agree(lambda: [seen.recording.loss], [expected], [], eps):
            raise Uncapturable(f"{cause}: the loss differs")
        return seen

    def _flat(
        self, seen: Observation, optim: PyroOptim, others: Iterable[FlatOptim]
    ) -> FlatOptim | None:
        reached = {seen.recording.leaves[value] for value in seen.recording.gradients}
        stepped = [p for p in self.parameters if p in reached or p.grad is not None]
        for flat in others:
            if flat.optim is optim and set(flat.parameters) == set(stepped) and flat.ready():
                return flat
        return flattened(optim, stepped)
