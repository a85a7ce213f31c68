"""The graphs of a model whose Python goes different ways, by what it reads from tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from pyro.poutine.messenger import Messenger

from pyro_devguide.svi.arguments import Arguments

if TYPE_CHECKING:
    from pyro_devguide.capture.record.noise import Held
    from pyro_devguide.svi.captured import Captured

_REMEMBERED = 4096  # Ways that were missed.


@dataclass
class _Fork:
    """A point in the code, after some reads. ``graph`` is one whose run passes through it."""

    graph: Captured
    ways: dict[str, _Fork] = field(default_factory=dict)  # By the outcome of the next read.


class Way(NamedTuple):
    """The graph for a step, if any. The step must go on from the ``noise`` that chose it."""

    graph: Captured | None
    noise: Held
    misses: int = 0  # How often there was no graph for the same way.
    forks: Forks | None = None


class Forks:
    """A decision tree. ``share`` is false once a new way has needed a graph of its own."""

    def __init__(self, graph: Captured, outcomes: Sequence[str]) -> None:
        self._root, self.objective = _Fork(graph), graph.objective
        self.graphs: dict[bytes, Captured] = {}  # By fingerprint.
        self.share, self.on_accelerator = True, graph.step.program.on_accelerator
        self._misses: Counter[tuple] = Counter()
        self.add(graph, outcomes)

    def add(self, graph: Captured, outcomes: Sequence[str]) -> None:
        """Let ``graph`` serve the steps whose reads have these outcomes."""
        self.graphs[graph.fingerprint] = graph
        fork = self._root
        for outcome in outcomes:
            fork.graph, fork = graph, fork.ways.setdefault(outcome, _Fork(graph))
        fork.graph, fork.ways = graph, {}

    def follow(self, call: Arguments) -> Way:
        fork, taken, noise = self._root, list[str](), dict[int, Any]()
        while fork.graph.mismatch(call) is None:
            graph = fork.graph
            if not fork.ways:
                return Way(graph, noise, forks=self)
            outcomes = graph.prelude(graph.inputs_for(call), noise)
            # The prelude can be believed for as long as this is the way that its graph took.
            while fork.graph is graph and fork.ways:
                taken.append(outcomes[len(taken)] if outcomes else "an error")
                if taken[-1] not in fork.ways:
                    return self._missed(taken, noise | graph.prelude.noise(len(taken)))
                fork = fork.ways[taken[-1]]
            noise |= graph.prelude.noise(len(taken))
        return self._missed(taken, noise)

    def _missed(self, taken: list[str], noise: Held) -> Way:
        if len(self._misses) > _REMEMBERED:
            self._misses.clear()
        self._misses[tuple(taken)] += 1
        return Way(None, noise, self._misses[tuple(taken)], self)


@contextmanager
def drawing(noise: Held, checked: bool = False) -> Iterator[None]:
    """Eager code in this block goes on from ``noise``.

    If ``checked``, a bad index or value is an ordinary error on an accelerator too.
    """
    if not (noise or checked):
        yield
        return
    # Imported here, so that a torch whose private interfaces have moved costs only speed.
    from pyro_devguide.capture.record.domains import Checked
    from pyro_devguide.capture.record.noise import Redraw
    from pyro_devguide.capture.record.unfused import unfused

    with (
        unfused(),
        Checked() if checked else nullcontext(),
        Redraw(noise) as mode,
        _AfterEachSite(mode.leave_if_spent),
    ):
        yield


class _AfterEachSite(Messenger):
    """A handler that calls ``action`` after each sample site."""

    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__()
        self.action = action

    def _pyro_post_sample(self, msg: object) -> None:
        self.action()
