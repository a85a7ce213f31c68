"""The one buffer in which the ranks add up their gradients, and the update that reads it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import torch
from pyro.infer.util import zero_grads
from pyro.optim import PyroOptim
from torch import Tensor

from pyro_devguide.capture import Uncapturable
from pyro_devguide.capture.strict import excuse
from pyro_devguide.parallel import Team

if TYPE_CHECKING:
    from pyro_devguide.capture.function import CapturedFunction
    from pyro_devguide.svi.captured import Captured
    from pyro_devguide.svi.optim.flat import FlatOptim


class Tally(NamedTuple):
    """What travels behind the gradients. Summed, each flag counts the ranks that set it."""

    loss: float
    failed: float = 0.0
    has_other_parameters: float = 0.0
    compiled: float = 0.0


class Exchange:
    """The buffer in which ranks add up their gradients, and the update that follows.

    ``parameters`` are in an order that all ranks share. Each lies here as it does in memory.
    """

    def __init__(
        self, team: Team, parameters: Sequence[Tensor], optim: PyroOptim, may_capture: bool
    ) -> None:
        self.team, self.parameters, self._optim = team, parameters, optim
        *starts, size = accumulate((p.numel() for p in parameters), initial=0)
        self._starts = dict(zip(parameters, starts, strict=True))
        dtype = functools.reduce(torch.promote_types, {p.dtype for p in parameters}, torch.float32)
        device = team.carrier(parameters[0].device if parameters else torch.device("cpu"))
        self.buffer = torch.zeros(size + len(Tally._fields), dtype=dtype, device=device)
        self._gradients, self._tally = self.buffer[:size], self.buffer[size:]
        self._views = {p: self._part(self.buffer, p) for p in parameters}
        self._sources: weakref.WeakKeyDictionary[Captured, Tensor] = weakref.WeakKeyDictionary()
        self._flat: FlatOptim | None = None
        self._update: CapturedFunction | None = None
        self._unchanged: Callable[[], bool] = bool  # Spares asking whether the flat is ready.
        self._may_capture = may_capture
        self._capture_update()

    @property
    def captures_update(self) -> bool:
        return self._flat is not None

    def take_results(self, graph: Captured, results: Sequence[Tensor], weight: float) -> None:
        """Fill the buffer from a graph's run, in a few operators however many parameters."""
        if graph not in self._sources:
            self._sources[graph] = self._locate(graph, results)
        pieces = [piece.reshape(-1).to(self.buffer) for piece in results[1:]]
        pool = torch.cat([*pieces, self.buffer.new_zeros(1)])
        torch.index_select(pool, 0, self._sources[graph], out=self._gradients).mul_(weight)

    def take_gradients(self, gradients: dict[Tensor, Tensor], weight: float) -> None:
        self._gradients.zero_()
        for parameter, gradient in gradients.items():
            self._views[parameter].copy_(gradient.to_dense())
        self._gradients.mul_(weight)

    def add_up(self, mine: Tally) -> Tally:
        self._tally.copy_(torch.tensor(mine, dtype=self.buffer.dtype, device="cpu"))
        self.team.total(self.buffer)
        return Tally(*self._tally.tolist())

    def update(self, compile: bool) -> None:
        """Take the optimiser's step on the summed gradients."""
        if self._flat is not None and not self._unchanged() and not self._flat.ready():
            self._capture_update()
        if self._flat is None or self._update is None:
            for parameter, view in self._views.items():
                parameter.grad = view.to(parameter, copy=True)
            self._optim(list(self.parameters))
            zero_grads(self.parameters)
            return
        # On a GPU, Inductor tunes its sums by the clock, so the ranks would round differently.
        compile = compile and not self._update.program.on_accelerator
        if compile and not (self._update.compiled or self._update.obstacle):
            from pyro_devguide.capture.guards.snapshot import snapshot

            self._update.compile()
            self._unchanged = snapshot(self._flat.watched, self._flat.parameters)
        self._update()
        self._flat.stepped()

    def _part(self, memory: Tensor, parameter: Tensor) -> Tensor:
        strides = torch.empty_like(parameter, device="meta").stride()
        return memory.as_strided(parameter.shape, strides, self._starts[parameter])

    def _locate(self, graph: Captured, results: Sequence[Tensor]) -> Tensor:
        """For each entry of the buffer, its place in the results, or the place just past them."""
        sizes = [piece.numel() for piece in results[1:]]
        numbered = torch.arange(sum(sizes), device=self.buffer.device).split(sizes)
        sources = torch.full_like(self._gradients, sum(sizes), dtype=torch.int64)
        for leaf, places in graph.step.gradients([results[0], *numbered]):
            if leaf in self._starts:
                self._part(sources, leaf).copy_(places)
        return sources

    def _capture_update(self) -> None:
        self._flat = None
        self._unchanged = bool
        if not self._may_capture:
            return
        try:
            # Imported here, so that a torch whose private interfaces have moved costs only speed.
            from pyro_devguide.svi.optim.scheduled import flattened

            if (flat := flattened(self._optim, self.parameters)) is not None:
                self._update, self._flat = self._captured_update(flat), flat
        except Uncapturable:
            return
        except Exception as error:
            excuse(error)

    def _captured_update(self, flat: FlatOptim) -> CapturedFunction:
        from pyro_devguide.capture.function import CapturedFunction

        def place(members: Sequence[Tensor]) -> slice | Tensor:
            spans = [(self._starts[p], self._starts[p] + p.numel()) for p in members]
            if len(spans) == 1:
                return slice(*spans[0])
            return torch.cat([torch.arange(*span, device=self.buffer.device) for span in spans])

        places = [place(members) for members, _ in flat.bundles]
        memories = [memory for _, memory in flat.bundles]

        @torch.no_grad()
        def update() -> list[Tensor]:
            pairs = zip(places, memories, strict=True)
            gradients = [self.buffer[at].to(memory).view(memory.shape) for at, memory in pairs]
            for old, new in flat.changes(gradients):
                old.copy_(new)
            return []

        function = CapturedFunction.record(update)
        _ = function.backend  # Made now, while a fault can still be met by an eager update.
        return function
