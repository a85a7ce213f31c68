"""Where to begin: Laplace approximations at the modes, or points on the way down, by ELBO."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_devguide.fitting.curvature import root_at, scales_at
from pyro_devguide.fitting.gaussian import Anchor, Gaussian
from pyro_devguide.fitting.lbfgs import Objective, minimise
from pyro_devguide.fitting.parameters import assign, flatten

DENSE_LIMIT = 500
"""The most latent values for which a square matrix is ever formed."""

_MOST_MODES = 4
_TIE = 0.5  # nats. Among modes this close, as under label switching, the first guess's wins.

LogDensity = Callable[[Tensor], Tensor]
"""Maps points of shape (rows, size) to their log joint densities, differentiably."""


class Candidate(NamedTuple):
    elbo: float
    anchor: Anchor


class Search:
    """Moves a Gaussian to the best start found. ``width`` points are cheap to evaluate at once."""

    def __init__(self, log_density: LogDensity, gaussian: Gaussian, width: int) -> None:
        self.log_density, self.gaussian, self.width = log_density, gaussian, width
        self.noise = gaussian.noise(min(max(8, width), 64), paired=True)

    def run(self, guesses: Tensor) -> list[Candidate]:
        """Start from the Gaussian as it is and from ``guesses``. Return the modes that were met."""
        candidates = [self._rate(self.gaussian.current())]
        scales = scales_at(self._potential, guesses)
        # Far from the mode the curvature says little, so it may shrink steps but not grow them.
        scales = torch.minimum(scales, 1 + guesses.abs())
        descent = minimise(self._rescaled(guesses, scales), torch.zeros_like(guesses), 200)
        ends, values = guesses + scales * descent.points, descent.values.tolist()
        values[0] -= _TIE
        order = sorted(range(len(values)), key=values.__getitem__)

        modes: list[Candidate] = []
        roots: list[tuple[Tensor, Tensor]] = []
        for row in order:
            hopeless = not values[row] < values[order[0]] + 20 + self.gaussian.size
            if hopeless or len(modes) == _MOST_MODES:
                break
            if not any(_is_near(ends[row], *known) for known in roots):
                roots.append(self._polish(ends[row]))
                modes.append(self._rate(self.gaussian.approximate(*roots[-1])))

        # In a funnel the mode is far from the mass, and a point on the way there does better.
        rows = sorted({0, order[0]})
        waypoints = torch.cat([(guesses + scales * points)[rows] for points in descent.path])
        for point, sds in zip(waypoints, scales_at(self._potential, waypoints), strict=True):
            candidates.append(self._rate(self.gaussian.approximate(point, sds)))
        candidates += [mode._replace(elbo=mode.elbo + _TIE) for mode in modes[:1]] + modes[1:]
        self.gaussian.move_to(max(candidates, key=lambda each: each.elbo).anchor)
        return modes

    def tune(self, parameters: Sequence[Tensor]) -> None:
        """Raise the ELBO on fixed noise over the model's own parameters and the Gaussian's mean.

        The spread stays fixed: at the joint mode a scale parameter would collapse to zero.
        """
        free = [self.gaussian.shift, *parameters]

        def objective(rows: Tensor) -> tuple[Tensor, Tensor]:
            values, gradients = [], []
            for row in rows:
                assign(free, row)
                loss = -self.log_density(self.gaussian.draw(self.noise)[0]).mean()
                found = _gradients(loss, free)
                values.append(loss.detach().to(row))
                gradients.append(flatten(found))
            return torch.stack(values), torch.stack(gradients)

        point = flatten(free)[None]
        for _ in range(3):
            scales = torch.minimum(scales_at(objective, point), 1 + point.abs())
            rescaled = _rescale(objective, point, scales)
            point = point + scales * minimise(rescaled, torch.zeros_like(point), 60).points
        assign(free, point[0])
        self.gaussian.absorb()

    def _potential(self, points: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = [], []
        for chunk in points.detach().split(self.width):
            potential = -self.log_density(chunk.requires_grad_())
            values.append(potential.detach())
            gradients += _gradients(potential.sum(), [chunk])
        return torch.cat(values).to(points), torch.cat(gradients)

    def _rescaled(self, origins: Tensor, scales: Tensor) -> Objective:
        return _rescale(self._potential, origins, scales)

    def _polish(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """Alternate whitening and descent until the mode stays put. Return it with its spread."""
        root = scales_at(self._potential, point[None])[0]
        dense = len(point) <= DENSE_LIMIT
        root = root.diag() if dense else root
        for _ in range(5):
            if dense:
                root = root_at(self._potential, point, root)
                objective = _whiten(self._potential, point, root)
            else:
                root = scales_at(self._potential, point[None], root[None])[0]
                objective = self._rescaled(point, root)
            move = minimise(objective, torch.zeros_like(point)[None], 40 if dense else 200).points[
                0
            ]
            point = point + (root @ move if dense else root * move)
            if move.abs().max() < 0.3:
                break
        return point, root

    @torch.no_grad()
    def _rate(self, anchor: Anchor) -> Candidate:
        anchor = Anchor(*(part.clone() for part in anchor))
        self.gaussian.move_to(anchor)
        points, log_q = self.gaussian.draw(self.noise)
        log_p = torch.cat([self.log_density(chunk) for chunk in points.split(self.width)])
        elbo = float((log_p.to(log_q) - log_q).mean())
        return Candidate(elbo if math.isfinite(elbo) else -math.inf, anchor)


def _gradients(output: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    if not output.requires_grad:  # The model refused every point.
        return [torch.full_like(each, torch.nan) for each in inputs]
    return list(torch.autograd.grad(output, inputs, materialize_grads=True))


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
