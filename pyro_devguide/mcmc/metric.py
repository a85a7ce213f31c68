"""The linear map under which the posterior is nearest to a standard normal.

It is fitted to draws and their gradients, by least Fisher divergence, as nutpie's is.
For a normal posterior any few points then give the exact answer, however they were drawn.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_devguide.placement.place import Place

_RANK = 32
_WORTH_A_DIRECTION = 0.5  # The log of a variance.
_MOST_POINTS = 320  # of a long vector, so that the matrices stay small.


class Metric(NamedTuple):
    """An inverse mass matrix: a diagonal, with a correction of low rank.

    ``diag(scale) (I + basis' diag(stretch - 1) basis)``. The basis has orthonormal rows.
    """

    scale: Tensor
    basis: Tensor
    stretch: Tensor

    @classmethod
    def diagonal(cls, scale: Tensor, dense_blocks: Sequence[Tensor] | None = None) -> Metric:
        """With as many idle directions as `fit_metric` will give."""
        rank = min(len(scale), _RANK) if dense_blocks is None else sum(map(len, dense_blocks))
        return cls(scale, scale.new_zeros(rank, len(scale)), scale.new_ones(rank))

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

    def covariance(self, columns: Tensor, is_dense: bool) -> Tensor:
        """The inverse mass matrix among some columns, or its diagonal."""
        scale, basis, excess = self.scale[columns], self.basis[:, columns], self.stretch**2 - 1
        if not is_dense:
            return scale**2 * (1 + excess @ basis**2)
        return scale * scale[:, None] * (basis.T * excess @ basis) + (scale**2).diag()

    def _stretched(self, rows: Tensor, stretch: Tensor) -> Tensor:
        return rows + ((rows @ self.basis.T) * (stretch - 1)) @ self.basis


def fit_metric(
    points: Tensor,
    gradients: Tensor,
    dense_blocks: Sequence[Tensor] | None = None,
    previous: Metric | None = None,
) -> Metric:
    """Both have a row for each point. The result is in their dtype.

    It has a low rank, unless the columns of its ``dense_blocks`` are given. Values that have not
    moved keep their ``previous`` scale.
    """
    spread, steepness = points.std(0), gradients.std(0)
    # Where the density is flat or linear, only the points tell.
    scale = (spread / steepness).sqrt().clamp(max=10 * spread.max()).where(steepness > 0, spread)
    scale = scale.where(scale > 0, 1.0 if previous is None else previous.scale.cpu().to(scale))
    x, g = (t - t.mean(0) for t in (points / scale, gradients * scale))
    metric, row = Metric.diagonal(scale, dense_blocks), 0
    if not (x.isfinite().all() and g.isfinite().all()):
        return metric
    for columns in (
        [torch.arange(len(scale), device="cpu")] if dense_blocks is None else dense_blocks
    ):
        variances, directions = _directions(x[:, columns], g[:, columns])
        kept = variances.log().abs().topk(min(len(variances), len(metric.stretch))).indices
        if dense_blocks is None:  # Each direction costs time in every step.
            kept = kept[variances[kept].log().abs() > _WORTH_A_DIRECTION * (len(scale) > _RANK)]
        metric.basis[row : row + len(kept), columns] = directions[:, kept].T
        metric.stretch[row : row + len(kept)] = variances[kept].sqrt()
        row += len(kept)
    return metric


def _directions(x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The variances that scaled points and gradients call for, and their directions as columns."""
    size = x.shape[1]
    stride = -(-len(x) // _MOST_POINTS) if size > _MOST_POINTS else 1
    x, g = x[::stride], g[::stride]
    count = len(x)
    span = torch.linalg.qr(torch.cat([x, g]).T).Q if size > 2 * count else None
    if span is not None:
        x, g = x @ span, g @ span
    # Directions that few points have explored keep their scale.
    shrinkage = min(0.1 * (size / count) ** 2, 1.0) if size > count / 2 else 1e-6
    covariance, precision = (t.T @ t / count for t in (x, g))
    for matrix in (covariance, precision):
        matrix.diagonal().add_(shrinkage * matrix.diagonal().mean().clamp(min=1e-6, max=1))
    root, inverse_root = _powers(precision, 0.5, -0.5)
    (middle,) = _powers(root @ covariance @ root, 0.5)
    variances, directions = torch.linalg.eigh(inverse_root @ middle @ inverse_root)
    return variances.clamp(min=1e-12), directions if span is None else span @ directions


def widest_spread(whitened: Tensor) -> float:
    """The largest sd in any direction, from draws of shape ``(draws, chains, size)``.

    Half of the draws find the direction and the others measure it, since among many directions
    one is always wide by chance.
    """
    whitened = whitened - whitened.mean((0, 1))
    halves = whitened.transpose(0, 1).flatten(0, 1).chunk(2)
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
