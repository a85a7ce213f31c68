"""The spread of a density around a point, from differences of gradients.

The differences are taken a fraction of a standard deviation apart, in coordinates whitened by the
estimate so far. Unlike a Hessian this needs only first derivatives, looks past kinks such as a
Laplace prior's, and keeps its digits in float32 however badly the model is scaled.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_devguide.fitting.gaussian.lbfgs import ValueAndGrad

_REACH = 0.3  # standard deviations
_PROBES = 4


def scales_at(objective: ValueAndGrad, points: Tensor, scales: Tensor | None = None) -> Tensor:
    """Rough conditional standard deviations at each row of ``points``, in linear memory.

    Rescales until each row of the Hessian has unit norm, which random probes estimate.
    """
    scales = 0.1 + 0.01 * points.abs() if scales is None else scales
    for _ in range(10):
        signs = torch.randn_like(points.expand(_PROBES, -1, -1)).sign()
        response = _differences(objective, points, signs * scales) * scales
        norm = response.square().mean(0).sqrt()
        factor = torch.where(norm == 0, 1.0, norm.rsqrt()).nan_to_num(0.0).clamp(0.05, 5.0)
        scales = scales * factor
        if factor.log().abs().max() < 0.4:
            break
    return scales


def root_at(objective: ValueAndGrad, point: Tensor, root: Tensor) -> Tensor:
    """Refine ``root`` into the lower Cholesky factor of the Laplace covariance at ``point``.

    Directions that curve the wrong way are scaled by the size of their curvature.
    """
    for _ in range(5):
        hessian = _differences(objective, point, root.T) @ root
        if not hessian.isfinite().all():
            root = root / 10
            continue
        hessian = hessian.cpu().double()
        curvatures, directions = torch.linalg.eigh((hessian + hessian.T) / 2)
        curvatures = curvatures.abs().clamp(1e-3, 1e4)
        # QR gives the Cholesky factor without squaring the condition number.
        upper = torch.linalg.qr((root.cpu().double() @ (directions / curvatures.sqrt())).T).R
        root = (upper.T * upper.diagonal().sign()).to(point.dtype).to(point.device)
        if curvatures.log().abs().max() < 1.0:
            break
    return root


def _differences(objective: ValueAndGrad, points: Tensor, directions: Tensor) -> Tensor:
    """The Hessian times each direction."""
    probes = torch.stack([points + _REACH * directions, points - _REACH * directions])
    ahead, behind = objective(probes.flatten(0, -2))[1].view(probes.shape)
    return (ahead - behind) / (2 * _REACH)
