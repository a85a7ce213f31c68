"""Chooses the path of each step: a graph that still holds, a new capture, or eager."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from pyro.infer.util import torch_item
from pyro.optim import PyroOptim
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.capture import Uncapturable
from pyro_devguide.capture.collector import collector_paused
from pyro_devguide.capture.guards.watch import is_transformed, torch_settings
from pyro_devguide.capture.record import frames
from pyro_devguide.capture.record.autograd import nodes_made
from pyro_devguide.capture.strict import excuse
from pyro_devguide.capture.tiering import EAGER_NODES, Budget, Tiering
from pyro_devguide.errors import CaptureWarning
from pyro_devguide.svi.arguments import Arguments
from pyro_devguide.svi.forks import Way, drawing
from pyro_devguide.svi.graphs import RECENT, Graphs
from pyro_devguide.svi.objective import Objective, ParamLog, Unwatched

if TYPE_CHECKING:
    from pyro_devguide.svi.captured import Captured

_TRIES = 3  # For a model whose side effect may be that of a first run.
_PATIENCE = 300  # Steps, after which a loop that graphs hardly serve is told so.
_RARE = 8  # A way of a fork that has come up no more often gets no graph of its own.
_NO_WAY = Way(None, {})
_log = logging.getLogger("pyro_devguide")


class FailedRecording(NamedTuple):
    """A recording that failed. It may have had side effects, so it has to serve as the step."""

    loss: Tensor
    sites: Mapping[str, Any]
    objective: Objective

    def backward(self) -> float:
        """Accumulate the gradients and return the loss."""
        if getattr(self.loss, "requires_grad", False):
            self.loss.backward(retain_graph=True)
        return torch_item(self.loss)


class Router(Unwatched):
    """Routes the steps of one training loop. Without a ``tiering``, every step is eager.

    A ``quiet`` one never warns.
    """

    def __init__(self, tiering: Tiering | None, quiet: bool = False) -> None:
        self._options, self._tiering = (tiering, quiet), tiering or Tiering()
        self.graphs, self._way = Graphs(self._tiering), _NO_WAY
        self._paused_until: float = 0 if tiering else torch.inf
        self._warned, self._forgiven = quiet, False
        self._obstacle: str | None = None  # The last that was logged.
        self.steps = self._runs = self._eager_nodes = self._failures = 0
        self.current: Captured | None = None
        self.reason = (
            "too few have been taken to pay for a capture" if tiering else "compile=False was given"
        )

    def __reduce__(self) -> tuple:
        return Router, self._options  # A copy captures for itself.

    def route(
        self,
        objective: Callable[[], Objective],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        handlers: Sequence[Any],
        optim: PyroOptim | None = None,
        subject: object = None,
    ) -> Captured | FailedRecording | None:
        """The path for the next step. A graph comes loaded; None is eager, within `working`.

        Graphs serve only calls with an equal ``subject``.
        """
        self.steps += 1
        last, self.current, self._way = self.current, None, _NO_WAY
        if not self.graphs and self.steps < self._paused_until - RECENT:
            return None
        is_wrapped = handlers and not _pyro.hides_all(handlers[-1])
        if is_wrapped or not torch.is_grad_enabled() or is_transformed():
            self._report_surroundings(handlers)
            return None
        context = optim, subject, _settings()
        try:
            if last is not None and last.serves_again(args, kwargs, context):
                return self._run(last)
            call = Arguments(args, kwargs)
            call.form.append(context)
            self._way = self.graphs.find(call)
        except Exception as error:
            self._pause(_cause(error))
            return None
        if self._way.graph is not None:
            return self._use(self._way.graph, call)
        return self._capture(objective, call, optim) if self._capture_is_due() else None

    @contextmanager
    def working(self) -> Iterator[None]:
        """Wraps an eager step. The more work it is, the sooner comes the first capture."""
        before, forks = nodes_made(), self._way.forks
        with drawing(self._way.noise, checked=forks is not None and forks.on_accelerator):
            yield
        self._eager_nodes += nodes_made() - before
        is_first = self.graphs.next_capture == self._tiering.eager_steps
        if is_first and self._eager_nodes > EAGER_NODES:
            self.graphs.next_capture = 0

    def count(self, graph: Captured, runs: int) -> None:
        """Note further runs of the graph that `route` gave."""
        self.steps += runs
        self._runs += runs
        graph.runs += runs

    @contextmanager
    def retrying(self, graph: Captured) -> Iterator[None]:
        """Wraps the eager step that replaces a run which failed an assumption."""
        with drawing(graph.step.inputs.drawn(), checked=graph.step.program.on_accelerator):
            yield
        if line := graph.step.check_of_draws:
            self._pause(f"it may branch on a draw that cannot be repeated ({line})")
            self.graphs.clear()
            self.current = None
        elif graph.step.reads and not graph.forks:  # No error, so the model took the other way.
            self.graphs.took_another_way(graph)
            self.current, self.reason = None, f"{self.graphs.last_change} changed"

    def stop(self, reason: str) -> None:
        """Run eagerly for good."""
        self.graphs.clear()
        self.current, self._paused_until = None, torch.inf
        self._fall_back(reason)

    def explain(self) -> str:
        if self.current is None:
            served = f"\nGraphs have served {self._runs} of {self.steps} steps." * bool(self._runs)
            return f"Steps run eagerly, because {self.reason}.{served}"
        captures = self.graphs.captures
        cause = f", after a change in {self.graphs.last_change}" if captures > 1 else ""
        return f"{self.current.explain()}\nCaptures: {captures}{cause}."

    def _capture_is_due(self) -> bool:
        """A router that starts eagerly also waits until a case has come up again."""
        graphs, (_, _, misses, forks) = self.graphs, self._way
        if self.steps <= self._paused_until:
            return False
        may_share = forks is not None and forks.share
        affordable = graphs.budget.covers(
            Budget.RECORDING if may_share else Budget.CAPTURE, self.steps, self._runs
        )
        recurs = may_share or misses > (_RARE if forks else 1) or not self._tiering.eager_steps
        waits = forks is None and self.steps <= graphs.next_capture
        if recurs and affordable and not waits:
            return True
        if graphs.captures:
            self.reason = self._waiting()
        is_hardly_served = self.steps > _PATIENCE and 10 * self._runs < self.steps
        if is_hardly_served or not waits:
            self.reason = f"captures would not pay, given the changes in {graphs.last_change}"
        if is_hardly_served or not (affordable or forks or waits or 2 * self._runs > self.steps):
            self._fall_back(self.reason)
        return False

    def _waiting(self) -> str:
        change = self.graphs.last_change
        return f"too few have been taken to pay for another capture, given the changes in {change}"

    def _run(self, graph: Captured) -> Captured:
        self._runs += 1
        graph.runs += 1
        self.current = graph
        return graph

    def _use(self, graph: Captured, call: Arguments) -> Captured | None:
        step, noise = graph.step, self._way.noise
        graph.load(call, noise)
        if graph.runs >= graph.next_audit and not graph.passes_audit(call, noise):
            self._distrust(graph)
            return None
        is_settled = step.compiled or step.obstacle
        if not is_settled and self._tiering.compiles(graph.runs, step.work, step.compilation):
            step.compile()
            self.graphs.budget.weigh(step.work, step.compiled)
        if step.obstacle and step.obstacle != self._obstacle:
            self._obstacle = step.obstacle
            _log.warning("pyro_devguide: steps are %s: %s", step.backend.description, step.obstacle)
        return self._run(graph)

    @collector_paused()
    def _capture(
        self, make_objective: Callable[[], Objective], call: Arguments, optim: PyroOptim | None
    ) -> Captured | FailedRecording | None:
        try:
            # Imported here, so that a torch whose private interfaces have moved costs only speed.
            from pyro_devguide.svi.observing import Observation, Setup
        except Exception as error:
            self._pause(_cause(error))
            return None
        forks = self._way.forks
        objective = forks.objective if forks else make_objective()
        objective.set_up(call.args, call.kwargs)
        most_visits = self._tiering.most_visits(self._eager_nodes)
        seen = Observation(Setup(objective, call, self._way.noise, most_visits=most_visits))
        if seen.failure is not None:
            self._failures += 1
            self.reason = _cause(seen.failure)
            if not seen.passing or self._failures >= _TRIES:
                self._pause(self.reason)
            return FailedRecording(seen.recording.loss, seen.sites, objective)
        seen.undo()
        if not seen.recording.finite:
            self.reason = "the loss or a gradient is not finite"
            if seen.recording.hooked:  # A hook may mend them, and so for every step.
                self._pause(self.reason)
            return None
        try:
            self._way = self.graphs.add(seen, optim, forks, self.steps)
        except Exception as error:
            self._pause(_cause(error))
            return None
        self._failures, self.reason = 0, self._waiting()
        return self._way.graph and self._use(self._way.graph, call)

    def _distrust(self, graph: Captured) -> None:
        if graph.audits == 1 and not self._forgiven:  # A cache that the first run filled.
            self._forgiven, self.reason = True, "the model's operators changed"
            self.graphs.drop_latest("the model's operators")
        else:
            self.stop("the model depends on something that guards cannot see")

    def _report_surroundings(self, handlers: Sequence[Any]) -> None:
        # An outer step that is being recorded will take this one in.
        is_recorded = any(isinstance(handler, ParamLog) for handler in handlers)
        if not is_recorded and (self.graphs or self.steps >= self.graphs.next_capture):
            around = type(handlers[-1]).__name__ if handlers else "no_grad, autocast or a transform"
            self._fall_back(f"the step is called under {around}")

    def _pause(self, reason: str) -> None:
        """Pauses double in length, so a run of any length spends little on vain captures."""
        self._paused_until, self._failures = 2 * self.steps + 1000, 0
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
