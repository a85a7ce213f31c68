"""ELBOs with captured gradients, for Pyro's own ``SVI`` or a torch optimiser."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor

from pyro_devguide import _pyro
from pyro_devguide.elbo import Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO
from pyro_devguide.svi import tiering
from pyro_devguide.svi.objective import Objective
from pyro_devguide.svi.router import FailedRecording, Router

if TYPE_CHECKING:
    from pyro_devguide.svi.captured import Captured


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Sequence[Tensor], *leaves: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, weight: Tensor) -> tuple:
        return None, None, *(weight.to(gradient) * gradient for gradient in ctx.gradients)


class Jit:
    """Mixed in ahead of an ELBO. Its loss can be differentiated once."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._router = Router(tiering.CAPTURED_THROUGHOUT)

    def explain(self) -> str:
        """The path that gradients take, and why."""
        return self._router.explain()

    def differentiable_loss(
        self, model: Callable, guide: Callable, *args: Any, **kwargs: Any
    ) -> Any:
        return self._evaluate(self._eager_loss, lambda loss: loss, model, guide, args, kwargs)

    def loss_and_grads(self, model: Callable, guide: Callable, *args: Any, **kwargs: Any) -> float:
        def backward(loss: Tensor) -> float:
            if loss.requires_grad:
                loss.backward()
            return loss.item()

        eager = super().loss_and_grads  # type: ignore[misc]
        return self._evaluate(eager, backward, model, guide, args, kwargs)

    def _eager_loss(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().differentiable_loss(*args, **kwargs)  # type: ignore[misc]

    def _evaluate(
        self,
        eager: Callable,
        finish: Callable[[Tensor], Any],
        model: Callable,
        guide: Callable,
        args: tuple,
        kwargs: dict,
    ) -> Any:
        if not torch.is_grad_enabled():
            return eager(model, guide, *args, **kwargs)

        objective = partial(Objective, self._eager_loss, model, guide, self)
        # Pyro's SVI learns of the parameters through such a trace; any other handler needs more.
        handlers = [h for h in _pyro.HANDLERS if not (type(h) is TraceMessenger and h.param_only)]
        path = self._router.route(objective, args, kwargs, handlers, subject=(model, guide))
        if path is None:
            return eager(model, guide, *args, **kwargs)
        if isinstance(path, FailedRecording):
            return finish(path.loss)
        results, _ = path.step.run()
        if math.isnan(results[0].item()):
            with self._router.retrying(path):
                return eager(model, guide, *args, **kwargs)
        _announce(path)
        pairs = path.step.gradients(results)
        gradients, leaves = [g for _, g in pairs], [leaf for leaf, _ in pairs]
        return finish(_KnownGradients.apply(results[0], gradients, *leaves))


def _announce(graph: Captured) -> None:
    """Show the enclosing traces the parameters that running the model would have."""
    for handler in _pyro.HANDLERS:
        for name, site in graph.sites.items():
            if name not in handler.trace:  # type: ignore[attr-defined]
                handler.trace.add_node(name, **site)  # type: ignore[attr-defined]


class JitTrace_ELBO(Jit, Trace_ELBO):
    """`Trace_ELBO` with captured gradients.

    It serves Pyro's own ``SVI`` and torch's optimisers. Its loss can be differentiated once.

    Examples:
        >>> elbo, optim = dg.JitTrace_ELBO(), pyro.optim.Adam({"lr": 0.1})
        >>> loss = pyro.infer.SVI(model, dg.AutoNormal(model), optim, elbo).step(y)
        >>> "captured" in elbo.explain()
        True
    """


class JitTraceGraph_ELBO(Jit, TraceGraph_ELBO):
    """`TraceGraph_ELBO` with captured gradients. It is used as `JitTrace_ELBO` is."""


class JitTraceMeanField_ELBO(Jit, TraceMeanField_ELBO):
    """`TraceMeanField_ELBO` with captured gradients. It is used as `JitTrace_ELBO` is."""


class JitTraceEnum_ELBO(Jit, TraceEnum_ELBO):
    """`TraceEnum_ELBO` with captured gradients. It is used as `JitTrace_ELBO` is."""
