"""The log density as `fit` trains on it: on a sample of the rows, or on one rank's share."""

from __future__ import annotations

import copy
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial

import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import init_to_sample
from torch import Tensor

from pyro_devguide.calls import Call, Program
from pyro_devguide.data.sources import Data, Part
from pyro_devguide.errors import INVALID
from pyro_devguide.model.handlers import Collect
from pyro_devguide.placement.choice import Request
from pyro_devguide.posterior.coordinates import Coordinates
from pyro_devguide.posterior.density import LogDensity
from pyro_devguide.posterior.unpacker import Unpacker
from pyro_devguide.posterior.vectorized import Vectorized, elements_saved, voided
from pyro_devguide.posterior.watched import watched
from pyro_devguide.rng import private_rng

_MOST_PARTS = 8
_MANY_SITES = 2000
_FAR_GUESSES = 64


class TrainingDensity(LogDensity):
    """Calling it covers at most a few minibatches. No guards watch the model during a fit.

    Args:
        request: The device and dtype that the user's guide asks for.
        init: An ``init_loc_fn`` for the first guess.
        noncentre: Whether the vector may be in non-centred coordinates.
    """

    def __init__(
        self, data: Data, request: Request, init: Program, noncentre: bool = False
    ) -> None:
        self._lay_out(data, request, init)
        self.data, self.unpacker, self._watched = data, self._unpacker, 0
        if noncentre:
            self.unpacker.noncentre(data.call, data.survey)
        self.coordinates: Coordinates | None = getattr(self.unpacker, "coordinates", None)
        sample = list(itertools.islice(data.parts(), _MOST_PARTS))
        coverage = sum(part.weight for part in sample)
        self.sample = [Part(weight / coverage, part) for weight, part in sample]
        self.complete = data.sweepable and data.part_count <= _MOST_PARTS
        """Whether calling this object covers all the data, rather than a fixed sample of it."""
        self.guesses = self._guesses(request)
        """Eight points to search from, the most promising first."""
        self.elements = self._elements = self.size + self._validate()

    @property
    def recordable(self) -> bool:
        return self._runs.recordable

    def share(self) -> TrainingDensity:
        """The same on this rank's rows. Calling it gives a term, which the ranks must add up."""
        data, sharding = self.data, self.data.sharding
        share = self if sharding is None else copy.copy(self)
        if sharding is not None:
            share._programs, share.sample = sharding.wrap(*self._programs), []
            share._runs = Vectorized(share._run, independent=False, recordable=data.recordable)
            for weight, part in self.sample:
                with data.bind(part) as call:
                    plan = sharding.plan(*self._programs, call)
                share.sample.append(Part(weight * plan.share.weight, part))
        share._runs.prepare([self.guesses[0]], self.sample[0].tensors)
        return share

    def centred(self, points: Tensor) -> Tensor:
        """Points of the model's own coordinates, with each non-centred entry at its middle."""
        if self.coordinates is None:
            return points
        return points * ~self.unpacker.mask(self.coordinates.scaled)

    def on_part(self, points: Tensor, part: Sequence[Tensor]) -> Tensor:
        """Each row's density, or NaN if it has none."""
        return self._on_part(points, part)[0]

    def with_watched(
        self, points: Tensor, part: Sequence[Tensor], calls_to_come: int = 0
    ) -> list[Tensor]:
        """`on_part` without gradients, and each row's watched values."""

        def evaluate(rows: Tensor) -> list[Tensor]:
            (log_p, values), valid = self._runs.values(rows, part, self._elements, calls_to_come)
            return [voided(log_p, valid), values]

        return self._in_chunks(evaluate, points, [(), (self._watched,)])

    def in_step(self, points: Tensor, call: Call) -> Tensor:
        """Each row's density on the next minibatch, as a step that is being recorded needs it."""
        part = self.data.next_part()
        if self.data.fixed_call and self.recordable:
            (log_p, _), valid = self._runs(len(points), [points], part)
            return voided(log_p, valid)
        with poutine.block(hide_types=["sample"]), self.data.bind(part):
            return torch.stack([self._at(point, call) for point in points])

    def _guesses(self, request: Request) -> Tensor:
        centre = self.unpacker.start()
        jitter = 4 * torch.rand_like(centre.expand(7, -1)) - 2
        drawn = centre + jitter[0]
        if len(self.data.survey.sites) < _MANY_SITES:
            with suppress(*INVALID):
                drawn = Unpacker.of(self.data, request, init_to_sample).start()
        centre, drawn = self.centred(centre), self.centred(drawn)
        # Exact symmetry between, say, a mixture's components would be a saddle point.
        first = [centre + 0.001 * jitter[1], 0.05 * jitter[2]]
        wider = [drawn, 2 * centre - drawn, centre + jitter[3], drawn + jitter[4], *jitter[5:]]
        return torch.stack(first + wider)

    def _validate(self) -> int:
        """Run the model at the first guess where it has a density, and count the elements."""
        errors = []
        for index, point in enumerate(itertools.chain(self.guesses, self._far_guesses())):
            try:
                with poutine.block(), warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "The loss is", RuntimeWarning)
                    inputs = point.clone().requires_grad_(), *self.sample[0].tensors
                    elements = elements_saved(partial(self._run, *inputs))
                self.guesses[0] = point if index else self.guesses[0]
                return elements
            except INVALID as error:
                errors.append(error)
        raise errors[0]

    def _far_guesses(self) -> Iterator[Tensor]:
        """Ever wider points, for data that most of the prior makes impossible."""
        count = min(_FAR_GUESSES, _MANY_SITES // len(self.data.survey.sites))
        centre = self.guesses[0].clone()
        for spread in torch.logspace(0, 1.5, count, device="cpu").tolist():
            # Entries of one site often have to cross their bounds together.
            yield centre + spread * (torch.randn_like(centre) / 4 + torch.randn_like(centre[0]))
            yield centre + spread * torch.randn_like(centre)

    def _follow_changes(self) -> None:
        pass

    def _parts(self) -> list[Part]:
        return self.sample

    def _summed(self, evaluate: Callable[[Sequence[Tensor]], Sequence[Tensor]]) -> list[Tensor]:
        # A model's own noise, such as dropout's, would leave the ranks' generators out of step.
        with private_rng(*self.data.survey.devices) if self.data.sharding else nullcontext():
            return super()._summed(evaluate)

    def _run(self, point: Tensor, *part: Tensor) -> Sequence[Tensor]:
        with Collect() as found:
            (log_p,) = super()._run(point, *part)
        values = watched(self.data, found.values).detach()
        self._watched = len(values)
        return log_p, values
