"""Tunes each chain's step size in short batches, and a shared metric at the ends of windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

HALF_TURN = 2.5
"""A trajectory's longest time, in sds of the widest direction."""

_LONGEST_BATCH = 20
_FEWEST_FOR_A_METRIC = 20  # Transitions of warm-up.
_DOWN, _UP = -1.4, 0.7  # The largest changes in the log of a step size.


class Settings(NamedTuple):
    """What a user may choose, and tuning leaves alone."""

    chains: int = 8
    adapts_step_size: bool = True
    adapts_metric: bool = True
    dense_blocks: Sequence[Tensor] | None = None
    """The columns of each dense part of the metric. With None, it has a low rank."""
    most_steps: int = 1023
    ends_at_a_turn: bool = True
    duration: float | None = None
    step_limits: tuple[float, float] = (1e-12, 1e10)


def rejection_for(target_accept: float) -> float:
    """Stan's and Pyro's dual averaging ends above its target, which users have come to rely on."""
    return 0.7 * (1 - target_accept)


def windows_for(warmup: int) -> list[int]:
    """Short ones first, while chains are still on their way. The last tunes only the step size."""
    if warmup < _FEWEST_FOR_A_METRIC:
        return [warmup] * bool(warmup)
    last, windows, length = min(max(warmup // 6, 10), 100), list[int](), 10.0
    while (left := warmup - last - sum(windows)) > 0:
        windows.append(left if left < 2.5 * length else int(length))
        length *= 1.6
    return [*windows, last]


@dataclass
class Tuning:
    """The step sizes and how they are being adapted. It holds only plain Python.

    In each window a step size first searches in proportion to its rejections. Once it has crossed
    its aim, it follows Robbins and Monro's rule, whose steps shrink.
    """

    windows: list[int]
    """The transitions of each window that is still to come. The first has begun."""
    step_sizes: list[float]
    rejection: float
    """The aim."""
    duration: float = HALF_TURN
    taken: int = 0
    """The transitions of this window so far."""
    batch: list[list[float]] = field(default_factory=list)
    """The acceptance rates since the last change."""
    left: float = 0
    weights: list[float] = field(default_factory=list)
    """For each chain, the transitions that its step size rests on; none while it searches."""
    errors: list[float] = field(default_factory=list)

    def due(self, shortest: int) -> int:
        """How many transitions there are to the next change."""
        begun = self.taken - len(self.batch)
        length = min(max(1 + begun // 4, shortest), _LONGEST_BATCH, self.windows[0] - begun)
        return length - len(self.batch)

    def note(self, acceptance: np.ndarray, left: float, shortest: int, settings: Settings) -> None:
        """Take in the rates of some transitions, which do not run past `due`.

        So many of their trajectories ``left`` the support.
        """
        is_whole = len(acceptance) == self.due(shortest)
        self.batch += acceptance.tolist()
        self.taken, self.left = self.taken + len(acceptance), self.left + left
        if is_whole:
            if settings.adapts_step_size:
                sizes = np.multiply(self.step_sizes, np.exp(self._changes()))
                self.step_sizes = sizes.clip(*settings.step_limits).tolist()
            self.duration *= 0.7 if self.left > max(0.4 * np.size(self.batch), 3) else 1.0
            self.batch, self.left = [], 0

    def next_window(self) -> None:
        """Chains that agree roughly on a step size know it better together."""
        logs = np.log(self.step_sizes)
        is_usual = np.abs(logs - np.median(logs)) < 0.7
        if is_usual.any() and np.ptp(logs):
            self.step_sizes = np.exp(np.where(is_usual, logs[is_usual].mean(), logs)).tolist()
        self.restart(self.windows[1:])

    def restart(self, windows: Sequence[int]) -> None:
        self.windows, self.taken = list(windows), 0
        self.batch, self.weights, self.errors = [], [], []

    def _changes(self) -> np.ndarray:
        count, rejected = len(self.batch), 1 - np.mean(self.batch, 0)
        errors = self.rejection - rejected
        weights = np.array(self.weights or np.zeros_like(errors))
        has_crossed = errors * np.array(self.errors or errors) < 0
        weights = np.where(weights > 0, weights + count, has_crossed * (2.0 * count + 2))
        self.weights, self.errors = weights.tolist(), errors.tolist()
        # Rejections grow about as the square of the step size, until nearly all are rejected.
        search = np.where(rejected > 0.9, _DOWN, 0.4 * np.log(self.rejection / (rejected + 1e-9)))
        settle = errors / (2 * self.rejection) * count / weights.clip(min=1)
        return np.where(weights > 0, settle, search).clip(_DOWN, _UP)
