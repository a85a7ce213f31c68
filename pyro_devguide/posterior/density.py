"""A model's log joint density as a function of one unconstrained vector."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import init_to_sample
from torch import Tensor

from pyro_devguide.calls import Call, Program
from pyro_devguide.data.sources import Data, Part
from pyro_devguide.errors import INVALID
from pyro_devguide.guides import AutoContinuous
from pyro_devguide.model.survey import init_to_origin
from pyro_devguide.placement.choice import Request
from pyro_devguide.posterior.enumeration import default_elbo
from pyro_devguide.posterior.sweep import Collect, watched
from pyro_devguide.posterior.vectorized import Vectorized, elements_saved, voided
from pyro_devguide.rng import private_rng

_MOST_PARTS = 8
_MANY_SITES = 2000


class Unpacker(AutoContinuous):
    """A guide with no parameters, which gives the sites their shares of a vector.

    The vector is ``point`` if that is set, else a draw from ``posterior()``. Going through a guide
    keeps constraints, plates and placement as they will be in the guide that is handed back.
    """

    point: Tensor | None = None
    posterior: Callable[[], Any] | None = None

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.point is not None:
            return self.point
        if self.posterior is None:
            return self._init_loc()
        return pyro.sample("dg.fit.latent", self.posterior(), infer={"is_auxiliary": True})


class Density:
    """The log joint, with the Jacobians of the constraints and with enumerated sites summed out.

    Args:
        request: the device and dtype that the user's guide asks for.
        init: an ``init_loc_fn`` for the first guess.
    """

    def __init__(self, data: Data, request: Request, init: Program) -> None:
        self.data, self.request, self.elbo = data, request, default_elbo(data.survey)
        try:
            self.unpacker = self._unpacker(init)
        except INVALID:
            self.unpacker = self._unpacker(data.survey.init)
        self.programs: tuple[Program, Program] = data.model, self.unpacker
        self.first_guess = _start_of(self.unpacker)
        self.many = Vectorized(self._run, independent=False, recordable=data.recordable)
        self._watched = 0
        self.sample = list(itertools.islice(data.parts(), _MOST_PARTS))
        self._coverage = sum(part.weight for part in self.sample)
        self.complete = data.sweepable and data.part_count <= _MOST_PARTS
        """Whether calling this object covers all the data, rather than a fixed sample of it."""

    def __call__(self, points: Tensor) -> Tensor:
        """The density at each row."""
        with self._same_noise_on_all_ranks():
            terms = [weight * self.on_part(points, part)[0] for weight, part in self.sample]
        return torch.stack(terms).sum(0) / self._coverage

    def value_and_grad(self, points: Tensor, elements: int) -> tuple[Tensor, Tensor]:
        """The density at each row and its gradient. One row takes about ``elements`` numbers."""
        try:
            with self._same_noise_on_all_ranks():
                terms = [
                    [weight * each for each in self.many.value_and_grad(points, part, elements)]
                    for weight, part in self.sample
                ]
        except INVALID:
            if len(points) == 1:
                return points.new_full((1,), torch.nan), torch.full_like(points, torch.nan)
            rows = [self.value_and_grad(row, elements) for row in points.split(1)]
            values, gradients = (
                torch.cat([t.to(points) for t in each]) for each in zip(*rows, strict=True)
            )
        else:
            values, gradients = (
                torch.stack(each).sum(0) / self._coverage for each in zip(*terms, strict=True)
            )
        return values, gradients

    def share(self) -> Density:
        """The same on this rank's rows. Calling it gives a term, which the ranks must add up."""
        data, sharding = self.data, self.data.sharding
        if sharding is None:
            return self
        share = copy.copy(self)
        share.programs, share.sample = sharding.wrap(*self.programs), []
        share.many = Vectorized(share._run, independent=False, recordable=data.recordable)
        for weight, part in self.sample:
            with data.bind(part) as call:
                plan = sharding.plan(*self.programs, call)
            share.sample.append(Part(weight * plan.share.weight, part))
        return share

    def on_part(self, points: Tensor, part: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Each row's density and watched values; NaN where the model has no density."""
        try:
            (log_p, values), valid = self.many(len(points), [points], part)
            return voided(log_p, valid), values
        except INVALID:
            if len(points) == 1:
                return points.new_full((1,), torch.nan), points.new_full(
                    (1, self._watched), torch.nan
                )
        rows = [self.on_part(row, part) for row in points.split(1)]
        return tuple(
            torch.cat([each.to(points) for each in column]) for column in zip(*rows, strict=True)
        )

    def at(self, point: Tensor, call: Call) -> Tensor:
        """One ordinary run of the model."""
        self.unpacker.point = point
        try:
            return -self.elbo.differentiable_loss(*self.programs, *call[0], **call[1])
        finally:
            self.unpacker.point = None

    def prepare(self, point: Tensor) -> bool:
        """Record the model, and say whether that worked."""
        return self.many.prepare([point], self.sample[0].tensors) is not None

    def check(self, points: Tensor) -> int:
        """Run the model with validation, at the first of ``points`` where it has a density.

        Returns the number of elements that a run keeps for its gradient.
        """
        errors = []
        for point in points:
            try:
                with poutine.block():
                    inputs = point.clone().requires_grad_(), *self.sample[0].tensors
                    return elements_saved(functools.partial(self._run, *inputs))
            except INVALID as error:
                errors.append(error)
        raise errors[0]

    def guesses(self) -> Tensor:
        """Eight points to search from, the most promising first."""
        centre = self.first_guess
        jitter = 4 * torch.rand_like(centre.expand(7, -1)) - 2
        drawn = centre + jitter[0]
        if len(self.data.survey.sites) < _MANY_SITES:
            with suppress(*INVALID):
                drawn = _start_of(self._unpacker(init_to_sample))
        # Exact symmetry between, say, a mixture's components would be a saddle point.
        first = [centre + 0.001 * jitter[1], 0.05 * jitter[2]]
        wider = [drawn, 2 * centre - drawn, centre + jitter[3], drawn + jitter[4], *jitter[5:]]
        return torch.stack(first + wider)

    def _same_noise_on_all_ranks(self) -> AbstractContextManager:
        """A model's own noise, such as dropout's, would leave the ranks' generators out of step."""
        return private_rng(*self.data.survey.devices) if self.data.sharding else nullcontext()

    def _unpacker(self, init: Program) -> Unpacker:
        def tolerant(site: Any) -> Tensor:
            try:
                return init(site)
            except NotImplementedError:  # An improper prior has no draws.
                return init_to_origin(site)

        device, dtype = self.request
        unpacker = Unpacker(self.data.model, tolerant, device=device, dtype=dtype)
        with poutine.block(), pyro.validation_enabled(False):
            return unpacker.initialize(*self.data.call[0], **self.data.call[1])

    def _run(self, point: Tensor, *part: Tensor) -> tuple[Tensor, Tensor]:
        with Collect() as found, self.data.bind(part) as call:
            log_p = self.at(point, call)
        values = watched(self.data, found.values).detach()
        self._watched = len(values)
        return log_p, values


def _start_of(unpacker: Unpacker) -> Tensor:
    return unpacker._init_loc().detach().nan_to_num(0.0, 0.0, 0.0)
