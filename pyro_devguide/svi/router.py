"""Chooses the path of each step: a graph that still holds, a new capture, or eager."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from pyro.infer.util import torch_item
from pyro.optim import PyroOptim
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.capture import Uncapturable
from pyro_devguide.capture.guards.watch import is_autocasting, torch_settings
from pyro_devguide.capture.record import frames
from pyro_devguide.capture.record.autograd import nodes_made
from pyro_devguide.capture.strict import excuse
from pyro_devguide.errors import CaptureWarning
from pyro_devguide.svi.arguments import Arguments
from pyro_devguide.svi.objective import Objective, ParamLog, Unwatched
from pyro_devguide.svi.tiering import EAGER_NODES, Tiering

if TYPE_CHECKING:
    from pyro_devguide.svi.captured import Captured

CAPTURES = 8  # Before a pause. It also bounds the graphs that are kept.
_PAID_FOR = 200  # Steps after which a graph has earned its successor.
_log = logging.getLogger("pyro_devguide")


class FailedRecording(NamedTuple):
    """A recording that failed. It may have had side effects, so it has to serve as the step."""

    loss: Tensor
    sites: Mapping[str, Any]

    def backward(self) -> float:
        """Accumulate the gradients and return the loss."""
        if getattr(self.loss, "requires_grad", False):
            self.loss.backward(retain_graph=True)
        return torch_item(self.loss)


class Router(Unwatched):
    """Keeps the graphs of one training loop. Without a ``tiering``, every step is eager."""

    def __init__(self, tiering: Tiering | None) -> None:
        self._tiering = tiering
        self._graphs: list[Captured] = []  # Most recently used first.
        self._allowance = CAPTURES
        self._resume_at: float = tiering.eager_steps if tiering else torch.inf
        self._warned = self._forgiven = False
        self._last_change: str | None = None
        self._obstacle: str | None = None  # The last that was logged.
        self._eager_nodes = 0
        self._last_floats: list[float] = []  # Of the last call that no graph served.
        self.steps = self.captures = 0
        self.current: Captured | None = None
        self.reason = (
            "too few have been taken to pay for a capture" if tiering else "compile=False was given"
        )

    def __reduce__(self) -> tuple:
        return Router, (self._tiering,)  # A copy captures for itself.

    def route(
        self,
        objective: Callable[[], Objective],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        handlers: Sequence[Any],
        optim: PyroOptim | None = None,
        subject: object = None,
    ) -> Captured | FailedRecording | None:
        """The path for the next step; None is eager. A graph comes loaded and ready to run.

        ``objective`` may raise `Uncapturable`. Graphs serve only calls with an equal ``subject``.
        """
        self.steps += 1
        last, self.current = self.current, None
        if not self._graphs and self.steps < self._resume_at:
            return None
        if handlers or not torch.is_grad_enabled() or is_autocasting():
            # An outer step that is being recorded will take this one in.
            if not any(isinstance(handler, ParamLog) for handler in handlers):
                around = type(handlers[-1]).__name__ if handlers else "no_grad or autocast"
                self._fall_back(f"the step is called under {around}")
            return None
        context = optim, subject, _settings()
        try:
            if last is not None and last.serves_again(args, kwargs, context):
                last.runs += 1
                self.current = last
                return last
            call = Arguments(args, kwargs)
            call.form.append(context)
            graph = self._matching(call)
        except Exception as error:
            self._pause(_cause(error))
            return None
        if graph is not None:
            return self._use(graph, call)
        last_floats, self._last_floats = self._last_floats, call.floats
        if self.steps <= self._resume_at:
            return None
        return self._capture(objective, call, optim, self._varying(call, last_floats))

    @contextmanager
    def working(self) -> Iterator[None]:
        """Wraps an eager step. The more work it is, the sooner comes the first capture."""
        before = nodes_made()
        yield
        self._eager_nodes += nodes_made() - before
        waiting = self._tiering is not None and self._resume_at == self._tiering.eager_steps
        if waiting and self._eager_nodes > EAGER_NODES:
            self._resume_at = min(self._resume_at, self.steps)

    def count(self, graph: Captured, runs: int) -> None:
        """Note further runs of the graph that `route` gave."""
        self.steps += runs
        graph.runs += runs

    @contextmanager
    def retrying(self, graph: Captured) -> Iterator[None]:
        """Wraps the eager step that replaces a run which failed an assumption."""
        with graph.step.inputs.same_noise():
            yield
        if graph.step.branch:  # No error, so the model took the other way.
            self._drop(graph)

    def explain(self) -> str:
        if self.current is None:
            return f"Steps run eagerly, because {self.reason}."
        cause = f", after a change in {self._last_change}" if self.captures > 1 else ""
        return f"{self.current.explain()}\nCaptures: {self.captures}{cause}."

    def _matching(self, call: Arguments) -> Captured | None:
        for graph in self._graphs:
            if (change := graph.mismatch(call)) is None:
                return graph
            if graph is self._graphs[0]:
                self._last_change = change
        return None

    def _varying(self, call: Arguments, last_floats: list[float]) -> set[int]:
        """The places of the float arguments that have been seen to change."""
        for graph in self._graphs:
            if graph.form == call.form:
                return {*graph.lifted, *call.floats_unlike(graph.floats)}
        return call.floats_unlike(last_floats) if len(last_floats) == len(call.floats) else set()

    def _use(self, graph: Captured, call: Arguments) -> Captured | None:
        step = graph.step
        graph.load(call)
        due = graph.runs >= graph.next_audit and not step.branch_varies
        if due and not graph.passes_audit(call):
            self._distrust(graph)
            return None
        if not (step.compiled or step.obstacle):
            sizes = step.recorded_operators, step.program.size
            if self._tiering is not None and self._tiering.compiles(
                graph.runs, *sizes, step.compilation
            ):
                step.compile()
                self._report(graph)
        if graph is not self._graphs[0]:
            self._graphs.remove(graph)
            self._graphs.insert(0, graph)
        graph.runs += 1
        self.current = graph
        return graph

    def _capture(
        self,
        make_objective: Callable[[], Objective],
        call: Arguments,
        optim: PyroOptim | None,
        lifted: set[int],
    ) -> Captured | FailedRecording | None:
        if self._graphs and self._graphs[0].runs >= _PAID_FOR:
            self._allowance = max(self._allowance, 1)
        if self._allowance <= 0:
            self._pause(f"of repeated changes in {self._last_change}")
            return None
        try:
            # Imported here, so that a torch whose private interfaces have moved costs only speed.
            from pyro_devguide.svi.captured import Captured
            from pyro_devguide.svi.observing import Observation

            objective = make_objective()
        except Exception as error:
            self._pause(_cause(error))
            return None
        objective.set_up(call.args, call.kwargs)
        seen = Observation(objective, call, {})
        if seen.failure is not None:
            self._allowance -= 3  # So that a lasting side effect is reported by the third step.
            self.reason = _cause(seen.failure)
            if not seen.passing or self._allowance <= 0:
                self._pause(self.reason)
            return FailedRecording(seen.recording.loss, seen.sites)
        seen.recording.undo()
        if not seen.recording.finite:
            self.reason = "the loss or a gradient is not finite"
            if seen.recording.hooked:  # A hook may mend them, and so for every step.
                self._pause(self.reason)
            return None

        self._allowance -= 1
        flats = [graph.flat for graph in self._graphs if graph.flat]
        try:
            at_once = partial(cast(Tiering, self._tiering).compiles_at_once, self.captures)
            graph = Captured(objective, call, seen, lifted, optim, flats, at_once)
        except Exception as error:
            self._pause(_cause(error))
            return None
        self._report(graph)
        self.captures += 1
        self._resume_at = self.steps + (self._tiering.eager_steps if self._tiering else 0)
        self.reason = "the last capture has not yet paid for another"
        self._graphs = [graph, *self._graphs[: CAPTURES - 1]]
        return self._use(graph, call)

    def _report(self, graph: Captured) -> None:
        if (obstacle := graph.step.obstacle) and obstacle != self._obstacle:
            self._obstacle = obstacle
            _log.warning(
                "pyro_devguide: steps are %s: %s", graph.step.backend.description, obstacle
            )

    def _drop(self, graph: Captured) -> None:
        branch = graph.step.branch
        change = f"the way that a branch goes ({branch})" if branch else "the model's operators"
        self._graphs.remove(graph)
        self.current, self._last_change, self.reason = None, change, f"{change} changed"

    def _distrust(self, graph: Captured) -> None:
        if graph.step.branch:
            self._drop(graph)
        elif graph.audits == 1 and not self._forgiven:  # A cache that the first run filled.
            self._forgiven = True
            self._drop(graph)
        else:
            self._graphs, self._resume_at = [], torch.inf
            self._fall_back("the model depends on something that guards cannot see")

    def _pause(self, reason: str) -> None:
        """Pauses double in length, so a run of any length spends little on vain captures."""
        self._resume_at, self._allowance = 2 * self.steps + 1000, 2
        self._fall_back(reason)

    def _fall_back(self, reason: str) -> None:
        self.reason = reason
        if not self._warned:
            self._warned = True
            message = f"Steps run eagerly, because {reason}. compile=False silences this warning."
            warnings.warn(message, CaptureWarning, stacklevel=frames.user_level())


def _cause(error: Exception) -> str:
    if isinstance(error, Uncapturable):
        return str(error)
    return f"capture failed with {excuse(error)}"


def _settings() -> tuple:
    """Global switches that change what a model computes or checks."""
    return (
        torch_settings(),
        torch.distributions.Distribution._validate_args,
        _pyro.switches(),
    )
