"""Finds sites whose gradient is cut, by comparing it with differences of the density."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.fitting.gaussian.density import TrainingDensity

_MOST_GROUPS, _POINTS = 16, 4
_REACH = 0.02  # standard deviations


def cut_sites(density: TrainingDensity, points: Tensor, sds: Tensor) -> list[str]:
    """Try each site, or each of a few groups of them, at the first few ``points``."""
    names, points, cut = density.data.survey.names("continuous"), points[:_POINTS], []
    noise = density.rounding_noise(points).to(points.dtype).to(points.device)
    for group in np.array_split(np.array(names, dtype=object), min(len(names), _MOST_GROUPS)):
        direction = torch.randn_like(points).sign() * density.unpacker.mask(set(group))
        step = _REACH * sds * direction / direction.norm(dim=1, keepdim=True)
        probes = torch.cat([points, points, points + step, points - step])
        values, gradients = density.value_and_grad(probes)
        here, again, ahead, behind = values.view(4, -1)
        seen, true = (gradients[: len(points)] * step).sum(1), (ahead - behind) / 2
        rounding = 16 * torch.finfo(values.dtype).eps * here.abs()
        slack = 0.1 * (seen.abs() + true.abs() + _REACH) + rounding + 4 * noise.max()
        repeatable = (here - again).abs() <= rounding  # The model may have noise of its own.
        if (((seen - true).abs() > slack) & repeatable).sum() > len(points) / 2:
            cut += [*group]
    return cut
