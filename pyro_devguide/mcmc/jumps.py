"""Metropolis proposals that carry a chain from one known mode to the like place in another.

A trajectory does not cross a deep valley. With such jumps between trajectories, chains visit the
modes in proportion to their mass, whatever error the estimates of that mass have.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_devguide.placement.place import Place


class Modes(NamedTuple):
    """A normal at each mode: its centre, and the lower Cholesky factor of its covariance."""

    centres: Tensor
    roots: Tensor

    def to(self, like: Tensor) -> Modes:
        return Modes._make(map(Place.of(like).move, self))

    def draw(self, count: int) -> Tensor:
        """Points from each mode's normal in turn."""
        turns = torch.arange(count, device=self.centres.device) % len(self.centres)
        return self._point(turns, torch.randn_like(self.centres[turns]))

    def deviations(self, points: Tensor) -> Tensor:
        """Each point less the centre of the mode that it belongs to."""
        rows = points.reshape(-1, points.shape[-1])
        return (rows - self.centres[self._nearest(rows)[0]]).view(points.shape)

    def jump(self, points: Tensor, value_and_grad: Callable) -> Tensor:
        """Offer each row a move to another mode, and return where they all are then."""
        proposed, log_jacobian = self.propose(points)
        values, gradients = value_and_grad(torch.cat([points, proposed]))
        here, there = values.to(points).chunk(2)
        accepted = torch.rand_like(here).log() < there - here + log_jacobian
        accepted &= gradients[len(points) :].isfinite().all(1)
        return torch.where(accepted[:, None], proposed, points)

    def propose(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """For each row, a point in another mode, and the log Jacobian of the move.

        That is ``-inf`` where the move could not be undone, as the new point belongs elsewhere.
        """
        origin, standard = self._nearest(points)
        count = len(self.centres)
        goal = (origin + torch.randint_like(origin, 1, count)) % count
        moved = self._point(goal, standard)
        growth = self._log_volumes()[goal] - self._log_volumes()[origin]
        return moved, growth.where(self._nearest(moved)[0] == goal, -torch.inf)

    def _point(self, modes: Tensor, standard: Tensor) -> Tensor:
        in_each = self.centres[:, None] + standard @ self.roots.mT
        return in_each[modes, torch.arange(len(modes), device=modes.device)]

    def _nearest(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The mode whose normal is densest at each row, and the row in that normal's units."""
        gaps = (points - self.centres[:, None]).mT
        standard = torch.linalg.solve_triangular(self.roots, gaps, upper=False).mT
        nearest = (standard.square().sum(-1) / 2 + self._log_volumes()[:, None]).argmin(0)
        return nearest, standard[nearest, torch.arange(len(points), device=points.device)]

    def _log_volumes(self) -> Tensor:
        return self.roots.diagonal(0, -2, -1).log().sum(-1)
