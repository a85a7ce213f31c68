"""Records a Pyro loss, with the Python state that the run read and what it did to it."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import pyro
import torch
from torch import Tensor

from pyro_devguide.capture import Uncapturable
from pyro_devguide.capture.fork import Prelude, outcomes
from pyro_devguide.capture.function import CapturedFunction
from pyro_devguide.capture.guards.parts import Probe
from pyro_devguide.capture.guards.reachable import is_scratch
from pyro_devguide.capture.guards.traced import TracedState
from pyro_devguide.capture.guards.watch import Gauge, Slot, identity
from pyro_devguide.capture.ir.passes import fingerprint
from pyro_devguide.capture.record.following import Following
from pyro_devguide.capture.record.memory import Memory
from pyro_devguide.capture.record.noise import Held, Redraw
from pyro_devguide.capture.record.recording import Recording
from pyro_devguide.errors import raise_if_machine_fault
from pyro_devguide.rng import borrowed_generators
from pyro_devguide.svi.arguments import Arguments
from pyro_devguide.svi.objective import Objective, ParamLog, Unwatched
from pyro_devguide.svi.state import Assignments, Carried
from pyro_devguide.svi.variables import Variables

_OPAQUE = (pyro.optim.PyroOptim, Unwatched, CapturedFunction)
_TRIALS = 200


class Setup(NamedTuple):
    """How to record. Numbers among the ``variables`` or the ``carried`` need ``following``."""

    objective: Objective
    call: Arguments
    noise: Held
    variables: Variables | None = None
    carried: Carried | None = None
    following: Following | None = None
    objects: Mapping[int, Any] = MappingProxyType({})  # Stand-ins for arguments, by id.
    joint: bool = False
    only_tape: bool = False
    most_visits: float = math.inf  # By guards. With none, nothing is watched.


class Observation:
    """One recorded run. Unless there is a ``failure``, it can be undone without a trace.

    ``passing`` marks a failure that may not recur, as when a model fills a cache.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.failure: Exception | None = None
        self.passing = False
        self._replaced: set[int] = set()  # The holders of what was assigned, by id.
        set_up = self._run()
        if set_up and self.failure is None:  # The first run of a model creates its parameters.
            self.undo()
            set_up = self._run()
        if set_up and self.failure is None:
            self.failure = Uncapturable(f"each step changes {set_up}")

    @cached_property
    def fingerprint(self) -> bytes:
        assigned = self.assignments.signature.encode() if self.assignments else b""
        return fingerprint(self.recording.tape, self.recording.arguments) + assigned

    def undo(self) -> None:
        self.recording.undo()
        if self.assignments:
            self._state.restore(self._replaced)
            self._replaced = set()

    @property
    def outcomes(self) -> list[str]:
        """What the run read into Python."""
        return outcomes([read.value for read in self.recording.tape.reads.values()])

    @property
    def inherited(self) -> list[Tensor]:
        """What an earlier step computed, and the loss is differentiated through."""
        tensors = (self.recording.leaves[value] for value in self.recording.gradients)
        return [tensor for tensor in tensors if not tensor.is_leaf]

    def histories(self, is_left_open: bool) -> list[int]:
        """The places of the kept tensors that will be differentiated, or that the caller may."""
        places = [i for i, tensor in enumerate(self.recording.kept) if tensor.requires_grad]
        if is_left_open or not self.assignments:
            return places
        successors = [self.assignments.successors.get(id(each)) for each in self.inherited]
        return places if None in successors else [i for i in places if i in successors]

    @property
    def reaches_outside(self) -> bool:
        return self._state.outside.is_in_reach

    @property
    def reads_a_varying_number(self) -> bool:
        return any(w.value.varies and not r.is_flag for w, r in self.recording.tape.reads.items())

    def share_of_a_graph(self) -> float:
        """About what share of the runs one graph could serve at best, as the noise varies."""
        prelude = Prelude(self.recording.tape, self.recording.arguments)
        with borrowed_generators():
            ways = Counter(str(prelude(self.recording.arguments, {})) for _ in range(_TRIALS))
        return max(ways.values()) / _TRIALS

    def watched(self, forks: bool) -> list[Slot | Gauge]:
        """What must stay as it is now. Of a large array, that may be only the parts it reads."""
        call, variables, state = self.setup.call, self.setup.variables, self._state
        watched = self._steady
        probe = Probe(watched, state.routes, call.objects)
        if probe.peepholes and not forks:  # Ways that share a graph may read different parts.
            with probe.in_slots():
                seen = self.again(objects=probe.peepholes, only_tape=True)
            if seen is not None and seen.fingerprint == self.fingerprint:
                watched = probe.narrowed()
        return variables.loosened(watched) if variables else watched

    def again(self, **stand_ins: Any) -> Observation | None:
        """The same run with another `Setup`. None if the model refuses that."""
        try:
            return observe(self.setup._replace(**stand_ins))
        except Exception as error:  # The model has just run, so it is a stand-in that it refuses.
            raise_if_machine_fault(error)
            return None

    def _run(self) -> str | None:
        """Returns the name of library state that the run set up, if any."""
        objective, call, noise, variables, carried, following, objects, *_ = self.setup
        options: Any = {"joint": self.setup.joint, "only_tape": self.setup.only_tape}
        # A tensor that the model also reaches by another way must not be taken for the argument.
        tensors = [t.detach() if _is_dense_data(t) else t for t in call.tensors]
        self._state = state = TracedState(_OPAQUE, self.setup.most_visits)
        self.assignments: Assignments | None = None

        def loss() -> Tensor:
            state.read_all_of(objective.owner)
            with following.in_force() if following else ExitStack():
                return objective(*args, **kwargs)

        def kept(memory: Memory) -> list[Tensor]:
            assignments = Assignments(state, memory, arguments)
            self.assignments = assignments if assignments.slots else None
            return assignments.tensors

        with ExitStack() as stack:
            lifted, numbers = (
                stack.enter_context(variables.standing_in(call)) if variables else ([], {})
            )
            taken_over = stack.enter_context(carried.standing_in()) if carried else []
            arguments = [*tensors, *lifted, *taken_over]
            varying = [*(lifted[i] for i in (variables.numbers if variables else ())), *taken_over]
            args, kwargs = stack.enter_context(call.standing_in(tensors, numbers, objects))
            roots = {**objective.roots(), "an argument": (*args, *kwargs.values())}
            tracing = state.tracing(roots if self.setup.most_visits else {})
            with tracing, ParamLog() as used, Redraw(noise) if noise else ExitStack():
                self.recording = Recording(loss, arguments, varying, kept=kept, **options)
            set_up = self._review(call.holders() | {id(vars(t)) for t in arguments})
            if carried or variables:  # Before the stand-ins go, since this puts them back.
                self.undo()
        self.sites = dict(used.trace.nodes)
        return set_up

    def _review(self, unguarded: set[int]) -> str | None:
        """Sort what the run touched into what stayed, what it assigned, and side effects."""
        state, assignments = self._state, self.assignments
        self._steady, changed = list[Slot | Gauge](), list[Slot | Gauge]()
        covered = assignments.covered if assignments else set()
        for each in state.watched:
            if each.changed():
                changed.append(each)
            elif id(each.holder) not in unguarded and id(each.holder) not in covered:
                self._steady.append(each)
        # A stand-in can show that a slot is assigned which seemed to stay. Its old value is fixed.
        inputs = set(map(identity, self.setup.carried.slots if self.setup.carried else ()))
        read = assignments.carried if assignments else ()
        self._steady += (slot for slot in read if identity(slot) not in inputs)
        changed += (slot for slot in state.overwritten() if slot.users)
        self._replaced = covered | (assignments.holders if assignments else set())
        changed = [each for each in changed if not (assignments and assignments.explains(each))]
        set_up = next((each.name for each in changed if not is_scratch(each)), None)
        mark = next((each.name for each in changed if each.users), None)
        if assignments and not mark:
            is_given = (slot.name for slot in assignments.slots if id(slot.holder) in unguarded)
            # A run that sets a library up cannot be repeated, so its assignments must stand.
            mark = assignments.obstacle or set_up or next(is_given, None)

        taken_over = set(map(id, assignments.before.leaves if assignments else ()))
        if hidden := state.hidden_state():
            self.failure = Uncapturable(hidden)
        elif failure := self.recording.failure_but_for(taken_over):
            self.failure, self.passing = failure, set_up is not None
        elif mark:
            self.failure, self.passing = Uncapturable(f"each step changes {mark}"), True
        return set_up


def observe(setup: Setup) -> Observation:
    """A run that leaves no mark, of a model that has been recorded before."""
    with warnings.catch_warnings(), borrowed_generators():
        warnings.simplefilter("ignore")  # The first recording has shown the model's own.
        seen = Observation(setup)
    seen.undo()
    if seen.failure is not None:
        raise seen.failure
    return seen


def _is_dense_data(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.requires_grad
