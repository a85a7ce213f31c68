"""Gaussians that are trained in their own whitened coordinates.

Each is an *anchor* and trainable *offsets* from it, in units of the anchor's spread. One learning
rate then suits every coordinate, however the posterior is scaled. ``absorb`` folds the offsets into
the anchor, in place, so a captured step stays valid while the whitening follows the fit.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

_LOG_TWO_PI = math.log(2 * math.pi)


class Anchor(NamedTuple):
    """A Gaussian in the parameters of Pyro's guides."""

    loc: Tensor
    scale: Tensor
    mixing: Tensor
    """A unit lower-triangular ``scale_tril``, a ``cov_factor``, or a matrix with no columns."""


class Gaussian:
    """A normal distribution over the unconstrained vector, made from noise.

    ``loc + scale * noise``: independent coordinates, and the base of the other families.
    """

    def __init__(self, loc: Tensor, columns: int = 0) -> None:
        self.size = self.noise_size = len(loc)
        mixing = loc.new_zeros(self.size, columns)
        self.anchor = Anchor(loc.detach().clone(), torch.ones_like(loc), mixing)
        self.shift = torch.zeros_like(loc).requires_grad_()
        self.stretch = loc.new_zeros(self.size * (1 + columns)).requires_grad_()

    def approximate(self, loc: Tensor, root: Tensor) -> Anchor:
        """The member nearest to a Gaussian with lower Cholesky factor, or with sds, ``root``."""
        if root.dim() == 2:  # Mean field matches the diagonal of the precision.
            root = 1 / torch.linalg.vector_norm(_invert_lower(root), dim=0)
        return Anchor(loc, root, self.anchor.mixing.clone())

    @torch.no_grad()
    def move_to(self, anchor: Anchor) -> None:
        for mine, new in zip(self.anchor, anchor, strict=True):
            mine.copy_(new)
        self.shift.zero_()
        self.stretch.zero_()

    @torch.no_grad()
    def absorb(self) -> None:
        self.move_to(self.current())

    def current(self) -> Anchor:
        loc, scale, mixing = self.anchor
        return Anchor(loc + scale * self.shift, scale * self._offsets()[0].exp(), mixing)

    def sds(self) -> Tensor:
        """The marginal standard deviations."""
        return self.current().scale

    def distribution(self) -> dist.TorchDistribution:
        loc, scale, _ = self.current()
        return dist.Normal(loc, scale).to_event(1)

    def noise(self, count: int, paired: bool = False) -> Tensor:
        """Standard normal noise. Mirrored pairs cancel the linear part of a gradient's error."""
        like = self.anchor.loc
        rows = (count + 1) // 2 if paired else count
        noise = torch.randn(rows, self.noise_size, dtype=like.dtype, device=like.device)
        return torch.cat([noise, -noise])[:count] if rows < count else noise

    def draw(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Turn noise into points and their log densities.

        The density's gradient passes through the points only ("sticking the landing"; Roeder, Wu
        and Duvenaud, 2017), so the ELBO's gradient has no noise where the fit is exact.
        """
        spread, score, energy = self._spread(noise)
        whitened = self.shift + spread
        path = (score.detach() * (whitened - whitened.detach())).sum(-1)
        constant = self.anchor.scale.log().sum() + 0.5 * self.size * _LOG_TWO_PI
        return self.anchor.loc + self._colour(whitened), -(energy.detach() + path + constant)

    def _offsets(self) -> tuple[Tensor, Tensor]:
        log_scale, mixing = self.stretch[: self.size], self.stretch[self.size :]
        columns = self.anchor.mixing.shape[1]
        # Adam moves every entry at one speed, and all of them may pull the same way.
        return log_scale, mixing.view(self.size, columns) * (4 / (4 + columns))

    def _spread(self, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Whitened deviations, the precision times them, and minus their log density."""
        log_scale = self._offsets()[0]
        scale = log_scale.exp()
        return scale * noise, noise / scale, noise.square().sum(-1) / 2 + log_scale.sum()

    def _colour(self, whitened: Tensor) -> Tensor:
        return self.anchor.scale * whitened


