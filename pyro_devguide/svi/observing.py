"""Records a Pyro loss once, and checks that the run had no side effect on Python state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyro_devguide.capture import Uncapturable
from pyro_devguide.capture.function import CapturedFunction
from pyro_devguide.capture.guards.reachable import ReachableState, is_scratch
from pyro_devguide.capture.guards.watch import Gauge, Slot
from pyro_devguide.capture.record.recording import Recording
from pyro_devguide.svi.arguments import Arguments
from pyro_devguide.svi.objective import Objective, ParamLog, Unwatched

_OPAQUE = (poutine.Trace, pyro.optim.PyroOptim, Unwatched, CapturedFunction)


class Observation:
    """One recorded run. Unless there is a ``failure``, it can be undone without a trace.

    ``passing`` marks a failure that may not recur, as when a model fills a cache.
    ``options`` go to the `Recording`.
    """

    def __init__(
        self, objective: Objective, call: Arguments, floats: Mapping[int, Tensor], **options: bool
    ) -> None:
        self.failure: Exception | None = None
        self.passing = False
        self._objective, self._call = objective, call
        set_up = self._run(floats, options)
        if set_up and self.failure is None:  # The first run of a model creates its parameters.
            self.recording.undo()
            set_up = self._run(floats, options)
        if set_up and self.failure is None:
            self.failure = Uncapturable(f"each step changes {set_up}")

    def watched(self) -> list[Slot | Gauge]:
        """What must stay as it is now."""
        state = self._reachable({"an argument": tuple(self._call.objects)})
        return [w for w in state.watched if _identity(w) not in self._scratch]

    def _reachable(self, arguments: dict[str, Any]) -> ReachableState:
        roots = {**self._objective._asdict(), "the param store": pyro.get_param_store()}
        return ReachableState(roots | arguments, _OPAQUE)

    def _run(self, floats: Mapping[int, Tensor], options: dict) -> str | None:
        """Returns the name of library state that the run set up, if any."""
        # A tensor that the model also reaches by another way must not be taken for the argument.
        tensors = [t.detach() if _is_dense_data(t) else t for t in self._call.tensors]
        with self._call.standing_in(tensors, floats) as (args, kwargs):
            before = self._reachable({"an argument": (*args, *kwargs.values())})
            with ParamLog() as used:
                self.recording = Recording(
                    lambda: self._objective(*args, **kwargs),
                    [*tensors, *floats.values()],
                    list(floats.values()),
                    **options,
                )
            changed = [each for each in before.watched if each.changed()]
        self.sites = dict(used.trace.nodes)
        self._scratch = {_identity(each) for each in changed if is_scratch(each)}
        set_up = next((each.name for each in changed if not is_scratch(each)), None)

        if hidden := before.hidden_state():
            self.failure = Uncapturable(hidden)
        elif mark := next((each.name for each in changed if each.users), None):
            self.failure, self.passing = Uncapturable(f"each step changes {mark}"), True
        else:
            self.failure, self.passing = self.recording.failure, set_up is not None
        return set_up


def _is_dense_data(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.requires_grad


def _identity(watched: Slot | Gauge) -> tuple:
    return id(watched.holder), watched.key if isinstance(watched, Slot) else None
