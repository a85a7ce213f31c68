"""Records a Pyro loss, and checks that the run had no side effect on Python state."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyro_devguide.capture import Uncapturable, agreement
from pyro_devguide.capture.fork import Prelude, outcomes
from pyro_devguide.capture.function import CapturedFunction
from pyro_devguide.capture.guards.parts import Probe
from pyro_devguide.capture.guards.reachable import ReachableState, is_scratch
from pyro_devguide.capture.guards.watch import Gauge, Slot, identity
from pyro_devguide.capture.ir.passes import fingerprint, upstream
from pyro_devguide.capture.record.noise import Held, Redraw
from pyro_devguide.capture.record.numbers import Following
from pyro_devguide.capture.record.recorder import READS_A_VARYING_VALUE
from pyro_devguide.capture.record.recording import Recording
from pyro_devguide.errors import raise_if_machine_fault
from pyro_devguide.rng import borrowed_generators
from pyro_devguide.svi.arguments import Arguments
from pyro_devguide.svi.objective import Objective, ParamLog, Unwatched
from pyro_devguide.svi.variables import Variable, Variables

_OPAQUE = (poutine.Trace, pyro.optim.PyroOptim, Unwatched, CapturedFunction)
_TRIALS = 200


class Setup(NamedTuple):
    """How to record. With ``variables``, even none, the numbers of ``item()`` are followed too."""

    objective: Objective
    call: Arguments
    noise: Held
    variables: Variables | None = None
    objects: Mapping[int, Any] = MappingProxyType({})  # Stand-ins for arguments, by id.
    joint: bool = False
    only_tape: bool = False


class Observation:
    """One recorded run. Unless there is a ``failure``, it can be undone without a trace.

    ``passing`` marks a failure that may not recur, as when a model fills a cache.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.failure: Exception | None = None
        self.passing = False
        set_up = self._run()
        if set_up and self.failure is None:  # The first run of a model creates its parameters.
            self.recording.undo()
            set_up = self._run()
        if set_up and self.failure is None:
            self.failure = Uncapturable(f"each step changes {set_up}")

    @cached_property
    def fingerprint(self) -> bytes:
        return fingerprint(self.recording.tape, self.recording.arguments)

    @property
    def outcomes(self) -> list[str]:
        """What the run read into Python."""
        return outcomes([read.value for read in self.recording.tape.reads.values()])

    @property
    def reads_a_varying_number(self) -> bool:
        return any(w.value.varies and not r.is_flag for w, r in self.recording.tape.reads.items())

    def share_of_a_graph(self) -> float:
        """About what share of the runs one graph could serve at best, as the noise varies."""
        prelude = Prelude(self.recording.tape, self.recording.arguments)
        with borrowed_generators():
            ways = Counter(str(prelude(self.recording.arguments, {})) for _ in range(_TRIALS))
            other = observe(self.setup._replace(only_tape=True)) if len(ways) > 1 else self
        if other.outcomes != self.outcomes and other.fingerprint == self.fingerprint:
            return 1.0
        return max(ways.values()) / _TRIALS

    def watched(self, forks: bool) -> list[Slot | Gauge]:
        """What must stay as it is now. Of a large array, that may be only the parts it reads."""
        call, variables = self.setup.call, self.setup.variables
        state = self._reachable({"an argument": tuple(call.objects)})
        watched = [w for w in state.watched if identity(w) not in self._scratch]
        probe = Probe(watched, state.routes, call.objects)
        if probe.peepholes and not forks:  # Ways that share a graph may read different parts.
            with probe.in_slots():
                seen = self._again(objects=probe.peepholes, only_tape=True)
            if seen is not None and seen.fingerprint == self.fingerprint:
                watched = probe.narrowed()
        return variables.loosened(watched) if variables else watched

    def following(self, variables: list[Variable], forks: bool, may_fork: bool) -> Observation:
        """The same run, with as many as can be followed of ``variables`` and the numbers it read.

        Only a run known to have no side effect may be given followed numbers, which it might keep.
        """
        seen, device = self, self.recording.loss.device
        while variables or seen._has_items(forks):
            lifted = Variables(variables, self.setup.call, device)
            if (followed := self._followed(lifted)) is None:
                integers = {i for i, t in lifted.numbers.items() if not t.is_floating_point()}
                pinned = integers or set(lifted.numbers or range(len(variables)))
            elif not (pinned := followed._pinned(lifted)):
                seen = followed
            if not pinned:
                break
            variables = [each for i, each in enumerate(variables) if i not in pinned]
        for window, read in seen.recording.tape.reads.items():
            if window.value.varies and not (read.is_flag or (may_fork and read.is_integer)):
                raise Uncapturable(f"{READS_A_VARYING_VALUE} ({read.line})")
        return seen

    def _has_items(self, forks: bool) -> bool:
        reads = self.recording.tape.reads.items()
        return any(r.followable and not r.is_flag and (forks or w.value.varies) for w, r in reads)

    def _again(self, **stand_ins: Any) -> Observation | None:
        try:
            return observe(self.setup._replace(**stand_ins))
        except Exception as error:  # The model has just run, so it is a stand-in that it refuses.
            raise_if_machine_fault(error)
            return None

    def _followed(self, variables: Variables) -> Observation | None:
        if (seen := self._again(variables=variables)) is None:
            return None
        expected = self.recording.loss.detach()
        eps = agreement.precision([expected.dtype, torch.get_default_dtype()])
        agrees = agreement.agree([seen.recording.loss], [expected], eps, loss=0)
        return seen if agrees else None

    def _pinned(self, variables: Variables) -> set[int]:
        """The positions of the numbers that were read back as plain ones."""
        tape, tensors = (
            self.recording.tape,
            self.recording.arguments[len(self.setup.call.tensors) :],
        )
        part = upstream(tape, [window for window, read in tape.reads.items() if not read.is_flag])
        sources = {id(each.tensor) for each in part.inputs.values()}
        return {i for i in variables.numbers if id(tensors[i]) in sources}

    def _reachable(self, arguments: dict[str, Any]) -> ReachableState:
        roots = {**self.setup.objective._asdict(), "the param store": pyro.get_param_store()}
        return ReachableState(roots | arguments, _OPAQUE)

    def _run(self) -> str | None:
        """Returns the name of library state that the run set up, if any."""
        objective, call, noise, variables, objects, joint, only_tape = self.setup
        # A tensor that the model also reaches by another way must not be taken for the argument.
        tensors = [t.detach() if _is_dense_data(t) else t for t in call.tensors]

        def loss() -> Tensor:
            with ExitStack() as modes:
                if variables:
                    modes.enter_context(Following())
                return objective(*args, **kwargs)

        with ExitStack() as stack:
            lifted, numbers = (
                stack.enter_context(variables.standing_in(call)) if variables else ([], {})
            )
            varying = [lifted[i] for i in variables.numbers] if variables else []
            args, kwargs = stack.enter_context(call.standing_in(tensors, numbers, objects))
            before = self._reachable({"an argument": (*args, *kwargs.values())})
            with ParamLog() as used, Redraw(noise) if noise else ExitStack():
                self.recording = Recording(
                    loss, [*tensors, *lifted], varying, joint=joint, only_tape=only_tape
                )
            changed = [each for each in before.watched if each.changed()]
        self.sites = dict(used.trace.nodes)
        self._scratch = {identity(each) for each in changed if is_scratch(each)}
        set_up = next((each.name for each in changed if not is_scratch(each)), None)

        if hidden := before.hidden_state():
            self.failure = Uncapturable(hidden)
        elif mark := next((each.name for each in changed if each.users), None):
            self.failure, self.passing = Uncapturable(f"each step changes {mark}"), True
        else:
            self.failure, self.passing = self.recording.failure, set_up is not None
        return set_up


def observe(setup: Setup) -> Observation:
    """A run that leaves no mark, of a model that has been recorded before."""
    with warnings.catch_warnings(), borrowed_generators():
        warnings.simplefilter("ignore")  # The first recording has shown the model's own.
        seen = Observation(setup)
    seen.recording.undo()
    if seen.failure is not None:
        raise seen.failure
    return seen


def _is_dense_data(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.requires_grad
