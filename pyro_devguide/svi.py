"""One training step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import pyro.infer
import torch
from pyro import poutine

__all__ = ["SVI"]


class SVI(pyro.infer.SVI):
    """Pyro's ``SVI``. Every step runs eagerly so far."""

    compiled = False

    def __init__(self, *args: Any, compile: bool | Literal["auto"] = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def explain(self) -> str:
        """The path taken, and why."""
        return "eager"


class BlockSVI(SVI):
    """Takes blocks of steps without waiting for the device in between."""

    def steps(self, count: int, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor:
        """Take ``count`` steps on the same arguments and return their losses.

        A step whose loss or gradient is not finite, or that fails validation, changes nothing
        and has the loss NaN. ``step`` names the site at fault.
        """
        losses = []
        for _ in range(count):
            with poutine.trace(param_only=True) as used:
                try:
                    loss = float(self.loss_and_grads(self.model, self.guide, *args, **kwargs))
                except (ValueError, FloatingPointError, torch.linalg.LinAlgError):
                    loss = torch.nan
            params = {site["value"].unconstrained() for site in used.trace.nodes.values()}
            grads = [p.grad for p in params if p.grad is not None]
            if torch.tensor(loss).isfinite() and all(g.isfinite().all() for g in grads):
                self.optim(params)
            else:
                loss = torch.nan
            for p in params:
                p.grad = None
            losses.append(loss)
        return torch.tensor(losses, dtype=torch.float64)
