"""The log density as `fit` trains on it: on a sample of the rows, or on one rank's share."""

from __future__ import annotations

import copy
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property, partial

import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import init_to_sample
from torch import Tensor

from pyro_devguide.calls import Call, Program
from pyro_devguide.capture.strict import excuse
from pyro_devguide.data.sources import Data, Part
from pyro_devguide.errors import INVALID
from pyro_devguide.model.handlers import Collect
from pyro_devguide.model.vectorized import elements_saved, rounding_noise, voided
from pyro_devguide.parallel import ALONE, Team
from pyro_devguide.placement.choice import FAULTS, Request
from pyro_devguide.placement.promotion import InFloat64
from pyro_devguide.posterior.coordinates import Coordinates
from pyro_devguide.posterior.joint import Joint
from pyro_devguide.posterior.prior_points import PriorPoints
from pyro_devguide.posterior.unpacker import Unpacker
from pyro_devguide.posterior.watched import watched
from pyro_devguide.rng import private_rng

_MOST_PARTS = 8
_MANY_SITES = 2000
_FAR_GUESSES = 64


class TrainingDensity(Joint):
    """A `Joint` on at most a few minibatches, with guesses at where its mass lies.

    Args:
        request: The device and dtype that the user's guide asks for.
        init: An ``init_loc_fn`` for the first guess.
        noncentre: Whether the vector may be in non-centred coordinates.
    """

    def __init__(
        self, data: Data, request: Request, init: Program, noncentre: bool = False
    ) -> None:
        request = request._replace(dtype=torch.float64) if data.promotion else request
        super().__init__(data, request, init)
        self._watched = 0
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
        self.elements += self.validate()

    @property
    def cost(self) -> int:
        """About how many numbers a call holds for each point."""
        return self.elements * len(self.sample)

    @cached_property
    def precise(self) -> TrainingDensity:
        """The same density in float64, or else this one if that is no wider or cannot be had.

        It is recorded anew, as torch's clamps are constants that follow the dtype.
        """
        if not (self.data.can_be_promoted and self.data.recordable):
            return self
        wide = copy.copy(self)
        model, guide = self._programs
        wide._record_anew((InFloat64()(model), InFloat64()(guide)), self.recordable)
        wide.dtype = torch.float64
        try:
            wide.values(self.guesses[:1])
        except FAULTS as error:  # The model may hand its tensors to code that insists on float32.
            excuse(error)
            return self
        return wide

    @cached_property
    def prior_points(self) -> PriorPoints:
        return PriorPoints(self.unpacker, self.data.call)

    def share(self) -> TrainingDensity:
        """The same on this rank's rows. Calling it gives a term, which the ranks must add up."""
        data, sharding = self.data, self.data.sharding
        share = self if sharding is None else copy.copy(self)
        if sharding is not None:
            share._record_anew(sharding.wrap(*self._programs), data.recordable)
            share.sample = []
            for weight, part in self.sample:
                with data.bind(part) as call:
                    plan = sharding.plan(*self._programs, call)
                share.sample.append(Part(weight * plan.share.weight, part))
        share.runs.prepare([self.guesses[0]], self.sample[0].tensors)
        return share

    def compile(self) -> None:
        """Go to native code now, where that is quicker, since a fit makes thousands of calls."""
        if self.data.sharding is None and (slopes := self.slopes()) is not None:
            slopes(self.guesses[:1], (), math.inf)

    def confirm(self, mode: Tensor) -> None:
        """Give up the native code if it is wrong where that matters most."""
        if self.data.sharding is None and (slopes := self.slopes()) is not None:
            slopes.confirm(mode)
            self.direct = self.direct if slopes.can_be_called else None

    def centred(self, points: Tensor) -> Tensor:
        """Points of the model's own coordinates, with each non-centred entry at its middle."""
        if self.coordinates is None:
            return points
        return points * ~self.unpacker.mask(self.coordinates.scaled)

    @torch.no_grad()
    def values(self, points: Tensor) -> Tensor:
        """Like calling it, but with no gradient, and so in native code where that pays."""
        points = points.to(self.dtype)
        (values,) = self._summed(lambda part: self._with_watched(points, part)[:1])
        return values.nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    @torch.no_grad()
    def rounding_noise(self, points: Tensor) -> Tensor:
        """About how far rounding moves the density at each row, on the CPU."""
        return rounding_noise(lambda: [self(points)])[0]

    def on_all_rows(self, points: Tensor, calls_to_come: int = 0) -> tuple[Tensor, Tensor]:
        """Each row's density on all the data or NaN, and its watched values, on the CPU."""
        total = torch.zeros(len(points), dtype=torch.float64, device="cpu")
        for weight, part in self.data.parts():
            log_p, values = self._with_watched(points, part, calls_to_come)
            total += weight * log_p.cpu().double()
        return total, values.cpu().double()

    @torch.enable_grad()
    def slope_on_all_rows(self, points: Tensor, team: Team = ALONE) -> Tensor:
        """The mean gradient at the rows of ``points``. A ``team`` divides the parts of the data."""
        points = points.detach().requires_grad_()
        total = torch.zeros_like(points[0])
        for weight, part in itertools.islice(self.data.parts(), team.rank, None, team.size):
            (log_p,) = self._on_part(points, part)
            total += weight * torch.autograd.grad(log_p.mean(), points)[0].sum(0)
        return team.total(total)

    def in_step(self, points: Tensor, call: Call) -> Tensor:
        """Each row's density on the next minibatch, as a step that is being recorded needs it."""
        if not self.data.survey.parameters and (slopes := self.native_slopes()) is not None:
            both = slopes.call(points)
            return both[:, 0] + ((points - points.detach()) * both[:, 1:]).sum(1)
        part = self.data.next_part()
        if self.data.fixed_call and self.recordable:
            (log_p, _), valid = self.runs(len(points), [points], part)
            return voided(log_p, valid)
        with poutine.block(hide_types=["sample"]), self.data.bind(part):
            return torch.stack([self._at(point, call) for point in points])

    def validate(self) -> int:
        """Run the model at the first guess where it has a density, and count the elements."""
        errors = []
        for index, point in enumerate(itertools.chain(self.guesses, self._far_guesses())):
            try:
                with poutine.block(), warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "The loss is", RuntimeWarning)
                    inputs = point.clone().requires_grad_(), *self.sample[0].tensors
                    elements = elements_saved(partial(self.run, *inputs))
                self.guesses[0] = point if index else self.guesses[0]
                return elements
            except INVALID as error:
                errors.append(error)
        raise errors[0]

    def parts(self) -> list[Part]:
        return self.sample

    def run(self, point: Tensor, *part: Tensor) -> Sequence[Tensor]:
        with Collect() as found:
            (log_p,) = super().run(point, *part)
        values = watched(self.data, found.values).detach()
        self._watched = len(values)
        return log_p, values

    def _with_watched(
        self, points: Tensor, part: Sequence[Tensor], calls_to_come: int = 0
    ) -> list[Tensor]:
        def evaluate(rows: Tensor) -> list[Tensor]:
            (log_p, values), valid = self.runs.values(rows, part, calls_to_come)
            return [voided(log_p, valid), values]

        return self._in_chunks(evaluate, points, [(), (self._watched,)])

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

    def _far_guesses(self) -> Iterator[Tensor]:
        """Ever wider points, for data that most of the prior makes impossible."""
        count = min(_FAR_GUESSES, _MANY_SITES // len(self.data.survey.sites))
        centre = self.guesses[0].clone()
        for spread in torch.logspace(0, 1.5, count, device="cpu").tolist():
            # Entries of one site often have to cross their bounds together.
            yield centre + spread * (torch.randn_like(centre) / 4 + torch.randn_like(centre[0]))
            yield centre + spread * torch.randn_like(centre)

    def _summed(self, evaluate: Callable[[Sequence[Tensor]], Sequence[Tensor]]) -> list[Tensor]:
        # A model's own noise, such as dropout's, would leave the ranks' generators out of step.
        with private_rng(*self.data.survey.devices) if self.data.sharding else nullcontext():
            return super()._summed(evaluate)