class FullRank(Gaussian):
    """A normal with any covariance.

    ``loc + scale * (mixing @ noise)`` with a unit lower-triangular ``mixing``.
    """

    def __init__(self, loc: Tensor) -> None:
        super().__init__(loc, len(loc))
        self._identity = torch.eye(self.size, dtype=loc.dtype, device=loc.device)
        self._below_diagonal = torch.ones_like(self._identity).tril(-1)
        self.anchor.mixing.copy_(self._identity)

    def approximate(self, loc: Tensor, root: Tensor) -> Anchor:
        if root.dim() == 1:
            return Anchor(loc, root, self._identity)
        return Anchor(loc, root.diagonal(), root / root.diagonal()[:, None])

    def current(self) -> Anchor:
        loc, scale, mixing = self.anchor
        growth = self._offsets()[0].exp()
        mixing = mixing @ self._factor() / growth[:, None]
        mixing = self._identity + mixing * self._below_diagonal
        return Anchor(loc + self._colour(self.shift), scale * growth, mixing)

    def sds(self) -> Tensor:
        _, scale, mixing = self.current()
        return scale * torch.linalg.vector_norm(mixing, dim=-1)

    def distribution(self) -> dist.TorchDistribution:
        loc, scale, mixing = self.current()
        return dist.MultivariateNormal(loc, scale_tril=scale[:, None] * mixing)

    def _factor(self) -> Tensor:
        log_scale, mixing = self._offsets()
        return log_scale.exp()[:, None] * (self._identity + mixing * self._below_diagonal)

    def _spread(self, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        log_scale, mixing = self._offsets()
        # The factor's inverse to first order, which spares a solve. The gradient stays unbiased
        # with any lower-triangular matrix whose diagonal is right.
        inverse = (self._identity - mixing * self._below_diagonal) / log_scale.exp()
        energy = noise.square().sum(-1) / 2 + log_scale.sum()
        return noise @ self._factor().T, noise @ inverse, energy

    def _colour(self, whitened: Tensor) -> Tensor:
        return self.anchor.scale * (whitened @ self.anchor.mixing.T)


class LowRank(Gaussian):
    """A normal whose covariance is a diagonal plus a low rank.

    ``loc + scale * (noise + mixing @ shared_noise)`` with a thin ``mixing``.
    """

    def __init__(self, loc: Tensor, rank: int) -> None:
        super().__init__(loc, rank)
        self.rank, self.noise_size = rank, self.size + rank
        self.anchor.mixing.normal_(0.0, 0.1 * self.size**-0.5)  # Zero is a saddle point.

    def current(self) -> Anchor:
        return super().current()._replace(mixing=self.anchor.mixing + self._offsets()[1])

    def sds(self) -> Tensor:
        _, scale, mixing = self.current()
        return scale * (1 + mixing.square().sum(-1)).sqrt()

    def distribution(self) -> dist.TorchDistribution:
        loc, scale, mixing = self.current()
        return dist.LowRankMultivariateNormal(loc, scale[:, None] * mixing, scale.square())

    def _spread(self, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        log_scale, offset = self._offsets()
        scale, mixing = log_scale.exp(), self.anchor.mixing + offset
        mixed = noise[:, : self.size] + noise[:, self.size :] @ mixing.T
        fixed = mixing.detach()
        identity = torch.eye(self.rank, dtype=noise.dtype, device=noise.device)
        root = torch.linalg.cholesky_ex(identity + fixed.T @ fixed).L  # Woodbury's identity.
        inverse_root = _invert_lower(root)
        explained = mixed.detach() @ fixed @ (inverse_root.T @ inverse_root) @ fixed.T
        energy = (mixed * (mixed - explained)).sum(-1) / 2 + root.diagonal().log().sum()
        return scale * mixed, (mixed - explained) / scale, energy + log_scale.sum()


def _invert_lower(matrix: Tensor) -> Tensor:
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    return torch.linalg.solve_triangular(matrix, identity, upper=False)
