"""L-BFGS from several starting points at once.

``torch.optim.LBFGS`` takes one point, and its line search does not recover from a NaN. Here every
row has its own history and step length, and each iteration is one batched evaluation.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

ValueAndGrad = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Maps points of shape (rows, size) to their values and gradients."""

_HISTORY = 12
_PATIENCE = 8  # Iterations between looks at whether any row still gains.
_NEGLIGIBLE = 1e-4  # nats


class Descent(NamedTuple):
    """Where L-BFGS ended from each start, and the way there."""

    points: Tensor
    values: Tensor
    path: list[Tensor]
    """The points after 0, 2, 4, 8, ... iterations."""
    settled: Tensor
    """Which rows had stopped gaining."""


def minimise(objective: ValueAndGrad, points: Tensor, iterations: int) -> Descent:
    """Descend from each row of ``points``. A row that starts at a non-finite value stays put."""
    values, gradients = _evaluate(objective, points)
    path, earlier = [points], values
    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=_HISTORY)
    inverse_curvature = 1 / gradients.abs().amax(-1, keepdim=True).clamp(min=1.0)
    length, moving = torch.ones_like(values), values.isfinite()
    for iteration in range(1, iterations + 1):
        move = -length * _apply_inverse_hessian(gradients, history, inverse_curvature)
        new_values, new_gradients = _evaluate(objective, points + move)
        accepted = new_values < values + 1e-4 * _dot(gradients, move).clamp(max=0.0)

        change = new_gradients - gradients
        bend = _dot(move, change)
        estimate = bend / _dot(change, change)
        convex = accepted & (estimate > 0) & (estimate + 1 / bend).isfinite()
        if convex.any():
            pair = (move, change, 1 / bend)
            move_part, change_part, weight = (torch.where(convex, part, 0.0) for part in pair)
            history.append((move_part, change_part, weight))
        inverse_curvature = torch.where(convex, estimate, inverse_curvature)
        # Where the slope only steepens, the step was too timid.
        length = torch.where(
            convex, (4 * length).clamp(max=1.0), (3 * length).where(accepted, length / 5)
        )

        points = torch.where(accepted, points + move, points)
        values = torch.where(accepted, new_values, values)
        gradients = torch.where(accepted, new_gradients, gradients)
        if iteration == 2 ** len(path):
            path.append(points)
        if iteration % _PATIENCE == 0:
            gained = earlier - values > _NEGLIGIBLE
            still_searching = (values == earlier) & values.isfinite() & (length > 1e-9)
            if not (moving := gained | still_searching).any():
                break
            earlier = values
    return Descent(points, values.squeeze(-1), path, ~moving.squeeze(-1))


def _evaluate(objective: ValueAndGrad, points: Tensor) -> tuple[Tensor, Tensor]:
    values, gradients = objective(points)
    values = values[:, None]
    valid = values.isfinite() & gradients.isfinite().all(-1, keepdim=True)
    return torch.where(valid, values, torch.inf), torch.where(valid, gradients, 0.0)


def _apply_inverse_hessian(
    vector: Tensor, history: deque[tuple[Tensor, Tensor, Tensor]], inverse_curvature: Tensor
) -> Tensor:
    """The two-loop recursion. A pair with zero weight is one that its row did not keep."""
    shares = []
    for move, change, weight in reversed(history):
        shares.append(weight * _dot(move, vector))
        vector = vector - shares[-1] * change
    vector = vector * inverse_curvature
    for (move, change, weight), share in zip(history, reversed(shares), strict=True):
        vector = vector + (share - weight * _dot(change, vector)) * move
    return vector


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)
