"""Pyro's ``SVI``, with a captured step."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import pyro.infer
import torch
from pyro import poutine
from pyro.infer.util import torch_item, zero_grads
from pyro.optim import PyroOptim
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor

from pyro_devguide.parallel import Sharding, UnshardableError
from pyro_devguide.parallel.share import Call
from pyro_devguide.svi import pace
from pyro_devguide.svi.jit import Jit
from pyro_devguide.svi.objective import Objective, differentiable
from pyro_devguide.svi.replica import Replica
from pyro_devguide.svi.router import Router, Spent, parameters_of

if TYPE_CHECKING:
    from pyro_devguide.svi.captured import Captured

_BAD_STEP = (ValueError, FloatingPointError, torch.linalg.LinAlgError)


class SVI(pyro.infer.SVI):
    """Stochastic variational inference whose step is recorded once, batched and compiled.

    Takes Pyro's arguments, and ``compile``: ``"auto"`` starts eagerly and moves up as that pays,
    ``True`` compiles at the first step, and ``False`` never captures. What cannot be captured
    runs eagerly, after one `CaptureWarning`.

    Under ``torchrun``, the ranks divide the rows of the plate named ``shard``. Each is given the
    same arguments, and each step returns the loss over all the rows.

    >>> svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), SurrogateELBO())  # doctest: +SKIP
    >>> losses = [svi.step(x, y) for _ in range(1000)]  # doctest: +SKIP
    """

    def __init__(
        self,
        model: Callable,
        guide: Callable,
        optim: PyroOptim,
        loss: Any,
        loss_and_grads: Callable | None = None,
        num_samples: int = 0,
        num_steps: int = 0,
        *,
        compile: bool | Literal["auto"] = "auto",
        shard: str | None = None,
        **kwargs: Any,
    ) -> None:
        if compile not in (True, False, "auto"):
            raise ValueError(f'compile must be True, False or "auto", not {compile!r}')
        super().__init__(
            model, guide, optim, loss, loss_and_grads, num_samples, num_steps, **kwargs
        )
        if isinstance(loss, Jit):  # One capture is enough, and ours includes the optimiser.
            self.loss_and_grads = super(Jit, loss).loss_and_grads  # type: ignore[misc]
        self._loss_is_differentiable = not (loss_and_grads or isinstance(loss, pyro.infer.ELBO))
        self._router = Router(self._pace(compile))
        sharding = Sharding.of(shard)
        self._replica = Replica(sharding, may_capture=bool(compile)) if sharding else None

    @property
    def compiled(self) -> bool:
        """Whether steps now run from a captured graph, through Inductor or replayed."""
        return self._router.current is not None

    def explain(self) -> str:
        """The path that steps take, and why."""
        return self._router.explain() + (f"\n{self._replica.explain()}" if self._replica else "")

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Take one gradient step and return the loss. The arguments go to the model and guide."""
        if self._replica is not None:
            return self._replica.step(self, (args, kwargs))
        path = self._router.route(self._objective, args, kwargs, _PYRO_STACK, self.optim)
        if path is None:
            return super().step(*args, **kwargs)
        if isinstance(path, Spent):
            loss = self._finish(path)
            return super().step(*args, **kwargs) if math.isnan(loss) else loss
        if not math.isnan(loss := self._run(path)):
            return loss
        with self._router.retrying(path):
            return super().step(*args, **kwargs)

    def _pace(self, compile: bool | str) -> pace.Pace | None:
        return pace.AUTO if compile == "auto" else pace.AT_ONCE if compile else None

    def _objective(self) -> Objective:
        loss = self.loss if self._loss_is_differentiable else differentiable(self.loss_and_grads)
        return Objective(loss, self.model, self.guide, self)

    def _run(self, graph: Captured) -> float:
        results = graph.step.run()
        loss = results[0].item()
        if math.isnan(loss):
            return loss
        if len(results) > 1:
            graph.accumulate(results)
        if graph.flat is None:
            self._update(graph.parameters)
        else:
            graph.flat.stepped()
        return loss

    def _finish(self, run: Spent) -> float:
        if getattr(run.loss, "requires_grad", False):
            run.loss.backward(retain_graph=True)
        return self._update_if_sound(torch_item(run.loss), parameters_of(run.sites))

    def _update_if_sound(self, loss: float, parameters: list[Tensor]) -> float:
        """Returns the loss, or NaN if the gradients were dropped."""
        gradients = [p.grad for p in parameters if p.grad is not None]
        if math.isnan(loss) or not all(each.to_dense().isfinite().all() for each in gradients):
            zero_grads(parameters)
            return math.nan
        self._update(parameters)
        return loss

    def _update(self, parameters: list[Tensor]) -> None:
        self.optim(parameters)
        zero_grads(parameters)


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
                path = self._router.route(self._objective, args, kwargs, _PYRO_STACK, self.optim)
                if path is None:
                    losses.append(self._eager(args, kwargs))
                elif isinstance(path, Spent):
                    losses.append(self._finish(path))
                elif path.runs_unattended:
                    self._router.count(path, left - 1)
                    block = torch.stack([path.step.run()[0] for _ in range(left)])
                    path.flat.stepped()  # type: ignore[union-attr]
                    return torch.cat([block.new_tensor(losses), block]) if losses else block
                elif math.isnan(loss := self._run(path)):
                    with self._router.retrying(path):
                        losses.append(self._eager(args, kwargs))
                else:
                    losses.append(loss)
            except _BAD_STEP:
                losses.append(math.nan)
        return torch.tensor(losses, dtype=torch.float64, device="cpu")

    def _pace(self, compile: bool | str) -> pace.Pace | None:
        return pace.CAPTURED_THROUGHOUT if compile == "auto" else super()._pace(compile)

    def _sharded_steps(
        self, replica: Replica, count: int, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Tensor:
        replica.sharding.draws.reseed()  # As in one process, the caller's seed decides the block.
        losses = [math.nan] * count
        for step in range(count):
            try:
                losses[step] = replica.step(self, (args, kwargs), needs_finite_loss=True)
            except _BAD_STEP as error:
                if isinstance(error, UnshardableError):
                    raise
        return torch.tensor(losses, dtype=torch.float64, device="cpu")

    def _eager(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> float:
        with poutine.trace(param_only=True) as used:
            loss = torch_item(self.loss_and_grads(self.model, self.guide, *args, **kwargs))
        finite = loss if math.isfinite(loss) else math.nan
        return self._update_if_sound(finite, parameters_of(used.trace.nodes))
