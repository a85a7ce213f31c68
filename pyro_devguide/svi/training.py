"""Pyro's ``SVI``, with a captured step."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import pyro.infer
from pyro.infer.elbo import ELBO
from pyro.infer.util import zero_grads
from pyro.optim import PyroOptim
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.capture import tiering
from pyro_devguide.parallel import Sharding
from pyro_devguide.svi.jit import Jit
from pyro_devguide.svi.objective import Objective, differentiable, parameters_of
from pyro_devguide.svi.replica import Replica
from pyro_devguide.svi.router import FailedRecording, Router

if TYPE_CHECKING:
    from pyro_devguide.svi.captured import Captured


class SVI(pyro.infer.SVI):
    """Stochastic variational inference whose step is captured once, batched and compiled.

    What cannot be captured runs eagerly, after one `CaptureWarning`.

    Args:
        model: A Pyro model.
        guide: Its guide, which takes the same arguments.
        optim: An optimiser from ``pyro.optim``.
        loss: An ELBO, or a function ``loss(model, guide, *args)`` that returns a tensor.
        compile: ``"auto"`` starts eagerly and moves up as that pays, ``True`` compiles at the
            first step, and ``False`` never captures.
        shard: Under ``torchrun``, the plate whose rows the ranks divide. Each is given the same
            arguments, and each step returns the loss over all the rows.

    Examples:
        >>> optim = pyro.optim.Adam({"lr": 0.1})
        >>> svi = dg.SVI(model, dg.AutoNormal(model), optim, dg.Trace_ELBO())
        >>> losses = [svi.step(y) for _ in range(100)]
        >>> svi.compiled
        True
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
        self._loss_is_differentiable = not (loss_and_grads or isinstance(loss, ELBO))
        sharding = Sharding.of(shard)
        self._router = Router(self._tiering(compile))
        self._replica = Replica(sharding, may_capture=bool(compile)) if sharding else None

    @property
    def compiled(self) -> bool:
        """Whether steps now run from a captured graph, compiled or replayed."""
        return self._router.current is not None

    def explain(self) -> str:
        """The path that steps take, and why."""
        return self._router.explain() + (f"\n{self._replica.explain()}" if self._replica else "")

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Take one gradient step and return the loss. The arguments go to the model and guide."""
        if self._replica is not None:
            return self._replica.step(self, (args, kwargs))
        path = self._router.route(self._objective, args, kwargs, _pyro.HANDLERS, self.optim)
        if path is None:
            with self._router.working():
                return super().step(*args, **kwargs)
        if isinstance(path, FailedRecording):
            loss = self._finish(path)
            return (
                super().step(*args, **kwargs) if math.isnan(loss) else path.objective.result(loss)
            )
        if not math.isnan(loss := self._run(path)):
            return path.objective.result(loss)
        with self._router.retrying(path):
            return super().step(*args, **kwargs)

    def _tiering(self, compile: bool | str) -> tiering.Tiering | None:
        return tiering.AUTO if compile == "auto" else tiering.AT_ONCE if compile else None

    def _objective(self) -> Objective:
        loss = self.loss if self._loss_is_differentiable else differentiable(self.loss_and_grads)
        return Objective(loss, self.model, self.guide, self)

    def _run(self, graph: Captured) -> float:
        results, _ = graph.step.run()
        loss = results[0].item()
        if math.isnan(loss):
            return loss
        if not graph.step.consumes_gradients:
            graph.accumulate(results)
        graph.assign(results)
        if graph.flat is None:
            self._update(graph.parameters)
        else:
            graph.flat.stepped()
        return loss

    def _finish(self, run: FailedRecording) -> float:
        return self._update_if_sound(run.backward(), parameters_of(run.sites))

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
