"""Hamiltonian Monte Carlo with a short chain for each posterior draw and block of unknowns.

Each draw has a density of its own, so only a chain's last point is used. The chains of one block
share a metric, and each accepts and adapts its step by itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pyro_devguide.prediction.blocks import Blocks

LARGEST_BLOCK = 2048
"""Its metric is a dense matrix."""

_TUNING_ROUNDS, _MOST_ROUNDS, _TRANSITIONS = 3, 16, 8
_METRIC_POINTS = 16
_TRAJECTORY = 1.6  # A quarter of a turn takes a normal to an independent point.
_LEAST_TRAVEL = 6.0  # The length of a chain's accepted trajectories, once it is tuned.
_DRIFT = 5.0  # Standard errors of a round's mean gain in density.


class ShortChains:
    """Moves the entries of ``points`` that are ``moving``.

    Args:
        terms: The terms of the log density at some points, for the first of the draws.
        spread: Each entry's prior sd, roughly.
    """

    def __init__(
        self,
        terms: Callable[[Tensor], Tensor],
        blocks: Blocks,
        moving: Tensor,
        points: Tensor,
        spread: Tensor,
    ) -> None:
        self.terms, self.blocks, self.points = terms, blocks, points
        self.owner = blocks.of_entries.where(moving, blocks.number)
        self.members = _by_size(self.owner.cpu(), blocks.number, points.device)
        self.spread, self.scale = spread, spread / 10
        self.leapfrogs = math.ceil(2 * max(16, self.members[-1].shape[1]) ** 0.25)
        self.steps = points.new_full((len(points), blocks.number + 1), _TRAJECTORY / self.leapfrogs)

    def run(self, between: Callable[[Tensor], Tensor] | None) -> bool:
        """Whether the chains settled. ``between`` updates other entries after each transition."""
        self.density, self.gradient = self._evaluate(self.points)
        travel = torch.zeros_like(self.steps)
        for number in range(_MOST_ROUNDS):
            if is_tuning := number < _TUNING_ROUNDS:
                self._fit_metric()
            start = self.density
            for _ in range(_TRANSITIONS):
                travel += self._transition(is_tuning) * (not is_tuning)
                if between is not None:
                    self.points = between(self.points)
                    self.density, self.gradient = self._evaluate(self.points)
            gain = (self.density - start)[:, :-1].nan_to_num(0.0, 0.0, 0.0)
            is_level = gain.sum(0).abs() <= _DRIFT * torch.linalg.vector_norm(gain, dim=0)
            has_moved = (travel[:, :-1] >= _LEAST_TRAVEL).sum(0) >= 0.97 * len(travel)
            if (is_level & has_moved).all():
                return True
        return False

    def _transition(self, is_tuning: bool) -> Tensor:
        """Returns how far each chain went."""
        jitter = 0.7 + 0.6 * torch.rand_like(self.steps)
        steps = self.steps * jitter.where(torch.rand_like(jitter) < 0.85, jitter / 4)
        step, momentum = steps[:, self.owner], torch.randn_like(self.points)
        before = self.density - self._kinetic(momentum)
        points, gradient = self.points, self.gradient
        for _ in range(self.leapfrogs):
            momentum = momentum + step / 2 * self._times_root(gradient, "bji,dbj->dbi")
            points = points + step * self._times_root(momentum, "bij,dbj->dbi")
            density, gradient = self._evaluate(points)
            momentum = momentum + step / 2 * self._times_root(gradient, "bji,dbj->dbi")
        chance = (density - self._kinetic(momentum) - before).clamp(max=0).exp().nan_to_num(0.0)
        accepted = torch.rand_like(chance) < chance
        self.points = points.where(accepted[:, self.owner], self.points)
        self.gradient = gradient.where(accepted[:, self.blocks.of_entries], self.gradient)
        self.density = density.where(accepted, self.density)
        if is_tuning:
            self.steps = (self.steps * (chance - 0.8).exp()).clamp(max=_TRAJECTORY / self.leapfrogs)
        return accepted * steps * self.leapfrogs

    def _kinetic(self, momentum: Tensor) -> Tensor:
        return self.blocks.totals(momentum.square(), self.owner) / 2

    def _times_root(self, vectors: Tensor, equation: str) -> Tensor:
        product = torch.zeros_like(vectors)
        for members, root in zip(self.members, self.roots, strict=True):
            product[:, members] = torch.einsum(equation, root, vectors[:, members])
        return product

    @torch.enable_grad()
    def _evaluate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        points = points.detach().requires_grad_()
        density = self.blocks.totals(self.terms(points), self.blocks.of_terms)
        (gradient,) = torch.autograd.grad(density[:, :-1].sum(), points)
        return density.detach().nan_to_num(-math.inf, -math.inf, -math.inf), gradient

    def _fit_metric(self) -> None:
        """From the typical curvature, by differences in one entry of every block at a time."""
        points, gradient = self.points[:_METRIC_POINTS], self.gradient[:_METRIC_POINTS]
        columns: list[list[Tensor]] = [[] for _ in self.members]
        for slot in range(self.members[-1].shape[1]):
            moved = points.clone()
            having = [
                (m, c) for m, c in zip(self.members, columns, strict=True) if slot < m.shape[1]
            ]
            for members, _ in having:
                moved[:, members[:, slot]] += self.scale[members[:, slot]]
            change = (
                (gradient - self._evaluate(moved)[1]).nan_to_num(0.0, 0.0, 0.0).median(0).values
            )
            for members, found in having:
                found.append(change[members] / self.scale[members[:, slot], None])
        self.roots = []
        for members, found in zip(self.members, columns, strict=True):
            hessian, spread = (
                torch.stack(found, -1).cpu().double(),
                self.spread[members].cpu().double(),
            )
            scale = hessian.diagonal(0, 1, 2).abs().rsqrt().minimum(2 * spread)
            hessian = scale[..., None] * (hessian + hessian.mT) / 2 * scale[:, None]
            curvatures, directions = torch.linalg.eigh(hessian)
            # No direction is much wider than the prior.
            least = (scale / spread).square().amin(1, keepdim=True) / (4 * members.shape[1])
            widths = curvatures.abs().maximum(least).rsqrt()
            self.roots.append(
                (scale[..., None] * directions * widths[:, None]).to(points.dtype).to(points.device)
            )
            self.scale[members] = scale.to(points.dtype).to(points.device)


def _by_size(owner: Tensor, count: int, device: torch.device) -> list[Tensor]:
    """The entries of the blocks of each size, as a table, from the smallest size up."""
    order = owner.argsort(stable=True)[: int((owner < count).sum())]
    sizes = owner.bincount()[owner[order]]
    return [order[sizes == size].view(-1, size).to(device) for size in sizes.unique().tolist()]
