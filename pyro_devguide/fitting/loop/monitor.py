"""Follow the iterates through a round, average them, and reduce them to evidence."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pyro_devguide.fitting.loop.parameters import assign, flatten
from pyro_devguide.fitting.loop.schedule import BLOCKS, RoundReport
from pyro_devguide.fitting.loop.trainer import Trainer
from pyro_devguide.rng import Streams


class Monitor:
    """Holds a round's snapshots on the device. Only ``review`` makes the host wait."""

    def __init__(self, trainer: Trainer, networks: Collection[str], streams: Streams) -> None:
        self.trainer, self.streams = trainer, streams
        self.tensors = list(trainer.parameters.values())
        # A network's weights are not identified, so only the loss can say that they are done.
        self.points = [p for name, p in trainer.model_parameters().items() if name not in networks]
        self.snapshots: list[Tensor] = []
        self.first = flatten(self.tensors)
        """Where the round began: once the iterates are stationary, at the last round's average."""
        self.last: list[Tensor] = []
        """The previous round's means, sds and shifts."""

    def begin_round(self) -> None:
        self.snapshots, self.first = [], flatten(self.tensors)

    def retreat(self) -> None:
        """Go back to where the round began."""
        self.move_to(self.first)
        self.last = []

    def snapshot(self) -> None:
        self.snapshots.append(flatten(self.tensors))

    def move_to(self, vector: Tensor) -> None:
        assign(self.tensors, vector)

    def average(self) -> Tensor:
        """The mean of the round's snapshots, less the first few, which recall the last round."""
        return torch.stack(self.snapshots[len(self.snapshots) // 4 :]).mean(0)

    def average_so_far(self) -> Tensor:
        """For a round cut short: the snapshots that it lacks count as the last round's average."""
        return torch.stack(self.snapshots + [self.first] * (BLOCKS - len(self.snapshots))).mean(0)

    def review(self, losses: Tensor, earlier_losses: Tensor, patient: bool) -> RoundReport:
        """Move the parameters to the round's average, and compare it with the one before.

        With ``patient``, the gain is that since the last round, and not that within this one.
        """
        self.move_to(self.average())
        shifts, earlier_shifts = self._shifts()
        moves = torch.stack(self.snapshots).diff(dim=0)
        straightness = moves.sum(0).square().sum() / moves.square().sum().clamp(min=1e-30)
        worst = int(shifts.abs().argmax())
        largest = float(shifts[worst])
        across = patient and len(earlier_losses)
        gain, gain_error = _gain((earlier_losses, losses) if across else losses.chunk(2))
        return RoundReport(
            skipped=float(losses.isnan().double().mean()),
            rise=_rise(losses, earlier_losses),
            gain=gain,
            gain_error=gain_error,
            largest_shift=abs(largest) / math.sqrt(2 * math.log(2 * len(shifts) + 6)),
            typical_shift=float(shifts.square().mean().sqrt()),
            persistence=float(earlier_shifts[worst]) / largest if largest else 0.0,
            straightness=float(straightness),
        )

    def speeds(self, stride: int) -> dict[str, float]:
        """For each tensor, its largest net movement per step in this round."""
        net = (self.snapshots[-1] - self.snapshots[0]).abs().cpu()
        parts = net.split([tensor.numel() for tensor in self.tensors])
        steps = stride * (len(self.snapshots) - 1)
        named = zip(self.trainer.parameters, parts, strict=True)
        return {
            name: float(part.max()) / steps
            for name, part in named
            if len(part) and name not in self.trainer.steady
        }

    def state_dict(self) -> dict[str, Any]:
        return {"snapshots": self.snapshots, "first": self.first, "last": self.last}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        like = flatten(self.tensors)
        self.snapshots = [snapshot.to(like) for snapshot in state["snapshots"]]
        self.first, self.last = state["first"].to(like), list(state["last"])

    def _shifts(self) -> tuple[Tensor, Tensor]:
        """How far each mean and log sd has moved since the last round, and had the round before."""
        means, sds = (part.cpu().double() for part in self.trainer.moments(self.streams))
        points = flatten(self.points).cpu().double() if self.points else means[:0]
        means, sds = torch.cat([means, points]), torch.cat([sds, torch.zeros_like(points)])
        first = not self.last
        old_means, old_sds, old_shifts = self.last or (means, sds, None)
        # A point estimate has no sd, so it is held to about two significant digits.
        units = torch.where(sds > 0, sds, 0.2 * (1 + means.abs()))
        spreads = ((sds - old_sds) / units)[sds > 0]
        shifts = torch.cat([(means - old_means) / units, spreads]).nan_to_num(1e6, 1e6, -1e6)
        shifts = shifts if len(shifts) else shifts.new_zeros(1)
        if old_shifts is None or old_shifts.shape != shifts.shape:
            old_shifts = torch.zeros_like(shifts)
        self.last = [means, sds, shifts]
        return shifts + 1e6 * first, old_shifts


def _rise(losses: Tensor, earlier: Tensor) -> float:
    now = losses[-len(losses) // 4 :]
    then = earlier[-len(earlier) // 4 :] if len(earlier) else losses[:5]
    scatter = (then - then.nanmedian()).abs().nanmedian()
    return float((now.nanmedian() - then.nanmedian() - 6 * scatter).nan_to_num(0.0))


def _gain(stretches: Sequence[Tensor]) -> tuple[float, float]:
    halves = [half[half.isfinite()] for half in stretches]
    if min(map(len, halves)) < 2:
        return 0.0, math.inf
    # Differences between neighbours measure the noise without counting the trend.
    variance = sum(half.diff().square().mean() / 2 / len(half) for half in halves)
    return float(halves[0].mean() - halves[1].mean()), math.sqrt(variance)
