"""A ``Delta`` that carries a transformed draw and its log Jacobian from guide to model."""

from __future__ import annotations

from typing import Any

import pyro.distributions as dist
import torch


class Delta(dist.Delta):
    """Pyro's ``Delta``, spending no operators on scoring its own value."""

    def __init__(self, v: torch.Tensor, log_density: torch.Tensor, event_dim: int) -> None:
        batch_shape = v.shape[: v.dim() - event_dim]
        if log_density.shape != batch_shape:
            log_density = log_density.expand(batch_shape)
        super().__init__(v, log_density, event_dim, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Delta:
        if self.batch_shape == tuple(batch_shape):
            return self
        v = self.v.expand((*batch_shape, *self.event_shape))
        return Delta(v, self.log_density, self.event_dim)

    def rsample(self, sample_shape: Any = ()) -> torch.Tensor:
        return super().rsample(torch.Size(sample_shape)) if sample_shape else self.v

    def log_prob(self, x: torch.Tensor) -> torch.Tensor:
        return self.log_density if x is self.v else super().log_prob(x)
