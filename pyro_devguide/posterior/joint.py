"""A model's log joint density as a function of one unconstrained vector, built once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.calls import Call, Program
from pyro_devguide.capture.guards.traced import guards_for
from pyro_devguide.capture.guards.watch import Guards
from pyro_devguide.data.sources import Data, Part
from pyro_devguide.errors import INVALID
from pyro_devguide.model.vectorized import CHUNK_ELEMENTS, Vectorized, voided
from pyro_devguide.placement.choice import Request
from pyro_devguide.posterior.enumeration import default_elbo
from pyro_devguide.posterior.padding import pad
from pyro_devguide.posterior.unpacker import Unpacker
from pyro_devguide.threads import exclusively

if TYPE_CHECKING:
    from pyro_devguide.capture.direct import Direct
    from pyro_devguide.capture.transforms import Map


class Joint:
    """The log joint at a point or at rows of points, and ``-inf`` where there is no density.

    It holds for the model as that was recorded. An owner that lets the model change asks `watch`
    for guards.

    Args:
        request: The device and dtype that the user's guide asks for.
        init: An ``init_loc_fn`` for ``start``.

    Attributes:
        elements: About how many numbers one run holds.
        direct: The gradient in native code, which needs no lock, once there is that.
    """

    direct: Direct | None

    def __init__(self, data: Data, request: Request, init: Program) -> None:
        pad(data)
        self.data, self._elbo = data, default_elbo(data.survey)
        self.unpacker = Unpacker.of(data, request, init)
        self.start = start = self.unpacker.start()
        self.size, self.dtype, self.device = len(start), start.dtype, start.device
        self.elements = self.size
        self._record_anew((data.model, self.unpacker), data.recordable)

    @exclusively()
    def __call__(self, z: Tensor) -> Tensor:
        """By torch code that autograd can differentiate to any order."""
        points = self.rows(z)
        (values,) = self._summed(lambda part: self._on_part(points, part))
        possible = values > -math.inf
        if points.requires_grad:
            points.register_hook(lambda g: g if g is None else g.where(possible[:, None], 0))
        return values.where(possible, -math.inf).reshape(z.shape[:-1])

    def value_and_grad(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient is zero where there is no density."""
        if self.direct is not None and (found := self.direct(z)) is not None:
            return found
        with exclusively():
            points = self.rows(z).detach()
            values, gradients = self._summed(
                lambda part: self._in_chunks(
                    lambda rows: self.runs.value_and_grad(rows, part),
                    points,
                    widths=[(), (self.size,)],
                )
            )
            if self.direct is None and (slopes := self.native_slopes()) is not None:
                from pyro_devguide.capture.direct import Direct

                self.direct = Direct(slopes)
        possible = values > -math.inf
        values, gradients = values.where(possible, -math.inf), gradients.where(possible[:, None], 0)
        return values.reshape(z.shape[:-1]), gradients.reshape(z.shape)

    @property
    def recordable(self) -> bool:
        return self.runs.recordable

    def give_up(self, obstacle: str) -> None:
        """Run the model for each point from now on."""
        self.runs.give_up(obstacle)
        self.direct = None

    def couple(self, name: str, precision: Tensor) -> None:
        """See `Coordinates.couple`."""
        self.unpacker.coordinates.couple(name, precision)
        self._record_anew(self._programs, self.recordable)
        self.elements += len(precision) ** 3

    def watch(self, model: Program, run: Callable[[], object]) -> tuple[Guards, str | None]:
        """Guards on the Python state that ``run`` reads through the model, and any side effect."""
        args, kwargs = self.data.call
        roots = {"the model": model, "an argument": (*args, *kwargs.values())}
        return guards_for(roots, run, partial(_identities, list(self.data.survey.parameters)))

    def slopes(self) -> Map | None:
        """The value and gradient on all the data, if one captured function gives them."""
        first, *others = islice(self.parts(), 2)
        if others or first.tensors or first.weight != 1:
            return None
        return self.runs.mapped(self.start, (), with_slopes=True)

    def native_slopes(self) -> Map | None:
        slopes = self.slopes()
        return slopes if slopes is not None and slopes.can_be_called else None

    def parts(self) -> Iterable[Part]:
        return self.data.parts()

    def rows(self, z: Tensor) -> Tensor:
        return z.to(self.device, self.dtype).reshape(-1, self.size)

    def run(self, point: Tensor, *part: Tensor) -> Sequence[Tensor]:
        """One ordinary run of the model on a part of the data. The density comes first."""
        with self.data.bind(part) as call:
            return [self._at(point, call)]

    def _at(self, point: Tensor, call: Call) -> Tensor:
        with self.unpacker.at(point):
            return -self._elbo.differentiable_loss(*self._programs, *call[0], **call[1])

    def _record_anew(self, programs: tuple[Program, Program], recordable: bool) -> None:
        self._programs, self.direct = programs, None
        self.runs = Vectorized(self.run, independent=False, recordable=recordable)

    def _summed(self, evaluate: Callable[[Sequence[Tensor]], Sequence[Tensor]]) -> list[Tensor]:
        totals: list[Any] = []
        for weight, part in self.parts():
            terms = [term if weight == 1 else weight * term for term in evaluate(part)]
            totals = [a + b for a, b in zip(totals, terms, strict=True)] if totals else terms
        return totals

    def _on_part(self, points: Tensor, part: Sequence[Tensor]) -> list[Tensor]:
        """The density at each row, or NaN where validation fails."""

        def evaluate(rows: Tensor) -> list[Tensor]:
            (log_p, *_), valid = self.runs(len(rows), [rows], part)
            return [voided(log_p, valid)]

        return self._in_chunks(evaluate, points, [()])

    def _in_chunks(
        self, evaluate: Callable[[Tensor], Sequence[Tensor]], points: Tensor, widths: list[tuple]
    ) -> list[Tensor]:
        """Evaluate in bounded memory. A row that raises an error gets NaNs of ``widths``."""
        pending = [*reversed(points.split(max(1, CHUNK_ELEMENTS // self.elements)))]
        done: list[Sequence[Tensor]] = []
        while pending:
            rows = pending.pop()
            try:
                done.append(evaluate(rows))
            except INVALID:
                if len(rows) > 1:
                    pending += reversed(rows.chunk(2))
                else:  # As a function of the row, so that there is a gradient to take.
                    done.append([(rows.sum() * torch.nan).expand(1, *width) for width in widths])
        if len(done) == 1:
            return list(done[0])
        return [torch.cat([t.to(points.device) for t in each]) for each in zip(*done, strict=True)]


def _identities(names: Sequence[str]) -> list[int]:
    stored = _pyro.stored_tensors()
    return [id(stored.get(name)) for name in names]
