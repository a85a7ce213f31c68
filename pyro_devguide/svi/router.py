"""Chooses the path of each step: a graph that still holds, a new capture, or eager."""

from __future__ import annotations

import logging
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from pyro.infer.util import torch_item
from pyro.optim import PyroOptim
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.capture import Uncapturable
from pyro_devguide.capture.guards.watch import is_transformed, torch_settings
from pyro_devguide.capture.record import frames
from pyro_devguide.capture.record.autograd import nodes_made
from pyro_devguide.capture.strict import excuse
from pyro_devguide.errors import CaptureWarning
from pyro_devguide.svi.arguments import Arguments
from pyro_devguide.svi.forks import Forks, Way, drawing
from pyro_devguide.svi.objective import Objective, ParamLog, Unwatched
from pyro_devguide.svi.tiering import EAGER_NODES, Budget, Tiering

if TYPE_CHECKING:
    from pyro_devguide.svi.captured import Captured
    from pyro_devguide.svi.observing import Observation
    from pyro_devguide.svi.variables import Variable

_KEPT = 8  # Graphs, not counting those for the other ways that one forks.
_RECENT = 32  # Calls that no graph served.
_TRIES = 3  # For a model whose side effect may be that of a first run.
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
    """Keeps the graphs of one training loop. Without a ``tiering``, every step is eager.

    A ``quiet`` one never warns. Unless it ``may_fork``, it keeps one way of a branch at a time.
    """

    def __init__(self, tiering: Tiering | None, quiet: bool = False) -> None:
        self._options = tiering, quiet
        self._tiering, self.may_fork = tiering or Tiering(), True
        self._budget = Budget(self._tiering)
        self._graphs: list[Captured] = []  # Most recently used first.
        self._forks: dict[Captured, Forks] = {}
        self._way = _NO_WAY
        self._resume_at: float = tiering.eager_steps if tiering else torch.inf
        self._warned, self._forgiven = quiet, False
        self._last_change: str | None = None
        self._obstacle: str | None = None  # The last that was logged.
        self._recent: deque[tuple[list, list]] = deque(maxlen=_RECENT)  # Forms and numbers.
        self._eager_nodes = self._runs = self._failures = self._turns = 0
        self.steps = self.captures = 0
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
        if not self._graphs and self.steps < self._resume_at - _RECENT:
            return None
        if handlers or not torch.is_grad_enabled() or is_transformed():
            # An outer step that is being recorded will take this one in.
            if self.steps >= self._resume_at or self._graphs:
                self._explain_handlers(handlers)
            return None
        context = optim, subject, _settings()
        try:
            if last is not None and last.serves_again(args, kwargs, context):
                return self._run(last)
            call = Arguments(args, kwargs)
            call.form.append(context)
            graph = self._matching(call)
            if forks := self._forks.get(graph):  # type: ignore[arg-type]
                self._way = forks.follow(call)
        except Exception as error:
            self._pause(_cause(error))
            return None
        if graph is not None and (chosen := self._way.graph if forks else graph):
            return self._use(chosen, call, graph)
        variables = self._variables(call)
        if not self._is_due(call, forks):
            return None
        return self._capture(objective, call, optim, variables, graph)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Wraps an eager step. The more work it is, the sooner comes the first capture."""
        before = nodes_made()
        with drawing(self._way.noise):
            yield
        self._eager_nodes += nodes_made() - before
        if self._resume_at == self._tiering.eager_steps and self._eager_nodes > EAGER_NODES:
            self._resume_at = min(self._resume_at, self.steps)

    def count(self, graph: Captured, runs: int) -> None:
        """Note further runs of the graph that `route` gave."""
        self.steps += runs
        self._runs += runs
        graph.runs += runs

    @contextmanager
    def retrying(self, graph: Captured) -> Iterator[None]:
        """Wraps the eager step that replaces a run which failed an assumption."""
        with drawing(graph.step.inputs.drawn()()):
            yield
        if graph.step.reads and not graph.forks:  # No error, so the model took the other way.
            # A flag may flip only once, as when annealing ends. A number will move again.
            self._turns += 1 if all(read.is_flag for read in graph.step.reads) else 2
            self._drop(graph, _branch(graph))

    def stop(self, reason: str) -> None:
        """Run eagerly for good."""
        self._keep([])
        self.current, self._resume_at = None, torch.inf
        self._fall_back(reason)

    def explain(self) -> str:
        if self.current is None:
            return f"Steps run eagerly, because {self.reason}."
        cause = f", after a change in {self._last_change}" if self.captures > 1 else ""
        return f"{self.current.explain()}\nCaptures: {self.captures}{cause}."

    def _explain_handlers(self, handlers: Sequence[Messenger]) -> None:
        if not any(isinstance(handler, ParamLog) for handler in handlers):
            around = type(handlers[-1]).__name__ if handlers else "no_grad, autocast or a transform"
            self._fall_back(f"the step is called under {around}")

    def _matching(self, call: Arguments) -> Captured | None:
        for graph in self._graphs:
            if (change := graph.mismatch(call)) is None:
                return graph
            if graph is self._graphs[0]:
                self._last_change = change
        return None

    def _variables(self, call: Arguments) -> Callable[[], list[Variable]]:
        """Gives the numbers that have been seen to change."""
        if graph := next((each for each in self._graphs if each.form == call.form), None):
            return partial(graph.variables_for, call)
        alike = [numbers for form, numbers in self._recent if form == call.form]
        return lambda: list(call.numbers_unlike(alike[-1]) if alike else ())

    def _is_due(self, call: Arguments, forks: Forks | None) -> bool:
        """Whether to record. A patient router waits until a case has come up twice."""
        if forks is not None:
            self._last_change = _branch(self._graphs[0])
            cost = Budget.RECORDING if forks.share else Budget.CAPTURE
            recurs, waited = forks.share or self._way.misses > 1, self._resume_at < 2 * self.steps
        else:
            recurs = any(form == call.form for form, _ in self._recent)
            self._recent.append((call.form, call.numbers))
            cost, waited = Budget.CAPTURE, self.steps > self._resume_at
            if not (recurs or self._graphs):
                self._last_change = "the arguments' shapes, types or values"
        if not waited:
            return False
        affordable = self._budget.covers(cost, self.steps, self._runs)
        if affordable and (recurs or not self._tiering.eager_steps):
            return True
        reason = f"capture would not pay, given the changes in {self._last_change}"
        self.reason = reason
        if 2 * self._runs < self.steps and (not affordable or self.steps > 100) and not forks:
            self._fall_back(reason)
        return False

    def _run(self, graph: Captured) -> Captured:
        graph.runs += 1
        self._runs += 1
        self.current = graph
        return graph

    def _use(self, graph: Captured, call: Arguments, first: Captured) -> Captured | None:
        """``first`` is the graph that stands for all the ways of a fork."""
        step, noise = graph.step, self._way.noise
        graph.load(call, noise)
        if graph.runs >= graph.next_audit and not graph.passes_audit(call, noise):
            self._distrust(graph, first)
            return None
        if not (step.compiled or step.obstacle):
            sizes = step.recorded_operators, step.program.size
            if self._tiering.compiles(graph.runs, *sizes, step.compilation):
                step.compile()
                self._report(graph)
        if first is not self._graphs[0]:
            self._graphs.remove(first)
            self._graphs.insert(0, first)
        return self._run(graph)

    def _capture(
        self,
        make_objective: Callable[[], Objective],
        call: Arguments,
        optim: PyroOptim | None,
        variables: Callable[[], list[Variable]],
        first: Captured | None,
    ) -> Captured | FailedRecording | None:
        try:
            # Imported here, so that a torch whose private interfaces have moved costs only speed.
            from pyro_devguide.svi.observing import Observation, Setup

            objective = first.objective if first else make_objective()
        except Exception as error:
            self._pause(_cause(error))
            return None
        objective.set_up(call.args, call.kwargs)
        seen = Observation(Setup(objective, call, self._way.noise))
        if seen.failure is not None:
            self._failures += 1
            self.reason = _cause(seen.failure)
            if not seen.passing or self._failures >= _TRIES:
                self._pause(self.reason)
            return FailedRecording(seen.recording.loss, seen.sites, objective)
        seen.recording.undo()
        if not seen.recording.finite:
            self.reason = "the loss or a gradient is not finite"
            if seen.recording.hooked:  # A hook may mend them, and so for every step.
                self._pause(self.reason)
            return None
        try:
            graph = self._graph_of(seen, optim, variables(), first)
            if graph is not None and first is None and graph.forks:
                self._way = self._forks[graph].follow(call)
                first, graph = graph, self._way.graph
        except Exception as error:
            self._pause(_cause(error))
            return None
        return graph and self._use(graph, call, first or graph)

    def _graph_of(
        self,
        seen: Observation,
        optim: PyroOptim | None,
        variables: list[Variable],
        first: Captured | None,
    ) -> Captured | None:
        from pyro_devguide.svi.captured import Captured

        must_fork = self._turns > 1 or first is not None or seen.reads_a_varying_number
        seen = seen.following(variables, must_fork and self.may_fork)
        must_fork = self._turns > 1 or first is not None or seen.reads_a_varying_number
        forks = self._forks[first] if first else None
        if forks is not None:
            twin = forks.graphs.get(seen.fingerprint)
            if (
                twin
                and twin.sites.keys() == seen.sites.keys()
                and not twin.mismatch(seen.setup.call)
            ):
                self._budget.spend(Budget.RECORDING)
                forks.add(twin, seen.outcomes)
                return twin
            if forks.share and self._tiering.eager_steps:
                forks.share = False
                self._budget.spend(Budget.RECORDING)
                return None

        self._budget.spend(Budget.CAPTURE)
        flats = [graph.flat for graph in self._graphs if graph.flat]
        graph = Captured(
            seen, optim, flats, self._tiering, self.captures, must_fork and self.may_fork
        )
        self._report(graph)
        self.captures, self._failures = self.captures + 1, 0
        self.reason = "the last capture has not yet paid for another"
        if forks is not None:
            forks.share = False
            forks.add(graph, seen.outcomes)
            return graph
        self._resume_at = self.steps + self._tiering.eager_steps
        self._keep([graph, *self._graphs[: _KEPT - 1]])
        if graph.forks:
            self._forks[graph] = Forks(graph, seen.outcomes)
        return graph

    def _keep(self, graphs: list[Captured]) -> None:
        self._graphs = graphs
        self._forks = {graph: self._forks[graph] for graph in graphs if graph in self._forks}

    def _report(self, graph: Captured) -> None:
        if (obstacle := graph.step.obstacle) and obstacle != self._obstacle:
            self._obstacle = obstacle
            _log.warning(
                "pyro_devguide: steps are %s: %s", graph.step.backend.description, obstacle
            )

    def _drop(self, graph: Captured, change: str) -> None:
        self._keep([each for each in self._graphs if each is not graph])
        self.current, self._last_change, self.reason = None, change, f"{change} changed"

    def _distrust(self, graph: Captured, first: Captured) -> None:
        if graph.audits == 1 and not self._forgiven:  # A cache that the first run filled.
            self._forgiven = True
            self._drop(first, "the model's operators")
        else:
            self.stop("the model depends on something that guards cannot see")

    def _pause(self, reason: str) -> None:
        """Pauses double in length, so a run of any length spends little on vain captures."""
        self._resume_at, self._failures = 2 * self.steps + 1000, 0
        self._fall_back(reason)

    def _fall_back(self, reason: str) -> None:
        self.reason = reason
        if not self._warned:
            self._warned = True
            message = f"Steps run eagerly, because {reason}. compile=False silences this warning."
            warnings.warn(message, CaptureWarning, stacklevel=frames.user_level())


def _branch(graph: Captured) -> str:
    return f"what Python reads from a tensor ({graph.step.reads[0].line})"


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
