"""Finds a Gaussian's starting point: a Laplace approximation or an L-BFGS iterate, by ELBO."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_devguide.fitting.gaussian.curvature import root_at, scales_at
from pyro_devguide.fitting.gaussian.density import TrainingDensity
from pyro_devguide.fitting.gaussian.families import Anchor, Gaussian
from pyro_devguide.fitting.gaussian.lbfgs import Descent, ValueAndGrad, minimise
from pyro_devguide.fitting.loop.parameters import assign, flatten
from pyro_devguide.parallel import ALONE, Team

DENSE_LIMIT = 500
"""The most latent values for which a square matrix is ever formed."""
TIE = 0.5
"""In nats. Among modes this close, as under label switching, the first guess's wins."""

_ELBO = attrgetter("elbo")
_IMPOSSIBLE = 1000.0  # nats, for a draw that has no density


class Candidate(NamedTuple):
    """A possible start for the Gaussian, with its ELBO."""

    elbo: float
    anchor: Anchor


class Mode(NamedTuple):
    """A maximum of the density, with its Laplace approximation."""

    candidate: Candidate
    point: Tensor
    root: Tensor
    """The Laplace covariance's Cholesky factor or, for a large model, the sds."""

    def is_near(self, point: Tensor) -> bool:
        """Whether ``point`` is as near as a draw from the Gaussian here could be."""
        gap = point - self.point
        if self.root.dim() == 2:
            gap = torch.linalg.solve_triangular(self.root, gap[:, None], upper=False)
        else:
            gap = gap / self.root
        return bool(gap.norm() < math.sqrt(len(point)) + 2.5)


