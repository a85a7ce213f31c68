"""Finds a Gaussian's starting point: a Laplace approximation or an L-BFGS iterate, by ELBO."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_devguide.fitting.gaussian.curvature import root_at, scales_at
from pyro_devguide.fitting.gaussian.density import TrainingDensity
from pyro_devguide.fitting.gaussian.families import Anchor, Gaussian
from pyro_devguide.fitting.gaussian.lbfgs import Objective, minimise
from pyro_devguide.fitting.loop.parameters import assign, flatten
from pyro_devguide.parallel import Team
from pyro_devguide.posterior.density import LogDensity

DENSE_LIMIT = 500
"""The most latent values for which a square matrix is ever formed."""

_ELBO = attrgetter("elbo")
_MOST_MODES = 4
_IMPOSSIBLE = 1000.0  # nats, for a draw that has no density
_TIE = 0.5  # nats. Among modes this close, as under label switching, the first guess's wins.


class Candidate(NamedTuple):
    elbo: float
    anchor: Anchor


class Mode(NamedTuple):
    candidate: Candidate
    point: Tensor
    root: Tensor
    """The Laplace covariance's Cholesky factor or, for a large model, the sds."""


class Search:
    """Moves a Gaussian to the best start found, judging each by its ELBO on ``draws`` draws."""

    def __init__(self, log_density: LogDensity, gaussian: Gaussian, team: Team, draws: int) -> None:
        self.log_density, self.gaussian = log_density, gaussian
        self._total = team.total  # Over the ranks, so that they decide alike.
        self.noise = gaussian.noise(draws, paired=True)

    def approach(self, guesses: Tensor) -> float:
        """Move a short way towards the modes, and return the ELBO there."""
        best = self._descend(guesses, 32)[0]
        self.gaussian.move_to(best.anchor)
        return best.elbo

    def run(self, guesses: Tensor) -> list[Candidate]:
        """Start from the Gaussian as it is and from ``guesses``. Return the modes that were met."""
        best, ends, values = self._descend(guesses, 96)
        order = sorted(range(len(values)), key=values.__getitem__)
        modes: list[Mode] = []
        for row in order:
            hopeless = not values[row] < values[order[0]] + 20 + self.gaussian.size
            in_funnel = any(mode.candidate.elbo < best.elbo - 20 for mode in modes[:1])
            if hopeless or len(modes) == (2 if in_funnel else _MOST_MODES):
                break
            if not any(_is_near(ends[row], mode.point, mode.root) for mode in modes):
                modes.append(self._polish(ends[row]))
        found = [mode.candidate for mode in modes]
        favoured = [first._replace(elbo=first.elbo + _TIE) for first in found[:1]]
        self.gaussian.move_to(max([best, *favoured, *found], key=_ELBO).anchor)
        return found

    def tune(self, parameters: Sequence[Tensor]) -> None:
        """Raise the ELBO on fixed noise over the model's own parameters and the Gaussian's mean.

        The spread stays fixed: at the joint mode a scale parameter would collapse to zero.
        """
        free, noise = [self.gaussian.shift, *parameters], self.gaussian.noise(16, paired=True)

        def objective(rows: Tensor) -> tuple[Tensor, Tensor]:
            values, gradients = [], []
            for row in rows:
                assign(free, row)
                loss = -self.log_density(self.gaussian.draw(noise)[0]).mean()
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

    def _descend(self, guesses: Tensor, iterations: int) -> tuple[Candidate, Tensor, list[float]]:
        """The best Gaussian on the way down, and each row's last point and potential."""
        # Far from the mode the curvature says little, so no scale may exceed the point's own.
        scales = torch.minimum(scales_at(self._potential, guesses), 1 + guesses.abs())
        objective = _rescale(self._potential, guesses, scales)
        descent = minimise(objective, torch.zeros_like(guesses), iterations)
        values = descent.values.tolist()
        values[0] -= _TIE

        # In a funnel the mode is far from the mass, and a point on the way there does better.
        rows = sorted({0, values.index(min(values))})
        waypoints = torch.cat([(guesses + scales * points)[rows] for points in descent.path])
        spreads = scales_at(self._potential, waypoints)
        best = self._rate(self.gaussian.current())
        for anchor in map(self.gaussian.approximate, waypoints, spreads):
            best = max(best, self._rate(anchor), key=_ELBO)
        return best, guesses + scales * descent.points, values

    def _potential(self, points: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = self.log_density.value_and_grad(points)
        gradients = gradients.where(values.isfinite()[:, None], torch.nan)  # Not a flat stretch.
        return self._total(-values.to(points)), self._total(-gradients)

    def _polish(self, point: Tensor) -> Mode:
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
        terms = self._total(self.log_density(points).to(log_q)) - log_q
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
        total = torch.zeros_like(gaussian.shift)
        for weight, part in itertools.islice(density.data.parts(), team.rank, None, team.size):
            log_p = density.on_part(gaussian.draw(noise)[0], part)
            total += weight * torch.autograd.grad(log_p.mean(), gaussian.shift)[0]
        return team.total(total)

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


def _rescale(objective: Objective, origins: Tensor, scales: Tensor) -> Objective:
    def rescaled(points: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = objective(origins + scales * points)
        return values, scales * gradients

    return rescaled


def _whiten(objective: Objective, origin: Tensor, root: Tensor) -> Objective:
    def whitened(points: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = objective(origin + points @ root.T)
        return values, gradients @ root

    return whitened


def _is_near(point: Tensor, mode: Tensor, root: Tensor) -> bool:
    """Whether ``point`` is as near as a draw from the Gaussian at ``mode`` could be."""
    gap = point - mode
    if root.dim() == 2:
        gap = torch.linalg.solve_triangular(root, gap[:, None], upper=False)
    else:
        gap = gap / root
    return bool(gap.norm() < math.sqrt(len(point)) + 2.5)
