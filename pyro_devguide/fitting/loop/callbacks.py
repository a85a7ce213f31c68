"""Calls the user's callbacks, and notices one that changes the model, as for annealing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pyro_devguide.capture.guards.traced import guards_for
from pyro_devguide.capture.guards.watch import Guards
from pyro_devguide.fitting.loop.run import Run


class ModelChanged(Exception):
    """The recordings of a fit are out of date. It is to go on from ``state`` with new ones."""

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__()
        self.state = state


class Callbacks:
    """All of a fit's callbacks as one. Tensors are read live, so only Python values are watched."""

    def __init__(self, callbacks: Sequence[Callable[[Run], object]]) -> None:
        self._callbacks = callbacks
        self._guards: Guards | None = None

    def __call__(self, run: Run) -> None:
        data = run.trainer.unbatched
        if data.recordable and run.team.size == 1 and (not self._guards or self._guards.broken()):
            run.fingerprint()  # The first one draws from the guide, which is no part of the model.
            roots = {"the model": data.model, "an argument": data.call}
            self._guards = guards_for(roots, run.fingerprint, bool)[0]
        for callback in self._callbacks:
            callback(run)
        if self._guards is None or not (change := self._guards.broken()) or run.stopped:
            return
        if run.chains is not None:
            raise ValueError(
                f"A callback changed {change}, which the model reads, while chains were sampling. "
                "Change it only while the guide trains, or pass refine=False."
            )
        run.start_over()
        raise ModelChanged(run.state_dict())
