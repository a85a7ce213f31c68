"""When to lower the rate and when to stop.

Steps come in *rounds*. At a fixed rate the iterates end up wandering round a point near the
optimum, and a round's average estimates that point. Once they wander, the rate is halved; when two
averages in a row agree, both their noise and the bias from the rate are small. The idea is from
Welandawe, Andersen, Vehtari and Huggins (2024).

This module sees only Python numbers, so processes that share the evidence decide alike.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

BLOCKS = 10
"""Snapshots in a round."""

_SETBACK = 5.0  # nats

Trend = Literal["failing", "rising", "falling", "drifting", "stationary"]


class RoundReport(NamedTuple):
    """What a round showed. Shifts compare its average with the last, in posterior sds."""

    skipped: float
    """The share of steps that were not finite."""
    rise: float
    """How much worse the typical loss is than a round ago, beyond its scatter then."""
    gain: float
    """The fall in the mean loss from the first half of the round to the second."""
    gain_error: float
    largest_shift: float
    """Divided by the factor by which noise alone makes the largest exceed the typical."""
    typical_shift: float
    persistence: float
    """The previous shift of the coordinate that moved most, as a multiple of this one."""
    straightness: float
    """Squared net movement over summed squared movements: 0.1 for noise, 10 for a line."""


@dataclass
class Schedule:
    """The learning rate and the length of a round, and whether training has converged."""

    tolerance: float
    """The typical shift below which two averages agree."""
    negligible_gain: float
    least_halvings: int
    may_retreat: bool = True
    """Whether a round that diverged can be tried again at a lower rate."""
    stride: int = 5
    """Steps between snapshots."""
    halvings: int = 0
    setbacks: int = 0
    """Rounds in a row that were failing or rising."""
    stationary: bool = False
    converged: bool = False

    @property
    def rate(self) -> float:
        """The learning rate, as a share of the first."""
        return 0.5 ** min(self.halvings, 30)

    def judge(self, evidence: RoundReport) -> Trend:
        """Take in a round, and set the rate and length of the next."""
        verdict = self._verdict(evidence)
        self.setbacks = self.setbacks + 1 if verdict in ("failing", "rising") else 0
        self.halvings += verdict in ("failing", "rising", "stationary")
        self.stationary = verdict == "stationary"
        self.converged = (
            self.stationary
            and self.halvings >= self.least_halvings
            and max(evidence.typical_shift, evidence.largest_shift) <= self.tolerance
        )
        if self.stationary:
            # A lower rate must not pass for convergence, so slow iterates get twice the time.
            self.stride = math.ceil(self.stride * (2.0 if evidence.straightness > 0.2 else 1.4))
        elif verdict in ("falling", "drifting"):
            self.stride = math.ceil(self.stride * 1.15)
        return verdict

    def _verdict(self, evidence: RoundReport) -> Trend:
        if evidence.skipped > 0.5:
            return "failing"
        # A rise that lower rates do not cure is the loss's own, as when a weight is annealed.
        if evidence.rise > _SETBACK and self.may_retreat and self.setbacks < 3:
            return "rising"
        if evidence.gain > 2.5 * evidence.gain_error + self.negligible_gain:
            return "falling"
        moved = evidence.largest_shift > self.tolerance
        if (moved and evidence.persistence > 0.4) or (
            evidence.straightness > 4 and (moved or not self.halvings)
        ):
            return "drifting"
        return "stationary"