class Search:
    """Moves a Gaussian to the best start found, judging each by its ELBO on ``draws`` draws."""

    def __init__(
        self, density: TrainingDensity, gaussian: Gaussian, team: Team, draws: int
    ) -> None:
        self.density, self.gaussian = density, gaussian
        self._total = team.total  # Over the ranks, so that they decide alike.
        self.noise = gaussian.noise(draws, paired=True)

    @classmethod
    def from_guess(cls, density: TrainingDensity, guess: Tensor) -> Search:
        """One in this process alone, with a narrow Gaussian of its own at ``guess``."""
        gaussian = Gaussian(guess)
        gaussian.move_to(gaussian.approximate(guess, torch.full_like(guess, 0.1)))
        return cls(density, gaussian, ALONE, 16)

    def approach(self, guesses: Tensor) -> float:
        """Move a short way towards the modes, and return the ELBO there."""
        best = self.descend(guesses, 32)[0]
        self.gaussian.move_to(best.anchor)
        return best.elbo

    @torch.no_grad()
    def height(self, points: Tensor) -> Tensor:
        """The log density at each row, in float64 if that can be had."""
        return self._total(self.density.precise.values(points))

    def tune(self, parameters: Sequence[Tensor]) -> None:
        """Raise the ELBO on fixed noise over the model's own parameters and the Gaussian's mean.

        The spread stays fixed: at the joint mode a scale parameter would collapse to zero.
        """
        free, noise = [self.gaussian.shift, *parameters], self.gaussian.noise(16, paired=True)

        def objective(rows: Tensor) -> tuple[Tensor, Tensor]:
            values, gradients = [], []
            for row in rows:
                assign(free, row)
                loss = -self.density(self.gaussian.draw(noise)[0]).mean()
                found = torch.autograd.grad(loss, free, materialize_grads=True)
                values.append(loss.detach().to(row))
                gradients.append(flatten(found))
            return self._total(torch.stack(values)), self._total(torch.stack(gradients))

        point = flatten(free)[None]
        for _ in range(2):
            scales = torch.minimum(scales_at(objective, point), 1 + point.abs())
            rescaled = _rescale(objective, point, scales)
            point = point + scales * minimise(rescaled, torch.zeros_like(point), 60).points
        assign(free, point[0])
        self.gaussian.absorb()

    def descend(self, guesses: Tensor, iterations: int) -> tuple[Candidate, Descent]:
        """The best Gaussian on the way down from ``guesses``, and where each row ended."""
        # Far from the mode the curvature says little, so no scale may exceed the point's own.
        scales = torch.minimum(scales_at(self._potential, guesses), 1 + guesses.abs())
        objective = _rescale(self._potential, guesses, scales)
        descent = minimise(objective, torch.zeros_like(guesses), iterations)
        ends, values = guesses + scales * descent.points, descent.values
        if (descent.settled & values.isfinite() & (values > values.min() + 1)).any():
            values = -self._sound_heights(ends).where(values.isfinite(), -torch.inf)
        is_sound = bool((values[0] - descent.values[0]).abs() < 1)
        values = torch.cat([values[:1] - TIE, values[1:]])

        # In a funnel the mode is far from the mass, and a point on the way there does better.
        rows = sorted({int(values.argmin()), *[0] * is_sound})
        waypoints = torch.cat([(guesses + scales * points)[rows] for points in descent.path])
        spreads = scales_at(self._potential, waypoints)
        best = self._rate(self.gaussian.current())
        for anchor in map(self.gaussian.approximate, waypoints, spreads):
            best = max(best, self._rate(anchor), key=_ELBO)
        return best, descent._replace(points=ends, values=values)

    def _sound_heights(self, points: Tensor) -> Tensor:
        """Peaks of rounding noise are no modes, so a point loses what rounding may have added."""
        heights = self.height(points)
        usual = 1 + 100 * torch.finfo(heights.dtype).eps * heights.abs()
        noise = self._total(self.density.precise.rounding_noise(points).to(heights))
        # Rows that share a term share its error, which the estimate takes to be independent.
        return heights - 100 * (noise - usual).clamp(min=0).nan_to_num(0.0)

    def _potential(self, points: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = self.density.value_and_grad(points)
        gradients = gradients.where(values.isfinite()[:, None], torch.nan)  # Not a flat stretch.
        return self._total(-values.to(points)), self._total(-gradients)

    def polish(self, point: Tensor) -> Mode:
        """Alternate whitening and descent, until the point stays put or the ELBO turns down."""
        root = scales_at(self._potential, point[None])[0]
        dense = len(point) <= DENSE_LIMIT
        root = root.diag() if dense else root
        modes: list[Mode] = []
        arrived = False
        for _ in range(6):
            if dense:
                root = root_at(self._potential, point, root)
                objective = _whiten(self._potential, point, root)
            else:
                root = scales_at(self._potential, point[None], root[None])[0]
                objective = _rescale(self._potential, point, root)
            modes.append(Mode(self._rate(self.gaussian.approximate(point, root)), point, root))
            if arrived or modes[-1].candidate.elbo < modes[0].candidate.elbo - 5:
                break
            start = torch.zeros_like(point)[None]
            move = minimise(objective, start, 32 if dense else 128).points[0]
            point = point + (root @ move if dense else root * move)
            arrived = bool(move.abs().max() < 0.3)
        return max(reversed(modes), key=lambda mode: mode.candidate.elbo)

    @torch.no_grad()
    def _rate(self, anchor: Anchor) -> Candidate:
        anchor = Anchor(*(part.detach().clone() for part in anchor))
        self.gaussian.move_to(anchor)
        points, log_q = self.gaussian.draw(self.noise)
        terms = self._total(self.density.values(points).to(log_q)) - log_q
        possible = terms.isfinite()
        # Where the data bound a site, every candidate may have some draws past the bound.
        elbo = float(terms[possible].mean() - _IMPOSSIBLE * (1 - possible.to(terms).mean()))
        return Candidate(elbo if math.isfinite(elbo) else -math.inf, anchor)


def refine_mean(density: TrainingDensity, gaussian: Gaussian) -> None:
    """Take Newton steps on all the data, which remove the error that minibatches leave in a mean.

    In whitened coordinates the Hessian is near the identity, so the step is the gradient.
    """
    noise, team = gaussian.noise(32, paired=True), density.data.team

    def gradient() -> Tensor:
        gaussian.absorb()
        points = gaussian.draw(noise)[0]
        slope = density.slope_on_all_rows(points, team)
        return torch.autograd.grad(points.mean(0) @ slope, gaussian.shift)[0]

    step = gradient()
    for _ in range(3):
        if not step.abs().max() > 0.05:
            return
        before = gaussian.anchor.loc.clone()
        assign([gaussian.shift], step)
        previous, step = step, gradient()
        if not step.norm() < previous.norm():
            gaussian.anchor.loc.copy_(before)
            return


def _rescale(objective: ValueAndGrad, origins: Tensor, scales: Tensor) -> ValueAndGrad:
    def rescaled(points: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = objective(origins + scales * points)
        return values, scales * gradients

    return rescaled


def _whiten(objective: ValueAndGrad, origin: Tensor, root: Tensor) -> ValueAndGrad:
    def whitened(points: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = objective(origin + points @ root.T)
        return values, gradients @ root

    return whitened
