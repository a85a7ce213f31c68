"""The graphs that one training loop keeps, and how a recording joins them."""

from __future__ import annotations

from collections import deque
from operator import is_
from typing import TYPE_CHECKING

from pyro.optim import PyroOptim
from torch import Tensor

from pyro_devguide.capture.ir.tape import Read, Uncapturable
from pyro_devguide.capture.tiering import Budget, Tiering
from pyro_devguide.svi.arguments import Arguments
from pyro_devguide.svi.forks import Forks, Way

if TYPE_CHECKING:
    from pyro_devguide.svi.captured import Captured
    from pyro_devguide.svi.observing import Observation
    from pyro_devguide.svi.variables import VaryingPlace

_KEPT = 8  # Graphs, not counting the other ways of one that forks.
_MOSTLY = 0.9  # The share of steps that makes a way worth a graph at once.
RECENT = 32  # Calls that no graph served.


class Graphs:
    """The captured graphs of one loss, each with the guards under which it holds.

    ``last_change`` names what last made one unfit. Unless they ``may_fork``, they keep one way of a
    branch at a time, and assign nothing.
    """

    def __init__(self, tiering: Tiering) -> None:
        self.budget, self.captures, self.may_fork = Budget(tiering), 0, True
        self.last_change = "the arguments' shapes, types or values"
        self.next_capture: float = tiering.eager_steps  # A step. The ways of a fork need not wait.
        self._tiering, self._turns = tiering, 0
        self._kept: list[Captured] = []  # Most recently used first.
        self._forks: dict[Captured, Forks] = {}  # By their first graph, which stands for them all.
        self._unserved: deque[tuple[list, list]] = deque(maxlen=RECENT)  # Forms and numbers.
        self._last_batch: list[Tensor] = []  # Of the calls that no graph served.
        self._batches_differ = False

    def __bool__(self) -> bool:
        return bool(self._kept)

    def find(self, call: Arguments) -> Way:
        for place, graph in enumerate(self._kept):
            if (change := graph.mismatch(call)) is None:
                self._kept.insert(0, self._kept.pop(place))
                if graph not in self._forks:
                    return Way(graph, {})
                if (way := self._forks[graph].follow(call)).graph is None:
                    self.last_change = _branch(graph.step.reads)
                return way
            if not place:
                self.last_change = change
        misses = 1 + sum(form == call.form for form, _ in self._unserved)
        self._unserved.append((call.form, call.numbers))
        self._batches_differ = not all(map(is_, call.tensors, self._last_batch))
        self._last_batch = call.tensors
        return Way(None, {}, misses)

    def add(
        self, seen: Observation, optim: PyroOptim | None, forks: Forks | None, steps: int
    ) -> Way:
        """Capture the way that ``seen`` took. The result is that for the step at hand."""
        from pyro_devguide.svi.captured import Captured
        from pyro_devguide.svi.lifting import lifted

        call, forking = seen.setup.call, self.may_fork and (self._turns > 1 or forks is not None)
        if seen.assignments and not self.may_fork:
            raise Uncapturable(f"each step changes {seen.assignments.slots[0].name}")
        seen = lifted(seen, self._variables(call), forking, self.may_fork, self._batches_differ)
        if forks is not None and (way := self._shared(seen, forks)):
            return way
        if forks is None and seen.reads_a_varying_number and self._tiering.eager_steps:
            self.last_change = _branch(list(seen.recording.tape.reads.values()))
            # By then, a graph for the commonest way would have paid for itself.
            due = Budget.CAPTURE / (share := seen.share_of_a_graph())
            if steps < due and share < _MOSTLY:
                self.next_capture = due
                return Way(None, {})
        self.budget.spend(Budget.CAPTURE)
        flats = [graph.flat for graph in self._kept if graph.flat]
        forking = forking or seen.reads_a_varying_number
        graph = Captured(seen, optim, flats, self._tiering, self.captures, forking)
        self.captures += 1
        self.budget.weigh(graph.step.work, graph.step.compiled)
        if forks is not None:
            forks.add(graph, seen.outcomes)
            return Way(graph, seen.setup.noise, forks=forks)
        self.next_capture = steps + self._tiering.eager_steps
        self._keep([graph, *self._kept[: _KEPT - 1]])
        if not graph.forks:
            return Way(graph, {})
        self._forks[graph] = Forks(graph, seen.outcomes)
        return self._forks[graph].follow(call)

    def took_another_way(self, graph: Captured) -> None:
        """Drop a graph that assumed what Python reads. If that goes on, its successors fork."""
        # A flag may flip only once, as when annealing ends. A number will move again.
        self._turns += 1 if all(read.is_flag for read in graph.step.reads) else 2
        self.drop_latest(_branch(graph.step.reads))

    def drop_latest(self, change: str) -> None:
        self._keep(self._kept[1:])
        self.last_change = change

    def clear(self) -> None:
        self._keep([])

    def _shared(self, seen: Observation, forks: Forks) -> Way | None:
        """A graph that already serves this way. None if a new one is to be made."""
        twin = forks.graphs.get(seen.fingerprint)
        if twin and twin.sites.keys() == seen.sites.keys() and not twin.mismatch(seen.setup.call):
            forks.add(twin, seen.outcomes)
        elif forks.share and self._tiering.eager_steps:
            twin, forks.share = None, False  # Only a recording was paid for.
        else:
            forks.share = False
            return None
        self.budget.spend(Budget.RECORDING)
        return Way(twin, seen.setup.noise, forks=forks)

    def _variables(self, call: Arguments) -> list[VaryingPlace]:
        """The numbers and tensors that have been seen to be replaced."""
        if graph := next((each for each in self._kept if each.form == call.form), None):
            return graph.variables_for(call)
        alike = (numbers for form, numbers in self._unserved if form == call.form)
        places = set[int]().union(*map(call.numbers_unlike, alike))
        if self._batches_differ:  # Then a real number beside them is likely to be annealed.
            places |= {i for i, number in enumerate(call.numbers) if isinstance(number, float)}
        return [*sorted(places)]

    def _keep(self, graphs: list[Captured]) -> None:
        self._kept = graphs
        self._forks = {graph: self._forks[graph] for graph in graphs if graph in self._forks}


def _branch(reads: list[Read]) -> str:
    numbers = [read for read in reads if not read.is_flag]
    return f"what Python reads from a tensor ({(numbers or reads)[0].line})"
