"""Pairs a captured SVI step with its guards, its audits and its optimiser."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from operator import is_
from typing import Any, cast

import torch
from pyro.optim import PyroOptim
from torch import Tensor

from pyro_devguide.capture import Uncapturable, tiering
from pyro_devguide.capture.fork import Prelude
from pyro_devguide.capture.guards.parts import weight
from pyro_devguide.capture.guards.snapshot import snapshot
from pyro_devguide.capture.guards.watch import Guards, Slot, hook_gauges
from pyro_devguide.capture.record.noise import Held
from pyro_devguide.capture.runtime.base import BAD_VALUE
from pyro_devguide.capture.step import Disagreement, Step
from pyro_devguide.capture.strict import excuse
from pyro_devguide.errors import INVALID, raise_if_machine_fault
from pyro_devguide.svi.arguments import Arguments
from pyro_devguide.svi.leftovers import Leftovers
from pyro_devguide.svi.objective import parameters_of
from pyro_devguide.svi.observing import Observation, observe
from pyro_devguide.svi.optim.flat import FlatOptim
from pyro_devguide.svi.optim.scheduled import flattened
from pyro_devguide.svi.variables import VaryingPlace, can_vary

_FIRST_SNAPSHOT = 100  # Runs. Its C is compiled only for a run that lasts,
_MANY_TENSORS = 64  # or at once where guarding so many from Python would take most of a step.


class Captured:
    """A captured SVI step, with its guards, its audits and its optimiser.

    Made from ``seen``, a run that has been undone.

    ``others`` are the same ``optim`` as earlier graphs have it; sharing one spares moving its
    state. ``captures`` counts those. For ``forks``, see `Step`.
    """

    def __init__(
        self,
        seen: Observation,
        optim: PyroOptim | None,
        others: Iterable[FlatOptim],
        policy: tiering.Tiering,
        captures: int,
        forks: bool,
    ) -> None:
        self.objective, call, _, self._variables, self._carried, *_ = seen.setup
        self.form, self.numbers = call.form, call.numbers
        self._objects = call.objects  # Kept alive, since the form holds their ids.
        self._lifted = self._variables.places if self._variables else set()
        self.sites, self.hooked = seen.sites, seen.recording.hooked
        self._outcomes = seen.outcomes
        watched = seen.watched(forks)
        if not policy.guards_pay(sum(map(weight, watched)), seen.recording.tape.calls):
            raise Uncapturable(
                f"checking {max(watched, key=weight).name} for changes would cost more than a step "
                "(make it a tensor, outside the model)"
            )
        at_once = partial(policy.compiles_at_once, captures)
        self._leftovers = Leftovers(self.parameters)
        self._assignments, self.fingerprint = seen.assignments, seen.fingerprint
        histories = seen.histories(is_left_open=optim is None)
        is_outside = self.hooked or seen.inherited or self._leftovers.any()
        self.flat = None if optim is None or is_outside else self._flat(seen, optim, others)
        try:
            self.step = Step(seen.recording, self.flat, at_once, forks, histories)
        except Disagreement:
            if seen.recording.joint or histories:
                raise
            seen = observe(seen.setup._replace(joint=True))
            self.fingerprint = seen.fingerprint
            self.step = Step(seen.recording, self.flat, at_once, forks, histories)
        arguments = enumerate(seen.recording.arguments)
        self._inherited = {id(tensor): i for i, tensor in arguments if tensor.requires_grad}
        self._setup = seen.setup._replace(joint=self.step.joint, only_tape=True)
        if not seen.assignments:  # An audit then has nothing to undo.
            self._setup = self._setup._replace(most_visits=0)
        hooks = hook_gauges(list(seen.recording.leaves.values()))
        read = [*self.step.inputs.watched, *(self.prelude.inputs.watched if self.forks else ())]
        read += self.step.excerpt.inputs.watched if self.step.excerpt else ()
        self._leftovers.any()  # Looks now, as the optimiser may have filled in some.
        self._guards = Guards(watched + hooks, read)
        self.runs = self.audits = 0
        self.next_audit = tiering.first_audit(self.step.recorded_operators, seen.reaches_outside)
        self._unchanged: Callable[[], bool] = bool
        self._next_snapshot = 0 if len(read) + len(self.sites) > _MANY_TENSORS else _FIRST_SNAPSHOT
        self._loaded: Arguments | None = None
        self._arguments: Sequence[Tensor] = ()

    @property
    def forks(self) -> bool:
        return self.step.prelude is not None

    @property
    def prelude(self) -> Prelude:
        return cast(Prelude, self.step.prelude)

    @cached_property
    def parameters(self) -> list[Tensor]:
        return parameters_of(self.sites)

    @property
    def runs_unattended(self) -> bool:
        """Whether a step needs nothing from Python but to be called."""
        is_closed = not (self.step.reads or self._assignments)
        return self.flat is not None and is_closed and self.step.consumes_gradients

    def mismatch(self, call: Arguments) -> str | None:
        """What differs from the recorded call and state, if anything."""
        if call.form != self.form:
            return "the arguments' shapes, types or values"
        if call.numbers != self.numbers and not call.numbers_unlike(self.numbers) <= self._lifted:
            return "a number among the arguments"
        if self._carried and not self._carried.fits():
            return self._carried.slots[0].name
        if self._unchanged():
            return None
        if broken := self._guards.broken():
            return broken
        if self.flat is not None and not self.flat.ready():
            return "a parameter or its optimiser"
        if self.flat is not None and self._leftovers.any():
            return "the gradients left from before a step"
        if self.runs >= self._next_snapshot and self.step.backend.name != "replay":
            self._take_snapshot()
        return None

    def variables_for(self, call: Arguments) -> list[VaryingPlace]:
        """What a successor should take as inputs: our variables, and what has changed since."""
        known = self._variables.variables if self._variables else []
        places = call.numbers_unlike(self.numbers) - self._lifted
        slots = [each for each in known if not isinstance(each, int)] + self._guards.changed_slots()
        return [*sorted(self._lifted | places), *filter(can_vary, slots)]

    def inputs_for(self, call: Arguments) -> Sequence[Tensor]:
        if not (self._variables or self._carried):
            return call.tensors
        variables = self._variables.load(call) if self._variables else []
        return [*call.tensors, *variables, *(self._carried.load() if self._carried else ())]

    def load(self, call: Arguments, noise: Held) -> None:
        inputs, last, self._loaded = self.step.inputs, self._loaded, call
        self._arguments = arguments = self.inputs_for(call)
        inputs.load(arguments)
        inputs.hold(noise)
        if self.forks or len(arguments) > len(call.tensors):
            return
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
        no_graph = step.backend.no_cuda_graph
        return (
            f"Steps are captured and {path}{f': {why}' if why else ''}.\n"
            + (f"There is no CUDA graph, because {no_graph}.\n" if no_graph else "")
            + f"Operators: {step.recorded_operators:,} recorded, {step.batched_operators:,} after "
            f"batching, {step.program.size:,} with gradients and the update.\n"
            f"The optimiser runs {'inside' if self.flat else 'outside'} the graph."
        )

    def gradients(self, results: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """The tensors that the update left alone, each with its gradient from a run."""
        pairs = self.step.gradients(results)
        if not self._inherited:
            return pairs
        given, places = self._given(), self._inherited
        return [(given[places[id(t)]] if id(t) in places else t, g) for t, g in pairs]

    def accumulate(self, results: Sequence[Tensor]) -> None:
        """Add the gradients that a run returned to their tensors' ``.grad``."""
        pairs = self.gradients(results)
        if onward := [pair for pair in pairs if self.hooked or not pair[0].is_leaf]:
            tensors, gradients = zip(*onward, strict=True)
            torch.autograd.backward(tensors, gradients, retain_graph=True)
        for leaf, gradient in () if self.hooked else pairs:
            if leaf.is_leaf:
                leaf.grad = gradient if leaf.grad is None else leaf.grad.add_(gradient)

    def assign(self, results: Sequence[Tensor]) -> None:
        """After a valid run, leave in Python's objects what the model would have."""
        if self._assignments is None:
            return
        given, step = self._given(), self.step
        kept = list(step.kept(results))
        if excerpt := step.excerpt:
            for i, tensor in zip(excerpt.places, excerpt(given, step.inputs.drawn()), strict=True):
                kept[i] = tensor
        self._assignments.assign(kept, given)

    def carried_values(self) -> list[Slot]:
        return [s._replace(value=s.now()) for s in self._carried.slots] if self._carried else []

    def _given(self) -> list[Tensor]:
        """The arguments of the last run, with their histories in autograd."""
        given = list(self._arguments)
        originals = self._carried.originals() if self._carried else []
        for i, original in enumerate(originals, len(given) - len(originals)):
            if isinstance(original, Tensor):
                given[i] = original.contiguous()
        return given

    def passes_audit(self, call: Arguments, noise: Held) -> bool:
        """Record again and compare, to catch a change that guards cannot see."""
        self.audits += 1
        self.next_audit = tiering.next_audit(
            self.runs, self.step.recorded_operators, self.step.compiled
        )
        try:
            seen = observe(self._setup._replace(call=call, noise=noise))
        except Uncapturable:
            return False
        except (*INVALID, *BAD_VALUE) as error:
            raise_if_machine_fault(error)
            return True  # A bad batch, which the step itself is about to report.
        except Exception as error:
            excuse(error)
            return False
        if seen.recording.hooked and not self.hooked:
            return False
        went_another_way = not self.forks and seen.outcomes != self._outcomes
        return went_another_way or seen.fingerprint == self.fingerprint

    def _take_snapshot(self) -> None:
        """Snapshots that keep going stale are taken ever more seldom."""
        watched, tensors = self._guards.watched, list(self._guards.memory.tensors)
        if self.flat is not None:
            watched, tensors = [*watched, *self.flat.watched], [*tensors, *self.flat.parameters]
            watched += self._leftovers.watched
        self._unchanged = snapshot(watched, tensors)
        self._next_snapshot = self.runs + max(_FIRST_SNAPSHOT, self.runs // 8)

    def _flat(
        self, seen: Observation, optim: PyroOptim, others: Iterable[FlatOptim]
    ) -> FlatOptim | None:
        reached = {seen.recording.leaves[value] for value in seen.recording.gradients}
        stepped = [p for p in self.parameters if p in reached or p.grad is not None]
        for flat in others:
            if flat.optim is optim and set(flat.parameters) == set(stepped) and flat.ready():
                return flat
        return flattened(optim, stepped)
