"""Searches widely for a posterior's modes, and estimates the mass of each.

Each round screens many points, climbs from the most promising, and keeps the ends that a valley
parts from the known modes. A posterior that shows one mode takes one round.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_devguide.fitting.gaussian import screening
from pyro_devguide.fitting.gaussian.curvature import root_at, scales_at
from pyro_devguide.fitting.gaussian.density import TrainingDensity
from pyro_devguide.fitting.gaussian.start import DENSE_LIMIT, TIE, Candidate, Mode, Search
from pyro_devguide.thresholds import THRESHOLDS

MOST_MODES = 8
"""A posterior with more that matter is not taken to be known."""

_MOST_ROUNDS = 8
_ENOUGH_HITS = 3  # Independent climbs to the best mode, after which a better one is unlikely.
_POLISHED = 4  # in a round
_RELEVANT = -math.log(THRESHOLDS.negligible_mode_share)
_FIRST_WORK, _MOST_WORK = 2**23, 2**27  # Numbers, for all the points that a round screens.
_ALONG = (0.01, 0.04, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.92)


class Findings(NamedTuple):
    """The ELBO and centre of each mode, and whether the search had stopped finding more."""

    modes: list[tuple[float, Tensor]]
    is_settled: bool = True


class Peak(NamedTuple):
    """A mode, with the normal that has its curvature, and the watched values of some draws."""

    point: Tensor
    root: Tensor
    log_mass: float
    draws: Tensor
    is_beyond: bool = False
    """Whether it is known to lie out of the guide's reach."""


