"""What importance weights say of a guide (Yao, Vehtari, Simpson and Gelman, 2018)."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def corrections(weights: Tensor, standard: Tensor) -> Tensor:
    """Each standardised column's weighted mean or log sd, beyond its Monte Carlo error."""
    mean = weights @ standard
    squares = (standard - mean).square()
    variance = weights @ squares
    mean_error = torch.linalg.vector_norm(weights[:, None] * (standard - mean), dim=0)
    variance_error = torch.linalg.vector_norm(weights[:, None] * (squares - variance), dim=0)
    allowance = math.sqrt(2 * math.log(2 * standard.shape[1]))  # for so many comparisons
    shifts = mean.abs() - allowance * mean_error
    stretches = (variance.log().abs() - allowance * variance_error / variance) / 2
    return torch.maximum(shifts, stretches).nan_to_num(0.0)


def oddest(chosen: Tensor) -> list[int]:
    """The columns in which some standardised draws differ most from all of them, worst first."""
    oddness = (chosen.mean(0).abs() + chosen.square().mean(0).log().abs() / 2).nan_to_num(0.0, 0.0)
    order = oddness.argsort(descending=True)
    return order[oddness[order] >= 0.7 * oddness.max()].tolist() if len(order) else []
