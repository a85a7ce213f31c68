"""A model's log joint density as a function of one unconstrained vector."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import init_to_median, init_to_sample
from torch import Tensor

from pyro_devguide.elbo import SurrogateELBO, TraceEnum_ELBO
from pyro_devguide.fitting.data import Call, Data
from pyro_devguide.fitting.gaussian import Gaussian
from pyro_devguide.fitting.survey import Program, Survey, init_to_origin
from pyro_devguide.fitting.vectorized import INVALID, Vectorized, elements_saved
from pyro_devguide.guides import AutoContinuous
from pyro_devguide.placement.choice import Request

_MOST_PARTS = 16


def default_elbo(survey: Survey, particles: int = 1) -> Any:
    """The estimator that suits a model's sites."""
    if survey.names("enumerated"):
        return TraceEnum_ELBO(num_particles=particles, max_plate_nesting=survey.plate_nesting)
    return SurrogateELBO(num_particles=particles)


class Unpacker(AutoContinuous):
    """A guide with no parameters, which gives the sites their shares of a vector.

    The vector is ``point`` if that is set, else a draw from ``gaussian``. Going through a guide
    keeps constraints, plates and placement as they will be in the guide that is handed back.
    """

    point: Tensor | None = None
    gaussian: Gaussian | None = None

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.point is not None:
            return self.point
        if self.gaussian is None:
            return self._init_loc()
        posterior = self.gaussian.distribution()
        return pyro.sample("dg.fit.latent", posterior, infer={"is_auxiliary": True})


class Density:
    """The log joint, with the Jacobians of the constraints and with enumerated sites summed out."""

    def __init__(self, data: Data, request: Request) -> None:
        self.data, self.request, self.elbo = data, request, default_elbo(data.survey)
        self.unpacker = self._unpacker(data.survey.init)
        self.origin: Tensor = self.unpacker._init_loc().detach()
        self.many = Vectorized(self._on_part, independent=False, recordable=data.recordable)
        self.sample = list(itertools.islice(data.parts(), _MOST_PARTS))
        self.complete = data.sweepable and data.part_count <= _MOST_PARTS
        """Whether calling this object covers all the data, rather than a fixed sample of it."""

    def __call__(self, points: Tensor) -> Tensor:
        """The density at each row; NaN where the model has none."""
        try:
            terms = [w * self.many(len(points), [points], part)[0] for w, part in self.sample]
        except INVALID:
            if len(points) == 1:
                return points.new_full((1,), torch.nan)
            return torch.cat([self(row).to(points) for row in points.split(1)])
        return torch.stack(terms).sum(0) / sum(part.weight for part in self.sample)

    def at(self, point: Tensor, call: Call) -> Tensor:
        """One ordinary run of the model."""
        self.unpacker.point = point
        try:
            return -self.elbo.differentiable_loss(
                self.data.model, self.unpacker, *call[0], **call[1]
            )
        finally:
            self.unpacker.point = None

    def check(self, points: Tensor) -> int:
        """Run the model with validation, at the first of ``points`` where it has a density.

        Returns the number of elements that a run keeps for its gradient.
        """
        errors = []
        for point in points:
            try:
                with poutine.block():
                    point, part = point.clone().requires_grad_(), self.sample[0].tensors
                    return elements_saved(lambda: self._on_part(point, *part))  # noqa: B023
            except INVALID as error:
                errors.append(error)
        raise errors[0]

    def guesses(self, init: Program | None) -> Tensor:
        """Eight points to search from, the most promising first."""
        found = [self._guess(fn) for fn in (init or init_to_median, init_to_sample)]
        centre, drawn = (self.origin if guess is None else guess for guess in found)
        jitter = 4 * torch.rand_like(centre.expand(6, -1)) - 2
        # Exact symmetry between, say, a mixture's components would be a saddle point.
        near_origin = [self.origin + 0.05 * jitter[0], self.origin + jitter[1]]
        wider = [centre + jitter[2], 2 * centre - drawn, jitter[3] + self.origin, drawn + jitter[4]]
        return torch.stack([centre + 0.001 * jitter[5], *near_origin, drawn, *wider])

    def _guess(self, init: Program) -> Tensor | None:
        try:
            guess = self._unpacker(_or_origin(init))._init_loc().detach()
        except INVALID:
            return None
        return torch.where(guess.isfinite(), guess, self.origin)

    def _unpacker(self, init: Program) -> Unpacker:
        unpacker = Unpacker(
            self.data.model, init, device=self.request.device, dtype=self.request.dtype
        )
        with poutine.block(), pyro.validation_enabled(False):
            unpacker.initialize(*self.data.call[0], **self.data.call[1])
        return unpacker

    def _on_part(self, point: Tensor, *part: Tensor) -> tuple[Tensor]:
        with self.data.bind(part) as call:
            return (self.at(point, call),)


def _or_origin(init: Program) -> Callable[[Any], Tensor]:
    def tolerant(site: Any) -> Tensor:
        try:
            return init(site)
        except NotImplementedError:  # An improper prior has no draws.
            return init_to_origin(site)

    return tolerant


def whitened_loss(
    density: Density, gaussian: Gaussian, particles: int, names: Sequence[str]
) -> Callable[..., Tensor]:
    """Minus the ELBO, as a loss for ``SVI`` that trains the parameters called ``names``."""

    def loss(model: Program, guide: Program, /, *args: Any, **kwargs: Any) -> Tensor:
        for name in names:  # SVI finds parameters by these calls, which a recording lacks.
            pyro.param(name)
        points, log_q = gaussian.draw(gaussian.noise(particles, paired=True))
        data = density.data
        part = data.next_part()
        if data.fixed_call and density.many.recordable:
            (log_p,) = density.many(particles, [points], part)
        else:
            with poutine.block(hide_types=["sample"]), data.bind(part):
                log_p = torch.stack([density.at(point, (args, kwargs)) for point in points])
        return (log_q - log_p.to(log_q)).mean()

    return loss
