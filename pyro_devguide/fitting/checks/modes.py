"""Describes a mode that the search met and the guide does not cover."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import Tensor

from pyro_devguide.fitting.checks.sites import listed

_APART = 3.0  # sds


class Rival(NamedTuple):
    """``values`` are the watched values at the mode. ``moved`` marks those that are far off."""

    values: Tensor
    moved: Tensor
    problem: str

    @classmethod
    def of(cls, values: Tensor, draws: Tensor, owners: np.ndarray, gap: float) -> Rival:
        """``gap`` is how far the mode's ELBO is from the guide's."""
        mean, sd = draws.mean(0), draws.std(0)
        distance = ((values - mean) / sd).abs().nan_to_num(0.0, 0.0)
        moved = distance >= distance.max().clamp(max=_APART)
        sites = listed(owners[moved.numpy()])
        mine, theirs, slack = mean[moved], values[moved], _APART * sd[moved]
        # Each value that moved took another's place, or is a mixture's share and became the rest.
        swapped = ((theirs[:, None] - mine).abs() < slack).any(1)
        mirrored = (theirs + mine).abs() < slack
        relabelled = swapped | mirrored | ((theirs + mine - 1).abs() < slack)
        if abs(gap) < 2 and distance.max() >= _APART and relabelled.all():
            problem = (
                f"The posterior has several modes that only swap the labels or signs of {sites}. "
                "The fit covers one labelling, which predicts as well as any. To have a single "
                "mode, constrain the values to be ordered or positive."
            )
        else:
            problem = (
                f"The posterior has several modes, which differ in {sites}, and the fit covers "
                "one. Give priors that rule out the modes that you do not mean."
            )
        return cls(values, moved, problem)

    def is_among(self, draws: Tensor) -> bool:
        """Whether draws of the watched values reach this mode."""
        draws = draws[:, self.moved]
        return bool(((draws - self.values[self.moved]).abs() < draws.std(0)).any(0).all())