def explore(search: Search, guesses: Tensor) -> Findings:
    """Move the search's Gaussian to the best start, and return the modes that were met."""
    density, found = search.density, _Collection(search)
    is_cheap = density.recordable and density.cost <= 2**19
    rows = 2 if not is_cheap else 16 if density.cost <= 2**15 else 8
    count = min(max(_FIRST_WORK // density.cost, 32), 2048) if density.recordable else 32
    most = min(max(_MOST_WORK // density.cost, 256), 2**16) if density.recordable else 256
    points = torch.cat([guesses[rows // 2 :], _scattered(density, guesses, count)])
    starts = torch.cat([guesses[: rows // 2], _promising(search, points, rows // 2)])
    found.climb(starts, len(starts))
    is_open, rows = found.has_valleys, max(2 * rows, 8)
    for _ in range(_MOST_ROUNDS - 1):
        if not is_open:
            break
        count = min(4 * count, most)
        points = _scattered(density, guesses, count)
        crossed = screening.crossed(points, [mode.point for mode in found.relevant()[:4]])
        fresh, bred = (_promising(search, each, rows // 2) for each in (points, crossed))
        has_new = found.climb(torch.cat([fresh, bred]), len(fresh))
        is_open = found.hits() < _ENOUGH_HITS or (has_new and len(found.relevant()) <= MOST_MODES)
    modes = [mode.candidate for mode in found.modes]
    favoured = [first._replace(elbo=first.elbo + TIE) for first in modes[:1]]
    search.gaussian.move_to(max([found.best, *favoured, *modes], key=lambda c: c.elbo).anchor)
    kept = sorted(modes, key=lambda mode: -mode.elbo)[: 2 * MOST_MODES]
    is_settled = not is_open and len(found.relevant()) <= MOST_MODES
    return Findings([(mode.elbo, mode.anchor.loc) for mode in kept], is_settled)


class _Collection:
    """The modes that a search has met so far, and the best Gaussian on the way to them."""

    best: Candidate

    def __init__(self, search: Search) -> None:
        self.search = search
        self.modes: list[Mode] = []
        self.has_valleys = False
        self._heights: list[float] = []  # Of the ends of independent climbs.

    def relevant(self) -> list[Mode]:
        """Those that may hold some of the mass, the largest first, or else the best."""
        ranked = sorted(self.modes, key=lambda mode: -mode.candidate.elbo)
        least = max([self.best.elbo, *(mode.candidate.elbo for mode in ranked)]) - _RELEVANT
        return [mode for mode in ranked if mode.candidate.elbo > least] or ranked[:1]

    def hits(self) -> int:
        """How many climbs ended as high as the best mode, as those to its relabellings do."""
        top = float(self.search.height(self.relevant()[0].point[None]))
        return sum(height > top - 0.5 for height in self._heights)

    def climb(self, starts: Tensor, independent: int) -> bool:
        """Climb from ``starts``, of which the first few know nothing of earlier climbs.

        Returns whether that met a new mode which is relevant.
        """
        search, known = self.search, len(self.modes)
        best, descent = search.descend(starts, 96)
        self.best = best if not known or best.elbo > self.best.elbo else self.best
        ends, heights = descent.points, (-descent.values).tolist()
        self._heights += heights[:independent]
        hopeless = max(self._heights + heights) - 20 - search.gaussian.size
        pending = [row for row, height in enumerate(heights) if height > -math.inf]
        pending.sort(key=lambda row: -heights[row])
        for mode in self.relevant()[:_POLISHED] if known else ():
            pending = self._apart(ends, pending, mode)
        for _ in range(_POLISHED):
            pending = [r for r in pending if not any(m.is_near(ends[r]) for m in self.modes)]
            if not pending or (self.modes and heights[pending[0]] < hopeless):
                break
            mode = search.polish(ends[pending.pop(0)])
            if not any(
                other.is_near(mode.point) and mode.is_near(other.point) for other in self.modes
            ):
                self.modes.append(mode)
            if mode.candidate.elbo < self.best.elbo - 20 and len(self.modes) > known + 1:
                return False  # These ends lie down a funnel, far from the mass.
            pending = self._apart(ends, pending, mode)
        settled = descent.settled.tolist()
        self.has_valleys |= len(self.modes) > 1 or any(settled[row] for row in pending)
        return any(mode is new for mode in self.relevant() for new in self.modes[known:])

    def _apart(self, ends: Tensor, rows: list[int], mode: Mode) -> list[int]:
        """The ``rows`` from whose ends the straight way to ``mode`` does not keep rising."""
        if not (rows := [row for row in rows if not mode.is_near(ends[row])]):
            return []
        shares = ends.new_tensor([0.0, *_ALONG])[:, None, None]
        way = ends[rows] + shares * (mode.point - ends[rows])
        heights = self.search.height(way.flatten(0, 1)).view(len(shares), -1)
        slack = 0.1 + 16 * torch.finfo(heights.dtype).eps * heights[0].abs()
        dips = (heights.cummax(0).values - heights > slack).any(0).tolist()
        return [row for row, dip in zip(rows, dips, strict=True) if dip]


def _scattered(density: TrainingDensity, guesses: Tensor, count: int) -> Tensor:
    count = min(count, max(32, 2**24 // density.size))
    return screening.scattered(density.prior_points(count), guesses, count)


def _promising(search: Search, points: Tensor, count: int) -> Tensor:
    return screening.promising(points, search.height(points), count)


@torch.no_grad()
def weigh_peaks(density: TrainingDensity, modes: Sequence[tuple[float, Tensor]]) -> list[Peak]:
    """Estimate the mass of each of a search's modes by importance sampling, on all the data."""

    def potential(rows: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = density.value_and_grad(rows)
        return -values, -gradients

    peaks, data = [], density.data
    count = min(max(2**24 // (density.elements * data.part_count), 16), 256)
    for elbo, point in modes:
        if density.complete and elbo < max(each for each, _ in modes) - 3 * _RELEVANT:
            continue
        point = point.to(density.device, density.dtype)
        root = scales_at(potential, point[None])[0]
        root = root_at(potential, point, root.diag()) if len(point) <= DENSE_LIMIT else root
        for _ in range(0 if density.complete else 3):  # The search saw only some of the rows.
            slope = density.slope_on_all_rows(point[None])
            point = point + (root @ (slope @ root) if root.dim() == 2 else root**2 * slope)
        noise = torch.randn_like(point.expand(count if density.recordable else 16, -1))
        drawn = point + (noise @ root.T if root.dim() == 2 else noise * root)
        log_volume = (root.diagonal() if root.dim() == 2 else root).log().sum()
        log_q = -(noise.square() + math.log(2 * math.pi)).sum(1) / 2 - log_volume
        log_p, watched = density.on_all_rows(drawn)
        log_weights = (log_p - log_q.cpu().double()).nan_to_num(-math.inf, -math.inf, -math.inf)
        if (possible := log_weights.isfinite()).sum() > 1 and watched.shape[1]:
            log_mass = float(log_weights.logsumexp(0)) - math.log(len(noise))
            peaks.append(Peak(point, root, log_mass, watched[possible]))
    return peaks
