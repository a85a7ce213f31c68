"""An `SVI` for `fit` that takes many steps before it reads their losses."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pyro import poutine
from pyro.infer.util import torch_item
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.calls import Call
from pyro_devguide.capture import tiering
from pyro_devguide.errors import INVALID
from pyro_devguide.parallel import Sharding, UnshardableError
from pyro_devguide.svi.objective import parameters_of
from pyro_devguide.svi.replica import Replica
from pyro_devguide.svi.router import FailedRecording
from pyro_devguide.svi.training import SVI


class BlockSVI(SVI):
    """Takes blocks of steps without waiting for the device in between."""

    def divide(self, sharding: Sharding, parameters: Mapping[str, Tensor], call: Call) -> None:
        """Share the steps with other ranks, which are known to have the same data."""
        with sharding.team.together():
            sharding.plan(self.model, self.guide, call)
        self._replica = Replica(sharding, may_capture=True)
        self._replica.adopt(self, parameters)

    def steps(self, count: int, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        """Take ``count`` steps on the same arguments and return their losses.

        A step whose loss or gradient is not finite, or that fails validation, changes nothing
        and has the loss NaN. ``step`` names the site at fault.
        """
        if self._replica is not None:
            return self._sharded_steps(self._replica, count, args, kwargs)
        losses: list[float] = []
        while (left := count - len(losses)) > 0:
            try:
                path = self._router.route(self._objective, args, kwargs, _pyro.HANDLERS, self.optim)
                if path is None:
                    with self._router.working():
                        losses.append(self._eager(args, kwargs))
                elif isinstance(path, FailedRecording):
                    losses.append(self._finish(path))
                elif path.runs_unattended:
                    self._router.count(path, left - 1)
                    (block,), _ = path.step.repeat(left)
                    path.flat.stepped()  # type: ignore[union-attr]
                    return torch.cat([block.new_tensor(losses), block]) if losses else block
                elif math.isnan(loss := self._run(path)):
                    with self._router.retrying(path):
                        losses.append(self._eager(args, kwargs))
                else:
                    losses.append(loss)
            except INVALID:
                losses.append(math.nan)
        return torch.tensor(losses, dtype=torch.float64, device="cpu")

    @property
    def backend(self) -> str:
        """What ran the model last: "native", "inductor", "cuda-graph", "replay" or "eager"."""
        graph = self._router.current
        if graph is None:
            return "eager"
        return "native" if graph.step.program.calls else graph.step.backend.name

    def _tiering(self, compile: bool | str) -> tiering.Tiering | None:
        return tiering.CAPTURED_THROUGHOUT if compile == "auto" else super()._tiering(compile)

    def _sharded_steps(
        self, replica: Replica, count: int, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Tensor:
        replica.sharding.draws.reseed()  # As in one process, the caller's seed decides the block.
        losses = [math.nan] * count
        for step in range(count):
            try:
                losses[step] = replica.step(self, (args, kwargs), needs_finite_loss=True)
            except INVALID as error:
                if isinstance(error, UnshardableError):
                    raise
        return torch.tensor(losses, dtype=torch.float64, device="cpu")

    def _eager(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> float:
        with poutine.trace(param_only=True) as used:
            loss = torch_item(self.loss_and_grads(self.model, self.guide, *args, **kwargs))
        finite = loss if math.isfinite(loss) else math.nan
        return self._update_if_sound(finite, parameters_of(used.trace.nodes))
