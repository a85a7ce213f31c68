"""Weighs the modes that a search met, and says which of them some draws leave out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.errors import listed
from pyro_devguide.fitting.gaussian.modes import MOST_MODES, Peak
from pyro_devguide.mcmc.jumps import Modes
from pyro_devguide.thresholds import THRESHOLDS

_APART = 3.0  # sds


class Landscape(NamedTuple):
    """The ``peaks`` that hold some of the posterior's mass, and each one's share of it.

    Draws are given as their watched values, whose sites are ``owners``.
    """

    peaks: Sequence[Peak]
    shares: Sequence[float]
    owners: np.ndarray
    is_settled: bool
    """Whether the search had stopped finding such modes."""

    @classmethod
    def of(
        cls,
        peaks: Sequence[Peak],
        is_settled: bool,
        draws: Tensor,
        evidence: float,
        owners: np.ndarray,
    ) -> Landscape:
        """``evidence`` is the log of the mass that a guide with these ``draws`` covers."""
        beyond = [peak.log_mass for peak in peaks if peak.is_beyond or not _coverage(peak, draws)]
        masses = [peak.log_mass for peak in peaks]
        total = max(
            np.logaddexp.reduce(each) for each in ([evidence, *beyond], [-math.inf, *masses])
        )
        shares = [math.exp(mass - total) for mass in masses]
        kept = [i for i, share in enumerate(shares) if share >= THRESHOLDS.negligible_mode_share]
        return cls([peaks[i] for i in kept], [shares[i] for i in kept], owners, is_settled)

    def problems(self, draws: Tensor, of_guide: bool) -> list[str]:
        if missed := self._missed(draws, of_guide):
            moved, is_relabelled = _difference(*missed[0], draws)
            sites = listed(self.owners[moved.numpy()])
            if is_relabelled and all(_difference(*each, draws)[1] for each in missed):
                return [
                    f"The posterior has several modes that only swap the labels or signs of "
                    f"{sites}. The fit covers one labelling, which predicts as well as any. To "
                    "have a single mode, constrain the values to be ordered or positive."
                ]
            return [
                f"The posterior has several modes, which differ in {sites}, and the fit does not "
                "cover them in proportion. Give priors that rule out those that you do not mean."
            ]
        if not self.is_settled and len(self.peaks) > 1:
            moved = _difference(self.peaks[1], 0.0, self.peaks[0].draws)[0]
            sites = listed(self.owners[moved.numpy()])
            return [
                f"The posterior has many modes, which differ in {sites}, and the search was still "
                "finding more. Give priors that narrow the choice."
            ]
        return []

    def jumps(self, draws: Tensor) -> Modes | None:
        """The modes between which chains should jump, given a guide's draws.

        Draws that mixed labellings would be right, but of no use, so chains keep to one.
        """
        missed = self._missed(draws, of_guide=True)
        if any(_difference(*each, draws)[1] for each in missed) or not self.is_settled:
            return None
        if not 1 < len(self.peaks) <= MOST_MODES or self.peaks[0].root.dim() < 2:
            return None
        # In a funnel, the mass lies far from every mode.
        if sum(self.shares) < 0.5 or not (
            missed or sorted(self.shares)[-2] > THRESHOLDS.mode_share
        ):
            return None
        return Modes(*map(torch.stack, zip(*(p[:2] for p in self.peaks), strict=True)))

    def _missed(self, draws: Tensor, of_guide: bool) -> list[tuple[Peak, float]]:
        """The peaks that matter and have too few of the draws, the largest first."""
        missed = []
        for peak, share in zip(self.peaks, self.shares, strict=True):
            distance = float(_distances(peak, draws).max())
            matters = (
                share > THRESHOLDS.mode_share or share * distance**2 > THRESHOLDS.mode_variance
            )
            is_short = _coverage(peak, draws) < THRESHOLDS.mode_coverage * share
            if matters and ((is_short and distance > _APART) or (of_guide and peak.is_beyond)):
                missed.append((peak, share))
        return sorted(missed, key=lambda each: -each[1])


def _distances(peak: Peak, draws: Tensor) -> Tensor:
    return ((peak.draws.mean(0) - draws.mean(0)) / draws.std(0)).abs().nan_to_num(0.0, 0.0)


def _coverage(peak: Peak, draws: Tensor) -> float:
    """The share of ``draws`` that lie as near to the peak as its own could."""
    reach = _APART + math.sqrt(2 * math.log(draws.shape[1]))
    gaps = (draws - peak.draws.mean(0)).abs()
    return float((gaps <= reach * peak.draws.std(0)).all(1).double().mean())


def _difference(peak: Peak, share: float, draws: Tensor) -> tuple[Tensor, bool]:
    """The values in which a peak differs from the draws, and whether it only relabels them."""
    distances = _distances(peak, draws)
    moved = distances >= distances.max().clamp(max=_APART)
    mine, theirs = draws.mean(0)[moved], peak.draws.mean(0)[moved]
    slack = _APART * draws.std(0)[moved]
    # Each value that moved took another's place, or is a mixture's share and became the rest.
    swapped = ((theirs[:, None] - mine).abs() < slack).any(1)
    relabelled = swapped | ((theirs + mine).abs() < slack) | ((theirs + mine - 1).abs() < slack)
    is_twin = THRESHOLDS.mode_share < share < 0.9 and distances.max() >= _APART
    return moved, bool(is_twin and relabelled.all())
