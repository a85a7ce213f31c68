"""The linear map under which the posterior is nearest to a standard normal.

It is fitted to draws and their gradients, by least Fisher divergence, as nutpie's is.
For a normal posterior any few points then give the exact answer, however they were drawn.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_devguide.placement.place import Place

_RANK = 32
_MOST_POINTS = 320  # of a long vector, so that the matrices stay small.


class Metric(NamedTuple):
    """``diag(scale) (I + basis' diag(stretch - 1) basis)``. The basis has orthonormal rows."""

    scale: Tensor
    basis: Tensor
    stretch: Tensor

    @classmethod
    def identity(cls, like: Tensor) -> Metric:
        rank = min(len(like), _RANK)
        return cls(torch.ones_like(like), like.new_zeros(rank, len(like)), like.new_ones(rank))

    def to(self, like: Tensor) -> Metric:
        return Metric._make(map(Place.of(like).move, self))

    def velocity(self, momentum: Tensor) -> Tensor:
        return self.scale * self._stretched(momentum, self.stretch)

    def force(self, gradient: Tensor) -> Tensor:
        return self._stretched(self.scale * gradient, self.stretch)

    def whiten(self, deviation: Tensor) -> Tensor:
        """Undo `velocity`."""
        return self._stretched(deviation / self.scale, 1 / self.stretch)

    def gradient(self, force: Tensor) -> Tensor:
        """Undo `force`."""
        return self._stretched(force, 1 / self.stretch) / self.scale

    def _stretched(self, rows: Tensor, stretch: Tensor) -> Tensor:
        return rows + ((rows @ self.basis.T) * (stretch - 1)) @ self.basis


def fit_metric(points: Tensor, gradients: Tensor) -> Metric:
    """Both have a row for each point. The result is in their dtype."""
    size = points.shape[1]
    spread, steepness = points.std(0), gradients.std(0)
    # Where the density is flat or linear, only the points tell.
    scale = (spread / steepness).sqrt().clamp(max=10 * spread.max()).where(steepness > 0, spread)
    scale = scale.where(scale > 0, 1.0)
    stride = -(-len(points) // _MOST_POINTS) if size > _MOST_POINTS else 1
    x, g = ((t - t.mean(0))[::stride] for t in (points / scale, gradients * scale))
    count = len(x)

    span = torch.linalg.qr(torch.cat([x, g]).T).Q if size > 2 * count else None
    if span is not None:
        x, g = x @ span, g @ span
    # Directions that few points have explored keep their scale.
    shrinkage = min(0.1 * (size / count) ** 2, 1.0) if size > count / 2 else 1e-6
    ridge = shrinkage * torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    covariance, precision = x.T @ x / count + ridge, g.T @ g / count + ridge
    root, inverse_root = _powers(precision, 0.5, -0.5)
    (middle,) = _powers(root @ covariance @ root, 0.5)
    variances, directions = torch.linalg.eigh(inverse_root @ middle @ inverse_root)
    variances = variances.clamp(min=1e-12)
    kept = variances.log().abs().topk(min(size, _RANK)).indices
    basis = directions[:, kept] if span is None else span @ directions[:, kept]
    return Metric(scale, basis.T, variances[kept].sqrt())


def widest_spread(whitened: Tensor) -> float:
    """The largest sd in any direction, from draws of shape ``(draws, chains, size)``.

    Half of the chains find the direction and the others measure it, since among many directions
    one is always wide by chance.
    """
    whitened = whitened - whitened.mean((0, 1))
    halves = [half.flatten(0, 1) for half in whitened.chunk(2, 1)]
    variances = []
    for finder, measurer in (halves, halves[::-1]):
        direction = finder.square().mean(0)
        for _ in range(20):
            direction = torch.nn.functional.normalize(finder @ direction @ finder, dim=0)
        axis = finder.square().mean(0).argmax()
        variances.append(
            max((measurer @ direction).square().mean(), measurer[:, axis].square().mean())
        )
    return float(sum(variances) / 2) ** 0.5


def _powers(matrix: Tensor, *exponents: float) -> list[Tensor]:
    values, vectors = torch.linalg.eigh(matrix)
    return [vectors * values.clamp(min=1e-14) ** each @ vectors.T for each in exponents]
